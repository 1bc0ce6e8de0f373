"""One tuning run, from a workload to a plan. `Tuner.run` lists its steps."""

import functools
import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from autotune.core.problem import Assignment, Config, FusedGroup
from autotune.core.trial import DISTURBED, Trial
from autotune.costmodel.candidates import Candidate
from autotune.costmodel.hardware import Hardware
from autotune.errors import AutotuneError, warn
from autotune.jit.cache import CodeCache
from autotune.jit.host import Host
from autotune.jit.target import Target
from autotune.plan.matching import PlanMatcher
from autotune.plan.values import PlanContents
from autotune.runtime.thread_pool import ThreadPool
from autotune.store import Store
from autotune.tuning import budget
from autotune.tuning.batches import Timer
from autotune.tuning.context import BUSY_ADVICE, TuningContext
from autotune.tuning.groups import LayerGroup
from autotune.tuning.measure.layer_runner import LayerRunner
from autotune.tuning.measure.load_monitor import BusyError
from autotune.tuning.measure.network_runner import CandidateError, NetworkRunner
from autotune.tuning.measure.network_timer import NetworkTimer
from autotune.tuning.measure.probing import is_quiet, quiet_peak_rates
from autotune.tuning.measure.sandbox import Sandbox
from autotune.tuning.measure.timing import Timing
from autotune.tuning.result import Decision, TuningResult, numpy_shares, plan_of
from autotune.tuning.search.task import Task
from autotune.tuning.search.task_scheduler import TaskScheduler
from autotune.tuning.select.assignment import Selection
from autotune.tuning.select.end_to_end import ChoiceCheck, NetworkComparison
from autotune.tuning.select.incumbent import choose_without_network, existing_choices, with_pins
from autotune.tuning.workload import Section, Workload

_log = logging.getLogger(__name__)

_MOST_FAILURES = 20  # of candidates inside one network, after which the fault is taken to be the network's
_T = TypeVar("_T")


@dataclass(frozen=True)
class _TimedNetwork:
    """A section that runs as a whole, and its first timing, with the choices that it has without a plan."""

    runner: NetworkRunner
    default: Timing


class Tuner:
    """Makes a plan for one workload on one machine. `existing` is the plan to beat, if there is one."""

    def __init__(
        self,
        workload: Workload,
        context: TuningContext,
        store: Store,
        existing: PlanContents | None,
        progress: Callable[[str], None],
    ) -> None:
        self._workload = workload
        self._context = context
        self._store = store
        self._progress = progress
        self._machine = context.hardware.machine
        self._sections = with_pins(existing, workload.sections, context.space)
        self._incumbents = [existing_choices(existing, section, context) for section in self._sections]

    @property
    def layer_groups(self) -> list[LayerGroup]:
        return [layer_group for section in self._sections for layer_group in section.layer_groups]

    def run(self, deadline: float, exhaustive: bool) -> TuningResult:
        """Measure on this machine until `deadline`, or until nothing is left to gain."""
        with Sandbox(Host(self._context.space.target, self._machine)) as sandbox:
            thread_pool, cache, compile_pool = sandbox.local.thread_pool, sandbox.cache, sandbox.compile_pool
            self._measure_peak_rates(thread_pool, cache)
            sandbox.start()
            layer_runner = LayerRunner(sandbox, self._workload.cold_floats, self._context.seed, self._context.energy)
            scheduler = self._load_tasks()
            start = time.perf_counter()
            has_the_cores = functools.partial(is_quiet, self._machine, thread_pool, cache)
            with compile_pool.giving_up(budget.busy_setup_deadline(deadline), has_the_cores):
                networks = self._time_defaults(scheduler, sandbox)
            deadlines = self._divide_budget(scheduler, networks, start, deadline)
            timer = self._timer(scheduler, networks, layer_runner, sandbox)
            ended_early = self._search_layers(scheduler, timer, deadlines.search, exhaustive)
            selection = _selection(scheduler)
            with compile_pool.giving_up(deadline, has_the_cores):
                decisions = self._compare_networks(scheduler, selection, networks, layer_runner, deadlines)
            self._read_chosen_layers(scheduler, layer_runner, decisions, deadline)
        if not _warn_of_unmeasured(scheduler, exhaustive, ended_early) and self._context.energy.can_read:
            _warn_of_unread(scheduler.context, selection)
        return self._result(scheduler, selection, decisions, ended_early)

    def predict(self) -> TuningResult:
        """Choose from stored rows and the cost model alone."""
        scheduler = self._load_tasks()
        selection = replace(_selection(scheduler), takes_guesses=True)
        return self._result(scheduler, selection, self._decide_all_by_layers(selection), ended_early=False)

    def conclude(self, ended_early: bool, exhaustive: bool, lost_workers: bool) -> TuningResult:
        """Choose from the rows that a cluster's workers have just stored, with no network to time."""
        scheduler = self._load_tasks()
        selection = _selection(scheduler)
        if not _warn_of_unmeasured(scheduler, exhaustive, ended_early, lost_workers):
            _warn_of_unread(scheduler.context, selection)
        return self._result(scheduler, selection, self._decide_all_by_layers(selection), ended_early)

    def _measure_peak_rates(self, thread_pool: ThreadPool, cache: CodeCache) -> None:
        """Store the machine's peak rates for the cost model, unless it is too busy to show them."""
        rates = quiet_peak_rates(self._machine, thread_pool, cache)
        _log.info("peak rates: %s", rates or "not measured, as the machine is busy")
        if rates:
            self._store.add_limits(self._machine, rates)

    def _load_tasks(self) -> TaskScheduler:
        """Make a task for each problem, from the stored peak rates and trials."""
        space = self._context.space
        hardware = Hardware.of(self._machine, space.target, self._store.limits(self._machine))
        scheduler = TaskScheduler(self.layer_groups, replace(self._context, hardware=hardware), self._store)
        scheduler.refuse_faulty_pins()
        for name in sorted(space.overridden):
            lacking = [task for task in scheduler.tasks.values() if name in task.algorithms and task.lacks(name)]
            if lacking:
                warn(
                    f"no combination in {name}'s search space is legal for {len(lacking)} of the shapes, "
                    f"such as {lacking[0].problem.shape_text}, so it is not tried there: add smaller tiles"
                )
        return scheduler

    def _time_defaults(self, scheduler: TaskScheduler, sandbox: Sandbox) -> dict[int, _TimedNetwork]:
        """Build and time each section's network. Return those that run, by the section's index."""
        self._progress("compiling")
        networks = {}
        for index, section in enumerate(self._sections):
            if not section.network:
                continue
            runner = NetworkRunner(section.network, scheduler.context, sandbox)
            try:
                networks[index] = _TimedNetwork(runner, self._time_default(scheduler, runner, section))
            except BusyError as error:
                warn(f"layers are only timed alone, as {error}")
            except AutotuneError as error:
                inputs = "the samples" if section.network.feeds else "made-up inputs"
                warn(f"the network does not run on {inputs}, so its layers are only timed alone: {error}")
        return networks

    def _time_default(self, scheduler: TaskScheduler, runner: NetworkRunner, section: Section) -> Timing:
        """Time the default choices. If one of them fails, the best that are known take their place."""
        matcher = PlanMatcher(None, self._context.most_threads, self._context.space.target, self._machine)
        untried = [matcher.choose(section.layers, section.chains)]

        def time_briefly() -> Timing:
            assignment = untried.pop() if untried else _selection(scheduler).assignment(section, 0)
            [timing] = runner.race([assignment], 0, lambda: None)
            return timing

        return _retrying_without_failures(scheduler, time_briefly)

    def _divide_budget(
        self, scheduler: TaskScheduler, networks: dict[int, _TimedNetwork], start: float, end: float
    ) -> budget.Deadlines:
        """Set the later steps' deadlines, by what the networks have taken since `start`."""
        now = time.perf_counter()
        reading_seconds = self._context.energy.reading_seconds
        costs = budget.NetworkCosts(
            setup_seconds=now - start,
            run_seconds=sum(network.default.total_ms for network in networks.values()) / 1e3,
            reading_seconds=len(networks) * reading_seconds,
        )
        last_readings_seconds = budget.layer_readings_seconds(len(scheduler.tasks), reading_seconds)
        deadlines = budget.Deadlines.divide(start, end, costs, last_readings_seconds)
        _log.info("of the %.1f s left, the search may take %.1f s, given %s", end - now, deadlines.search - now, costs)
        return deadlines

    def _timer(
        self, scheduler: TaskScheduler, networks: dict[int, _TimedNetwork], alone: LayerRunner, sandbox: Sandbox
    ) -> Timer:
        """Return what times the candidates: inside a network of fixed size, unless each one's power is wanted."""
        context = scheduler.context
        timer: Timer = alone
        if context.saves_energy or context.energy.reads_every_candidate:
            return timer
        tick = functools.partial(self._show_trials, scheduler)
        for index, network in reversed(networks.items()):
            section = self._sections[index]
            if section.network and section.network.is_one_program:
                timer = NetworkTimer(section, network.runner, network.default, timer, sandbox, context, tick)
        return timer

    def _search_layers(self, scheduler: TaskScheduler, timer: Timer, deadline: float, exhaustive: bool) -> bool:
        """Time candidates for each layer. Return whether the search ended before its time was up."""
        tick = functools.partial(self._show_trials, scheduler)
        ended_early = scheduler.run(timer, deadline, tick, "exhausted" if exhaustive else "early")
        _log.info("the search measured %d candidates, of which %d failed", scheduler.measured, scheduler.failed)
        return ended_early

    def _compare_networks(
        self,
        scheduler: TaskScheduler,
        selection: Selection,
        networks: dict[int, _TimedNetwork],
        layer_runner: LayerRunner,
        deadlines: budget.Deadlines,
    ) -> list[Decision]:
        """Decide each section: on the whole network where that runs, and otherwise by its layers' times."""
        layer_runner.release()
        compared = {}
        for done, (index, network) in enumerate(networks.items()):
            deadline = deadlines.next_comparison(len(networks) - done)
            check = functools.partial(_check, layer_runner, self._sections[index], self._context.space.target)
            decision = compared[index] = self._compare_network(scheduler, selection, index, network, check, deadline)
            if decision:
                network.runner.keep_code(decision.assignment)
            network.runner.keep([])
        indices = range(len(self._sections))
        return [compared.get(index) or self._decide_by_layers(index, selection) for index in indices]

    def _compare_network(
        self,
        scheduler: TaskScheduler,
        selection: Selection,
        index: int,
        network: _TimedNetwork,
        check: ChoiceCheck,
        deadline: float,
    ) -> Decision | None:
        """Time the search's best against the existing plan and the default. Return None if that decides nothing."""
        section = self._sections[index]
        incumbent = self._incumbents[index]
        tick = functools.partial(self._progress, "timing the network")
        limit_ms = self._context.max_latency_ms or math.inf
        comparison = NetworkComparison(section, network.runner, selection, check, tick, limit_ms)
        existing = incumbent.assignment if incumbent else None
        try:
            outcome = _retrying_without_failures(scheduler, lambda: comparison.run(network.default, existing, deadline))
        except BusyError as error:
            return self._keep_baseline(index, network.default.assignment, selection, error)
        return Decision(section, outcome.winner.assignment, incumbent, outcome)

    def _keep_baseline(
        self, index: int, default: Assignment, selection: Selection, error: BusyError
    ) -> Decision | None:
        """Keep the existing plan or else the default, if allowed, since no fair timing has beaten them."""
        section = self._sections[index]
        incumbent = self._incumbents[index]
        baselines = {"existing plan": incumbent.assignment} if incumbent else {}
        if not self._context.max_latency_ms:
            baselines["default"] = default
        for name, assignment in baselines.items():
            if selection.allows(section, assignment.items()):
                warn(f"the {name} stays, as {error}")
                return Decision(section, assignment, incumbent, is_provisional=True)
        warn(f"layers are chosen by their own times and predictions, as {error}")
        return None

    def _decide_all_by_layers(self, selection: Selection) -> list[Decision]:
        return [self._decide_by_layers(index, selection) for index in range(len(self._sections))]

    def _decide_by_layers(self, index: int, selection: Selection) -> Decision:
        section = self._sections[index]
        incumbent = self._incumbents[index]
        _log.info("section %d is decided by its layers' own times", index)
        return Decision(section, choose_without_network(section, incumbent, selection, self._context), incumbent)

    def _read_chosen_layers(
        self, scheduler: TaskScheduler, runner: LayerRunner, decisions: Sequence[Decision], deadline: float
    ) -> None:
        """Take the energy readings that the plan's layers still lack."""
        chosen = [
            (decision.section.problem(unit), config)
            for decision in decisions
            for unit, config in decision.assignment.items()
        ]
        scheduler.read_choices(runner, deadline, functools.partial(self._show_trials, scheduler), chosen)

    def _show_trials(self, scheduler: TaskScheduler) -> None:
        self._progress(f"{scheduler.measured} trials")

    def _result(
        self, scheduler: TaskScheduler, selection: Selection, decisions: Sequence[Decision], ended_early: bool
    ) -> TuningResult:
        return TuningResult(
            plan=plan_of(self._workload.label, decisions, selection, self._context),
            verdicts=[each.outcome.verdict if each.outcome else None for each in decisions if each.section.network],
            measured=scheduler.measured,
            reused=scheduler.reused,
            failed=scheduler.failed,
            untuned_shapes=sum(not task.is_measured for task in _layer_tasks(scheduler)),
            ended_early=ended_early and not any(decision.is_provisional for decision in decisions),
            numpy_shares=numpy_shares(decisions),
        )


def _selection(scheduler: TaskScheduler) -> Selection:
    by_readings = scheduler.context.saves_energy and scheduler.can_rank_by_readings
    return Selection(scheduler.tasks, scheduler.context.objective, by_readings)


def _layer_tasks(scheduler: TaskScheduler) -> list[Task]:
    """Return the tasks of single layers, without those of fused chains."""
    return [task for task in scheduler.tasks.values() if len(task.problem.chain) == 1]


def _check(runner: LayerRunner, section: Section, target: Target, choices: Iterable[tuple[FusedGroup, Config]]) -> None:
    """Check each choice alone, as a whole network's outputs can hide a fault. Raise for the first that fails."""
    candidates = [Candidate.settle(section.problem(unit), config, target) for unit, config in choices]
    for candidate, trial in runner.failures([each for each in candidates if each]):
        if trial.status == DISTURBED:
            raise BusyError(f"the machine is too busy to check the layers: {BUSY_ADVICE}")
        config = candidate.config
        fault = f"{config.algorithm} with {config.params} fails for {trial.problem.shape_text}, as {trial.detail}"
        raise CandidateError(fault, trial)
    runner.release()


def _retrying_without_failures(scheduler: TaskScheduler, action: Callable[[], _T]) -> _T:
    """Call `action`. If a candidate fails inside the network, store that, so that the next try does without it."""
    failed: set[Trial] = set()
    while True:
        try:
            return action()
        except CandidateError as error:
            if error.trial in failed or len(failed) == _MOST_FAILURES:
                raise
            failed.add(error.trial)
            scheduler.add_failure(error.trial)
            scheduler.refuse_faulty_pins()
            warn(f"{error}: it is left out")


def _warn_of_unmeasured(
    scheduler: TaskScheduler, exhaustive: bool, ended_early: bool, lost_workers: bool = False
) -> bool:
    """Warn of shapes or candidates that should have been timed and were not. Return whether there are any."""
    tasks = _layer_tasks(scheduler)
    untuned = sum(not task.is_measured for task in tasks)
    shapes = f"{untuned} of the {len(tasks)} shapes"
    was_busy = any(not scheduler.tasks[candidate.problem].is_measured for candidate in scheduler.disturbed)
    if untuned and lost_workers:
        warn(f"for want of workers, {shapes} are still untuned: run again")
    elif untuned and was_busy:
        warn(f"the machine was busy, so {shapes} are still untuned: {BUSY_ADVICE}")
    elif untuned:
        warn(f"the budget ran out with {shapes} still untuned: run again, or give a larger budget")
    elif exhaustive and scheduler.disturbed:
        warn(f"the machine was busy, so not every candidate was measured: {BUSY_ADVICE}")
    elif exhaustive and not ended_early:
        lack = "workers" if lost_workers else "budget"
        warn(f"the {lack} ran out before every candidate was measured: run again to go on")
    else:
        return False
    return True


def _warn_of_unread(context: TuningContext, selection: Selection) -> None:
    """Warn if energy decided, and was estimated although there is a meter."""
    if context.saves_energy and context.energy.meter and not selection.by_readings:
        name, _ = context.energy.meter
        warn(
            f"the budget ran out before the {name} meter had read every shape's finalists, so layers were "
            "chosen by the estimate: run again, or give a larger budget"
        )
