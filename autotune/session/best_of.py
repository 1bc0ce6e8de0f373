"""Tuning while serving: a live race for each of a few input sizes, and the plan that they come to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.costmodel.hardware import Hardware
from autotune.plan.plan import Plan, PlanLayer, TunedSize, joined, sections
from autotune.runtime.regions import Runner, Variant, Workspace
from autotune.runtime.signatures import Signature
from autotune.session.loaded_model import LoadedModel
from autotune.session.model_code import BUILDING, ModelCode
from autotune.tuning.online.race import Leaders, LiveRace

# A race holds four programs until its size has run often enough, and a server may see each size only once.
_MOST_RACES = 2
_MOST_SIZES = 8
_PATIENCE = 200  # calls


@dataclass
class _Racing:
    race: LiveRace
    variant: Variant
    last_call: int


def _later_entries(plan: Plan, size: TunedSize, raced: Sequence[PlanLayer]) -> list[PlanLayer]:
    """The plan's entries at this size for the regions after the first, whose layers are not raced."""
    if plan.partial and not plan.digest:  # it is of format 1, which has none
        return []
    names = {entry.name for entry in raced}
    same_size = (entries for own, entries in sections(plan) if own and own.inputs == size.inputs)
    return [entry for entries in same_size for entry in entries[len(raced) :] if entry.name not in names]


class BestOf(ModelCode):
    """The layers of the model's first region take turns among their candidates. Other sizes run as they would."""

    takes_one_call = True

    def __init__(self, loaded_model: LoadedModel) -> None:
        super().__init__(loaded_model)
        self.is_settled = False  # for the size that was asked for last
        self._racing: dict[Signature, _Racing] = {}
        self._winners: dict[Signature, Leaders] = {}
        self._calls = 0

    def plan(self) -> Plan:
        """It keeps what the Session's own plan has for sizes that were not raced."""
        loaded_model = self.loaded_model
        standings = [*self._winners.values(), *(each.race.standing() for each in self._racing.values())]
        by_shapes = {tuple(each.size.inputs.items()): each for each in standings}
        parts = [(each.size, each.layers) for each in by_shapes.values()]
        old = loaded_model.plan
        is_partial = False
        if old and loaded_model.host.has_cpu_of(old.machine):
            is_partial = old.partial
            raced = [size.inputs for size, _ in parts]
            parts = [(size, [*layers, *_later_entries(old, size, layers)]) for size, layers in parts]
            parts += [(size, list(layers)) for size, layers in sections(old) if size and size.inputs not in raced]
        return Plan(
            loaded_model.host.machine,
            joined([layers for _, layers in parts]),
            loaded_model.model.label,
            threads=loaded_model.threads,
            sizes=tuple(size for size, _ in parts),
            cpus=loaded_model.cpus,
            digest=loaded_model.model.digest,
            algorithms=loaded_model.matcher.algorithms,
            partial=is_partial,
            precision=loaded_model.precision,
            unknown=old.unknown if old else {},
        )

    def run(self, feed: Mapping[str, Any], workspace: Workspace) -> dict[str, Any]:
        signature = self._usual.signature(feed)
        racing = self._racing_at(signature, workspace)
        if racing is None:
            return super().run(feed, workspace)
        runs = racing.race.runs
        outputs = super().run(feed, workspace)
        if racing.race.runs == runs:  # local code answered, and a race on such feeds would never end
            racing.variant.run(racing.race, feed, workspace)
        if racing.race.is_over:
            del racing  # the losers' weights go before the winners' are packed
            self._settle(signature, workspace)
        return outputs

    def _runner(self, signature: Signature, workspace: Workspace) -> tuple[Variant, Runner]:
        self._calls += 1
        racing = self._racing_at(signature, workspace)
        self.is_settled = racing is None
        if racing is None:
            return super()._runner(signature, workspace)
        racing.last_call = self._calls
        return racing.variant, racing.race

    def _racing_at(self, signature: Signature, workspace: Workspace) -> _Racing | None:
        """The race for these inputs. A new size gets one if there is room."""
        if signature not in self._racing and signature not in self._winners and self._make_room():
            with BUILDING:
                self._racing[signature] = self._begin(signature, workspace)
        return self._racing.get(signature)

    def _begin(self, signature: Signature, workspace: Workspace) -> _Racing:
        loaded_model = self.loaded_model
        variant, _ = self._usual.variant(signature, is_exact=True)
        graph = variant.executable.graph
        race = LiveRace(
            graph,
            variant.executable.assignment,
            loaded_model.matcher.pins(graph.problems, graph.chains),
            loaded_model.threads,
            Hardware.of(loaded_model.host.machine, loaded_model.host.target),
            loaded_model.matcher.algorithms,
            self._toolchain.cache(),
            workspace.thread_pool,
        )
        self._toolchain.mixes |= not race.is_local
        return _Racing(race, variant, self._calls)

    def _settle(self, signature: Signature, workspace: Workspace) -> None:
        with BUILDING:
            variant = self._racing[signature].variant
            leaders = self._racing[signature].race.standing()
            variant.executable = self.loaded_model.executable(variant.executable.graph, leaders.assignment)
            workspace.programs.pop(variant, None)  # from before there was room for its race
            self._winners[signature] = leaders
            self._tuned.add(signature)
            del self._racing[signature]
        self._runner(signature, workspace)

    def _make_room(self) -> bool:
        """A race gives way if its size has never come, or has not come for long."""
        for signature, racing in list(self._racing.items()):
            if not racing.race.runs or self._calls - racing.last_call > _PATIENCE:
                del self._racing[signature]
                if signature not in self._tuned:
                    self._usual.forget(racing.variant)
        return len(self._racing) < _MOST_RACES and len(self._racing) + len(self._winners) < _MOST_SIZES
