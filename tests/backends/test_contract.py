"""What every backend must do. Without a GPU, cuda runs the shipped kernel through Triton's interpreter."""

from dataclasses import replace

import numpy as np
import pytest

from mfrec.backends import open_backend
from mfrec.backends.base import Epoch, error_limit
from mfrec.data.hold.coo import Coo
from tests.backends.harness import RUNNERS, disjoint_ratings, exported, open_loop, random_ratings, streaming
from tests.helpers import ONE_CLUSTER, PLAIN
from tests.reference import Reference, update

MODELS = pytest.mark.parametrize("model", [{}, PLAIN], ids=["default", "plain"])


@pytest.fixture(params=["cpu", "cuda", "cuda-streamed", pytest.param("ray", marks=ONE_CLUSTER)])
def name(request):
    if request.param == "cuda-streamed":
        with streaming(piece=16):
            yield "cuda"
    else:
        yield request.param


def some_ratings():
    return random_ratings(9, 11, 60)


def follow(name, backend, reference, epoch, steps=1):
    outcome, visits = RUNNERS[name](backend, epoch)
    coo = backend.job.ratings
    assert sorted(visit[:2] for visit in visits) == sorted(zip(coo.user, coo.item, strict=True))
    loss, gradients = reference.run(visits, epoch, error_limit(backend.job.config, backend.job.scale))
    reference.check(exported(backend), steps)
    assert outcome.loss == pytest.approx(loss, rel=1e-3 * steps)
    return outcome, gradients


def test_the_reference_gives_the_worked_example():
    assert update(1, 2, 5 - 1 * 2, 0.1, 0.1, 0, 0) == pytest.approx((1.6, 2.3))


def test_the_worked_example(name):
    ratings = disjoint_ratings(1)
    ratings.value[:] = 5
    with open_loop(name, ratings, **PLAIN | {"factors": 1, "reg": 0}) as loop:
        users, items = exported(loop.backend)
        users.factors[0], items.factors[0] = 1, 2
        loop.backend.load((users, items))
        assert loop.backend.run_epoch(Epoch(0, 0.1, 0)).loss == 3**2 / 2
        assert [rows.factors[0, 0] for rows in exported(loop.backend)] == pytest.approx([1.6, 2.3])


@pytest.mark.parametrize(
    ("factors", "order"),
    [(1, "users"), (7, "shuffled"), (64, "users"), (100, "users"), (128, "shuffled"), (144, "users")],
)
@MODELS
def test_fp32_follows_the_reference(name, model, factors, order):
    with open_loop(name, some_ratings(), factors=factors, order=order, **model) as loop:
        reference = Reference(exported(loop.backend), loop.job)
        for number in range(2):
            follow(name, loop.backend, reference, Epoch(number, 0.05, 0.0 if model else 0.3))


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@MODELS
def test_fp16_follows_the_reference(name, model, rounding):
    with open_loop(name, some_ratings(), precision="fp16", rounding=rounding, **model) as loop:
        follow(
            name,
            loop.backend,
            Reference(exported(loop.backend), loop.job),
            Epoch(0, 0.05, 0),
            1 if rounding == "nearest" else 4,
        )
        state = exported(loop.backend)
        assert state[0].factors.dtype == np.float16
        assert loop.backend.factor_bytes() == 2 * 16 * sum(len(rows.in_fp32) for rows in state)


@pytest.mark.parametrize("precision", ["mascot", "switch"])
@MODELS
def test_sampling_and_promotion(name, model, precision):
    with open_loop(name, some_ratings(), precision=precision, sample_share=0.3, groups=3, **model) as loop:
        job = loop.job
        if precision == "mascot":
            job = replace(job, groups=tuple((np.arange(len(side)) % 3).astype(np.int32) for side in job.groups))
        start, backend = exported(loop.backend), open_backend(job)
        backend.load(start)
        reference = Reference(start, job)
        for number in range(3):
            outcome, gradients = follow(name, backend, reference, Epoch(number, 0.05, 0, sample=True), number + 1)
            for side in (0, 1):
                assert gradients[side][:, -1].sum() > 0
                np.testing.assert_allclose(outcome.gradients[side], gradients[side], rtol=5e-3, atol=5e-3)
            in_fp32 = tuple(np.arange(job.group_counts[side]) <= number - side for side in (0, 1))
            before = exported(backend)
            backend.promote(in_fp32)
            reference.promote(in_fp32)
            for old, new in zip(before, exported(backend), strict=True):
                np.testing.assert_array_equal(old.factors, new.factors)
            assert backend.factor_bytes() == 2 * 16 * sum(len(rows) + rows.sum() for rows in reference.in_fp32)
        backend.close()


@pytest.mark.parametrize(("rounding", "moved"), [("nearest", 0), ("stochastic", 2**-12)])
def test_a_step_below_fp16s_resolution_survives_only_stochastic_rounding(name, rounding, moved):
    ratings = disjoint_ratings(150)
    ratings.value[:] = 17
    with open_loop(name, ratings, **PLAIN | {"reg": 0}, factors=16, precision="fp16", rounding=rounding) as loop:
        state = exported(loop.backend)
        state[0].factors[:] = state[1].factors[:] = 1
        loop.backend.load(state)
        loop.backend.run_epoch(Epoch(0, 2**-12, 0))  # the error is 1, and the next fp16 is 1 + 2**-10
        for rows in exported(loop.backend):
            assert rows.factors[:-1].astype(np.float64).mean() - 1 == pytest.approx(moved, rel=0.15)


def test_an_outlier_pulls_no_harder_than_the_limit(name):
    ratings = some_ratings()
    ratings.value[0] = 1e4
    del ratings.summary
    with open_loop(name, ratings) as loop:
        assert error_limit(loop.config, loop.job.scale) == 5
        follow(name, loop.backend, Reference(exported(loop.backend), loop.job), Epoch(0, 0.05, 0))


@pytest.mark.parametrize("precision", ["fp32", "fp16", "mascot"])
def test_rows_without_ratings_guard_their_neighbours(name, precision):
    whole = disjoint_ratings(40)
    ratings = Coo(whole.columns[1::2], whole.ids)
    with open_loop(name, ratings, precision=precision, factors=40) as loop:
        state = exported(loop.backend)
        for rows in state:
            rows.factors[::2], rows.bias[::2] = 0.375, 7
        loop.backend.load(state)
        loop.backend.run_epoch(Epoch(0, 0.05, 0))
        for old, new in zip(state, exported(loop.backend), strict=True):
            assert (new.factors[::2] == 0.375).all() and (new.bias[::2] == 7).all()
            assert (new.factors[1::2] != old.factors[1::2]).any(axis=1).all()


@pytest.mark.parametrize("columns", [1, 16])
@pytest.mark.parametrize("side", [0, 1])
def test_sums(name, side, columns):
    ratings = random_ratings(30, 20, 200)
    with open_loop(name, ratings) as loop:
        rows = ratings.user, ratings.item
        other = np.random.default_rng(0).normal(size=(len(loop.job.counts[1 - side]), columns)).astype(np.float32)
        expected = np.zeros((len(loop.job.counts[side]), columns))
        scaled = (ratings.value - loop.job.scale.mean) / loop.job.scale.unit
        np.add.at(expected, rows[side], 0.5 * scaled[:, None] + other[rows[1 - side]])
        arrays = loop.backend.arrays
        found = arrays.to_numpy(loop.backend.sums(side, arrays.asarray(other), 0.5))
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "mascot"])
def test_score_clips_predictions_but_not_an_overflow(name, precision):
    ratings = random_ratings(30, 20, 200)
    with open_loop(name, ratings, init_std=0.8, precision=precision, groups=4) as loop:
        if precision == "mascot":
            loop.backend.promote(tuple(np.arange(count) % 2 == 0 for count in loop.job.group_counts))
        users, items = exported(loop.backend)
        score = (users.factors[ratings.user].astype(float) * items.factors[ratings.item]).sum(1)
        score += users.bias[ratings.user] + items.bias[ratings.item]
        predictions = (loop.job.scale.mean + loop.job.scale.unit * score).clip(1, 5)
        assert loop.backend.score("test") == pytest.approx(((predictions - ratings.value) ** 2).sum(), rel=1e-5)
        users.factors[0, 0] = np.inf
        loop.backend.load((users, items))
        assert np.isnan(loop.backend.score("test"))
