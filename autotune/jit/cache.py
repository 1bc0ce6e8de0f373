"""Object code kept between uses: in memory, and on disk where a folder is given."""

import contextlib
import errno
import functools
import hashlib
import os
import uuid
from pathlib import Path

import llvmlite

from autotune.errors import warn
from autotune.jit.compiler import object_code
from autotune.jit.function import Routine
from autotune.jit.target import Target

_DIGEST_BYTES = 32
_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class CodeCache:
    """An entry on disk is a checksum and an object file. One that is missing, damaged or unwritable only costs time."""

    def __init__(self, target: Target, folder: Path | None = None) -> None:
        self.target = target
        self.objects: dict[str, bytes] = {}
        self._key = f"{target!r} {llvmlite.__version__} {_generator_digest()}"
        name = f"{target.cpu}-{target.isa}-{hashlib.sha256(self._key.encode()).hexdigest()[:16]}"
        self.folder = folder / name if folder else None

    def get(self, routine: Routine) -> bytes:
        symbol = routine.symbol
        if not self.has(symbol):
            self.objects[symbol] = object_code(routine, self.target)
            try:
                self.write(symbol, self.objects[symbol])
            except OSError as error:
                if error.errno in _NO_ROOM:  # a read-only cache is that way on purpose
                    _warn_once(self.folder, error.strerror)
        return self.objects[symbol]

    def has(self, symbol: str) -> bool:
        if symbol not in self.objects and (code := self._read(symbol)) is not None:
            self.objects[symbol] = code
        return symbol in self.objects

    def write(self, symbol: str, code: bytes) -> None:
        if self.folder is None:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        entry = self._checksum(symbol, code) + code
        try:
            _link_when_whole(self.folder, symbol, entry)
        except (OSError, AttributeError):  # the name is taken, or the system has no files without names
            _rename_when_whole(self.folder, symbol, entry)

    def _read(self, symbol: str) -> bytes | None:
        if self.folder is None:
            return None
        try:
            entry = (self.folder / symbol).read_bytes()
        except OSError:
            return None
        code = entry[_DIGEST_BYTES:]
        return code if entry[:_DIGEST_BYTES] == self._checksum(symbol, code) else None

    def _checksum(self, symbol: str, code: bytes) -> bytes:
        return hashlib.sha256(f"{self._key} {symbol}".encode() + code).digest()


def _link_when_whole(folder: Path, name: str, data: bytes) -> None:
    """Until then the file has no name, so a process that is killed leaves nothing."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, place := os.open(folder, os.O_PATH))
        file = stack.enter_context(open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb"))
        file.write(data)
        file.flush()
        # Python follows the link in /proc only if it is given a folder's descriptor.
        os.link(f"/proc/self/fd/{file.fileno()}", name, dst_dir_fd=place)


def _rename_when_whole(folder: Path, name: str, data: bytes) -> None:
    draft = folder / f".{uuid.uuid4().hex}"
    try:
        draft.write_bytes(data)
        os.replace(draft, folder / name)
    finally:
        draft.unlink(missing_ok=True)


@functools.cache
def _warn_once(folder: Path | None, cause: str | None) -> None:
    warn(f"the code cache {str(folder)!r} cannot be written ({cause}), so each start compiles again: free some space")


@functools.cache
def _generator_digest() -> str:
    """Of all the source that writes code, so that no edit to it can meet a stale entry."""
    package = Path(__file__).parent.parent
    digest = hashlib.sha256()
    for path in sorted([*(package / "jit").rglob("*.py*"), *(package / "kernels").rglob("*.py*")]):
        if path.parent.name != "__pycache__":
            digest.update(path.read_bytes())
    return digest.hexdigest()
