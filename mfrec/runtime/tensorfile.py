"""Versioned safetensors files: named arrays, and one JSON object in the header."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from mfrec.errors import InputError
from mfrec.runtime.files import PathLike, replacing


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
        try:
            with safe_open(os.fspath(path), "numpy") as file:
                header = file.metadata() or {}
                if header.get("format") != f"mfrec {self.kind}":
                    found = f", but an {header['format']}" if header.get("format", "").startswith("mfrec ") else ""
                    raise InputError(f"{path} is not an mfrec {self.kind}{found}.")
                if int(header["version"]) > self.version:
                    raise InputError(
                        f"{path} is from a newer mfrec (format {header['version']}; this one reads up to "
                        f"{self.version}). Upgrade mfrec."
                    )
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            yield tensors, json.loads(header["facts"])
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error}.") from None
        except (SafetensorError, LookupError, ValueError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{path} is damaged, or is not an mfrec {self.kind} ({error}).") from None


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
