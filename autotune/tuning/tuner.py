"""One tuning run, from a workload to a plan."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from autotune import folders
from autotune.energy import estimate as energy
from autotune.engine.team import Team
from autotune.engine.weights import PackedWeights
from autotune.errors import AutotuneError, warn
from autotune.jit.cache import CodeCache
from autotune.machine import Machine
from autotune.plan import Plan, PlanLayer, TunedSize
from autotune.predict.choices import Chooser
from autotune.predict.space import Space
from autotune.problem import Config, Lineup, Unit
from autotune.store import Store
from autotune.tuning.bench import Bench
from autotune.tuning.finals import Timing, Track
from autotune.tuning.objective import OBJECTIVES, steady
from autotune.tuning.rounds import Rounds
from autotune.tuning.selection import FINALISTS, Selection
from autotune.tuning.workers import Workers
from autotune.tuning.workload import Section, Workload

_FINALS_SHARE = 0.3  # of the budget
_NOTABLE_SHARE = 0.05


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    measured: int
    reused: int
    failed: int
    numpy_shares: dict[str, float]  # of the network's time, for the operators that take a notable part of it


@dataclass(frozen=True)
class _Proof:
    """What a section's finals came to."""

    lineup: Lineup
    units_ms: dict[Unit, float]
    size: TunedSize


class Tuner:
    def __init__(
        self,
        workload: Workload,
        space: Space,
        machine: Machine,
        objective: str,
        store: Store,
        seed: int,
        progress: Callable[[str], None],
    ) -> None:
        self._workload, self._space, self._machine, self._objective = workload, space, machine, objective
        self._seed, self._progress = seed, progress
        self._chooser = Chooser(None, space.thread_counts[-1], space.target, machine)
        self._workers = Workers(CodeCache(space.target, folders.code_cache()), machine.cores)
        self._sections = workload.sections
        counts = Counter(problem for _, problem in workload.layers)
        counts.update(filter(space.takes_chain, (s.problem(chain) for s in self._sections for chain in s.chains)))
        self._rounds = Rounds(counts, space, machine, OBJECTIVES[objective], store, seed)
        self._selection = Selection(self._rounds.searches, self._chooser, space.is_narrowed)
        self._report_illegal_spaces()
        self._proofs: dict[int, _Proof] = {}
        self._numpy_shares: dict[str, float] = {}

    def run(self, deadline: float) -> None:
        team, weights = Team(self._workers.cache), PackedWeights()
        try:
            self._progress("compiling")
            self._workers.start()
            start = time.perf_counter()
            tracks = [Track(graph, self._chooser, self._workers, team, weights) for graph in self._workload.graphs]
            defaults = list(map(self._first_run, tracks, self._sections))
            # What building a program and timing it three times takes. The finals do that at least twice over.
            setup = time.perf_counter() - start
            run_seconds = sum(timing.total_ms for timing in defaults if timing) / 1e3
            wanted = (FINALISTS + 1) * setup + 500 * run_seconds
            reserve = max(min(wanted, _FINALS_SHARE * (deadline - start)), 0.7 * setup + 8 * run_seconds)
            weight_floats = sum(problem.shape.weight_count for _, problem in self._workload.layers)
            bench = Bench(self._workers, team, weight_floats * 3 // 2, self._seed)
            self._rounds.run(
                bench, deadline - reserve * any(defaults), lambda: self._progress(f"{self._rounds.measured} trials")
            )
            del bench
            for index, (track, default) in enumerate(zip(tracks, defaults, strict=True)):
                if default:
                    now = time.perf_counter()
                    until = now + (deadline - now) / (len(tracks) - index)
                    self._proofs[index] = self._prove(self._sections[index], track, default, until)
        finally:
            team.close()
        searches = [search for problem, search in self._rounds.searches.items() if len(problem.chain) == 1]
        if unmeasured := sum(not search.ranking() for search in searches):
            warn(
                f"the budget ran out with {unmeasured} of the {len(searches)} shapes still untuned: "
                "run again, or give a larger budget"
            )

    def outcome(self) -> Outcome:
        layers: list[PlanLayer] = []
        sizes = []
        for index, section in enumerate(self._sections):
            proof = self._proofs.get(index)
            lineup = proof.lineup if proof else self._selection.lineup(section, 0)
            entries: dict[int, PlanLayer] = {}
            for unit, config in lineup.items():
                time_ms = proof.units_ms[unit] if proof else None
                entries.update(zip(unit, self._entries(section, unit, config, time_ms, len(layers)), strict=True))
            layers += [entries[number] for number in sorted(entries)]
            if section.graph:
                sizes.append(proof.size if proof else TunedSize(section.graph.shapes, None, None, None, None))
        label, threads = self._workload.label, self._chooser.threads
        plan = Plan(self._machine, tuple(layers), label, self._objective, threads, tuple(sizes))
        return Outcome(plan, self._rounds.measured, self._rounds.reused, self._rounds.failed, self._numpy_shares)

    def _report_illegal_spaces(self) -> None:
        for name in sorted(self._space.overridden):
            shapes = [
                problem.shape_text
                for problem, search in self._rounds.searches.items()
                if name in search.algorithms
                and all(opener.config.algorithm != name for opener in search.openers(self._chooser.threads))
            ]
            if shapes:
                warn(
                    f"no combination in {name}'s search space is legal for {len(shapes)} of the shapes, "
                    f"such as {shapes[0]}, so it is not tried there: add smaller tiles"
                )

    def _first_run(self, track: Track, section: Section) -> Timing | None:
        program = track.build(self._selection.default(section))
        try:
            return track.race([program], 0, lambda: None)[0]
        except AutotuneError as error:
            warn(f"the network does not run on made-up inputs, so its layers are only timed alone: {error}")
            return None

    def _cost(self, times_ms: np.ndarray, threads: int) -> np.ndarray:
        return np.asarray(OBJECTIVES[self._objective](times_ms, times_ms * energy.energy_mj(1, threads)))

    def _prove(self, section: Section, track: Track, default: Timing, deadline: float) -> _Proof:
        """The network has the last word: first among each layer's finalists, then among whole line-ups."""

        def tick() -> None:
            self._progress("timing the network")

        def fastest(timings: list[Timing]) -> Timing:
            costs = np.array([self._cost(timing.totals_ms, timing.program.threads) for timing in timings])
            return timings[int(np.argmin(np.median(costs / costs.mean(axis=0), axis=1)))]

        start = time.perf_counter()
        programs = [track.build(self._selection.lineup(section, 0))]
        building, halfway = time.perf_counter() - start, start + 0.65 * (deadline - start)
        for place in range(1, FINALISTS):
            lineup = self._selection.lineup(section, place)
            affordable = time.perf_counter() + 2 * building + 12 * (place + 2) * default.total_ms / 1e3 < halfway
            if affordable and all(lineup != program.lineup for program in programs):
                programs.append(track.build(lineup))
                tick()
        may_default = self._selection.allows(section, default.program.lineup)
        if len(programs) > 1:
            timings = track.race([*programs, *[default.program] * may_default], halfway, tick)
            lineups = [timing.program.lineup for timing in timings]
            costs = [
                {unit: self._cost(timing.of(unit), config.threads) for unit, config in timing.program.lineup.items()}
                for timing in timings
            ]
            programs = [track.build(self._selection.winners(section, lineups, costs)), fastest(timings).program]
        # Between equal line-ups, any gain would be noise.
        distinct = {tuple(program.lineup.items()): program for program in (*programs, default.program)}
        timings = track.race(list(distinct.values()), deadline, tick)
        default = next(timing for timing in timings if timing.program is default.program)
        eligible = [
            t for t in timings if may_default or any(t.program.lineup == program.lineup for program in programs)
        ]
        return self._proof(track, fastest(eligible), default)

    def _proof(self, track: Track, tuned: Timing, default: Timing) -> _Proof:
        total, lineup = tuned.total_ms, tuned.program.lineup
        shares: dict[str, float] = {}
        for part, time_ms in zip(tuned.program.parts, np.median(tuned.parts_ms, axis=0), strict=True):
            if part.kind == "numpy":
                shares[part.op_type] = shares.get(part.op_type, 0) + time_ms / total
        self._numpy_shares |= {op_type: share for op_type, share in shares.items() if share > _NOTABLE_SHARE}
        spent = energy.energy_mj(total, tuned.program.threads)
        default_ms = total * float(np.median(default.totals_ms / tuned.totals_ms))
        size = TunedSize(track.graph.shapes, total, default_ms, spent, energy.SOURCE)
        return _Proof(lineup, {unit: float(np.median(tuned.of(unit))) for unit in lineup}, size)

    def _entries(
        self, section: Section, unit: Unit, config: Config, time_ms: float | None, first: int
    ) -> Iterator[PlanLayer]:
        search = self._rounds.searches[section.problem(unit)]
        best = {candidate.config.algorithm: trial for candidate, trial in reversed(search.ranking())}
        ours = best.pop(config.algorithm, None)
        rival = min(best.values(), key=search.cost, default=None) if ours else None
        time_ms = time_ms or (steady(ours)[0] if ours and ours.config == config else None)
        for name, problem in (section.layers[index] for index in unit):
            yield PlanLayer(
                name,
                problem.shape,
                problem.residual,
                problem.activation,
                config.algorithm,
                config.params,
                config.threads,
                time_ms,
                energy_mj=energy.energy_mj(time_ms, config.threads) if time_ms else None,
                energy_source=energy.SOURCE if time_ms else None,
                runner_up=rival.config.algorithm if rival else None,
                margin=search.cost(rival) / search.cost(ours) - 1 if rival and ours else None,
                group=first + unit[0] if len(unit) > 1 else None,
            )
