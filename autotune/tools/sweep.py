"""A whole network, tuned and then run for each algorithm, thread count, batch size and clock rate."""

import functools
import hashlib
import json
import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from autotune.core.objective import OBJECTIVES
from autotune.core.trial import ESTIMATED
from autotune.costmodel.hardware import Hardware
from autotune.costmodel.model_file import shipped_model
from autotune.costmodel.space import Space, thread_counts
from autotune.energy import meters
from autotune.energy.estimate import MOST_ROWS, Given
from autotune.energy.frequency import Clock
from autotune.energy.observer import EnergyObserver
from autotune.errors import AutotuneError, warn
from autotune.files.access import StrPath
from autotune.graph.ops import Conv
from autotune.graph.sample_inputs import batch_of
from autotune.graph.sizes import InputSize
from autotune.jit.host import Host
from autotune.kernels.registry import ALGORITHMS, refusal
from autotune.plan.matching import PlanMatcher
from autotune.plan.plan import Plan, TunedSize, plan_text
from autotune.store import Store
from autotune.store.sweeps import SweepPoint, SweepResult, SweepRow
from autotune.system import cores
from autotune.system.affinity import CpuList, checked_cpus, pinned
from autotune.system.backends import SYSTEM
from autotune.tuning.context import TuningContext
from autotune.tuning.measure.network_runner import NetworkRunner
from autotune.tuning.measure.sandbox import Sandbox
from autotune.tuning.measure.timing import Timing
from autotune.tuning.network import TracedNetwork
from autotune.tuning.progress import checked_budget, running
from autotune.tuning.tuner import Tuner
from autotune.tuning.workload import Workload, load_batches

BEST_OF = "best-of"
_RACE_SECONDS = 1.5  # for each row
_PASSES = 3  # of the meter


@dataclass(frozen=True)
class SweepGrid:
    """None is the usual: every algorithm, the usual thread counts, the model's own batch, and the clock as it is."""

    algorithms: Sequence[str] | None = None
    threads: Sequence[int] | None = None
    batch_sizes: Sequence[int] | None = None
    frequencies: Sequence[str] | None = None
    sizes: Sequence[InputSize] = ()


def run_sweep(
    model: str,
    weights: StrPath | None,
    grid: SweepGrid,
    budget: float,
    again: bool,
    cpus: CpuList | None,
    meter: str,
    rails: str | None,
    given: Given,
    db: StrPath,
) -> list[SweepRow]:
    """Return a row for each point of the grid. All is checked before anything is measured or the clock is set."""
    started = time.perf_counter()
    budget = checked_budget(budget)
    pins = checked_cpus(cpus)
    known = [*ALGORITHMS, BEST_OF]
    if unknown := [name for name in grid.algorithms or () if name not in known]:
        raise AutotuneError(f"there is no algorithm {unknown[0]!r}: choose from {', '.join(known)}")
    # Best-of comes last, when it has every other row's trials to choose from.
    algorithms = [name for name in known if name in (grid.algorithms or known)]
    rows: list[SweepRow] = []
    with ExitStack() as stack:
        stack.enter_context(pinned(pins))
        counts = grid.threads or thread_counts(cores.default_threads())
        usable = cores.usable_cores()
        if max(counts) > usable:
            raise AutotuneError(f"{max(counts)} threads cannot be timed on {usable} usable cores: give --threads fewer")
        clock = Clock(SYSTEM.allowed_cpus()) if grid.frequencies else None
        frequencies = clock.parse(grid.frequencies) if clock and grid.frequencies else [0]
        workloads = load_batches(model, grid.batch_sizes, grid.sizes, weights)
        gauge = stack.enter_context(meters.gauge_for(meter, meters.rail_names(rails)))
        store = stack.enter_context(Store(db))
        progress = stack.enter_context(running(started, math.inf, True))
        store.call_while_waiting(lambda: progress("waiting for the database"))
        sweep = _Sweep(
            store, EnergyObserver(given, meters.kind_of(meter)).with_gauge(gauge), given, pins, budget, again
        )
        sweep.energy.learn(store.metered(Host.detect().machine, MOST_ROWS))  # one estimate for all rows
        if len(frequencies) > 1 and not gauge:
            warn("there is no meter, and the estimate knows nothing of the clock: compare only the rows' speeds")
        if clock:
            stack.enter_context(clock.restoring())
        places = [(khz, workload, threads) for khz in frequencies for workload in workloads for threads in counts]
        for number, (khz, workload, threads) in enumerate(places, 1):
            if clock:
                clock.hold(khz)
            tell = functools.partial(_tell, progress, f"setting {number} of {len(places)}")
            rows += sweep.rows(workload, threads, algorithms, tell)
    return rows


def _tell(progress: Callable[[str], None], where: str, doing: str) -> None:
    progress(f"{where}, {doing}")


@dataclass(frozen=True)
class _Tuning:
    plan: Plan
    untuned_shapes: int


@dataclass(frozen=True)
class _Sweep:
    store: Store
    energy: EnergyObserver
    given: Given
    cpus: tuple[int, ...] | None
    budget: float
    again: bool

    def rows(
        self, workload: Workload, threads: int, algorithms: Sequence[str], progress: Callable[[str], None]
    ) -> list[SweepRow]:
        """Return a row for each algorithm. Missing or unfinished ones are tuned one by one, then timed together."""
        [network] = workload.networks
        host = Host.detect()
        machine = host.machine
        hardware = Hardware.of(machine, host.target, self.store.limits(machine))
        space = replace(Space.load(host.target, threads), stand_in="gemm")
        context = TuningContext(space, hardware, shipped_model(), OBJECTIVES["time"], 0, self.energy, cpus=self.cpus)
        points = [self._point(workload, threads, name) for name in algorithms]
        meter = self.energy.meter if self.energy.can_read and self.energy.meter else (ESTIMATED, "")
        found = {point: None if self.again else self.store.sweep(machine, point, meter) for point in points}
        wanted = [point for point, row in found.items() if not (row and self._is_finished(row.result))]
        tunings = [self._tuned(workload, context, point, progress) for point in wanted]
        timings = _timed_together(network, [tuning.plan for tuning in tunings], context, progress)
        if any(timing.is_disturbed for timing in timings):
            warn("the machine is too busy to time the network, so its rows are marked: run again when it is idle")
        for point, tuning, timing in zip(wanted, tunings, timings, strict=True):
            if Host.detect().machine != machine:
                raise AutotuneError("the clock or the power mode changed during the sweep: run it again to go on")
            found[point] = self.store.add_sweep(machine, point, _result(network, point, tuning, timing))
        return [self._repriced(row) for row in found.values() if row]

    def _is_finished(self, result: SweepResult) -> bool:
        """Whether measuring a stored row again would add nothing. With no budget, no shape will ever be tuned."""
        return result.is_disturbed == 0 and (result.untuned_shapes == 0 or not self.budget)

    def _point(self, workload: Workload, threads: int, algorithm: str) -> SweepPoint:
        [network] = workload.networks
        versions = [each.version for each in ALGORITHMS.values()]
        operations = [(op.op_type, str(op.problem) if isinstance(op, Conv) else "") for op in network.ops]
        digest = hashlib.sha256(repr([operations, versions, self.cpus, self.budget]).encode()).hexdigest()
        name = self.store.add_network(workload.label, workload.layers, workload.digest)
        return SweepPoint(
            name, digest[:16], json.dumps(network.shapes), batch_of(network.shapes.values()), threads, algorithm
        )

    def _tuned(
        self, workload: Workload, context: TuningContext, point: SweepPoint, progress: Callable[[str], None]
    ) -> _Tuning:
        """Tune for time, and with no meter: a row's energy comes from the whole network."""
        names = tuple(ALGORITHMS) if point.algorithm == BEST_OF else (point.algorithm,)
        context = replace(context, space=replace(context.space, algorithms=names), energy=EnergyObserver(self.given))
        tuner = Tuner(workload, context, self.store, None, functools.partial(_tell, progress, point.algorithm))
        outcome = tuner.run(time.perf_counter() + self.budget, False) if self.budget else tuner.predict()
        return _Tuning(outcome.plan, outcome.untuned_shapes)

    def _repriced(self, row: SweepRow) -> SweepRow:
        """Apply the present power estimate, which may have changed since the row was stored."""
        if row.result.energy_source != ESTIMATED:
            return row
        return replace(row, result=replace(row.result, watts=self.energy.estimate.watts(row.result.busy_cores)))


def _timed_together(
    network: TracedNetwork, plans: Iterable[Plan], context: TuningContext, progress: Callable[[str], None]
) -> list[Timing]:
    machine = context.hardware.machine
    target = context.space.target
    assignments = [
        PlanMatcher(plan, plan.threads, target, machine).choose(network.layers, network.chains) for plan in plans
    ]
    if not assignments:
        return []
    with Sandbox(Host(target, machine)) as sandbox:
        runner = NetworkRunner(network, context, sandbox)
        runner.build(*assignments)
        until = time.perf_counter() + _RACE_SECONDS * len(assignments)
        timings = runner.race(assignments, until, lambda: progress("timing"))
        context.energy.forget_idle_power()  # it depends on the clock
        timings = runner.meter(timings, math.inf, lambda: progress("metering"), _PASSES)
    return [next(timing for timing in timings if timing.assignment == assignment) for assignment in assignments]


def _result(network: TracedNetwork, point: SweepPoint, tuning: _Tuning, timing: Timing) -> SweepResult:
    stand_ins = 0
    if point.algorithm != BEST_OF:
        stand_ins = sum(1 for _, problem in network.layers if refusal(point.algorithm, problem))
    flops = sum(op.problem.flops for op in network.ops if isinstance(op, Conv))
    watts = timing.watts
    first = next(iter(timing.readings), None)
    size = TunedSize(network.shapes, timing.total_ms, None, watts * timing.total_ms, timing.energy_source)
    if timing.is_disturbed:  # a plan must not claim such figures
        size = TunedSize(network.shapes, None, None, None, None)
    return SweepResult(
        gemm_layers=stand_ins,
        flops=flops,
        time_ms=timing.total_ms,
        busy_cores=timing.busy_cores,
        watts=watts,
        energy_source=timing.energy_source,
        rails=first.rails if first else "",
        idle_watts=first.idle_watts if first else None,
        window_s=sum(reading.window_s for reading in timing.readings) or None,
        plan=plan_text(replace(tuning.plan, sizes=(size,))),
        untuned_shapes=tuning.untuned_shapes,
        is_disturbed=int(timing.is_disturbed),
    )
