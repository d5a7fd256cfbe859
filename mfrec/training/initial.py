"""The values that training starts from."""

import numpy as np

from mfrec.backends.base import ROW, Backend, Job, Rows, State
from mfrec.config import IMPLICIT, Config
from mfrec.runtime.jit import kernel, mix
from mfrec.runtime.threads import cut, parallel
from mfrec.training.biases import initial_biases
from mfrec.training.implicit import implicit_factors


@kernel
def _fill_normal(values: np.ndarray, counter: int, std: np.float32) -> None:
    """Near-normal noise: the sum of four random bytes. It depends on the counter alone, not on who computes it."""
    for n in range(len(values)):
        bits = np.uint32(mix(counter + n))
        pairs = (bits & np.uint32(0x00FF00FF)) + (bits >> np.uint32(8) & np.uint32(0x00FF00FF))
        total = np.int32((pairs & np.uint32(0xFFFF)) + (pairs >> np.uint32(16)) - 510)
        values[n] = np.float32(total) * (std * np.float32(1 / 147.8))


def random_rows(counts: np.ndarray, wide: np.ndarray, config: Config, side: int) -> Rows:
    """Random factors, zero for a row without ratings, and no bias."""
    factors = np.empty((len(counts), config.factors), np.float32 if wide.any() else np.float16)
    start = int(np.random.default_rng([config.seed, 3, side]).integers(2**62))

    def fill(rows: slice) -> None:
        part = factors[rows].astype(np.float32, copy=False)
        _fill_normal(part.reshape(-1), start + rows.start * config.factors, np.float32(config.init_std))
        factors[rows] = part

    parallel(fill, cut(len(counts), (1 << 19) // config.factors), config.threads)
    factors[counts == 0] = 0
    state = np.zeros(len(counts), ROW)
    state["pace"] = counts
    state["reg"] = penalties(counts, config)
    return Rows(
        factors, state, wide, np.zeros((len(counts), 2 * (config.optimizer == "adam"), config.factors), np.float32)
    )


def penalties(counts: np.ndarray, config: Config) -> np.ndarray:
    return config.reg + config.reg_count / np.maximum(counts, 1)


def start_passes(config: Config) -> int:
    """Over the ratings, for each part of the start. More gain 0.1% of RMSE, and would weigh on a short run."""
    return 2 if config.epochs < 8 else 4


def initial_state(backend: Backend, job: Job, wide: tuple[np.ndarray, np.ndarray]) -> State:
    implicit = implicit_factors(backend, job, start_passes(job.config)) if job.config.implicit else None
    users, items = (random_rows(job.counts[side], wide[side], job.config, side) for side in (0, 1))
    if implicit is not None:
        users.factors[:, :IMPLICIT], items.factors[:, :IMPLICIT] = 0, implicit
    if job.config.biases and job.config.loss == "softmax":  # popularity: what the loss fits without factors
        popularity = np.log(np.maximum(job.counts[1], 1) / job.counts[1][job.counts[1] > 0].mean())
        items.state["bias"] = items.state["prior"] = popularity * (job.counts[1] > 0)
    elif job.config.biases:
        initial_biases(backend, job, (users, items), start_passes(job.config) - 1)
    return users, items
