"""Fitting one user's row to fixed items. Each loss names the function here that it uses."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class History(NamedTuple):
    """One user's ratings, and the items that they are fitted to. Values and biases are scaled as in training."""

    factors: np.ndarray  # float32, of all items
    biases: np.ndarray
    items: np.ndarray  # the indices of those that the user has rated
    values: np.ndarray
    penalty: float  # the fit minimises the summed loss + penalty / 2 * |row|^2

    def features(self, biased: bool) -> np.ndarray:
        """The rated items' factors, and a last column whose coefficient is the user's bias."""
        return np.c_[self.factors[self.items], np.full(len(self.items), float(biased))]


def solve_ridge(features: np.ndarray, targets: np.ndarray, penalty: float) -> np.ndarray:
    """The x that minimises |features x - targets|^2 + penalty |x|^2, by the smaller of the two linear systems."""
    rows, columns = features.shape
    ridge = max(penalty, 1e-9) * np.eye(min(rows, columns))
    if rows < columns:
        return features.T @ np.linalg.solve(features @ features.T + ridge, targets)
    return np.linalg.solve(features.T @ features + ridge, features.T @ targets)


def _minimise(loss: Callable[[np.ndarray], tuple[float, np.ndarray]], size: int) -> np.ndarray:
    from scipy import optimize

    return optimize.minimize(loss, np.zeros(size), jac=True, method="L-BFGS-B", options={"maxiter": 30}).x


def solve_pointwise(history: History, biased: bool, terms: Callable[[float, float], tuple[float, float]]) -> np.ndarray:
    """The factors and then the bias, for any loss that is a sum over the ratings."""
    features, offsets, vectorised = history.features(biased), history.biases[history.items], np.vectorize(terms, "dd")

    def loss(row: np.ndarray) -> tuple[float, np.ndarray]:
        losses, coefficients = vectorised(history.values, features @ row + offsets)
        return losses.sum() + history.penalty / 2 * row @ row, history.penalty * row - coefficients @ features

    return _minimise(loss, features.shape[1])


def solve_softmax(history: History, negatives: int) -> np.ndarray:
    """The factors that minimise the ranking loss, with the sampled negatives replaced by their expectation."""
    from scipy import special

    def loss(row: np.ndarray) -> tuple[float, np.ndarray]:
        scores = (history.factors @ row.astype(np.float32) + history.biases).astype(np.float64)
        margins = special.logsumexp(scores) + np.log(negatives / len(scores)) - scores[history.items]
        pulls = special.expit(margins)
        slopes = pulls.sum() * special.softmax(scores)
        slopes[history.items] -= pulls
        value = np.logaddexp(0, margins).sum() + history.penalty / 2 * row @ row
        return value, slopes.astype(np.float32) @ history.factors + history.penalty * row

    return _minimise(loss, history.factors.shape[1])
