"""What runs on a worker: saying what it is, and tuning a shard. It keeps no database, and reports each row at once."""

import errno
import json
import platform
import socket
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from autotune import __version__
from autotune.core.machine import Machine, PeakRates
from autotune.core.problem import SizedProblem
from autotune.core.trial import Trial
from autotune.costmodel.hardware import Hardware
from autotune.energy import meters
from autotune.errors import AutotuneError, collected_warnings
from autotune.jit.host import Host
from autotune.kernels.registry import ALGORITHMS
from autotune.store import rows
from autotune.system import cores, sysfs
from autotune.system.backends import SYSTEM
from autotune.tuning.context import TuningContext
from autotune.tuning.groups import LayerGroup
from autotune.tuning.measure.layer_runner import LayerRunner
from autotune.tuning.measure.probing import quiet_peak_rates
from autotune.tuning.measure.sandbox import Sandbox
from autotune.tuning.search.task_scheduler import Stop, TaskScheduler

Message = dict[str, Any]

_SIGN_OF_LIFE_S = 2
_CLAIM_RETRY_S = 0.2


@dataclass(frozen=True)
class ShardJob:
    """What a worker gets: shapes and earlier rows. Nothing of the model's weights or names is in it."""

    layer_groups: Sequence[LayerGroup]
    context: TuningContext
    limits: PeakRates | None  # None if the worker is to measure them
    earlier: Sequence[Trial]
    cold_floats: int
    meter: str
    rails: Sequence[str]
    claims: Collection[str]
    seconds: float
    most_seconds: float  # with any wait for the cores
    stop: Stop


class _Cancelled(Exception):
    pass


def release() -> str:
    """Return the version of the package and its algorithms, in which a client and its workers must agree."""
    return f"{__version__} ({', '.join(f'{name} {each.version}' for name, each in ALGORITHMS.items())})"


def survey(meter: str, rails: Sequence[str]) -> str:
    """Describe this worker as JSON. `claims` are what a timing needs to itself: the cores, and any meter."""
    host = Host.detect()
    with collected_warnings(), meters.gauge_for(meter, rails) as gauge:
        claims = [f"core {name}" for name in SYSTEM.cores()]
        if gauge:
            claims.append("meter")
    # Containers on one host share this.
    host_id = sysfs.text(Path("/proc/sys/kernel/random/boot_id")) or platform.node()
    facts = {"machine": asdict(host.machine), "target": asdict(host.target)}
    return json.dumps(facts | {"threads": cores.default_threads(), "host": host_id, "claims": claims})


def tune_shard(job: ShardJob, topic: str) -> str:
    """Run a job as a Dask task. Its result repeats the messages, since it may overtake them."""
    from distributed import get_worker

    worker = get_worker()
    messages: list[Message] = []
    has_ended = threading.Event()
    key = worker.get_current_task()

    def tell(message: Message) -> None:
        messages.append(message)
        worker.log_event(topic, json.dumps([key, len(messages) - 1, message]))

    def tick() -> None:
        # Dask cannot stop a task whose client has gone, and only marks it so.
        if getattr(worker.state.tasks.get(key), "state", "cancelled") == "cancelled":
            raise _Cancelled

    def show_life() -> None:
        while not has_ended.wait(_SIGN_OF_LIFE_S):
            worker.log_event(topic, json.dumps([key, None, {}]))

    threading.Thread(target=show_life, daemon=True).start()
    result: Message = {"messages": messages, "is_done": False}
    with collected_warnings() as result["notes"]:
        try:
            result["is_done"] = _tune(job, tell, tick)
        except (AutotuneError, MemoryError) as error:
            result["refusal"] = str(error) or "it ran out of memory"
        except _Cancelled:
            pass
        finally:
            has_ended.set()
    return json.dumps(result)


def _tune(job: ShardJob, tell: Callable[[Message], None], tick: Callable[[], None]) -> bool:
    """Search the job's problems. Return whether nothing is left to gain."""
    context = job.context
    last_moment = time.perf_counter() + job.most_seconds
    machine = context.hardware.machine
    target = context.space.target
    with ExitStack() as stack:
        if not _claim(job.claims, stack, last_moment, tick):
            return False
        deadline = min(time.perf_counter() + job.seconds, last_moment)
        if Host.detect().machine != machine:
            raise AutotuneError("its clock or its cores have changed")
        stack.enter_context(threadpool_limits(1))
        gauge = stack.enter_context(meters.gauge_for(job.meter, job.rails))
        sandbox = stack.enter_context(Sandbox(Host(target, machine)))
        known = job.limits
        if not known:
            known = quiet_peak_rates(machine, sandbox.local.thread_pool, sandbox.cache)
            if known:
                tell({"limits": asdict(known)})
        context = replace(
            context, hardware=Hardware.of(machine, target, known), energy=context.energy.with_gauge(gauge)
        )
        scheduler = TaskScheduler(job.layer_groups, context, _Relay(machine, job.earlier, tell))
        runner = LayerRunner(sandbox, job.cold_floats, context.seed, context.energy)
        return scheduler.run(runner, deadline, tick, job.stop)


def _claim(claims: Collection[str], stack: ExitStack, until: float, tick: Callable[[], None]) -> bool:
    """Lock the claims against other clients' jobs, and return whether that was done in time.

    Each lock is an abstract socket's name, which is no file, and is freed when its process dies. Only Linux
    has those. Elsewhere the client still keeps its own jobs apart.
    """
    if SYSTEM.name != "Linux":
        return True
    while True:
        with ExitStack() as held:
            try:
                for claim in sorted(claims):
                    held.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0conv-autotune {claim}")
                stack.enter_context(held.pop_all())
                return True
            except OSError as error:
                if error.errno != errno.EADDRINUSE:  # a sandbox has no such names, and the client still takes care
                    return True
        if time.perf_counter() > until:
            return False
        tick()
        time.sleep(_CLAIM_RETRY_S)


class _Relay:
    """Stands in for the database, which is the client's."""

    def __init__(self, machine: Machine, earlier: Sequence[Trial], tell: Callable[[Message], None]) -> None:
        self._machine = machine
        self._trials = list(earlier)
        self._tell = tell

    def add(self, machine: Machine, *trials: Trial) -> None:
        self._trials += trials
        for trial in trials:
            self._tell({"trial": rows.problem_columns(trial.problem) | rows.trial_columns(trial)})

    def trials(
        self, machine: Machine | None = None, problems: Collection[SizedProblem] | None = None, newest: int = -1
    ) -> list[tuple[Machine, Trial]]:
        found = [(self._machine, trial) for trial in self._trials if problems is None or trial.problem in problems]
        return found[-newest:] if newest > 0 else found

    def metered(self, machine: Machine, newest: int) -> list[Trial]:
        return [trial for trial in self._trials if trial.reading][-newest:]
