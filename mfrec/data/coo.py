"""Ratings in memory: three columns, 12 bytes a rating, and optional timestamps."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mfrec.data.batch import NO_TIMES, Batch, Numbering
from mfrec.data.ids import IdMap, first_true
from mfrec.data.repeats import resolve_repeats
from mfrec.data.store import Store, Triplets, held_out_count
from mfrec.errors import InputError, warn
from mfrec.runtime.host import check_memory
from mfrec.runtime.threads import cut

if TYPE_CHECKING:
    from mfrec.data.blocks import Bands, Blocks, Plan

_SPOILT_IDS = [
    (b"E+", r"^\d([.,]\d+)?E\+\d+$", "looks rounded by a spreadsheet, so that ids may have merged"),
    (b".0", r"^\d+\.0$", "looks like a whole number saved as a float. An id is its text: 1.0 and 1 are two ids"),
]


@dataclass(eq=False)
class Coo(Store):
    user: np.ndarray
    item: np.ndarray
    value: np.ndarray
    ids: tuple[IdMap, IdMap]
    time: np.ndarray | str = NO_TIMES  # or why there are none
    duplicates: int = 0
    layouts: dict["Plan", "Blocks"] | None = None

    def __len__(self) -> int:
        return len(self.value)

    def in_memory(self) -> "Coo":
        return self

    def batches(self) -> Iterator[Triplets]:
        return (Triplets(self.user[rows], self.item[rows], self.value[rows]) for rows in cut(len(self), 1 << 22))

    def blocks(self, plan: "Plan") -> "Blocks":
        from mfrec.data.blocks import lay_out

        layouts = {} if self.layouts is None else self.layouts
        if plan not in layouts:
            layouts[plan] = lay_out(Triplets(self.user, self.item, self.value), self.summary.counts, plan)
        return layouts[plan]

    def in_bands(self, sides: tuple["Bands", "Bands"], threads: int) -> "Blocks":
        from mfrec.data.blocks import sort_into_blocks

        # By user saves fetching rows, but takes a counter for each user in each block.
        by_user = len(sides[0].rows) * len(sides[1]) < 2 * len(self)
        return sort_into_blocks(Triplets(self.user, self.item, self.value), sides, by_user, threads)

    def keeping_layouts(self) -> "Coo":
        """The same ratings for many runs, which lay them out only once."""
        return replace(self, layouts={})

    def select(self, mask: np.ndarray) -> "Coo":
        time = self.time if isinstance(self.time, str) else self.time[mask]
        return replace(
            self, user=self.user[mask], item=self.item[mask], value=self.value[mask], time=time, layouts=None
        )

    def split(self, share: float, seed: int, by: str) -> tuple["Coo", "Coo"]:
        count = held_out_count(len(self), share)
        held = np.zeros(len(self), bool)
        if by == "random":
            from mfrec.data.tally import choose

            choose(held, count, seed)
        elif isinstance(self.time, str):
            raise InputError(f"--split {by} needs timestamps. {self.time}")
        elif by == "time":
            held[np.argsort(self.time, kind="stable")[-count:]] = True
        else:
            order = np.lexsort((self.time, self.user))
            counts = self.summary.counts[0]
            first_held = np.cumsum(counts) - np.minimum(np.ceil(counts * share - 1e-9), counts - 1)
            held[order] = np.arange(len(self)) >= first_held[self.user[order]]
            if not held.any():
                raise InputError("--split last needs a user with two ratings or more.")
        return self.select(~held), self.select(held)


def gather(batches: Iterable[Batch], duplicates: str | None, threads: int, source: str) -> Coo:
    """Join batches under one numbering, and resolve repeats unless `duplicates` is None."""
    columns = {"user": np.empty(0, np.int32), "item": np.empty(0, np.int32), "value": np.empty(0, np.float32)}
    columns["time"] = np.empty(0, np.float64)
    numbering = Numbering(threads)
    no_times = ""
    for batch in numbering.renumber(batch for batch in batches if len(batch.value)):
        if isinstance(batch.time, str) and not no_times:
            no_times = batch.time
            del columns["time"]
        start = len(columns["value"])
        size = start + len(batch.value)
        check_memory(size * (16 if no_times else 24), "Run 'mfrec prepare' once, and use the folder that it writes.")
        for column, part in zip(columns.values(), (batch.user.codes, batch.item.codes, *batch[2:]), strict=False):
            column.resize(size, refcheck=False)  # the allocator moves pages; nothing is held twice
            column[start:] = part
    pa.default_memory_pool().release_unused()
    ids = numbering.ids[0], numbering.ids[1]
    check_contents(ids, float(columns["value"].min(initial=np.inf)), source)
    if duplicates == "latest" and no_times:
        raise InputError(f"--duplicates latest needs timestamps. {no_times}")
    repeats = resolve_repeats(columns, ids, duplicates) if duplicates else 0
    return Coo(columns["user"], columns["item"], columns["value"], ids, no_times or columns["time"], repeats)


def check_contents(ids: tuple[IdMap, IdMap], lowest: float, source: str) -> None:
    """Refuse an empty set, and warn of one that looks misread."""
    if not len(ids[0]):
        raise InputError(f"There are no ratings in {source}.")
    if lowest > 1e8:
        advice = "Choose the right column with --columns."
        warn(f"The ratings in {source} look like timestamps (the least is {lowest:.0f}). {advice}")
    for side in ids:
        text = side.tensors("")["_id_text"].tobytes()
        for hint, pattern, problem in _SPOILT_IDS:
            if hint in text and (row := first_true(pc.match_substring_regex(side.names, pattern))) is not None:
                warn(f"The id '{side.names[row]}' in {source} {problem}.")
