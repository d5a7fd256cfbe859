"""Rows that are fitted under a loss with kinks, against the same problem as a quadratic program."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import optimize

from mfrec.objectives.fitting import Fixed, History
from mfrec.objectives.losses import LOSSES


def best_row(loss, history, config):
    """The unknowns are the row, a bound on the size of each of its entries, and a bound on each rating's loss."""
    features = history.features(config.biases)
    count, size = features.shape
    ratings, offsets = history.values + history.zero, history.fixed.biases + history.zero
    l1 = np.r_[np.full(size - 1, config.l1 * count), 0]

    def objective(unknowns):
        row, sizes, losses = np.split(unknowns, [size, 2 * size])
        value = history.weights @ losses + history.penalty / 2 * row @ row + l1 @ sizes
        return value, np.r_[history.penalty * row, l1, history.weights]

    def slacks(unknowns):
        row, sizes, losses = np.split(unknowns, [size, 2 * size])
        z = features @ row + offsets
        lines = (ratings - z, z - ratings) if loss == "absolute" else (1 - np.sign(ratings) * z, 0)
        return np.r_[losses - lines[0], losses - lines[1], sizes - row, sizes + row, row[:-1] * config.nonnegative]

    start, constraints = np.r_[np.zeros(2 * size), np.full(count, 9)], {"type": "ineq", "fun": slacks}
    options = {"ftol": 1e-12, "maxiter": 500}
    return optimize.minimize(objective, start, jac=True, constraints=constraints, options=options).x[:size]


@pytest.mark.parametrize(
    "settings", [{}, {"biases": False}, {"l1": 0.02}, {"nonnegative": True}, {"l1": 0.02, "nonnegative": True}], ids=str
)
@pytest.mark.parametrize("loss", ["absolute", "hinge"])
def test_a_row_reaches_the_least_loss(loss, settings):
    config = SimpleNamespace(**{"biases": True, "l1": 0, "nonnegative": False} | settings)
    random = np.random.default_rng(0)
    for count, penalty in [(1, 1), (6, 0.1), (6, 2), (30, 0.1), (30, 2)]:
        fixed = Fixed(random.normal(0, 0.4, (count, 8)).astype(np.float32), random.normal(0, 0.3, count))
        values, weights = random.choice([-1, 1], count) - 0.4, random.uniform(0.2, 2, count)
        history = History(fixed, np.arange(count), values, weights, None, penalty, zero=0.4)
        assert LOSSES[loss].fold_in(history, config) == pytest.approx(best_row(loss, history, config), abs=1e-3)
