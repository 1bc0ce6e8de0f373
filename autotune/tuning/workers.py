"""Compiling in other processes. LLVM has one global lock, leaks a little, and aborts when an assertion fails."""

import multiprocessing
import os
import signal
import threading
import time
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
from autotune.tuning.isolation import Beat, Died, isolated

_MOST_WORKERS = 8
_WATCH_SECONDS = 0.5
_PATIENCE_S = 60  # for one routine, which usually takes a twentieth of a second


def _follow(tuner: int) -> None:
    """Ctrl-C is the tuner's, and a worker ends when it does. joblib's own would wait on after a `kill -9`."""

    def watch() -> None:
        while os.getppid() == tuner:
            time.sleep(_WATCH_SECONDS)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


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
        if multiprocessing.current_process().daemon:  # as Dask's workers are. joblib starts no process from one
            self._count = 1
        self._failures: dict[str, str] = {}

    def start(self) -> None:
        """Now, so that starting the processes is not mistaken for the cost of compiling."""
        self._run([[]] * self._count)

    def compile(self, kernels: Iterable[Routine]) -> None:
        routines = with_callees(kernels).values()
        missing = [r for r in routines if r.symbol not in self._failures and not self.cache.has(r.symbol)]
        shares = min(len(missing), 4 * self._count if self._count > 1 else 1)
        self._run([missing[start::shares] for start in range(shares)])

    def failure(self, kernels: Iterable[Routine]) -> str | None:
        return next((self._failures[symbol] for symbol in with_callees(kernels) if symbol in self._failures), None)

    def _run(self, shares: list[list[Routine]], is_retry: bool = False) -> None:
        if not shares:
            return
        try:
            results = self._in_pool(shares) if self._count > 1 else list(map(self._in_fork, shares))
        except (Died, TerminatedWorkerError, multiprocessing.TimeoutError):
            routines = [routine for share in shares for routine in share]
            if not routines:
                raise AutotuneError("the compiler's processes die as they start: check the free memory") from None
            if len(routines) == 1 and not is_retry:  # it may have been killed from outside
                self._run([routines], is_retry=True)
            elif len(routines) == 1:
                self._failures[routines[0].symbol] = "the compiler's process died or hung"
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

    def _in_pool(self, shares: list[list[Routine]]) -> list[list[bytes | str]]:
        settings = {"initializer": _follow, "initargs": (os.getpid(),), "idle_worker_timeout": 30}
        patience_s = _PATIENCE_S + sum(map(len, shares))
        with (
            joblib.parallel_config("loky", **settings),
            joblib.Parallel(self._count, return_as="generator", timeout=patience_s) as parallel,
        ):
            with _interrupts_held():
                pending = parallel(joblib.delayed(_compile)(share, self.cache.target) for share in shares)
            return list(pending)

    def _in_fork(self, share: list[Routine]) -> list[bytes | str]:
        """With one job, joblib would compile in this very process."""

        def work(beat: Beat) -> list[tuple[bool, str]]:
            found = []
            for routine in share:
                [code] = _compile([routine], self.cache.target)
                found.append((True, code.hex()) if isinstance(code, bytes) else (False, code))
                beat()
            return found

        return [bytes.fromhex(text) if is_code else text for is_code, text in isolated(work, _PATIENCE_S)]
