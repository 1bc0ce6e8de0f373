"""Spending the budget over a network's problems: propose, compile, measure, store, learn, and again."""

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence

from autotune.jit.target import ISAS, named_target
from autotune.kernels.registry import ALGORITHMS
from autotune.machine import Machine
from autotune.predict.space import Space
from autotune.problem import Problem, Trial
from autotune.store import Store
from autotune.tuning.bench import Bench
from autotune.tuning.candidates import Candidate
from autotune.tuning.cost_model import MOST_ROWS, CostModel
from autotune.tuning.objective import Objective, steady
from autotune.tuning.search import Search

_PROBLEMS_A_ROUND = 4
_CANDIDATES_A_TURN = 9


class Rounds:
    def __init__(
        self,
        counts: Mapping[Problem, int],
        space: Space,
        machine: Machine,
        objective: Objective,
        store: Store,
        seed: int,
    ) -> None:
        self.searches = {problem: Search(problem, space, machine, objective, seed) for problem in counts}
        self.measured = self.reused = self.failed = 0
        self._counts, self._space, self._machine, self._store = counts, space, machine, store
        self._model, self._trained_on = CostModel(seed), 0
        self._seconds = dict.fromkeys(counts, 0.0)
        self._recall()

    def run(self, bench: Bench, deadline: float, tick: Callable[[], None]) -> None:
        """Until the deadline, or until every candidate has been tried."""
        measure = functools.partial(self._measure, bench, deadline, tick)
        by_worth = sorted(self.searches.values(), key=self._worth_ms, reverse=True)
        if by_worth and not self.reused:  # however short the budget, a first run leaves something to build on
            self._measure(bench, math.inf, tick, [by_worth[0].untried_openers(self._space.thread_counts[-1])])
        for threads in dict.fromkeys((self._space.thread_counts[-1], 1)):
            for start in range(0, len(by_worth), _PROBLEMS_A_ROUND):
                measure([search.untried_openers(threads) for search in by_worth[start : start + _PROBLEMS_A_ROUND]])
        while by_worth and time.perf_counter() < deadline:
            if self.measured + self.reused >= 1.1 * self._trained_on:
                self._model.train()
                self._trained_on = self.measured + self.reused
            # Each problem's share of the budget follows its share of the network's time.
            by_worth.sort(key=lambda search: (self._seconds[search.problem] + 0.1) / self._worth_ms(search))
            turns = {search: search.propose(_CANDIDATES_A_TURN, self._model) for search in by_worth[:_PROBLEMS_A_ROUND]}
            by_worth = [search for search in by_worth if turns.get(search, True)]
            measure(list(turns.values()))

    def _worth_ms(self, search: Search) -> float:
        if ranking := search.ranking():
            return self._counts[search.problem] * steady(ranking[0][1])[0]
        openers = search.openers(self._space.thread_counts[-1])
        return self._counts[search.problem] * min(candidate.estimate_ms for candidate in openers)

    def _measure(
        self, bench: Bench, deadline: float, tick: Callable[[], None], turns: Sequence[Sequence[Candidate]]
    ) -> None:
        start, everyone = time.perf_counter(), [candidate for turn in turns for candidate in turn]
        if not everyone or start >= deadline:
            return
        bench.prepare(everyone)
        compiling = (time.perf_counter() - start) / len(everyone)
        for turn in filter(None, turns):
            search = self.searches[turn[0].problem]
            for threads in sorted({candidate.config.threads for candidate in turn}, reverse=True):
                if (start := time.perf_counter()) >= deadline:
                    return
                heat = [candidate for candidate in turn if candidate.config.threads == threads]
                for candidate, trial in bench.measure(heat, search.leader(threads)):
                    self._store.add(self._machine, trial)
                    search.record(candidate, trial)
                    self._model.add(candidate, trial)
                    self.measured += 1
                    self.failed += trial.status != "ok"
                self._seconds[search.problem] += time.perf_counter() - start + compiling * len(heat)
                tick()

    def _recall(self) -> None:
        """This machine's rows for these problems count as measured. The newest of all rows teach the cost model."""
        rows = [row for row in self._store.trials() if _is_current(*row)]
        for age, (machine, trial) in zip(range(len(rows), 0, -1), rows, strict=True):
            ours = machine == self._machine and trial.problem in self.searches
            if not ours and age > MOST_ROWS:
                continue
            if candidate := Candidate.settle(trial.problem, trial.config, named_target(machine.isa), machine):
                self._model.add(candidate, trial)
                if ours:
                    self.searches[trial.problem].record(candidate, trial)
                    self.reused += 1


def _is_current(machine: Machine, trial: Trial) -> bool:
    algorithm = ALGORITHMS.get(trial.config.algorithm)
    complete = trial.status != "ok" or bool(trial.energy_mj)
    return algorithm is not None and trial.generator == algorithm.version and machine.isa in ISAS and complete
