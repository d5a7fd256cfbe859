"""From paths to batches. A file's content decides how it is read, never its name."""

import io
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from mfrec.config import Reading
from mfrec.data.hold.store import Origin
from mfrec.data.read import published, typed
from mfrec.data.read.batch import Batch, with_origin
from mfrec.data.read.delimited import parse_delimited
from mfrec.data.read.layout import find_layout
from mfrec.data.read.roles import ColumnFinder, Need
from mfrec.data.read.text import Chunk, read_chunks
from mfrec.errors import InputError
from mfrec.runtime.files import Paths, as_list
from mfrec.runtime.threads import streamed

MOST_THREADS = 16  # one thread decodes the text and merges the ids, and it cannot feed more
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", **{b"BZh%d1AY" % n: "bz2" for n in range(1, 10)}}
_CONTAINERS = {b"PAR1\x15": "parquet", b"PK\x03\x04": "npz"}


def list_files(paths: Paths) -> list[str]:
    """Folders give their files in name order, but for hidden ones and markers such as _SUCCESS."""
    files = []
    for path in as_list(paths):
        if not isinstance(path, str | os.PathLike):
            found = f"{type(paths).__name__} of " * (path is not paths) + type(path).__name__
            raise InputError(f"Expected Ratings or a path, not {found}. See Ratings.from_arrays.")
        if os.path.isdir(path):
            inside = sorted(entry for entry in Path(path).iterdir() if entry.name[0] not in "._")
            if not inside:
                raise InputError(f"The folder {path} holds no files.")
            files += list_files(inside)
        else:
            files.append(os.fspath(path))
    return files


def read_batches(paths: Paths, reading: Reading, need: Need, extras: bool, threads: int) -> Iterator[Batch]:
    """All rows of the files in order; '-' is standard input. `extras` is ColumnFinder's."""
    columns, kinds, timed = ColumnFinder(reading, need, extras), set(), set()
    for path in (files := list_files(paths)):
        name = "standard input" if path == "-" else path
        try:
            with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
                for batch in _read_stream(file, name, reading, columns, threads):
                    kinds.add(batch.rated)
                    if len(kinds) > 1 and need in (Need.ANY, Need.LISTS):
                        raise InputError(
                            f"{name} has {'a' if batch.rated else 'no'} rating column, unlike the files before it."
                        )
                    timed.add(batch.columns.time is not None)
                    if len(timed) > 1 and batch.origin.why_no_times == Origin().why_no_times:
                        batch = batch._replace(origin=batch.origin._replace(why_no_times="Not every file has them."))
                    yield with_origin(batch, columns)
        except InputError as error:
            in_folder = len(files) > 1 and path not in map(str, as_list(paths))
            raise InputError(f"{error}{' Every file in a folder is read as ratings.' * in_folder}") from None
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from None


def _kind(stream: Any, signatures: dict[bytes, str]) -> str | None:
    return next((kind for magic, kind in signatures.items() if stream.peek(8).startswith(magic)), None)


def _read_stream(stream: Any, name: str, reading: Reading, columns: ColumnFinder, threads: int) -> Iterator[Batch]:
    seekable = stream.seekable()
    if compression := _kind(stream, _COMPRESSIONS):
        stream, seekable = io.BufferedReader(pa.CompressedInputStream(stream, compression)), False
    form = _kind(stream, _CONTAINERS) if reading.format == "auto" else reading.format
    if form in ("parquet", "npz"):
        stream = stream if seekable else io.BytesIO(stream.read())
        yield from typed.read_parquet(stream, name, columns) if form == "parquet" else typed.read_npz(stream, name)
        return

    chunks = read_chunks(stream, name, reading.encoding)
    first = next(chunks, Chunk(name, 1, ""))
    form = form or _text_format(first.text)
    chunks = chain([first], chunks)
    if columns.events and form not in ("text", "jsonl"):
        raise InputError(f"{name} is in the layout {form}, which has no events for --weights.")
    declared = None
    parse: Callable[[Chunk], Batch]
    if form == "jsonl":
        parse = partial(typed.parse_json, keys=typed.json_keys(first, columns), events=columns.events)
    else:
        if form == "mtx":
            layout, declared = published.matrix_market(first, columns.need)
        elif form in ("netflix", "yahoo"):
            chunks, layout = published.read_blocks(chunks, form, columns.need)
        else:
            layout = find_layout(first, reading.sep, columns)
        parse = partial(
            parse_delimited, layout=layout._replace(roles=columns.wanted(layout.roles)), events=columns.events
        )
    rows = 0
    for batch in streamed(parse, chunks, min(threads, MOST_THREADS)):
        rows += len(batch.columns)
        yield batch
    if declared is not None and rows != declared:
        raise InputError(
            f"{name} has {'fewer' if rows < declared else 'more'} entries ({rows}) than declared ({declared})."
        )


def _text_format(text: str) -> str:
    line, second, *_ = (text[:10_000].lstrip() + "\n").split("\n", 2)
    if line.lower().startswith("%%matrixmarket"):
        return "mtx"
    if any(start.replace(" ", "").startswith(('{"', "[{")) or start.strip() in ("{", "[") for start in (line, second)):
        return "jsonl"
    return published.block_format(line, second) or "text"
