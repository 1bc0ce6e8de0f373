"""From the rankings of layers timed alone to whole assignments."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from autotune.core.objective import OBJECTIVES, Objective
from autotune.core.problem import MAX_THREADS, TIE, Assignment, Config, FusedGroup, SizedProblem
from autotune.tuning.groups import GroupChoice, LayerGroup, assignment_of, diverse_first
from autotune.tuning.search.task import Ranked, Task
from autotune.tuning.select import latency_limit
from autotune.tuning.select.latency_limit import CostedChoice
from autotune.tuning.workload import Section

# The finalists that have a purpose of their own, by rank.
_OPPOSITE_FUSION_RANK = 1  # takes the other side wherever fusing is a close call
_BY_PIXELS_RANK = 2  # has threads divide the pixels of every layer
# As logarithms of the cost.
_CLOSE = 0.08  # a finalist is within this of the best
_CLOSE_FUSION = 0.2  # wider, as fusing changes what the caches hold, which layers timed alone do not show


@dataclass(frozen=True)
class Selection:
    """Makes assignments from the tasks' rankings."""

    tasks: Mapping[SizedProblem, Task]
    objective: Objective
    by_readings: bool  # so that only candidates with readings take part. Otherwise energy is by the estimate alone
    takes_guesses: bool = False  # whether predictions compete with measurements
    most_threads: int = MAX_THREADS

    def allows(self, section: Section, choices: Iterable[tuple[FusedGroup, Config]]) -> bool:
        """Return whether the plan may take these choices, which come from somewhere else than the search."""
        pinned = {index for unit in section.pins for index in unit}

        def allowed(unit: FusedGroup, config: Config) -> bool:
            if pinned.intersection(unit):
                return section.pins.get(unit) == config
            task = self.tasks.get(section.problem(unit))
            return task is not None and task.allows(config)

        return all(allowed(unit, config) for unit, config in choices)

    def assignment(self, section: Section, rank: int) -> Assignment:
        """Return the best assignment by the rankings for rank 0, and close rivals for later ranks."""
        return assignment_of([self._choice(group, rank) for group in section.layer_groups])

    def trade_offs(self, section: Section, thread_counts: Sequence[int]) -> list[Assignment]:
        """Return the most frugal assignment, the fastest, and the fastest within each smaller thread count."""
        by_time = (replace(self, objective=OBJECTIVES["time"], most_threads=count) for count in thread_counts[::-1])
        return [selection.assignment(section, 0) for selection in (self, *by_time)]

    def fastest_on(self, section: Section, threads: int) -> Assignment:
        """Return the fastest within a thread count, guesses and all. It is to be metered whole, not by its layers."""
        by_time = replace(self, objective=OBJECTIVES["time"], by_readings=False)
        return replace(by_time, takes_guesses=True, most_threads=threads).assignment(section, 0)

    def watts(self, section: Section, choices: Iterable[GroupChoice]) -> dict[GroupChoice, list[float]]:
        """Return the power of each unit of rival choices. Where readings decide, a choice that lacks one is omitted."""
        rows = {choice: self._evaluated(section, choice) for choice in choices}
        kept = [choice for choice in rows if not self.by_readings or all(row.reading for row in rows[choice])]
        if not kept:  # a pin holds without a reading
            kept = [choice for choice in rows if any(unit in section.pins for unit, _ in choice)]
        return {choice: [row.watts(self.by_readings) for row in rows[choice]] for choice in kept}

    def best_or_existing(self, section: Section, existing: Assignment | None) -> Assignment:
        """Return the best assignment by the rankings, but with the existing choices wherever they seem as good."""
        choices = []
        for group in section.layer_groups:
            choice = self._choice(group, 0)
            old = group.choice_in(existing) if existing else ()
            if old and self.allows(section, old):
                costed = self._costed(section, [choice, old])
                costs = {each.choice: self._log_cost(each.time_ms, each.energy_mj) for each in costed}
                if costs.get(old, math.inf) < costs[choice] + TIE:
                    choice = old
            choices.append(choice)
        return assignment_of(choices)

    def within(self, section: Section, thread_counts: Sequence[int], limit_ms: float) -> Assignment:
        """Return the most frugal assignment within a latency limit, by the layers' own times."""
        trade_offs = self.trade_offs(section, thread_counts)
        spans = [span for group in section.layer_groups for span in group.each_span()]
        choices = [self._costed(section, [span.choice_in(each) for each in trade_offs]) for span in spans]
        fastest_ms = latency_limit.fastest_ms(choices)
        if fastest_ms > limit_ms:
            raise latency_limit.missed(limit_ms, fastest_ms, ", by the layers' own measured or predicted times")
        return latency_limit.within(choices, limit_ms)

    def _evaluated(self, section: Section, choice: GroupChoice) -> list[Ranked]:
        return [self.tasks[section.problem(unit)].evaluate(config) for unit, config in choice]

    def _costed(self, section: Section, choices: Sequence[GroupChoice]) -> list[CostedChoice]:
        costed = []
        for choice in self.watts(section, choices):
            rows = self._evaluated(section, choice)
            costed.append(CostedChoice(choice, sum(row.time_ms for row in rows), self._energy_mj(rows)))
        return costed

    def _energy_mj(self, rows: Sequence[Ranked]) -> float:
        return sum(row.time_ms * row.watts(self.by_readings) for row in rows)

    def _log_cost(self, time_ms: float, energy_mj: float) -> float:
        return float(self.objective.log_cost(math.log(time_ms), energy_mj / time_ms))

    def _ranking(self, problem: SizedProblem) -> list[Ranked]:
        task = self.tasks[problem]
        rows = task.ranking(self.objective, self.by_readings, self.takes_guesses, self.most_threads)
        return rows or task.ranking(self.objective, self.by_readings)

    def _choice(self, group: LayerGroup, rank: int) -> GroupChoice:
        if group.pin:
            return group.fused(group.pin)
        chain_task = self.tasks.get(group.joined) if len(group.members) > 1 else None
        if not chain_task or not chain_task.has_candidates():
            return self._choice_with(group, rank, is_fused=False)
        fused_cost = self._best_log_cost([group.joined])
        fusion_lead = self._best_log_cost(group.members) - fused_cost
        if rank == _OPPOSITE_FUSION_RANK and abs(fusion_lead) < _CLOSE_FUSION:
            return self._choice_with(group, 0, is_fused=fusion_lead <= 0)
        return self._choice_with(group, rank, is_fused=fusion_lead > 0)

    def _choice_with(self, group: LayerGroup, rank: int, is_fused: bool) -> GroupChoice:
        if is_fused:
            return group.fused(self._finalist(group.joined, rank))
        return group.apart([self._finalist(member, rank) for member in group.members])

    def _best_log_cost(self, problems: Sequence[SizedProblem]) -> float:
        """Return the cost of running each problem's best candidate, one after another."""
        rows = [self._ranking(problem)[0] for problem in problems]
        return self._log_cost(sum(row.time_ms for row in rows), self._energy_mj(rows))

    def _finalist(self, problem: SizedProblem, rank: int) -> Config:
        ranking = self._ranking(problem)
        best = ranking[0]
        threads = best.candidate.config.threads
        if rank == _BY_PIXELS_RANK and threads > 1:
            # If all layers divide pixels, a thread finds its inputs in its own cache. Only a network shows that.
            alike = (row.candidate for row in ranking if row.candidate.config.threads == threads)
            by_pixels = next((candidate for candidate in alike if candidate.work.pixels_outer), None)
            if by_pixels and by_pixels is not best.candidate:
                return by_pixels.config
        close = diverse_first([row.candidate for row in ranking if row.log_cost < best.log_cost + _CLOSE])
        return close[rank % len(close)].config
