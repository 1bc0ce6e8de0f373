"""Choosing on the whole running network, where caches and neighbours are real.

A screening race times the search's finalists, and shows each layer's best choice. A deciding race then times the mix
of those against the baseline: the existing plan, or else the default. The baseline stays unless it clearly loses.
If that is too close to call, it gives up only the layers that clearly lost in both races.
"""

import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from autotune.core.problem import Assignment, Config, FusedGroup
from autotune.costmodel.analytic import Column
from autotune.energy.observer import counts_energy
from autotune.tuning import budget
from autotune.tuning.context import BUSY_ADVICE
from autotune.tuning.groups import GroupChoice, LayerGroup, assignment_of
from autotune.tuning.measure.load_monitor import BusyError
from autotune.tuning.measure.network_runner import NetworkRunner
from autotune.tuning.measure.paired import FEWEST_ROUNDS, Margin, cheapest, surely_cheapest
from autotune.tuning.measure.timing import Timing
from autotune.tuning.select import latency_limit
from autotune.tuning.select.assignment import Selection
from autotune.tuning.select.latency_limit import CostedChoice
from autotune.tuning.workload import Section

_log = logging.getLogger(__name__)

ChoiceCheck = Callable[[Iterable[tuple[FusedGroup, Config]]], None]  # raises CandidateError if a choice is at fault

_MOST_CHALLENGERS = 3  # where energy decides: the mix, the best whole finalist, and the fastest on one thread
_LEAST_LAYER_GAIN = 0.02  # a layer's time differs by nearly this between two builds
_READINGS_TO_RECORD = 3  # of the winner, where energy does not decide
_READING_ERROR = 0.05  # assumed of two programs' ratio of power, where the readings are too few to show it
_AIMS = 0.98, 0.9  # of a latency limit. The second is for when the first misses it after all
_ATTEMPTS_TO_MEET = 3


@dataclass(frozen=True)
class Verdict:
    """How the search's best fared against the choice that stands unless it is beaten."""

    baseline: Literal["default", "existing plan"]
    margin: Margin | None  # None if the search came to the very same choices
    sure_layers: int = 0  # that were kept although the whole network's race was too close to call
    layers_margin: Margin | None = None  # of those together


@dataclass(frozen=True)
class ComparisonOutcome:
    """What the deciding race showed."""

    winner: Timing
    default: Timing
    over_default: Margin
    verdict: Verdict | None  # None if no earlier choice was allowed


class _RoundCosts(NamedTuple):
    times_ms: Column
    energies_mj: Column


class NetworkComparison:
    """Compares assignments for one section. `tick` is called now and then, and `limit_ms` is the latency limit."""

    def __init__(
        self,
        section: Section,
        runner: NetworkRunner,
        selection: Selection,
        check: ChoiceCheck,
        tick: Callable[[], None],
        limit_ms: float = math.inf,
    ) -> None:
        self._section = section
        self._runner = runner
        self._selection = selection
        self._check = check
        self._tick = tick
        self._limit_ms = limit_ms
        self._objective = selection.objective
        self._energy_decides = counts_energy(selection.objective)

    def run(self, first: Timing, existing: Assignment | None, deadline: float) -> ComparisonOutcome:
        """Find the winner, given the default's `first` timing. Raise BusyError if the deciding race is disturbed."""
        default = first.assignment
        if existing is not None and not self._allows(existing):
            _log.info("the existing plan cannot stay, as this run could not have chosen it")
            existing = None
        baselines = [default, existing] if existing else [default]
        self._sure: Assignment | None = None  # the baseline, with the choices that clearly beat its own in screening
        run_seconds = first.total_ms / 1e3
        readings = FEWEST_ROUNDS * (len(baselines) + _MOST_CHALLENGERS) if self._energy_decides else _READINGS_TO_RECORD
        races_end = budget.racing_deadline(deadline, readings * self._runner.reading_seconds, self._energy_decides)
        races_end -= budget.checking_seconds([group.joined.flops for group in self._section.layer_groups])

        if self._limit_ms < math.inf:
            timings = self._race_within_limit(baselines, run_seconds, races_end)
        else:
            challengers = self._screen(baselines, existing, run_seconds, races_end)
            timings = self._deciding_race([*challengers, *baselines], races_end)
        if any(timing.is_disturbed for timing in timings):
            raise BusyError(f"the machine is too busy to time the whole network: {BUSY_ADVICE}")

        if self._energy_decides:
            timings = self._runner.meter(timings, deadline, self._tick)
        outcome = self._decide(timings, default, existing)
        known = {choice for each in baselines for choice in each.items()}
        self._check(choice for choice in outcome.winner.assignment.items() if choice not in known)
        if self._energy_decides:
            return outcome
        [winner] = self._runner.meter([outcome.winner], deadline, self._tick, _READINGS_TO_RECORD)
        return replace(outcome, winner=winner)

    def _deciding_race(self, assignments: Sequence[Assignment], deadline: float) -> list[Timing]:
        self._runner.keep(assignments)
        return self._runner.race(assignments, deadline, self._tick)

    def _screen(
        self, baselines: list[Assignment], existing: Assignment | None, run_seconds: float, races_end: float
    ) -> list[Assignment]:
        """Race the search's finalists, and return the assignments that go on to the deciding race."""
        deadline = budget.screening_deadline(races_end, has_latency_limit=False)
        wanted = (self._selection.assignment(self._section, rank) for rank in range(budget.FINALISTS))
        finalists = self._build_affordable(wanted, 1, len(baselines), run_seconds, deadline)
        _log.info("there is time for %d distinct finalists", len(finalists))
        # Only the whole network shows what the other operations and the waits of idle threads cost.
        fewest = self._runner.thread_counts[0]
        single_threaded = [self._selection.fastest_on(self._section, fewest)] if self._energy_decides else []
        round_seconds = 2 * self._runner.turn_seconds(run_seconds)
        if len(finalists) == 1 and not existing and not budget.can_build_and_race(deadline, 0, round_seconds):
            return [*finalists, *single_threaded]
        timings = self._runner.race([*finalists, *baselines], deadline, self._tick)
        if any(timing.is_disturbed for timing in timings):
            _log.info("the screening race was disturbed, so only the search's best goes on")
            return [finalists[0], *single_threaded]
        sure = self._mix(timings, baselines[-1])
        if not self._energy_decides:
            self._sure = sure
        if existing:  # another whole assignment would rewrite all of the plan, for a gain that no layer shows
            return [sure, *single_threaded]
        best_whole = self._cheapest([timing for timing in timings if self._allows(timing.assignment)])
        return [self._mix(timings, None), best_whole.assignment, *(single_threaded or [sure])]

    def _build_affordable(
        self, wanted: Iterable[Assignment], fewest: int, others: int, run_seconds: float, deadline: float
    ) -> list[Assignment]:
        """Build the first `fewest` assignments, and as many more as there is time to race beside some `others`."""
        built: list[Assignment] = []
        build_seconds = 0.0
        for number, assignment in enumerate(wanted):
            round_seconds = (len(built) + 1 + others) * self._runner.turn_seconds(run_seconds)
            if number >= fewest and not budget.can_build_and_race(deadline, build_seconds, round_seconds):
                break
            if assignment not in built:
                start = time.perf_counter()
                self._runner.build(assignment)
                built.append(assignment)
                build_seconds = max(build_seconds, time.perf_counter() - start)
                self._tick()
        return built

    def _race_within_limit(self, baselines: list[Assignment], run_seconds: float, races_end: float) -> list[Timing]:
        """Race the most frugal assignment, the fastest, and mixes that should just meet the latency limit."""
        deadline = budget.screening_deadline(races_end, has_latency_limit=True)
        trade_offs = self._selection.trade_offs(self._section, self._runner.thread_counts)
        frugal, fastest = trade_offs[:2]
        built = self._build_affordable(trade_offs, 2, len(baselines), run_seconds, deadline)
        timings = self._runner.race([*built, *baselines], deadline, self._tick)
        spans = [span for group in self._section.layer_groups for span in group.each_span()]
        choices = [self._median_costs(span, timings) for span in spans]
        fastest_timing = _timing_of(fastest, timings)
        layers_ms = sum(float(np.median(fastest_timing.of([unit]))) for unit in fastest)
        others_ms = fastest_timing.total_ms - layers_ms

        slowdown = 1.0
        for attempts_left in range(_ATTEMPTS_TO_MEET, 0, -1):
            mixes = [latency_limit.within(choices, aim * self._limit_ms / slowdown - others_ms) for aim in _AIMS]
            deadline = budget.attempt_deadline(races_end, attempts_left)
            timings = self._deciding_race([*mixes, frugal, fastest, *baselines], deadline)
            taken_ms = _timing_of(mixes[0], timings).total_ms
            _log.info("the mix takes %.4g ms, against a limit of %g ms", taken_ms, self._limit_ms)
            if _AIMS[-1] <= taken_ms / self._limit_ms <= 1 or budget.is_past(races_end):
                break
            # The machine drifts, and sleeping threads wake late, so aim again by what the mix really took.
            slowdown = taken_ms / (others_ms + latency_limit.time_ms(choices, mixes[0]))
        return timings

    def _round_costs(self, group: LayerGroup, timings: Sequence[Timing]) -> Mapping[GroupChoice, _RoundCosts]:
        """Return each allowed choice's costs in each round. Assignments that chose alike pool their times."""
        runs: dict[GroupChoice, list[list[Column]]] = {}
        for timing in timings:
            choice = group.choice_in(timing.assignment)
            if choice and self._selection.allows(self._section, choice):
                runs.setdefault(choice, []).append([timing.of([unit]) for unit, _ in choice])
        costs = {}
        for choice, watts in self._selection.watts(self._section, runs).items():
            times_ms = np.mean(runs[choice], axis=0)  # [unit][round]
            costs[choice] = _RoundCosts(times_ms.sum(axis=0), watts @ times_ms)
        return costs

    def _median_costs(self, group: LayerGroup, timings: Sequence[Timing]) -> list[CostedChoice]:
        return [
            CostedChoice(choice, float(np.median(costs.times_ms)), float(np.median(costs.energies_mj)))
            for choice, costs in self._round_costs(group, timings).items()
        ]

    def _mix(self, timings: Sequence[Timing], incumbent: Assignment | None) -> Assignment:
        """Return each group's cheapest choice, or the incumbent's unless that clearly loses."""
        return assignment_of([self._best_choice(group, timings, incumbent) for group in self._section.layer_groups])

    def _best_choice(self, group: LayerGroup, timings: Sequence[Timing], incumbent: Assignment | None) -> GroupChoice:
        rounds = self._round_costs(group, timings)
        choices = list(rounds)
        costs = [self._objective.log_cost(np.log(times), energies / times) for times, energies in rounds.values()]
        old = group.choice_in(incumbent) if incumbent else ()
        if old in choices:
            return choices[surely_cheapest(costs, choices.index(old), _LEAST_LAYER_GAIN)]
        return choices[cheapest(costs)]

    def _decide(self, timings: Sequence[Timing], default: Assignment, existing: Assignment | None) -> ComparisonOutcome:
        allowed = [timing for timing in timings if self._allows(timing.assignment)]
        eligible = [timing for timing in allowed if timing.total_ms <= self._limit_ms]
        if not eligible:
            raise latency_limit.missed(self._limit_ms, min(timing.total_ms for timing in allowed), "")
        baseline = next((timing for timing in eligible if timing.assignment == (existing or default)), None)
        challengers = [timing for timing in eligible if timing is not baseline]
        winner = self._cheapest(challengers or eligible)
        verdict = None
        if baseline is not None:
            margin = self._margin(baseline, winner)
            verdict = Verdict("existing plan" if existing else "default", margin if challengers else None)
            _log.info("the %s %s: %s", verdict.baseline, "loses" if margin.is_win else "stays", margin)
            if not margin.is_win:
                winner, verdict = self._sure_layers(baseline, challengers, verdict)
        default_timing = _timing_of(default, timings)
        return ComparisonOutcome(winner, default_timing, self._margin(default_timing, winner), verdict)

    def _sure_layers(self, baseline: Timing, challengers: Sequence[Timing], tie: Verdict) -> tuple[Timing, Verdict]:
        """Return the baseline with the layers that won in screening, if they have won again. Otherwise it stays."""
        sure = next((timing for timing in challengers if timing.assignment == self._sure), None)
        if sure is None:
            return baseline, tie
        old = baseline.assignment.items() - sure.assignment.items()
        new = sure.assignment.items() - baseline.assignment.items()
        before, after = (np.log(timing.of(dict(choices))) for timing, choices in ((baseline, old), (sure, new)))
        layers, whole = Margin.of(before, after), self._margin(baseline, sure)
        if not layers.is_win or whole.is_loss:
            return baseline, tie
        return sure, Verdict(tie.baseline, whole, sum(len(unit) for unit, _ in new), layers)

    def _allows(self, assignment: Assignment) -> bool:
        return self._selection.allows(self._section, assignment.items())

    def _log_costs(self, timing: Timing) -> Column:
        times, watts = (timing.totals_ms, timing.watts) if _has_few_readings(timing) else timing.paired()
        return np.asarray(self._objective.log_cost(np.log(times), watts))

    def _cheapest(self, timings: Sequence[Timing]) -> Timing:
        return timings[cheapest([self._log_costs(timing) for timing in timings])]

    def _margin(self, rival: Timing, ours: Timing) -> Margin:
        margin = Margin.of(self._log_costs(rival), self._log_costs(ours))
        return margin.widened(_READING_ERROR) if _has_few_readings(ours) else margin


def _has_few_readings(timing: Timing) -> bool:
    """Return whether it has readings, but too few for an interval of their own."""
    return 0 < len(timing.readings) < FEWEST_ROUNDS


def _timing_of(assignment: Assignment, timings: Sequence[Timing]) -> Timing:
    return next(timing for timing in timings if timing.assignment == assignment)
