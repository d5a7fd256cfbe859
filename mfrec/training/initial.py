"""The values that training starts from. They are made in the backend's own arrays, on its device."""

import numpy as np

from mfrec.backends.arrays import Array, Arrays
from mfrec.backends.base import Backend, Job, Rows, State
from mfrec.config import IMPLICIT, Config
from mfrec.training.biases import initial_biases
from mfrec.training.implicit import implicit_factors


def random_rows(arrays: Arrays, counts: Array, wide: np.ndarray, config: Config, side: int) -> Rows:
    """Random factors, zero for a row without ratings, and no bias."""
    xp, count = arrays.xp, len(counts)
    dtype = xp.float32 if wide.any() else xp.float16
    factors = arrays.normal((count, config.factors), dtype, config.init_std, [config.seed, 3, side])
    factors[counts == 0] = 0
    return Rows(
        factors,
        bias=arrays.zeros(count, xp.float32),
        prior=arrays.zeros(count, xp.float32),
        reg=arrays.asarray(config.penalties(counts), xp.float32),
        pace=arrays.asarray(counts, xp.float32),
        touched=arrays.zeros(count, xp.int32),
        wide=arrays.asarray(wide),
        moments=arrays.zeros((count, config.step_rule.moments, config.factors), xp.float32),
    )


def start_passes(config: Config) -> int:
    """Over the ratings, for each part of the start. More gain 0.1% of RMSE, and would weigh on a short run."""
    return 2 if config.epochs < 8 else 4


def initial_state(backend: Backend, job: Job, wide: tuple[np.ndarray, np.ndarray]) -> State:
    arrays, xp, config = backend.arrays, backend.arrays.xp, job.config
    # Floats, because Torch would divide integers in float32 where NumPy takes float64.
    counts = arrays.asarray(job.counts[0], xp.float64), arrays.asarray(job.counts[1], xp.float64)
    implicit = implicit_factors(backend, job, counts, start_passes(config)) if config.implicit else None
    users, items = (random_rows(arrays, counts[side], wide[side], config, side) for side in (0, 1))
    if implicit is not None:
        users.factors[:, :IMPLICIT], items.factors[:, :IMPLICIT] = 0, implicit
    if config.biases and not config.objective.predicts_ratings:  # popularity: the best ranking without factors
        popularity = xp.log(counts[1].clip(min=1) / counts[1][counts[1] > 0].mean())
        items.bias[:] = items.prior[:] = popularity * (counts[1] > 0)
    elif config.biases:
        initial_biases(backend, counts, (users, items), start_passes(config) - 1)
    return users, items
