"""One tuning run within an error bound. `PrecisionTuner.run` lists its steps."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from autotune.core.dtypes import FLOAT32, DType
from autotune.core.precision import NARROW_TYPES, InputScales, Narrowing, Narrowings
from autotune.core.rows import rounded
from autotune.core.trial import ESTIMATED
from autotune.errors import AutotuneError, warn
from autotune.jit.host import Host
from autotune.plan.entries import Figures, entries
from autotune.plan.narrowed import in_float32
from autotune.plan.plan import Plan, PlanLayer, joined
from autotune.plan.precision import Accuracy, Interval, Precision
from autotune.plan.values import PlanContents
from autotune.store import Store
from autotune.tuning import budget
from autotune.tuning.context import BUSY_ADVICE, TuningContext
from autotune.tuning.measure.network_runner import NetworkRunner
from autotune.tuning.measure.paired import Margin
from autotune.tuning.measure.sandbox import Sandbox
from autotune.tuning.measure.timing import Timing
from autotune.tuning.network import TracedNetwork
from autotune.tuning.precision.bounds import Bounds, Metric, TopOne
from autotune.tuning.precision.choices import TypeSearch, type_groups
from autotune.tuning.precision.evaluator import Evaluator
from autotune.tuning.precision.explorer import Explorer, Judge
from autotune.tuning.precision.samples import SampleSplit, input_peaks
from autotune.tuning.precision.scoring import Float32Outputs
from autotune.tuning.result import TuningResult
from autotune.tuning.tuner import Tuner
from autotune.tuning.workload import Workload

_log = logging.getLogger(__name__)

_PROBES = 6  # feeds on which each layer's own error is measured. That only ranks the layers


@dataclass(frozen=True)
class PrecisionGoal:
    bounds: Bounds
    metric: Metric | None
    split: SampleSplit


class PrecisionTuner:
    """Makes a plan for a workload that has samples. A pin in the `existing` plan holds its layer's type too."""

    def __init__(
        self,
        workload: Workload,
        goal: PrecisionGoal,
        context: TuningContext,
        store: Store,
        existing: PlanContents | None,
        progress: Callable[[str], None],
    ) -> None:
        assert workload.dataset
        self._workload = workload
        self._feeds = workload.dataset.samples.feeds
        self._images = workload.dataset.images
        self._goal = goal
        self._context = context
        self._store = store
        self._existing = existing
        self._progress = progress
        [self._network] = workload.networks

    def run(self, deadline: float) -> TuningResult:
        plain = self._tune(
            self._workload, self._existing and in_float32(self._existing), budget.float32_deadline(deadline)
        )
        with Sandbox(Host(self._context.space.target, self._context.hardware.machine)) as self._sandbox:
            self._evaluator = Evaluator(self._network, self._context, self._sandbox)
            split = self._goal.split.cut_to(budget.affordable_feeds(deadline, plain.plan.sizes[0].time_ms))
            explorer = self._explorer(plain.plan, split, deadline)
            types = explorer.run(budget.exploring_deadline(deadline))
            narrowings = explorer.narrowings(types)
            precision = Precision(
                max_error=self._goal.bounds.max_error,
                max_drop=self._goal.bounds.max_drop,
                weights=self._network.model.weights_digest,
                trade_offs=explorer.trade_offs(),
                images=self._images.label if self._images else None,
                input_peaks=input_peaks([self._feeds[place] for place in split.calibrating]),
                layers=explorer.calibrations,
            )
            plain = replace(plain, plan=replace(plain.plan, precision=precision))
            if not narrowings:
                return plain
            accuracy = explorer.verified.get(types) or explorer.test.accuracy(plain.plan, narrowings)
            if not self._goal.bounds.allow(accuracy):
                raise AutotuneError("the pinned types alone exceed the bound: unpin some, or allow more")
            return self._tune_narrowed(plain, narrowings, accuracy, explorer, deadline)

    def _tune(self, workload: Workload, existing: PlanContents | None, deadline: float) -> TuningResult:
        return Tuner(workload, self._context, self._store, existing, self._progress).run(deadline, exhaustive=False)

    def _explorer(self, plan: Plan, split: SampleSplit, deadline: float) -> Explorer:
        self._progress("calibrating")
        probe = self._judge(plan, split.calibrating[:_PROBES], None)
        test = self._judge(plan, split.testing, self._goal.metric)
        if isinstance(self._goal.metric, TopOne):
            self._goal.metric.check_baseline(test.reference.mean_score or 0)
        calibrations = self._evaluator.calibrations(plan, [self._feeds[place] for place in split.calibrating])
        pins = [entry for entry in (self._existing.layers if self._existing else ()) if entry.pinned]
        pinned = {entry.name: entry.dtype for entry in pins if entry.name in calibrations}
        search = self._timed_types(plan, calibrations, pinned, deadline)
        plan = _with_entries(plan, [entry for entry in pins if pinned.get(entry.name, FLOAT32) != FLOAT32])
        return Explorer(search, plan, calibrations, pinned, probe, test, self._goal.bounds, self._progress)

    def _judge(self, plan: Plan, places: Sequence[int], metric: Metric | None) -> Judge:
        feeds = [self._feeds[place] for place in places]
        return Judge(self._evaluator, feeds, Float32Outputs(self._evaluator.outputs(plan, {}, feeds), places, metric))

    def _timed_types(
        self, plan: Plan, calibrations: Mapping[str, InputScales], pinned: Collection[str], deadline: float
    ) -> TypeSearch:
        """Time each layer in each type, inside a network whose layers all have that type."""
        networks: dict[DType, TracedNetwork] = {FLOAT32: self._network}
        for dtype in NARROW_TYPES:
            narrowings = {name: Narrowing(dtype, each) for name, each in calibrations.items()}
            [networks[dtype]] = self._workload.narrowed(narrowings, self._context.most_threads).networks
        entrants = [(network, plan) for network in networks.values()]
        timings = self._race(entrants, lambda: budget.type_timing_deadline(deadline))
        groups = type_groups(self._network, calibrations.keys() - pinned)
        for (dtype, network), timing in zip(networks.items(), timings, strict=True):
            times_ms = _layer_times_ms(network, timing)
            for group in groups:
                group.offer(dtype, sum(times_ms[name] for name in group.names))
            _log.info("the network takes %.4g ms in %s", timing.total_ms, dtype)
        other_ms = timings[0].total_ms - sum(group.times_ms[FLOAT32] for group in groups)
        return TypeSearch(groups, max(other_ms, 0), self._context.seed)

    def _race(
        self, entrants: Sequence[tuple[TracedNetwork, PlanContents]], deadline: Callable[[], float]
    ) -> list[Timing]:
        """`deadline` is asked once the programs are built."""
        tick = functools.partial(self._progress, "timing the types")
        built = []
        for network, plan in entrants:
            tick()
            runner = NetworkRunner(network, self._context, self._sandbox)
            assignment = self._evaluator.matcher(plan).fitted(network.layers, network.chains)
            runner.build(assignment)
            built.append((runner, assignment))
        return runner.race_against(built, deadline(), tick)

    def _tune_narrowed(
        self, plain: TuningResult, narrowings: Narrowings, accuracy: Accuracy, explorer: Explorer, deadline: float
    ) -> TuningResult:
        """Tune the layers in their new types, verify that plan, and race it against the float32 one."""
        workload = self._workload.narrowed(narrowings, self._context.most_threads)
        [network] = workload.networks
        self._store.add_network(workload.label, workload.layers, workload.digest)
        tuned = self._tune(workload, self._existing, budget.narrowed_deadline(deadline))
        self._progress("verifying the error")
        tuned_accuracy = explorer.test.accuracy(tuned.plan, narrowings)
        # In int16 the error depends on the algorithm. If tuning has cost too much of it, the verified choices stand.
        is_within = self._goal.bounds.allow(tuned_accuracy)
        entrants = [(self._network, plain.plan), (network, tuned.plan if is_within else explorer.plan)]
        before, after = self._race(entrants, lambda: budget.deciding_deadline(deadline))
        margin = _margin(before, after)
        if before.is_disturbed:
            warn(f"the machine was busy, so the race against float32 proves little: {BUSY_ADVICE}")
        speedup = Interval(*(rounded(1 + figure) or 1 for figure in margin[:3]))
        assert plain.plan.precision
        precision = replace(plain.plan.precision, speedup=speedup)
        totals = {name: getattr(plain, name) + getattr(tuned, name) for name in ("measured", "reused", "failed")}
        if not margin.is_win and explorer.pinned.keys().isdisjoint(narrowings):
            return replace(plain, plan=replace(plain.plan, precision=precision), **totals)
        plan = tuned.plan if is_within else _with_choices(tuned.plan, network, after)
        plan = replace(plan, precision=replace(precision, accuracy=tuned_accuracy if is_within else accuracy))
        return replace(tuned, plan=_with_times(plan, plain.plan, after, margin), verdicts=[None], **totals)


def _margin(before: Timing, after: Timing) -> Margin:
    return Margin.of(np.log(before.totals_ms), np.log(after.totals_ms))


def _layer_times_ms(network: TracedNetwork, timing: Timing) -> Mapping[str, float]:
    """By name. A layer is charged with the conversions and the other operations that lead up to it."""
    layers, times_ms, waiting_ms = network.layers, Counter[str](), 0.0
    for part, time_ms in zip(timing.parts, np.median(timing.parts_ms, axis=0), strict=True):
        waiting_ms += time_ms
        if part.unit:
            times_ms.update({layers[place][0]: waiting_ms / len(part.unit) for place in part.unit})
            waiting_ms = 0
    return times_ms


def _with_entries(plan: Plan, others: Sequence[PlanLayer]) -> Plan:
    """The plan with another plan's entries in place of its own for the same layers."""
    names = {entry.name for entry in others}
    layers = joined([[entry for entry in plan.layers if entry.name not in names], others])
    return replace(plan, layers=tuple(replace(entry, size=0) for entry in layers))


def _with_choices(plan: Plan, network: TracedNetwork, timing: Timing) -> Plan:
    """The plan with the choices that were timed."""

    def figures(unit: tuple[int, ...]) -> Figures:
        return Figures(float(np.median(timing.of([unit]))), "measured", timing.estimated_watts, ESTIMATED)

    pinned = {(entry.name, entry.config) for entry in plan.layers if entry.pinned}
    layers = entries(network.layers, timing.assignment, figures, pins={})
    return replace(plan, layers=joined([[replace(each, pinned=(each.name, each.config) in pinned) for each in layers]]))


def _with_times(plan: Plan, plain: Plan, timing: Timing, margin: Margin) -> Plan:
    """The whole network's figures from the deciding race. With no plan, the network would run in float32."""
    [size], [plain_size] = plan.sizes, plain.sizes
    untuned = (plain_size.default_time_ms or 1) / (plain_size.time_ms or 1)
    size = replace(
        size,
        time_ms=timing.total_ms,
        default_time_ms=timing.total_ms * (1 + margin.median) * untuned,
        energy_mj=size.energy_mj and size.time_ms and size.energy_mj * timing.total_ms / size.time_ms,
        margin=None,
        margin_low=None,
        margin_high=None,
    )
    return replace(plan, sizes=(size,))
