"""The parts of a split as one set again, without a copy of their ratings."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from mfrec.data.hold.coo import in_memory
from mfrec.data.hold.record import Columns
from mfrec.data.hold.store import Store

if TYPE_CHECKING:
    from mfrec.data.hold.blocks import Bands, Blocks, Plan


class Rejoined(Store):
    """It can be read in batches as it is. To lay it out or to split it takes a copy in memory."""

    def __init__(self, *parts: Store) -> None:
        self._parts, first = parts, parts[0]
        self.ids, self.duplicates, self.optional = first.ids, first.duplicates, first.optional
        self.origin, self.on_disk = first.origin, first.on_disk

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def batches(self, optional: tuple[str, ...] = ()) -> Iterator[Columns]:
        return (batch for part in self._parts for batch in part.batches(optional))

    def blocks(self, plan: "Plan") -> "Blocks":
        return in_memory(self).blocks(plan)

    def in_bands(self, sides: tuple["Bands", "Bands"], threads: int) -> "Blocks":
        return in_memory(self).in_bands(sides, threads)

    def split(self, share: float, seed: int, by: str) -> tuple[Store, Store]:
        return in_memory(self).split(share, seed, by)

    def clipped(self, low: float, high: float) -> Store:
        return Rejoined(*(part.clipped(low, high) for part in self._parts))
