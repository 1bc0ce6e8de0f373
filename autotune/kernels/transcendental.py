"""Vector versions of functions for which LLVM would call the scalar maths library.

Each is good to a few units in the last place, and each keeps a NaN.
"""

import math
from collections.abc import Sequence

from autotune.jit.integers import ROUNDER
from autotune.jit.values import Vector

_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375  # the first times a small whole number is exact


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Lowest power first."""
    result = x.fn.splat(coefficients[-1], x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        result = result.times_plus(x, coefficient)
    return result


def _exp_parts(x: Vector, exponent_bias: int) -> tuple[Vector, Vector]:
    """e**r and 2**(n + exponent_bias - 127), where x = n ln 2 + r."""
    shifted = x.times_plus(1 / math.log(2), ROUNDER)
    whole = shifted - ROUNDER
    rest = whole.times_plus(-_LN2_LOW, whole.times_plus(-_LN2_HIGH, x))
    series = _polynomial(rest, [1 / math.factorial(power) for power in range(7)])
    return series, shifted.bits("add", exponent_bias).bits("shl", 23)


def exp(x: Vector) -> Vector:
    # Half the power of two, doubled afterwards, reaches the largest float and then infinity.
    series, half_power = _exp_parts(x.at_least(-87.5).at_most(88.9), 126)
    return (series + series) * half_power


def expm1(x: Vector) -> Vector:
    # Near zero the subtraction cancels, and the Taylor series takes over.
    near = x * _polynomial(x, [1 / math.factorial(power) for power in range(1, 7)])
    return abs(x).if_below(0.25, near, exp(x) - 1.0)


def sigmoid(x: Vector) -> Vector:
    # At the upper bound the power of two is infinite, so the result is exactly zero.
    series, power = _exp_parts((-x).at_least(-87.0).at_most(88.7), 127)
    return 1.0 / series.times_plus(power, 1.0)


def tanh(x: Vector) -> Vector:
    # Near zero the closed form cancels, and the Taylor series takes over.
    near = x * _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    series, power = _exp_parts((abs(x) * 2.0).at_most(40.0), 127)
    far = 1.0 - 2.0 / series.times_plus(power, 1.0)
    return abs(x).if_below(0.3, near, far.with_sign_of(x))


def erf(x: Vector) -> Vector:
    """A ratio of polynomials, fitted for the least relative error up to where float32's erf reaches 1."""
    x = x.at_least(-3.925).at_most(3.925)
    square = x * x
    top = _polynomial(square, [1.12837915, 0.190595003, 0.0527694676, 0.00377260498, 0.000284845005, 2.0460209e-06])
    bottom = _polynomial(square, [1.0, 0.502243154, 0.114183241, 0.0149833073, 0.00116387153, 3.80477844e-05])
    return (x * top / bottom).at_least(-1.0).at_most(1.0)


def _log_ratio(s: Vector, terms: int) -> Vector:
    """log((1 + s) / (1 - s))."""
    return s * _polynomial(s * s, [2 / (2 * term + 1) for term in range(terms)])


def log(x: Vector) -> Vector:
    # x = 2**n * m with m from sqrt(1/2) to sqrt(2). The offset moves that range to the start of a binade.
    sqrt_half = 0x3F3504F3
    moved = x.bits("add", 0x3F800000 - sqrt_half)
    whole = moved.bits("lshr", 23).bits("or", 0x4B000000) - (2.0**23 + 127)
    mantissa = moved.bits("and", 0x007FFFFF).bits("add", sqrt_half)
    result = whole.times_plus(math.log(2), _log_ratio((mantissa - 1.0) / (mantissa + 1.0), 5))
    result = x.if_below(math.inf, result, x)
    return x.if_below(2.0**-126, x.if_below(0.0, math.nan, -math.inf), result)


def softplus(x: Vector) -> Vector:
    small = exp(-abs(x))
    return x.at_least(0.0) + _log_ratio(small / (small + 2.0), 7)
