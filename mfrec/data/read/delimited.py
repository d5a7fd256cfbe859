"""Parsing delimited text whose layout is known."""

import re
from collections.abc import Mapping
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from mfrec.data.hold.ids import BadValue, Coded, encode, to_numpy
from mfrec.data.read.batch import Batch, parse_batch
from mfrec.data.read.layout import Layout, normalize, records
from mfrec.data.read.roles import HEADER_WEIGHT
from mfrec.data.read.text import Chunk
from mfrec.errors import InputError


def parse_delimited(chunk: Chunk, layout: Layout, events: Mapping[str, float]) -> Batch:
    if chunk.line < layout.start:
        chunk = Chunk(chunk.name, layout.start, chunk.text.split("\n", layout.start - chunk.line)[-1])
    text, delimiter = normalize(chunk.text, layout.sep)
    try:
        return _parse(chunk._replace(text=text), delimiter, layout, events, explain=False)
    except (pa.ArrowInvalid, InputError):
        # Spreadsheets save empty rows as separators alone. Emptying them keeps the line numbers.
        text = re.sub(rf'(?m)^(?:[^\S\n]|{re.escape(delimiter)}|"")++$', "", text)
        return _parse(chunk._replace(text=text), delimiter, layout, events, explain=True)


def _parse(chunk: Chunk, delimiter: str, layout: Layout, events: Mapping[str, float], explain: bool) -> Batch:
    names = [str(n) for n in range(layout.width)]
    wanted = {role: names[n] for role, n in layout.roles.items()}
    data = chunk.text.encode() or b"\n"
    quoted = '"' in chunk.text
    try:
        table = csv.read_csv(
            pa.py_buffer(data),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            csv.ParseOptions(delimiter=delimiter, quote_char='"' if quoted else False, newlines_in_values=quoted),
            csv.ConvertOptions(
                include_columns=list(wanted.values()), column_types=dict.fromkeys(names, pa.string()), check_utf8=False
            ),
        )
    except pa.ArrowInvalid as error:
        if not explain:
            raise
        _check_rows(chunk, delimiter, layout, strict=False)
        raise InputError(f"{chunk.name}, after line {chunk.line}: {error}") from None
    if quoted and table.num_rows != chunk.text.count("\n") - len(re.findall(r"(?m)^\n", chunk.text)):
        _check_rows(chunk, delimiter, layout, strict=True)  # a stray quote would swallow the lines after it

    def where(bad: BadValue) -> str:
        if not explain and bad.role not in ("timestamp", HEADER_WEIGHT):
            return ""
        line = next(islice(records(chunk.text, delimiter), bad.row, None), (0,))[0]
        hint = " (if this line is a header, name its columns with --columns user=NAME,item=NAME,rating=NAME)"
        return f"{chunk.where(line)}, field {layout.roles[bad.role] + 1}{hint if chunk.line + line == 1 else ''}"

    return parse_batch({role: table[name] for role, name in wanted.items()}, where, events, _clean_ids)


def _check_rows(chunk: Chunk, delimiter: str, layout: Layout, strict: bool) -> None:
    for line, fields in records(chunk.text, delimiter, strict):
        if not fields or (len(fields) != layout.width and "\n" in "".join(fields)):
            raise InputError(f"{chunk.where(line)}: a quote opens a field and does not close it.")
        if len(fields) != layout.width:
            role = next((f" ({role})" for role, n in layout.roles.items() if n == len(fields)), "")
            cause = (
                f"field {len(fields) + 1}{role} is missing"
                if len(fields) < layout.width
                else "put quotes around a field that holds the separator"
            )
            raise InputError(f"{chunk.where(line)}: {len(fields)} field(s) where {layout.width} are expected; {cause}.")


def _clean_ids(column: pa.Array, role: str) -> Coded:
    """Ids without padding, and without the quotes that spreadsheets add to keep them text."""
    codes, names = encode(column, role)
    names = pc.utf8_trim_whitespace(names)
    if b'"' in (text := bytes(names.buffers()[2] or b"")):
        names = pc.replace_substring_regex(names, r'^=?"([^"]*)"$', r"\1")
    bad = to_numpy(pc.binary_length(names), np.int64) == 0
    if b"\n" in text:
        bad |= to_numpy(pc.count_substring(names, "\n"), np.int64) > 0
    if bad.any():
        row = int(np.argmax(bad[codes]))
        raise BadValue(
            role, row, "runs over several lines; check its quotes" if names[codes[row]].as_py() else "is empty"
        )
    return Coded(codes, names)
