"""Having a worker time assignments inside the running network, where caches and neighbours are real."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import methodcaller

import numpy as np
from numpy.typing import NDArray

from autotune.core.arrays import Array
from autotune.core.dtypes import FLOAT32
from autotune.core.problem import Assignment
from autotune.core.trial import DISTURBED, Reading, Trial
from autotune.errors import AutotuneError
from autotune.graph.ops import NumpyOp
from autotune.graph.sample_inputs import made_up_feed
from autotune.kernels.registry import ALGORITHMS
from autotune.system.workers import Died, Remote, patience_for, twice
from autotune.tuning.context import BUSY_ADVICE, TuningContext
from autotune.tuning.measure.load_monitor import BusyError
from autotune.tuning.measure.network_programs import (
    Blueprint,
    NetworkProgram,
    Outline,
    ProgramBuilder,
    largest_error,
    load_together,
    timed_round,
)
from autotune.tuning.measure.paired import FEWEST_ROUNDS
from autotune.tuning.measure.race import Race
from autotune.tuning.measure.sandbox import Sandbox
from autotune.tuning.measure.timing import Timing
from autotune.tuning.network import TracedNetwork

_FEWEST_ROUNDS_ALONE = 3
_MOST_ROUNDS = 100
_MOST_READINGS = 15
_GRACE_SECONDS = 2  # that a first reading may overrun a deadline by
_QUICK_SECONDS = 0.015  # a quicker network's data would have stayed in cache, so each timed run follows an untimed one
_UNKNOWN_WORK_SECONDS = 120  # of patience, for operators in NumPy and for regions that are still to be lowered


class CandidateError(AutotuneError):
    """One layer's choice has failed."""

    def __init__(self, message: str, trial: Trial) -> None:
        super().__init__(message)
        self.trial = trial


@dataclass(frozen=True, eq=False)
class BuiltProgram:
    """An assignment's program in the worker. It has run once."""

    assignment: Assignment
    outline: Outline
    remote: Remote[NetworkProgram]


class NetworkRunner:
    """One network, on which programs with different choices run in turn."""

    def __init__(self, network: TracedNetwork, context: TuningContext, sandbox: Sandbox) -> None:
        self.thread_counts = context.space.thread_counts
        self._sandbox = sandbox
        self._energy = context.energy
        self._random = np.random.default_rng(context.seed)
        feeds = network.feeds or [made_up_feed(network.model, network.shapes, self._random)]
        machine = context.hardware.machine
        portable = replace(network, graphs=(), feeds=feeds)
        self._blueprint = Blueprint(portable, network.layers, machine, context.most_threads, context.saves_energy)
        self._patience_s = _patience_for(network, len(feeds))
        self._builder: Remote[ProgramBuilder] | None = None
        self._programs: list[BuiltProgram] = []

    def build(self, *assignments: Assignment) -> list[BuiltProgram]:
        """Return each one's program. Raises CandidateError if a layer's choice crashes or hangs."""
        try:
            return self.build_or_die(assignments)
        except Died:
            for assignment in assignments:
                self._find_the_fault(assignment)
        try:
            return self.build_or_die(assignments)
        except Died as death:
            raise _error_for(death) from None

    def build_or_die(self, assignments: Sequence[Assignment]) -> list[BuiltProgram]:
        """Return each one's program, or raise `Died`."""
        builder = self._live_builder()
        missing = [each for each in _distinct(assignments) if not self._built(each)]
        drafts = [self._sandbox.keep(ProgramBuilder.draft, builder, assignment) for assignment in missing]
        if drafts:
            self._sandbox.call(load_together, self._sandbox.runtime, drafts)
        for assignment, draft in zip(missing, drafts, strict=True):
            self._programs.append(BuiltProgram(assignment, self._warm_up(draft), draft))
        return [program for assignment in assignments if (program := self._built(assignment))]

    def largest_error(self, assignments: Sequence[Assignment], reference: Assignment) -> float:
        """Return how far any one's outputs are from the reference's, or raise `Died`. It is for one program alone."""
        expected, *programs = (program.remote for program in self.build_or_die([reference, *assignments]))
        return self._sandbox.call(largest_error, programs, expected)

    def keep_code(self, assignment: Assignment) -> None:
        """Write the code of an assignment that is built to the code cache, so that a Session need not compile it."""
        program = self._built(assignment)
        for symbol in filter(self._sandbox.cache.has, program.outline.symbols if program else ()):
            self._sandbox.cache.keep(symbol)

    def keep(self, assignments: Sequence[Assignment]) -> None:
        """Free all the other programs."""
        self._programs = [program for program in self._programs if program.assignment in assignments]

    @property
    def reading_seconds(self) -> float:
        return self._energy.reading_seconds

    def turn_seconds(self, run_seconds: float) -> float:
        """Return what one program adds to a round, with the untimed run that a quick network needs."""
        return 2 * run_seconds if run_seconds < _QUICK_SECONDS else run_seconds

    def race(
        self, assignments: Sequence[Assignment], deadline: float, tick: Callable[[], None], most: int = _MOST_ROUNDS
    ) -> list[Timing]:
        """Time the assignments in turn. Equal ones run as one."""
        distinct = _distinct(assignments)
        self.build(*distinct)
        return self.race_against([(self, assignment) for assignment in distinct], deadline, tick, most)

    def race_against(
        self,
        entrants: Sequence[tuple["NetworkRunner", Assignment]],
        deadline: float,
        tick: Callable[[], None],
        most: int = _MOST_ROUNDS,
    ) -> list[Timing]:
        """Time any networks' programs in turn. If other work had the cores too often, the timings are marked."""
        try:
            return twice(functools.partial(self._race, entrants, deadline, tick, most))
        except Died as death:
            raise _error_for(death) from None

    def meter(
        self, timings: Sequence[Timing], deadline: float, tick: Callable[[], None], most: int = _MOST_READINGS
    ) -> list[Timing]:
        """Return the timings with up to `most` energy readings each, taken in turn.

        Unless there is time and a working meter for one each, none of them gets any.
        """
        passes: list[list[Reading]] = []
        programs: list[NetworkProgram] = []
        while self._energy.can_read and len(passes) < most:
            # The meter's lag and its window each end with a whole run.
            seconds = sum(self.reading_seconds + 2 * timing.total_ms / 1e3 for timing in timings)
            last_moment = deadline if passes else deadline + _GRACE_SECONDS
            if time.perf_counter() + seconds > last_moment:
                break
            programs = programs or self._build_here([timing.assignment for timing in timings])
            readings = []
            for program in programs:
                if reading := self._energy.read(program.run):
                    readings.append(reading)
                tick()
            if len(readings) == len(timings):
                passes.append(readings)
        return [replace(timing, readings=[each[index] for each in passes]) for index, timing in enumerate(timings)]

    def _race(
        self,
        entrants: Sequence[tuple["NetworkRunner", Assignment]],
        deadline: float,
        tick: Callable[[], None],
        most: int,
    ) -> list[Timing]:
        programs = [program for runner, assignment in entrants for program in runner.build_or_die([assignment])]
        has_rivals = len(programs) > 1
        race = Race[BuiltProgram, Array](programs, FEWEST_ROUNDS if has_rivals else _FEWEST_ROUNDS_ALONE, self._random)
        is_warmed = False
        for order in race.rounds(most, deadline):
            remotes = [program.remote for program in order]
            results = self._sandbox.call(timed_round, remotes, is_warmed, timeout_s=len(order) * self._patience_s)
            times_ms, monitors = zip(*results, strict=True)
            race.record(dict(zip(order, times_ms, strict=True)), any(monitor.was_disturbed for monitor in monitors))
            is_warmed = has_rivals and min(each.sum() for each in times_ms) < 1e3 * _QUICK_SECONDS
            tick()
        timings = (self._timing(program, np.array(race.results(program))) for program in programs)
        return [replace(timing, is_disturbed=race.is_disturbed) for timing in timings]

    def _live_builder(self) -> Remote[ProgramBuilder]:
        if not (self._builder and self._builder.is_alive):
            self._programs = []
            self._builder = self._sandbox.keep(ProgramBuilder, self._sandbox.runtime, self._blueprint)
        return self._builder

    def _built(self, assignment: Assignment) -> BuiltProgram | None:
        return next((program for program in self._programs if program.assignment == assignment), None)

    def _warm_up(self, draft: Remote[NetworkProgram]) -> Outline:
        outline: Outline = self._sandbox.call(methodcaller("warm_up"), draft, timeout_s=self._patience_s)
        return outline

    def _build_here(self, assignments: Sequence[Assignment]) -> list[NetworkProgram]:
        """The meter is in this process, so the programs that it reads are built here too."""
        builder = ProgramBuilder(self._sandbox.local, self._blueprint)
        programs = [builder.draft(assignment) for assignment in assignments]
        for program in programs:
            self._sandbox.call_here(program.load)
            self._sandbox.call_here(program.warm_up)
        return programs

    def _find_the_fault(self, assignment: Assignment) -> None:
        """Run with each operation reported, and raise for the one that kills the worker. Return if none does."""
        try:
            self._warm_up(self._sandbox.keep(ProgramBuilder.draft, self._live_builder(), assignment, True))
        except Died as death:
            part = death.last_report
            if not (part and part.config) or death.status in (DISTURBED, "out_of_memory"):
                raise _error_for(death) from None
            config = part.config
            version = ALGORITHMS[config.algorithm].version
            trial = Trial(part.problem, config, version, death.status, f"inside a network, {death}")
            message = f"{config.algorithm} with {config.params} fails in layer {part.name!r}, as {death}"
            raise CandidateError(message, trial) from None

    def _timing(self, program: BuiltProgram, parts_ms: NDArray[np.float64]) -> Timing:
        """Sum up a program's rounds. Threads that a native part leaves out count as busy, unless they sleep."""
        parts, threads, _ = program.outline
        spinning = not self._blueprint.saves_energy
        busy = [threads if spinning and part.kind == "native" else part.threads for part in parts]
        shares = np.median(parts_ms, axis=0) + 1e-9
        cores = float(np.average(busy, weights=shares)) if busy else 1
        return Timing(program.assignment, parts, threads, parts_ms, self._energy.estimate.watts(cores), cores)


def _distinct(assignments: Sequence[Assignment]) -> list[Assignment]:
    return [each for place, each in enumerate(assignments) if each not in assignments[:place]]


def _patience_for(network: TracedNetwork, feeds: int) -> float:
    """The seconds after which two runs count as hung."""
    flops = sum(problem.flops for _, problem in network.layers)
    if network.is_one_program and not any(isinstance(op, NumpyOp) for op in network.ops):
        values = sum(ref.size for op in network.ops for ref in (*op.sources, *op.targets))
        return patience_for(2 * flops, 2 * values * FLOAT32.bytes)
    return feeds * (patience_for(2 * flops) + _UNKNOWN_WORK_SECONDS)


def _error_for(death: Died) -> AutotuneError:
    if death.status == DISTURBED:
        return BusyError(f"the machine is too busy to run the network ({death}): {BUSY_ADVICE}")
    if death.status == "out_of_memory":
        return death.for_lack_of_memory("the network")
    part = death.last_report
    return AutotuneError(f"the network fails{f' at {part.name!r}' if part else ''}: {death}")
