"""Checking and timing one problem's candidates, alone but as they will be deployed.

Before each sample, a copy rewrites the input, as the layer before would have. Weights come from the next
place in a block as large as the whole network's, so they are as cold as they will be. Candidates take
turns, and clear losers drop out early. A round in which other work had the cores is taken again.
All that happens in a forked child, which a candidate is free to crash.
"""

import math
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from autotune.core.arrays import Array
from autotune.core.dtypes import FLOAT32
from autotune.core.problem import SizedProblem
from autotune.core.trial import DISTURBED, ESTIMATED, Reading, Status, Trial
from autotune.costmodel.candidates import Candidate
from autotune.energy.observer import EnergyObserver
from autotune.jit.function import Routine
from autotune.jit.library import Library
from autotune.kernels.algorithm import Packing
from autotune.kernels.expression import X
from autotune.kernels.layout import LINE_BYTES, Step, round_up
from autotune.kernels.ops.elementwise import map_step
from autotune.kernels.registry import ALGORITHMS
from autotune.runtime import memory
from autotune.runtime.thread_pool import Call, StepTable, ThreadPool, scratch_for
from autotune.system.isolation import Beat, Died, isolated, patience_for
from autotune.tuning.measure.compile_pool import CompilePool
from autotune.tuning.measure.load_monitor import TRIES_A_ROUND, WAKE_MS, LoadMonitor
from autotune.tuning.measure.verify import Fixture, Guarded, workspace_floats

# After this many rounds, a candidate this many times slower than the best drops out.
_CUTS = {1: 3.0, 3: 1.25, 5: 1.12, 9: 1.06, 15: 1.03}
_FEWEST_ROUNDS = 3
_MOST_ROUNDS = 24
# A race is given up once its disturbed rounds are so many and so long.
_RETAKES = 4
_RETAKE_SECONDS = 0.25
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
class Contender:
    """A candidate while it is being measured."""

    candidate: Candidate
    steps: list[Step]
    samples: list[float] = field(default_factory=list)
    failure: tuple[Status, str] | None = None
    packed: list[Guarded] = field(default_factory=list)

    @property
    def kernels(self) -> list[Routine]:
        return [step.kernel for step in self.steps]


class LayerRunner:
    """`weight_floats` is the size of the whole network's weights, which decides how cold a layer's are."""

    def __init__(
        self,
        compile_pool: CompilePool,
        thread_pool: ThreadPool,
        weight_floats: int,
        seed: int,
        energy: EnergyObserver | None = None,
    ) -> None:
        self._energy = energy or EnergyObserver()
        self._compile_pool = compile_pool
        self._thread_pool = thread_pool
        self._random = np.random.default_rng(seed)
        self._cold_floats = min(weight_floats, _MOST_COLD_FLOATS)
        self._cold = memory.zeros(0)
        self._cursor = 0
        self._fixtures: dict[SizedProblem, Fixture] = {}

    def release(self) -> None:
        """Free the memory, until it is needed again."""
        self._cold = memory.zeros(0)
        self._cursor = 0
        self._fixtures = {}

    def prepare(self, candidates: Sequence[Candidate]) -> None:
        """Compile ahead, for several problems at once."""
        refills = [self._refill(problem) for problem in dict.fromkeys(c.problem for c in candidates)]
        self._compile_pool.compile(
            [*(step.kernel for step in refills), *(k for c in candidates for k in self._contender(c).kernels)]
        )

    def measure(
        self, candidates: Sequence[Candidate], known: tuple[Candidate, Trial] | None, finalists: bool = False
    ) -> Iterator[tuple[Candidate, Trial]]:
        """Check and time candidates of one problem and thread count, beside a `known` one if there is any.

        A slow meter reads only `finalists`.
        """
        problem = candidates[0].problem
        everyone = [*candidates, *([known[0]] if known else [])]
        self.prepare(everyone)
        fixture = self._fixture(problem)
        refill = self._refill(problem)
        contenders = list(map(self._contender, everyone))
        compiled = [contender for contender in contenders if not self._compile_pool.failure(contender.kernels)]
        library = Library(
            [refill.kernel, *(k for contender in compiled for k in contender.kernels)], self._compile_pool.cache
        )
        reference = contenders[-1] if known and contenders[-1] in compiled else None
        for contender in contenders[: len(candidates)]:
            if failure := self._compile_pool.failure(contender.kernels):
                contender.failure = "compile_error", failure
        rivals = [contender for contender in compiled if contender is not reference]
        self._measure_despite_crashes(fixture, refill, rivals, reference, library)
        for contender in (*contenders[: len(candidates)], *filter(None, [reference])):
            if contender.failure:
                status, detail = contender.failure
                if contender is not reference or status != DISTURBED:
                    yield contender.candidate, replace(_trial(contender.candidate), status=status, detail=detail)
        sound = [contender for contender in rivals if not contender.failure]
        if not sound:
            return
        reference = reference if reference and not reference.failure else None
        baseline = reference or max(
            sound, key=lambda contender: (len(contender.samples), -np.median(contender.samples))
        )
        usual_ms = known[1].steady_time_ms if known and reference else float(np.median(baseline.samples))
        for contender in sound:
            trial = self._timed_trial(contender, baseline, usual_ms)
            if self._energy.reads_every_candidate or (finalists and self._energy.can_read):
                trial = trial.metered(self._read(fixture, contender, library))
            yield contender.candidate, trial

    def _timed_trial(self, contender: Contender, baseline: Contender, usual_ms: float) -> Trial:
        """Sum up a contender's samples. `baseline` ran in the same rounds, and usually takes `usual_ms`."""
        ratios = [ours / theirs for ours, theirs in zip(contender.samples, baseline.samples, strict=False)]
        low, median, high = map(float, np.quantile(contender.samples, (0.25, 0.5, 0.75)))
        return replace(
            _trial(contender.candidate),
            time_ms=median,
            spread=(high - low) / median,
            samples=len(contender.samples),
            reference_ms=median / statistics.median(ratios),
            reference_usual_ms=usual_ms,
            energy_mj=median * self._energy.estimate.watts(contender.candidate.config.threads),
            energy_source=ESTIMATED,
        )

    def _measure_despite_crashes(
        self, fixture: Fixture, refill: Step, rivals: list[Contender], reference: Contender | None, library: Library
    ) -> None:
        """Give each its samples or its failure. A death counts against one only if it dies again alone."""
        try:
            self._check_and_time(fixture, refill, rivals, reference, library)
        except Died:
            for contender in filter(None, [*rivals, reference]):
                try:
                    self._check_and_time(fixture, refill, [contender], None, library)
                except Died as death:
                    if not death.beats and death.status != DISTURBED:  # before any candidate ran
                        raise death.for_lack_of_memory(f"timing {fixture.problem.shape_text}") from None
                    contender.failure = death.status, death.detail
            with suppress(Died):  # then the times that they took alone stand
                survivors = [contender for contender in rivals if not contender.failure]
                self._check_and_time(
                    fixture, refill, survivors, reference if reference and not reference.failure else None, library
                )

    def _check_and_time(
        self, fixture: Fixture, refill: Step, rivals: list[Contender], reference: Contender | None, library: Library
    ) -> None:
        """Check the contenders' results and then time them, in a child process. Raise Died if that dies."""
        if not rivals:
            return
        everyone = [*rivals, *filter(None, [reference])]
        threads = rivals[0].candidate.config.threads
        self._reserve(max(sum(map(_floats, contender.candidate.schedule.packings)) for contender in everyone))
        fixture.prepare()
        seed = int(self._random.integers(2**63))

        def work(beat: Beat) -> Any:
            fixture.renew()
            beat()
            # Equal packings go together, so that the weights are packed once for all of them.
            faults: dict[Contender, str | None] = dict.fromkeys(everyone)
            for each in sorted(rivals, key=lambda contender: repr(contender.candidate.schedule.packings)):
                faults[each] = fixture.fault(
                    each.candidate.schedule.packings, each.steps, threads, library, self._thread_pool
                )
                beat()
            for each in everyone:
                each.samples = []
            sound = [each for each in rivals if not faults[each]]
            random = np.random.default_rng(seed)
            is_timed = not sound or self._race(fixture, refill, sound, reference, library, random, beat)
            return self._cursor, is_timed, [(faults[each], each.samples) for each in everyone]

        patience_s = patience_for((len(everyone) + 1) * fixture.problem.flops, 4 * fixture.floats)
        self._cursor, is_timed, results = isolated(work, patience_s)
        for contender, (fault, samples) in zip(everyone, results, strict=True):
            contender.samples = samples
            if fault:
                contender.failure = "wrong_result", fault
            else:
                contender.failure = None if is_timed else (DISTURBED, "other work had the cores while it was timed")

    def _read(self, fixture: Fixture, contender: Contender, library: Library) -> Reading | None:
        """Read the power while the candidate runs back to back, on weights as cold as ever."""
        steps = contender.steps
        threads = contender.candidate.config.threads
        workspace = memory.zeros(workspace_floats(steps))
        calls = []
        for _ in range(min(math.ceil(_LOAD_MS / statistics.median(contender.samples)), _MOST_REPEATS)):
            weights = self._cold_weights(fixture, contender)
            calls += fixture.calls(steps, threads, weights, memory.address(workspace))
        step_table = StepTable(calls, library, scratch_for(steps, threads))
        return self._energy.read(lambda: self._thread_pool.run(step_table))

    def _race(
        self,
        fixture: Fixture,
        refill: Step,
        contenders: list[Contender],
        reference: Contender | None,
        library: Library,
        random: np.random.Generator,
        beat: Beat,
    ) -> bool:
        """Give each its undisturbed samples. Return whether there were enough rounds of those."""
        running = [*contenders, *([reference] if reference else [])]
        steps = [step for contender in running for step in contender.steps]
        threads = contenders[0].candidate.config.threads
        scratch = scratch_for(steps, threads)
        workspace = memory.zeros(workspace_floats(steps))
        scratch[:], workspace[:] = 0, 0  # page faults are no part of a layer's time
        refilling = Call(refill, np.array([fixture.source.address, fixture.original.address]), threads)

        def turn(contender: Contender) -> list[Call]:
            weights = self._cold_weights(fixture, contender)
            return [refilling, *fixture.calls(contender.steps, threads, weights, memory.address(workspace))]

        count = len(running)
        done = 0
        retakes = 0
        spent = 0.0
        wasted = 0.0
        warm_ups = 1
        while done < _MOST_ROUNDS:
            start = time.perf_counter()
            order = [running[index] for index in random.permutation(len(running))]
            # Untimed first turns warm the caches, and with several threads give the workers time to wake.
            calls = turn(order[-1]) * warm_ups if threads > 1 or not done else []
            untimed = len(calls)
            spans = []
            for contender in order:
                calls += turn(contender)
                spans.append(slice(len(calls) - len(contender.steps), len(calls)))
            step_table = StepTable(calls, library, scratch)
            step_table.keep_time(True)
            with LoadMonitor(step_table.threads) as monitor:
                self._thread_pool.run(step_table)
            beat()
            times = step_table.times_ms()
            warm_up_ms = max(float(times[:untimed].sum()), _LEAST_MS)
            if step_table.threads > 1 and warm_up_ms < WAKE_MS and warm_ups < _MOST_WARM_UPS:
                warm_ups = min(math.ceil(2 * warm_ups * WAKE_MS / warm_up_ms), _MOST_WARM_UPS)
                continue
            if monitor.was_disturbed:
                retakes += 1
                wasted += time.perf_counter() - start
                if retakes >= _RETAKES and wasted > _RETAKE_SECONDS:
                    break
                continue
            done += 1
            spent += time.perf_counter() - start
            for contender, span in zip(order, spans, strict=True):
                contender.samples.append(max(float(times[span].sum()), _LEAST_MS))
            if spent > _FREE_SECONDS * count:
                running = _without_clear_losers(running, reference, done)
            enough_seconds = _RACE_SECONDS if done < _AMPLE_ROUNDS else _AMPLE_SECONDS * count
            if done >= _FEWEST_ROUNDS and (len(running) == 1 or spent > enough_seconds):
                break
        return done >= max(_FEWEST_ROUNDS, (done + retakes) // TRIES_A_ROUND)

    def _reserve(self, floats: int) -> None:
        if len(self._cold) < floats:
            self._cold = memory.zeros(max(floats, self._cold_floats))
            self._cursor = 0
            # Values do not change the time, but untouched pages would all be one cached page of zeros.
            self._cold[:] = 0.01

    def _cold_weights(self, fixture: Fixture, contender: Contender) -> list[int]:
        """The next places for the contender's weights. Integers' weights steer their kernels, so theirs are real."""
        packings = contender.candidate.schedule.packings
        places = [self._next_place(_floats(packing)) for packing in packings]
        if fixture.problem.dtype != FLOAT32:
            contender.packed = contender.packed or fixture.packed(packings)
            for place, packed in zip(places, contender.packed, strict=True):
                place.view(packed.data.dtype)[: len(packed.data)] = packed.data
        return list(map(memory.address, places))

    def _next_place(self, floats: int) -> Array:
        if self._cursor + floats > len(self._cold):
            self._cursor = 0
        self._cursor += floats
        return self._cold[self._cursor - floats : self._cursor]

    def _contender(self, candidate: Candidate) -> Contender:
        return Contender(candidate, candidate.schedule.steps(self._fixture(candidate.problem).layers))

    def _refill(self, problem: SizedProblem) -> Step:
        fixture = self._fixture(problem)
        strides = [(*image.view, 1) for image in (fixture.source, fixture.original)]
        target = self._compile_pool.cache.target
        return map_step(X, fixture.source.pixels.shape, strides, target, stored=[fixture.element] * 2)

    def _fixture(self, problem: SizedProblem) -> Fixture:
        self._fixtures[problem] = self._fixtures.pop(problem) if problem in self._fixtures else Fixture(problem)
        while len(self._fixtures) > 1 and sum(f.floats for f in self._fixtures.values()) > _MOST_FIXTURE_FLOATS:
            del self._fixtures[next(iter(self._fixtures))]
        return self._fixtures[problem]


def _without_clear_losers(running: list[Contender], reference: Contender | None, rounds: int) -> list[Contender]:
    """Keep the reference, and each contender whose lower quartile is near enough to the best median."""
    factor = min(cut for after, cut in _CUTS.items() if after <= rounds)
    limit_ms = factor * min(statistics.median(each.samples) for each in running)
    return [each for each in running if each is reference or sorted(each.samples)[rounds // 4] <= limit_ms]


def _floats(packing: Packing) -> int:
    """The room that it takes, in whole cache lines."""
    return round_up(packing.bytes, LINE_BYTES) // FLOAT32.bytes


def _trial(candidate: Candidate) -> Trial:
    return Trial(candidate.problem, candidate.config, ALGORITHMS[candidate.config.algorithm].version, "ok")
