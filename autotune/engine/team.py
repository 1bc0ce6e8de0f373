"""Threads, and the tables of steps that they run."""

import ctypes
import os
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from autotune.engine import memory, system
from autotune.engine.affinity import allowed_cpus
from autotune.errors import warn
from autotune.jit.cache import CodeCache
from autotune.jit.function import Routine
from autotune.jit.library import Library
from autotune.kernels.layout import Floats, Step, round_up, staggered
from autotune.kernels.runner import Crew, Entry, Job, Leader, Span, Worker

_LEADER = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
# To yield is to lose a whole time slice to any busy process. But threads that must share cores need each other's.
_SPINS = 2000, 200
_ABANDONED: list[object] = []


@dataclass(frozen=True, eq=False)
class Call:
    step: Step
    arguments: NDArray[np.int64]  # the addresses of the operands and then of the step's tables
    threads: int


def scratch_for(steps: Sequence[Step], threads: int) -> Floats:
    """A row for each thread."""
    pitch = staggered(max((step.scratch for step in steps), default=0))
    return memory.zeros(threads * pitch).reshape(threads, pitch)


class Stretch:
    """Calls laid out for the runner. It keeps their code alive; what their arguments point to is the maker's care."""

    def __init__(self, calls: Sequence[Call], library: Library, scratch: Floats, naps: bool = False) -> None:
        entries = memory.words(len(calls) * len(Entry)).reshape(len(calls), len(Entry))
        for entry, call in zip(entries, calls, strict=True):
            threads = min(call.threads, call.step.items, len(scratch))
            entry[:] = library.address(call.step.kernel), memory.address(call.arguments), call.step.items, threads
        self.threads = int(entries[:, Entry.THREADS].max(initial=1))
        pitch = round_up(len(calls), 16)
        counters = memory.words((self.threads + 1) * pitch)
        self._stamps = memory.words(2 * len(calls) + 2).reshape(-1, 2)
        self._spans = memory.words(0)
        self._job = memory.words(len(Job))
        self._job[[Job.ENTRIES, Job.COUNT, Job.THREADS]] = memory.address(entries), len(calls), self.threads
        self._job[[Job.SCRATCH, Job.SCRATCH_PITCH]] = memory.address(scratch), scratch.shape[1]
        self._job[[Job.COUNTERS, Job.COUNTER_PITCH]] = memory.address(counters), pitch
        self._job[[Job.NAPS, Job.SPINS]] = naps, _SPINS[self.threads > len(allowed_cpus())]
        self.address = memory.address(self._job)
        self._alive = library, scratch, [call.arguments for call in calls], entries, counters

    def keep_time(self, keep: bool) -> None:
        self._job[Job.STAMPS] = memory.address(self._stamps) if keep else 0

    def keep_spans(self, keep: bool) -> None:
        if keep:
            self._spans = memory.words(self.threads * (len(self._stamps) - 1) * Span.WORDS)
        self._job[Job.SPANS] = memory.address(self._spans) if keep else 0

    def spans(self) -> Iterator[tuple[int, int, int, int]]:
        """Call, thread, start and end, of the work in the last run that kept them. In the monotonic clock's ns."""
        for thread, spans in enumerate(self._spans.reshape(self.threads, -1, Span.WORDS).tolist()):
            for call, span in enumerate(spans):
                if span[Span.ITEMS]:
                    start, end = (span[word] * 10**9 + span[word + 1] for word in (Span.START, Span.END))
                    yield call, thread, start, end

    def times_ms(self) -> NDArray[np.float64]:
        """Of each call, in the last run that kept time."""
        return np.asarray(np.diff(self._stamps, axis=0) @ [1e3, 1e-6])


def runner_routines() -> list[Routine]:
    return [Leader(pooled=True), Worker()] if system.HAS_THREADS else [Leader(pooled=False)]


class Team:
    """The calling thread and as many sleeping workers as its stretches have needed. One call runs at a time."""

    def __init__(self, cache: CodeCache) -> None:
        self._library = Library(runner_routines(), cache)
        self._lead = _LEADER(self._library.address(Leader(system.HAS_THREADS)))
        self._begin()

    def _begin(self) -> None:
        self._size, self._cpu = 1, -1
        self._crew = memory.words(Crew.WORDS)
        self._address = memory.address(self._crew)
        self._workers: list[ctypes.c_ulong] = []
        if system.HAS_THREADS:
            system.init_semaphore(self._address)
        self.close = weakref.finalize(self, _dismiss, os.getpid(), self._crew, self._workers, self._library)
        self.close.atexit = False
        self._process = os.getpid()

    def run(self, stretch: Stretch) -> None:
        if self._process != os.getpid():  # threads do not survive a fork
            self._begin()
        if stretch.threads > self._size:
            self._grow(stretch.threads)
        # Linux often wakes a thread on its waker's processor, and takes some 50 ms to part two that keep yielding.
        if stretch.threads > 1 and self._workers and (cpu := system.current_cpu()) != self._cpu:
            system.keep_off(cpu, list(filter(None, self._workers)))
            self._cpu = cpu
        self._lead(self._address, stretch.address)

    def _grow(self, size: int) -> None:
        self._cpu, self._workers[:] = -1, filter(None, self._workers)
        while system.HAS_THREADS and len(self._workers) + 1 < size and all(self._workers):
            self._workers.append(ctypes.c_ulong())
            system.start_thread(self._workers[-1], self._library.address(Worker()), self._address)
        self._size = size
        if (count := 1 + sum(map(bool, self._workers))) < size:
            warn(f"this system would not start {size} threads: running on {count}")


def _dismiss(process: int, crew: NDArray[np.int64], workers: list[ctypes.c_ulong], code: Library) -> None:
    """Holds `code` so that it outlives the threads that run it."""
    if process != os.getpid():
        return
    try:
        crew[Crew.STOP] = 1
        for _ in workers:
            system.post_semaphore(memory.address(crew))
        while workers:
            if handle := workers.pop():
                system.join_thread(handle)
    except BaseException:
        _ABANDONED.append((crew, code))  # Ctrl-C came, and some thread may still be on its way out
        raise
