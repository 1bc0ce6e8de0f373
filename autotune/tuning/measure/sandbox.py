"""Where a tuning compiles code and tries it out: in worker processes, which a candidate is free to crash."""

import importlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeVar, cast

import joblib

from autotune.files import locations
from autotune.jit.cache import CodeCache
from autotune.jit.compiler import with_callees
from autotune.jit.function import Routine
from autotune.jit.host import Host
from autotune.runtime.thread_pool import ThreadPool
from autotune.system.workers import Remote, WorkerProcess
from autotune.tuning.measure.compile_pool import CompilePool, missing_sources

_T = TypeVar("_T")

_MOST_WORKERS = 8


class MissingCode(BaseException):
    """Ends a task until `sources` are compiled. It is no `Exception`, which an If or a Loop would take as its own."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        super().__init__(sources)
        self.sources = sources


class Runtime:
    """The code and the threads of one process."""

    def __init__(self, cache: CodeCache, failures: dict[str, str]) -> None:
        self.cache = cache
        self.thread_pool = ThreadPool(cache)
        self._failures = failures

    def require(self, kernels: Iterable[Routine]) -> None:
        """Raise MissingCode unless each has been compiled, or has failed to."""
        if sources := missing_sources(kernels, self.cache, self._failures):
            raise MissingCode(sources)

    def failure(self, kernels: Iterable[Routine]) -> str | None:
        """Why they cannot all be compiled, if that is so."""
        return next((self._failures[symbol] for symbol in with_callees(kernels) if symbol in self._failures), None)

    def receive(self, objects: Mapping[str, bytes], failures: Mapping[str, str]) -> None:
        self.cache.objects |= objects
        self._failures |= failures


class Sandbox:
    """All its workers compile, and the first also runs tasks. Nothing is compiled while a task runs.

    `local` is this process's own runtime, for code that has been seen to run safely.
    """

    def __init__(self, host: Host) -> None:
        self.cache = CodeCache(host.target, locations.code_cache())
        self._workers = [WorkerProcess() for _ in range(min(host.machine.cores, _MOST_WORKERS))]
        self.compile_pool = CompilePool(self.cache, self._workers)
        self.local = Runtime(self.cache, self.compile_pool.failures)
        self._runtime: Remote[Runtime] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.local.thread_pool.close()
        joblib.Parallel(len(self._workers), backend="threading")(joblib.delayed(each.close)() for each in self._workers)

    def start(self) -> None:
        """Have the worker start while this process does something else."""
        self._workers[0].start(_import_tasks)

    def restart(self) -> None:
        """Give up the worker and its objects, as is needed after code has written where it should not."""
        self._workers[0].close()

    @property
    def runtime(self) -> Remote[Runtime]:
        if not (self._runtime and self._runtime.is_alive):
            self._runtime = self._workers[0].keep(Runtime, self.cache, self.compile_pool.failures)
        return self._runtime

    def keep(self, factory: Callable[..., _T], *arguments: Any) -> Remote[_T]:
        """Make an object in the worker. That must need no code."""
        return self._workers[0].keep(factory, *arguments)

    def call(self, function: Callable[..., _T], *arguments: Any, timeout_s: float | None = None) -> _T:
        """Run a task in the worker, and again whenever it has asked for code. Raises `Died` if it gives no result."""
        worker = self._workers[0]
        while isinstance(result := worker.call(_attempt, function, arguments, timeout_s=timeout_s), MissingCode):
            self.compile_pool.compile_sources(result.sources)
            objects = {symbol: self.cache.objects[symbol] for symbol in result.sources if symbol in self.cache.objects}
            worker.call(Runtime.receive, self.runtime, objects, self.compile_pool.failures)
        return cast(_T, result)

    def call_here(self, function: Callable[[], _T]) -> _T:
        """Call a function that uses the `local` runtime, and again whenever it has asked for code."""
        while isinstance(result := _attempt(function, ()), MissingCode):
            self.compile_pool.compile_sources(result.sources)
        return result


def _attempt(function: Callable[..., _T], arguments: Iterable[Any]) -> _T | MissingCode:
    try:
        return function(*arguments)
    except MissingCode as missing:
        return missing


def _import_tasks() -> None:
    for name in "layer_bench", "network_programs":
        importlib.import_module(f"{__package__}.{name}")
