"""Compiling in other processes. LLVM has one global lock, leaks a little, and aborts when an assertion fails."""

import signal
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing import resource_tracker

import joblib
from joblib.externals.loky.process_executor import TerminatedWorkerError

from autotune.errors import AutotuneError
from autotune.jit.cache import CodeCache
from autotune.jit.compiler import object_code, with_callees
from autotune.jit.function import Routine
from autotune.jit.target import Target

_MOST_WORKERS = 8


def _leave_interrupts_to_the_tuner() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """A process inherits the mask, which covers a new worker until it has got as far as its initializer."""
    resource_tracker.ensure_running()  # joblib would start it below, and starting it unblocks the signal
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _compile(routines: Sequence[Routine], target: Target) -> list[bytes | str]:
    """Each routine's object code, or what went wrong."""
    results: list[bytes | str] = []
    for routine in routines:
        try:
            results.append(object_code(routine, target))
        except RuntimeError as error:
            results.append(str(error))
    return results


class Workers:
    """They fill `cache`, and are idle whenever `compile` is not running, so they disturb no timing."""

    def __init__(self, cache: CodeCache, cores: int) -> None:
        self.cache, self._count = cache, min(cores, _MOST_WORKERS)
        self._failures: dict[str, str] = {}

    def start(self) -> None:
        """Now, so that starting the processes is not mistaken for the cost of compiling."""
        self._run([[]] * self._count)

    def compile(self, kernels: Iterable[Routine]) -> None:
        routines = with_callees(kernels).values()
        missing = [r for r in routines if r.symbol not in self._failures and not self.cache.has(r.symbol)]
        shares = min(len(missing), 4 * self._count)
        self._run([missing[start::shares] for start in range(shares)])

    def failure(self, kernels: Iterable[Routine]) -> str | None:
        return next((self._failures[symbol] for symbol in with_callees(kernels) if symbol in self._failures), None)

    def _run(self, shares: list[list[Routine]]) -> None:
        if not shares:
            return
        try:
            with (
                joblib.parallel_config("loky", initializer=_leave_interrupts_to_the_tuner, idle_worker_timeout=30),
                joblib.Parallel(self._count, return_as="generator") as parallel,
            ):
                with _interrupts_held():
                    pending = parallel(joblib.delayed(_compile)(share, self.cache.target) for share in shares)
                results = list(pending)
        except TerminatedWorkerError:
            routines = [routine for share in shares for routine in share]
            if not routines:
                raise AutotuneError("the compiler's processes die as they start: check the free memory") from None
            if len(routines) == 1:
                self._failures[routines[0].symbol] = "the compiler's process died"
            else:  # narrow down the routine at fault
                self._run([routines[::2]])
                self._run([routines[1::2]])
            return
        for share, codes in zip(shares, results, strict=True):
            for routine, code in zip(share, codes, strict=True):
                if isinstance(code, str):
                    self._failures[routine.symbol] = code
                else:
                    self.cache.objects[routine.symbol] = code
