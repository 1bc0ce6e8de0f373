"""One tuning run, from a workload to a plan."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from autotune import folders
from autotune.energy import estimate as energy
from autotune.engine import limits
from autotune.engine.team import Team
from autotune.errors import AutotuneError, warn
from autotune.jit.cache import CodeCache
from autotune.plan import Plan, PlanLayer, TunedSize
from autotune.predict.choices import Chooser
from autotune.predict.hardware import Hardware
from autotune.problem import Config, Lineup, Problem, Unit
from autotune.store import Store
from autotune.tuning.bench import Bench
from autotune.tuning.entries import Figures, entries, joined
from autotune.tuning.existing import Existing, existing_choices
from autotune.tuning.finals import Finals, Proof, Verdict
from autotune.tuning.load import LoadWatch
from autotune.tuning.rounds import Rounds
from autotune.tuning.search import Setting
from autotune.tuning.selection import FINALISTS, Selection
from autotune.tuning.timing import Timing
from autotune.tuning.track import Track
from autotune.tuning.workers import Workers
from autotune.tuning.workload import Section, Workload

_FINALS_SHARE = 0.4  # of the budget
_NOTABLE_SHARE = 0.05


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    verdicts: list[Verdict | None]  # for each of the plan's sizes
    measured: int
    reused: int
    failed: int
    ended_early: bool
    numpy_shares: dict[str, float]  # of the network's time, for the operators that take a notable part of it


class Tuner:
    def __init__(
        self, workload: Workload, setting: Setting, store: Store, existing: Plan | None, progress: Callable[[str], None]
    ) -> None:
        self._workload, self._setting, self._store, self._progress = workload, setting, store, progress
        self._machine, self._threads = setting.hardware.machine, setting.space.thread_counts[-1]
        self._sections = workload.sections
        self._existing = [existing_choices(existing, section, setting) for section in self._sections]
        self._proofs: dict[int, Proof] = {}
        self._ended_early = False

    def predict(self) -> Outcome:
        """From stored rows and the cost model alone."""
        self._begin()
        return self._outcome(is_timed=False)

    def run(self, deadline: float, exhaustive: bool) -> Outcome:
        setting = self._setting
        workers = Workers(CodeCache(setting.space.target, folders.code_cache()), self._machine.cores)
        team = Team(workers.cache)
        try:
            watch = LoadWatch(self._threads, team, workers.cache)
            watch.look()
            measured = self._store.add_limits(self._machine, limits.measure(self._machine, team, workers.cache))
            self._setting = replace(setting, hardware=Hardware.of(self._machine, setting.space.target, measured))
            self._begin()

            def tick(doing: str) -> None:
                watch.look()
                self._progress(doing)

            self._search_and_prove(workers, team, deadline, exhaustive, tick)
        finally:
            team.close()
        searches = [search for problem, search in self._rounds.searches.items() if len(problem.chain) == 1]
        if unmeasured := sum(not search.is_measured for search in searches):
            warn(
                f"the budget ran out with {unmeasured} of the {len(searches)} shapes still untuned: "
                "run again, or give a larger budget"
            )
        elif exhaustive and not self._ended_early:
            warn("the budget ran out before every candidate was measured: run again to go on")
        return self._outcome(is_timed=True)

    def _begin(self) -> None:
        self._rounds = Rounds([each for s in self._sections for each in s.contests], self._setting, self._store)
        self._selection = Selection(self._rounds.searches, self._setting)
        for search in self._rounds.searches.values():
            search.ranking()  # raises if the space leaves the problem nothing
        for name in sorted(self._setting.space.overridden):
            searches = self._rounds.searches.values()
            if shapes := [s.problem.shape_text for s in searches if name in s.algorithms and s.lacks(name)]:
                warn(
                    f"no combination in {name}'s search space is legal for {len(shapes)} of the shapes, "
                    f"such as {shapes[0]}, so it is not tried there: add smaller tiles"
                )

    def _search_and_prove(
        self, workers: Workers, team: Team, deadline: float, exhaustive: bool, tick: Callable[[str], None]
    ) -> None:
        self._progress("compiling")
        workers.start()
        start, seed = time.perf_counter(), self._setting.seed
        tracks = [Track(graph, self._threads, workers, team, seed) for graph in self._workload.graphs]
        defaults = list(map(self._first_run, tracks, self._sections))
        # What building a program and timing it three times takes. The finals do that at least once more.
        setup = time.perf_counter() - start
        run_seconds = sum(timing.total_ms for timing in defaults if timing) / 1e3
        wanted = (FINALISTS + 1) * setup + 1000 * run_seconds
        reserve = max(min(wanted, _FINALS_SHARE * (deadline - start)), 0.7 * setup + 8 * run_seconds)
        weight_floats = sum(problem.shape.weight_count for _, problem in self._workload.layers)
        self._ended_early = self._rounds.run(
            Bench(workers, team, weight_floats * 3 // 2, seed),
            deadline - reserve * any(defaults),
            lambda: tick(f"{self._rounds.measured} trials"),
            "exhausted" if exhaustive else "early",
        )
        self._rounds.finish()
        for index, (track, default) in enumerate(zip(tracks, defaults, strict=True)):
            if default:
                now, existing = time.perf_counter(), self._existing[index]
                until = now + min((deadline - now) / (len(tracks) - index), 2 * wanted + 1)
                section, objective = self._sections[index], self._setting.objective
                finals = Finals(section, track, self._selection, objective, lambda: tick("timing the network"))
                self._proofs[index] = finals.prove(default, existing.lineup if existing else None, until)
                track.keep([])

    def _first_run(self, track: Track, section: Section) -> Timing | None:
        chooser = Chooser(None, self._threads, self._setting.space.target, self._machine)
        try:
            return track.race([chooser.choose(section.layers, section.chains)], 0, lambda: None)[0]
        except AutotuneError as error:
            warn(f"the network does not run on made-up inputs, so its layers are only timed alone: {error}")
            return None

    def _outcome(self, is_timed: bool) -> Outcome:
        listed, sizes, verdicts = [], [], []
        for index, (section, existing) in enumerate(zip(self._sections, self._existing, strict=True)):
            proof = self._proofs.get(index)
            lineup = proof.winner.lineup if proof else self._unraced(section, existing, is_timed)
            # An unchanged choice keeps its figures too, so that the file stays as it is.
            stays = existing if existing and existing.is_measured and lineup == existing.lineup else None
            listed.append(stays.layers if stays else self._entries(section, lineup, proof))
            if section.graph:
                sizes.append((stays and stays.size) or _size(section, proof))
                verdicts.append(proof.verdict if proof else None)
        objective, rounds = self._setting.objective.name, self._rounds
        plan = Plan(self._machine, joined(listed), self._workload.label, objective, self._threads, tuple(sizes))
        counts = rounds.measured, rounds.reused, rounds.failed
        return Outcome(plan, verdicts, *counts, self._ended_early, _numpy_shares(list(self._proofs.values())))

    def _unraced(self, section: Section, existing: Existing | None, is_timed: bool) -> Lineup:
        if not existing or not existing.is_measured:
            return self._selection.lineup(section, 0)
        if not is_timed and section.graph and self._selection.allows(section, existing.lineup.items()):
            warn(
                "the existing plan was measured and stays, as a budget of 0 cannot race it: write elsewhere to compare"
            )
            return existing.lineup
        return self._selection.without_a_race(section, existing.lineup)

    def _entries(self, section: Section, lineup: Lineup, proof: Proof | None) -> list[PlanLayer]:
        alone = functools.cache(self._figures)

        def figures(unit: Unit) -> Figures:
            found = alone(section.problem(unit), lineup[unit])
            if proof:
                return found._replace(time_ms=float(np.median(proof.winner.of([unit]))), source="measured")
            return found

        return entries(section.layers, lineup, figures)

    def _figures(self, problem: Problem, config: Config) -> Figures:
        search = self._rounds.searches[problem]
        ours, ranking = search.appraise(config), [row for row in search.ranking() if row.is_measured]
        best = {row.candidate.config.algorithm: row.log_cost for row in reversed(ranking)}
        figures, cost = (
            Figures(ours.time_ms, "measured" if ours.is_measured else "predicted"),
            best.pop(config.algorithm, None),
        )
        if cost is None or not best:
            return figures
        rival = min(best, key=best.__getitem__)
        return figures._replace(runner_up=rival, margin=math.expm1(best[rival] - cost))


def _size(section: Section, proof: Proof | None) -> TunedSize:
    assert section.graph
    if not proof:
        return TunedSize(section.graph.shapes, None, None, None, None)
    total = proof.winner.total_ms
    default_ms = total * float(np.median(proof.default.totals_ms / proof.winner.totals_ms))
    spent = energy.energy_mj(total, proof.winner.threads)
    return TunedSize(section.graph.shapes, total, default_ms, spent, energy.SOURCE, *proof.over_default[:3])


def _numpy_shares(proofs: Sequence[Proof]) -> dict[str, float]:
    notable: dict[str, float] = {}
    for winner in (proof.winner for proof in proofs):
        shares: dict[str, float] = {}
        for part, time_ms in zip(winner.parts, np.median(winner.parts_ms, axis=0), strict=True):
            if part.kind == "numpy":
                shares[part.op_type] = shares.get(part.op_type, 0) + time_ms / winner.total_ms
        notable |= {op_type: share for op_type, share in shares.items() if share > _NOTABLE_SHARE}
    return notable
