"""Saying what a file looks like, if its first rows are not one rating each. Such a layout is never read unasked."""

import re

from mfrec.data.read.numbers import is_number, is_number_or_blank, number_in
from mfrec.data.read.roles import find_column, is_known_name
from mfrec.data.read.times import is_moment
from mfrec.errors import Message

Rows = list[list[str]]
AS_LISTS = Message("It looks like a user and then their items on each line: read that with {format:lists}.")
AS_LIBFM = Message("It looks like libFM lines: read those with {format:libfm}.")
_FEWEST_CELLS = 15  # fewer may look like anything


def as_table(users: str, items: int) -> Message:
    return Message("It looks like a table of {}users by {} items: read that with {format:table}.", users, items)


def _numbers(cells: list[str]) -> list[float] | None:
    """None if a cell is neither a number nor blank."""
    if not all(map(is_number_or_blank, cells)):
        return None
    return [number for number in map(number_in, cells) if number is not None]


def on_one_scale(rows: Rows) -> bool:
    """Whether every cell, those of the first column too, could be a rating of up to ten stars."""
    numbers = _numbers([cell for row in rows for cell in row]) or []
    return len(numbers) >= 12 and len(rows) > 3 and max(map(abs, numbers)) <= 10


def heads_a_table(first: list[str], rows: Rows) -> bool:
    """Whether this row has a corner cell and then items, above rows that each have another user and then numbers."""
    corner, *items = first
    body = _numbers([cell for row in rows for cell in row[1:]])
    if not body or len(items) < 2 or len(set(items)) < len(items) or len({row[0] for row in rows}) < len(rows):
        return False
    if any(find_column(items, role) is not None for role in ("user", "rating")):
        return False
    enough = _numbers(items) is None or (len(items) > 2 and len(rows) > 1)
    return enough and (not corner or is_known_name(corner))


def _is_libfm_line(row: list[str]) -> bool:
    return len(row) > 2 and is_number(row[0]) and all(re.fullmatch(r"\d+:[\d.eE+-]+", cell) for cell in row[1:])


def lookalike(rows: Rows, users: str) -> Message | None:
    """For rows without a header: a sentence that names the setting which reads them, if there is cause to doubt."""
    firsts = len({row[0] for row in rows})  # distinct values in the first column
    if all(map(_is_libfm_line, rows)):
        labelled = firsts < len(rows) or all(row[1].endswith(":1") for row in rows)
        return AS_LIBFM if labelled else AS_LISTS
    filled = [[cell for cell in row[1:] if cell] for row in rows]
    if len(rows) > 2 and all(is_moment(row[0]) for row in rows) and firsts > len(rows) / 2:
        return Message("Its first column looks like times: give their order, as in {columns:timestamp,user,item}.")
    if len(rows[0]) > 3 and on_one_scale(rows) and firsts < len(rows):
        return as_table(users, len(rows[0]))
    if len(rows) < 3 or firsts < len(rows):
        return None
    if all(len(row) == 1 for row in filled):
        packed = sum(bool(re.fullmatch(r"\[.*\]|\S*\d([ ,;|]+\S*\d)+|\S+\|\S+", row[0])) for row in filled)
        return AS_LISTS if packed > len(rows) / 2 else None
    cells, width = [cell for row in filled for cell in row], max(map(len, rows))
    no_repeats = all(len(set(row)) == len(row) for row in filled)
    if no_repeats and len({len(row) for row in rows}) > 2:
        return AS_LISTS
    numbers = _numbers(cells)
    if numbers is None:  # names that turn up both as the item and after it
        seconds = {row[0] for row in filled if row and not is_number(row[0])}
        return AS_LISTS if no_repeats and seconds & {cell for row in filled for cell in row[1:]} else None
    columns = [column for n in range(1, width) if (column := _numbers([row[n] for row in rows if n < len(row)]))]
    if len(cells) >= _FEWEST_CELLS and not _are_triplets(columns, len(rows)):
        whole = all(number.is_integer() for number in numbers)
        like_ids = whole and no_repeats and (max(numbers) > 5 or (len(rows) > 4 and width > 3))
        return AS_LISTS if like_ids else as_table(users, width - 1)
    return _numbered_rows(rows, columns)


def _are_triplets(columns: list[list[float]], rows: int) -> bool:
    """Items, ratings and times each have a different range, whereas the columns of a table or of lists share one."""
    spans = [max(column) - min(column) for column in columns[:3] if len(column) > rows / 2] or [1]
    sizes = [max(map(abs, column)) for column in columns[:3]]
    widest_ratio = 1.5 if len(columns) == 2 else 4
    return len(columns) < 2 or max(sizes) > 10 * min(sizes) or max(spans) > widest_ratio * min(spans)


def _numbered_rows(rows: Rows, columns: list[list[float]]) -> Message | None:
    """A set with one rating of each user looks like this too, but then the fourth column has times."""
    first = [row[0] for row in rows]
    counting = any(first == [str(n + start) for n in range(len(rows))] for start in (0, 1))
    if counting and len(rows) >= 5 and len(columns) > 2 and max(columns[2]) < 1e8:
        return Message("Its first column looks like row numbers: skip that with {columns:_,user,item,rating}.")
    return None
