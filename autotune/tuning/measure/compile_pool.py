"""Compiling in other processes. LLVM has one global lock, leaks a little, and aborts when an assertion fails."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import joblib

from autotune.core.trial import DISTURBED
from autotune.jit.cache import CodeCache
from autotune.jit.compiler import compiled, with_callees
from autotune.jit.function import Routine
from autotune.jit.target import Target
from autotune.system.workers import Died, WorkerProcess
from autotune.tuning.context import BUSY_ADVICE
from autotune.tuning.measure.load_monitor import BusyError

_ROUTINES_A_TASK = 4  # so that handing them over takes little of the time
_TASKS_BETWEEN_LOOKS = 3  # at the clock, for each worker
_PATIENCE_S = 60  # for a task, which usually takes a twentieth of a second


class CompilePool:
    """Fills `cache` with the help of some workers. `failures` says why each symbol that it lacks did not compile."""

    def __init__(self, cache: CodeCache, workers: Sequence[WorkerProcess]) -> None:
        self.cache = cache
        self.failures: dict[str, str] = {}
        self._workers = workers
        self._deadline = math.inf
        self._is_quiet: Callable[[], bool] = lambda: True

    @contextmanager
    def giving_up(self, deadline: float, is_quiet: Callable[[], bool]) -> Iterator[None]:
        """Within this, compiling raises BusyError once it is past the deadline on a busy machine."""
        self._deadline, self._is_quiet = deadline, is_quiet
        try:
            yield
        finally:
            self._deadline = math.inf

    def compile(self, kernels: Iterable[Routine]) -> None:
        """Compile what the cache lacks."""
        self.compile_sources(missing_sources(kernels, self.cache, self.failures))

    def compile_sources(self, sources: Mapping[str, str]) -> None:
        """Compile modules of LLVM IR, given by symbol. The longest go first, so that the workers end together."""
        symbols = sorted(sources, key=lambda symbol: -len(sources[symbol]))
        symbols = [symbol for symbol in symbols if symbol not in self.failures and symbol not in self.cache.objects]
        tasks = deque(
            {symbol: sources[symbol] for symbol in symbols[start : start + _ROUTINES_A_TASK]}
            for start in range(0, len(symbols), _ROUTINES_A_TASK)
        )
        while tasks:
            if time.perf_counter() > self._deadline and not self._is_quiet():
                raise BusyError(f"the machine is too busy to compile the network within the budget: {BUSY_ADVICE}")
            workers = self._workers[: len(tasks)]
            jobs = (joblib.delayed(self._work)(worker, tasks) for worker in workers)
            joblib.Parallel(len(workers), backend="threading")(jobs)

    def _work(self, worker: WorkerProcess, tasks: deque[dict[str, str]]) -> None:
        """Take tasks until there are none, or until it is time to see whether the machine is busy."""
        with suppress(IndexError):
            for _ in range(_TASKS_BETWEEN_LOOKS):
                self._compile_task(worker, tasks.popleft())
            while time.perf_counter() < self._deadline:
                self._compile_task(worker, tasks.popleft())

    def _compile_task(self, worker: WorkerProcess, sources: Mapping[str, str], is_retry: bool = False) -> None:
        """A failure counts against a routine only if it happens again alone."""
        try:
            self.cache.objects |= worker.call(_objects, sources, self.cache.target, timeout_s=_PATIENCE_S)
        except Died as death:
            if death.status == "out_of_memory":
                raise death.for_lack_of_memory("the compiler") from None
            if not is_retry:
                for symbol, text in sources.items():
                    self._compile_task(worker, {symbol: text}, is_retry=True)
            elif death.status == DISTURBED:
                raise BusyError(f"the machine is too busy to run the compiler ({death}): {BUSY_ADVICE}") from None
            else:
                self.failures |= dict.fromkeys(sources, f"the compiler failed: {death}")


def missing_sources(kernels: Iterable[Routine], cache: CodeCache, failures: Mapping[str, str]) -> dict[str, str]:
    """The LLVM IR of all that the kernels need, but that is neither in the cache nor known to fail."""
    routines = with_callees(kernels).items()
    return {
        symbol: each.write(cache.target) for symbol, each in routines if not (symbol in failures or cache.has(symbol))
    }


def _objects(sources: Mapping[str, str], target: Target) -> dict[str, bytes]:
    return {symbol: compiled(text, target) for symbol, text in sources.items()}
