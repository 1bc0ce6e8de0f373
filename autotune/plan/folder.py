"""A folder with a plan for each kind of machine, so that one image serves a mixed fleet."""

import itertools
import os
import re
from collections.abc import Sequence, Set
from contextlib import suppress
from pathlib import Path

from autotune.core.machine import Machine
from autotune.core.problem import Problem
from autotune.errors import AutotuneError, report_misfit, warn
from autotune.files.access import StrPath, describe
from autotune.jit.host import Host
from autotune.plan.file_format import read_plan
from autotune.plan.identity import ModelIdentity
from autotune.plan.values import PlanContents, is_measured

_Plans = dict[Path, PlanContents]

_WHAT = "plan folder"
# Characters of each part of a file's name, which may have 255 in all.
_LONGEST_MODEL = 100
_LONGEST_CPU = 50


def is_folder(path: object) -> bool:
    """Whether the path names a folder. One that is still to be made ends with a slash."""
    return isinstance(path, str | os.PathLike) and (os.path.isdir(path) or os.fspath(path).endswith(os.sep))


def made(folder: StrPath) -> Path:
    """The folder, which is created if need be."""
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise AutotuneError(f"{describe(folder, _WHAT)} cannot be made ({cause}): choose another path") from None
    return Path(folder)


def place_in(folder: StrPath, plan: PlanContents) -> Path:
    """The file that holds this model's plan for this machine and thread count, or else a new one."""
    ours = _of_model(folder, ModelIdentity.of(plan))
    places = [path for path, old in ours.items() if plan.machine.is_same_as(old.machine) and not _both_serve(old, plan)]
    if places:
        return min(places, key=lambda path: ours[path].threads != plan.threads)
    return free_path(folder, stem_of(plan))


def stem_of(plan: PlanContents) -> str:
    """The start of a name for the plan's file."""
    machine = plan.machine
    model = Path(plan.model).stem[:_LONGEST_MODEL] or "model"
    cpu = f"{machine.microarchitecture}-{machine.isa}"[:_LONGEST_CPU]
    return ".".join(re.sub(r"[^A-Za-z0-9_-]", "_", word) for word in (model, cpu, machine.fingerprint))


def free_path(folder: StrPath, stem: str) -> Path:
    """A plan's name that nothing in the folder has."""
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    paths = (Path(folder, f"{stem}{ending}.plan.json") for ending in endings)
    return next(path for path in paths if not os.path.lexists(path))


def earlier_in(folder: StrPath, machine: Machine, model: ModelIdentity, threads: int) -> PlanContents | None:
    """The plan that tuning into the folder starts from: this model's, from the most like machine and thread count."""
    plans = _of_model(folder, model).values() if os.path.isdir(folder) else ()
    ours = (plan for plan in plans if not machine.cpu_differences(plan.machine))
    return min(ours, key=lambda plan: _distance(plan, machine, threads), default=None)


def found_in(
    folder: StrPath, machine: Machine, model: str | None = None, digest: str | None = None, threads: int | None = None
) -> Path | None:
    """The plan that suits this machine and thread limit best, or None if there is none. Files may have any names.

    A model's own plans have its `digest`, or else no digest and its file's name, `model`. If it has none, the folder's
    only model stands in for it.
    """
    return _best(folder, _plans(folder), machine, model, digest, threads)


def own_in(folder: StrPath, machine: Machine, model: str, digest: str, threads: int | None) -> Path | None:
    """The best of the model's own plans, in a folder that all of a program's models share. No other stands in.

    It warns only if the model has plans there, and all are for other CPUs.
    """
    own = _own(_plans(folder), model, digest)
    found = _best(folder, own, machine, model, digest, threads)
    if own and not found:
        warn(f"{none_fits(folder, machine)} among those of {model!r}: using defaults. Run tune-network here")
    return found


def covering_in(folder: StrPath, machine: Machine, problems: Set[Problem], threads: int | None) -> Path | None:
    """The best of this CPU's plans that have all these problems, for a model that has no digest in common with any."""
    plans = {
        path: plan
        for path, plan in _plans(folder).items()
        if not machine.cpu_differences(plan.machine)
        and problems <= {each.problem.size_free.bare for each in plan.layers}
    }
    return min(
        plans, key=lambda path: (len(plans[path].layers), _distance(plans[path], machine, threads)), default=None
    )


def all_in(folder: StrPath, model: str, digest: str, threads: int | None, is_strict: bool) -> list[Path]:
    """The plan that each of the folder's kinds of machine would take for a model.

    A machine whose only plan is for an earlier model of this name is a misfit.
    """
    plans = _plans(folder)
    found = {plan.machine: _best(folder, plans, plan.machine, model, digest, threads) for plan in plans.values()}
    for machine in dict.fromkeys(plan.machine for plan in plans.values() if plan.model == model):
        if found[machine] is None:
            stale = f"{describe(folder, _WHAT)} has only a plan of an earlier {model!r} for {machine.cpu!r}"
            report_misfit(f"{stale}: run tune-network there", is_strict)
    return list(dict.fromkeys(filter(None, found.values())))


def _own(plans: _Plans, model: str | None, digest: str) -> _Plans:
    """Those with the model's digest, or else with no digest and its file's name."""
    return {
        path: plan for path, plan in plans.items() if (plan.digest == digest if plan.digest else plan.model == model)
    }


def _best(
    folder: StrPath, plans: _Plans, machine: Machine, model: str | None, digest: str | None, threads: int | None
) -> Path | None:
    by_digest = {path: plan for path, plan in plans.items() if digest and plan.digest == digest}
    by_name = {path: plan for path, plan in plans.items() if plan.model == model}
    own = _own(plans, model, digest) if digest else {}
    plans = {
        path: plan for path, plan in (own or by_name or plans).items() if not machine.cpu_differences(plan.machine)
    }
    if not own and _are_of_several_models(list(plans.values())):
        if digest and all(plan.digest for plan in plans.values()):
            return None
        names = ", ".join(map(repr, sorted({plan.model for plan in plans.values()})))
        raise AutotuneError(
            f"{describe(folder, _WHAT)} has plans of several models for this CPU ({names}): "
            "give one of its files, or keep a folder for each model"
        )
    surest = [plan for path, plan in plans.items() if path in by_digest]
    if surest:
        # A plan with no digest may be a namesake's.
        plans = {path: plan for path, plan in plans.items() if ModelIdentity.of(surest[0]).owns(plan)}
    return min(plans, key=lambda path: (path not in by_name, _distance(plans[path], machine, threads)), default=None)


def none_fits(folder: StrPath, machine: Machine) -> str:
    return f"{describe(folder, _WHAT)} has no plan for this CPU ({machine.cpu}, {machine.isa})"


def plan_file(path: StrPath) -> StrPath:
    """`path` itself, unless it is a folder: then this machine's plan in it."""
    if not is_folder(path):
        return path
    machine = Host.detect().machine
    found = found_in(path, machine)
    if found:
        return found
    raise AutotuneError(f"{none_fits(path, machine)}: run tune-network here, or give one of its files")


def _both_serve(old: PlanContents, new: PlanContents) -> bool:
    """Whether a machine has a use for both. Only a plan for time records the thread limit that it was given."""
    return old.threads != new.threads and old.objective == new.objective == "time" and is_measured(old.layers)


def _are_of_several_models(plans: Sequence[PlanContents]) -> bool:
    return any(plan.model != plans[0].model or not ModelIdentity.of(plans[0]).owns(plan) for plan in plans[1:])


def _distance(plan: PlanContents, machine: Machine, threads: int | None) -> tuple[object, ...]:
    """A sort key that puts first the plan that suits this machine and thread limit best."""
    theirs = plan.machine
    limit = min(threads or machine.cores, machine.cores)
    excess = plan.threads > limit, abs(plan.threads - limit)
    return not machine.is_same_as(theirs), not machine.has_cores_of(theirs), *excess, theirs.l2_kb != machine.l2_kb


def _of_model(folder: StrPath, model: ModelIdentity) -> _Plans:
    plans = {}
    for path in _files(folder):
        with suppress(AutotuneError):
            plans[path] = read_plan(path)
    return {path: plan for path, plan in plans.items() if plan.model == model.label and model.owns(plan)}


def _plans(folder: StrPath) -> _Plans:
    """Load the folder's plans. One machine's damaged or newer plan must not stop the others."""
    plans = {}
    faults = []
    for path in _files(folder):
        try:
            plans[path] = read_plan(path)
        except AutotuneError as error:
            if path.name.endswith(".plan.json"):
                faults.append(error)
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
