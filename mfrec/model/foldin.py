"""Fitting users to fixed items."""

from typing import Any

import numpy as np

from mfrec.data.store import Store
from mfrec.errors import warn
from mfrec.model.weights import Seen, Side, Weights


def solve_ridge(features: np.ndarray, targets: np.ndarray, penalty: float) -> np.ndarray:
    """The x that minimises |features x - targets|^2 + penalty |x|^2, by the smaller of the two linear systems."""
    rows, columns = features.shape
    ridge = max(penalty, 1e-9) * np.eye(min(rows, columns))
    if rows < columns:
        return features.T @ np.linalg.solve(features @ features.T + ridge, targets)
    return np.linalg.solve(features.T @ features + ridge, features.T @ targets)


def solve_softmax(
    factors: np.ndarray, biases: np.ndarray, chosen: np.ndarray, negatives: int, penalty: float
) -> np.ndarray:
    """Minimise the ranking loss, with the sampled negatives replaced by their expectation over all items."""
    from scipy import optimize, special

    def loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
        scores = (factors @ vector.astype(np.float32) + biases).astype(np.float64)
        margins = special.logsumexp(scores) + np.log(negatives / len(scores)) - scores[chosen]
        pulls = special.expit(margins)
        slopes = pulls.sum() * special.softmax(scores)
        slopes[chosen] -= pulls
        value = np.logaddexp(0, margins).sum() + penalty / 2 * vector @ vector
        return value, slopes.astype(np.float32) @ factors + penalty * vector

    return optimize.minimize(loss, np.zeros(factors.shape[1]), jac=True, method="L-BFGS-B", options={"maxiter": 30}).x


def fold_in(weights: Weights, config: dict[str, Any], ratings: Store) -> Weights:
    """These weights with a row for each user in `ratings`, fitted to those ratings alone."""
    coo, items, scale = ratings.in_memory(), weights.items, weights.scale
    weights.check_scale(coo)
    item = items.ids.find(coo.ids[1].names)[coo.item]
    known = item < len(items.ids)
    if not known.all():
        example = coo.ids[1].names[coo.item[~known][0]].as_py()
        warn(f"{(~known).sum():,} of {len(coo):,} ratings are of items unknown to the model, such as {example!r}.")
    present, user = np.unique(coo.user[known], return_inverse=True)
    by_user = Seen.from_pairs(user, np.flatnonzero(known), len(present))
    table, biased = items.factors.astype(np.float32, copy=False), bool(config["biases"])
    factors, biases = np.zeros((len(present), table.shape[1])), np.zeros(len(present), np.float32)
    for n, rows in enumerate(np.split(by_user.items, by_user.starts[1:])[:-1]):
        penalty = config["reg"] * len(rows) + config["reg_count"]  # SGD applies reg + reg_count / n once a rating
        if config["loss"] == "softmax":
            factors[n] = solve_softmax(table, items.biases, item[rows], config["negatives"], penalty)
        else:
            features = np.c_[table[item[rows]], np.full(len(rows), float(biased))]
            solution = solve_ridge(
                features, (coo.value[rows] - scale.mean - items.biases[item[rows]]) / scale.unit, penalty
            )
            factors[n], biases[n] = solution[:-1], solution[-1] * scale.unit
    fitted = Side(coo.ids[0].take(present), factors, biases, np.diff(by_user.starts))
    users, places = weights.users.merged(fitted)
    if (again := np.flatnonzero(places < len(weights.users.ids))).size:
        warn(
            f"The model knows {len(again):,} of these users, such as {fitted.ids.names[again[0]].as_py()!r}; they are "
            "fitted to the given ratings alone. 'mfrec update' adds ratings to what a model knows."
        )
    old = weights.seen or Seen(np.zeros(1, np.int64), np.empty(0, np.int32))
    seen = old.without(places).plus(places[user], item[known], len(users.ids))
    return Weights(users, items, scale, seen)
