"""What a Session runs its calls on: a lane for each call in flight."""

import itertools
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

from autotune.errors import AutotuneError
from autotune.plan.plan import Plan
from autotune.runtime.regions import Workspace
from autotune.session.model_code import ModelCode
from autotune.system import cores, fork_safety, limits
from autotune.system.affinity import pinned

_Given = TypeVar("_Given")
_Result = TypeVar("_Result")

_LANES: "weakref.WeakSet[_Lane]" = weakref.WeakSet()


def closed() -> AutotuneError:
    return AutotuneError("this Session is closed: make a new one")


def _reentered() -> AutotuneError:
    return AutotuneError("a busy Session cannot run from a signal handler or a finalizer: set a flag there instead")


class _Lane:
    """A workspace and its lock. It has no workspace until it is first used."""

    def __init__(self) -> None:
        self.workspace: Workspace | None = None
        self.vacate()
        _LANES.add(self)

    def vacate(self) -> None:
        # Reentrant, since a signal handler may close the Session in the middle of its own thread's run.
        self.lock = threading.RLock()
        self.is_busy = False


class Server:
    """It has as many lanes as the cores have room for, so that calls in flight never compete for one."""

    def __init__(self, code: ModelCode) -> None:
        self.code = code
        self._cpus = code.loaded_model.cpus
        with pinned(self._cpus):
            threads = code.loaded_model.threads
            # A call on one thread waits for no other, so it may as well run on an efficiency core.
            room = cores.physical_cores() if threads == 1 else max(1, cores.default_threads() // threads)
        self.lanes = [_Lane() for _ in range(1 if code.takes_one_call else room)]
        self._turns = itertools.count()
        self._is_closed = False

    @property
    def plan(self) -> Plan | None:
        with self.lanes[0].lock if self.code.takes_one_call and self._may_wait() else nullcontext():
            return self.code.plan()

    def call(self, work: Callable[[_Given, Workspace], _Result], given: _Given) -> _Result:
        """Do `work` in a lane of its own, once one is free."""
        # Only `with` takes a lock so that Ctrl-C cannot leave it held. So a lane is chosen first, by a mere look.
        lane = next((lane for lane in self.lanes if not lane.is_busy), None)
        if lane is None and not self._may_wait():
            raise _reentered()
        lane = lane or self.lanes[next(self._turns) % len(self.lanes)]
        free = fork_safety.not_held(lane.lock)
        try:
            with lane.lock:
                return self._work_in(lane, work, given)
        except BaseException:
            # Python 3.14 can raise a signal's exception after `with` has taken a lock, and before it guards it.
            for lock in free:
                while fork_safety.is_held(lock):
                    lock.release()
            raise

    def _work_in(self, lane: _Lane, work: Callable[[_Given, Workspace], _Result], given: _Given) -> _Result:
        if self._is_closed:
            raise closed()
        if lane.is_busy:
            raise _reentered()
        try:
            lane.is_busy = True
            with pinned(self._cpus) if self._cpus else nullcontext():
                lane.workspace = lane.workspace or self.code.workspace()
                return work(given, lane.workspace)
        except MemoryError as error:
            raise error if isinstance(error, AutotuneError) else limits.out_of_memory("this run") from None
        finally:
            lane.is_busy = False

    def close(self) -> None:
        """It waits for the runs in flight if it safely can. Otherwise the last of them to drop it frees it."""
        self._is_closed = True
        for lane in self.lanes if self._may_wait() else ():
            with lane.lock:
                workspace, lane.workspace = lane.workspace, None
                if workspace:
                    workspace.close()

    def _may_wait(self) -> bool:
        """Not if this thread has what another needs to finish, or at exit, when daemon threads never will."""
        is_inside = any(fork_safety.is_held(lane.lock) for lane in self.lanes)
        return not (is_inside or fork_safety.holds_any() or sys.is_finalizing())


def _vacate_lanes() -> None:
    """The threads that were in them did not come through the fork."""
    for lane in _LANES:
        lane.vacate()


fork_safety.after_fork(_vacate_lanes)
