"""Weights in a model of ratings."""

import numpy as np
import pytest

import mfrec
from tests.helpers import same_factors

QUICK = {"factors": 16, "epochs": 5, "reg": 0.02, "threads": 1}


@pytest.fixture(scope="module")
def spoilt(sample):
    """Training columns in which every third rating is noise and has next to no weight."""
    users, items, values = sample[0].to_arrays()
    noise = np.arange(len(values)) % 3 == 0
    values[noise] = np.random.default_rng(0).choice([1, 5], noise.sum())
    return users, items, values, np.where(noise, 0.001, 7)


def as_text(columns, header):
    return header + "".join(f"{u},{i},{r},{w}\n" for u, i, r, w in zip(*columns, strict=True))


@pytest.mark.parametrize("settings", [{}, {"optimizer": "adam"}, {"factors": 32}], ids=str)
def test_ratings_of_little_weight_do_little_harm(sample, spoilt, settings):
    weighted, plain = (
        mfrec.train(mfrec.Ratings.from_arrays(*spoilt[:3], weights=weights), **QUICK | settings)
        .evaluate(sample[1])
        .rmse
        for weights in (spoilt[3], None)
    )
    assert weighted < 0.97 * plain


def test_a_weight_column_is_used_only_if_it_is_named_also_from_a_prepared_folder(cli, write, sample, spoilt):
    path = write(as_text(spoilt, "user,item,rating,weight\n"))
    plain = mfrec.train(mfrec.Ratings.from_arrays(*spoilt[:3]), **QUICK)
    assert same_factors(mfrec.train(path, **QUICK), plain) and same_factors(
        mfrec.train(mfrec.read_ratings(path), **QUICK), plain
    )
    weighted = mfrec.train(mfrec.Ratings.from_arrays(*spoilt[:3], weights=spoilt[3]), **QUICK)
    assert same_factors(mfrec.train(path, columns="weight=weight", **QUICK), weighted)
    for flags, like in (([], plain), (["--columns", "user,item,rating,weight"], weighted)):
        cli("prepare", path, "--out", "p", *flags)
        found, expected = (model.evaluate(sample[1]).rmse for model in (mfrec.train("p", **QUICK), like))
        assert found == pytest.approx(expected, rel=0.01)


def test_fold_in_takes_weights(model):
    def new_user(values, weights=None):
        ratings = mfrec.Ratings.from_arrays(["new"] * 2, model.item_ids[:2], values, weights=weights)
        return model.fold_in(ratings).predict("new", model.item_ids[5])

    assert new_user([5, 1], [1, 0]) == new_user([5, 3], [1, 0]) > new_user([5, 1]) > new_user([5, 1], [0, 1])


@pytest.mark.parametrize(
    ("weight", "settings", "message"),
    [
        (1, {"loss": "softmax"}, "--loss softmax takes no weights"),
        (0, {}, "All the weights are 0"),
        (-1, {}, "Only a model of lists takes negative"),
    ],
)
def test_weights_that_cannot_be_used_are_refused(weight, settings, message):
    with pytest.raises(mfrec.InputError, match=message):
        mfrec.train(mfrec.Ratings.from_arrays([1, 2], [1, 1], [1, 2], weights=[weight] * 2), **settings)
