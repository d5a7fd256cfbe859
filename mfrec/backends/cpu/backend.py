"""The CPU backend: all bands in this process."""

import numpy as np

from mfrec.backends.base import HALF, ROW, Epoch, Job, Outcome, Rows, State, padded, storage_of
from mfrec.backends.cpu import simd, tables
from mfrec.backends.cpu.engine import Engine
from mfrec.backends.cpu.tables import Band
from mfrec.config import Config
from mfrec.data.blocks import Blocks, Plan, fastest_bands, most_bands, sort_into_blocks
from mfrec.data.store import Triplets
from mfrec.runtime.threads import parallel

DETERMINISTIC_THREADS = 8  # the bands must not depend on the real number of threads


def plan_for(job: Job) -> Plan:
    config, ratings = job.config, job.ratings
    if config.loss == "softmax":  # negatives come from all items, and a user's positives share them
        return Plan(1, "runs", config.seed, config.threads)
    if config.order == "shuffled":
        bands = min(DETERMINISTIC_THREADS, most_bands(len(ratings))) if config.deterministic else 1
    else:
        row_bytes = padded(config.factors) * (2 if storage_of(config) == HALF else 4)
        threads = DETERMINISTIC_THREADS if config.deterministic else config.threads
        bands = fastest_bands(ratings.summary.counts, row_bytes, threads)
    return Plan(bands, config.order, config.seed, config.threads)


def blank_rows(count: int, config: Config, half: bool) -> Rows:
    """Room for exported rows."""
    moments = np.empty((count, 2 * (config.optimizer == "adam"), config.factors), np.float32)
    factors = np.empty((count, config.factors), np.float16 if half else np.float32)
    return Rows(factors, np.empty(count, ROW), np.empty(count, bool), moments)


class CpuBackend:
    name = "cpu"

    def __init__(self, job: Job) -> None:
        self.job = job
        self.device = f"{job.config.threads} thread(s), {simd.instruction_set()}"
        self.engine = Engine(job.config, job.scale, job.ratings.blocks(plan_for(job)), job.group_counts)
        self.sides = self.engine.blocks.sides
        self.bands: tuple[dict[int, Band], dict[int, Band]] = ({}, {})
        self._all = [(side, n) for side in (0, 1) for n in range(self.engine.blocks.bands)]
        self._watched: dict[str, Blocks] = {}

    def sums(self, side: int, other: np.ndarray, weight: float) -> np.ndarray:
        return self.engine.sums(side, other, weight)

    def load(self, state: State) -> None:
        def pack(key: tuple[int, int]) -> Band:
            side, n = key
            return tables.pack(state[side], self.job.groups[side], self.sides[side][n], self.engine.storage)

        self.bands = ({}, {})
        for (side, n), band in zip(self._all, parallel(pack, self._all, self.job.config.threads), strict=True):
            self.bands[side][n] = band

    def export(self) -> State:
        storage = self.engine.storage
        half = not any(tables.wide_rows(self.bands[side][n], storage).any() for side, n in self._all)
        users, items = (blank_rows(len(side.rows), self.job.config, half) for side in self.sides)

        def unpack(key: tuple[int, int]) -> None:
            side, n = key
            tables.unpack(self.bands[side][n], storage, (users, items)[side], self.sides[side][n])

        parallel(unpack, self._all, self.job.config.threads)
        return users, items

    def run_epoch(self, epoch: Epoch) -> Outcome:
        return self.engine.sweep(*self.bands, epoch)

    def promote(self, wide: tuple[np.ndarray, np.ndarray]) -> None:
        def widen(key: tuple[int, int]) -> None:
            side, n = key
            self.bands[side][n] = tables.promoted(self.bands[side][n], wide[side], self.engine.width)

        parallel(widen, self._all, self.job.config.threads)

    def watch(self, name: str, ratings: Triplets) -> None:
        self._watched[name] = sort_into_blocks(ratings, self.sides, True, self.job.config.threads)

    def score(self, name: str) -> float:
        return self.engine.score(self._watched[name], *self.bands)

    def factor_bytes(self) -> int:
        return sum(self.bands[side][n].factors.nbytes for side, n in self._all)

    def close(self) -> None:
        self.bands = ({}, {})
        self._watched.clear()
        del self.engine
