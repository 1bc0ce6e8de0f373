"""Compiling in other processes. LLVM has one global lock, leaks a little, and aborts when an assertion fails.

Each of joblib's workers is a thread that compiles in a forked child. Its pool of processes would be shared with the
application's own, cannot start from a daemon, would outlive a `kill -9`, and is no pool at all for one job.
"""

import math
import mmap
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import joblib

from autotune.core.trial import DISTURBED
from autotune.jit.cache import CodeCache
from autotune.jit.compiler import object_code, with_callees
from autotune.jit.function import Routine
from autotune.system.isolation import Beat, Died, isolated
from autotune.tuning.context import BUSY_ADVICE
from autotune.tuning.measure.load_monitor import BusyError

_MOST_WORKERS = 8
_ROUTINES_BETWEEN_LOOKS = 12  # at the clock, for each worker
_PATIENCE_S = 60  # for one routine, which usually takes a twentieth of a second


class CompilePool:
    """Workers that fill `cache`. They exist only while `compile` runs, so they disturb no timing."""

    def __init__(self, cache: CodeCache, cores: int) -> None:
        self.cache = cache
        self._count = min(cores, _MOST_WORKERS)
        self._failures: dict[str, str] = {}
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
        """Compile what the cache lacks. A crash counts against a routine only if it happens again alone."""
        routines = with_callees(kernels).values()
        while missing := [r for r in routines if r.symbol not in self._failures and not self.cache.has(r.symbol)]:
            if self._deadline < math.inf:
                missing = missing[: _ROUTINES_BETWEEN_LOOKS * self._count]
                if time.perf_counter() > self._deadline and not self._is_quiet():
                    raise BusyError(f"the machine is too busy to compile the network within the budget: {BUSY_ADVICE}")
            for suspect, _ in self._share(missing):
                for _, death in self._share([suspect]):
                    if death.status == DISTURBED:
                        raise BusyError(f"the machine is too busy to run the compiler ({death}): {BUSY_ADVICE}")
                    self._failures[suspect.symbol] = f"the compiler failed: {death}"

    def failure(self, kernels: Iterable[Routine]) -> str | None:
        return next((self._failures[symbol] for symbol in with_callees(kernels) if symbol in self._failures), None)

    def _share(self, routines: Sequence[Routine]) -> list[tuple[Routine, Died]]:
        """Compile in parallel, and return what a worker died on. Each does its share, then helps the others."""
        count = min(len(routines), self._count)
        indices = range(len(routines))
        orders = [[*indices[start::count], *reversed(indices)] for start in range(count)]
        with mmap.mmap(-1, len(routines)) as taken:
            jobs = (joblib.delayed(self._work)(routines, order, taken) for order in orders)
            return list(filter(None, joblib.Parallel(count, backend="threading")(jobs)))

    def _work(self, routines: Sequence[Routine], order: list[int], taken: mmap.mmap) -> tuple[Routine, Died] | None:
        def work(beat: Beat) -> list[tuple[int, str, bool]]:
            results = []
            for index in order:
                if not taken[index]:  # if two take it at once, that only costs time
                    taken[index] = 1
                    try:
                        results.append((index, object_code(routines[index], self.cache.target).hex(), True))
                    except RuntimeError as error:
                        results.append((index, str(error), False))
                beat()
            return results

        try:
            results = isolated(work, _PATIENCE_S)
        except Died as death:
            if death.status == "out_of_memory":
                raise death.for_lack_of_memory("the compiler") from None
            return routines[order[min(death.beats, len(order) - 1)]], death
        for index, text, is_code in results:
            if is_code:
                self.cache.objects[routines[index].symbol] = bytes.fromhex(text)
            else:
                self._failures[routines[index].symbol] = text
        return None
