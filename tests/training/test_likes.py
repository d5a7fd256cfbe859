"""Models of likes and dislikes, and models without factors."""

import numpy as np
import pytest
from sklearn import metrics

import mfrec
from tests.helpers import ratings_of, same_factors

SETTINGS = {"loss": "logistic", "factors": 16, "deterministic": True}


def test_the_metrics_are_those_of_scikit_learn(sample, tmp_path):
    mfrec.train(sample[0], likes_from=4, test=sample[1], **SETTINGS).save(tmp_path / "model")
    model, (users, items, stars) = mfrec.load(tmp_path / "model"), sample[1].to_arrays()
    found, chances = model.evaluate(sample[1]), model.predict(users, items)
    assert found.log_loss == pytest.approx(metrics.log_loss(stars >= 4, chances), rel=1e-5)
    assert found.auc == pytest.approx(metrics.roc_auc_score(stars >= 4, chances)) and found.auc > 0.7
    assert found.accuracy == metrics.accuracy_score(stars >= 4, chances > 0.5)
    assert found.rmse**2 == pytest.approx(metrics.brier_score_loss(stars >= 4, chances), rel=1e-5)
    assert model.history[-1]["test_log_loss"] == pytest.approx(found.log_loss)
    assert model.predict("new", "new") == pytest.approx(np.mean(sample[0].to_arrays()[2] >= 4))


def test_any_two_values_are_a_dislike_and_a_like(small):
    users, items, stars = small.to_arrays()
    expected = mfrec.train(mfrec.Ratings.from_arrays(users, items, stars), likes_from=4, **SETTINGS)
    for dislike, like in ((0, 1), (-1, 1), (10, 20)):
        model = mfrec.train(mfrec.Ratings.from_arrays(users, items, np.where(stars >= 4, like, dislike)), **SETTINGS)
        assert same_factors(model, expected)
        for kind, value in ((np.greater, like), (np.less, dislike)):
            new = mfrec.Ratings.from_arrays(["new"] * 20, model.item_ids[:20], [value] * 20)
            for later in (mfrec.update(model, new), model.fold_in(new)):
                assert kind(later.predict("new", items[0]), model.predict("new", items[0]))


@pytest.mark.parametrize(
    ("text", "given", "cause"),
    [
        ("a x 1 / a y 3 / b x 5", {"loss": "hinge"}, "--likes-from"),
        ("a x 1 / a y 3 / b x 5", {"loss": "hinge", "likes_from": 6}, "both likes and dislikes"),
        ("a x 1 / b x 1", {"loss": "logistic"}, "--goal lists"),
        ("a x -1 / b x 1", {"loss": "kl"}, "at least 0"),
        ("a x 1 / b x 2", {"l1": 0.1, "precision": "fp16"}, "--l1 0.1 needs --precision fp32"),
        ("a x 1 / b x 2", {"nonnegative": True, "biases": False}, "--no-standardize"),
        ("a x 1 / b x 2", {"factors": 0, "goal": "lists"}, "--factors 0"),
    ],
)
def test_what_does_not_suit_is_refused(text, given, cause):
    with pytest.raises(mfrec.InputError, match=cause):
        mfrec.train(ratings_of(text), **given)


@pytest.mark.parametrize("given", [{"nonnegative": True}, {"l1": 0.02}])
def test_constraints_hold_for_users_who_come_later(small, given):
    model = mfrec.train(small, factors=16, **given)
    new = mfrec.Ratings.from_arrays(["new"] * 6, model.item_ids[:6], [5, 1, 5, 1, 4, 2])
    for later in (model.fold_in(new), mfrec.update(model, new)):
        assert (abs(later.user_factors[-1]) < 1e-5).any() and (later.user_factors.min() >= 0) == (
            "nonnegative" in given
        )


def test_a_model_without_factors_does_all_that_it_can(sample, cli):
    report = cli("train", "--factors=0", "--out=model", "--json", "--checkpoint=run").json
    assert report["rmse"] == pytest.approx(report["baselines"]["biases"], rel=0.01)
    model = mfrec.load("model", mmap=True)
    expected = model.mean + model.user_biases[0] + model.item_biases[0]
    assert model.user_factors.shape[1] == 0 and model.predict(model.user_ids[0], model.item_ids[0]) == pytest.approx(
        expected
    )
    best = model.item_ids[model.item_biases.argmax()]
    assert model.recommend(1, include_seen=True)[0][0] == model.recommend([1, 2], include_seen=True)[1][0][0] == best
    new = mfrec.Ratings.from_arrays(["new"] * 5, model.item_ids[:5], [5] * 5)
    assert model.fold_in(new).user_biases[-1] > 0 and mfrec.update(model, new).user_biases[-1] > 0
    assert cli("export", "model", "--format=libmf", "--out=libmf") and model.recommend(history=[7])
    assert "no factors" in cli("similar", "model", "--item=7", status=2).err
