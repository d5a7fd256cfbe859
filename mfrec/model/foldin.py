"""Fitting users to fixed items."""

import numpy as np

from mfrec.config import Config
from mfrec.data.coo import in_memory
from mfrec.data.store import Store
from mfrec.errors import warn
from mfrec.model.weights import Seen, Side, Weights
from mfrec.objectives.fitting import History


def fold_in(weights: Weights, config: Config, ratings: Store) -> Weights:
    """These weights with a row for each user in `ratings`, fitted to those ratings alone."""
    coo, items, scale = in_memory(ratings), weights.items, weights.scale
    weights.check_scale(coo)
    item = items.ids.find(coo.ids[1].names)[coo.item]
    known = item < len(items.ids)
    if not known.all():
        example = coo.ids[1].names[coo.item[~known][0]].as_py()
        warn(f"{(~known).sum():,} of {len(coo):,} ratings are of items unknown to the model, such as {example!r}.")
    present, user = np.unique(coo.user[known], return_inverse=True)
    by_user = Seen.from_pairs(user, np.flatnonzero(known), len(present))
    table, counts = items.factors.astype(np.float32, copy=False), np.diff(by_user.starts)
    item_biases, values = items.biases / scale.unit, (coo.value - scale.mean) / scale.unit
    penalties = counts * config.penalties(counts)  # SGD applies a row's penalty once for each of its ratings
    solutions = np.zeros((len(present), table.shape[1] + 1))
    for n, rows in enumerate(np.split(by_user.items, by_user.starts[1:])[:-1]):
        solutions[n] = config.objective.fold_in(
            History(table, item_biases, item[rows], values[rows], penalties[n]), config
        )
    fitted = Side(coo.ids[0].take(present), solutions[:, :-1], solutions[:, -1] * scale.unit, counts)
    users, places = weights.users.merged(fitted)
    if (again := np.flatnonzero(places < len(weights.users.ids))).size:
        warn(
            f"The model knows {len(again):,} of these users, such as {fitted.ids.names[again[0]].as_py()!r}; they are "
            "fitted to the given ratings alone. 'mfrec update' adds ratings to what a model knows."
        )
    old = weights.seen or Seen(np.zeros(1, np.int64), np.empty(0, np.int32))
    seen = old.without(places).plus(places[user], item[known], len(users.ids))
    return Weights(users, items, scale, seen)
