"""Comparing two things that were timed in the same rounds."""

import math
from typing import NamedTuple, Self

import numpy as np

from autotune.costmodel.analytic import Column

# Two builds of one assignment differ by about this much, from where their memory lies, however long they are timed.
_SMALLEST_GAIN = 0.005
FEWEST_ROUNDS = 6  # fewer cannot give an interval of 95%
_TAIL = 0.025  # on each side of the interval


class Margin(NamedTuple):
    """How much more a rival costs, where 0.25 is 25%: the median over the rounds, and its 95% interval."""

    median: float
    low: float
    high: float
    rounds: int

    @classmethod
    def of(cls, rival: Column, ours: Column) -> Self:
        """Compare logarithms of costs. The interval is the sign test's, which assumes nothing of the noise."""
        ratios = np.sort(np.expm1(rival - ours))
        count = len(ours)
        tails = np.cumsum([math.comb(count, below) / 2**count for below in range(count)])
        outside = max(0, int(np.searchsorted(tails, _TAIL, "right")) - 1)
        return cls(float(np.median(ratios)), float(ratios[outside]), float(ratios[-1 - outside]), count)

    @property
    def has_interval(self) -> bool:
        """Whether there were enough rounds. Otherwise `low` and `high` are just the extremes."""
        return self.rounds >= FEWEST_ROUNDS

    @property
    def is_win(self) -> bool:
        """Whether the rival clearly costs more."""
        return self.has_interval and self.low > 0 and self.median > _SMALLEST_GAIN

    @property
    def is_loss(self) -> bool:
        return self.reversed().is_win

    def widened(self, error: float) -> "Margin":
        """Allow for a relative error that all the rounds share."""
        return self._replace(low=(1 + self.low) / (1 + error) - 1, high=(1 + self.high) * (1 + error) - 1)

    def reversed(self) -> "Margin":
        median, low, high = (1 / (1 + figure) - 1 for figure in (self.median, self.high, self.low))
        return Margin(median, low, high, self.rounds)


def cheapest(costs: list[Column]) -> int:
    """Return the cheapest one's index, by its median distance from each round's mean, which takes out drift."""
    table = np.array(costs)
    return int(np.argmin(np.median(table - table.mean(axis=0), axis=1)))


def surely_cheapest(costs: list[Column], incumbent: int, least_gain: float = 0) -> int:
    """Return the cheapest one's index if it clearly beats the incumbent, and otherwise the incumbent's."""
    best = cheapest(costs)
    margin = Margin.of(costs[incumbent], costs[best])
    return best if margin.is_win and margin.median > least_gain else incumbent
