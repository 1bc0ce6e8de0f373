"""An application in a process of its own, on ONNX Runtime or switched to this engine by the one line."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from autotune.system import cores
from autotune.system.affinity import pinned
from autotune.tools.benchmark.engines import OURS
from benchmarks.workloads import Serve

THEIRS = "onnxruntime"

_PAUSE_SECONDS = 0.02  # for one process's threads to stop before another's turn

_serve: Serve  # in the child


class EngineProcess:
    """It is stopped between its turns, so that its idle threads cannot spin during another's."""

    def __init__(self, pool: ProcessPoolExecutor, pid: int) -> None:
        self._pool = pool
        self._pid = pid

    def open(self, opener: Callable[[Path, int], Serve], model: Path, threads: int) -> float:
        """Load the application, and give the seconds that it took."""
        return float(self._turn(_open, opener, model, threads))

    def serve(self, requests: Sequence[Any]) -> tuple[list[float], list[Any]]:
        """The seconds that each request took, and its answer."""
        seconds, answers = self._turn(_timed, requests)
        return seconds, answers

    def peak_mb(self) -> float:
        status = Path(f"/proc/{self._pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    def _turn(self, work: Callable[..., Any], *arguments: object) -> Any:
        time.sleep(_PAUSE_SECONDS)
        os.kill(self._pid, signal.SIGCONT)
        result = self._pool.submit(work, *arguments).result()
        os.kill(self._pid, signal.SIGSTOP)
        return result


@contextmanager
def started(engine: str, threads: int, home: str) -> Iterator[EngineProcess]:
    """A new process on the first `threads` cores, with no plan, and with its code cache in `home`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pinned(tuple(cores.first_cpus(threads))):
            pid = pool.submit(_prepare, engine, home).result()
        try:
            yield EngineProcess(pool, pid)
        finally:
            os.kill(pid, signal.SIGCONT)


def _prepare(engine: str, home: str) -> int:
    """Import the engine, in the child. Give its process id."""
    os.environ.update(AUTOTUNE_HOME=home, AUTOTUNE_PLANS="", AUTOTUNE_RECORD="", ORT_DISABLE_TELEMETRY="1")
    import onnxruntime

    if engine == OURS:
        import autotune

        onnxruntime.InferenceSession = autotune.InferenceSession
    return os.getpid()


def _open(opener: Callable[[Path, int], Serve], model: Path, threads: int) -> float:
    global _serve
    start = time.perf_counter()
    _serve = opener(model, threads)
    return time.perf_counter() - start


def _timed(requests: Sequence[Any]) -> tuple[list[float], list[Any]]:
    seconds = []
    answers = []
    for request in requests:
        start = time.perf_counter()
        answers.append(_serve(request))
        seconds.append(time.perf_counter() - start)
    return seconds, answers
