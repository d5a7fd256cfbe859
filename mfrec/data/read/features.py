"""Tables of features: a header, and then one user or item a row, with its id first."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mfrec.data.hold.ids import IdMap, id_text
from mfrec.data.read.frames import Frame, is_frame
from mfrec.data.read.numbers import BLANKS, NO_DATES, loose_numbers
from mfrec.data.read.roles import find_column, names_id
from mfrec.data.read.tables import Table, read_tables
from mfrec.errors import InputError, suggest, warn
from mfrec.runtime.files import Paths, name_of

_NO_NAME = ("", "Unnamed: 0", "__index_level_0__")  # of the row numbers that pandas and R save


class FeatureTable(NamedTuple):
    name: str  # of its source, for messages
    ids: IdMap
    columns: dict[str, list[str]]  # as text, which is empty where a value is missing; a list has | between its parts


def _text(value: object) -> str:
    if isinstance(value, list | tuple | set | np.ndarray):
        return "|".join(map(_text, value))
    text = "" if value is None else (id_text(value) or str(value)).strip()
    if text[:2] in ('["', "['", "[]") and text.endswith("]"):  # a list as pandas writes it to CSV
        return "|".join(part.strip(" '\"") for part in text[1:-1].split(","))
    return "" if text.lower() in BLANKS + NO_DATES else text


def id_column(table: Table, role: str, known: IdMap) -> int:
    """The first, unless another is plainly the id: `userId`, or `id`. Of several such, the one with most known ids."""
    header = table.header or []
    named = [n for n, name in enumerate(header) if name not in _NO_NAME] or [0]
    if find_column([header[named[0]]], other := "item" if role == "user" else "user") is not None:
        raise InputError(f"{table.name} starts with {header[named[0]]!r}, so it describes {other}s, and not {role}s.")
    of_role = [n for n in named if find_column([header[n]], role) == 0 and find_column([header[n]], "title") is None]
    plain = [n for n in named if header[n].lower() in ("id", role) or (n in of_role and names_id(header[n]))]
    if len(options := sorted({*plain, *of_role[:1] * (named[0] in of_role)})) < 2:
        return options[0] if options else 0
    # A column called just "id" may be a row number, so it loses a tie.
    return max(options, key=lambda n: (table.known_share(n, known), header[n].lower() != "id"))


def _ids_and_columns(table: Table, role: str, known: IdMap) -> tuple[list[str], dict[str, list[str]]]:
    name, header = table.name, table.header
    if not table.columns:
        raise InputError(f"{name} is empty.")
    if header is None:
        raise InputError(f"{name} has no header. Add a first line that names the id and each feature.")
    if len(header) < 2:
        raise InputError(f"{name} must start with a header that names a column of {role} ids and the features.")
    for twice in (label for n, label in enumerate(header) if label and label in header[:n]):
        raise InputError(f"{name} has two columns called {twice!r}.")
    if all(find_column(header, needed) is not None for needed in ("user", "item", "rating")):
        raise InputError(f"{name} holds ratings. Features are one {role} a row.")
    ids = table.ids(key := id_column(table, role, known), role, known)
    if "" in ids:
        raise InputError(f"{table.where(ids.index(''))}: the {role} id is missing.")
    labelled = zip(header, table.columns, strict=True)
    return ids, {label: [*map(_text, values)] for label, values in labelled if label not in (header[key], *_NO_NAME)}


def _merged(texts: list[str], rows_by_id: list[list[int]]) -> list[str]:
    """An id with several rows has all their categories, as in a table of tags, and the last of their numbers."""
    if len(texts) == len(rows_by_id):
        return texts
    numeric = np.isfinite(loose_numbers([text.partition("|")[0] for text in texts if text])).all()
    values = ([texts[row] for row in rows if texts[row]] for rows in rows_by_id)
    return ["|".join(each[-1:] if numeric else dict.fromkeys(each)) for each in values]


def read_features(source: Paths | Frame, role: str, wanted: str | None, encoding: str, known: IdMap) -> FeatureTable:
    """From files or a frame. The ids are spelled as `known` has them."""
    name, ids, columns = "The frame" if is_frame(source) else name_of(source), list[str](), dict[str, list[str]]()
    for table in read_tables(source, encoding, needs_header=True):
        more, part = _ids_and_columns(table, role, known)
        if ids and part.keys() != columns.keys():
            raise InputError(f"The files of {name} differ in their columns.")
        ids += more
        for label, texts in part.items():
            columns.setdefault(label, []).extend(texts)
    if not ids:
        raise InputError(f"{name} has no {role}s.")
    for label in (chosen := [label.strip() for label in wanted.split(",")] if wanted else [*columns]):
        if label not in columns:
            raise InputError(f"{name} has no column of features called {label!r}. {suggest(label, columns)}")
    rows: dict[str, list[int]] = {}
    for row, text in enumerate(ids):
        rows.setdefault(text, []).append(row)
    if repeated := [text for text, found in rows.items() if len(found) > 1]:
        cause = f"{name} repeats {len(repeated):,} id(s), such as {repeated[0]!r}."
        warn(cause, "Each gets the categories of all its rows, and the last of their numbers.")
    kept = {label: _merged(columns[label], [*rows.values()]) for label in chosen}
    return FeatureTable(name, IdMap(pa.array(list(rows), pa.large_string())), kept)
