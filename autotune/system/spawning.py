"""Starting a pool of one worker process from any program: a script with no main guard, a notebook or a daemon."""

import multiprocessing
import multiprocessing.resource_tracker
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pebble
import psutil
from joblib.externals.loky.backend import resource_tracker
from joblib.externals.loky.backend.process import LokyProcess

from autotune.system.backends import SYSTEM

_STARTING = threading.Lock()
# Nothing is imported from the working folder, and NumPy starts no threads that would spin beside a timing.
_VARIABLES = {"PYTHONSAFEPATH": "1", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


def spawn_pool(initializer: Callable[..., None], *arguments: object) -> pebble.ProcessPool:
    """Its process starts with the first task."""
    context: Any = _Context
    return pebble.ProcessPool(1, initializer=initializer, initargs=arguments, context=context)


class _Process(LokyProcess):  # type: ignore[misc]
    """Unlike the standard library's, loky's process does not run the program's main module again."""

    def start(self) -> None:
        with _STARTING, _children_allowed(), _variables_set():
            _start_helpers()
            with SYSTEM.signals_blocked():  # or Ctrl-C would reach it while it starts
                super().start()

    def terminate(self) -> None:
        """Native code that hangs would heed no gentler signal."""
        try:
            psutil.Process(self.pid).kill()
        except psutil.NoSuchProcess:
            return


class _NoLock:
    """A lone worker shares its pipes with nobody, and a real lock is a file that a killed process leaves behind."""

    def acquire(self, **_: object) -> bool:
        return True

    def release(self) -> None:
        pass


class _Context:
    Process = _Process
    Pipe = multiprocessing.Pipe
    RLock = _NoLock


def _start_helpers() -> None:
    """loky starts these two with its first process, and they unblock signals as they do."""
    if os.name == "posix":
        multiprocessing.resource_tracker.ensure_running()
        resource_tracker.ensure_running()


@contextmanager
def _children_allowed() -> Iterator[None]:
    """A daemon may have no children because they would outlive it, which ours do not."""
    process = multiprocessing.current_process()
    was_daemon = process.daemon
    process.daemon = False
    try:
        yield
    finally:
        process.daemon = was_daemon


@contextmanager
def _variables_set() -> Iterator[None]:
    """For the whole process, since loky also starts helpers that take no variables of their own."""
    before = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    os.environ.update(_VARIABLES)
    try:
        yield
    finally:
        for name in _VARIABLES:
            del os.environ[name]
        os.environ.update(before)
