"""The task scheduler: which problem gets the next measurements, and when more are no longer worth their time."""

import itertools
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from autotune.core.machine import Machine
from autotune.core.objective import OBJECTIVES, Objective
from autotune.core.problem import Config, SizedProblem
from autotune.core.trial import BLAMELESS, DISTURBED, Trial
from autotune.costmodel.calibration import MOST_ROWS, residuals_of
from autotune.costmodel.candidates import Candidate
from autotune.costmodel.samples import samples
from autotune.energy import estimate
from autotune.errors import AutotuneError, warn
from autotune.kernels.registry import is_current
from autotune.tuning import budget
from autotune.tuning.batches import CandidateBatch, Timer
from autotune.tuning.context import BUSY_ADVICE, TuningContext
from autotune.tuning.groups import LayerGroup
from autotune.tuning.search import finalists
from autotune.tuning.search.acquisition import SearchPolicy
from autotune.tuning.search.calibrator import Calibrator
from autotune.tuning.search.task import Task

_log = logging.getLogger(__name__)

_BATCH_SIZE = 4
_EXHAUSTIVE_BATCH_SIZE = 12
_FIRST_BATCH_TRIES = 3  # for an algorithm whose favourites fail
# A batch is measured if it is expected to save this share of its task's cost, and this of the network's each second.
_LEAST_GAIN = 0.005
_LEAST_GAIN_A_SECOND = 5e-4
# What a candidate takes: compiling, then a check and some ten runs. The clock would make no two searches alike.
_COMPILE_SECONDS = 0.04
_SECONDS_A_LAYER_MS = 0.012
_FIRST_BATCH_SLOWNESS = 3  # it has the slow algorithms too, and waits for the float64 result
_MOST_OVERRUN_SECONDS = 1
_FUSION_SCALE = 0.06  # the lead, as a logarithm, at which the odds that a chain ends up fused are e to 1
# Disturbed batches in a row: of any tasks, before the user is told, and of one, before it is left for another run.
_DISTURBED_TO_WARN = 3
_MOST_DISTURBED = 12

# When nothing is left to gain, or to measure. "never" goes on as "early" would have, for studying the search.
Stop = Literal["early", "exhausted", "never"]


class TrialStore(Protocol):
    """What `Store` does for a search. On a cluster's worker, messages to the client stand in for it."""

    def add(self, machine: Machine, *trials: Trial) -> None: ...

    def trials(
        self, machine: Machine | None = None, problems: Collection[SizedProblem] | None = None, newest: int = -1
    ) -> list[tuple[Machine, Trial]]: ...

    def metered(self, machine: Machine, newest: int) -> list[Trial]: ...


@dataclass(frozen=True)
class _SearchPhase:
    """A part of the search: what it measures with, until when, and what it calls after each batch."""

    timer: Timer
    deadline: float
    tick: Callable[[], None]

    @property
    def is_over(self) -> bool:
        return budget.is_past(self.deadline)

    def until(self, deadline: float) -> "_SearchPhase":
        return replace(self, deadline=deadline)


class TaskScheduler:
    """Searches all of a network's problems. It starts from this machine's stored trials, and stores each new one."""

    def __init__(self, layer_groups: Sequence[LayerGroup], context: TuningContext, store: TrialStore) -> None:
        self.context = context
        self.measured = 0
        self.failed = 0
        self.disturbed: set[Candidate] = set()  # in this run, and not measured since
        self._layer_groups = layer_groups
        self._store = store
        self._best_ms: dict[SizedProblem, float] = {}
        self._gains: dict[SizedProblem, float] = {}
        self._disturbed_batches = Counter[SizedProblem]()  # in a row, up to each task's latest
        self._disturbed_streak = 0  # the same, whatever the tasks
        self._has_warned = False

        problems = _problems_of(layer_groups, context)
        stored = _stored_trials(problems, context, store)
        self.reused = len(stored)
        self._calibrator = _calibrator_for(problems, context, store, self.reused)
        self.tasks = {problem: Task(problem, context, self._calibrator) for problem in problems}
        self._policies = {task: SearchPolicy(task) for task in self.tasks.values()}
        for candidate, trial in stored:
            self.tasks[trial.problem].add(candidate, trial)
        self._fit_power_estimate()
        self._calibrate_if_stale()
        shares = self._time_shares()
        self._heaviest_first = sorted(self.tasks.values(), key=lambda task: -shares.get(task.problem, 0))
        _log.info("%d tasks, with %d stored trials", len(self.tasks), self.reused)

    @property
    def can_rank_by_readings(self) -> bool:
        """Whether every task has readings of its leaders, so that energy needs no estimate."""
        tasks = [task for task in self.tasks.values() if task.has_candidates()]
        return self.context.energy.meter is not None and all(map(finalists.has_read_leaders, tasks))

    def run(self, timer: Timer, deadline: float, tick: Callable[[], None], stop: Stop) -> bool:
        """Search until `deadline`. Return whether it ended sooner, with nothing left to gain or to measure."""
        whole = _SearchPhase(timer, deadline, tick)
        self._measure_essentials(whole)
        timing = whole.until(self._timing_deadline(deadline))
        self._try_every_algorithm(timing)
        is_finished = True
        if self.context.max_latency_ms:
            for_speed = timing.until(budget.speed_search_deadline(timing.deadline))
            is_finished = self._improve(for_speed, OBJECTIVES["time"], stop)
        is_finished &= self._improve(timing, self.context.objective, stop)
        self._measure_first_batches(timing, self._heaviest_first, 1)  # for other objectives, and for studies
        self._calibrate()
        self._read_finalists(whole, self._heaviest_first)
        return is_finished and not any(self._disturbed_batches.values())

    def read_choices(
        self, timer: Timer, deadline: float, tick: Callable[[], None], choices: Iterable[tuple[SizedProblem, Config]]
    ) -> None:
        """Take an energy reading of each choice that has none, as far as there is a meter and time."""
        for problem, config in dict.fromkeys(choices):
            if not self.context.energy.can_read:
                return
            row = self.tasks[problem].evaluate(config)
            if not row.reading:
                self._read(_SearchPhase(timer, deadline, tick), [row.candidate])

    def add_failure(self, trial: Trial) -> None:
        """Record a failure that was found outside the search, such as inside a network."""
        task = self.tasks.get(trial.problem)
        candidate = Candidate.settle(trial.problem, trial.config, self.context.space.target)
        if task and candidate and not task.history.is_faulty(candidate):
            self._record(candidate, trial)

    def refuse_faulty_pins(self) -> None:
        for pin in self._pins():
            if self.tasks[pin.problem].history.is_faulty(pin):
                raise AutotuneError(
                    f"the pinned {pin.config.algorithm} with {pin.config.params} fails for {pin.problem.shape_text}, "
                    "as the database's status and detail show: change it with 'autotune plan pin' or 'plan unpin'"
                )

    def _pins(self) -> list[Candidate]:
        target = self.context.space.target
        pins = (Candidate.settle(group.joined, group.pin, target) for group in self._layer_groups if group.pin)
        return list(dict.fromkeys(filter(None, pins)))

    def _measure_essentials(self, phase: _SearchPhase) -> None:
        """Check the pins, and time one new task, so that even the shortest run leaves something to build on."""
        endless = phase.until(math.inf)
        self._measure(endless, [[pin] for pin in self._pins() if not self.tasks[pin.problem].history.has(pin)])
        self.refuse_faulty_pins()
        unmeasured = [task for task in self._heaviest_first if not task.is_measured]
        affordable = [task for task in unmeasured if self._has_time_for(task, phase)]
        chosen = affordable or sorted(unmeasured, key=lambda task: task.problem.flops)
        self._measure_first_batches(endless, chosen[:1], self.context.most_threads)

    def _has_time_for(self, task: Task, phase: _SearchPhase) -> bool:
        """Return whether a first batch would end near enough to the deadline. A huge layer's takes many seconds."""
        seconds = (
            len(task.algorithms) * _SECONDS_A_LAYER_MS * _FIRST_BATCH_SLOWNESS * self._best_ms.get(task.problem, 0)
        )
        return not budget.is_past(phase.deadline + _MOST_OVERRUN_SECONDS - seconds) or seconds < _MOST_OVERRUN_SECONDS

    def _timing_deadline(self, deadline: float) -> float:
        energy = self.context.energy
        count = sum(map(finalists.expected_readings, self.tasks.values())) if energy.can_read else 0
        seconds = budget.layer_readings_seconds(count, energy.reading_seconds)
        return budget.layer_timing_deadline(deadline, seconds, self.context.saves_energy)

    def _try_every_algorithm(self, phase: _SearchPhase) -> None:
        """Time each algorithm once for each task. To save energy, do so on one thread too."""
        tasks = self._heaviest_first
        if self.context.saves_energy:  # the estimate guides the search, so fit it to this machine first
            self._measure_first_batches(phase, tasks[:1], 1)
            self._read_finalists(phase, tasks[:1])
        self._measure_first_batches(phase, tasks, self.context.most_threads)
        if self.context.saves_energy:
            self._measure_first_batches(phase, tasks, 1)

    def _measure_first_batches(self, phase: _SearchPhase, tasks: Sequence[Task], threads: int) -> None:
        if threads < self.context.most_threads:  # or these might be all the rows that a problem has
            tasks = [task for task in tasks if not self._disturbed_batches[task.problem]]
        waiting = list(tasks)
        while waiting and not phase.is_over:
            count = phase.timer.batches_at_once(phase.deadline)
            together, waiting = waiting[:count], waiting[count:]
            for _ in range(_FIRST_BATCH_TRIES):
                affordable = [task for task in together if not phase.is_over and self._has_time_for(task, phase)]
                self._measure(phase, [self._policies[task].first_batch(threads) for task in affordable])

    def _improve(self, phase: _SearchPhase, objective: Objective, stop: Stop) -> bool:
        """Measure the most promising batches, round by round. Return whether they ran out before the time did."""
        active = list(self._heaviest_first)
        is_exhaustive = stop == "exhausted"
        size = _EXHAUSTIVE_BATCH_SIZE if is_exhaustive else _BATCH_SIZE
        self._gains.clear()
        for number in itertools.count():
            if number == 1:  # shows how this machine scales, before much is decided on that
                self._measure_first_batches(phase, self._heaviest_first[:1], 1)
            if phase.is_over:
                break
            self._calibrate_if_stale()
            active = [task for task in active if self._disturbed_batches[task.problem] < _MOST_DISTURBED]
            affordable = [task for task in active if self._has_time_for(task, phase)]
            chosen = self._next_tasks(affordable, size, objective, takes_any_gain=stop != "early")
            chosen = chosen[: phase.timer.batches_at_once(phase.deadline)]
            if not chosen and self._widen(phase, affordable, objective):
                continue
            if not chosen:
                _log.info("the search for %s ends: no batch is worth measuring", objective.name)
                return len(affordable) == len(active)
            batches = {task: self._policies[task].propose(size, objective, is_exhaustive) for task in chosen}
            _log.info("the next batches are of %d tasks", len(batches))
            exhausted = {task for task, batch in batches.items() if not batch}
            active = [task for task in active if task not in exhausted]
            self._measure(phase, list(batches.values()))
        _log.info("the search for %s ends: its time is up", objective.name)
        return False

    def _widen(self, phase: _SearchPhase, tasks: Sequence[Task], objective: Objective) -> bool:
        """With time to spare, look for gains among more candidates. Return whether any were listed."""
        widened = [task for task in tasks if not phase.is_over and self._policies[task].widen(objective)]
        for task in widened:
            self._gains.pop(task.problem, None)
        return bool(widened)

    def _next_tasks(self, active: Sequence[Task], size: int, objective: Objective, takes_any_gain: bool) -> list[Task]:
        """Rank the tasks that are worth a batch, by what that is expected to save the network for each second."""
        shares = self._time_shares()
        rates: dict[Task, float] = {}
        for task in active:
            problem = task.problem
            if problem not in shares:
                continue
            if problem not in self._gains:
                self._gains[problem] = self._policies[task].expected_gain(size, objective)
            gain = self._gains[problem]
            if takes_any_gain:  # where none is expected, the tasks with few trials go first
                gain += _LEAST_GAIN / (1 + len(task.trials) / size)
            seconds = size * (_COMPILE_SECONDS + _SECONDS_A_LAYER_MS * self._best_ms[problem])
            rate = gain * shares[problem] / seconds
            if takes_any_gain or (gain >= _LEAST_GAIN and rate >= _LEAST_GAIN_A_SECOND):
                rates[task] = rate / 2 ** self._disturbed_batches[problem]  # others may fit between disturbances
        return sorted(rates, key=lambda task: -rates[task])

    def _time_shares(self) -> dict[SizedProblem, float]:
        """Return each problem's share of the network's time. A chain and its layers count by their odds of use."""
        best_ms = self._best_ms
        for problem, task in self.tasks.items():
            # Layers can run apart if their chain has nothing that works.
            if problem not in best_ms and (len(problem.chain) == 1 or task.has_candidates()):
                best_ms[problem] = task.ranking(OBJECTIVES["time"])[0].time_ms
        times_ms: dict[SizedProblem, float] = defaultdict(float)
        pinned_ms = 0.0
        for group in self._layer_groups:
            repeats = len(group.spans)
            joined = group.joined
            if group.pin:  # takes its time, but there is nothing to search for
                pinned_ms += repeats * best_ms.get(joined, 0)
                continue
            chance_fused = 0.0
            if len(group.members) > 1 and joined in best_ms:
                lead = math.log(sum(best_ms[member] for member in group.members) / best_ms[joined])
                chance_fused = (1 + math.tanh(lead / _FUSION_SCALE / 2)) / 2
                times_ms[joined] += repeats * chance_fused * best_ms[joined]
            for member in group.members:
                times_ms[member] += repeats * (1 - chance_fused) * best_ms[member]
        total_ms = pinned_ms + sum(times_ms.values())
        return {problem: time_ms / total_ms for problem, time_ms in times_ms.items()}

    def _read_finalists(self, phase: _SearchPhase, tasks: Sequence[Task]) -> None:
        """Take the energy readings that tasks lack. Leaders come first, and again after each new timing."""
        leaders = finalists.unread_leaders
        for stages in (leaders, leaders), (finalists.unread_finalists, leaders):
            for task, unread in itertools.product(tasks, stages):
                if self.context.energy.can_read and not phase.is_over:
                    self._read(phase, unread(task))
        self._fit_power_estimate()

    def _read(self, phase: _SearchPhase, candidates: Sequence[Candidate]) -> None:
        """Measure one task's candidates with energy readings. A reading that would end too late is not begun."""
        last_start = phase.deadline - self.context.energy.reading_seconds
        self._measure(phase.until(last_start), [candidates], are_finalists=True)

    def _measure(
        self, phase: _SearchPhase, batches: Sequence[Sequence[Candidate]], are_finalists: bool = False
    ) -> None:
        """Time and record the batches. Each holds candidates of one task."""
        by_threads = []
        for batch in filter(None, batches):
            history = self.tasks[batch[0].problem].history
            for threads in sorted({candidate.config.threads for candidate in batch}, reverse=True):
                alike = [candidate for candidate in batch if candidate.config.threads == threads]
                by_threads.append(CandidateBatch(alike, history.reference(threads)))
        if not by_threads or phase.is_over:
            return
        for measured in phase.timer.measure(by_threads, phase.deadline, are_finalists):
            for candidate, trial in measured:
                self._record(candidate, trial)
            self._count_disturbance(measured[0][0].problem, any(trial.status == DISTURBED for _, trial in measured))
            phase.tick()

    def _record(self, candidate: Candidate, trial: Trial) -> None:
        """Store a trial and tell its task. A disturbed candidate is stored once, and stays untried."""
        machine = self.context.hardware.machine
        _log.debug("%s with %s: %s, %s ms", trial.problem.shape_text, trial.config, trial.status, trial.time_ms)
        if trial.status == DISTURBED:
            if candidate not in self.disturbed:
                self.disturbed.add(candidate)
                self._store.add(machine, trial)
            return
        self.disturbed.discard(candidate)
        self._store.add(machine, trial)
        self.tasks[trial.problem].add(candidate, trial)
        self.measured += 1
        if trial.status != "ok":
            self.failed += 1
        self._best_ms.pop(trial.problem, None)
        self._gains.pop(trial.problem, None)

    def _count_disturbance(self, problem: SizedProblem, was_disturbed: bool) -> None:
        if not was_disturbed:
            self._disturbed_batches[problem] = 0
            self._disturbed_streak = 0
            return
        self._disturbed_batches[problem] += 1
        self._disturbed_streak += 1
        if self._disturbed_streak == _DISTURBED_TO_WARN and not self._has_warned:
            self._has_warned = True
            warn(f"the machine is too busy to measure well, so disturbed timings are left out: {BUSY_ADVICE}")

    def _calibrate_if_stale(self) -> None:
        if self._calibrator.is_stale(self.measured + self.reused):
            self._calibrate()

    def _calibrate(self) -> None:
        residuals = (each for task in self.tasks.values() for each in task.residuals())
        self._calibrator.fit(residuals, self.measured + self.reused)
        self._gains.clear()

    def _fit_power_estimate(self) -> None:
        self.context.energy.learn(self._store.metered(self.context.hardware.machine, estimate.MOST_ROWS))


def _problems_of(layer_groups: Sequence[LayerGroup], context: TuningContext) -> list[SizedProblem]:
    """Return each distinct layer, and each distinct chain that may be fused."""
    problems = [member for group in layer_groups for member in group.members]
    for group in layer_groups:
        if len(group.members) > 1 and (group.pin or context.space.takes_chain(group.joined)):
            problems.append(group.joined)
    return list(dict.fromkeys(problems))


def _stored_trials(
    problems: Sequence[SizedProblem], context: TuningContext, store: TrialStore
) -> list[tuple[Candidate, Trial]]:
    """Return this machine's trials that still hold for these problems."""
    stored_as: dict[SizedProblem, list[SizedProblem]] = defaultdict(list)
    for problem in problems:
        stored_as[problem.as_stored].append(problem)
    found = []
    for machine, trial in store.trials(context.hardware.machine, stored_as):
        if not is_current(machine, trial) or trial.status in BLAMELESS:
            continue
        for problem in stored_as[trial.problem]:
            if candidate := Candidate.settle(problem, trial.config, context.hardware.target):
                found.append((candidate, replace(trial, problem=problem)))
    return found


def _calibrator_for(
    problems: Sequence[SizedProblem], context: TuningContext, store: TrialStore, own_rows: int
) -> Calibrator:
    """Return a calibrator that knows this machine's newest rows for all other problems."""
    ours = {problem.as_stored for problem in problems}
    newest = store.trials(context.hardware.machine, newest=MOST_ROWS + own_rows)
    others = [(machine, trial) for machine, trial in newest if trial.problem not in ours]
    residuals = residuals_of(samples(others, lambda _: context.hardware), context.model)
    return Calibrator(context.model, list(residuals))
