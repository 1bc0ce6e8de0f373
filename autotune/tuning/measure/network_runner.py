"""Timing assignments inside the running network, where caches and neighbours are real."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from autotune.core.problem import Assignment
from autotune.core.trial import Reading
from autotune.graph.sample_inputs import made_up_feed
from autotune.jit.compiler import with_callees
from autotune.runtime.thread_pool import ThreadPool
from autotune.tuning.context import TuningContext
from autotune.tuning.measure.compile_pool import CompilePool
from autotune.tuning.measure.load_monitor import TRIES_A_ROUND, LoadMonitor
from autotune.tuning.measure.network_programs import NetworkProgram, ProgramBuilder
from autotune.tuning.measure.paired import FEWEST_ROUNDS
from autotune.tuning.measure.timing import Timing
from autotune.tuning.network import TracedNetwork

_FEWEST_ROUNDS_ALONE = 3
_MOST_ROUNDS = 100
_MOST_READINGS = 15
_GRACE_SECONDS = 2  # that a first reading may overrun a deadline by
_QUICK_SECONDS = 0.015  # a quicker network's data would have stayed in cache, so each timed run follows an untimed one


class NetworkRunner:
    """One network, on which programs with different choices run in turn."""

    def __init__(
        self, network: TracedNetwork, context: TuningContext, workers: CompilePool, thread_pool: ThreadPool
    ) -> None:
        self.thread_counts = context.space.thread_counts
        self._cache = workers.cache
        self._energy = context.energy
        self._saves_energy = context.saves_energy
        self._programs: list[NetworkProgram] = []
        self._random = np.random.default_rng(context.seed)
        feeds = network.feeds or [made_up_feed(network.model, network.shapes, self._random)]
        self._builder = ProgramBuilder(replace(network, feeds=feeds), context, workers, thread_pool)

    def build(self, assignment: Assignment) -> NetworkProgram:
        """Return the assignment's program. It has run once, so its pages are in place."""
        for program in self._programs:
            if program.assignment == assignment:
                return program
        self._programs.append(self._builder.build(assignment))
        return self._programs[-1]

    def keep_code(self, assignment: Assignment) -> None:
        """Write the code of an assignment that is built to the code cache, so that a Session need not compile it."""
        programs = (program for program in self._programs if program.assignment == assignment)
        steps = (step for program in programs for each in program.executables for step in each.steps)
        for symbol in with_callees(step.kernel for step in steps):
            self._cache.keep(symbol)

    def keep(self, assignments: Sequence[Assignment]) -> None:
        """Free all the other programs."""
        self._programs = [program for program in self._programs if program.assignment in assignments]

    @property
    def reading_seconds(self) -> float:
        return self._energy.reading_seconds

    def turn_seconds(self, run_seconds: float) -> float:
        """Return what one program adds to a round, with the untimed run that a quick network needs."""
        return 2 * run_seconds if run_seconds < _QUICK_SECONDS else run_seconds

    def race(self, assignments: Sequence[Assignment], deadline: float, tick: Callable[[], None]) -> list[Timing]:
        """Time the assignments in turn. Equal ones run as one."""
        return self.race_programs(list(dict.fromkeys(map(self.build, assignments))), deadline, tick)

    def race_programs(
        self, programs: Sequence[NetworkProgram], deadline: float, tick: Callable[[], None]
    ) -> list[Timing]:
        """Time any networks' programs in turn, and leave out the rounds in which other work had the cores.

        If too few are left, the timings have every round and are marked.
        """
        fewest = FEWEST_ROUNDS if len(programs) > 1 else _FEWEST_ROUNDS_ALONE
        rounds: list[list[NDArray[np.float64]]] = []
        quiet: list[list[NDArray[np.float64]]] = []
        start, warm = time.perf_counter(), len(programs) > 1  # since a fork, each page faults at its first write
        while len(quiet) < _MOST_ROUNDS and len(rounds) < TRIES_A_ROUND * _MOST_ROUNDS:
            times, was_disturbed = [np.zeros(len(program.parts)) for program in programs], False
            for index in self._random.permutation(len(programs)):
                if warm:
                    programs[index].run()
                was_disturbed |= self._watched_run(programs[index], times[index]).was_disturbed
            rounds.append(times)
            if not was_disturbed:
                quiet.append(times)
            warm = len(programs) > 1 and times[0].sum() < 1e3 * _QUICK_SECONDS
            tick()
            # A few more tries are worth their time only if the machine has been quiet for some.
            most_tries = fewest * TRIES_A_ROUND if quiet else _FEWEST_ROUNDS_ALONE
            now, may_end = time.perf_counter(), len(quiet) >= fewest or len(rounds) >= most_tries
            if may_end and now + (now - start) / len(rounds) > deadline:
                break
        is_disturbed = len(quiet) < max(fewest, len(rounds) // TRIES_A_ROUND)
        kept = zip(programs, *(rounds if is_disturbed else quiet), strict=True)
        return [replace(self._timing(each, np.array(times)), is_disturbed=is_disturbed) for each, *times in kept]

    def _watched_run(self, program: NetworkProgram, times_ms: NDArray[np.float64]) -> LoadMonitor:
        with LoadMonitor(program.threads) as watch:
            busy_ms = program.run_timed(times_ms)
        helpers = [part.threads - 1 for part in program.parts]
        watch.busy_cores = 1 + float(busy_ms @ helpers) / watch.wall_ms
        # The workers fall asleep during each part that is not native, and to save energy during any that omits them.
        naps = (self._saves_energy and part.threads < program.threads for part in program.parts)
        watch.wakes *= program.calls * (1 + sum(naps) + sum(part.kind != "native" for part in program.parts))
        return watch

    def meter(
        self, timings: Sequence[Timing], deadline: float, tick: Callable[[], None], most: int = _MOST_READINGS
    ) -> list[Timing]:
        """Return the timings with up to `most` energy readings each, taken in turn.

        Unless there is time and a working meter for one each, none of them gets any.
        """
        passes: list[list[Reading]] = []
        while self._energy.can_read and len(passes) < most:
            # The meter's lag and its window each end with a whole run.
            seconds = sum(self.reading_seconds + 2 * timing.total_ms / 1e3 for timing in timings)
            last_moment = deadline if passes else deadline + _GRACE_SECONDS
            if time.perf_counter() + seconds > last_moment:
                break
            readings = []
            for timing in timings:
                run = self.build(timing.assignment).run
                if reading := self._energy.read(run):
                    readings.append(reading)
                tick()
            if len(readings) == len(timings):
                passes.append(readings)
        return [replace(timing, readings=[each[index] for each in passes]) for index, timing in enumerate(timings)]

    def _timing(self, program: NetworkProgram, parts_ms: NDArray[np.float64]) -> Timing:
        """Sum up a program's rounds. Threads that a native part leaves out count as busy, unless they sleep."""
        spinning = not self._saves_energy
        busy = [program.threads if spinning and part.kind == "native" else part.threads for part in program.parts]
        shares = np.median(parts_ms, axis=0) + 1e-9
        cores = float(np.average(busy, weights=shares)) if busy else 1
        return Timing(
            program.assignment, program.parts, program.threads, parts_ms, self._energy.estimate.watts(cores), cores
        )
