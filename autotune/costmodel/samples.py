"""Trials as a cost model learns from them: one time for each candidate, with the machine's drift taken out."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.core.machine import Machine, PeakRates
from autotune.core.problem import SizedProblem
from autotune.core.trial import Trial, sound
from autotune.costmodel.analytic import Column
from autotune.costmodel.candidates import Candidate
from autotune.costmodel.features import Features, features
from autotune.costmodel.hardware import Hardware
from autotune.jit.target import target_of
from autotune.kernels.registry import is_current


@dataclass(frozen=True, eq=False)
class Sample:
    """The measured candidates of one problem, on one machine and at one thread count."""

    hardware: Hardware
    candidates: Sequence[Candidate]
    features: Features
    log_times: Column  # of ms

    @property
    def problem(self) -> SizedProblem:
        return self.candidates[0].problem

    @property
    def threads(self) -> int:
        return self.candidates[0].config.threads


def usual_drift(trials: Iterable[Trial]) -> float:
    """Trials at one thread count compare through their reference. This says how that reference usually runs."""
    return statistics.median([trial.drift for trial in trials] or [1.0])


def samples_of(rows: Iterable[tuple[Machine, Trial]], rates: Mapping[Machine, PeakRates]) -> list[Sample]:
    """For rows of any machines, each on the hardware that its measured rates describe."""
    return samples(rows, lambda machine: Hardware.of(machine, target_of(machine), rates.get(machine)))


def samples(rows: Iterable[tuple[Machine, Trial]], hardware_of: Callable[[Machine], Hardware]) -> list[Sample]:
    """Group the current, sound trials."""
    current: dict[Machine, list[Trial]] = defaultdict(list)
    for machine, trial in rows:
        if is_current(machine, trial):
            current[machine].append(trial)
    groups: dict[tuple[Machine, SizedProblem, int], list[Trial]] = defaultdict(list)
    for machine, trials in current.items():
        for trial in sound(trials):
            groups[machine, trial.problem, trial.config.threads].append(trial)
    found = []
    for (machine, problem, _), trials in groups.items():
        hardware = hardware_of(machine)
        repeats: dict[Hashable, tuple[Candidate, list[float]]] = {}
        for trial in trials:
            candidate = Candidate.settle(problem, trial.config, hardware.target)
            if candidate:
                repeats.setdefault(candidate.key, (candidate, []))[1].append(trial.steady_time_ms)
        candidates = [candidate for candidate, _ in repeats.values()]
        if candidates:
            times = np.array([statistics.median(times) for _, times in repeats.values()]) * usual_drift(trials)
            found.append(Sample(hardware, candidates, features(candidates, hardware), np.log(times)))
    return found
