"""The network has the last word: first among each layer's finalists, then among whole line-ups."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from autotune.energy import estimate as energy
from autotune.predict.estimate import Column
from autotune.problem import Lineup
from autotune.tuning.contests import Contest, Entry, lineup_of
from autotune.tuning.margins import Margin, cheapest
from autotune.tuning.objective import Objective
from autotune.tuning.selection import FINALISTS, Selection
from autotune.tuning.timing import Timing
from autotune.tuning.track import Track
from autotune.tuning.workload import Section

_HEATS_SHARE = 0.6  # of the finals' time, for the layers' finalists
_ROUNDS_WANTED = 20  # another line-up is built only if there is time for so many


@dataclass(frozen=True)
class Verdict:
    """How the search's best fared against the choice that stands unless it is beaten."""

    holder: Literal["default", "existing plan"]
    margin: Margin | None  # None if the search came to the very same choices


@dataclass(frozen=True)
class Proof:
    winner: Timing
    default: Timing
    over_default: Margin
    verdict: Verdict | None  # None if no earlier choice was allowed


class Finals:
    def __init__(
        self, section: Section, track: Track, selection: Selection, objective: Objective, tick: Callable[[], None]
    ) -> None:
        self._section, self._track, self._selection = section, track, selection
        self._objective, self._tick = objective, tick

    def prove(self, first: Timing, existing: Lineup | None, deadline: float) -> Proof:
        """`first` is the default's first run."""
        start, default = time.perf_counter(), first.lineup
        if existing is not None and not self._allows(existing):
            existing = None
        standing = [default, *filter(None, [existing])]
        halfway = start + _HEATS_SHARE * (deadline - start)
        finalists = self._finalists(standing, first.total_ms / 1e3, halfway)
        if len(finalists) > 1 or existing:
            heats = self._track.race([*finalists, *standing], halfway, self._tick)
            merged = lineup_of([self._best_entry(contest, heats, existing) for contest in self._section.contests])
            fastest = self._cheapest([timing for timing in heats if self._allows(timing.lineup)])
            # Another whole line-up would rewrite all of an existing plan, for a gain that no layer shows.
            finalists = [merged] if existing else [merged, fastest.lineup]
            self._track.keep([*finalists, *standing])
        return self._decide(self._track.race([*finalists, *standing], deadline, self._tick), default, existing)

    def _finalists(self, standing: list[Lineup], run_seconds: float, deadline: float) -> list[Lineup]:
        found: list[Lineup] = []
        building = 0.0
        for place in range(FINALISTS):
            racing = _ROUNDS_WANTED * (len(found) + 1 + len(standing)) * self._track.turn_seconds(run_seconds)
            if found and time.perf_counter() + building + racing > deadline:
                break
            if (lineup := self._selection.lineup(self._section, place)) not in found:
                start = time.perf_counter()
                self._track.build(lineup)
                found.append(lineup)
                building = max(building, time.perf_counter() - start)
                self._tick()
        return found

    def _best_entry(self, contest: Contest, heats: Sequence[Timing], existing: Lineup | None) -> Entry:
        """Equal layers pool their times and get equal choices. Line-ups that chose alike pool theirs too."""
        runs: dict[Entry, list[Column]] = {}
        for timing in heats:
            if self._selection.allows(self._section, entry := contest.entry(timing.lineup)):
                times = [timing.of([unit]) for unit, _ in entry]
                joules = sum(
                    each * energy.watts(config.threads) for each, (_, config) in zip(times, entry, strict=True)
                )
                runs.setdefault(entry, []).append(self._objective.log_cost(np.log(sum(times)), joules / sum(times)))
        costs = {entry: np.mean(each, axis=0) for entry, each in runs.items()}
        best = list(costs)[cheapest(list(costs.values()))]
        old = contest.entry(existing) if existing else best
        return best if Margin.of(costs[old], costs[best]).is_win else old

    def _decide(self, timings: Sequence[Timing], default: Lineup, existing: Lineup | None) -> Proof:
        [by_default] = (timing for timing in timings if timing.lineup == default)
        eligible = [timing for timing in timings if self._allows(timing.lineup)]
        holder = next((timing for timing in eligible if timing.lineup == (existing or default)), None)
        challengers = [timing for timing in eligible if timing is not holder]
        if holder is None:
            winner, verdict = self._cheapest(challengers), None
        else:
            challenger = self._cheapest(challengers) if challengers else holder
            margin = self._margin(holder, challenger)
            winner = challenger if margin.is_win else holder
            verdict = Verdict("existing plan" if existing else "default", margin if challengers else None)
        return Proof(winner, by_default, self._margin(by_default, winner), verdict)

    def _allows(self, lineup: Lineup) -> bool:
        return self._selection.allows(self._section, lineup.items())

    def _costs(self, timing: Timing) -> Column:
        return np.asarray(self._objective.log_cost(np.log(timing.totals_ms), energy.watts(timing.threads)))

    def _cheapest(self, timings: Sequence[Timing]) -> Timing:
        return timings[cheapest(list(map(self._costs, timings)))]

    def _margin(self, rival: Timing, ours: Timing) -> Margin:
        return Margin.of(self._costs(rival), self._costs(ours))
