"""Versioned safetensors files: named arrays, and one JSON object in the header."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from mfrec.config import Config, rule_of, with_present_names
from mfrec.errors import InputError
from mfrec.runtime.files import PathLike, replacing
from mfrec.runtime.host import cpu_count
from mfrec.runtime.threads import parallel

_DTYPES = {"U8": "u1", "I32": "<i4", "I64": "<i8", "F16": "<f2", "F32": "<f4", "F64": "<f8"}  # that a model has


class _OtherKind(Exception):
    """A file is whole, but of another format. The message names that, if it is one of ours."""


class _Mismatch(Exception):
    """A file is not as it was written. The message names another cause, if there may be one."""


class _Newer(Exception):
    """A file has something that this release does not know. The message says what."""


class Format(NamedTuple):
    kind: str
    version: int
    checked_from: int  # the first version whose files all have a checksum

    def write(self, path: PathLike, tensors: Mapping[str, np.ndarray], facts: Mapping[str, Any]) -> None:
        header = {"format": f"mfrec {self.kind}", "version": str(self.version), "facts": json.dumps(facts)}
        tensors = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
        header["checksum"] = checksum(header, tensors)
        with replacing(path) as temporary:
            try:
                save_file(tensors, temporary, header)
            except SafetensorError as error:
                raise OSError(str(error)) from None

    @contextmanager
    def read(self, path: PathLike, mapped: bool = False) -> Iterator[tuple[dict[str, np.ndarray], dict[str, Any]]]:
        """Yield the tensors and the facts. A missing key or a bad value met in the block means a damaged file."""
        if not os.path.isfile(path):
            raise InputError(f"Cannot read {path}: there is no such file.")
        if os.access(path, os.R_OK) and not looks_like_tensors(path):
            raise InputError(f"{path} is damaged, or is not an mfrec {self.kind}.")
        try:
            with safe_open(os.fspath(path), "numpy") as file:
                header = file.metadata() or {}
                if "checksum" not in header:
                    self._check_kind(header)
                tensors = _mapped(path) if mapped else {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            self._verify(header, tensors)
            yield tensors, json.loads(header["facts"])
        except _OtherKind as error:
            raise InputError(
                f"{path} is {'' if str(error) else 'damaged, or is '}not an mfrec {self.kind}{error}."
            ) from None
        except _Mismatch as error:
            raise InputError(f"{path} is damaged{error}: its content does not match its checksum.") from None
        except _Newer as error:
            raise InputError(f"{path} is from a newer version of mfrec ({error}). Upgrade mfrec.") from None
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error}.") from None
        except (SafetensorError, LookupError, ValueError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{path} is damaged, or is not an mfrec {self.kind} ({error}).") from None

    def _verify(self, header: dict[str, str], tensors: Mapping[str, np.ndarray]) -> None:
        """The checksum comes first, since damage may also make a file look newer, or of another kind."""
        if "checksum" in header and header["checksum"] != checksum(header, tensors):
            newer = header.get("version", "").isdecimal() and int(header["version"]) > self.version
            raise _Mismatch(", or is from a newer version of mfrec" * newer)
        self._check_kind(header)
        if "checksum" not in header and int(header["version"]) >= self.checked_from:
            raise _Mismatch("")

    def _check_kind(self, header: dict[str, str]) -> None:
        found = header.get("format", "")
        if found != f"mfrec {self.kind}":
            raise _OtherKind(f", but an {found}" if found.startswith("mfrec ") else "")
        if int(header["version"]) > self.version:
            raise _Newer(f"format {header['version']}; this one reads {self.version}")


def _mapped(path: PathLike) -> dict[str, np.ndarray]:
    """The tensors as views of the file, whose pages all processes share. safetensors itself gives only copies."""
    content = np.asarray(np.memmap(path, np.uint8, "c"))
    start = 8 + int(content[:8].view("<u8")[0])
    entries = {name: own for name, own in json.loads(content[8:start].tobytes()).items() if name != "__metadata__"}
    return {
        name: content[start:][slice(*own["data_offsets"])].view(_DTYPES[own["dtype"]]).reshape(own["shape"])
        for name, own in entries.items()
    }


def checksum(header: Mapping[str, str], tensors: Mapping[str, np.ndarray]) -> str:
    """Of the format, the version, the facts, and each tensor's name, type, shape and bytes. It must never change."""
    names = sorted(tensors)
    threads = cpu_count() if sum(array.nbytes for array in tensors.values()) > 1 << 22 else 1
    sums = parallel(lambda name: zlib.crc32(tensors[name].reshape(-1).view(np.uint8).data), names, threads)
    parts = [[name, tensors[name].dtype.name, tensors[name].shape, own] for name, own in zip(names, sums, strict=True)]
    listing = json.dumps([*(header.get(key) for key in ("format", "version", "facts")), *parts])
    return f"{zlib.crc32(listing.encode()):08x}"


def format_of(path: PathLike) -> str | None:
    """What a safetensors file calls itself, such as "mfrec model". None if it cannot be opened as one."""
    try:
        with safe_open(os.fspath(path), "numpy") as file:
            return (file.metadata() or {}).get("format", "")
    except (OSError, SafetensorError):
        return None


def looks_like_tensors(path: PathLike) -> bool:
    """Whether a file starts as safetensors files do: with a header's length in 8 bytes, and a brace."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"


def expect(condition: object, what: str) -> None:
    """For use inside `Format.read`."""
    if not condition:
        raise ValueError(f"bad {what}")


def stored_config(values: Mapping[str, Any]) -> Config:
    """For use inside `Format.read`. Settings that an older release did not have take their defaults."""
    rules = {setting.name: rule_of(setting) for setting in fields(Config)}
    for name, value in with_present_names(values).items():
        if name not in rules:
            raise _Newer(f"it has the setting {name!r:.60}")
        if rules[name].choices and isinstance(value, str) and value not in rules[name].choices:
            raise _Newer(f"it has {name} {value!r:.60}")
    return Config.from_dict(values)
