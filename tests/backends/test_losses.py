"""Every pointwise loss, and the one that the architecture page adds, on every kernel."""

import re
import sys
import types

import numpy as np
import pytest

import mfrec
from mfrec.backends.base import Epoch
from mfrec.objectives import losses
from tests.backends.harness import RUNNERS, exported, open_loop, random_ratings
from tests.helpers import ROOT
from tests.reference import Reference

# For each pointwise loss: its value for a scaled rating and a prediction, written apart from the shipped one.
VALUES = {
    "squared": lambda rating, prediction: (rating - prediction) ** 2 / 2,
}
RECIPE = re.findall(r"(?s)```py\n(.*?)```", (ROOT / "docs/architecture.md").read_text())


@pytest.fixture(params=[*(name for name, loss in losses.LOSSES.items() if loss.pointwise), "recipe"])
def loss(request, tmp_path, monkeypatch):
    if request.param != "recipe":
        return request.param
    # The compilers read a loss's source, so the recipe must be in a file.
    (path := tmp_path / "recipe.py").write_text(RECIPE[0])
    module = types.ModuleType("recipe")
    vars(module).update(vars(losses), __name__="recipe", __file__=str(path))
    monkeypatch.setitem(sys.modules, "recipe", module)
    exec(compile(RECIPE[0], str(path), "exec"), vars(module))
    monkeypatch.setitem(losses.LOSSES, "huber", module.LOSSES["huber"])
    monkeypatch.setitem(VALUES, "huber", eval(f"{{{RECIPE[1]}}}")["huber"])
    return "huber"


def by_finite_differences(value):
    return lambda rating, z: (
        value(rating, float(z)),
        (value(rating, float(z) - 1e-6) - value(rating, float(z) + 1e-6)) / 2e-6,
    )


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_the_kernel_descends_the_loss(loss, backend):
    with open_loop(backend, random_ratings(9, 11, 60), loss=loss, init_std=0.5) as loop:
        terms, epoch = by_finite_differences(VALUES[loss]), Epoch(0, 0.05, 0.3)
        reference = Reference(exported(loop.backend), loop.job, lambda rating, z: terms(float(rating), z))
        outcome, visits = RUNNERS[backend](loop.backend, epoch)
        assert outcome.loss == pytest.approx(reference.run(visits, epoch)[0], rel=1e-4)
        reference.check(exported(loop.backend))


def test_a_model_trains_is_stored_and_folds_users_in_at_the_least_loss(loss, cli):
    assert cli("train", "--loss", loss, "--factors=16", "--reg=0.02", "--out=model", "--json").json["rmse"] < 0.86
    model, values = mfrec.load("model"), np.array([5, 5, 1, 4, 1, 5])
    folded = model.fold_in(mfrec.Ratings.from_arrays(["new"] * 6, model.item_ids[:6], values))
    row = np.append(folded.user_factors[-1], folded.user_biases[-1] / model.unit).astype(float)

    def objective(row):
        predictions = model.item_factors[:6] @ row[:-1] + row[-1] + model.item_biases[:6] / model.unit
        penalty = 6 * model.config["reg"] + model.config["reg_count"]
        return sum(map(VALUES[loss], (values - model.mean) / model.unit, predictions)) + penalty / 2 * row @ row

    assert all(objective(row + step) > objective(row) for step in np.r_[np.eye(17), -np.eye(17)] * 0.01)
