"""Holding Ctrl-C back while a library is imported or a kernel is compiled.

An exception in the middle of either leaves half-made modules or compiler state behind, and the next call then fails or
crashes. The command line does not wait for this: it ends the process.
"""

import _thread
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])
_FRAGILE = ("<frozen importlib", f"{os.sep}numba{os.sep}", f"{os.sep}llvmlite{os.sep}")
_RETRY = 0.02  # seconds


class _Patient:
    """A handler that passes the signal on to the one before it, as soon as no fragile code is running."""

    def __init__(self, previous: Callable[..., Any], caller: FrameType) -> None:
        self.previous, self.caller = previous, caller
        self.retry: threading.Timer | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.settle()
        own = frame
        while own and own is not self.caller:
            if any(sign in own.f_code.co_filename for sign in _FRAGILE):
                self.retry = threading.Timer(_RETRY, _thread.interrupt_main)
                self.retry.start()
                return
            own = own.f_back
        self.previous(number, frame)

    def settle(self) -> bool:
        """Stop trying again. True if a signal was still waiting."""
        retry, self.retry = self.retry, None
        if retry:
            retry.cancel()
        return retry is not None


def interruptible(function: Function) -> Function:
    """For the public calls that may import or compile."""

    @functools.wraps(function)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        previous = signal.getsignal(signal.SIGINT)
        if (
            isinstance(previous, _Patient)
            or not callable(previous)
            or threading.current_thread() is not threading.main_thread()
        ):
            return function(*arguments, **keywords)
        handler = _Patient(previous, sys._getframe())
        try:
            signal.signal(signal.SIGINT, handler)
            return function(*arguments, **keywords)
        finally:
            signal.signal(signal.SIGINT, previous)
            if handler.settle():
                previous(signal.SIGINT, None)

    return cast(Function, guarded)
