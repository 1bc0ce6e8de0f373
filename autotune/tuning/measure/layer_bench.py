"""Checking and timing one problem's candidates, alone but as they will be deployed. This runs in a worker.

Before each sample, a copy rewrites the input, as the layer before would have. Weights come from the next
place in a block as large as the whole network's, so they are as cold as they will be. Clear losers drop out early.
"""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from autotune.core.arrays import Array
from autotune.core.dtypes import FLOAT32
from autotune.core.problem import SizedProblem
from autotune.costmodel.candidates import Candidate
from autotune.jit.function import Routine
from autotune.jit.library import Library
from autotune.kernels.algorithm import Packing
from autotune.kernels.expression import X
from autotune.kernels.layout import LINE_BYTES, Step, round_up
from autotune.kernels.ops.elementwise import map_step
from autotune.runtime import memory
from autotune.runtime.thread_pool import Call, StepTable, scratch_for
from autotune.tuning.measure.load_monitor import WAKE_MS, LoadMonitor
from autotune.tuning.measure.race import Race
from autotune.tuning.measure.sandbox import Runtime
from autotune.tuning.measure.verify import Fixture, Guarded, workspace_floats

# After this many rounds, a candidate this many times slower than the best drops out.
_CUTS = {1: 3.0, 3: 1.25, 5: 1.12, 9: 1.06, 15: 1.03}
_FEWEST_ROUNDS = 3
_MOST_ROUNDS = 24
_MOST_WARM_UPS = 200
_FREE_SECONDS = 0.004  # for each candidate. That is nothing beside compiling it, so none is dropped any sooner
_AMPLE_ROUNDS = 9  # after which a race ends, if it has also taken so long for each candidate
_AMPLE_SECONDS = 0.012
_RACE_SECONDS = 0.6  # after which the fewest rounds are enough
_LOAD_MS = 10  # of work in one call while a meter reads, so that Python's share of the time is small
_MOST_REPEATS = 1000
_LEAST_MS = 1e-6  # a time of 0 has no logarithm
_MOST_COLD_FLOATS = 2**26
_MOST_FIXTURE_FLOATS = 2**27


@dataclass(eq=False)
class _Contender:
    """A candidate while it is being measured."""

    candidate: Candidate
    steps: list[Step]
    packed: list[Guarded] = field(default_factory=list)

    @property
    def kernels(self) -> list[Routine]:
        return [step.kernel for step in self.steps]


class LayerBench:
    """`weight_floats` is the size of the whole network's weights, which decides how cold a layer's are.

    After `load`, a candidate is known by its place among those that were loaded.
    """

    def __init__(self, runtime: Runtime, weight_floats: int, seed: int) -> None:
        self._runtime = runtime
        self._random = np.random.default_rng(seed)
        self._cold_floats = min(weight_floats, _MOST_COLD_FLOATS)
        self._cold = memory.zeros(0)
        self._cursor = 0
        self._fixtures: dict[SizedProblem, Fixture] = {}

    def prepare(self, candidates: Sequence[Candidate]) -> None:
        """Ask for the code of several problems' candidates at once."""
        refills = [self._refill(problem).kernel for problem in dict.fromkeys(each.problem for each in candidates)]
        self._runtime.require([*refills, *(kernel for each in candidates for kernel in self._contender(each).kernels)])

    def load(self, candidates: Sequence[Candidate], will_check: bool = False) -> list[str | None]:
        """Set up one problem's candidates. Return why each did not compile, or None if it did."""
        self._loaded = self._fixture(candidates[0].problem)
        self._contenders = list(map(self._contender, candidates))
        self._refilling = self._refill(self._loaded.problem)
        self._runtime.require(
            [self._refilling.kernel, *(kernel for each in self._contenders for kernel in each.kernels)]
        )
        failures = [self._runtime.failure(each.kernels) for each in self._contenders]
        sound = [each for each, failure in zip(self._contenders, failures, strict=True) if not failure]
        kernels = [self._refilling.kernel, *(kernel for each in sound for kernel in each.kernels)]
        self._library = Library(kernels, self._runtime.cache)
        self._reserve(max(sum(map(_floats, each.schedule.packings)) for each in candidates))
        if will_check:  # worked out now, so that its time does not count against a candidate
            _ = self._loaded.expected
        return failures

    def fault(self, place: int) -> str | None:
        """Run a candidate once, and say what is wrong with what it did."""
        contender = self._contenders[place]
        packings, threads = contender.candidate.schedule.packings, contender.candidate.config.threads
        return self._loaded.fault(packings, contender.steps, threads, self._library, self._runtime.thread_pool)

    def race(self, places: Sequence[int], reference: int | None) -> dict[int, list[float]] | None:
        """Return each one's times in the rounds that it ran in, or None if other work had the cores."""
        race = Race[int, float](places, _FEWEST_ROUNDS, self._random)
        take_round = self._rounds_of([self._contenders[place] for place in places])
        spent = 0.0
        for order in race.rounds(_MOST_ROUNDS, time.perf_counter() + _RACE_SECONDS):
            times_ms, monitor = take_round([self._contenders[place] for place in order])
            race.record(dict(zip(order, times_ms, strict=True)), monitor.was_disturbed)
            if monitor.was_disturbed:
                continue
            spent += monitor.wall_ms / 1e3
            if spent > _FREE_SECONDS * len(places):
                _drop_clear_losers(race, reference)
            is_ample = race.done >= _AMPLE_ROUNDS and spent > _AMPLE_SECONDS * len(places)
            if is_ample or (race.done >= _FEWEST_ROUNDS and len(race.running) == 1):
                break
        return None if race.is_disturbed else {place: race.results(place) for place in places}

    def steady_load(self, place: int, time_ms: float) -> Callable[[], None]:
        """Return a function that runs a candidate back to back, on weights as cold as ever, for a meter to read."""
        contender = self._contenders[place]
        threads = contender.candidate.config.threads
        workspace = memory.zeros(workspace_floats(contender.steps))
        repeats = range(min(math.ceil(_LOAD_MS / time_ms), _MOST_REPEATS))
        calls = [call for _ in repeats for call in self._calls(contender, workspace)]
        step_table = StepTable(calls, self._library, scratch_for(contender.steps, threads))
        self._metered_workspace = workspace
        return functools.partial(self._runtime.thread_pool.run, step_table)

    def _rounds_of(
        self, contenders: Sequence[_Contender]
    ) -> Callable[[Sequence[_Contender]], tuple[list[float], LoadMonitor]]:
        """Return a function that times one round in one native call, so that the threads stay awake."""
        steps = [step for contender in contenders for step in contender.steps]
        threads = contenders[0].candidate.config.threads
        scratch = scratch_for(steps, threads)
        workspace = memory.zeros(workspace_floats(steps))
        scratch[:], workspace[:] = 0, 0  # page faults are no part of a layer's time
        refill = Call(self._refilling, np.array([self._loaded.source.address, self._loaded.original.address]), threads)
        warm_ups = 1  # untimed first turns warm the caches, and with several threads give the workers time to wake

        def take_round(order: Sequence[_Contender]) -> tuple[list[float], LoadMonitor]:
            nonlocal warm_ups
            calls = [refill, *self._calls(order[-1], workspace)] * warm_ups
            untimed = len(calls)
            spans = []
            for contender in order:
                calls += [refill, *self._calls(contender, workspace)]
                spans.append(slice(len(calls) - len(contender.steps), len(calls)))
            step_table = StepTable(calls, self._library, scratch)
            step_table.keep_time(True)
            with LoadMonitor(step_table.threads) as monitor:
                self._runtime.thread_pool.run(step_table)
            times_ms = step_table.times_ms()
            warm_up_ms = max(float(times_ms[:untimed].sum()), _LEAST_MS)
            if threads == 1:
                warm_ups = 0
            elif step_table.threads > 1 and warm_up_ms < WAKE_MS and warm_ups < _MOST_WARM_UPS:
                warm_ups = min(math.ceil(2 * warm_ups * WAKE_MS / warm_up_ms), _MOST_WARM_UPS)
                return take_round(order)
            return [max(float(times_ms[span].sum()), _LEAST_MS) for span in spans], monitor

        return take_round

    def _calls(self, contender: _Contender, workspace: Array) -> list[Call]:
        threads = contender.candidate.config.threads
        return self._loaded.calls(contender.steps, threads, self._cold_weights(contender), memory.address(workspace))

    def _reserve(self, floats: int) -> None:
        if len(self._cold) < floats:
            self._cold = memory.zeros(max(floats, self._cold_floats))
            self._cursor = 0
            # Values do not change the time, but untouched pages would all be one cached page of zeros.
            self._cold[:] = 0.01

    def _cold_weights(self, contender: _Contender) -> list[int]:
        """The next places for the contender's weights. Integers' weights steer their kernels, so theirs are real."""
        packings = contender.candidate.schedule.packings
        places = [self._next_place(_floats(packing)) for packing in packings]
        if self._loaded.problem.dtype != FLOAT32:
            contender.packed = contender.packed or self._loaded.packed(packings)
            for place, packed in zip(places, contender.packed, strict=True):
                place.view(packed.data.dtype)[: len(packed.data)] = packed.data
        return list(map(memory.address, places))

    def _next_place(self, floats: int) -> Array:
        if self._cursor + floats > len(self._cold):
            self._cursor = 0
        self._cursor += floats
        return self._cold[self._cursor - floats : self._cursor]

    def _contender(self, candidate: Candidate) -> _Contender:
        return _Contender(candidate, candidate.schedule.steps(self._fixture(candidate.problem).layers))

    def _refill(self, problem: SizedProblem) -> Step:
        fixture = self._fixture(problem)
        strides = [(*image.view, 1) for image in (fixture.source, fixture.original)]
        target = self._runtime.cache.target
        return map_step(X, fixture.source.pixels.shape, strides, target, stored=[fixture.element] * 2)

    def _fixture(self, problem: SizedProblem) -> Fixture:
        self._fixtures[problem] = self._fixtures.pop(problem) if problem in self._fixtures else Fixture(problem)
        while len(self._fixtures) > 1 and sum(f.floats for f in self._fixtures.values()) > _MOST_FIXTURE_FLOATS:
            del self._fixtures[next(iter(self._fixtures))]
        return self._fixtures[problem]


def _drop_clear_losers(race: Race[int, float], reference: int | None) -> None:
    """Keep the reference, and each other whose lower quartile is near enough to the best median."""
    factor = min(cut for after, cut in _CUTS.items() if after <= race.done)
    samples = {place: sorted(race.quiet_results(place)) for place in race.running}
    limit_ms = factor * min(map(statistics.median, samples.values()))
    race.running = [place for place in samples if place == reference or samples[place][race.done // 4] <= limit_ms]


def _floats(packing: Packing) -> int:
    """The room that it takes, in whole cache lines."""
    return round_up(packing.bytes, LINE_BYTES) // FLOAT32.bytes
