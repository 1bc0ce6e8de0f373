"""A folder with a plan for each kind of machine, so that one image serves a mixed fleet."""

import itertools
import os
import re
from contextlib import suppress
from pathlib import Path

from autotune.errors import AutotuneError, warn
from autotune.files import StrPath, describe
from autotune.machine import Machine
from autotune.plan import Plan

_WHAT = "plan folder"


def is_folder(path: object) -> bool:
    """One that is still to be made ends with a slash."""
    return isinstance(path, str | os.PathLike) and (os.path.isdir(path) or os.fspath(path).endswith(os.sep))


def place_in(folder: StrPath, machine: Machine, model: str) -> Path:
    """Where this machine's plan for `model` is, or is to go. The folder is made if need be."""
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise AutotuneError(f"{describe(folder, _WHAT)} cannot be made ({cause}): choose another path") from None
    for path, plan in (others := _readable(folder)).items():
        if (plan.machine, plan.model) == (machine, model):
            return path
    words = Path(model).stem[:100] or "model", f"{machine.microarchitecture}-{machine.isa}"[:50], machine.fingerprint
    stem = ".".join(re.sub(r"[^A-Za-z0-9_-]", "_", word) for word in words)
    paths = (Path(folder, f"{stem}{f'-{number}' * (number > 1)}.plan.json") for number in itertools.count(1))
    return next(path for path in paths if path not in others)


def earlier_in(folder: StrPath, machine: Machine, model: str) -> Plan | None:
    """The plan that tuning into the folder starts from: this model's, from the most like machine."""
    plans = _readable(folder).values() if os.path.isdir(folder) else ()
    ours = (plan for plan in plans if plan.model == model and not machine.cpu_differences(plan.machine))
    return min(ours, key=lambda plan: _distance(plan, machine), default=None)


def found_in(folder: StrPath, machine: Machine, model: str | None = None) -> Path | None:
    """The plan that suits this machine best, or None if they are all for other CPUs. Files may have any names."""
    plans = _plans(folder)
    if any(plan.model == model for plan in plans.values()):
        plans = {path: plan for path, plan in plans.items() if plan.model == model}
    plans = {path: plan for path, plan in plans.items() if not machine.cpu_differences(plan.machine)}
    if len(models := sorted({plan.model for plan in plans.values()})) > 1:
        raise AutotuneError(
            f"{describe(folder, _WHAT)} has plans of several models for this CPU ({', '.join(map(repr, models))}): "
            "give one of its files, or keep a folder for each model"
        )
    return min(plans, key=lambda path: _distance(plans[path], machine), default=None)


def none_fits(folder: StrPath, machine: Machine) -> str:
    return f"{describe(folder, _WHAT)} has no plan for this CPU ({machine.cpu}, {machine.isa})"


def plan_file(path: StrPath) -> StrPath:
    """`path` itself, unless it is a folder: then this machine's plan in it."""
    if not is_folder(path):
        return path
    from autotune.engine.system import this_machine
    from autotune.jit.target import host_target

    if found := found_in(path, machine := this_machine(host_target())):
        return found
    raise AutotuneError(f"{none_fits(path, machine)}: run tune-network here, or give one of its files")


def _distance(plan: Plan, machine: Machine) -> tuple[object, ...]:
    theirs = plan.machine
    threads = plan.threads > machine.cores, abs(plan.threads - machine.cores)
    return theirs != machine, theirs.core_type != machine.core_type, *threads, theirs.l2_kb != machine.l2_kb


def _readable(folder: StrPath) -> dict[Path, Plan]:
    plans = {}
    for path in _files(folder):
        with suppress(AutotuneError):
            plans[path] = Plan.load(path)
    return plans


def _plans(folder: StrPath) -> dict[Path, Plan]:
    """One machine's damaged or newer plan must not stop the others."""
    plans, faults = {}, []
    for path in _files(folder):
        try:
            plans[path] = Plan.load(path)
        except AutotuneError as error:
            faults += [error] * path.name.endswith(".plan.json")
    if not plans:
        raise faults[0] if faults else AutotuneError(f"{describe(folder, _WHAT)} holds no plan: check the path")
    for fault in faults:
        warn(f"a plan is passed over: {fault}")
    return plans


def _files(folder: StrPath) -> list[Path]:
    try:
        found = (path for path in Path(folder).iterdir() if path.suffix == ".json" and not path.name.startswith("."))
        return sorted(path for path in found if path.is_file())
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise AutotuneError(f"{describe(folder, _WHAT)} cannot be read ({cause}): check the path") from None
