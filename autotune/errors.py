"""What users see when something is wrong."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

_NOTES: ContextVar[list[str] | None] = ContextVar("notes", default=None)


class AutotuneError(Exception):
    """Any error that a user can cause. The message names the thing, the cause and the way out."""


class NewerFormatError(AutotuneError):
    """A file from a later release, which must be left as it is."""


class TooLargeError(AutotuneError, MemoryError):
    """It takes more memory than there is, or than a limit allows."""


class AutotuneWarning(UserWarning):
    """The work goes on, but not quite as asked: for example, a plan does not fit the model."""


def missing_library(error: ModuleNotFoundError) -> AutotuneError:
    """The error for a feature that the small install, which only runs models, leaves out."""
    return AutotuneError(f"this needs the library {error.name}: install conv-autotune again, without --no-deps")


def printable(text: object) -> str:
    """`text` on one line with its control characters escaped, so a name from a file cannot drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def warn(message: str) -> None:
    """Warn at the first caller outside the package, so that the warning points at the user's own line."""
    if (notes := _NOTES.get()) is not None:
        notes.append(printable(message))
        return
    package, frame, level = Path(__file__).parent, sys._getframe(), 1
    while frame.f_back and (
        (file := frame.f_code.co_filename) == contextlib.__file__ or Path(file).is_relative_to(package)
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), AutotuneWarning, stacklevel=level)


def report_misfit(message: str, is_strict: bool) -> None:
    """Warn that a plan does not fit as `message` says, or in strict mode raise."""
    if is_strict:
        raise AutotuneError(f"strict mode allows no misfit, and this would be one: {printable(message)}")
    warn(message)


@contextlib.contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """This thread's go into the list. `warnings.catch_warnings` would take every thread's."""
    notes: list[str] = []
    token = _NOTES.set(notes)
    try:
        yield notes
    finally:
        _NOTES.reset(token)
