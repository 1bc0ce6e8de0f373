"""One tuning run, from a workload to a plan."""

import time
from collections import Counter
from collections.abc import Callable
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
from autotune.problem import Config, Problem
from autotune.store import Store
from autotune.tuning.bench import Bench
from autotune.tuning.finals import Choices, Timing, Track
from autotune.tuning.objective import OBJECTIVES, steady
from autotune.tuning.rounds import Rounds
from autotune.tuning.workers import Workers
from autotune.tuning.workload import Workload

_FINALISTS = 3
_FINALS_SHARE = 0.25  # of the budget
_NOTABLE_SHARE = 0.05


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    measured: int
    reused: int
    failed: int
    numpy_shares: dict[str, float]  # of the network's time, for the operators that take a notable part of it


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
        counts = Counter(problem for _, problem in workload.layers)
        self._rounds = Rounds(counts, space, machine, OBJECTIVES[objective], store, seed)
        self._choices = {problem: self._finalists(problem)[0] for problem in counts}
        self._report_illegal_spaces()
        self._layer_ms: dict[int, float] = {}
        self._sizes = [TunedSize(graph.shapes, None, None, None, None) for graph in workload.graphs]
        self._numpy_shares: dict[str, float] = {}

    def run(self, deadline: float) -> None:
        team, weights = Team(self._workers.cache), PackedWeights()
        try:
            self._progress("compiling")
            self._workers.start()
            start = time.perf_counter()
            tracks = [Track(graph, self._chooser, self._workers, team, weights) for graph in self._workload.graphs]
            defaults = [self._first_run(track) for track in tracks]
            # What building a program and timing it three times takes. The finals do that at least twice over.
            setup = time.perf_counter() - start
            run_seconds = sum(timing.total_ms for timing in defaults if timing) / 1e3
            wanted = (_FINALISTS + 1) * setup + 500 * run_seconds
            reserve = max(min(wanted, _FINALS_SHARE * (deadline - start)), 0.7 * setup + 8 * run_seconds)
            weight_floats = sum(shape.weight_count for _, problem in self._workload.layers for shape in problem.chain)
            bench = Bench(self._workers, team, weight_floats * 3 // 2, self._seed)
            self._rounds.run(
                bench, deadline - reserve * any(defaults), lambda: self._progress(f"{self._rounds.measured} trials")
            )
            del bench
            self._choices = {problem: self._finalists(problem)[0] for problem in self._choices}
            for index, (track, default) in enumerate(zip(tracks, defaults, strict=True)):
                if default:
                    now = time.perf_counter()
                    self._prove(index, track, default, now + (deadline - now) / (len(tracks) - index))
        finally:
            team.close()
        if unmeasured := sum(not search.ranking() for search in self._rounds.searches.values()):
            warn(
                f"the budget ran out with {unmeasured} of the {len(self._choices)} shapes still untuned: "
                "run again, or give a larger budget"
            )

    def outcome(self) -> Outcome:
        layers = tuple(self._entry(index, *layer) for index, layer in enumerate(self._workload.layers))
        plan = Plan(
            self._machine, layers, self._workload.label, self._objective, self._chooser.threads, tuple(self._sizes)
        )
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

    def _first_run(self, track: Track) -> Timing | None:
        program = track.build({})
        try:
            return track.race([program], 0, lambda: None)[0]
        except AutotuneError as error:
            warn(f"the network does not run on made-up inputs, so its layers are only timed alone: {error}")
            return None

    def _finalists(self, problem: Problem) -> list[Config]:
        """The best few, never two that differ only in how their work is cut up if a real rival is close."""
        search = self._rounds.searches[problem]
        if not (ranking := search.ranking()):
            if self._allows_default(problem):
                return [self._chooser.default(problem)]
            return [search.guess(self._chooser.threads).config]
        close = [candidate for candidate, trial in ranking if search.cost(trial) < 1.08 * search.cost(ranking[0][1])]
        kinds = {
            (c.config.algorithm, c.config.threads, c.schedule.packing, c.work.pixels_outer): c for c in close[::-1]
        }
        varied = [candidate for candidate in close if any(candidate is best for best in kinds.values())]
        return list(dict.fromkeys(candidate.config for candidate in (*varied, *close)))[:_FINALISTS]

    def _allows_default(self, problem: Problem) -> bool:
        search = self._rounds.searches[problem]
        return not self._space.is_narrowed and not search.has_failed(self._chooser.default(problem))

    def _cost(self, times_ms: np.ndarray, threads: int) -> np.ndarray:
        return np.asarray(OBJECTIVES[self._objective](times_ms, times_ms * energy.energy_mj(1, threads)))

    def _prove(self, index: int, track: Track, default: Timing, deadline: float) -> None:
        """The network has the last word: first among each layer's finalists, then between the plan and the default."""

        def tick() -> None:
            self._progress("timing the network")

        start, problems = time.perf_counter(), dict.fromkeys(layer.problem for layer in track.graph.layers)
        finalists = {problem: self._finalists(problem) for problem in problems}
        defaults = {problem: self._chooser.default(problem) for problem in problems}
        may_default = all(map(self._allows_default, problems))
        lineups: list[Choices] = [{problem: configs[0] for problem, configs in finalists.items()}]
        programs = [track.build(lineups[0])]
        building, halfway = time.perf_counter() - start, start + 0.7 * (deadline - start)
        for place in range(1, max(map(len, finalists.values()), default=0)):
            if time.perf_counter() + 2 * building + 12 * (place + 2) * default.total_ms / 1e3 < halfway:
                lineups.append({problem: configs[place % len(configs)] for problem, configs in finalists.items()})
                programs.append(track.build(lineups[-1]))
                tick()
        if len(lineups) > 1:
            if may_default:
                lineups, programs = [*lineups, defaults], [*programs, default.program]
            timings = track.race(programs, halfway, tick)
            self._choices |= {problem: self._winner(problem, lineups, timings) for problem in problems}
            programs = [track.build(self._choices)]
        tuned, default = track.race([programs[0], default.program], deadline, tick)
        costs = [self._cost(timing.totals_ms, timing.program.threads) for timing in (tuned, default)]
        is_default = defaults.items() <= self._choices.items()  # then any gain is noise
        if is_default or (np.median(costs[0] / costs[1]) > 1 and may_default):
            self._choices, tuned = self._choices | defaults, default
        self._note(index, tuned, default)

    def _winner(self, problem: Problem, lineups: list[Choices], timings: list[Timing]) -> Config:
        costs = [self._cost(t.of(problem), lineup[problem].threads) for lineup, t in zip(lineups, timings, strict=True)]
        ratios = np.median(costs / np.mean(costs, axis=0), axis=1)
        return lineups[int(np.argmin(ratios))][problem]

    def _note(self, index: int, tuned: Timing, default: Timing) -> None:
        first = sum(len(graph.layers) for graph in self._workload.graphs[:index])
        self._layer_ms |= {first + layer: time_ms for layer, time_ms in tuned.layers_ms().items()}
        total = tuned.total_ms
        spent = energy.energy_mj(total, tuned.program.threads)
        self._sizes[index] = TunedSize(self._sizes[index].inputs, total, default.total_ms, spent, energy.SOURCE)
        shares: dict[str, float] = {}
        for part, time_ms in zip(tuned.program.parts, np.median(tuned.parts_ms, axis=0), strict=True):
            if part.kind == "numpy":
                shares[part.op_type] = shares.get(part.op_type, 0) + time_ms / total
        self._numpy_shares |= {op_type: share for op_type, share in shares.items() if share > _NOTABLE_SHARE}

    def _entry(self, index: int, name: str, problem: Problem) -> PlanLayer:
        config, search = self._choices[problem], self._rounds.searches[problem]
        best = {candidate.config.algorithm: trial for candidate, trial in reversed(search.ranking())}
        ours = best.pop(config.algorithm, None)
        rival = min(best.values(), key=search.cost, default=None) if ours else None
        time_ms = self._layer_ms.get(index) or (steady(ours)[0] if ours and ours.config == config else None)
        return PlanLayer(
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
        )
