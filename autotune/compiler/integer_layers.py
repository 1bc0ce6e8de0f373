"""Convolutions whose input and weights were both dequantised. They multiply the integers, and scale the sums."""

from typing import NamedTuple

import numpy as np

from autotune.compiler.builder import Builder, Coding, Unsupported
from autotune.core.arrays import Array, Floats
from autotune.core.conv_shape import ConvShape
from autotune.core.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, DType
from autotune.core.problem import SUM_LIMITS
from autotune.graph.ops import Conv
from autotune.graph.values import Constant, Ref, Slot, Value
from autotune.kernels.conv.depthwise import EXACT_FLOAT_DEPTH
from autotune.kernels.expression import LARGEST_BYTE, X, operand

_LEAST_WEIGHT = -128
_BIAS_SCALE_TOLERANCE = 1e-6  # quantisers round the product of the two scales in different ways
_EXACT_FLOATS = 2**24
_BIAS_REMAINDER = 2**9  # more than float32 drops of any bias
_MOST_WEIGHT = (SUM_LIMITS["local"] - _BIAS_REMAINDER) // LARGEST_BYTE  # the sizes of a filter's weights, added up


class IntegerResult(NamedTuple):
    values: Ref
    has_bias: bool  # whether it has taken the bias that it was offered


def is_quantised(b: Builder, image: Ref, weights: Constant | Slot) -> bool:
    """Whether either factor is."""
    return bool(b.coded(image) or (isinstance(weights, Constant) and weights.quantised))


def convolved(
    b: Builder, image: Ref, weights: Constant | Slot, shape: ConvShape, bias: Value | None, is_product: bool
) -> IntegerResult:
    """Raises `Unsupported`, with the reason, if the layer must multiply floats."""
    coded = b.coded(image)
    if not coded or coded.stored.tensor.element == INT32:
        raise Unsupported("its input is not 8-bit with one constant scale")
    if not isinstance(weights, Constant) or not weights.quantised:
        raise Unsupported("its weights are not quantised constants")
    integers = weights.quantised.integers.load().reshape(shape.weight_shape)
    scales = np.float32(coded.coding.scale) * _filter_scales(weights.quantised.scales.load())
    stored, zero_point = coded.stored, coded.coding.zero_point
    dtype = _layer_type(integers, stored.tensor.element)
    if dtype == INT16 and stored.tensor.element != INT16:
        stored = b.map(lambda x: x, b.decoded(stored, Coding(1, zero_point)), element=INT16)
        stored, zero_point = b.dense_last(stored), 0
    whole_bias = _whole_bias(bias, scales)
    is_bare = whole_bias is None and bool((scales == 1).all())
    result = Ref.new((*shape.output_extents, shape.out_channels), element=INT32 if is_bare else FLOAT32)
    conv = b.add(
        Conv,
        sources=(stored,),
        target=result,
        shape=shape,
        weights=weights.quantised.integers,
        bias=np.zeros(shape.out_channels, np.int64) if whole_bias is None else whole_bias,
        is_product=is_product,
        dtype=dtype,
        zero_point=zero_point,
    )
    if is_bare:
        return IntegerResult(b.decoded(result, Coding()), has_bias=False)
    conv.expr, conv.constants = X.apply("scale", operand(2)), [scales]
    return IntegerResult(result, has_bias=whole_bias is not None)


def _filter_scales(scales: Array) -> Floats:
    firsts = scales[(slice(None), *[slice(1)] * (scales.ndim - 1))]
    if not (scales == firsts).all():
        raise Unsupported("the scales of its weights vary within an output channel")
    return firsts.ravel()


def _layer_type(weights: Array, source: DType) -> DType:
    least, most = int(weights.min()), int(weights.max())
    if max(-least, most) > LARGEST_BYTE:
        raise Unsupported("its weights have more than 8 bits")
    if (
        weights[0].size * LARGEST_BYTE > _MOST_WEIGHT
        and np.abs(weights, dtype=np.int64).sum((1, 2, 3)).max() > _MOST_WEIGHT
    ):
        raise Unsupported("its sums might not fit 32 bits")
    if source != UINT8 or least < _LEAST_WEIGHT or most >= -_LEAST_WEIGHT:
        return INT16
    return INT16 if least == _LEAST_WEIGHT and _has_least_pair(weights) else INT8


def _has_least_pair(weights: Array) -> bool:
    """Whether two weights of -128 may be multiplied side by side, which `SplitPairs` cannot keep from saturating."""
    is_least = weights == _LEAST_WEIGHT
    ends = is_least[:, sorted({0, weights.shape[1] - 1})]  # a tap's last input may be paired with another's first
    spans_taps = weights.shape[1] % 2 and (ends.sum(axis=(1, 2, 3)) > 1).any()
    return bool(spans_taps or (is_least[:, 1:] & is_least[:, :-1]).any())


def _whole_bias(bias: Value | None, scales: Floats) -> Array | None:
    """The bias in units of the sums, if it was quantised so."""
    if not isinstance(bias, Constant) or not bias.quantised or bias.shape != scales.shape:
        return None
    if not np.allclose(bias.quantised.scales.load(), scales, rtol=_BIAS_SCALE_TOLERANCE, atol=0):
        return None
    return bias.quantised.integers.load().astype(np.int64)


def settle_sums(conv: Conv) -> None:
    """Once its weights are final: fold the zero point into the bias, and prove how large the sums can be."""
    assert isinstance(conv.weights, Constant)
    weights = conv.weights.load().reshape(conv.shape.out_channels, -1)
    totals = weights.sum(axis=1, dtype=np.int32).astype(np.int64)
    positives = np.maximum(weights, 0).sum(axis=1, dtype=np.int32).astype(np.int64)
    negatives = totals - positives
    if conv.dtype == INT8:
        lows, highs = LARGEST_BYTE * negatives, LARGEST_BYTE * positives
        largest = max(-lows.min(), highs.max()) if conv.shape.taps > 1 else 0
        conv.numerics = next(numerics for numerics, limit in SUM_LIMITS.items() if largest < limit)
    else:
        highs = LARGEST_BYTE * (positives - negatives)
        lows, conv.numerics = -highs, "local"
    bias = conv.bias - conv.zero_point * totals
    is_in_floats = conv.shape.groups > 1 and conv.shape.depth <= EXACT_FLOAT_DEPTH
    if max(-(bias + lows).min(), (bias + highs).max()) >= (_EXACT_FLOATS if is_in_floats else SUM_LIMITS["local"]):
        rounded = bias.astype(np.float32)
        bias, conv.has_wide_bias = bias - rounded.astype(np.int64), True
        conv.expr = conv.expr.substitute({2 + n: operand(3 + n) for n in range(len(conv.constants))})
        conv.constants = [rounded, *conv.constants]
    conv.bias = bias.astype(np.int32)
