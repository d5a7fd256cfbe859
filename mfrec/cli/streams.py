"""Standard streams that are closed, full, or no longer read. None of that may cost a run its model."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import IO, Any, cast

from mfrec.errors import MfrecError


def replace_closed() -> None:
    """With the null device. Otherwise the next file that is opened would take a closed stream's number."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115


def _discard(stream: Any) -> None:
    """What is left in its buffer must go somewhere, or Python complains of it at the exit."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class Notes:
    """Standard error, for notes that may be lost."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def write(self, text: str) -> None:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except OSError:
            _discard(sys.stderr)


@contextlib.contextmanager
def printing_results() -> Iterator[None]:
    """A reader that has seen enough, such as `head`, is no failure. A full disk is one."""
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        _discard(sys.stdout)
        # Windows reports a pipe without a reader as an invalid argument.
        if not isinstance(error, BrokenPipeError) and not (sys.platform == "win32" and error.errno == errno.EINVAL):
            raise MfrecError(f"Cannot write to standard output: {error.strerror}.") from None


def keeping_results_clean() -> contextlib.AbstractContextManager[Any]:
    """Within this, what a library prints becomes a note. Ray tells of a lost node on standard output."""
    return contextlib.redirect_stdout(cast(IO[str], Notes()))
