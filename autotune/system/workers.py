"""Running code that has not run before in a worker process, where a crash, a hang or a stray write costs little.

Functions, their arguments and their results are pickled. What is costly to make stays in the worker, and is known by a
`Remote`. The caller's thread does all the unpickling, so that a fault in it cannot leave a worker waiting.
"""

import concurrent.futures
import itertools
import logging
import multiprocessing
import os
import pickle
import signal
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import Any, Generic, TypeVar

import cloudpickle
import pebble
import psutil

from autotune.core.trial import DISTURBED, Status
from autotune.errors import AutotuneError, TooLargeError, collected_warnings, warn
from autotune.system.backends import SYSTEM
from autotune.system.spawning import spawn_pool

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

_LEAST_PATIENCE_S = 10.0
_SLOWEST_FLOPS = 2e8  # a second: a hundredth of a small board's peak
_FLOPS_PER_BYTE = 10  # the arithmetic that takes as long as moving a byte
_LOOKS = 4  # at a worker, within a task's timeout. Each wakes this process, beside a timing
_LONGEST_LOOK_S = 5.0
_LEAST_CPU_SHARE = 0.8  # a task that timed out with less of a processor was held up by something else

_NUMBERS = itertools.count()
# In a worker: the objects that it keeps, by their numbers, and its end of the pipe that ends with its parent.
_kept: dict[int, Any] = {}
_lifeline: Any = None


class Died(Exception):
    """A task gave no result. `last_report` is what it gave to `report` last, if anything."""

    def __init__(self, status: Status, detail: str, last_report: Any = None) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail
        self.last_report = last_report

    def for_lack_of_memory(self, what: str) -> TooLargeError:
        return TooLargeError(f"{what} ran out of memory ({self.detail}): free some, or use a smaller batch or image")


def patience_for(flops: int, size_bytes: int = 0) -> float:
    """The seconds after which this much work counts as hung."""
    return _LEAST_PATIENCE_S + (flops + _FLOPS_PER_BYTE * size_bytes) / _SLOWEST_FLOPS


def twice(attempt: Callable[[], _T]) -> _T:
    """Try again after a death, since a worker may be killed from outside, or by what an earlier task left behind."""
    with suppress(Died):
        return attempt()
    return attempt()


def report(progress: object) -> None:
    """From a task: tell the parent how far it has got, in case it dies."""
    if _lifeline:
        _lifeline.send_bytes(pickle.dumps(progress))


class Remote(Generic[_T]):
    """An object in a worker, which lasts as long as this does. Among a task's arguments, it arrives as that object."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.is_alive = True

    def __reduce__(self) -> tuple[Callable[[int], Any], tuple[int]]:
        if not self.is_alive:
            raise Died("crashed", "its process has ended")
        return _kept_object, (self.number,)


class WorkerProcess:
    """A process that takes one task at a time. It starts when it is needed, and again after it has died."""

    def __init__(self) -> None:
        self._host: _Spawned | _ThisProcess | None = None
        self._remotes: weakref.WeakSet[Remote[Any]] = weakref.WeakSet()
        self._numbers: set[int] = set()  # of the objects that the process has

    def start(self, prepare: Callable[[], object] = os.getpid) -> None:
        """Start the process, and have it `prepare` itself while the caller goes on."""
        if not self._host:
            self._host = _Spawned(prepare)

    def call(self, function: Callable[..., _T], *arguments: Any, timeout_s: float | None = None) -> _T:
        """Return the function's result. An `AutotuneError` is raised here too, and any other failure as `Died`."""
        dropped = self._numbers - {remote.number for remote in self._remotes}
        task = cloudpickle.dumps((function, arguments))
        host = self._ready_host()
        self._numbers -= dropped
        try:
            answer = host.run(task, dropped, timeout_s)
        except AutotuneError as error:
            if not isinstance(error, MemoryError):
                raise
            death = Died("out_of_memory", str(error))
        except Exception as error:
            death = _death_from(error)
        else:
            result, notes = pickle.loads(answer)
            for note in notes:
                warn(note)
            return result  # type: ignore[no-any-return]
        self.close()
        death.last_report = pickle.loads(host.last_report) if host.last_report else None
        _log.debug("a worker gave no result: %s", death)
        raise death

    def keep(self, factory: Callable[..., _T], *arguments: Any) -> Remote[_T]:
        """Make an object in the worker."""
        remote = Remote[_T](next(_NUMBERS))
        self.call(_keep, remote.number, factory, *arguments)
        self._remotes.add(remote)
        self._numbers.add(remote.number)
        return remote

    def close(self) -> None:
        """End the process, and with it all its objects."""
        for remote in self._remotes:
            remote.is_alive = False
        if isinstance(self._host, _Spawned):
            host, self._host = self._host, None
            host.close()
        for number in self._numbers:
            _kept.pop(number, None)
        self._numbers = set()

    def _ready_host(self) -> "_Spawned | _ThisProcess":
        self.start()
        assert self._host
        if failure := self._host.failure_to_start():
            self.close()
            warn(f"this system would not start a process ({failure}), so a candidate that crashes would end the tuning")
            self._host = _ThisProcess()
        return self._host


class _ThisProcess:
    """Runs the tasks where no process can be started."""

    last_report = b""

    def failure_to_start(self) -> str | None:
        return None

    def run(self, task: bytes, dropped: set[int], timeout_s: float | None) -> bytes:
        return _run(task, dropped)


class _Spawned:
    """One life of a worker's process."""

    def __init__(self, prepare: Callable[[], object]) -> None:
        self.last_report = b""
        self._reports, self._far_end = multiprocessing.Pipe()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        self._pool = spawn_pool(_begin, self._far_end, SYSTEM.allowed_cpus())
        self._process: psutil.Process | None = None
        self._started: concurrent.futures.Future[int] = concurrent.futures.Future()
        try:
            self._started = self._pool.schedule(_prepared, [prepare])
        except BrokenProcessPool as error:
            self._started.set_exception(error)

    def failure_to_start(self) -> str | None:
        try:
            self._process = self._process or psutil.Process(self._started.result())
        except (BrokenProcessPool, pebble.ProcessExpired, psutil.Error) as error:
            return str(error.__cause__ or error)
        return None

    def run(self, task: bytes, dropped: set[int], timeout_s: float | None) -> bytes:
        """A task that times out was `disturbed`, unless it had a processor all the while."""
        start, used_before = time.monotonic(), self._used_seconds()
        future = self._pool.schedule(_run, [task, dropped], timeout=timeout_s)
        share = 0.0
        look_s = min(timeout_s / _LOOKS, _LONGEST_LOOK_S) if timeout_s else _LONGEST_LOOK_S
        while not concurrent.futures.wait([future], look_s).done:
            try:
                share = (self._used_seconds() - used_before) / (time.monotonic() - start)
            except psutil.NoSuchProcess:  # the pool says why, unless the application has reaped the process itself
                if not concurrent.futures.wait([future], _LONGEST_LOOK_S).done:
                    raise
        if not isinstance(future.exception(), TimeoutError):
            return future.result()
        if share < _LEAST_CPU_SHARE:
            raise Died(DISTURBED, f"it got only {share:.0%} of a processor for {timeout_s:.3g} s")
        raise Died("timed_out", f"it was still running after {timeout_s:.3g} s")

    def close(self) -> None:
        self._pool.stop()  # type: ignore[no-untyped-call]
        self._pool.join()
        self._far_end.close()
        self._listener.join(_LONGEST_LOOK_S)  # the application's own forks may hold the pipe open
        self._reports.close()

    def _used_seconds(self) -> float:
        assert self._process
        times = self._process.cpu_times()
        return times.user + times.system

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self.last_report = self._reports.recv_bytes()


def _death_from(error: Exception) -> Died:
    if isinstance(error, Died):
        return error
    if isinstance(error, MemoryError):
        return Died("out_of_memory", str(error) or "it ran out of memory")
    if isinstance(error, pebble.ProcessExpired) and -signal.NSIG < error.exitcode < 0:
        return Died("crashed", f"its process ended with signal {-error.exitcode} ({signal.strsignal(-error.exitcode)})")
    if isinstance(error, pebble.ProcessExpired):
        return Died("crashed", f"its process ended with status {error.exitcode:#x}")
    if isinstance(error, BrokenProcessPool | psutil.Error):
        return Died("crashed", "its process ended with no result")
    return Died("crashed", f"{type(error).__name__}: {error}")


def _begin(lifeline: Any, cpus: set[int]) -> None:
    """Set up a new worker, which ends when its parent does, whatever it is doing then."""
    global _lifeline
    _lifeline = lifeline
    SYSTEM.crash_quietly()
    SYSTEM.pin(cpus)

    def end_with_parent() -> None:
        with suppress(OSError):
            lifeline.poll(None)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _prepared(prepare: Callable[[], object]) -> int:
    prepare()
    return os.getpid()


def _run(task: bytes, dropped: set[int]) -> bytes:
    """Return the task's result and its warnings, pickled."""
    for number in dropped:
        del _kept[number]
    function, arguments = pickle.loads(task)
    with collected_warnings() as notes:
        return pickle.dumps((function(*arguments), notes))


def _keep(number: int, factory: Callable[..., Any], *arguments: Any) -> None:
    _kept[number] = factory(*arguments)


def _kept_object(number: int) -> Any:
    return _kept[number]
