"""One Ray actor: some bands of users, their blocks, and the CPU backend's engine."""

import numpy as np

from mfrec.backends.base import Epoch, Outcome
from mfrec.backends.cpu import tables
from mfrec.backends.cpu.engine import Bands, Engine
from mfrec.backends.cpu.schedule import Turn
from mfrec.config import Config
from mfrec.data.hold.blocks import Blocks
from mfrec.objectives.scale import Scale


def _own(bands: Bands) -> Bands:
    """A copy to train on. Arrays in the object store are read-only, and snapshots rely on their staying as they are."""
    return {n: tables.copied(band) for n, band in bands.items()}


class Worker:
    def begin(self, config: Config, scale: Scale, blocks: Blocks, group_counts: tuple[int, int]) -> None:
        self.engine = Engine(config, scale, blocks, group_counts)
        self.users: Bands = {}

    def forget(self) -> None:
        vars(self).clear()

    def sums(self, side: int, other: np.ndarray, weight: float) -> dict[int, np.ndarray]:
        return self.engine.sums(side, other, weight)

    def load(self, users: Bands) -> None:
        self.users = _own(users)

    def snapshot(self) -> Bands:
        return self.users

    def sweep(self, items: Bands, epoch: Epoch, turn: Turn) -> tuple[Bands, Outcome]:
        items = _own(items)
        return items, self.engine.sweep(self.users, items, epoch, turn)

    def promote_users(self, in_fp32: np.ndarray) -> int:
        self.engine.promote(self.users, in_fp32)
        return tables.factor_bytes(self.users)

    def promote(self, items: Bands, in_fp32: np.ndarray) -> tuple[Bands, int]:
        self.engine.promote(items := _own(items), in_fp32)
        return items, tables.factor_bytes(items)

    def score(self, held_out: Blocks, items: Bands) -> float:
        return self.engine.score(held_out, self.users, items)
