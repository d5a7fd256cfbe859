"""Fitting users to fixed items, with the loss and the penalty that trained the model."""

import numpy as np

from mfrec.config import Config
from mfrec.data.hold.store import Store
from mfrec.errors import warn
from mfrec.model.addition import Addition
from mfrec.model.weights import Seen, Side, Weights
from mfrec.objectives.fitting import History


def fold_in(weights: Weights, config: Config, ratings: Store) -> Weights:
    """These weights with a row for each user in `ratings`, fitted to those ratings alone."""
    addition = Addition(weights, ratings)
    coo, item = addition.ratings, addition.pairs()[1]
    usable = item < len(weights.items.ids)
    if not usable.all():
        example = coo.ids[1].names[coo.item[~usable][0]].as_py()
        warn(f"{(~usable).sum():,} of {len(coo):,} ratings are of items unknown to the model, such as {example!r}.")
    present, user = np.unique(coo.user[usable], return_inverse=True)
    by_user = Seen.from_pairs(user, np.flatnonzero(usable), len(present))
    solutions = _solve(weights, config, by_user, item, coo.value)
    biases = solutions[:, -1] * weights.scale.unit
    fitted = Side(coo.ids[0].take(present), solutions[:, :-1], biases, np.diff(by_user.starts))
    known = addition.known[0][present]
    if (again := np.flatnonzero(known < len(weights.users.ids))).size:
        warn(
            f"The model knows {len(again):,} of these users, such as {fitted.ids.names[again[0]].as_py()!r}; they are "
            "fitted to the given ratings alone. 'mfrec update' adds ratings to what a model knows."
        )
    return addition.merged((fitted, None), (weights.seen or Seen.nothing(0)).without(known), usable)


def _solve(weights: Weights, config: Config, by_user: Seen, item: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Each user's factors and then their bias. `by_user` lists each user's positions in `item` and `value`."""
    scale, counts = weights.scale, np.diff(by_user.starts)
    factors, biases = weights.items.factors.astype(np.float32, copy=False), weights.items.biases / scale.unit
    scaled = (value - scale.mean) / scale.unit
    penalties = counts * config.penalties(counts)  # SGD applies a row's penalty once for each of its ratings
    solutions = np.zeros((len(counts), factors.shape[1] + 1))
    for n, rows in enumerate(np.split(by_user.items, by_user.starts[1:])[:-1]):
        solutions[n] = config.objective.fold_in(
            History(factors, biases, item[rows], scaled[rows], penalties[n]), config
        )
    return solutions
