"""Turning a column into ratings, weights or timestamps."""

import contextlib
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mfrec.data.hold.ids import BadValue, as_column, encode, first_true, to_numpy
from mfrec.errors import InputError

MAX_RATING = 1e18  # its square still fits float32
NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_GROUPED = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"


def _is_text(column: pa.Array) -> bool:
    return "string" in str(column.type).split("<")[0]


def _numbers_from_text(column: pa.Array, role: str) -> pa.Array:
    """Numbers as people type them: padded, quoted, or with a decimal comma."""
    with contextlib.suppress(pa.ArrowInvalid):
        return column.cast(pa.float64())
    column = pc.replace_substring(pc.utf8_trim(pc.utf8_trim_whitespace(column), '"'), "\u2212", "-")
    dotted = pc.replace_substring(column, ",", ".")
    if (row := first_true(pc.invert(pc.match_substring_regex(dotted, NUMBER)))) is not None:
        text = column[row].as_py()
        raise BadValue(role, row, f"is {text!r:.40}, not a number" if text else "is empty")
    commas = pc.match_substring(column, ",")
    if first_true(commas) is not None:
        # 1,234 could be either, unless a value such as 3,5 shows what commas mean; and then 1.234 could.
        grouped = pc.match_substring_regex(column, _GROUPED)
        shown = first_true(pc.and_not(commas, grouped)) is not None
        if (row := first_true(pc.and_not(grouped, commas) if shown else commas)) is not None:
            problem = f"is '{column[row]}', which may be a fraction or thousands; save numbers as 1234 or 1.234 alone"
            raise BadValue(role, row, problem)
    return dotted.cast(pa.float64())


def _numbers(column: pa.Array, role: str) -> np.ndarray:
    if column.null_count:
        raise BadValue(role, first_true(column.is_null()) or 0, "is missing")
    if column.type == pa.float32():
        numbers = to_numpy(column, np.float32)
    elif _is_text(column):
        numbers = to_numpy(_numbers_from_text(column.cast(pa.large_string()), role), np.float64)
    else:
        try:
            numbers = to_numpy(column.cast(pa.float64(), safe=False), np.float64)
        except pa.ArrowException:
            raise InputError(f"The {role}s are of type {column.type}, not numbers.") from None
    limit = 1e30 if role == "timestamp" else MAX_RATING
    if len(numbers) and not -limit <= numbers.min() <= numbers.max() <= limit:
        row = np.flatnonzero(~(np.abs(numbers) <= limit))[0]
        raise BadValue(role, row, f"is {numbers[row]}, not a finite number within ±{limit:g}")
    return numbers


def parse_ratings(values: Any) -> np.ndarray:
    return _numbers(as_column(values, "rating"), "rating").astype(np.float32, copy=False)


def parse_weights(values: Any, role: str) -> np.ndarray:
    weights = _numbers(as_column(values, role), role).astype(np.float32, copy=False)
    if (negative := np.flatnonzero(weights < 0)).size:
        raise BadValue(role, negative[0], f"is {weights[negative[0]]:g}, but a weight cannot be negative")
    return weights


def parse_events(values: Any, weights: Mapping[str, float]) -> np.ndarray:
    """The weight of each event, whose name may be padded and in any letter case."""
    codes, names = encode(values, "event")
    found = np.array([weights.get(name.strip().lower(), np.nan) for name in names.to_pylist()], np.float32)
    if (unknown := np.flatnonzero(np.isnan(found)[codes])).size:
        name = names[codes[unknown[0]]].as_py()
        raise BadValue("event", unknown[0], f"is {name!r:.40}, which --weights lacks; give it a weight, if only 0")
    return found[codes]


def parse_times(values: Any) -> np.ndarray:
    """float64: numbers as they are, and dates as seconds since 1970, in UTC unless they name a zone."""
    column = as_column(values, "timestamp")
    if _is_text(column) and not column.null_count:
        try:
            return _numbers(column, "timestamp").astype(np.float64)
        except BadValue:
            column = pc.utf8_trim_whitespace(column)
        try:
            column = column.cast(pa.timestamp("us"))
        except pa.ArrowInvalid:
            return np.array([_seconds(text, row) for row, text in enumerate(column.to_pylist())])
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return _numbers(column.cast(pa.timestamp("us"), safe=False).cast(pa.int64()), "timestamp") / 1e6
    return _numbers(column, "timestamp").astype(np.float64)


def _seconds(text: str, row: int) -> float:
    if text.isdecimal():
        return float(text)
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise BadValue("timestamp", row, f"is {text!r:.40}, not a number or an ISO date such as 2024-01-31") from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
