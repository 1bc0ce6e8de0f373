"""Timing candidates inside the network, many layers on each pass.

A heat's programs must give the default's outputs. If they do not, or if one crashes or hangs, its candidates are
checked and timed alone, which shows whose fault that is.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from autotune.core.problem import Assignment, FusedGroup, SizedProblem
from autotune.costmodel.analytic import Column
from autotune.costmodel.defaults import default_config
from autotune.errors import AutotuneError
from autotune.system.workers import Died
from autotune.tuning import budget
from autotune.tuning.batches import CandidateBatch, Measured, Timer
from autotune.tuning.context import TuningContext
from autotune.tuning.groups import GroupChoice, assignment_of
from autotune.tuning.measure.heat import Heat
from autotune.tuning.measure.load_monitor import BusyError
from autotune.tuning.measure.network_runner import NetworkRunner
from autotune.tuning.measure.paired import FEWEST_ROUNDS, cheapest
from autotune.tuning.measure.sandbox import Sandbox
from autotune.tuning.measure.timing import Timing
from autotune.tuning.measure.trials import disturbed_trial, timed_trial
from autotune.tuning.workload import Section

_log = logging.getLogger(__name__)

# Of the largest output. Narrow types round each layer's result, so the algorithms' errors add up to far more.
_TOLERANCE = 1e-3
_NARROWED_TOLERANCE = 0.1
_MOST_FAILURES = 3  # of whole heats, after which all layers are timed alone
_MOST_ROUNDS = 16
_RACE_SECONDS = 0.6  # after which the fewest rounds are enough
_FEWEST_SITES_SHARE = 1 / 8  # of the distinct layers. Fewer batches are quicker to time alone
# For the estimate of a heat's time. The last is only a start: it is then learnt.
_USUAL_PROGRAMS = 5
_BUILD_SECONDS_A_LAYER = 0.001
_BATCH_SECONDS = 0.06


class NetworkTimer:
    """Times what it can in one section's network, whose `default` choices fill the other layers.

    `others` takes the rest: batches with no place in this network, too few for a heat, or too near the deadline.
    """

    def __init__(
        self,
        section: Section,
        runner: NetworkRunner,
        default: Timing,
        others: Timer,
        sandbox: Sandbox,
        context: TuningContext,
        tick: Callable[[], None],
    ) -> None:
        assert section.network
        self._section = section
        self._runner = runner
        self._default = default.assignment
        self._others = others
        self._sandbox = sandbox
        self._context = context
        self._tick = tick
        self._tolerance = _NARROWED_TOLERANCE if section.network.model.narrowings else _TOLERANCE
        self._sites = _sites(section)
        self._fewest_batches = max(1, int(_FEWEST_SITES_SHARE * len(self._sites)))
        runs_seconds = (1 + FEWEST_ROUNDS) * runner.turn_seconds(default.total_ms / 1e3)
        self._heat_seconds = _USUAL_PROGRAMS * (runs_seconds + _BUILD_SECONDS_A_LAYER * len(section.layers))
        self._batch_seconds = _BATCH_SECONDS
        self._failures = 0

    def batches_at_once(self, deadline: float) -> int:
        return max(self._affordable(deadline), self._others.batches_at_once(deadline))

    def measure(
        self, batches: Sequence[CandidateBatch], deadline: float, finalists: bool = False
    ) -> Iterator[list[Measured]]:
        waiting = list(batches)
        alone: list[CandidateBatch] = []
        while not finalists and not budget.is_past(deadline):
            placed, rest = self._placed(waiting, self._affordable(deadline))
            if len(placed) < self._fewest_batches:
                break
            waiting = rest
            if (measured := self._heat(placed)) is None:
                alone += placed.values()
            else:
                yield from measured
        waiting = [*alone, *waiting]
        while waiting and not budget.is_past(deadline):
            count = self._others.batches_at_once(deadline)
            yield from self._others.measure(waiting[:count], deadline, finalists)
            waiting = waiting[count:]

    def _affordable(self, deadline: float) -> int:
        """Return how many batches a heat has time for."""
        seconds = budget.heat_seconds(deadline) - self._heat_seconds
        count = int(min(seconds / self._batch_seconds, len(self._sites)))
        return count if count >= self._fewest_batches and self._failures < _MOST_FAILURES else 0

    def _placed(
        self, batches: Sequence[CandidateBatch], most: int
    ) -> tuple[dict[FusedGroup, CandidateBatch], list[CandidateBatch]]:
        """Give up to `most` batches a site each. Also return the others."""
        placed: dict[FusedGroup, CandidateBatch] = {}
        taken: set[int] = set()
        rest = []
        for batch in batches:
            site = next(filter(taken.isdisjoint, self._sites.get(batch.problem, ())), None)
            if site and len(placed) < most:
                placed[site] = batch
                taken.update(site)
            else:
                rest.append(batch)
        return placed, rest

    def _heat(self, placed: Mapping[FusedGroup, CandidateBatch]) -> list[list[Measured]] | None:
        """Return each batch's trials, or None if the heat has failed."""
        start = time.perf_counter()
        heat = Heat([[((site, each.config),) for each in batch.everyone] for site, batch in placed.items()])
        assignments = list(map(self._filled, heat.choices))
        try:
            error = self._runner.largest_error(assignments, self._default)
            if not error <= self._tolerance:
                raise AutotuneError(f"the outputs are off by {error:.1e}")
            timings = self._runner.race(assignments, time.perf_counter() + _RACE_SECONDS, self._tick, _MOST_ROUNDS)
        except BusyError:
            self._failures = _MOST_FAILURES
            return None
        except (AutotuneError, Died) as failure:
            _log.info("a heat has failed, so its layers are timed alone: %s", failure)
            self._failures += 1
            self._sandbox.restart()
            return None
        finally:
            self._runner.keep([self._default])
        seconds = time.perf_counter() - start
        _log.info("a heat of %d programs and %d batches took %.2f s", len(assignments), len(placed), seconds)
        self._batch_seconds = max((seconds - self._heat_seconds) / len(placed), _BATCH_SECONDS / 2)
        if timings[0].is_disturbed:
            self._failures += _MOST_FAILURES  # a layer's short rounds are likelier to fit between disturbances
            return [[(each, disturbed_trial(each)) for each in batch.candidates] for batch in placed.values()]
        log_times = heat.log_times(timings)
        return [
            self._trials(batch, log_times[site], _own_ms(heat, timings, site))
            for site, batch in enumerate(placed.values())
        ]

    def _filled(self, choices: Sequence[GroupChoice]) -> Assignment:
        """Return the assignment that has these choices, and defaults elsewhere."""
        tried = {index for choice in choices for unit, _ in choice for index in unit}
        kept = {unit: config for unit, config in self._default.items() if tried.isdisjoint(unit)}
        covered = tried.union(*kept)
        hardware = self._context.hardware
        for index, (_, problem) in enumerate(self._section.layers):
            if index not in covered:
                kept[index,] = default_config(problem, self._context.most_threads, hardware.target, hardware.machine)
        return assignment_of([*choices, tuple(kept.items())])

    def _trials(self, batch: CandidateBatch, log_times: Sequence[Column], own_ms: Sequence[Column]) -> list[Measured]:
        """Ratios count the neighbours that some candidates fuse, and others leave. Times are the layer's own."""
        baseline = 0 if batch.reference else cheapest(list(log_times))
        usual_ms = batch.reference[1].steady_time_ms if batch.reference else float(np.median(own_ms[baseline]))
        measured = []
        for option, candidate in list(enumerate(batch.everyone))[-len(batch.candidates) :]:
            ratio = float(np.exp(np.median(log_times[option] - log_times[baseline])))
            trial = timed_trial(candidate, own_ms[option].tolist(), ratio, usual_ms, self._context.energy.estimate)
            measured.append((candidate, trial))
        return measured


def _sites(section: Section) -> dict[SizedProblem, list[FusedGroup]]:
    """Where each problem can be tried. A chain and its layers start from opposite ends, so as not to meet."""
    sites: dict[SizedProblem, list[FusedGroup]] = defaultdict(list)
    for group in section.layer_groups:
        if group.pin:
            continue
        if len(group.members) > 1:
            sites[group.joined] += group.spans
        for span in reversed(group.spans):
            for index, member in zip(span, group.members, strict=True):
                sites[member].append((index,))
    return dict(sites)


def _own_ms(heat: Heat, timings: Sequence[Timing], site: int) -> list[Column]:
    """Each option's time in each round, without its neighbours'."""
    found = []
    for option, [(unit, _)] in enumerate(heat.options[site]):
        timing = timings[heat.programs_with(site, option)[0]]
        [place] = (place for place, part in enumerate(timing.parts) if part.unit == unit and part.config)
        found.append(timing.parts_ms[:, place] + 1e-9)
    return found
