"""`autotune.tune`, and the run behind both it and the command."""

import math
import os
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from numbers import Real

from autotune import folders
from autotune.energy import meters
from autotune.energy.estimate import Given
from autotune.engine import system
from autotune.engine.affinity import CpuList, checked_cpus, pinned
from autotune.errors import AutotuneError, warn
from autotune.files import StrPath
from autotune.graph.model import ModelLike
from autotune.graph.sizes import InputSize
from autotune.jit.target import host_target
from autotune.plan import Plan, plan_from
from autotune.plans import folder
from autotune.predict.hardware import Hardware
from autotune.predict.model_file import chosen_model
from autotune.predict.space import Space
from autotune.problem import DEFAULT_BUDGET_SECONDS, checked_seed, checked_threads
from autotune.store import Store
from autotune.tuning.objective import OBJECTIVES, Objective
from autotune.tuning.outcome import Outcome
from autotune.tuning.power import Power
from autotune.tuning.running import checked_budget, running
from autotune.tuning.setting import Setting
from autotune.tuning.tuner import Tuner
from autotune.tuning.workload import Workload, load_workload

_CLOSING_SECONDS = 0.7  # for writing the plan and leaving the interpreter


@dataclass(frozen=True, kw_only=True)
class Request:
    model: ModelLike
    threads: int | None
    budget: float | None
    db: StrPath | None
    batch_size: int | None
    input_shapes: Sequence[InputSize]
    algorithms: Sequence[str] | None
    objective: str | None
    max_latency: float | None
    meter: str
    rails: str | Sequence[str] | None
    static_watts: float | None
    core_watts: float | None
    cpus: CpuList | None
    spaces: Sequence[StrPath]
    weights: StrPath | None
    exhaustive: bool
    seed: int
    cost_model: StrPath | None
    existing: Plan | StrPath | None
    progress: bool


def tune(
    model: ModelLike,
    *,
    threads: int | None = None,
    budget: float | None = None,
    db: StrPath | None = None,
    batch_size: int | None = None,
    input_shape: InputSize | Sequence[InputSize] | None = None,
    weights: StrPath | None = None,
    algorithms: str | Sequence[str] | None = None,
    objective: str | None = None,
    max_latency: float | None = None,
    meter: str = "auto",
    rails: str | Sequence[str] | None = None,
    static_watts: float | None = None,
    core_watts: float | None = None,
    cpus: CpuList | None = None,
    space: StrPath | list[StrPath] | tuple[StrPath, ...] | None = None,
    exhaustive: bool = False,
    seed: int = 0,
    cost_model: StrPath | None = None,
    existing: Plan | StrPath | None = None,
    progress: bool = False,
) -> Plan:
    """Find the best way to run each of a model's convolutions on this machine, within `budget` seconds.

    The arguments are those of `tune-network`. `input_shape` is a shape, a dict of shapes by input name,
    or a list of either to tune several sizes into one plan. `existing` is an earlier plan or its file, whose
    choices stand unless they are beaten.
    """
    started = time.perf_counter()
    sizes: Sequence[InputSize] = []
    if input_shape is not None:
        several = isinstance(input_shape, list | tuple) and all(
            isinstance(size, Sequence | Mapping) for size in input_shape
        )
        sizes = input_shape if several else [input_shape]  # type: ignore[assignment, list-item]
    names = algorithms.split(",") if isinstance(algorithms, str) else algorithms
    if names is not None and not isinstance(names, Collection):
        raise AutotuneError(f"algorithms must be a list of names, not {algorithms!r}")
    spaces = [] if space is None else list(space) if isinstance(space, list | tuple) else [space]
    request = Request(
        model=model,
        threads=threads,
        budget=budget,
        db=db,
        batch_size=batch_size,
        input_shapes=sizes,
        algorithms=names,
        objective=objective,
        max_latency=max_latency,
        meter=meter,
        rails=rails,
        static_watts=static_watts,
        core_watts=core_watts,
        cpus=cpus,
        spaces=spaces,
        weights=weights,
        exhaustive=bool(exhaustive),
        seed=seed,
        cost_model=cost_model,
        existing=existing,
        progress=progress,
    )
    return run(request, started).plan


def run(request: Request, started: float) -> Outcome:
    """The budget counts from `started`, on the clock of `time.perf_counter`."""
    budget, seed = _budget(request.budget, request.exhaustive), checked_seed(request.seed)
    (objective, limit_ms), cpus = _aim(request.objective, request.max_latency), checked_cpus(request.cpus)
    kind, rails = meters.kind_of(request.meter), meters.rail_names(request.rails)
    given, target = Given(request.static_watts, request.core_watts), host_target()
    with ExitStack() as stack:
        stack.enter_context(pinned(cpus))
        machine = system.this_machine(target)
        threads = system.default_threads() if request.threads is None else checked_threads(request.threads)
        if threads > machine.cores:
            warn(f"{threads} threads cannot be timed on {machine.cores} usable cores: tuning for {machine.cores}")
        names = None if request.algorithms is None else [str(name).strip().lower() for name in request.algorithms]
        space = Space.load(target, min(threads, machine.cores), names, request.spaces)
        model, existing = chosen_model(request.cost_model), request.existing
        workload = _workload(request, space)
        if isinstance(existing, str | os.PathLike) and folder.is_folder(existing):
            existing = folder.earlier_in(existing, machine, workload.label)
        existing = plan_from(existing, "existing")
        gauge = stack.enter_context(meters.gauge_for(request.meter, rails)) if budget else None
        if rails and not budget:
            warn("a budget of 0 opens no meter, so it uses the newest stored readings, whatever their rails")

        store = stack.enter_context(Store(folders.default_database() if request.db is None else request.db))
        store.add_network(workload.label, workload.layers)
        hardware = Hardware.of(machine, target, store.limits(machine))
        setting = Setting(space, hardware, model, objective, seed, Power(given, gauge, kind), limit_ms, cpus)
        tuner = Tuner(
            workload, setting, store, existing, stack.enter_context(running(started, budget, request.progress))
        )
        return tuner.run(started + budget - _CLOSING_SECONDS, request.exhaustive) if budget else tuner.predict()


def _workload(request: Request, space: Space) -> Workload:
    workload = load_workload(request.model, request.batch_size, request.input_shapes, request.weights)
    if not workload.layers:
        warn("the model has no float32 convolution of a fixed shape, so there is nothing to tune")
    if others := sum(space.algorithms_for(problem)[0] not in space.algorithms for _, problem in workload.layers):
        warn(f"{' or '.join(space.algorithms)} cannot take {others} of the {len(workload.layers)} layers: direct does")
    return workload


def _budget(budget: float | None, exhaustive: bool) -> float:
    if budget is None:
        return math.inf if exhaustive else DEFAULT_BUDGET_SECONDS
    if not checked_budget(budget) and exhaustive:
        raise AutotuneError("an exhaustive search cannot have a budget of 0, which measures nothing: drop one of them")
    return float(budget)


def _aim(name: str | None, limit_ms: float | None) -> tuple[Objective, float | None]:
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
