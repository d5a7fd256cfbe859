"""Writing files so that a failure leaves the old one whole."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mfrec.errors import InputError, MfrecError
from mfrec.runtime.staging import ASIDE, staging_for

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
        with staging_for(target):
            pass
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary name for a file or folder. It becomes `path` once it is whole and on disk."""
    target = Path(path).resolve()
    _refuse_special(path)
    try:
        with staging_for(target) as staging:
            temporary = staging / "new" / target.name
            temporary.parent.mkdir()
            yield temporary
            for file in temporary.iterdir() if temporary.is_dir() else [temporary]:
                with file.open("rb+") as written:  # Windows flushes only a file that is open for writing
                    os.fsync(written.fileno())
                file.chmod((target if target.is_file() else staging).stat().st_mode & 0o666)
            if temporary.is_dir() and target.is_dir():  # a folder cannot be renamed over a full one
                (staging / ASIDE).mkdir()
                target.rename(staging / ASIDE / target.name)
            temporary.replace(target)
    except OSError as error:
        raise MfrecError(f"Cannot write {path}: {error.strerror or error}. Nothing was replaced.") from None
