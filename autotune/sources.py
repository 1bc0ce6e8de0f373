"""Bytes that are read a piece at a time, from a file or from memory."""

import os
import stat
import weakref
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from autotune import bounds
from autotune.errors import AutotuneError
from autotune.files import describe

Bytes = NDArray[np.uint8]


class Source(Protocol):
    size: int

    def read(self, offset: int, length: int) -> Bytes: ...


class MemorySource:
    def __init__(self, data: bytes) -> None:
        self.size, self._data = len(data), np.frombuffer(data, np.uint8)

    def read(self, offset: int, length: int) -> Bytes:
        return self._data[offset : offset + length]


class FileSource:
    """Stays open, so it outlives a rename or a deletion. A file rewritten in place is noticed."""

    def __init__(self, path: Path, what: str) -> None:
        self._name = describe(path, what)
        try:
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except FileNotFoundError:
            raise AutotuneError(f"{self._name} does not exist: check the path") from None
        except (OSError, ValueError) as error:
            raise AutotuneError(f"{self._name} cannot be read: {getattr(error, 'strerror', error)}") from None
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise AutotuneError(f"{self._name} is {'a folder' if path.is_dir() else 'a device or a pipe'}, not a file")
        self.size, self._modified = status.st_size, status.st_mtime_ns

    def read(self, offset: int, length: int) -> Bytes:
        bounds.check_memory(min(length, self.size - offset), self._name)
        data, done = np.empty(min(length, self.size - offset), np.uint8), 0
        try:
            while done < len(data) and (count := os.preadv(self._descriptor, [data[done:].data], offset + done)):
                done += count
            status = os.fstat(self._descriptor)
        except OSError as error:
            raise AutotuneError(f"{self._name} cannot be read: {error.strerror}") from None
        if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            raise AutotuneError(f"{self._name} has changed since it was opened: make a new Session")
        return data
