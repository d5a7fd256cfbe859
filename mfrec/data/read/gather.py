"""Joining the batches of one or more files into ratings in memory."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mfrec.data.hold.coo import Coo
from mfrec.data.hold.ids import IdMap, first_true
from mfrec.data.hold.record import OPTIONAL, Columns
from mfrec.data.hold.repeats import resolve_repeats
from mfrec.data.read.batch import Batch, Numbering
from mfrec.errors import InputError, warn
from mfrec.runtime.host import check_memory

_SPOILT_IDS = [
    (b"E+", r"^\d([.,]\d+)?E\+\d+$", "looks rounded by a spreadsheet, so that ids may have merged"),
    (b".0", r"^\d+\.0$", "looks like a whole number saved as a float. An id is its text: 1.0 and 1 are two ids"),
]


def gather(batches: Iterable[Batch], duplicates: str | None, threads: int, source: str) -> Coo:
    """Join batches under one numbering, and resolve repeats unless `duplicates` is None.

    An optional column is kept only if every batch has it.
    """
    arrays, numbering, why_no_times = Columns.empty(0, OPTIONAL).arrays(), Numbering(threads), ""
    for batch in numbering.renumber(batches):
        if "time" in arrays and batch.columns.time is None:
            why_no_times = batch.why_no_times
        arrays = {name: column for name, column in arrays.items() if name in batch.columns.arrays()}
        start = len(arrays["value"])
        size = start + len(batch.columns)
        per_rating = 4 + sum(column.itemsize for column in arrays.values())  # 4 for finding repeats
        check_memory(size * per_rating, "Run 'mfrec prepare' once, and use the folder that it writes.")
        for name, column in arrays.items():
            column.resize(size, refcheck=False)  # the allocator moves pages, so nothing is held twice
            column[start:] = getattr(batch.columns, name)
    pa.default_memory_pool().release_unused()
    ids, columns = (numbering.ids[0], numbering.ids[1]), Columns(**arrays)
    check_contents(ids, float(columns.value.min(initial=np.inf)), source)
    if duplicates == "latest" and columns.time is None:
        raise InputError(f"--duplicates latest needs timestamps. {why_no_times}")
    kept = resolve_repeats(columns, ids, duplicates) if duplicates else columns
    return Coo(kept, ids, len(columns) - len(kept), why_no_times)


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
