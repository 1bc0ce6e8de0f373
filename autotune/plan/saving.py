"""Saving a plan where another may lie, so that no work is lost (docs/how-to/plans.md)."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from autotune.core.rows import rounded
from autotune.errors import AutotuneError, NewerFormatError, warn
from autotune.files.access import StrPath, check_writable, describe, names_descriptor, read_bytes, write_atomically
from autotune.plan import folder as plan_folder
from autotune.plan.file_format import SIGNIFICANT_DIGITS, plan_bytes, read_plan, write_plan
from autotune.plan.identity import ModelIdentity
from autotune.plan.index import named
from autotune.plan.narrowed import narrowings_of
from autotune.plan.partial import without_stale_phases
from autotune.plan.values import PlanContents, PlanLayer, is_measured, joined, sections
from autotune.system import limits
from autotune.system.backends import SYSTEM

REPLACED_FOLDER = "replaced-plans"
_LOCK_WAIT_SECONDS = 5


def save(plan: PlanContents, path: StrPath) -> None:
    """Save a plan. A file then holds just this one. A folder's plan also keeps the other sizes that it has measured."""
    with locked(path):
        if plan_folder.is_folder(path):
            add_to(plan, path)
        else:
            _replace(plan, path, plan_at(path))


def add_to(plan: PlanContents, path: StrPath) -> StrPath:
    """Save a plan with all that still holds of the one in its place. The caller holds the lock.

    Returns the file that it went to.
    """
    if plan_folder.is_folder(path):
        path = plan_folder.place_in(path, plan)
    old = plan_at(path)
    # One calibration, with one type for each layer, serves all of a plan's sizes.
    if old and ModelIdentity.of(plan).owns(old) and not _other_conditions(old, plan) and not plan.precision:
        plan = _with_other_sizes(plan, old)
    _replace(plan, path, old)
    return path


def plan_at(path: StrPath) -> PlanContents | None:
    """The plan that saving to this file would replace, if one loads. Raises if the file must not be replaced."""
    plan = None
    damage = None
    if _has_content(path):
        try:
            plan = read_plan(path)
        except NewerFormatError as error:
            raise NewerFormatError(f"{error}, or write to another path") from None
        except AutotuneError as error:
            damage = error
    check_writable(path, "plan")
    if damage and b'"pinned"' in read_bytes(path, "plan").replace(b"\0", b""):
        raise AutotuneError(f"{damage}. It has pins, so it is not replaced: correct it, or delete it")
    return plan


@contextmanager
def locked(path: StrPath) -> Iterator[None]:
    """Take turns with other processes that read a plan in this file or folder, and write it back.

    The lock is the folder's, since saving gives a file a new inode. A file system may have no locks, and another
    program may hold this one for ever, so the work goes on without it in the end.
    """
    describe(path, "plan")
    folder = plan_folder.made(path) if plan_folder.is_folder(path) else Path(os.path.realpath(path)).parent
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(SYSTEM.locked_folder(folder, _LOCK_WAIT_SECONDS, is_private=False))
        yield


def _has_content(path: StrPath) -> bool:
    # /dev/stdout may lead to a file, but not to an earlier plan.
    return os.path.isfile(path) and os.path.getsize(path) > 0 and not names_descriptor(path)


def _replace(plan: PlanContents, path: StrPath, old: PlanContents | None) -> None:
    if old and ModelIdentity.of(plan).owns(old):
        plan = _with_unknown_keys(plan, old)
    plan_bytes(plan, path)  # raises before anything is set aside
    reason = _loss(old, plan) if old else None
    if old and reason:
        _set_aside(path, plan_folder.stem_of(old), reason)
    elif not old and _has_content(path):
        _set_aside(path, "damaged", "is damaged")
    write_plan(plan, path)


def _set_aside(path: StrPath, stem: str, reason: str) -> None:
    folder = plan_folder.made(Path(os.path.realpath(path)).parent / REPLACED_FOLDER)
    copy = plan_folder.free_path(folder, stem)
    write_atomically(copy, read_bytes(path, "plan"), "plan")
    warn(f"the earlier {describe(path, 'plan')} {reason}, so it is kept as {str(copy)!r}")


def _loss(old: PlanContents, new: PlanContents) -> str | None:
    """Why the new plan cannot stand in for the old one, if so."""
    if not ModelIdentity.of(new).owns(old):
        return "is another model's"
    pins = {key for layer in new.layers if layer.pinned for key in _pin_keys(layer)}
    if any(layer.pinned and pins.isdisjoint(_pin_keys(layer)) for layer in old.layers):
        return "has a pin that the new one lacks"
    other = _other_conditions(old, new)
    if other and is_measured(old.layers):
        return f"was measured for {other}"
    if narrowings_of(old) and _time_ms(old) < _time_ms(new):  # a tuning cannot race another's types and scales
        return "was faster when it was timed"
    for size, layers in sections(old):
        if not is_measured(layers):
            continue
        successors = [
            ours for new_size, ours in sections(new) if not size or (new_size and new_size.inputs == size.inputs)
        ]
        successor = successors[0] if successors else ()
        shapes = {layer.shape for layer in without_stale_phases(layers, named(successor))}
        if not successors or not shapes <= {layer.shape for layer in successor}:
            return "was measured at another size"
        if old.partial:  # what it lacks was never measured
            names = {layer.name for layer in layers if layer.shape in shapes}
            successor = tuple(layer for layer in successor if layer.name in names and layer.shape in shapes)
        if _predicted(successor) > _predicted(layers):
            return "was measured where the new one is predicted"
    return None


def _time_ms(plan: PlanContents) -> float:
    return sum(rounded(size.time_ms, SIGNIFICANT_DIGITS) or math.inf for size in plan.sizes)


def _pin_keys(layer: PlanLayer) -> list[object]:
    """A pin follows its layer's name to other sizes, and in a list its shape."""
    return [(layer.name, layer.algorithm), (layer.shape, layer.algorithm)]


def _predicted(layers: Sequence[PlanLayer]) -> int:
    return sum(layer.time_source == "predicted" for layer in layers)


def _other_conditions(old: PlanContents, new: PlanContents) -> str | None:
    """What keeps the figures of two plans of one model from comparing."""
    differences = {
        "another machine": not new.machine.is_same_as(old.machine),
        "another thread count": old.threads != new.threads,
        "another objective": (old.objective, old.max_latency_ms) != (new.objective, new.max_latency_ms),
        "other algorithms": old.algorithms != new.algorithms,
        "another error bound or other weights": _precision_aim(old) != _precision_aim(new),
    }
    return next((what for what, differs in differences.items() if differs), None)


def _precision_aim(plan: PlanContents) -> object:
    return plan.precision and (plan.precision.max_error, plan.precision.max_drop, plan.precision.weights)


def _with_other_sizes(plan: PlanContents, old: PlanContents) -> PlanContents:
    """Append the sizes that only the old plan has measured, if a plan can hold them all."""
    tuned = [size.inputs for size in plan.sizes]
    others = [
        (size, layers) for size, layers in sections(old) if size and size.inputs not in tuned and is_measured(layers)
    ]
    if any(size and size.ranges and is_measured(layers) for size, layers in sections(plan)):
        others = [(size, layers) for size, layers in others if not size.ranges]  # a Session uses only one range
    if not others:
        return plan
    sizes = (*plan.sizes, *(size for size, _ in others))
    layers = joined([layers for _, layers in (*sections(plan), *others)])
    if len(sizes) > limits.MAX_PLAN_SIZES or len(layers) > limits.MAX_PLAN_LAYERS:
        return plan
    return replace(plan, sizes=sizes, layers=layers, partial=plan.partial or old.partial)


def _with_unknown_keys(plan: PlanContents, old: PlanContents) -> PlanContents:
    """Carry what users and later releases have added over to the same layers and sizes."""
    by_layer = {(layer.name, layer.shape): layer.unknown for layer in old.layers if layer.unknown}
    by_size = {frozenset(size.inputs.items()): size.unknown for size in old.sizes}
    layers = (
        replace(each, unknown={**by_layer.get((each.name, each.shape), {}), **each.unknown}) for each in plan.layers
    )
    sizes = (
        replace(each, unknown={**by_size.get(frozenset(each.inputs.items()), {}), **each.unknown})
        for each in plan.sizes
    )
    return replace(
        plan,
        layers=tuple(layers),
        sizes=tuple(sizes),
        unknown={**old.unknown, **plan.unknown},
        machine_unknown=old.machine_unknown if old.machine == plan.machine else plan.machine_unknown,
    )
