"""One JSON document, whose ratings lie in objects and lists at any depth."""

import json
from collections.abc import Iterator
from typing import Any

from mfrec.data.read.batch import Batch, parse_batch
from mfrec.data.read.roles import ColumnFinder, Need
from mfrec.errors import InputError

Row = dict[str, Any]  # by role


class _Object(list[tuple[str, Any]]):
    """Its pairs in order. A dict would keep only the last of a key that is given twice."""


def _documents(text: str, name: str) -> Iterator[Any]:
    """There is usually one, but there may be one on each line."""
    decoder = json.JSONDecoder(object_pairs_hook=_Object)
    place = json.decoder.WHITESPACE.match(text).end()  # type: ignore[attr-defined]
    while place < len(text):
        try:
            document, end = decoder.raw_decode(text, place)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name} is not JSON: {error}.") from None
        yield document
        place = json.decoder.WHITESPACE.match(text, end).end()  # type: ignore[attr-defined]


def _names_both_ids(value: Any, columns: ColumnFinder) -> bool:
    return isinstance(value, _Object) and {"user", "item"} <= columns.in_keys([key for key, _ in value], set()).keys()


def _unwrapped(document: Any, columns: ColumnFinder) -> Any:
    """The list of ratings in an object that also has such things as a count or a schema, as APIs and pandas write."""
    if not isinstance(document, _Object):
        return document
    parts = dict(document)
    if isinstance(names := parts.get("columns"), list) and isinstance(parts.get("data"), list):
        return [_Object(zip(names, own, strict=True)) for own in parts["data"]]
    lists = [own for _, own in document if type(own) is list and own and _names_both_ids(own[0], columns)]
    return [row for own in lists for row in own] or document


def _rows(value: Any, row: Row, columns: ColumnFinder) -> Iterator[Row]:
    """Keys that name roles give those. Any other key or value is the next of user, item and rating."""
    order = ("item", "user") if columns.positions.get("item") == 0 else ("user", "item")
    row = {} if _names_both_ids(value, columns) else row  # the keys above it were only row names
    lacking = [role for role in (*order, "rating", "timestamp") if role not in row]
    if not isinstance(value, list):
        yield row | dict(zip(lacking, [value], strict=False))
    elif isinstance(value, _Object) and (roles := columns.in_keys([key for key, _ in value], set(row))):
        fields = {role: value[n][1] for role, n in roles.items()}
        inner = {role: own for role, own in fields.items() if isinstance(own, list)}
        row = row | {role: own for role, own in fields.items() if role not in inner}
        if len(inner) > 1:  # columns side by side: lists, or pandas' objects by row name
            cells = [[pair[1] for pair in own] if isinstance(own, _Object) else own for own in inner.values()]
            yield from (row | dict(zip(inner, own, strict=True)) for own in zip(*cells, strict=True))
        elif inner := inner or {key: own for key, own in value if isinstance(own, list) and "item" not in row}:
            (only,) = inner.values()
            yield from _rows(only, row, columns)
        else:
            yield row
    elif isinstance(value, _Object):
        for key, own in value:
            if own is not None:  # an empty cell of a table
                yield from _rows(own, row | {lacking[0]: key}, columns)
    else:
        for own in value:
            if isinstance(own, list) and not isinstance(own, _Object):
                yield row | dict(zip(lacking, own, strict=False))
            else:
                yield from _rows(own, row, columns)


def read_nested(text: str, name: str, columns: ColumnFinder) -> Batch:
    try:
        rows = [row for document in _documents(text, name) for row in _rows(_unwrapped(document, columns), {}, columns)]
    except InputError:
        raise
    except (ValueError, TypeError, IndexError, RecursionError):
        raise InputError(f'{name}: expected ratings by user and item, as in {{"ann": {{"Alien": 4}}}}.') from None
    present = {role for row in rows for role in row} | {"item"} | (set() if columns.solo else {"user"})
    if rows and "rating" not in present and columns.need is Need.RATINGS:
        raise InputError(f"{name} has items but no ratings. That needs a model of lists (--goal lists).")
    roles = columns.wanted(
        dict.fromkeys(present & {"user", "item"} if columns.need is Need.PAIRS else present, 0), True
    )

    def scalar(value: Any) -> Any:
        return None if isinstance(value, list) else value

    return parse_batch(
        {role: [scalar(row.get(role)) for row in rows] for role in roles},
        columns.reading,
        lambda bad: f"{name}, user {rows[bad.row].get('user')!r:.40}, item {rows[bad.row].get('item')!r:.40}",
    )
