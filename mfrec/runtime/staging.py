"""The hidden folder in which a file is written before it takes its name, and clearing those of killed writers.

A folder also catches whatever temporary files the writing library makes. Its writer holds a lock in it, which the
system gives up when that process ends in any way. So a free lock means that the folder is left over.
"""

import contextlib
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl

ASIDE = "old"  # holds the folder that is being replaced
_LOCK = "mfrec.lock"
_PATTERN = f".*.{'[0-9a-f]' * 8}.part"
_WITHOUT_LOCK = 60  # seconds after which a folder that has no lock yet will never get one


@contextlib.contextmanager
def staging_for(target: Path) -> Iterator[Path]:
    prefix = f".{target.name[:50]}."
    for other in target.parent.glob(_PATTERN):
        with contextlib.suppress(OSError):  # its writer is alive, or it is not ours to remove
            _remove_if_left_over(other, other.name[:-13] == prefix)
    staging = target.with_name(f"{prefix}{secrets.token_hex(4)}.part")
    staging.mkdir()
    try:
        with _locked(staging / _LOCK):
            yield staging
    finally:
        _remove(staging)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """On Windows an open file is a lock, as it cannot be deleted. Elsewhere it takes its name once it is locked."""
    first = path if sys.platform == "win32" else path.with_suffix(".new")
    with first.open("wb") as file:
        if sys.platform != "win32":
            with contextlib.suppress(OSError):  # some network file systems have no locks; nothing is cleared there
                fcntl.flock(file, fcntl.LOCK_EX)
            first.rename(path)
        yield


def _remove_if_left_over(staging: Path, same_target: bool) -> None:
    lock = staging / _LOCK
    if not lock.exists():
        if not same_target or time.time() - staging.stat().st_mtime < _WITHOUT_LOCK:
            return
    elif sys.platform == "win32":
        lock.unlink()
    else:
        with lock.open("rb+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    _remove(staging)


def _remove(staging: Path) -> None:
    """A folder that was put aside comes back, unless the new one has taken its place."""
    for old in (staging / ASIDE).glob("*"):
        if not os.path.lexists(staging.with_name(old.name)):
            old.rename(staging.with_name(old.name))
    shutil.rmtree(staging, ignore_errors=True)
