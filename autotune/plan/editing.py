"""Forcing a layer's choice in a plan."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from autotune.core.dtypes import FLOAT32, INT8, DType
from autotune.core.problem import Assignment, Config, FusedGroup, Params, SizedProblem, checked_threads
from autotune.core.trial import Trial, sound
from autotune.costmodel.candidates import Candidate
from autotune.costmodel.defaults import default_config
from autotune.costmodel.space import own_config
from autotune.errors import AutotuneError
from autotune.jit.target import ISAS, Target, named_target
from autotune.kernels.registry import algorithm_named, defaults, refusal, schedule
from autotune.plan.index import named
from autotune.plan.lookup import places_of
from autotune.plan.pins import pins_of
from autotune.plan.plan import Plan, PlanLayer, TunedSize, grouped, joined, sections
from autotune.plan.values import PlanContents

StoredTrials = Callable[[Collection[SizedProblem]], Sequence[Trial]]  # of some problems, on the plan's machine


@dataclass(frozen=True)
class Wish:
    """What a user asks a pin to be. What it leaves open comes from the quickest stored row that agrees with it."""

    algorithm: str | None = None
    params: Params = field(default_factory=dict)
    threads: int | None = None
    dtype: DType | None = None


def pinned(plan: Plan, layer: str, wish: Wish, stored_trials: StoredTrials) -> Plan:
    """Pin a layer. An empty wish pins the present choice, and any other takes the layer out of its fused group."""
    places = set(places_of(plan, layer))
    touched = _with_their_groups(plan, places)
    if wish == Wish():
        return _marked(plan, touched, is_pinned=True)
    if plan.machine.isa not in ISAS:
        raise AutotuneError(f"the plan is for the unknown instruction set {plan.machine.isa!r}: tune again")
    if wish.threads is not None and checked_threads(wish.threads) > plan.machine.cores:
        raise AutotuneError(f"the plan's machine has {plan.machine.cores} usable cores: pin no more threads than that")
    target = named_target(plan.machine.isa)
    most_threads = max(plan.threads, wish.threads or 1)
    layers = list(plan.layers)
    for place in places if wish.dtype else ():
        layers[place] = _in_type(layers[place], wish.dtype or FLOAT32, plan, target)
    stored = stored_trials({layers[place].problem for place in touched})
    trials = [trial for trial in sound(stored) if trial.config.threads <= most_threads]
    trials.sort(key=lambda trial: trial.steady_time_ms)
    for place in touched:
        entry = layers[place]
        ours = [trial for trial in trials if trial.problem == entry.problem]
        config = _wished(entry, wish, ours, target) if place in places else _alone(entry, plan, ours, target)
        layers[place] = replace(_running(entry, config, ours), pinned=place in places)
    return _without_stale_figures(replace(plan, layers=tuple(layers), threads=most_threads), plan)


def _in_type(entry: PlanLayer, dtype: DType, plan: Plan, target: Target) -> PlanLayer:
    """The entry with another type, and that type's default choice."""
    if entry.dtype == dtype:
        return entry
    if plan.precision is None or entry.name not in plan.precision.layers:
        way_out = "only a float32 layer with a name of its own can" if plan.precision else "tune with --max-error"
        raise AutotuneError(f"layer {entry.name!r} cannot change its type, as the plan has no scales for it: {way_out}")
    # Only the weights could show that int8's larger tiles are safe.
    numerics = entry.numerics if entry.numerics == "local" else "long_sums" if dtype == INT8 else "any"
    entry = replace(entry, dtype=dtype, numerics=numerics)
    config = default_config(entry.constrained_problem, plan.threads, target, plan.machine, plan.algorithms)
    return _without_figures(entry, config)


def unpinned(plan: Plan, layer: str) -> Plan:
    """Remove a layer's pin. The choice stays until the next tuning."""
    return _marked(plan, _with_their_groups(plan, set(places_of(plan, layer))), is_pinned=False)


def _with_their_groups(plan: Plan, places: set[int]) -> list[int]:
    """These places, and those of the entries that run fused with them."""
    return [place for _, group in grouped(plan.layers) if places.intersection(group) for place in group]


def with_pins_of(plan: Plan, source: PlanContents, chains: Sequence[Sequence[FusedGroup]]) -> Plan:
    """`plan` with just the pins that `source` has. `chains` are the layers that can run fused, at each size."""
    target = named_target(plan.machine.isa)
    calibrated = plan.precision.layers if plan.precision else {}
    types = {entry.name: entry.dtype for entry in source.layers if entry.pinned and entry.name in calibrated}
    parts = []
    for (_, own), fusable in zip(sections(plan), chains, strict=True):
        layers = [_in_type(entry, types.get(entry.name, entry.dtype), plan, target) for entry in own]
        pins = pins_of(source, named(layers), fusable, plan.threads, target)
        parts.append(_pinned_as(layers, pins, plan, target))
    return _without_stale_figures(replace(plan, layers=joined(parts)), plan)


def _pinned_as(layers: Sequence[PlanLayer], pins: Assignment, plan: Plan, target: Target) -> list[PlanLayer]:
    """One size's entries under these pins. A layer whose choice changes has no figures."""
    result = [replace(layer, pinned=False) for layer in layers]
    units = [unit for _, unit in grouped(layers)]
    taken = {place for unit in pins for place in unit}
    for unit in units:
        if len(unit) > 1 and unit not in pins and taken.intersection(unit):
            for place in unit:
                result[place] = _running(result[place], _alone(layers[place], plan, (), target), ())
    unused_group = 1 + max((layer.group or 0 for layer in layers), default=0)
    for unit, config in pins.items():
        for place in unit:
            entry = result[place]
            if unit not in units or entry.config != config:
                group = unused_group + unit[0] if len(unit) > 1 else None
                entry = replace(_without_figures(entry, config), group=group)
            result[place] = replace(entry, pinned=True)
    return result


def _alone(entry: PlanLayer, plan: Plan, trials: Sequence[Trial], target: Target) -> Config:
    """The choice for a layer that leaves its fused group, within the plan's algorithms. `trials` are quickest first."""
    problem = entry.constrained_problem
    measured = [trial.config for trial in trials if Candidate.settle(problem, trial.config, target)]
    for config in *measured, default_config(problem, plan.threads, target, plan.machine):
        if plan.algorithms is None or config.algorithm in plan.algorithms:
            return config
    return own_config(entry.problem, "direct", plan.threads, target)  # which a plan with fused layers allows


def _marked(plan: Plan, places: Sequence[int], is_pinned: bool) -> Plan:
    layers = (replace(entry, pinned=is_pinned) if n in places else entry for n, entry in enumerate(plan.layers))
    return replace(plan, layers=tuple(layers))


def _wished(entry: PlanLayer, wish: Wish, trials: Sequence[Trial], target: Target) -> Config:
    """The quickest trial's choice that agrees with the wish, or else the wish with defaults for what it leaves open."""
    algorithm = algorithm_named(wish.algorithm or entry.algorithm)
    problem = entry.constrained_problem
    reason = refusal(algorithm.name, problem)
    if reason:
        raise AutotuneError(f"{algorithm.name} cannot take layer {entry.name!r} ({entry.shape}): {reason}")
    for trial in trials:
        config = trial.config
        agrees = config.algorithm == algorithm.name and wish.params.items() <= config.params.items()
        if agrees and wish.threads in (None, config.threads) and Candidate.settle(problem, config, target):
            return config
    threads = wish.threads or entry.threads
    is_same = algorithm.name == entry.algorithm and entry.group is None
    params = {**defaults(algorithm.name, problem, threads, target), **(entry.params if is_same else {}), **wish.params}
    config = Config.of(algorithm.name, params, threads)
    schedule(problem, config, target)  # raises if it is not legal
    return config


def _running(entry: PlanLayer, config: Config, trials: Sequence[Trial]) -> PlanLayer:
    """The entry with a new choice, and with that choice's own figures if a trial has them."""
    if entry.group is None and entry.config == config:
        return entry
    entry = _without_figures(entry, config)
    trial = next((trial for trial in trials if trial.config == config), None)
    if trial:
        return replace(
            entry,
            time_ms=trial.steady_time_ms,
            time_source="measured",
            energy_mj=trial.steady_energy_mj,
            energy_source=trial.energy_source,
        )
    return entry


def _without_figures(entry: PlanLayer, config: Config) -> PlanLayer:
    """The entry with another choice, unfused and not pinned."""
    return PlanLayer(
        name=entry.name,
        shape=entry.shape,
        residual=entry.residual,
        activation=entry.activation,
        dtype=entry.dtype,
        numerics=entry.numerics,
        algorithm=config.algorithm,
        params=config.params,
        threads=config.threads,
        size=entry.size,
        unknown=entry.unknown,
    )


def _without_stale_figures(new: Plan, old: Plan) -> Plan:
    """Drop the whole network's figures where one of its layers has changed."""
    changed = {
        before.size
        for before, after in zip(old.layers, new.layers, strict=True)
        if (before.config, before.group, before.dtype) != (after.config, after.group, after.dtype)
    }
    sizes = tuple(
        TunedSize(size.inputs, ranges=size.ranges, unknown=size.unknown) if number in changed else size
        for number, size in enumerate(old.sizes)
    )
    precision = replace(new.precision, accuracy=None, speedup=None) if new.precision and changed else new.precision
    return replace(new, sizes=sizes, precision=precision)
