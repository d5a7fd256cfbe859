"""Writing files so that a failure leaves the old one whole."""

import glob
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mfrec.errors import InputError, MfrecError

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]


def as_list(paths: Paths) -> list[Any]:
    return list(paths) if isinstance(paths, list | tuple) else [paths]


def name_of(paths: Paths) -> str:
    return ", ".join(map(str, as_list(paths)))


def _refuse_special(path: PathLike) -> None:
    if os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path):
        raise InputError(f"Cannot write {path}: it is not a regular file.")


def check_writable(path: PathLike) -> None:
    """Find out now, not after the work, that `path` cannot be written."""
    target = Path(path).resolve()
    if target.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder. Give a file name.")
    _refuse_special(path)
    try:
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary name for a file or folder. It becomes `path` once it is whole and on disk."""
    target = Path(path).resolve()
    # A folder of its own also catches whatever temporary files the writing library makes.
    staging = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.part")
    temporary, aside = staging / target.name, staging / f"old-{secrets.token_hex(4)}"
    _refuse_special(path)
    try:
        staging.mkdir()
        yield temporary
        for file in temporary.iterdir() if temporary.is_dir() else [temporary]:
            file.chmod((target if target.is_file() else staging).stat().st_mode & 0o666)
            with file.open("rb") as written:
                os.fsync(written.fileno())
        if temporary.is_dir() and target.is_dir():  # a folder cannot be renamed over a full one
            target.rename(aside)
        temporary.replace(target)
    except OSError as error:
        raise MfrecError(f"Cannot write {path}: {error.strerror or error}. Nothing was replaced.") from None
    finally:
        if os.path.exists(aside) and not target.exists():
            aside.rename(target)
        shutil.rmtree(staging, ignore_errors=True)


def remove_leftovers(path: PathLike) -> None:
    """Delete what a process left behind that was killed while `replacing(path)`."""
    target = Path(path).resolve()
    for staging in target.parent.glob(f".{glob.escape(target.name[:50])}.{'[0-9a-f]' * 8}.part"):
        shutil.rmtree(staging, ignore_errors=True)
