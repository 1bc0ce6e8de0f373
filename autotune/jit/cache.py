"""Object code kept between uses: in memory, and on disk where a folder is given."""

import contextlib
import errno
import functools
import hashlib
import logging
import os
import uuid
from pathlib import Path

import llvmlite

from autotune.errors import warn
from autotune.jit.compiler import object_code
from autotune.jit.eviction import Evictor
from autotune.jit.function import Routine
from autotune.jit.target import Target
from autotune.system.backends import SYSTEM

_log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parents[1]
_DIGEST_BYTES = 32
_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_PRIVATE_FOLDER_MODE = 0o700
_PUBLIC_FOLDER_MODE = 0o755
_ENTRY_MODE = 0o644


class CodeCache:
    """The object code of routines, by symbol. It compiles what it does not have.

    An entry on disk is a checksum and an object file. One that is missing, damaged or unwritable only costs time.
    Entries are machine code, so a folder that other users could have written to is left alone.

    A cache is private to its user and has a size limit, unless it `is_public`, as a copy in an image needs:
    then anyone may read a new folder, and the entries that it writes are never evicted.
    """

    def __init__(self, target: Target, folder: Path | None = None, is_public: bool = False) -> None:
        self.target = target
        self.objects: dict[str, bytes] = {}
        self._key = f"{target!r} {llvmlite.__version__} {source_digest(_PACKAGE)}"
        self._is_public = is_public
        name = f"{target.cpu}-{target.isa}-{hashlib.sha256(self._key.encode()).hexdigest()[:16]}"
        self.folder = folder / name if folder else None
        self._evictor = Evictor(self.folder) if self.folder else None

    def get(self, routine: Routine) -> bytes:
        """The routine's object code, from memory, the disk or the compiler."""
        symbol = routine.symbol
        if not self.has(symbol):
            _log.debug("compiling %s", symbol)
            self.objects[symbol] = object_code(routine, self.target)
            self.keep(symbol)
        return self.objects[symbol]

    def keep(self, symbol: str) -> None:
        """Put code that is in memory on disk too, if that is possible."""
        try:
            self.write(symbol, self.objects[symbol])
        except OSError as error:
            _log.debug("%s is not kept in %s: %s", symbol, self.folder, error.strerror)
            if error.errno in _NO_ROOM:  # a read-only cache is that way on purpose
                self._warn(f"cannot be written ({error.strerror})", "free some space")

    def has(self, symbol: str) -> bool:
        """Whether the code is there without compiling. An entry on disk is read into memory."""
        if symbol not in self.objects and (code := self._read(symbol)) is not None:
            self.objects[symbol] = code
        return symbol in self.objects

    def write(self, symbol: str, code: bytes) -> None:
        """Put an entry on disk, if this cache has a folder. Raises OSError if it cannot."""
        if self.folder is None or self._evictor is None:
            return
        mode = _PUBLIC_FOLDER_MODE if self._is_public else _PRIVATE_FOLDER_MODE
        self.folder.parent.mkdir(mode, parents=True, exist_ok=True)
        self.folder.mkdir(mode, exist_ok=True)
        if not SYSTEM.is_safe_from_strangers(self.folder, self.folder.stat()):
            raise PermissionError(errno.EACCES, "other users can write to it")
        if self._is_public:
            self._evictor.pin(symbol)
        entry = self._checksum(symbol, code) + code
        try:
            _link_when_whole(self.folder, symbol, entry)
        except (OSError, AttributeError):  # the name is taken, or the system has no files without names
            _rename_when_whole(self.folder, symbol, entry)
        if not self._is_public:
            self._evictor.note_write(len(entry))

    def _read(self, symbol: str) -> bytes | None:
        if self.folder is None or self._evictor is None:
            return None
        try:
            if not SYSTEM.is_safe_from_strangers(self.folder, self.folder.stat()):
                self._warn_unsafe()
                return None
            with open(self.folder / symbol, "rb") as file:
                status = os.fstat(file.fileno())
                if not SYSTEM.is_safe_from_strangers(self.folder / symbol, status):
                    self._warn_unsafe()
                    return None
                entry = file.read()
        except OSError:
            return None
        code = entry[_DIGEST_BYTES:]
        if entry[:_DIGEST_BYTES] != self._checksum(symbol, code):
            _log.info("%s in %s is damaged", symbol, self.folder)
            return None
        self._evictor.note_read(symbol, status)
        return code

    def _checksum(self, symbol: str, code: bytes) -> bytes:
        return hashlib.sha256(f"{self._key} {symbol}".encode() + code).digest()

    def _warn_unsafe(self) -> None:
        self._warn("is not used, as other users can write to it", f"{SYSTEM.protect_advice}, or set AUTOTUNE_HOME")

    def _warn(self, matter: str, way_out: str) -> None:
        _warn_once(f"the code cache {str(self.folder)!r} {matter}, so each start compiles again: {way_out}")


def _link_when_whole(folder: Path, name: str, data: bytes) -> None:
    """Write a file that has no name until it is whole, so that a process that is killed leaves nothing."""
    with contextlib.ExitStack() as stack:
        folder_descriptor = os.open(folder, os.O_PATH)
        stack.callback(os.close, folder_descriptor)
        file = stack.enter_context(open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, _ENTRY_MODE), "wb"))
        file.write(data)
        file.flush()
        # Python follows the link in /proc only if it is given a folder's descriptor.
        os.link(f"/proc/self/fd/{file.fileno()}", name, dst_dir_fd=folder_descriptor)


def _rename_when_whole(folder: Path, name: str, data: bytes) -> None:
    draft = folder / f".{uuid.uuid4().hex}"
    try:
        draft.touch(_ENTRY_MODE, exist_ok=False)
        draft.write_bytes(data)
        os.replace(draft, folder / name)
    finally:
        draft.unlink(missing_ok=True)


_warn_once = functools.cache(warn)


@functools.cache
def source_digest(package: Path) -> str:
    """A digest of every module under `package`, so that no edit to a code generator can meet a stale entry.

    It takes the whole package, so it holds wherever a generator lives and whatever that imports.
    """
    digest = hashlib.sha256()
    for folder, subfolders, names in os.walk(package):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(names):
            # A package may be installed as bytecode alone. Editors keep their locks under hidden names.
            if name.endswith((".py", ".pyc")) and not name.startswith("."):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    source = file.read()
                digest.update(f"{name} {len(source)} ".encode() + source)
    return digest.hexdigest()
