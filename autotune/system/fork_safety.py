"""Locks that a fork waits for, so that the child inherits nothing half done."""

# Hooks run in reverse order. A thread that holds one of ours may log, so logging's lock must be taken after ours.
import logging  # noqa: F401
import operator
import os
import threading
from collections.abc import Callable
from typing import Any

_LOCKS: list[Any] = []  # in the order in which a thread may take them
_TAKEN = threading.local()

# Whether the calling thread holds an RLock. This is the package's one use of a private method of Python's, and a test
# pins it. A class that recorded its own owner would be wrong whenever a signal handler ran between the acquisition
# and the record, whereas the lock does both in one step.
is_held: Callable[[Any], bool] = operator.methodcaller("_is_owned")


def hold_across_forks(lock: Any) -> None:
    """Make every fork wait for `lock`, an RLock that is never taken inside any that was given before."""
    _LOCKS.insert(0, lock)


def after_fork(action: Callable[[], None]) -> None:
    """Have each forked child call `action`, on a system that forks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def holds_any() -> bool:
    """Whether this thread holds one of these locks, as a signal handler or a finalizer may without knowing."""
    return any(is_held(lock) for lock in _LOCKS)


def not_held(*others: Any) -> list[Any]:
    """Those of these locks, and of the `others`, that this thread does not hold."""
    return [lock for lock in (*others, *_LOCKS) if not is_held(lock)]


def _take() -> None:
    """Take the locks before a fork. Python forks whatever a hook raises, so Ctrl-C must not cut the wait short."""
    _TAKEN.locks = not_held()
    interruption = None
    for lock in _TAKEN.locks:
        while not is_held(lock):
            try:
                lock.acquire()
            except BaseException as error:
                interruption = error
    if interruption:
        raise interruption


def _release() -> None:
    for lock in getattr(_TAKEN, "locks", ()):
        if is_held(lock):
            lock.release()
    _TAKEN.locks = ()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take, after_in_parent=_release, after_in_child=_release)
