"""The model that is being served, and swapping in the next."""

import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from typing import NamedTuple

import mfrec

_EVERY = 0.25  # seconds between looks at the file


class Serving(NamedTuple):
    model: mfrec.Model
    generation: int  # counts the models that have been loaded


class Holder:
    """A request takes `current` once, and so keeps its model whatever happens to the file meanwhile."""

    def __init__(self, path: str, folder: str, tell: Callable[[str], None]) -> None:
        self._path, self._folder, self._tell = path, folder, tell
        self._stamp = self._stamp_now()
        self.current = Serving(self._load(), 1)
        self.problem: str | None = None  # why the file is not what is being served

    def _stamp_now(self) -> tuple[int, ...] | None:
        try:
            found = os.stat(self._path)
        except OSError:
            return None
        return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns

    def _load(self) -> mfrec.Model:
        """From a copy of our own: a mapped file that someone overwrites would crash the process."""
        # Only Windows cannot delete the copy while it is mapped. There it stays until the server ends.
        with tempfile.TemporaryDirectory(dir=self._folder, ignore_cleanup_errors=True) as folder:
            copy = os.path.join(folder, "model")
            try:
                model = mfrec.load(shutil.copyfile(self._path, copy), mmap=True)
            except mfrec.InputError as error:
                raise mfrec.InputError(str(error).replace(copy, self._path)) from None
            except OSError as error:
                raise mfrec.InputError(f"Cannot read {self._path}: {error.strerror or error}.") from None
        model.recommend("", include_seen=True)  # so that no request waits for tables or kernels
        model.recommend(history=model.item_ids[:1])
        return model

    def check(self) -> None:
        if (stamp := self._stamp_now()) == self._stamp:
            return
        self._stamp = stamp
        try:
            self.current, self.problem = Serving(self._load(), self.current.generation + 1), None
            self._tell(f"Now serving the new {self._path}.")
        except (mfrec.MfrecError, OSError, MemoryError) as error:
            self.problem = str(error) or "Out of memory."
            self._tell(f"warning: {self.problem} The model before it is still being served.")

    def watch(self, stop: threading.Event) -> None:
        while not stop.wait(_EVERY):
            self.check()
