"""Warnings of ratings that could be read, but that look misread or would make a poor model."""

import numpy as np
import pyarrow.compute as pc

from mfrec.data.hold.escapes import first_lookalikes
from mfrec.data.hold.ids import IdMap, first_true
from mfrec.data.hold.store import Store
from mfrec.data.hold.wild import FEWEST, find_wild
from mfrec.errors import warn

HIGH_CODES, LOW_CODES = (
    (88, 98, 99, 255, 999, 9999, 65535),
    (-1, -9, -99, -999, -9999),
)  # that often stand for "not rated"
_SPOILT_IDS = [
    (b"E+", r"^\d([.,]\d+)?E\+\d+$", "looks rounded by a spreadsheet, so that ids may have merged"),
    (b".0", r"^\d+\.0$", "looks like a whole number saved as a float. An id is its text: 1.0 and 1 are two ids"),
]


def warn_of_ids(ids: tuple[IdMap, IdMap], source: str) -> None:
    for side in ids:
        for hint, pattern, problem in _SPOILT_IDS:
            if side.holds_any(hint) and (row := first_true(pc.match_substring_regex(side.names, pattern))) is not None:
                warn(f"The id '{side.names[row]}' in {source} {problem}.")
        if pair := first_lookalikes(side):
            warn(
                f"The ids {pair[0]!a} and {pair[1]!a} in {source} differ only in spaces or Unicode form. "
                "An id is its text, so they count as two."
            )


def warn_of_values(ratings: Store, source: str) -> None:
    """Of the likeliest cause alone."""
    if ratings.summary.low > 1e8:
        warn(
            f"The ratings in {source} look like timestamps (the least is {ratings.summary.low:.0f}). "
            "Choose the right column with --columns."
        )
    elif _look_like_ids(ratings):
        warn(
            f"The ratings in {source} look like ids: they are whole numbers up to {ratings.summary.high:.0f}. "
            "Give the order of the columns, as in --columns user,rating,item."
        )
    elif len(ratings) >= FEWEST and (found := _unrated_code(ratings)):
        code, count, low, high = found
        warn(
            f"{count:,} rating(s) in {source} are {code:g}, and all others run from {low:g} to {high:g}. "
            f"If {code:g} means unrated, drop those with --missing {code:g}."
        )
    elif wild := find_wild(ratings):
        warn(
            f"{wild.number:,} rating(s) in {source}, such as {wild.example:.9g}, lie far from all others, which "
            "run from "
            f"{wild.low:g} to {wild.high:g}. A model of ratings is trained on the nearest of those instead; "
            f"--missing {wild.example:.9g} drops them."
        )


def _is_scale(ids: IdMap) -> bool:
    """Whether these ids are the steps of a rating scale."""
    return (
        1 < len(ids) <= 21 and first_true(pc.invert(pc.match_substring_regex(ids.names, r"^(\d|10)(\.[05])?$"))) is None
    )


def _look_like_ids(ratings: Store) -> bool:
    """Counts are also large whole numbers, but most of them are far below the largest."""
    summary = ratings.summary
    if len(ratings) < FEWEST or summary.low < 0 or summary.high <= 100 or summary.mean < summary.high / 10:
        return False
    values = next(ratings.batches()).value[:10_000]
    if (values != values.round()).any() or (summary.high in HIGH_CODES and _unrated_code(ratings)):
        return False
    return len(np.unique(values)) > 5 and (summary.high > 1000 or any(map(_is_scale, ratings.ids)))


def _unrated_code(ratings: Store) -> tuple[float, int, float, float] | None:
    """(code, count, low, high) if a usual code stands apart from all other ratings, which run from low to high."""
    summary = ratings.summary
    for code in {summary.low} & {*LOW_CODES} | {summary.high} & {*HIGH_CODES}:
        count, low, high = 0, np.inf, -np.inf
        for batch in ratings.batches():
            others = batch.value[batch.value != code]
            count += len(batch) - len(others)
            low, high = min(low, others.min(initial=np.inf)), max(high, others.max(initial=-np.inf))
        # -1 is a dislike on a scale that ends at 1 or 2, and a step of any scale with other negative ones.
        below = low >= 0 and high > 2 if code == -1 else code < 2 * min(low, 0)
        if low < high and (code > 1.5 * high if code > 0 else below):
            return code, count, float(low), float(high)
    return None
