"""Writing files so that a failure leaves the old one whole."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from mfrec.errors import InputError, MfrecError
from mfrec.runtime.outputs import TABLE, Output, check_replaceable
from mfrec.runtime.permissions import copy_permissions
from mfrec.runtime.staging import ASIDE, staging_for

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]
Guard = Callable[
    [Path, Path], AbstractContextManager[None]
]  # given the target and the new file; surrounds the renaming


def as_list(paths: Paths) -> list[Any]:
    return list(paths) if isinstance(paths, list | tuple) else [paths]


def name_of(paths: Paths) -> str:
    return ", ".join(map(str, as_list(paths)))


def _refuse_special(path: PathLike) -> None:
    if os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path):
        raise InputError(f"Cannot write {path}: it is not a regular file.")


def check_writable(path: PathLike, output: Output) -> None:
    """Find out now, not after the work, that `path` cannot be written."""
    target = Path(path).resolve()
    if target.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder. Give a file name.")
    _refuse_special(path)
    try:
        check_replaceable(path, output)
        with staging_for(target):
            pass
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


@contextmanager
def replacing(path: PathLike, output: Output = TABLE, guard: Guard | None = None) -> Iterator[Path]:
    """Yield a temporary name for a file or folder. It becomes `path` once it is whole and on disk."""
    target = Path(path).resolve()
    _refuse_special(path)
    try:
        check_replaceable(path, output)
        with staging_for(target) as staging:
            temporary = staging / "new" / target.name
            temporary.parent.mkdir(0o700)  # nobody else may read it before it has its permissions
            yield temporary
            _settle(temporary, target, staging.stat().st_mode & 0o666)
            if temporary.is_dir() and target.is_dir():  # a folder cannot be renamed over a full one
                (staging / ASIDE).mkdir()
                target.rename(staging / ASIDE / target.name)
            with guard(target, temporary) if guard else nullcontext():
                temporary.replace(target)
    except OSError as error:
        raise MfrecError(f"Cannot write {path}: {error.strerror or error}. Nothing was replaced.") from None


def _settle(new: Path, old: Path, usual_mode: int) -> None:
    """Flush a file or a folder of files, and give it the permissions of what it replaces."""
    if new.is_dir():
        others = sorted(old.iterdir()) if old.is_dir() else []
        for file in new.iterdir():  # a file that the old folder lacks is as private as those that it has
            _settle(file, next((f for f in (old / file.name, *others) if f.exists()), old / file.name), usual_mode)
    else:
        with new.open("rb+") as written:  # Windows flushes only a file that is open for writing
            os.fsync(written.fileno())
        new.chmod(usual_mode)
    if old.exists():
        copy_permissions(old, new)
