"""The values that training starts from. They are made in the backend's own arrays, on its device."""

from dataclasses import replace

import numpy as np

from mfrec.backends.arrays import Array, Arrays
from mfrec.backends.base import Backend, Job, Rows, State
from mfrec.config import AUDIENCE_FACTORS, Config
from mfrec.training.audience import audience_factors
from mfrec.training.biases import initial_biases


def random_rows(arrays: Arrays, counts: Array, in_fp32: np.ndarray, config: Config, side: int) -> Rows:
    """Random factors, zero for a row without ratings, and no bias."""
    xp, count = arrays.xp, len(counts)
    dtype = xp.float32 if in_fp32.any() else xp.float16
    factors = arrays.normal((count, config.factors), dtype, config.init_std, [config.seed, 3, side])
    factors[counts == 0] = 0
    if config.nonnegative:
        factors = xp.abs(factors)
    return Rows(
        factors,
        bias=arrays.zeros(count, xp.float32),
        prior=arrays.zeros(count, xp.float32),
        reg=arrays.asarray(config.penalties(counts), xp.float32),
        updates_per_epoch=arrays.asarray(counts, xp.float32),
        last_step=arrays.zeros(count, xp.int32),
        in_fp32=arrays.asarray(in_fp32),
        moments=arrays.zeros((count, config.step_rule.moments, config.factors), xp.float32),
    )


def start_passes(config: Config) -> int:
    """The passes over the ratings for each part of the start. Four gain 0.1% of RMSE, but would slow a short run."""
    return 2 if config.epochs < 8 else 4


def weighted_counts(backend: Backend, job: Job) -> tuple[np.ndarray, np.ndarray]:
    """The sum of each row's weights, which stands in for its count wherever the backend's sums are averaged."""
    if not job.weighted or not job.config.by_sgd:
        return job.counts
    users, items = (backend.sums(side, np.ones((len(job.counts[1 - side]), 1), np.float32), 0.0) for side in (0, 1))
    return users[:, 0].astype(np.float64), items[:, 0].astype(np.float64)


def device_counts(backend: Backend, job: Job) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Plain and weighted. They are floats, because Torch would divide integers in float32 where NumPy takes float64."""
    users, items = (backend.arrays.asarray(side, backend.arrays.xp.float64) for side in job.counts)
    return (users, items), weighted_counts(backend, job) if job.weighted else (users, items)


def initial_state(backend: Backend, job: Job, in_fp32: tuple[np.ndarray, np.ndarray]) -> State:
    arrays, xp, config = backend.arrays, backend.arrays.xp, job.config
    counts, weighted = device_counts(backend, job)
    if config.solver == "gibbs":  # the mean of no draws
        users, items = (random_rows(arrays, counts[n], in_fp32[n], replace(config, init_std=0), n) for n in (0, 1))
        return users, items
    audience = audience_factors(backend, job, weighted, start_passes(config)) if config.audience_factors else None
    users, items = (random_rows(arrays, counts[side], in_fp32[side], config, side) for side in (0, 1))
    if audience is not None:
        users.factors[:, :AUDIENCE_FACTORS], items.factors[:, :AUDIENCE_FACTORS] = 0, audience
    if config.biases and not config.objective.predicts_ratings:  # popularity: the best ranking without factors
        popularity = xp.log(counts[1].clip(min=1) / counts[1][counts[1] > 0].mean())
        items.bias[:] = items.prior[:] = popularity * (counts[1] > 0)
    elif config.biases:
        initial_biases(backend, job, weighted, (users, items), start_passes(config) - 1)
    return users, items
