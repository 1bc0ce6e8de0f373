"""A sample of a running program's feeds, and a count of their sizes, kept for tuning.

Each model has a folder that is named after its digest. It holds the counts, and an .npz for each saved feed, with the
arrays in the order of the model's inputs. Feeds are sampled in classes, each twice as large as the one before, so that
a rare large input is kept beside the common small ones.
"""

import logging
import math
import os
import random
import time
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec
import numpy as np

from autotune.core.arrays import Array
from autotune.errors import AutotuneError, warn
from autotune.files.access import describe, read_bytes
from autotune.files.arrays import read_arrays
from autotune.graph.model import Model
from autotune.graph.shapes import Shape
from autotune.system import fork_safety
from autotune.system.backends import SYSTEM
from autotune.system.backends.interface import OpenFolder

FeedSize = tuple[Shape, ...]  # the shape of each of a model's inputs, in order

_VARIABLE = "AUTOTUNE_RECORD"
_COUNTS = "recorded-sizes.json"
_FEEDS = "feed-*.npz"
_DRAFT = ".draft"  # one name, so that kills cannot pile them up
_FEEDS_A_CLASS = 8
_MOST_BYTES = 2**28  # of one model's feeds
_LARGEST_FEED_BYTES = 2**26
_MOST_SIZES = 1024  # that are counted
_MOST_UNSAVED_CALLS = 4096
_SAVE_SECONDS = 2  # between two saves of the counts, and so the most that a kill loses
_LAST_WAIT_SECONDS = 1  # for another writer, when there will be no later chance
_log = logging.getLogger(__name__)


class _SizeCount(msgspec.Struct):
    shapes: tuple[tuple[Annotated[int, msgspec.Meta(ge=0, le=2**31)], ...], ...]
    calls: Annotated[int, msgspec.Meta(ge=1, le=2**62)]


class _CountsFile(msgspec.Struct):
    digest: str
    sizes: list[_SizeCount]

    def calls(self) -> Counter[FeedSize]:
        return Counter({size.shapes: size.calls for size in self.sizes})


class Recorder:
    """Adds to one model's recording. Any number of threads and processes may, and none waits for another.

    It holds no feed in memory. If the folder cannot be written, it logs a warning and stops.
    """

    def __init__(self, root: str, model: Model) -> None:
        self._digest = model.digest
        self._folder = Path(root, model.digest)
        self._names = [port.name for port in model.inputs]
        self._is_stopped = False
        self._start_afresh()
        _RECORDERS.add(self)

    @classmethod
    def from_environment(cls, model: Model) -> "Recorder | None":
        """A recorder if the user has asked for one, and the model's inputs can be saved."""
        root = os.environ.get(_VARIABLE)
        if not root:
            return None
        if any(port.dtype is None or port.dtype.kind not in "biuf" for port in model.inputs):
            _log.warning("%s is not recorded, since not all its inputs are tensors of numbers", model.label)
            return None
        return cls(os.path.abspath(os.path.expanduser(root)), model)

    def note(self, feed: Mapping[str, Any]) -> None:
        """Count a checked feed's size, and perhaps save the feed."""
        if self._is_stopped:
            return
        arrays = [feed[name] for name in self._names]
        size = tuple([array.shape for array in arrays])
        self._unsaved.append(size)
        size_class = _class_of(size)
        self._seen[size_class] += 1
        # Reservoir sampling: each feed of a class is as likely to be kept as any other.
        is_drawn = self._random.random() * self._seen[size_class] < _FEEDS_A_CLASS
        if is_drawn and sum(array.nbytes for array in arrays) <= _LARGEST_FEED_BYTES:
            self._save(arrays, wait_seconds=0)
        elif time.monotonic() > self._next_save or len(self._unsaved) >= _MOST_UNSAVED_CALLS // 2:
            self._save(None, wait_seconds=0)

    def finish(self) -> None:
        """Save the last counts."""
        if self._unsaved and not self._is_stopped:
            self._save(None, _LAST_WAIT_SECONDS)

    def _start_afresh(self) -> None:
        self._unsaved: deque[FeedSize] = deque(maxlen=_MOST_UNSAVED_CALLS)
        self._seen: Counter[int] = Counter()  # calls in each class. It only sets odds, so threads may race on it
        self._random = random.Random()
        self._next_save = 0.0

    def _save(self, arrays: Sequence[Array] | None, wait_seconds: float) -> None:
        try:
            with suppress(BlockingIOError), _locked(self._folder, wait_seconds) as folder:
                self._save_counts(folder)
                if arrays is not None:
                    self._save_feed(folder, arrays)
        except (OSError, MemoryError) as error:
            self._is_stopped = True
            _log.warning("recording into %r has stopped (%s): check %s", os.fspath(self._folder), error, _VARIABLE)

    def _save_counts(self, folder: OpenFolder) -> None:
        calls: Counter[FeedSize] = Counter()
        with suppress(AutotuneError):  # a missing or damaged file starts again
            calls = _read_counts(self._folder).calls()
        calls.update(self._unsaved.popleft() for _ in range(len(self._unsaved)))
        sizes = [_SizeCount(size, count) for size, count in calls.most_common(_MOST_SIZES)]
        with _replacing(folder, _COUNTS) as file:
            file.write(msgspec.json.encode(_CountsFile(self._digest, sizes)))
        by_class: Counter[int] = Counter()
        for size, count in calls.items():
            by_class[_class_of(size)] += count
        for size_class, count in by_class.items():  # other processes' calls lower the odds too
            self._seen[size_class] = max(self._seen[size_class], count)
        self._next_save = time.monotonic() + _SAVE_SECONDS

    def _save_feed(self, folder: OpenFolder, arrays: Sequence[Array]) -> None:
        """Fill a free place in the feed's class, or else replace one of the class at random."""
        size_class = _class_of(tuple(array.shape for array in arrays))
        names = [_FEEDS.replace("*", f"{size_class:02}-{place}") for place in range(_FEEDS_A_CLASS)]
        stored = {path.name: path.lstat().st_size for path in self._folder.glob(_FEEDS)}
        taken = [name for name in names if name in stored]
        free = [name for name in names if name not in stored]
        with_this = sum(stored.values()) + sum(array.nbytes for array in arrays)
        # Half of the room is kept for the classes that have no feed yet.
        if free and with_this <= (_MOST_BYTES // 2 if taken else _MOST_BYTES):
            name = free[0]
        elif taken:
            name = self._random.choice(taken)
        else:
            return
        if with_this - stored.get(name, 0) <= _MOST_BYTES:
            with _replacing(folder, name) as file:
                np.savez(file, *arrays)


_RECORDERS: "weakref.WeakSet[Recorder]" = weakref.WeakSet()


def _forget_parents_calls() -> None:
    """After a fork, the parent saves the calls that it has counted."""
    for recorder in _RECORDERS:
        recorder._start_afresh()


fork_safety.after_fork(_forget_parents_calls)


def _class_of(size: FeedSize) -> int:
    return sum(map(math.prod, size)).bit_length()


def _locked(path: Path, wait_seconds: float) -> AbstractContextManager[OpenFolder]:
    """Open a private folder for one writer. Raises BlockingIOError if another keeps it."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    path.mkdir(0o700, exist_ok=True)
    return SYSTEM.locked_folder(path, wait_seconds, is_private=True)


@contextmanager
def _replacing(folder: OpenFolder, name: str) -> Iterator[BinaryIO]:
    """A private file that takes `name` once it is whole."""
    descriptor, draft = folder.descriptor, folder.prefix / _DRAFT
    with suppress(FileNotFoundError):
        os.unlink(draft, dir_fd=descriptor)
    try:
        with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o600, dir_fd=descriptor)) as file:
            yield file
        os.replace(draft, folder.prefix / name, src_dir_fd=descriptor, dst_dir_fd=descriptor)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=descriptor)


def holds_recordings(path: Path) -> bool:
    """Whether this is a model's recording, or a folder of those."""
    return os.path.isdir(path) and (os.path.exists(path / _COUNTS) or any(path.glob(f"*/{_COUNTS}")))


def recording_in(folder: Path, model: Model) -> Path:
    """The model's recording, which is `folder` or is in it."""
    for recording in folder / model.digest, folder:
        if os.path.exists(recording / _COUNTS) and _read_counts(recording).digest == model.digest:
            return recording
    raise AutotuneError(
        f"{describe(folder, 'folder')} has no recording of {model.label!r}, whose digest is {model.digest}, "
        f"that this user can read: run this model with {_VARIABLE} set"
    )


def recorded_files(recording: Path) -> list[Path]:
    """The files of a recording's feeds."""
    return sorted(recording.glob(_FEEDS))


def read_recording(recording: Path, model: Model) -> tuple[list[dict[str, Any]], Counter[FeedSize]]:
    """The checked feeds, and the calls at each size. An export at another size has the same digest, and is left out."""
    ports = model.inputs

    def fits(size: FeedSize) -> bool:
        return len(size) == len(ports) and all(port.fits(shape) for port, shape in zip(ports, size, strict=True))

    feeds = []
    for path in recorded_files(recording):
        try:
            arrays = list(read_arrays(path, "recorded feed").values())
            if fits(tuple(array.shape for array in arrays)):
                feeds.append(model.checked({port.name: array for port, array in zip(ports, arrays, strict=True)}))
        except AutotuneError as error:
            warn(f"skipped: {error}")
    if not feeds:
        raise AutotuneError(
            f"{describe(recording, 'recording')} has no feed that the model takes: record again, or give a file. "
            f"A feed of over {_LARGEST_FEED_BYTES >> 20} MB is never saved"
        )
    return feeds, Counter({size: count for size, count in _read_counts(recording).calls().items() if fits(size)})


def _read_counts(recording: Path) -> _CountsFile:
    path = recording / _COUNTS
    try:
        return msgspec.json.decode(read_bytes(path, "recording"), type=_CountsFile)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise AutotuneError(f"{describe(path, 'recording')} is damaged ({error}): record again") from None
