"""Ratings that would make a bad model, and models that are bad, say so."""

import os
import warnings
from pathlib import Path

import numpy as np
import pytest

import mfrec
from tests.helpers import PAPER, triplets


def with_values(values, **options):
    n = np.arange(len(values))
    return mfrec.Ratings.from_arrays(n // 7, 100 + n % 7, values, **options)


STARS = np.arange(60) % 5 + 1


@pytest.mark.parametrize(("scale", "code"), [(STARS, -1), (STARS * 5 - 15, 99), (STARS * 20, 255), (STARS, -9)])
def test_a_code_for_unrated_is_named_and_can_be_dropped(scale, code):
    values = np.r_[scale, [code] * 9]
    with pytest.warns(mfrec.MfrecWarning, match=f"9 rating.*--missing {code}"):
        with_values(values)
    assert triplets(with_values(values, missing=code)) == triplets(with_values(scale))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values",
    [
        STARS % 2 * 2 - 1,
        STARS % 3 - 1,
        STARS - 2.5,
        np.r_[9 + STARS % 2, 1],
        np.arange(100),
        np.arange(256),
        np.r_[[0] * 97, 100, 100, 100],
        1 + np.arange(300) ** 3 // 10**4,
    ],
)
def test_ordinary_scales_draw_no_warning(values):
    mfrec.Ratings.from_arrays(
        np.arange(len(values)), np.arange(len(values)), np.float32(values) + (values.max() > 999) / 2
    )


def test_ids_among_the_ratings_are_named():
    with pytest.warns(mfrec.MfrecWarning, match="look like ids.*--columns"):
        mfrec.Ratings.from_arrays(np.arange(60) // 5, STARS, np.arange(60) * 13)


@pytest.mark.parametrize(
    "pair", [("Am\u00e9lie", "Ame\u0301lie"), ("a b", "a  b"), ("a b", "a\u00a0b"), ("a", "a "), ("a", "a\u200b")]
)
def test_ids_that_look_alike_are_named(pair):
    with pytest.warns(mfrec.MfrecWarning, match="differ only in spaces or Unicode form"):
        assert mfrec.Ratings.from_arrays(["u"] * 3, ["x", *pair], [1, 2, 3]).describe()["items"] == 3
    model = mfrec.train(mfrec.Ratings.from_arrays(["u", "u"], ["x", pair[0]], [1, 2]), factors=2)
    with pytest.warns(mfrec.MfrecWarning) as caught:
        model.evaluate(mfrec.Ratings.from_arrays(["u", "u"], ["x", pair[1]], [1, 2]))
    assert "only in spaces or Unicode form" in str(caught[0].message)


@pytest.mark.parametrize("wild", [[1e6], [-1e6], [55, 4e4, -300]])
@pytest.mark.parametrize("prepared", [False, True])
def test_wild_values_do_not_ruin_the_rest(cli, small, wild, prepared):
    train, test = small.split(0.1)
    users, items, values = train.to_arrays()
    values[: len(wild)] = wild
    Path("r").write_text("".join(f"{u},{i},{v}\n" for u, i, v in zip(users, items, values, strict=True)))
    assert f"{len(wild)} rating(s) in r" in cli(*(["prepare", "r", "--out=p"] if prepared else ["inspect", "r"])).err
    with warnings.catch_warnings(action="ignore"):
        model = mfrec.train("p" if prepared else "r", factors=16, reg=0.05)
    assert model.evaluate(test).rmse == pytest.approx(
        mfrec.train(train, factors=16, reg=0.05).evaluate(test).rmse, rel=0.01
    )


@pytest.mark.parametrize("settings", [{}, PAPER | {"epochs": 20, "rescale": "0,2"}], ids=["default", "paper"])
def test_a_report_has_the_mean_and_the_biases_alone(sample, settings):
    with mfrec.Trainer(sample[0], test=sample[1], **settings | {"factors": 16}) as trainer:
        list(trainer)
        report = trainer.report()
    (user, item, value), (test_user, test_item, truth) = (
        [own.astype(float) for own in part.to_arrays()] for part in sample
    )
    user, item, biases = user.astype(int), item.astype(int), [np.zeros(2001), np.zeros(2001)]
    for side, (own, other) in [(1, (item, user)), (0, (user, item))] * 10:
        rest = value - value.mean() - biases[1 - side][other]
        biases[side] = np.bincount(own, rest, 2001) / (np.bincount(own, minlength=2001) + 4)
    fitted = value.mean() + biases[0][test_user.astype(int)] + biases[1][test_item.astype(int)]
    expected = {
        name: np.sqrt(np.mean((own - truth) ** 2))
        for name, own in (("mean", value.mean()), ("biases", fitted.clip(1, 5)))
    }
    assert report["baselines"] == pytest.approx(expected, rel=2e-4) and report["rmse"] < expected["mean"]


def test_a_model_that_is_worse_than_the_mean_says_so(cli, write):
    train = write("".join(f"u{u},i{i},{1 + 4 * (u % 2)}\n" for u in range(6) for i in range(6)), "train")
    test = write("u0,i9,4\nu1,i9,2\n", "test")
    for done in (cli("train", train, "--test", test, "--out=m"), cli("evaluate", "m", test)):
        assert "the mean rating alone gives 1.0000" in done.err and done.rows[0][-2:] == ["mean_rmse", "biases_rmse"]
    assert "worse" not in cli("evaluate", "m", train).err


@pytest.mark.parametrize("precision", ["mascot", "mpt", "muppet", "afp"])
def test_the_papers_setting_on_a_large_scale(small, precision):
    users, items, stars = small.to_arrays()
    ratings, settings = (
        mfrec.Ratings.from_arrays(users, items, (stars - 1) * 250),
        PAPER | {"precision": precision, "epochs": 4, "threads": 1},
    )
    with pytest.raises(mfrec.DivergenceError, match="--rescale 1,5"):
        mfrec.train(
            ratings, **settings | {"lr": 1000} if precision == "muppet" else settings
        )  # 8 bits hold muppet back
    rescaled, plain = mfrec.train(ratings, **settings, rescale=(1, 5)), mfrec.train(small, **settings)
    np.testing.assert_allclose(rescaled.predict(users, items) / 250 + 1, plain.predict(users, items), atol=0.02)


def test_real_sets_draw_no_warning(real):
    with warnings.catch_warnings(action="error"):
        for path in Path(os.environ["MFREC_DATA"]).glob("*/*"):
            if path.name in ("train.tsv", "test.tsv", "u.data", "ratings.csv", "ratings.dat", "user_artists.dat"):
                assert len(mfrec.read_ratings(path))
