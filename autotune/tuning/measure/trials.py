"""From a batch's samples or failures to its trials."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from autotune.core.trial import DISTURBED, ESTIMATED, Status, Trial
from autotune.costmodel.candidates import Candidate
from autotune.energy.estimate import PowerEstimate
from autotune.kernels.registry import ALGORITHMS


def bare_trial(candidate: Candidate, status: Status, detail: str = "") -> Trial:
    return Trial(candidate.problem, candidate.config, ALGORITHMS[candidate.config.algorithm].version, status, detail)


def disturbed_trial(candidate: Candidate) -> Trial:
    return bare_trial(candidate, DISTURBED, "other work had the cores while it was timed")


def timed_trial(
    candidate: Candidate, samples_ms: Sequence[float], ratio: float, usual_ms: float, power: PowerEstimate
) -> Trial:
    """`ratio` is its time over that of a reference in the same rounds, which usually takes `usual_ms`."""
    low, median, high = map(float, np.quantile(samples_ms, (0.25, 0.5, 0.75)))
    return replace(
        bare_trial(candidate, "ok"),
        time_ms=median,
        spread=(high - low) / median,
        samples=len(samples_ms),
        reference_ms=median / ratio,
        reference_usual_ms=usual_ms,
        energy_mj=median * power.watts(candidate.config.threads),
        energy_source=ESTIMATED,
    )
