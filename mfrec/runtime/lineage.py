"""Noticing that a file has been replaced since it was read, so that one writer does not undo another's work."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from mfrec.errors import InputError

if sys.platform != "win32":
    import fcntl

Stamp = tuple[int, int, int]


def _stamp(path: Path) -> Stamp | None:
    """Renaming a file keeps this."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class Lineage:
    """The file that some content came from. Make it before the file is read. All that derives from it shares it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).resolve()
        self._stamp = _stamp(self.path)

    @contextlib.contextmanager
    def replacing(self, target: Path, new: Path, check: bool) -> Iterator[None]:
        """Surrounds the renaming of `new`. With `check`, refuses if another writer has been there since."""
        if target != self.path:
            yield
            return
        with _locked(target.parent):
            if check and _stamp(target) not in (self._stamp, None):
                raise InputError(
                    f"{target} has changed since it was read, as by another update, whose work would be lost. "
                    "Nothing was replaced. Run this update again."
                )
            stamp = _stamp(new)
            yield
            self._stamp = stamp


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The folder is locked, as the file itself is about to be another. Windows has no such locks."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            with contextlib.suppress(OSError):  # nor have some network file systems
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
