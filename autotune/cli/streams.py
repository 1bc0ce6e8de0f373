"""Standard output and standard error that cannot stop a command in the middle of its work."""

import io
import os
import select
import sys
from typing import Any, TextIO


class Sink(io.FileIO):
    """A descriptor that remembers its first failed write, and drops everything from there on."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self.failure: OSError | None = None

    def write(self, data: Any, /) -> int:
        left = memoryview(data)
        while left and self.failure is None:
            try:
                left = left[os.write(self.fileno(), left) :]
            except BlockingIOError:  # the parent process made its pipe non-blocking
                select.select([], [self], [])
            except OSError as error:
                self.failure = error
        return len(data)


def guard() -> Sink | None:
    """Put both streams behind sinks, and give standard output's. A stream that a caller has replaced is left alone."""
    output = None
    if sys.stdout is sys.__stdout__ and not _is_windows_console(sys.stdout):
        output, sys.stdout = _guarded(sys.stdout)
    if sys.stderr is sys.__stderr__ and not _is_windows_console(sys.stderr):
        _, sys.stderr = _guarded(sys.stderr)
    return output


def _is_windows_console(stream: TextIO | None) -> bool:
    """It takes text and not bytes, so only Python's own stream can write to it."""
    return os.name == "nt" and stream is not None and stream.isatty()


def _guarded(stream: TextIO | None) -> tuple[Sink, TextIO]:
    """`stream` is None if the process was started with it closed."""
    sink = Sink(stream.fileno() if stream else os.open(os.devnull, os.O_WRONLY))
    encoding = stream.encoding if stream else "utf-8"
    # With no BufferedWriter, which would write a line again if Ctrl-C came just as the sink had written it.
    return sink, io.TextIOWrapper(sink, encoding, "backslashreplace", line_buffering=True)
