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
from mfrec.runtime.layout import mapped_tensors, tiled_tensor, write_tiled
from mfrec.runtime.threads import parallel
from mfrec.runtime.tiled import Tiled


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

    def write(self, path: PathLike, tensors: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
        header = {"format": f"mfrec {self.kind}", "version": str(self.version), "facts": json.dumps(facts)}
        tensors = {name: own if isinstance(own, Tiled) else np.ascontiguousarray(own) for name, own in tensors.items()}
        with replacing(path) as temporary:
            if any(isinstance(own, Tiled) for own in tensors.values()):
                return write_tiled(
                    temporary, tensors, lambda sums: header | {"checksum": checksum(header, tensors, sums)}
                )
            try:
                save_file(tensors, temporary, header | {"checksum": checksum(header, tensors)})
            except SafetensorError as error:
                raise OSError(str(error)) from None

    @contextmanager
    def read(
        self, path: PathLike, mapped: bool = False, tiled: tuple[str, ...] = ()
    ) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        """Yield the tensors and the facts. A missing key or a bad value met in the block means a damaged file.

        A tensor whose name has one of the endings in `tiled` stays in the file.
        """
        if not os.path.isfile(path):
            raise InputError(f"Cannot read {path}: there is no such file.")
        if os.access(path, os.R_OK) and not looks_like_tensors(path):
            raise InputError(f"{path} is damaged, or is not an mfrec {self.kind}.")
        try:
            with safe_open(os.fspath(path), "numpy") as file:
                header = file.metadata() or {}
                if "checksum" not in header:
                    self._check_kind(header)
                tensors: dict[str, Any] = mapped_tensors(path) if mapped else {}
                for name in () if mapped else file.keys():
                    tensors[name] = tiled_tensor(path, name) if name.endswith(tiled) else file.get_tensor(name)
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


def checksum(header: Mapping[str, str], tensors: Mapping[str, Any], known: Mapping[str, int] | None = None) -> str:
    """Of the format, the version, the facts, and each tensor's name, type, shape and bytes. It must never change.

    `known` has the CRC-32 of some of the tensors.
    """

    def crc(name: str) -> int:
        if known and name in known:
            return known[name]
        return own.crc() if isinstance(own := tensors[name], Tiled) else zlib.crc32(own.reshape(-1).view(np.uint8).data)

    names = sorted(tensors)
    threads = cpu_count() if sum(own.nbytes for own in tensors.values() if isinstance(own, np.ndarray)) > 1 << 22 else 1
    sums = parallel(crc, names, threads)
    parts = [[name, tensors[name].dtype.name, tensors[name].shape, own] for name, own in zip(names, sums, strict=True)]
    listing = json.dumps([*(header.get(key) for key in ("format", "version", "facts")), *parts])
    return f"{zlib.crc32(listing.encode()):08x}"


def _metadata(path: PathLike) -> dict[str, str] | None:
    try:
        with safe_open(os.fspath(path), "numpy") as file:
            return file.metadata() or {}
    except (OSError, SafetensorError):
        return None


def format_of(path: PathLike) -> str | None:
    """What a safetensors file calls itself, such as "mfrec model". None if it cannot be opened as one."""
    return None if (header := _metadata(path)) is None else header.get("format", "")


def facts_of(path: PathLike) -> dict[str, Any]:
    """Unverified, and empty if there are none."""
    try:
        return dict(json.loads((_metadata(path) or {})["facts"]))
    except (KeyError, ValueError, TypeError):
        return {}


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
