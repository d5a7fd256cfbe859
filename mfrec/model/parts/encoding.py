"""From a table of features to numbers. A model keeps its encoding, so that rows which come later get the same."""

import contextlib
import re
import unicodedata
from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mfrec.data.hold.ids import BadValue
from mfrec.data.read.numbers import loose_numbers
from mfrec.data.read.times import is_date, parse_times
from mfrec.errors import InputError, warn

if TYPE_CHECKING:
    from mfrec.data.read.features import FeatureTable

SparseMatrix = Any  # SciPy's, which has no types
SEGMENTS = 8  # between the quantiles of a number, each of which has a slope of its own
MOST_CATEGORIES = 1000  # over all columns; the most common ones are kept
MOSTLY = 0.9  # of a column's values, for it to be one of numbers or of years
_YEAR = re.compile(r"\((\d{4})\)$")  # as at the end of MovieLens' titles
# The kinds of lists, by what parts them. A column takes the first that makes its parts recur more.
_MARKS = {"category": r"\|", "list": r"[|,;]", "words": r"[|,;\s]"}


def _years(texts: list[str], name: str) -> np.ndarray:
    """Dates as years, with twelve months of 31 days."""
    try:
        days = (parse_times(texts) // 86_400).astype("M8[D]")
    except BadValue as bad:
        raise InputError(
            f"The feature {name!r} has the date {texts[bad.row]!r:.40}. Write dates as in 2024-01-31."
        ) from None
    months = days.astype("M8[M]")
    return 1970 + months.astype(int) / 12 + (days - months).astype(int) / 372


def _numbers(texts: list[str], kind: str, name: str) -> np.ndarray:
    distinct = list(dict.fromkeys(texts))
    if kind == "year":
        found = (_YEAR.search(unicodedata.normalize("NFKC", text)) for text in distinct)
        numbers = np.array([float(year[1]) if year else np.nan for year in found])
    else:
        numbers = loose_numbers(distinct)
        if dates := [n for n in np.flatnonzero(np.isnan(numbers)) if is_date(distinct[n])]:
            numbers[dates] = _years([distinct[n] for n in dates], name)
    parsed = dict(zip(distinct, numbers, strict=True))
    return np.array([parsed[text] for text in texts])


def _vectors(texts: list[str], size: int) -> np.ndarray:
    """A row of NaN for each text that is not a list of this many numbers."""
    rows = np.full((len(texts), size), np.nan)
    for row, text in zip(rows, texts, strict=True):
        with contextlib.suppress(ValueError):
            row[:] = np.array(re.split(r"[|,\s]+", text.strip("[] ")), float).reshape(size)
    return np.where(np.abs(rows) < 1e30, rows, np.nan)


def _parts(text: str, kind: str) -> list[str]:
    """Neither case nor Unicode form makes another category."""
    parts = re.split(_MARKS[kind], unicodedata.normalize("NFKC", text).casefold())
    return [*dict.fromkeys(filter(None, map(str.strip, parts)))]


class Column(NamedTuple):
    name: str
    kind: str  # one of the kinds of lists; number; year, for the number in brackets that ends a text; or vector
    levels: list[
        str | float
    ]  # the categories; the quantiles; or a vector's mean, and then its typical distance from it

    @property
    def width(self) -> int:
        return len(self.levels) - (self.kind not in _MARKS)

    def matrix(self, texts: list[str]) -> SparseMatrix:
        """A list's parts each get 1 over the root of its length. A number has a ramp from 0 to 1 for each segment, so
        that neither its scale nor outliers matter; a missing one is the median."""
        from scipy import sparse

        if self.kind == "vector":
            levels = np.array(self.levels)
            return sparse.csr_matrix(np.nan_to_num(_vectors(texts, self.width) - levels[:-1]) / levels[-1])
        if self.kind not in _MARKS:
            levels, numbers = np.array(self.levels), _numbers(texts, self.kind, self.name)
            numbers[np.isnan(numbers)] = np.median(levels)
            ramps = ((numbers[:, None] - levels[:-1]) / np.diff(levels)).clip(0, 1)
            return sparse.csr_matrix(ramps / np.sqrt(self.width / 2))
        places = {level: n for n, level in enumerate(self.levels)}
        lists = [[places[part] for part in _parts(text, self.kind) if part in places] for text in texts]
        sizes = np.array([*map(len, lists)])
        entries = np.repeat(sizes.clip(min=1) ** -0.5, sizes), [n for parts in lists for n in parts]
        return sparse.csr_matrix((*entries, np.r_[0, np.cumsum(sizes)]), (len(texts), self.width))


def _vector_column(name: str, given: list[str]) -> Column | None:
    """Lists of whole numbers are rather those of tags."""
    size = len(re.split(r"[|,\s]+", given[0].strip("[] "))) if given and re.search(r"\|| |,.*,|^\[", given[0]) else 0
    if (
        size < 2
        or not np.isfinite(_vectors(given[:10], size)).all()
        or not np.isfinite(rows := _vectors(given, size)).all()
    ):
        return None
    spread = float(np.sqrt(rows.var(0).sum()))
    return Column(name, "vector", [*rows.mean(0).tolist(), spread]) if spread and (rows % 1).any() else None


def _categories(name: str, given: list[str]) -> tuple[str, Counter[str]]:
    """Its kind of list, and how often each part occurs. Splitting at spaces must gain much, as names have them."""
    counts = {kind: Counter(part for text in given for part in _parts(text, kind)) for kind in _MARKS}
    kind = "list" if len(counts["list"]) < len(counts["category"]) else "category"
    kind = "words" if name.endswith(":token_seq") or 2 * len(counts["words"]) <= len(counts[kind]) else kind
    return kind, counts[kind]


def _column(name: str, texts: list[str], source: str, named: bool) -> tuple[Column | None, Counter[str]]:
    """And how often each category occurs. `texts` are those of the rows that have ratings."""
    given = [text for text in texts if text]
    for kind in ("number", "year"):
        numbers = _numbers(given, kind, name)
        # A placeholder such as "on request" counts once, however often it stands there.
        odd = {text for text, number in zip(given, numbers, strict=True) if np.isnan(number)}
        if given and max(np.isfinite(numbers).mean(), 1 - len(odd) / len(set(given))) >= MOSTLY:
            if kind == "number" and odd:
                warn(f"{source}: {name!r} holds numbers, so a value such as {min(odd)!r:.40} counts as missing.")
            levels = np.unique(np.nanquantile(numbers, np.linspace(0, 1, SEGMENTS + 1), method="nearest"))
            return Column(name, kind, levels.tolist()) if len(levels) > 1 else None, Counter()
    if vector := _vector_column(name, given):
        return vector, Counter()
    kind, counts = _categories(name, given)
    shared = Counter({part: count for part, count in counts.items() if count > 1})
    constant, free_text = len(counts) < 2 and len(given) == len(texts), 5 * shared.total() < counts.total()
    if not shared or constant or (free_text and not named):
        return None, Counter()
    return Column(name, kind, []), shared


def fit_encoding(table: "FeatureTable", rated: np.ndarray, named: bool) -> list[Column]:
    """By the rows of the table that are `rated`. `named` columns are used even if few of their values repeat."""
    found = {
        name: _column(name, [texts[row] for row in rated], table.name, named) for name, texts in table.columns.items()
    }
    counts = Counter({(name, part): count for name, (_, parts) in found.items() for part, count in parts.items()})
    for (name, part), _ in counts.most_common(MOST_CATEGORIES):
        found[name][0].levels.append(part)  # type: ignore[union-attr]
    if len(counts) > MOST_CATEGORIES:
        warn(f"{table.name} has {len(counts):,} categories. The {MOST_CATEGORIES:,} most common ones are used.")
    columns = [column for column, _ in found.values() if column and column.levels]
    if idle := ", ".join(repr(name) for name in found if name not in [column.name for column in columns]):
        cause = f"{idle}: free text, or values that are all different or all the same"
        if not columns:
            raise InputError(f"{table.name} has no feature to learn from. It has only {cause}.")
        warn(f"{table.name}: leaving out {cause}.")
    return columns


def encoded(columns: list[Column], table: "FeatureTable") -> SparseMatrix:
    """A sparse matrix of float32, with a row for each of the table's."""
    from scipy import sparse

    for lacking in (column.name for column in columns if column.name not in table.columns):
        raise InputError(f"{table.name} has no column {lacking!r}, which the model was trained with.")
    if gaps := [f"{n:,} in {column.name!r}" for column in columns if (n := table.columns[column.name].count(""))]:
        warn(f"{table.name} has missing values: {', '.join(gaps)}. They count as no category, or as a middling number.")
    return sparse.hstack([column.matrix(table.columns[column.name]) for column in columns], "csr", np.float32)
