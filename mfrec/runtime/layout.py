"""The layout of a safetensors file, for what its library cannot do: mapped tensors, and tiled ones."""

import functools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mfrec.runtime.files import PathLike
from mfrec.runtime.tiled import Deferred, Tiled

_DTYPES = {"BOOL": "?", "U8": "u1", "I32": "<i4", "I64": "<i8", "F16": "<f2", "F32": "<f4", "F64": "<f8"}
_NAMES = {np.dtype(dtype): name for name, dtype in _DTYPES.items()}


def _header(path: PathLike) -> bytes:
    with open(path, "rb") as file:
        return (length := file.read(8)) + file.read(int.from_bytes(length, "little"))


def mapped_tensors(path: PathLike) -> dict[str, np.ndarray]:
    """Views of the file, whose pages all processes share."""
    content = np.asarray(np.memmap(path, np.uint8, "c"))
    start = 8 + int(content[:8].view("<u8")[0])
    entries = {name: own for name, own in json.loads(content[8:start].tobytes()).items() if name != "__metadata__"}
    return {
        name: content[start:][slice(*own["data_offsets"])].view(_DTYPES[own["dtype"]]).reshape(own["shape"])
        for name, own in entries.items()
    }


def _rows_in_file(path: str, header: bytes, name: str, rows: np.ndarray) -> np.ndarray:
    """The header has the checksum, and so tells whether another machine sees the same file."""
    with open(path, "rb") as file:
        if file.read(len(header)) != header:
            raise FileNotFoundError(f"{path} is another file now")
    return mapped_tensors(path)[name].take(rows, 0)


def tiled_tensor(path: PathLike, name: str) -> Deferred:
    entry = json.loads((header := _header(path))[8:])[name]
    read = functools.partial(_rows_in_file, os.path.abspath(path), header, name)
    return Deferred(read, [np.arange(entry["shape"][0])], tuple(entry["shape"][1:]), _DTYPES[entry["dtype"]])


def write_tiled(path: Path, tensors: Mapping[str, Any], metadata: Callable[[dict[str, int]], dict[str, str]]) -> None:
    """`metadata` gets the CRC-32 of each tiled tensor. The length of what it gives must not depend on them."""
    entries, end = {}, 0
    for name in sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize):  # which keeps each one aligned
        own, start = tensors[name], end
        entries[name] = {
            "dtype": _NAMES[own.dtype],
            "shape": own.shape,
            "data_offsets": (start, end := end + own.nbytes),
        }

    def header(sums: dict[str, int]) -> bytes:
        text = json.dumps({"__metadata__": metadata(sums), **entries}).encode()
        return (len(text) + -len(text) % 8).to_bytes(8, "little") + text + b" " * (-len(text) % 8)

    tiled = [name for name, own in tensors.items() if isinstance(own, Tiled)]
    start = len(header(dict.fromkeys(tiled, 0)))
    places = {name: start + entry["data_offsets"][0] for name, entry in entries.items()}
    with path.open("wb") as file:
        file.truncate(start + end)
        for name in tensors.keys() - set(tiled):
            file.seek(places[name])
            file.write(tensors[name].reshape(-1).view(np.uint8).data)
    finished = header({name: tensors[name].write_into(path, places[name]) for name in tiled})
    with path.open("rb+") as filled:
        filled.write(finished)
