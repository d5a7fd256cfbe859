"""What mfrec raises and warns about. Each message is written for the user and says what to do."""

import difflib
import importlib
import warnings
from collections.abc import Iterable
from types import ModuleType


class MfrecError(Exception):
    """The job could not be done."""


class InputError(MfrecError, ValueError):
    """A file, array or setting cannot be used."""


class DivergenceError(MfrecError):
    """Training left the range of finite numbers."""


class MfrecWarning(UserWarning):
    """The job goes on, but its input looks wrong."""


def warn(message: str) -> None:
    warnings.warn(message, MfrecWarning, stacklevel=3)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or else all of them."""
    known = list(known)
    nearest = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Known: {', '.join(known)}."


def how_to_install(extra: str) -> str:
    return f"In mfrec's folder, run: pip install '.[{extra}]'"


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module}, which cannot be imported ({error}). {how_to_install(extra)}"
        ) from None
