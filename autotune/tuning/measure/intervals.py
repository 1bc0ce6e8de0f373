"""How far the mean of a few values may be from the true one."""

import math

from scipy.special import stdtrit

from autotune.core.arrays import Array

_UPPER_QUANTILE = 0.975


def half_width(values: Array) -> float:
    """Of Student's 95% interval for the mean of two or more values."""
    return float(stdtrit(len(values) - 1, _UPPER_QUANTILE) * values.std(ddof=1) / math.sqrt(len(values)))
