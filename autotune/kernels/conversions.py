"""Between float32, which kernels compute in, and the other types that a model's tensors may be stored in.

The 16-bit floats are converted by their bits, since LLVM would call a library on CPUs that lack the instructions.
"""

import math

from autotune.core.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT16, INT32, UINT8, DType
from autotune.jit import integers
from autotune.jit.values import Vector

_EXPONENT_MASK = 0x7F800000
_HALF_SHIFT = 13  # the bits of float32's mantissa that float16 lacks
_HALF_REBIAS = (127 - 15) << 23
_LEAST_NORMAL_HALF = 2.0**-14
_LARGEST_HALF = 65504.0
_HALF_OVERFLOW = 65536.0


def widened(value: Vector) -> Vector:
    """As float32. That is exact for every type but integers beyond 2**24."""
    if value.element == FLOAT16:
        return _from_float16(value.converted(INT32))
    if value.element == BFLOAT16:
        return value.converted(INT32).bits("shl", 16).reinterpreted(FLOAT32)
    if value.element == BOOL:  # any byte but zero is true
        return value.converted(FLOAT32).at_most(1.0)
    return value.converted(FLOAT32)


def narrowed(value: Vector, element: DType) -> Vector:
    """From float32. For an integer type, the value must be a whole number in its range, and in int32's."""
    if element == FLOAT16:
        bits = _float16_bits(rounded_to_float16(value))
    elif element == BFLOAT16:
        bits = rounded_to_bfloat16(value).reinterpreted(INT32).bits("lshr", 16)
    else:
        bits = value.converted(INT32)
    return bits.converted(element)


def whole(x: Vector, low: Vector, high: Vector) -> Vector:
    """The nearest whole number from `low` to `high`, with ties to even. A NaN gives `low`."""
    return integers.nearest(_clamped(x, low, high))


def to_words(x: Vector, low: Vector, high: Vector) -> Vector:
    """`whole`, in int16."""
    return integers.saturated(integers.nearest_integers(_clamped(x, low, high)), INT16)


def to_bytes(x: Vector, low: Vector, high: Vector, zero: Vector) -> Vector:
    """`whole` plus `zero`, in uint8, whose range the bounds must span. On x86, narrowing takes care of the low one."""
    bounded = x.at_most(high) if x.fn.target.is_x86 else _clamped(x, low, high)
    return integers.saturated(integers.nearest_integers(bounded) + zero.converted(INT32), UINT8)


def _clamped(x: Vector, low: Vector, high: Vector) -> Vector:
    return x.if_above(low, x, low).at_most(high)


def rounded_to_float16(x: Vector) -> Vector:
    """The nearest float16, still as a float32."""
    magnitude = abs(x).at_most(_HALF_OVERFLOW)
    # Adding a power of two whose last place is the result's makes the hardware round, with ties to even.
    rounder = magnitude.bits("and", _EXPONENT_MASK).at_least(_LEAST_NORMAL_HALF) * 2.0**_HALF_SHIFT
    rounded = magnitude + rounder - rounder
    return rounded.if_above(_LARGEST_HALF, math.inf, rounded).with_sign_of(x)


def rounded_to_bfloat16(x: Vector) -> Vector:
    """The nearest bfloat16, still as a float32."""
    is_odd = x.reinterpreted(INT32).bits("lshr", 16).bits("and", 1)
    rounded = x.bits("add", 0x7FFF).bits("add", is_odd.name).bits("and", -0x10000)
    return x.if_equal(x, rounded, math.nan)


def _from_float16(bits: Vector) -> Vector:
    magnitude = bits.bits("and", 0x7FFF).bits("shl", _HALF_SHIFT).reinterpreted(FLOAT32)
    normal = magnitude.bits("add", _HALF_REBIAS)
    subnormal = normal.bits("add", 1 << 23) - _LEAST_NORMAL_HALF
    finite = normal.if_below(_LEAST_NORMAL_HALF, subnormal, normal)
    value = normal.if_below(_HALF_OVERFLOW, finite, magnitude.bits("or", _EXPONENT_MASK))
    return value.with_sign_of(bits.bits("shl", 16).reinterpreted(FLOAT32))


def _float16_bits(x: Vector) -> Vector:
    """Of a value that float16 holds exactly."""
    magnitude = abs(x)
    normal = magnitude.bits("add", -_HALF_REBIAS).bits("lshr", _HALF_SHIFT)
    subnormal = (magnitude + 0.5).bits("and", 0x3FF)  # the last place of 0.5 is that of a subnormal float16
    special = magnitude.bits("lshr", _HALF_SHIFT).bits("and", 0x7FFF)
    finite = magnitude.if_below(_LEAST_NORMAL_HALF, subnormal, normal)
    sign = x.reinterpreted(INT32).bits("lshr", 16).bits("and", 0x8000)
    return magnitude.if_below(math.inf, finite, special).reinterpreted(INT32).bits("or", sign.name)
