"""How a float32 tensor is held in narrow integers, and how a layer's weights and epilogue allow for that."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from autotune.core.arrays import Array, Floats
from autotune.core.dtypes import INT8, INT16, UINT8, DType
from autotune.core.precision import LARGEST_WORD, Narrowing
from autotune.graph.ops import Conv
from autotune.graph.values import Constant, digest
from autotune.kernels.expression import Expr, X, constant, operand
from autotune.kernels.gemm.dots import word_steps

_LARGEST_BYTE_WEIGHT = 127
_LEAST_STEP = 1e-30  # a filter with a finer one is as good as zero
_ZERO = constant(0)
# Multiplying the result of these by a positive number is the same as multiplying their arguments.
_HOMOGENEOUS = "add", "sub", "at_least", "at_most", "operand", "constant"


@dataclass(frozen=True, eq=False)
class Encoding:
    """A value is its channel's scale, times what is stored less the zero point."""

    element: DType
    zero_point: int
    is_signed: bool
    scales: Floats

    @classmethod
    def of(cls, narrowing: Narrowing) -> Self:
        found = narrowing.calibration
        is_signed = found.zero_point > 0
        if narrowing.dtype == INT8:
            return cls(UINT8, found.zero_point, is_signed, np.array(found.int8_scales, np.float32))
        return cls(INT16, 0, is_signed, np.array(found.int16_scales, np.float32))

    def __getitem__(self, channels: slice) -> Self:
        return replace(self, scales=self.scales[channels])

    @property
    def kind(self) -> tuple[DType, int, bool]:
        """What all the channels of a tensor share."""
        return self.element, self.zero_point, self.is_signed

    def equals(self, other: "Encoding | None") -> bool:
        return other is not None and self.kind == other.kind and np.array_equal(self.scales, other.scales)

    def steps(self, stored: Expr) -> Expr:
        """A stored value, in units of its scale."""
        return stored - self.zero_point if self.zero_point else stored

    def stored(self, steps: Expr) -> Expr:
        """The other way. A value beyond the range saturates."""
        if not self.is_signed and steps.op == "at_least" and steps.args[1] == _ZERO:
            steps = steps.args[0]
        if self.element == UINT8:
            return steps.quantised(self.zero_point)
        return steps.apply("whole", -LARGEST_WORD if self.is_signed else 0, LARGEST_WORD)


class SumScales(NamedTuple):
    """For each output channel: a layer's real sum is its integer sum times `scales`, plus `bias`."""

    scales: Floats
    bias: Floats


def narrow_weights(conv: Conv, narrowing: Narrowing, source: Encoding) -> SumScales:
    """Make `conv` multiply integers. The scales of its input's channels go into its weights.

    Weights for int16 stay unrounded until they are packed, since Winograd's method rounds them after its transform.
    """
    shape, original = conv.shape, conv.weights
    assert isinstance(original, Constant)
    by_input = shape.groups, 1, shape.group_inputs, 1

    def real_filters() -> Floats:
        weights = original.load().reshape(shape.groups, shape.group_outputs, shape.group_inputs, shape.taps)
        return (weights * source.scales.reshape(by_input)).reshape(shape.out_channels, -1)

    filters, bias = real_filters(), conv.bias
    steps = _weight_steps(filters, narrowing.dtype, source.is_signed)[:, None]
    if narrowing.dtype == INT8:
        # Rounding the weights shifts each output's mean, and the bias puts that right.
        filters -= np.rint(filters / steps) * steps
        means = np.repeat(np.array(narrowing.calibration.means, np.float32) / source.scales, shape.taps)
        errors = filters.reshape(shape.groups, shape.group_outputs, -1)
        bias = bias + np.einsum("goi,gi->go", errors, means.reshape(shape.groups, -1)).ravel()

    def load() -> Array:
        scaled = (real_filters() / steps).reshape(shape.weight_shape)
        return np.rint(scaled).astype(np.int8) if narrowing.dtype == INT8 else scaled

    origin = original.key, narrowing.dtype, source.is_signed, digest(source.scales)
    held = np.dtype(np.int8 if narrowing.dtype == INT8 else np.float32)
    conv.weights = Constant(shape.weight_shape, held, load, origin, original.changes + 1)
    conv.dtype, conv.zero_point = narrowing.dtype, source.zero_point
    conv.bias = np.zeros(shape.out_channels, np.int32)
    return SumScales(steps.ravel(), np.asarray(bias, np.float32))


def _weight_steps(filters: Floats, dtype: DType, is_signed: bool) -> Floats:
    """The finest for each filter with which its weights fit their type, and no sum can wrap."""
    peaks = np.maximum(filters.max(axis=1), -filters.min(axis=1))
    if dtype == INT8:
        steps = peaks / _LARGEST_BYTE_WEIGHT
    else:
        sizes = np.abs(filters).sum(axis=1)
        if not is_signed:  # the positive and the negative weights then cannot both count
            sizes = (sizes + np.abs(filters.sum(axis=1))) / 2
        steps = word_steps(peaks, sizes, filters.shape[1], LARGEST_WORD)
    return np.where(steps > _LEAST_STEP, steps, 1).astype(np.float32)


def rescale_epilogue(conv: Conv, sums: SumScales | None, residual: Encoding | None, target: Encoding | None) -> None:
    """Have it take integer sums, take an encoded residual, and encode its result, for each of those that is given.

    Where it can, the target's scale joins the other constants, and costs nothing.
    """
    ones = np.ones(conv.shape.out_channels, np.float32)
    inverse = 1 / target.scales if target else ones
    is_folded = target is not None and all(node.op in _HOMOGENEOUS for node in conv.expr.nodes())
    factors = inverse if is_folded else ones

    def row(values: Array) -> Expr:
        conv.constants = [*conv.constants, np.asarray(values, np.float32)]
        return operand(1 + len(conv.constants))

    @functools.cache
    def rescaled(node: Expr) -> Expr:
        if node == X and sums:
            return X * row(sums.scales * factors) + row(sums.bias * factors)
        if node == operand(1) and residual:
            return residual.steps(node) * row(residual.scales * factors)
        if node.args:
            args = list(map(rescaled, node.args))
            is_fma = node.op == "add" and args[1].op == "mul"  # which needs its product first
            return node.with_args(reversed(args) if is_fma else args)
        if not is_folded or node == _ZERO:
            return node
        if node.op == "constant":
            return row(node.value * factors)
        return node * row(factors) if node.value < 2 else row(conv.constants[int(node.value) - 2] * factors)

    expr = rescaled(conv.expr)
    conv.expr = target.stored(expr if is_folded else expr * row(inverse)) if target else expr
    conv.drop_unused_constants()
