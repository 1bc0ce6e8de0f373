"""Each algorithm's figures on one layer, with intervals, and which of them is decided to be the fastest."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from autotune.core.problem import Config
from autotune.core.trial import ESTIMATED, Trial
from autotune.tuning.measure.intervals import half_width

# Another search of the same effort may find a candidate that is about this much better or worse.
_SMALLEST_LEAD = 0.02


class Estimate(NamedTuple):
    """A geometric mean, and Student's 95% interval for it."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        logs = np.log(values)
        reach = half_width(logs) if len(logs) > 1 else math.inf
        return cls(*np.exp([logs.mean(), logs.mean() - reach, logs.mean() + reach]).tolist())


@dataclass
class StudyCell:
    """One algorithm on one problem. `repeats` has its best candidate's trial from each race of all the algorithms."""

    candidates: int = 0  # that were timed
    best: Config | None = None
    repeats: list[Trial] = field(default_factory=list)
    failure: str = "it has no legal candidate that runs right"  # why it has no times, if it has none

    @property
    def times_ms(self) -> list[float]:
        return [trial.steady_time_ms for trial in self.repeats]

    @property
    def is_metered(self) -> bool:
        return all(trial.energy_source != ESTIMATED for trial in self.repeats)


def fastest(cells: Iterable[StudyCell]) -> StudyCell | None:
    """Of those that have times."""
    return min(
        (cell for cell in cells if cell.repeats), key=lambda cell: Estimate.of(cell.times_ms).value, default=None
    )


def lead(cell: StudyCell, rival: StudyCell) -> Estimate:
    """The rival's time over the cell's, paired race by race."""
    return Estimate.of([theirs / ours for ours, theirs in zip(cell.times_ms, rival.times_ms, strict=True)])


def outcomes(cells: Mapping[str, StudyCell]) -> dict[str, str]:
    """For the cells that have times. One has `won` if it is clearly ahead of every other, and all were timed."""
    timed = {name: cell for name, cell in cells.items() if cell.repeats}
    leader = fastest(timed.values())
    if leader is None:
        return {}
    losers = {name for name, cell in timed.items() if lead(leader, cell).low > 1 + _SMALLEST_LEAD}
    at_the_front = "won" if len(losers) == len(cells) - 1 else "tied"
    return {name: "lost" if name in losers else at_the_front for name in timed}
