"""Versioned safetensors files: named arrays, and one JSON object in the header."""

import json
import os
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


class _OtherKind(Exception):
    """A file is whole, but of another format. The message names that, if it is one of ours."""


class _Newer(Exception):
    """A file has something that this release does not know. The message says what."""


class Format(NamedTuple):
    kind: str
    version: int

    def write(self, path: PathLike, tensors: Mapping[str, np.ndarray], facts: Mapping[str, Any]) -> None:
        header = {"format": f"mfrec {self.kind}", "version": str(self.version), "facts": json.dumps(facts)}
        with replacing(path) as temporary:
            try:
                save_file({name: np.ascontiguousarray(array) for name, array in tensors.items()}, temporary, header)
            except SafetensorError as error:
                raise OSError(str(error)) from None

    @contextmanager
    def read(self, path: PathLike) -> Iterator[tuple[dict[str, np.ndarray], dict[str, Any]]]:
        """Yield the tensors and the facts. A missing key or a bad value met in the block means a damaged file."""
        if not os.path.isfile(path):
            raise InputError(f"Cannot read {path}: there is no such file.")
        if os.access(path, os.R_OK) and not looks_like_tensors(path):
            raise InputError(f"{path} is damaged, or is not an mfrec {self.kind}.")
        try:
            with safe_open(os.fspath(path), "numpy") as file:
                header = file.metadata() or {}
                self._check_kind(header)
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            yield tensors, json.loads(header["facts"])
        except _OtherKind as error:
            raise InputError(f"{path} is not an mfrec {self.kind}{error}.") from None
        except _Newer as error:
            raise InputError(f"{path} is from a newer version of mfrec ({error}). Upgrade mfrec.") from None
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error}.") from None
        except (SafetensorError, LookupError, ValueError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{path} is damaged, or is not an mfrec {self.kind} ({error}).") from None

    def is_kind_of(self, path: PathLike) -> bool:
        """Whether the file is one of these, of any version."""
        try:
            with safe_open(os.fspath(path), "numpy") as file:
                return (file.metadata() or {}).get("format") == f"mfrec {self.kind}"
        except (OSError, SafetensorError):
            return False

    def _check_kind(self, header: dict[str, str]) -> None:
        found = header.get("format", "")
        if found != f"mfrec {self.kind}":
            raise _OtherKind(f", but an {found}" if found.startswith("mfrec ") else "")
        if int(header["version"]) > self.version:
            raise _Newer(f"format {header['version']}; this one reads {self.version}")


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
