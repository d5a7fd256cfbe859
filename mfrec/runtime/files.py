"""Writing files so that a failure leaves the old one whole, and arrays that live on disk."""

import glob
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from mfrec.errors import InputError, MfrecError

PathLike = str | os.PathLike[str]


def check_writable(path: PathLike) -> None:
    """Find out now, not after the work, that `path` cannot be written."""
    target = Path(path).resolve()
    if target.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder. Give a file name.")
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write {path}: it is not a regular file.")
    try:
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary name for a file or folder. It becomes `path` once it is whole and on disk."""
    target = Path(path).resolve()
    # A folder of its own also catches whatever temporary files the writing library makes.
    staging = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.part")
    temporary = staging / target.name
    try:
        staging.mkdir()
        yield temporary
        for file in temporary.iterdir() if temporary.is_dir() else [temporary]:
            file.chmod((target if target.is_file() else staging).stat().st_mode & 0o666)
            with file.open("rb") as written:
                os.fsync(written.fileno())
        if temporary.is_dir() and target.is_dir():  # a folder cannot be renamed over a full one
            target.rename(staging / f"{target.name}.old")
        temporary.replace(target)
    except OSError as error:
        raise MfrecError(f"Cannot write {path}: {error.strerror or error}. Nothing was replaced.") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def remove_leftovers(path: PathLike) -> None:
    """Delete what a process left behind that was killed while `replacing(path)`."""
    target = Path(path).resolve()
    for staging in target.parent.glob(f".{glob.escape(target.name[:100])}.{'[0-9a-f]' * 8}.part"):
        shutil.rmtree(staging, ignore_errors=True)


def disk_array(length: int, dtype: DTypeLike) -> np.ndarray:
    """A zeroed array in a nameless temporary file, so that it counts as file cache and not as memory."""
    size = max(length, 1) * np.dtype(dtype).itemsize
    if shutil.disk_usage(tempfile.gettempdir()).free < size:
        raise MfrecError(f"{tempfile.gettempdir()} has no room for {size:,} bytes. Set TMPDIR to a larger disk.")
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=max(length, 1)))[:length]
