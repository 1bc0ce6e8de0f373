"""What tuning minimises."""

from collections.abc import Callable
from typing import Any

from autotune.problem import Trial

# From time in ms and energy in mJ, as numbers or as arrays.
Objective = Callable[[Any, Any], Any]

OBJECTIVES: dict[str, Objective] = {
    "time": lambda time, energy: time,
    "energy": lambda time, energy: energy,
    "edp": lambda time, energy: time * energy,
}


def steady(trial: Trial) -> tuple[float, float]:
    """A successful trial's time and energy, with the machine's drift taken out."""
    assert trial.time_ms
    assert trial.energy_mj
    return trial.time_ms / trial.drift, trial.energy_mj / trial.drift
