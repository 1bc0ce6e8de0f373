"""Keeping the code cache on disk within its size limit, by deleting the least recently used entries.

The cache's root has a folder for each generation: one target and one version of the package. An entry's modification
time is its last use. No lock is needed between processes, since an entry that vanishes is only compiled again.
"""

import logging
import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from autotune.errors import AutotuneError

_log = logging.getLogger(__name__)

LIMIT_VARIABLE = "AUTOTUNE_CACHE_MB"
DEFAULT_LIMIT_MB = 256
_BLOCK_BYTES = 4096  # a file takes whole blocks of the disk
_HEADROOM = 1 / 8  # of the limit. A trim leaves this much free, and the next is due when a process has written as much
_USE_RESOLUTION_S = 3600  # a use is recorded at most this often, so that most warm starts write nothing
_STALE_AFTER_S = 30 * 24 * 3600  # another generation may belong to another environment that is still in use
_ABANDONED_AFTER_S = 3600  # a younger draft may still be being written
_PINS = ".pinned"  # in a generation's folder: the names of the entries that are never deleted, one a line
_PINS_MODE = 0o644

# Nothing with another name is ever deleted: the root may be a folder that the user has other files in.
_GENERATION_NAME = re.compile(r".+-.+-[0-9a-f]{16}")
_ENTRY_NAME = re.compile(r".+_[0-9a-f]{24}")
_DRAFT_NAME = re.compile(r"\.[0-9a-f]{32}")

_room_bytes: dict[Path, float] = {}  # what this process may write under a root before it trims again


class _CachedFile(NamedTuple):
    used_at: float
    size_bytes: int
    generation: Path
    name: str


class Evictor:
    """Records the uses of one generation's entries, and trims the whole cache as that generation grows."""

    def __init__(self, generation: Path) -> None:
        self._generation = generation
        self._limit_bytes = _limit_bytes()
        self._pins: set[str] | None = None

    def note_read(self, name: str, status: os.stat_result) -> None:
        """Record a use of an entry. This deletes nothing, and changes no pinned entry or read-only cache."""
        if time.time() - status.st_mtime > _USE_RESOLUTION_S and not self._is_pinned(name):
            with suppress(OSError):
                os.utime(self._generation / name)

    def note_write(self, size_bytes: int) -> None:
        """Trim after this process's first write, and then whenever it has used up the headroom."""
        root = self._generation.parent
        room = _room_bytes.get(root, 0) - _on_disk(size_bytes)
        if room < 0:
            room = _HEADROOM * self._limit_bytes
            _trim(self._generation, self._limit_bytes - room)
        _room_bytes[root] = room  # a race between threads only moves the next trim

    def pin(self, name: str) -> None:
        """Exempt an entry from the limit, here and in any copy of the folder."""
        if not self._is_pinned(name):
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
            with open(os.open(self._generation / _PINS, flags, _PINS_MODE), "wb") as file:
                file.write(f"{name}\n".encode())

    def _is_pinned(self, name: str) -> bool:
        if self._pins is None:
            self._pins = set()
            with suppress(OSError):
                self._pins = _pins_of(self._generation)
        return name in self._pins


def _limit_bytes() -> int:
    text = os.environ.get(LIMIT_VARIABLE, "").strip() or str(DEFAULT_LIMIT_MB)
    if not re.fullmatch("[0-9]{1,12}", text):
        raise AutotuneError(
            f"{LIMIT_VARIABLE} is {text!r}, which is no size for the code cache: "
            f"give a whole number of megabytes, such as {DEFAULT_LIMIT_MB}"
        )
    return int(text) * 2**20


def _trim(current: Path, most_bytes: float) -> None:
    """Delete other generations' stale entries, and then the least recently used until `most_bytes` are left."""
    generations = _generations(current.parent)
    files = sorted(file for generation in generations for file in _unpinned_files(generation))
    total_bytes = sum(file.size_bytes for file in files)
    stale_before = time.time() - _STALE_AFTER_S
    deleted = []
    for file in files:
        is_stale = file.generation != current and file.used_at < stale_before
        if is_stale or total_bytes > most_bytes:
            with suppress(OSError):  # what cannot be deleted still takes room
                (file.generation / file.name).unlink(missing_ok=True)
                total_bytes -= file.size_bytes
                deleted.append(file)
    # A new, empty folder is left alone: another process is about to write to it.
    thinned = {file.generation for file in deleted}
    for generation in generations:
        with suppress(OSError):  # only an empty folder can be removed
            if generation != current and (generation in thinned or generation.stat().st_mtime < stale_before):
                generation.rmdir()
    _log.debug("code cache %s: deleted %d entries, %.1f MB are left", current.parent, len(deleted), total_bytes / 2**20)


def _generations(root: Path) -> list[Path]:
    try:
        with os.scandir(root) as items:
            folders = [item for item in items if item.is_dir(follow_symlinks=False)]
    except OSError:
        return []
    return [root / folder.name for folder in folders if _GENERATION_NAME.fullmatch(folder.name)]


def _unpinned_files(generation: Path) -> Iterator[_CachedFile]:
    """The entries and drafts that may be deleted. There are none if the folder or its pins cannot be read."""
    with suppress(OSError), os.scandir(generation) as items:
        pins = _pins_of(generation)
        for item in items:
            with suppress(FileNotFoundError):  # another process is trimming too
                status = item.stat(follow_symlinks=False)
                is_abandoned = _DRAFT_NAME.fullmatch(item.name) and time.time() - status.st_mtime > _ABANDONED_AFTER_S
                if is_abandoned or (_ENTRY_NAME.fullmatch(item.name) and item.name not in pins):
                    yield _CachedFile(status.st_mtime, _on_disk(status.st_size), generation, item.name)


def _pins_of(generation: Path) -> set[str]:
    try:
        return set((generation / _PINS).read_text("utf-8", errors="replace").split())
    except FileNotFoundError:
        return set()


def _on_disk(size_bytes: int) -> int:
    return math.ceil(size_bytes / _BLOCK_BYTES) * _BLOCK_BYTES
