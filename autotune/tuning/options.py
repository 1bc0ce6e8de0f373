"""What a user asks of a tuning run, and the same once it has been checked."""

import math
import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Real

from autotune import __version__
from autotune.core.machine import Machine
from autotune.core.objective import OBJECTIVES, Objective
from autotune.core.problem import checked_seed, checked_threads
from autotune.core.rows import rounded
from autotune.costmodel.hardware import Hardware
from autotune.costmodel.model_file import chosen_model
from autotune.costmodel.space import Space, SpaceLike
from autotune.datasets.feeds import FeedRequest, Inputs
from autotune.datasets.presets import ImageOptions
from autotune.energy import meters
from autotune.energy.estimate import Given
from autotune.energy.gauge import Gauge
from autotune.energy.observer import EnergyObserver
from autotune.errors import AutotuneError, warn
from autotune.files import locations
from autotune.files.access import StrPath
from autotune.graph.model import ModelLike
from autotune.graph.sizes import InputSize
from autotune.jit.target import Target
from autotune.plan.plan import Plan
from autotune.plan.values import PlanContents, TunedSize
from autotune.store import Store
from autotune.store.tunings import TuningRecord
from autotune.system.affinity import CpuList, checked_cpus
from autotune.tuning.budget import DEFAULT_BUDGET_SECONDS, PRECISION_BUDGET_SECONDS
from autotune.tuning.context import TuningContext
from autotune.tuning.precision.bounds import Bounds, Metric, TopOne
from autotune.tuning.precision.samples import split
from autotune.tuning.precision.tuner import PrecisionGoal
from autotune.tuning.progress import checked_budget
from autotune.tuning.result import TuningResult
from autotune.tuning.workload import load_workload

_IMAGES_TO_TIME = 1  # they all come to one size, and a network's time seldom depends on their values


@dataclass(frozen=True, kw_only=True)
class TuningOptions:
    model: ModelLike
    machine: str | None = None
    threads: int | None = None
    budget: float | None = None
    db: StrPath | None = None
    batch_size: int | None = None
    input_shapes: Sequence[InputSize] = ()
    inputs: Inputs | None = None
    algorithms: Sequence[str] | None = None
    objective: str | None = None
    max_latency: float | None = None
    meter: meters.MeterLike = "auto"
    rails: str | Sequence[str] | None = None
    static_watts: float | None = None
    core_watts: float | None = None
    cpus: CpuList | None = None
    spaces: Sequence[SpaceLike] = ()
    weights: StrPath | None = None
    exhaustive: bool = False
    seed: int = 0
    cost_model: StrPath | None = None
    existing: Plan | StrPath | None = None
    progress: bool = False
    max_error: float | None = None
    max_drop: float | None = None
    metric: Metric | None = None
    truth: StrPath | None = None
    labels: StrPath | None = None
    truth_by: str | None = None
    images: ImageOptions = field(default_factory=ImageOptions)


def listed_sizes(input_shape: InputSize | Sequence[InputSize] | None) -> Sequence[InputSize]:
    """From the Python argument, which is a shape, a dict of shapes, or a list of either."""
    if input_shape is None:
        return []
    several = isinstance(input_shape, list | tuple) and all(
        isinstance(size, Sequence | Mapping) for size in input_shape
    )
    return input_shape if several else [input_shape]  # type: ignore[return-value, list-item]


def listed_algorithms(algorithms: str | Sequence[str] | None) -> Sequence[str] | None:
    names = algorithms.split(",") if isinstance(algorithms, str) else algorithms
    if names is not None and not isinstance(names, Collection):
        raise AutotuneError(f"algorithms must be a list of names, not {algorithms!r}")
    return names


def listed_spaces(space: SpaceLike | Sequence[SpaceLike] | None) -> Sequence[SpaceLike]:
    return [] if space is None else list(space) if isinstance(space, list | tuple) else [space]  # type: ignore[list-item]


class CheckedOptions:
    """All of a request that holds for any machine, checked and loaded."""

    def __init__(self, request: TuningOptions) -> None:
        self.request = request
        bounds = Bounds(request.max_error, request.max_drop)
        self.budget = _budget(request.budget, request.exhaustive, bounds)
        if request.machine is not None and (self.budget or request.cpus is not None):
            raise AutotuneError("--machine plans from what the database holds: give --budget 0, and no --cpus")
        self._seed = checked_seed(request.seed)
        self.cpus = checked_cpus(request.cpus)
        self._threads = None if request.threads is None else checked_threads(request.threads)
        self._objective, self._limit_ms = _objective_and_limit(request.objective, request.max_latency)
        self._meter_kind = meters.kind_of(request.meter)
        self.rails = meters.rail_names(request.rails)
        self._given_watts = Given(request.static_watts, request.core_watts)
        self._model = chosen_model(request.cost_model)
        _check_measure(request, bounds)
        if bounds:
            _check_bounded(request, self.budget, self._objective)
        if request.images and request.inputs is None:
            raise AutotuneError("the options for images are for those in --inputs: give that")
        reading = FeedRequest(
            images=request.images, most_images=math.inf if bounds else _IMAGES_TO_TIME, truth=request.truth
        )
        sizes = request.batch_size, request.input_shapes
        self.workload = load_workload(request.model, *sizes, request.weights, request.inputs, self._threads, reading)
        self.precision_goal = self._precision_goal(bounds)
        if not self.workload.layers:
            warn("the model has no compiled convolution or product with constant weights, so there is nothing to tune")
        if self.rails and not self.budget:
            warn("a budget of 0 opens no meter, so it uses the newest stored readings, whatever their rails")

    def _precision_goal(self, bounds: Bounds) -> PrecisionGoal | None:
        request, dataset = self.request, self.workload.dataset
        if not bounds or dataset is None:
            return None
        metric = request.metric
        if metric and sum(map(len, dataset.sources)) < len(dataset.found):
            raise AutotuneError(
                "not every image was read, so the metric's index would not match your own: give a list of feeds"
            )
        if request.truth is not None:
            labels = None if request.labels is None else os.fspath(request.labels)
            metric = TopOne(dataset, os.fspath(request.truth), labels, request.truth_by)
        return PrecisionGoal(bounds, metric, split(dataset.samples.feeds, self._seed))

    def threads(self, machine: Machine, default_threads: int) -> int:
        """Return the most threads that a layer may use on this machine."""
        threads = self._threads or default_threads
        if threads > machine.cores:
            warn(f"{threads} threads cannot be timed on {machine.cores} usable cores: tuning for {machine.cores}")
        return min(threads, machine.cores)

    def space(self, target: Target, threads: int, existing: PlanContents | None) -> Space:
        """Load the search space. The existing plan's algorithms hold unless the request names others."""
        given = self.request.algorithms
        layers = self.workload.layers
        if given is None and existing:
            given = existing.algorithms
        names = None if given is None else [str(name).strip().lower() for name in given]
        space = Space.load(target, threads, names, self.request.spaces)
        if others := sum(space.algorithms_for(problem)[0] not in space.algorithms for _, problem in layers):
            warn(f"{' or '.join(space.algorithms)} cannot take {others} of the {len(layers)} layers: direct does")
        return space

    @contextmanager
    def store(self) -> Iterator[Store]:
        with Store(locations.database(self.request.db)) as store:
            for section in self.workload.sections:
                self._network = store.add_network(self.workload.label, section.layers, self.workload.digest)
            yield store

    def record(self, result: TuningResult, started: float, load: float | None) -> TuningRecord:
        """Describe a tuning for the database, once that is open. `started` is on the clock of `time.perf_counter`."""
        plan = result.plan
        size = plan.sizes[0] if plan.sizes else TunedSize({})
        return TuningRecord(
            network=self._network,
            release=__version__,
            objective=plan.objective,
            threads=plan.threads,
            max_error=plan.precision.max_error if plan.precision else None,
            budget_s=self.budget if self.budget < math.inf else None,
            seconds=round(time.perf_counter() - started, 1),
            load=load,
            measured=result.measured,
            failed=result.failed,
            reused=result.reused,
            time_ms=rounded(size.time_ms, 4),
            default_time_ms=rounded(size.default_time_ms, 4),
        )

    def context(self, space: Space, machine: Machine, store: Store, gauge: Gauge | None = None) -> TuningContext:
        return TuningContext(
            space=space,
            hardware=Hardware.of(machine, space.target, store.limits(machine)),
            model=self._model,
            objective=self._objective,
            seed=self._seed,
            energy=EnergyObserver(self._given_watts, self._meter_kind).with_gauge(gauge),
            max_latency_ms=self._limit_ms,
            cpus=self.cpus,
        )


def _budget(budget: float | None, exhaustive: bool, bounds: Bounds) -> float:
    if budget is None:
        return math.inf if exhaustive else PRECISION_BUDGET_SECONDS if bounds else DEFAULT_BUDGET_SECONDS
    if not checked_budget(budget) and exhaustive:
        raise AutotuneError("an exhaustive search cannot have a budget of 0, which measures nothing: drop one of them")
    return float(budget)


def _check_measure(request: TuningOptions, bounds: Bounds) -> None:
    """Refuse a truth or a metric that cannot be used, or that is lacking."""
    has_truth, has_metric = request.truth is not None, request.metric is not None
    if request.max_drop is not None and not (has_truth or has_metric):
        raise AutotuneError("--max-drop needs a measure: give --truth, or a metric in Python")
    if has_truth and has_metric:
        raise AutotuneError("give either the truth or a metric, not both")
    if has_metric and not callable(request.metric):
        raise AutotuneError("the metric must be a function of the outputs and the sample's index")
    if (has_truth or has_metric) and not bounds:
        raise AutotuneError("--truth and a metric are for tuning precision: give --max-drop or --max-error")
    if (request.labels or request.truth_by) and not has_truth:
        raise AutotuneError("--labels and --truth-by explain the truth: give --truth")
    if has_truth and isinstance(request.inputs, list | tuple):
        raise AutotuneError("the truth names files: give the inputs as a path, or give a metric")


def _check_bounded(request: TuningOptions, budget: float, objective: Objective) -> None:
    """Refuse the options that an error bound needs and lacks, or cannot go with."""
    if request.inputs is None:
        raise AutotuneError("an error is measured on real samples: give about 100 with --inputs")
    if not budget:
        raise AutotuneError("an error has to be measured, which a budget of 0 cannot do: give more")
    if request.exhaustive:
        raise AutotuneError("an error bound does not go with --exhaustive: leave one out")
    if objective.name != "time":
        raise AutotuneError("an error bound is met in the least time: leave out --objective and --max-latency")


def _objective_and_limit(name: str | None, limit_ms: float | None) -> tuple[Objective, float | None]:
    if name is not None and (not isinstance(name, str) or name not in OBJECTIVES):
        raise AutotuneError(f"there is no objective {name!r}: choose from {', '.join(OBJECTIVES)}")
    if limit_ms is None:
        return OBJECTIVES[name or "time"], None
    if isinstance(limit_ms, bool) or not isinstance(limit_ms, Real) or not 0 < limit_ms < math.inf:
        raise AutotuneError(f"the most latency must be a number of milliseconds above 0, not {limit_ms!r}")
    if name not in (None, "energy"):
        raise AutotuneError(
            f"--max-latency asks for the least energy within a deadline: leave out the objective {name}"
        )
    return OBJECTIVES["energy"], float(limit_ms)
