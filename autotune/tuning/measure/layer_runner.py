"""Having a worker check and time layers alone. A death counts against a candidate only if it happens twice."""

import functools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from autotune.core.trial import DISTURBED, Reading, Trial
from autotune.costmodel.analytic import tensor_bytes
from autotune.costmodel.candidates import Candidate
from autotune.energy.observer import EnergyObserver
from autotune.system.workers import Died, Remote, patience_for, twice
from autotune.tuning import budget
from autotune.tuning.batches import CandidateBatch, Measured
from autotune.tuning.measure.layer_bench import LayerBench
from autotune.tuning.measure.sandbox import Sandbox
from autotune.tuning.measure.trials import bare_trial, disturbed_trial, timed_trial

_T = TypeVar("_T")

_BATCHES_AT_ONCE = 4  # they are compiled together
_RUNS_A_RACE = 4  # of each candidate, if it is as slow as the patience allows for


class LayerRunner:
    """`weight_floats` is the size of the whole network's weights, which decides how cold a layer's are."""

    def __init__(self, sandbox: Sandbox, weight_floats: int, seed: int, energy: EnergyObserver | None = None) -> None:
        self._sandbox = sandbox
        self._settings = weight_floats, seed
        self._energy = energy or EnergyObserver()
        self._sound: set[Candidate] = set()  # those that have passed the check
        self.release()

    def release(self) -> None:
        """Free the memory, until it is needed again."""
        self._bench: Remote[LayerBench] | None = None
        self._loaded: Sequence[Candidate] = ()
        self._metered_bench = LayerBench(self._sandbox.local, *self._settings)

    def batches_at_once(self, deadline: float) -> int:
        return _BATCHES_AT_ONCE

    def measure(
        self, batches: Sequence[CandidateBatch], deadline: float, finalists: bool = False
    ) -> Iterator[list[Measured]]:
        """Check and time each batch. A slow meter reads only `finalists`."""
        self._prepare([candidate for batch in batches for candidate in batch.everyone])
        for batch in batches:
            if budget.is_past(deadline):
                return
            measured = self._checked_and_timed(batch)
            if not (self._energy.reads_every_candidate or finalists):
                yield measured
                continue
            read: list[Measured] = []
            for candidate, trial in measured:
                is_in_time = not (finalists and read and budget.is_past(deadline))  # a reading may take seconds
                read.append((candidate, trial.metered(self._read(candidate, trial) if is_in_time else None)))
            yield read

    def failures(self, candidates: Sequence[Candidate]) -> Iterator[Measured]:
        """Check candidates of any problems, unless that has been done. Yield a trial for each that fails."""
        unchecked = [candidate for candidate in dict.fromkeys(candidates) if candidate not in self._sound]
        self._prepare(unchecked)
        for candidate in unchecked:
            if failure := self._failure([candidate], 0):
                yield candidate, failure

    def _prepare(self, candidates: Sequence[Candidate]) -> None:
        """Compile them all together. If the worker dies, each is compiled when it is loaded."""
        with suppress(Died):
            if candidates:
                self._sandbox.call(LayerBench.prepare, self._live_bench(), candidates)

    def _checked_and_timed(self, batch: CandidateBatch) -> list[Measured]:
        everyone = batch.everyone
        # Equal packings go together, so that the weights are packed once for all of them.
        places = sorted(range(len(everyone)), key=lambda place: repr(everyone[place].schedule.packings))
        failures = {everyone[place]: failure for place in places if (failure := self._failure(everyone, place))}
        sound = [candidate for candidate in batch.candidates if candidate not in failures]
        reference = batch.reference if batch.reference and batch.reference[0] not in failures else None
        failed = [pair for pair in failures.items() if pair[0] in batch.candidates or pair[1].status != DISTURBED]
        return [*failed, *(self._timed(CandidateBatch(sound, reference)) if sound else ())]

    def _failure(self, everyone: Sequence[Candidate], place: int) -> Trial | None:
        candidate = everyone[place]
        if candidate in self._sound:
            return None
        try:
            return twice(functools.partial(self._check, everyone, place))
        except Died as death:
            return bare_trial(candidate, death.status, death.detail)

    def _check(self, everyone: Sequence[Candidate], place: int) -> Trial | None:
        candidate = everyone[place]
        self._load(everyone)
        if failure := self._compile_failures[place]:
            return bare_trial(candidate, "compile_error", failure)
        if fault := self._run(LayerBench.fault, place, runs=1):
            self._sandbox.restart()
            return bare_trial(candidate, "wrong_result", fault)
        self._sound.add(candidate)
        return None

    def _timed(self, batch: CandidateBatch) -> list[Measured]:
        """If the race dies, each candidate has one of its own."""
        everyone = batch.everyone

        def race() -> Mapping[int, list[float]] | None:
            self._load(everyone)
            reference = 0 if batch.reference else None
            return self._run(LayerBench.race, range(len(everyone)), reference, runs=_RUNS_A_RACE * len(everyone))

        try:
            samples = twice(race)
        except Died as death:
            if len(batch.candidates) == 1 or death.status == DISTURBED:
                return [(each, bare_trial(each, death.status, death.detail)) for each in batch.candidates]
            return [pair for each in batch.candidates for pair in self._timed(CandidateBatch([each], batch.reference))]
        if samples is None:
            return [(candidate, disturbed_trial(candidate)) for candidate in batch.candidates]
        return self._trials(batch, dict(zip(everyone, samples.values(), strict=True)))

    def _trials(self, batch: CandidateBatch, samples: Mapping[Candidate, list[float]]) -> list[Measured]:
        """With no reference, the best of the batch takes its place."""
        if batch.reference:
            baseline, usual_ms = samples[batch.reference[0]], batch.reference[1].steady_time_ms
        else:
            baseline = max(samples.values(), key=lambda each: (len(each), -statistics.median(each)))
            usual_ms = statistics.median(baseline)
        measured = []
        for candidate in batch.candidates:
            ratio = statistics.median(ours / theirs for ours, theirs in zip(samples[candidate], baseline, strict=False))
            trial = timed_trial(candidate, samples[candidate], ratio, usual_ms, self._energy.estimate)
            measured.append((candidate, trial))
        return measured

    def _read(self, candidate: Candidate, trial: Trial) -> Reading | None:
        """The meter is in this process, so the candidate runs here too."""
        if not (trial.time_ms and self._energy.can_read):
            return None
        self._sandbox.call_here(functools.partial(self._metered_bench.load, [candidate]))
        return self._energy.read(self._metered_bench.steady_load(0, trial.time_ms))

    def _live_bench(self) -> Remote[LayerBench]:
        if not (self._bench and self._bench.is_alive):
            self._loaded = ()
            self._bench = self._sandbox.keep(LayerBench, self._sandbox.runtime, *self._settings)
        return self._bench

    def _load(self, candidates: Sequence[Candidate]) -> None:
        """No candidate runs yet, so none is to blame if the worker dies."""

        def load() -> None:
            bench = self._live_bench()
            if candidates != self._loaded:
                will_check = not self._sound.issuperset(candidates)
                self._compile_failures = self._sandbox.call(LayerBench.load, bench, candidates, will_check)
                self._loaded = candidates

        try:
            twice(load)
        except Died as death:
            raise death.for_lack_of_memory(f"timing {candidates[0].problem.shape_text}") from None

    def _run(self, method: Callable[..., _T], *arguments: Any, runs: int) -> _T:
        problem = self._loaded[0].problem
        size_bytes = sum(tensor_bytes(problem)) + problem.weight_count * problem.dtype.bytes
        timeout_s = patience_for(runs * problem.flops, _RUNS_A_RACE * runs * size_bytes)
        return self._sandbox.call(method, self._bench, *arguments, timeout_s=timeout_s)
