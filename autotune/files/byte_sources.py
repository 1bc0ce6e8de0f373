"""Bytes that are read a piece at a time, from a file or from memory."""

import functools
import os
import stat
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

from autotune.errors import AutotuneError
from autotune.files.access import describe
from autotune.system import limits
from autotune.system.backends import SYSTEM

Bytes = NDArray[np.uint8]

_CHUNK_BYTES = 2**18  # small enough to be hashed while it is in cache


class Source(Protocol):
    size: int

    def read(self, offset: int, length: int) -> Bytes: ...

    def deferred(self, offset: int, length: int) -> Callable[[], Bytes]:
        """A function that gives these bytes as they are now, at any later time, or raises if it cannot."""


class MemorySource:
    def __init__(self, data: bytes) -> None:
        self.size = len(data)
        self._data = np.frombuffer(data, np.uint8)

    def read(self, offset: int, length: int) -> Bytes:
        return self._data[offset : offset + length]

    def deferred(self, offset: int, length: int) -> Callable[[], Bytes]:
        return functools.partial(self.read, offset, length)


class FileSource:
    """A file that stays open, so it outlives a rename or a deletion. Bytes that change in place are noticed."""

    def __init__(self, path: Path, what: str) -> None:
        self._name = describe(path, what)
        self._what = what
        if os.path.isdir(path):
            raise AutotuneError(f"{self._name} is a folder, not a file")
        try:
            self._descriptor = SYSTEM.open_to_read(path)
        except FileNotFoundError:
            raise AutotuneError(f"{self._name} does not exist: check the path") from None
        except (OSError, ValueError) as error:
            raise AutotuneError(f"{self._name} cannot be read: {getattr(error, 'strerror', error)}") from None
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise AutotuneError(f"{self._name} is a device or a pipe, not a file")
        self.size = status.st_size
        self._modified = status.st_mtime_ns
        self._real_path = path.resolve()

    def __reduce__(self) -> tuple[type["FileSource"], tuple[Path, str]]:
        """Another process opens the file anew. What `deferred` reads there is still checked."""
        return FileSource, (self._real_path, self._what)

    def read(self, offset: int, length: int) -> Bytes:
        """Read bytes while the file is being loaded. A change to its size or time means that someone is writing it."""
        data = self._read(offset, length)
        status = os.fstat(self._descriptor)
        if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            raise AutotuneError(f"{self._name} changed while it was being read: try again")
        return data

    def deferred(self, offset: int, length: int) -> Callable[[], Bytes]:
        """A function that reads these bytes later, and raises if they have changed.

        It judges by content alone: `cp -p` keeps a file's time, and `touch` changes nothing else.
        """
        digest = xxhash.xxh3_128()
        for start in range(offset, offset + length, _CHUNK_BYTES):
            digest.update(self.read(start, min(_CHUNK_BYTES, offset + length - start)).data)
        return functools.partial(self._reread, offset, length, digest.digest())

    def _reread(self, offset: int, length: int, digest: bytes) -> Bytes:
        data = self._read(offset, length)
        if xxhash.xxh3_128_digest(data.data) != digest:
            raise AutotuneError(f"{self._name} has changed since it was opened: make a new Session")
        return data

    def _read(self, offset: int, length: int) -> Bytes:
        """Read `length` bytes, or fewer if the file ends first."""
        limits.check_memory(min(length, self.size - offset), self._name)
        data = np.empty(min(length, self.size - offset), np.uint8)
        done = 0
        try:
            while done < len(data) and (count := SYSTEM.read_at(self._descriptor, data[done:].data, offset + done)):
                done += count
        except OSError as error:
            raise AutotuneError(f"{self._name} cannot be read: {error.strerror}") from None
        return data[:done]
