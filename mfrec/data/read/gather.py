"""Joining the batches of one or more files into ratings in memory."""

from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

from mfrec.config import Reading
from mfrec.data.hold.coo import Coo, repeats_in, without_repeats
from mfrec.data.hold.ids import IdMap
from mfrec.data.hold.record import OPTIONAL, Columns
from mfrec.data.hold.repeats import BYTES_PER_REPEAT, TimesOf
from mfrec.data.hold.store import Origin, Repeats
from mfrec.data.read.batch import Batch, Numbering, joint_origin
from mfrec.data.read.doubts import check_no_guests, check_spelling, check_values
from mfrec.data.read.newest import Times, times_in, times_of_rows
from mfrec.data.read.roles import Need
from mfrec.errors import InputError, Message
from mfrec.runtime.host import BASE_BYTES, check_memory


def gather(
    batches: Iterable[Batch],
    reading: Reading,
    need: Need,
    threads: int,
    source: str,
    again: Callable[[], Iterable[Batch]] | None = None,
    keep_unmerged: bool = False,
) -> Coo:
    """Join batches under one numbering, and resolve the repeats of ratings. Events and pairs keep theirs.

    An optional column is kept only if every batch has it. `again` reads the batches once more, with their times, if
    that is possible and they came without. `keep_unmerged` is for ratings that may yet be wanted for lists.
    """
    arrays, numbering, origin = Columns.empty(0, OPTIONAL).arrays(), Numbering(threads), None
    rated, timed, spare_times = False, False, list[tuple[int, Times]]()
    for batch in numbering.renumber(batches):
        origin, rated = joint_origin(origin, batch), rated or batch.rated
        timed = timed or batch.timed
        parsed_times = arrays.get("time")
        arrays = {name: column for name, column in arrays.items() if name in batch.columns.arrays()}
        start = len(arrays["value"])
        resolving = need is not Need.PAIRS and (bool(reading.duplicates) or not are_events(need, origin))
        if resolving and not reading.duplicates and not again and "time" not in arrays:
            # Times that are not kept as a column may still decide between repeats.
            spare_times += [] if spare_times or not start else [(start, parsed_times)]
            spare_times.append(times_in(batch))
        size = start + len(batch.columns)
        _check_room(size, max(size, batch.expected), arrays, numbering.ids, resolving)
        for name, column in arrays.items():
            if start:
                arrays[name] = column = np.require(column, requirements="O")
                column.resize(size, refcheck=False)  # the allocator moves pages, so nothing is held twice
                column[start:] = getattr(batch.columns, name)
            elif name in ("user", "item"):
                arrays[name] = np.require(getattr(batch.columns, name), column.dtype, ["C", "W"])
            else:  # it may be an array that the user gave
                arrays[name] = np.empty(size, column.dtype)
                arrays[name][:] = getattr(batch.columns, name)
    pa.default_memory_pool().release_unused()
    ids, columns = (numbering.ids[0], numbering.ids[1]), Columns(**arrays)
    check_ids(ids, source)
    whole = Coo(columns, ids, 0, origin or Origin())
    if need is Need.PAIRS:
        return whole

    def times_of(rows: np.ndarray) -> np.ndarray:
        return times_of_rows(map(times_in, again()) if again else spare_times, rows, reading.time_format)

    all_equal = not (rated and keep_unmerged) and bool(columns.value.min() == columns.value.max())
    if not reading.duplicates and are_events(need, whole.origin, all_equal):
        ratings = _as_events(whole, len(repeats_in(whole)))
    else:
        keep_unmerged &= not reading.duplicates
        ratings = _resolved(whole, reading, times_of if timed else None, keep_unmerged)
        ratings.unmerged = _as_events(whole, ratings.duplicates) if keep_unmerged and ratings.duplicates else None
    check_no_guests(ratings, source)
    if rated:
        check_values(ratings, source)
    return ratings


def are_events(need: Need, origin: Origin, all_equal: bool = False) -> bool:
    """Whether rows are for lists. Where the goal is open, only these can turn out to be."""
    return need in (Need.LISTS, Need.EVENTS) or (need is Need.ANY and (origin.unrated or origin.counted or all_equal))


def _as_events(whole: Coo, repeats: int) -> Coo:
    return Coo(whole.columns, whole.ids, repeats, whole.origin._replace(repeats=Repeats.KEPT))


def _resolved(whole: Coo, reading: Reading, times_of: TimesOf | None, copy: bool) -> Coo:
    rule = checked_rule(reading, whole.origin, whole.optional)
    origin = whole.origin._replace(repeats=Repeats.CHOSEN if reading.duplicates else Repeats.RESOLVED)
    whole = Coo(whole.columns, whole.ids, 0, origin)
    return without_repeats(whole, rule, None if reading.duplicates else times_of, copy)


def resolved(ratings: Coo, reading: Reading, newest_wins: bool = True, copy: bool = True) -> Coo:
    """For ratings whose source is gone, so that their times are a column or cannot be had."""

    def lost_times(rows: np.ndarray) -> np.ndarray:
        raise InputError(ratings.origin.why_no_times)

    timed = newest_wins and ("time" in ratings.optional or ratings.origin.unreadable_times)
    return _resolved(ratings, reading, lost_times if timed else None, copy)


def _check_room(size: int, expected: int, arrays: dict[str, np.ndarray], ids: list[IdMap], resolving: bool) -> None:
    """Refuse as soon as the first `size` ratings show that all will not fit."""
    # Any ratings beyond the number of possible pairs must be repeats. Looking for repeats takes 4 bytes a rating.
    repeats = max(0, 1 - len(ids[0]) * len(ids[1]) / size) * resolving
    per_rating = 4 + sum(column.itemsize for column in arrays.values()) + repeats * BYTES_PER_REPEAT
    if expected * per_rating > 1e7:
        remedy = "Remove the repeated rows." if repeats > 0.5 else "Run 'mfrec prepare' once, and use its folder."
        check_memory(BASE_BYTES + expected * per_rating, f"That is for at least {expected:,} ratings. {remedy}")


def checked_rule(reading: Reading, origin: Origin, optional: tuple[str, ...]) -> str:
    """The rule for repeats. Each repeat of an event is more evidence, whereas a second rating corrects the first."""
    if reading.duplicates == "latest" and "time" not in optional:
        raise InputError(Message("{duplicates:latest} needs timestamps."), origin.why_no_times)
    return reading.duplicates or ("sum" if origin.unrated or origin.event_weights else "last")


def check_ids(ids: tuple[IdMap, IdMap], source: str) -> None:
    """Refuse an empty set, and ids that are spoilt."""
    if not len(ids[0]):
        raise InputError(f"There are no ratings in {source}.")
    check_spelling(ids, source)
