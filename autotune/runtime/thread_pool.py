"""Threads, and the tables of steps that they run."""

import ctypes
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from autotune.compiler.executable import scratch_pitch
from autotune.core.arrays import Array
from autotune.core.dtypes import UINT8
from autotune.errors import AutotuneError, warn
from autotune.jit.cache import CodeCache
from autotune.jit.function import Routine
from autotune.jit.library import Library
from autotune.kernels.layout import Step, round_up
from autotune.kernels.runner import Follower, Leader, PoolWord, SpanWord, StepWord, TableWord
from autotune.runtime import memory
from autotune.system import cores
from autotune.system.backends import SYSTEM
from autotune.system.backends.interface import ThreadHandle

_LEADER = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
# To yield is to lose a whole time slice to any busy process. But threads that must share cores need each other's.
_SPINS, _CROWDED_SPINS = 2000, 200
_COUNTERS_APART = 16  # words, so that two threads' counters never share a pair of cache lines
_ABANDONED: list[object] = []


@dataclass(frozen=True, eq=False)
class Call:
    step: Step
    arguments: NDArray[np.int64]  # the addresses of the operands and then of the step's tables
    threads: int


def scratch_for(steps: Sequence[Step], threads: int) -> Array:
    """A row of bytes for each thread."""
    pitch = scratch_pitch(steps)
    return memory.zeros(threads * pitch, UINT8).reshape(threads, pitch)


class StepTable:
    """Calls laid out for the runner. It keeps their code alive; what their arguments point to is the maker's care.

    `scratch` has a row for each thread. Without it, `bind` must come before a run.
    """

    def __init__(self, calls: Sequence[Call], library: Library, scratch: Array | None, naps: bool = False) -> None:
        self._entries = memory.words(len(calls) * len(StepWord)).reshape(len(calls), len(StepWord))
        for entry, call in zip(self._entries, calls, strict=True):
            entry[[StepWord.CODE, StepWord.ARGUMENTS]] = (
                library.address(call.step.kernel),
                memory.address(call.arguments),
            )
        self._most_threads = np.array([call.threads for call in calls], np.int64)
        if scratch is not None:
            self._most_threads = np.minimum(self._most_threads, len(scratch))
        self.threads = int(self._most_threads.max(initial=1))
        pitch = round_up(len(calls), _COUNTERS_APART)
        counters = memory.words((self.threads + 1) * pitch)
        self._stamps = memory.words(2 * len(calls) + 2).reshape(-1, 2)
        self._spans = memory.words(0)
        self._job = memory.words(len(TableWord))
        self._job[[TableWord.ENTRIES, TableWord.COUNT]] = memory.address(self._entries), len(calls)
        self._job[[TableWord.COUNTERS, TableWord.COUNTER_PITCH]] = memory.address(counters), pitch
        self._job[TableWord.NAPS] = naps
        self._job[TableWord.SPINS] = _CROWDED_SPINS if self.threads > len(SYSTEM.allowed_cpus()) else _SPINS
        self.address = memory.address(self._job)
        self._alive = library, scratch, [call.arguments for call in calls], counters
        if scratch is not None:
            self.bind(
                np.array([call.step.items for call in calls], np.int64), memory.address(scratch), scratch.strides[0]
            )

    def bind(self, items: NDArray[np.int64], scratch: int, scratch_pitch: int) -> None:
        """Set each call's count of items, and the address of the first thread's scratch."""
        threads = np.minimum(items, self._most_threads)
        self._entries[:, StepWord.ITEMS] = items
        self._entries[:, StepWord.THREADS] = threads
        self.threads = max(threads.tolist(), default=1)
        self._job[TableWord.THREADS] = self.threads
        self._job[TableWord.SCRATCH] = scratch
        self._job[TableWord.SCRATCH_PITCH] = scratch_pitch

    def keep_time(self, keep: bool) -> None:
        self._job[TableWord.STAMPS] = memory.address(self._stamps) if keep else 0

    def keep_spans(self, keep: bool) -> None:
        if keep:
            self._spans = memory.words(self.threads * (len(self._stamps) - 1) * SpanWord.WORDS)
        self._job[TableWord.SPANS] = memory.address(self._spans) if keep else 0

    def spans(self) -> Iterator[tuple[int, int, int, int]]:
        """Call, thread, start and end, of the work in the last run that kept them. In the ns of `SYSTEM.clock_ns`."""
        for thread, spans in enumerate(self._spans.reshape(self.threads, -1, SpanWord.WORDS).tolist()):
            for call, span in enumerate(spans):
                if span[SpanWord.ITEMS]:
                    start, end = (_nanoseconds(span[word : word + 2]) for word in (SpanWord.START, SpanWord.END))
                    yield call, thread, start, end

    def times_ms(self) -> NDArray[np.float64]:
        """Of each call, in the last run that kept time."""
        return np.asarray(np.diff(self._stamps, axis=0) @ SYSTEM.clock_weights_ns / 1e6)


def _nanoseconds(stamp: Sequence[int]) -> int:
    return sum(round(word * weight) for word, weight in zip(stamp, SYSTEM.clock_weights_ns, strict=True))


def runner_routines() -> list[Routine]:
    return [Leader(), Follower()]


class ThreadPool:
    """The calling thread and as many sleeping workers as its stretches have needed. One call runs at a time."""

    def __init__(self, cache: CodeCache) -> None:
        self._library = Library(runner_routines(), cache)
        self._lead = _LEADER(self._library.address(Leader()))
        self._begin()

    def _begin(self) -> None:
        self._size, self._cpu = 1, -1
        self._avoided: set[int] = set()
        self._crew = _Crew(self._library)
        self._address = memory.address(self._crew.words)
        self.close = weakref.finalize(self, self._crew.dismiss)
        self.close.atexit = False
        self._process = os.getpid()

    def run(self, step_table: StepTable) -> None:
        if self._process != os.getpid():  # threads do not survive a fork
            self._begin()
        if step_table.threads > self._size:
            self._grow(step_table.threads)
        # A system often wakes a thread on its waker's processor, and takes some 50 ms to part two that keep yielding.
        if step_table.threads > 1 and (cpu := SYSTEM.current_cpu()) != self._cpu:
            allowed = SYSTEM.allowed_cpus()
            SYSTEM.place_threads(list(filter(None, self._crew.workers)), allowed - self._avoided - {cpu} or allowed)
            self._cpu = cpu
        self._lead(self._address, step_table.address)

    def _grow(self, size: int) -> None:
        workers = self._crew.workers
        self._cpu, workers[:] = -1, filter(None, workers)
        self._avoided = cores.avoided_cpus(size)
        while len(workers) + 1 < size and all(workers):
            workers.append(ThreadHandle())
            SYSTEM.start_thread(workers[-1], self._library.address(Follower()), self._address)
        self._size = size
        if (count := 1 + sum(map(bool, workers))) < size:
            warn(f"this system would not start {size} threads: running on {count}")


class _Crew:
    """A pool's threads and what they share. It holds their `code`, so that this outlives them."""

    def __init__(self, code: Library) -> None:
        self.words = memory.words(PoolWord.WORDS)
        self.workers: list[ThreadHandle] = []
        self._code = code
        self._process = os.getpid()
        self._resources = ExitStack()
        try:
            self._calls = self._resources.enter_context(SYSTEM.pool_calls())
        except OSError as error:
            raise AutotuneError(f"{SYSTEM.name} gives this process no semaphore ({error.strerror})") from None
        self.words[PoolWord.CALLS :] = [word for call in self._calls for word in call.words]

    def dismiss(self) -> None:
        if self._process != os.getpid():
            return
        try:
            self.words[PoolWord.STOP] = 1
            for _ in self.workers:
                self._calls.post()
            while self.workers:
                if handle := self.workers.pop():
                    SYSTEM.join_thread(handle)
        except BaseException:
            _ABANDONED.append(self)  # Ctrl-C came, and some thread may still be on its way out
            raise
        self._resources.close()
