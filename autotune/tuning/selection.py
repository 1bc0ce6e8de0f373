"""From the rankings of layers timed alone to whole line-ups."""

import math
from collections.abc import Iterable, Mapping

from autotune.problem import Config, Lineup, Problem, Unit
from autotune.tuning.contests import Contest, Entry, lineup_of, rivals
from autotune.tuning.search import Ranked, Search, Setting
from autotune.tuning.workload import Section

FINALISTS = 5
_CONTRARY, _BY_PIXELS = 1, 2  # the places with a purpose of their own
# As logarithms of the cost.
_CLOSE = 0.08  # a finalist is within this of the best
_CLOSE_FUSION = 0.2  # wider, as fusing changes what the caches hold, which layers timed alone do not show
_TIE = 0.03  # for layers that have no network to be timed in


class Selection:
    def __init__(self, searches: Mapping[Problem, Search], setting: Setting) -> None:
        self._searches, self._objective = searches, setting.objective

    def allows(self, section: Section, choices: Iterable[tuple[Unit, Config]]) -> bool:
        """Whether the plan may take these, which come from somewhere else than the search."""
        found = ((self._searches.get(section.problem(unit)), config) for unit, config in choices)
        return all(search is not None and search.allows(config) for search, config in found)

    def lineup(self, section: Section, place: int) -> Lineup:
        """The best by the rankings for place 0, and their rivals for later places."""
        return lineup_of([self._entry(contest, place) for contest in section.contests])

    def without_a_race(self, section: Section, existing: Lineup | None) -> Lineup:
        """The best by the rankings, except where the existing choice seems as good."""
        entries = []
        for contest in section.contests:
            entry, old = self._entry(contest, 0), contest.entry(existing) if existing else ()
            is_tie = old and self.allows(section, old) and self._cost(section, old) < self._cost(section, entry) + _TIE
            entries.append(old if is_tie else entry)
        return lineup_of(entries)

    def _cost(self, section: Section, entry: Entry) -> float:
        return self._together([self._searches[section.problem(unit)].appraise(config) for unit, config in entry])

    def _together(self, parts: list[Ranked]) -> float:
        time_ms, energy_mj = sum(part.time_ms for part in parts), sum(part.time_ms * part.watts for part in parts)
        return float(self._objective.log_cost(math.log(time_ms), energy_mj / time_ms))

    def _entry(self, contest: Contest, place: int) -> Entry:
        if len(contest.members) > 1 and contest.joined in self._searches:
            fused, *apart = (self._searches[problem].ranking()[0] for problem in (contest.joined, *contest.members))
            lead = self._together(apart) - fused.log_cost
            if (lead > 0) != (place == _CONTRARY and abs(lead) < _CLOSE_FUSION):
                return contest.fused(self._finalist(contest.joined, place * (lead > 0)))
            place *= lead <= 0
        return contest.apart([self._finalist(member, place) for member in contest.members])

    def _finalist(self, problem: Problem, place: int) -> Config:
        ranking = self._searches[problem].ranking()
        if place == _BY_PIXELS:
            # If all layers divide pixels, a thread finds its inputs in its own cache. Only a network shows that.
            found = (row.candidate for row in ranking if row.candidate.config.threads > 1)
            by_pixels = next((candidate for candidate in found if candidate.work.pixels_outer), None)
            if by_pixels and by_pixels is not ranking[0].candidate:
                return by_pixels.config
        close = rivals([row.candidate for row in ranking if row.log_cost < ranking[0].log_cost + _CLOSE])
        return close[place % len(close)].config
