"""Deciding the layout of delimited text from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from mfrec.config import Reading
from mfrec.data.read.roles import ColumnFinder, Need, Roles
from mfrec.data.read.text import MAX_LINE, Chunk
from mfrec.errors import InputError, warn

SEPARATORS = ("::", "\t", ";", "|", ",", " ")  # ties go to the first: the later ones also occur inside fields
MAX_BARE_COLUMNS = 20
_SAMPLE_ROWS = 50
_STAND_IN = "\x01"
_NUMBER = re.compile(r"[+\-\u2212]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d|[1-9]\d{8,}")  # an ISO date, or a number that is too large for a count

csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_LINE))


class Layout(NamedTuple):
    sep: str
    width: int
    roles: Roles
    start: int = 1  # the number of the first line of data


class Record(NamedTuple):
    line: int  # counted from the start of the chunk
    fields: list[str]


def normalize(text: str, sep: str) -> tuple[str, str]:
    """The same lines with one character between fields, and that character."""
    if len(sep) > 1:
        return text.replace(sep, _STAND_IN), _STAND_IN
    if sep == " " and (text.startswith(" ") or any(gap in text for gap in ("  ", "\t", " \n", "\n "))):
        text = re.sub(r"[ \t]{2,}|\t", " ", text).replace(" \n", "\n").replace("\n ", "\n").removeprefix(" ")
    return text, sep


def records(text: str, delimiter: str, strict: bool = False) -> Iterator[Record]:
    """The rows that are not blank, with their lines. Slow: for the first lines, and to explain an error."""
    reader = csv.reader((line + "\n" for line in text.split("\n")), delimiter=delimiter, strict=strict)
    line = 0
    try:
        for fields in reader:
            if any(field.strip() for field in fields):
                yield Record(line, [field.strip() for field in fields])
            line = reader.line_num
    except csv.Error:
        yield Record(line, [])  # a quote that is never closed


def _is_number(field: str) -> bool:
    return bool(_NUMBER.fullmatch(field.strip('"')))


def _separators(option: str | None, first_line: str) -> tuple[str, ...]:
    if option:
        sep = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}.get(option, option)
        if set(sep) & set('"\r\n\0') or not sep.isascii():
            raise InputError(f"--sep {option!r} cannot separate fields.")
        return (sep,)
    hint = re.fullmatch(r'"?sep=([ -!#-~\t])"?', first_line)  # Excel's
    return (hint[1],) if hint else SEPARATORS


def _header_at(rows: list[Record], columns: ColumnFinder) -> int | None:
    """Only titles may stand above a header, and a row with a number among three fields is no title."""
    for n, row in enumerate(rows):
        if columns.is_header(row.fields) and not any(map(_is_number, row.fields[2:3])):
            following = next((other for other in rows[n + 1 : n + 3] if columns.is_header(other.fields)), None)
            if following is None:  # else this is a title, such as "user, item and rating"
                return n
        elif len(row.fields) > 2 and _is_number(row.fields[2]):
            break
    return None


def find_layout(chunk: Chunk, sep_option: str | None, columns: ColumnFinder) -> Layout:
    head = "\n".join(chunk.text.split("\n", 20 * _SAMPLE_ROWS)[:-1]) + "\n"
    rating_at = columns.positions.get("rating", 2)

    def sample(sep: str) -> list[Record]:
        text, delimiter = normalize(re.sub(r"(?m)^[#%]+ ", "#", head), sep)
        return list(islice(records(text, delimiter), _SAMPLE_ROWS))

    def merit(sep: str) -> tuple[float, ...]:
        rows = sample(sep)
        header = _header_at(rows, columns)
        data = [row.fields for row in rows[0 if header is None else header + 1 :]] or [["0"] * (rating_at + 2)]
        split = sum(len(fields) > 1 for fields in data) / len(data)
        rated = sum(any(map(_is_number, fields[rating_at : rating_at + 1])) for fields in data) / len(data)
        # Spaces also occur in ids, so that they split the rows shows nothing unless a rating comes of it.
        return header is not None and split >= 0.5, rated if sep == " " else split, rated, split

    sep = max(_separators(sep_option, head.partition("\n")[0]), key=merit)
    rows = sample(sep)
    if not rows:
        raise InputError(f"{chunk.name} holds no ratings.")
    header = _header_at(rows, columns)
    titles = _count_titles(rows) if header is None else header
    if skipped := [row for row in rows[:titles] if not "".join(row.fields).startswith("sep=")]:
        text = " ".join(skipped[0].fields).strip()
        warn(f"{chunk.where(skipped[0].line)}: skipped {len(skipped)} title line(s), starting with {text!r:.60}.")
    first, data = rows[titles], rows[titles + (header is not None) :]
    where = chunk.where(first.line)
    width = Counter(len(row.fields) for row in data or [first]).most_common(1)[0][0]
    if header is None:
        width = max(width, len(first.fields)) if width < 3 else width
        return Layout(sep, width, _bare_roles(data, width, columns, where), chunk.line + first.line)
    roles = columns.in_header(first.fields, where)
    usual = ColumnFinder(Reading(), columns.need)
    if columns.positions and usual.is_header(first.fields) and usual.disagrees(first.fields, roles):
        warn(f"{where}: --columns goes by position, and the header ({', '.join(first.fields)}) says otherwise.")
    # Rows may differ from the header only by empty fields at the end.
    if width <= max(roles.values()) or any(any(row.fields[min(width, len(first.fields)) :]) for row in [first, *data]):
        width = len(first.fields)
    return Layout(sep, width, roles, chunk.line + first.line + 1 + "".join(first.fields).count("\n"))


def _count_titles(rows: list[Record]) -> int:
    """Without a header, a title is a comment, or a single field that is no number."""
    for n, row in enumerate(rows):
        filled = [field for field in row.fields if field]
        comment = filled and filled[0][0] in "#%" and not any(map(_is_number, filled[2:3]))
        if not comment and (len(filled) != 1 or _is_number(filled[0])):
            return n
    return 0


def _bare_roles(rows: list[Record], width: int, columns: ColumnFinder, where: str) -> Roles:
    if columns.positions or columns.names:
        return columns.by_position(width, where)
    filled = [n for n in range(width) if any(n < len(row.fields) and row.fields[n] for row in rows)]
    if len(filled) > MAX_BARE_COLUMNS:
        raise InputError(
            f"{where}: {width} columns and no header is a matrix, not triplets. "
            "Write one user, item and rating a line, or choose the columns with --columns."
        )
    margin = filled[0] if len(filled) >= len(columns.need.roles) else 0  # a sheet that starts in column B
    roles = {role: n + margin for role, n in columns.by_position(width - margin, where).items()}
    third = ["".join(row.fields[margin + 2 :][:1]) for row in rows]
    if "rating" not in roles or columns.need not in (Need.EVENTS, Need.LISTS):
        return roles
    pair = {role: roles[role] for role in ("user", "item")}
    if columns.need is Need.LISTS and all(map(_TIMESTAMP.match, third)):
        return pair | {"timestamp": roles["rating"]}
    if not any(map(_is_number, third)):  # such as the names of events, which count alike without --weights
        return pair | ({"timestamp": roles["timestamp"]} if "timestamp" in roles else {})
    return roles
