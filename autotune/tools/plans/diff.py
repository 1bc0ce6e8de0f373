"""What differs between two plans."""

import json
from collections.abc import Hashable, Iterator
from dataclasses import replace

from autotune.core.dtypes import FLOAT32
from autotune.core.problem import SizedProblem
from autotune.core.rows import Row
from autotune.plan.index import at_this_size, named, pair
from autotune.plan.plan import Plan, PlanLayer, grouped

_CHOICES = "dtype", "algorithm", "threads", "pinned"
_ASPECTS = "algorithm", "threads", "params", "time_ms"
COLUMNS = "layer", "shape", "change", *(f"{age}_{aspect}" for aspect in _ASPECTS for age in ("old", "new"))


def layer_changes(old: Plan, new: Plan) -> list[Row]:
    """A row for each entry that was changed, added or removed. Other figures alone are no change."""
    old_places = pair(named(new.layers), named(old.layers), _in_any_type)
    old_groups = _group_names(old)
    new_groups = _group_names(new)
    rows = []
    for place, now in enumerate(new.layers):
        if place not in old_places:
            rows.append(_row(now, ["added"], was=None, now=now))
            continue
        was = old.layers[old_places[place]]
        changes = [name for name in _CHOICES if getattr(was, name) != getattr(now, name)]
        if was.algorithm == now.algorithm and was.params != now.params:
            changes.append("params")
        if old_groups[old_places[place]] != new_groups[place]:
            changes.append("fusion")
        if was.dtype != now.dtype:
            changes[0] = f"{was.dtype.name} to {now.dtype.name}"
        if changes:
            rows.append(_row(now, changes, was, now))
    kept = set(old_places.values())
    return rows + [_row(was, ["removed"], was, now=None) for place, was in enumerate(old.layers) if place not in kept]


def _in_any_type(name: str, problem: SizedProblem) -> Hashable:
    return at_this_size(name, replace(problem, dtype=FLOAT32))


def other_changes(old: Plan, new: Plan) -> Iterator[str]:
    """A line for each difference outside the layers."""
    for name in "model", "digest", "objective", "threads", "algorithms", "max_latency_ms", "cpus":
        if getattr(old, name) != getattr(new, name):
            yield f"{name}: {getattr(old, name)!r} -> {getattr(new, name)!r}"
    for name in "max_error", "max_drop":
        was, now = (getattr(plan.precision, name, None) for plan in (old, new))
        if was != now:
            yield f"{name}: {was!r} -> {now!r}"
    for name, was in vars(old.machine).items():
        now = getattr(new.machine, name)
        if was != now:
            yield f"machine's {name}: {was!r} -> {now!r}"
    for size in new.sizes:
        for earlier in (earlier for earlier in old.sizes if earlier.inputs == size.inputs):
            if earlier.time_ms and size.time_ms and earlier.time_ms != size.time_ms:
                yield f"whole network, timed on different occasions: {earlier.time_ms:g} ms -> {size.time_ms:g} ms"


def _aspect(entry: PlanLayer | None, name: str) -> object:
    return entry and (json.dumps(entry.config.params) if name == "params" else getattr(entry, name))


def _row(entry: PlanLayer, changes: list[str], was: PlanLayer | None, now: PlanLayer | None) -> Row:
    row = {"layer": entry.name, "shape": entry.problem.shape_text, "change": ", ".join(changes)}
    sides = {"old": was, "new": now}
    return row | {f"{age}_{aspect}": _aspect(side, aspect) for aspect in _ASPECTS for age, side in sides.items()}


def _group_names(plan: Plan) -> dict[int, list[str]]:
    """For each entry's place, the names of all that run as one with it."""
    return {place: [plan.layers[other].name for other in group] for _, group in grouped(plan.layers) for place in group}
