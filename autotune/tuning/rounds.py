"""Spending the budget: which candidates of which problems are measured next, and when that is no longer worth it."""

import functools
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, Protocol

from autotune.learning.samples import is_current, samples
from autotune.predict.candidates import Candidate
from autotune.problem import Problem, Trial
from autotune.store import Store
from autotune.tuning.contests import Contest
from autotune.tuning.refinement import MOST_ROWS, Evidence, Refinement, evidence_of
from autotune.tuning.search import Search, Setting

_PROBLEMS_A_ROUND = 4
_TURN, _EXHAUSTIVE_TURN = 4, 12  # candidates
# A turn is taken if it is expected to save this share of its problem's cost, and this of the network's each second.
_LEAST_GAIN, _LEAST_GAIN_A_SECOND = 0.003, 2e-4
_FUSION_DOUBT = 0.06


# When nothing is left to gain, or to measure. "never" goes on as "early" would have, for studying the search.
Stop = Literal["early", "exhausted", "never"]


class Timer(Protocol):
    """What `Bench` does. A replay of stored timings can stand in for it."""

    def prepare(self, candidates: Sequence[Candidate]) -> None: ...

    def measure(
        self, candidates: Sequence[Candidate], known: tuple[Candidate, Trial] | None
    ) -> Iterator[tuple[Candidate, Trial]]: ...


class Rounds:
    def __init__(self, contests: Sequence[Contest], setting: Setting, store: Store) -> None:
        self._contests, self._setting, self._store = contests, setting, store
        problems = [member for contest in contests for member in contest.members]
        problems += filter(setting.space.takes_chain, (c.joined for c in contests if len(c.members) > 1))
        self.searches = {problem: Search(problem, setting) for problem in dict.fromkeys(problems)}
        self.measured = self.reused = self.failed = self._refined_at = 0
        self._others: list[Evidence] = []
        self._best_ms: dict[Problem, float] = {}
        self._gains: dict[Problem, float] = {}
        self._recall()

    def run(self, bench: Timer, deadline: float, tick: Callable[[], None], stop: Stop) -> bool:
        """Whether it ended before the deadline, with nothing left to gain or nothing left to measure."""
        measure, worth = functools.partial(self._measure, bench, deadline, tick), self._worth()
        searches = sorted(self.searches.values(), key=lambda search: -worth[search.problem])
        most = self._setting.space.thread_counts[-1]

        def open_all(threads: int) -> None:
            for start in range(0, len(searches), _PROBLEMS_A_ROUND):
                if time.perf_counter() < deadline:
                    measure([search.openers(threads) for search in searches[start : start + _PROBLEMS_A_ROUND]])

        if searches and not self.reused:  # however short the budget, a first run leaves something to build on
            self._measure(bench, math.inf, tick, [searches[0].openers(most)])
        open_all(most)
        active, size = list(searches), _EXHAUSTIVE_TURN if stop == "exhausted" else _TURN
        for number in itertools.count():
            if number == 1:  # shows how this machine scales, before much is decided on that
                measure([search.openers(1) for search in searches[:1]])
            if time.perf_counter() >= deadline:
                return False
            self._refine()
            turns = {
                search: search.propose(size, stop == "exhausted")
                for search in self._next(active, size, stop != "early")
            }
            if not turns:
                break
            active = [search for search in active if turns.get(search, True)]
            measure(list(turns.values()))
        open_all(1)  # for the objectives that want fewer threads, and for those who study the rows
        return time.perf_counter() < deadline

    def _next(self, active: Sequence[Search], size: int, regardless: bool) -> list[Search]:
        """Those whose turns are expected to save the network most for each second that they take."""
        worth, rates = self._worth(), {}
        for search in active:
            if (problem := search.problem) not in self._gains:
                self._gains[problem] = search.outlook(size)
            gain = self._gains[problem] + regardless * _LEAST_GAIN / (1 + search.trials / size)
            # Compiling, checking and some ten runs. A formula, as the clock would make no two searches alike.
            rate = gain * worth[problem] / (size * (0.04 + 0.012 * self._best_ms[problem]))
            if regardless or (gain >= _LEAST_GAIN and rate >= _LEAST_GAIN_A_SECOND):
                rates[search] = rate
        return sorted(rates, key=lambda search: -rates[search])[:_PROBLEMS_A_ROUND]

    def _worth(self) -> dict[Problem, float]:
        """Each problem's share of the network's time. A chain and its layers count by how likely each is to be used."""
        for problem, search in self.searches.items():
            if problem not in self._best_ms:
                self._best_ms[problem] = search.ranking()[0].time_ms
        worth: dict[Problem, float] = defaultdict(float)
        for contest in self._contests:
            fused = 0.0
            if len(contest.members) > 1 and (joined := contest.joined) in self.searches:
                lead = math.log(sum(self._best_ms[member] for member in contest.members) / self._best_ms[joined])
                fused = (1 + math.tanh(lead / _FUSION_DOUBT / 2)) / 2
                worth[joined] += len(contest.spans) * fused * self._best_ms[joined]
            for member in contest.members:
                worth[member] += len(contest.spans) * (1 - fused) * self._best_ms[member]
        total = sum(worth.values())
        return {problem: time_ms / total for problem, time_ms in worth.items()}

    def _measure(
        self, bench: Timer, deadline: float, tick: Callable[[], None], turns: Sequence[Sequence[Candidate]]
    ) -> None:
        everyone = [candidate for turn in turns for candidate in turn]
        if not everyone or time.perf_counter() >= deadline:
            return
        bench.prepare(everyone)
        for turn in filter(None, turns):
            search = self.searches[turn[0].problem]
            for threads in sorted({candidate.config.threads for candidate in turn}, reverse=True):
                if time.perf_counter() >= deadline:
                    return
                heat = [candidate for candidate in turn if candidate.config.threads == threads]
                for candidate, trial in bench.measure(heat, search.record.reference(threads)):
                    self._store.add(self._setting.hardware.machine, trial)
                    search.add(candidate, trial)
                    self.measured += 1
                    self.failed += trial.status != "ok"
                self._best_ms.pop(search.problem, None)
                self._gains.pop(search.problem, None)
                tick()

    def _refine(self) -> None:
        """Again whenever the rows have grown by a third."""
        rows = self.measured + self.reused + sum(len(each.errors) for each in self._others)
        if rows > self._refined_at * 4 / 3:
            ours = (each for search in self.searches.values() for each in search.evidence())
            refinement, self._refined_at = Refinement([*self._others, *ours], self._setting.model.features), rows
            for search in self.searches.values():
                search.refinement = refinement
            self._gains.clear()

    def finish(self) -> None:
        """Let the last rows count for the problems that the budget did not reach."""
        self._refined_at = 0
        self._refine()

    def _recall(self) -> None:
        """This machine's rows for these problems count as measured. Its other rows refine the cost model."""
        hardware, model = self._setting.hardware, self._setting.model
        for machine, trial in self._store.trials(hardware.machine, self.searches):
            if is_current(machine, trial) and (
                candidate := Candidate.settle(trial.problem, trial.config, hardware.target)
            ):
                self.searches[trial.problem].add(candidate, trial)
                self.reused += 1
        newest = self._store.trials(hardware.machine, newest=MOST_ROWS + self.reused)
        others = samples([row for row in newest if row[1].problem not in self.searches], lambda _: hardware)
        self._others = list(evidence_of(others, model))
        self._refine()
