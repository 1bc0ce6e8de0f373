"""Fitting a plan to the layers that are about to run. Whatever does not fit is reported, never used in silence."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum

from autotune.core.machine import Machine
from autotune.core.problem import Assignment, Config, FusedGroup, SizedProblem, units
from autotune.costmodel.candidates import legal_part
from autotune.costmodel.defaults import default_config, fuses_by_default
from autotune.errors import AutotuneError, report_misfit
from autotune.graph.ops import NamedProduct
from autotune.jit.host import Host
from autotune.jit.target import Target
from autotune.kernels.registry import defaults, mixes_windows, product_config, schedule
from autotune.plan.index import NamedProblem, PlanIndex
from autotune.plan.pins import capped, pins_of
from autotune.plan.values import PlanContents, PlanLayer

_log = logging.getLogger(__name__)


class _Misfit(Enum):
    """Why some layers do not run just as the plan says, in the words of the warning."""

    ABSENT = "are not in it, and use defaults"
    UNFUSED = "cannot run fused as it says, and use defaults"
    ILLEGAL_KNOBS = "have knobs that cannot run, and use defaults for those"
    ILLEGAL_ALGORITHM = "have an algorithm that cannot run, and use the default one"
    OTHER_SIZE = "were tuned at another size, and borrow the nearest"
    MISSING_KNOB = "lack a knob that this release has, and use its default"


_Misfits = dict[_Misfit, str]  # of one layer or fused group, each with its particulars


class PlanMatcher:
    """Chooses each layer's configuration: the plan's where it fits this host, and otherwise the default."""

    def __init__(
        self, plan: PlanContents | None, threads: int, target: Target, machine: Machine, is_strict: bool = False
    ) -> None:
        self.threads = threads
        self._is_strict = is_strict
        self.algorithms = plan.algorithms if plan else None  # they hold on any CPU
        self._host = Host(target, machine)
        if plan and not self._host.has_cpu_of(plan.machine):
            differences = "; ".join(self._host.differences_from(plan.machine))
            message = f"the plan was made on another CPU ({differences}): using defaults. Run tune-network here"
            report_misfit(message, is_strict)
            plan = None
        self._plan = plan
        self._index = PlanIndex(plan or PlanContents(machine, layers=()))

    def default(self, problem: SizedProblem, is_product: bool = False) -> Config:
        """The choice with no plan."""
        if is_product:
            return product_config(problem, self.threads, self._host.target)
        return self._default_on(self.threads, problem)

    def fuses(self, members: Sequence[SizedProblem]) -> bool:
        """Whether these layers run as one by default."""
        return fuses_by_default(members, self.threads, self._host.target, self._host.machine, self.algorithms)

    def choose(
        self, layers: Sequence[NamedProblem], chains: Sequence[FusedGroup] = (), *, expects_other_sizes: bool = False
    ) -> Assignment:
        """Choose for a model's layers, or for any contiguous part of them, and warn of what does not fit.

        `chains` are the layers that could be fused. With `expects_other_sizes`, an entry that was tuned at another
        size fits.
        """
        assignment, misfits = self._assignment(layers, chains)
        if expects_other_sizes:
            misfits.pop(_Misfit.OTHER_SIZE, None)
        if misfits and self._plan:
            parts = "; ".join(
                f"{len(found)} of {len(layers)} layers {misfit.value}, such as {found[0]}"
                for misfit, found in misfits.items()
            )
            message = f"the plan does not fit: {parts}. Run tune-network on this model at this input size"
            report_misfit(message, self._is_strict)
        return assignment

    def fitted(self, layers: Sequence[NamedProblem], chains: Sequence[FusedGroup]) -> Assignment:
        """What `choose` gives, with no warning."""
        assignment, _ = self._assignment(layers, chains)
        return assignment

    def localised(self, layers: Sequence[NamedProblem], assignment: Assignment) -> Assignment:
        """Replace each algorithm that mixes windows with a local one, on no more threads."""
        local = dict(assignment)
        for group, config in assignment.items():
            if mixes_windows(_joined(layers, group), config):
                local[group] = self._default_on(config.threads, replace(_joined(layers, group), numerics="local"))
        return local

    def exactly(
        self, layers: Sequence[NamedProblem], chains: Sequence[FusedGroup]
    ) -> tuple[Assignment, dict[int, PlanLayer]] | None:
        """The plan's choices, and its entries by their layers' places, if it was made for just these layers.

        All of them must run as it says. Those that a partial plan lacks get their defaults.
        """
        entries = {place: entry for place, entry in enumerate(self._index.tuned_as(layers)) if entry}
        problems = [problem for _, problem in layers]
        if not entries or any(entry.problem != problems[place].as_stored for place, entry in entries.items()):
            return None
        assignment, misfits = self._assignment(layers, chains)
        is_as_said = all(
            entries[place].config == config
            for group, config in assignment.items()
            for place in group
            if place in entries
        )
        if not is_as_said or misfits.keys() - {_Misfit.MISSING_KNOB}:
            return None
        # The graph knows each layer's numerics, which a plan of format 1 does not record.
        return assignment, {
            place: replace(entry, numerics=problems[place].numerics) for place, entry in entries.items()
        }

    def pins(self, layers: Sequence[NamedProblem], chains: Sequence[FusedGroup]) -> Assignment:
        """The choices that a user has forced on these layers."""
        return pins_of(self._plan, layers, chains, self.threads, self._host.target)

    def _default_on(self, threads: int, problem: SizedProblem) -> Config:
        return default_config(problem, threads, self._host.target, self._host.machine, self.algorithms)

    def _assignment(
        self, layers: Sequence[NamedProblem], chains: Sequence[FusedGroup]
    ) -> tuple[Assignment, dict[_Misfit, list[str]]]:
        """Choose for every layer, and list those that have each kind of misfit."""
        entries = self._index.entries_for(layers)
        may_lack = self._index.may_lack(layers)
        pins = self.pins(layers, chains)
        fused = [chain for chain in chains if self._is_fused(chain, layers, entries, pins)]
        assignment: dict[FusedGroup, Config] = {}
        misfits: dict[_Misfit, list[str]] = {}
        for group in units(len(layers), fused):
            entry = entries[group[0]] if len(group) == 1 else self._fused_entry(group, layers, entries)
            config, found = self._fit(_joined(layers, group), entry, isinstance(layers[group[0]], NamedProduct))
            if may_lack[group[0]]:
                found.pop(_Misfit.ABSENT, None)
            assignment[group] = pins.get(group, config)
            names = [layers[place][0] for place in group]
            _log.debug("%r runs as %s: %s", names, assignment[group], [each.name for each in found] or "as planned")
            for misfit, particulars in found.items():
                misfits.setdefault(misfit, []).extend(f"{name!r} ({particulars})" for name in names)
        return assignment, misfits

    def _is_fused(
        self, chain: FusedGroup, layers: Sequence[NamedProblem], entries: Sequence[PlanLayer | None], pins: Assignment
    ) -> bool:
        """Whether a chain runs as one. Pins decide first, then the plan's groups, then the default."""
        if chain in pins:
            return True
        if any((place,) in pins for place in chain):
            return False
        members = [layers[place][1] for place in chain]
        if not any(entries[place] for place in chain):
            return self.fuses(members)
        entry = self._fused_entry(chain, layers, entries)
        if entry is None:
            return False
        config = legal_part(SizedProblem.joining(members), capped(entry, self.threads), self._host.target)
        return config is not None or self.fuses(members)

    def _fused_entry(
        self, chain: FusedGroup, layers: Sequence[NamedProblem], entries: Sequence[PlanLayer | None]
    ) -> PlanLayer | None:
        """The first entry of the plan's group for a chain, if it fuses just those layers and agrees on how."""
        problems = [layers[place][1].size_free.bare for place in chain]
        for position, place in enumerate(chain):
            entry = entries[place]
            group = self._index.group_of(entry) if entry else []
            is_same_chain = [each.problem.size_free.bare for each in group] == problems and group[position] is entry
            if is_same_chain and len({each.config for each in group}) == 1:
                return group[0]
        return None

    def _fit(self, problem: SizedProblem, entry: PlanLayer | None, is_product: bool) -> tuple[Config, _Misfits]:
        """As much of the entry's choice as can run this problem, and what does not fit."""
        if entry is None:
            return self.default(problem, is_product), {_Misfit.ABSENT: problem.shape_text}
        if len(problem.chain) < len(self._index.group_of(entry)):
            return self.default(problem, is_product), {_Misfit.UNFUSED: f"group {entry.group}"}
        target = self._host.target
        config = capped(entry, self.threads)
        try:
            schedule(problem, config, target)
        except AutotuneError as error:
            kept = legal_part(problem, config, target)
            if kept:
                return kept, {_Misfit.ILLEGAL_KNOBS: str(error)}
            usual = self.default(problem, is_product)
            on_its_threads = legal_part(problem, replace(usual, threads=config.threads), target)
            return on_its_threads or usual, {_Misfit.ILLEGAL_ALGORITHM: str(error)}
        if entry.shape != problem.shape:
            return config, {_Misfit.OTHER_SIZE: f"{problem.shape}, tuned as {entry.shape}"}
        # The tuner names every knob. A user who writes or pins a choice may leave some open on purpose.
        is_tuned = config.knobs and entry.time_source == "measured" and not entry.pinned
        missing = defaults(config.algorithm, problem, config.threads, target).keys() - config.params.keys()
        if is_tuned and missing:
            return config, {_Misfit.MISSING_KNOB: f"{config.algorithm}'s {min(missing)}"}
        return config, {}


def _joined(layers: Sequence[NamedProblem], group: FusedGroup) -> SizedProblem:
    return SizedProblem.joining([layers[place][1] for place in group])
