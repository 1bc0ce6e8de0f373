"""From the rankings of layers timed alone to whole line-ups, and from those line-ups' times to the plan's choices."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from autotune.predict.choices import Chooser
from autotune.problem import Config, Lineup, Problem, Unit, units
from autotune.tuning.search import Search
from autotune.tuning.workload import Section

FINALISTS = 3
_CLOSE = 1.08  # a finalist is within this factor of the best
_CLOSE_FUSION = 1.25  # wider, as fusing changes what the caches hold, which layers timed alone do not show

# A line-up's cost in each round of a race, for each of its units.
Costs = Mapping[Unit, NDArray[np.float64]]


class Selection:
    def __init__(self, searches: Mapping[Problem, Search], chooser: Chooser, is_narrowed: bool) -> None:
        self._searches, self._chooser, self._is_narrowed = searches, chooser, is_narrowed

    def default(self, section: Section) -> Lineup:
        return self._chooser.choose(section.layers, section.chains)

    def allows(self, section: Section, lineup: Lineup) -> bool:
        """Whether the plan may take this default."""
        return all(self._allows_default(section.problem(unit)) for unit in lineup)

    def lineup(self, section: Section, place: int) -> Lineup:
        """The best by the rankings for place 0, and their rivals for later places."""
        fused = [chain for chain in section.chains if self._fuses(section, chain, contrary=place == 1)]
        return {unit: self._finalist(section.problem(unit), place) for unit in units(len(section.layers), fused)}

    def winners(self, section: Section, lineups: Sequence[Lineup], costs: Sequence[Costs]) -> Lineup:
        """For each problem, what did best in any line-up. Equal problems pool their times, and get equal choices."""

        def best(spans: Sequence[Unit], admits: Callable[[Lineup, Unit], bool]) -> tuple[Lineup, Unit] | None:
            """The line-up that took least over the layers of `spans`, and a span that it ran as `admits` demands."""
            entries = []
            for lineup, spent in zip(lineups, costs, strict=True):
                if ours := [span for span in spans if admits(lineup, span)]:
                    layers = {index for span in ours for index in span}
                    entries.append(
                        (sum(spent[unit] for unit in lineup if unit[0] in layers) / len(ours), lineup, ours[0])
                    )
            if not entries:
                return None
            totals = np.array([entry[0] for entry in entries])
            return entries[int(np.argmin(np.median(totals / totals.mean(axis=0), axis=1)))][1:]

        chosen: dict[Problem, Config] = {}
        for problem, chains in _by_problem(section, section.chains).items():
            if (winner := best(chains, lambda *_: True)) and winner[1] in winner[0]:
                chosen[problem] = winner[0][winner[1]]
        fused = [chain for chain in section.chains if section.problem(chain) in chosen]
        for problem, singles in _by_problem(section, units(len(section.layers), [])).items():
            winner = best(singles, lambda lineup, unit: unit in lineup)
            chosen[problem] = winner[0][winner[1]] if winner else self._finalist(problem, 0)
        return {unit: chosen[section.problem(unit)] for unit in units(len(section.layers), fused)}

    def _allows_default(self, problem: Problem) -> bool:
        return not self._is_narrowed and not self._searches[problem].has_failed(self._chooser.default(problem))

    def _fuses(self, section: Section, chain: Unit, contrary: bool) -> bool:
        """With `contrary`, a close call goes the other way."""
        problems = [section.problem(chain), *(section.problem((index,)) for index in chain)]
        if problems[0] not in self._searches:
            return False
        rankings = [self._searches[problem].ranking() for problem in problems]
        if not all(rankings):
            return self._allows_default(problems[0]) and self._chooser.fuses(problems[1:])
        figures = [self._searches[p].figures(ranking[0][1]) for p, ranking in zip(problems, rankings, strict=True)]
        objective = self._searches[problems[0]].objective
        ratio = float(objective(*figures[0]) / objective(*np.sum(figures[1:], axis=0)))
        return (ratio < 1) != (contrary and 1 / _CLOSE_FUSION < ratio < _CLOSE_FUSION)

    def _finalist(self, problem: Problem, place: int) -> Config:
        search = self._searches[problem]
        if not (ranking := search.ranking()):
            if self._allows_default(problem):
                return self._chooser.default(problem)
            return search.guess(self._chooser.threads).config
        if place == FINALISTS - 1 and self._chooser.threads > 1:
            # If all layers divide pixels, a thread finds its inputs in its own cache. Only a network shows that.
            ranking = [row for row in ranking if row[0].work.pixels_outer and row[0].config.threads > 1] or ranking
            return ranking[0][0].config
        close = [candidate for candidate, trial in ranking if search.cost(trial) < _CLOSE * search.cost(ranking[0][1])]
        # A real rival comes before a candidate that only cuts the same work up differently.
        kinds = {
            (c.config.algorithm, c.config.threads, c.schedule.packings, c.work.pixels_outer): c for c in close[::-1]
        }
        varied = [candidate for candidate in close if any(candidate is best for best in kinds.values())]
        configs = list(dict.fromkeys(candidate.config for candidate in (*varied, *close)))
        return configs[place % len(configs)]


def _by_problem(section: Section, spans: Iterable[Unit]) -> dict[Problem, list[Unit]]:
    found: dict[Problem, list[Unit]] = {}
    for span in spans:
        found.setdefault(section.problem(span), []).append(span)
    return found
