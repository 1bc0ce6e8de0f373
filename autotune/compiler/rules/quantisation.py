"""The quantised operators. Each is the float operator between a decoding and an encoding.

Bytes are always stored unsigned, so an int8 has 128 added, as has its zero point.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from autotune.compiler import folding
from autotune.compiler.builder import Builder, Coding, Rule, Unsupported, shape_of
from autotune.compiler.rules.convolution import conv
from autotune.compiler.rules.products import matmul
from autotune.compiler.types import as_float32
from autotune.core.dtypes import INT16, INT32, UINT8
from autotune.core.extents import constant as fixed
from autotune.graph.shapes import Shape
from autotune.graph.values import Constant, Ref, Value, Widened
from autotune.kernels.expression import LARGEST_BYTE, Expr, X, constant
from autotune.operators.library.quantisation import integer_range, parameter_shape, quantised_type
from autotune.operators.node import Node

_OFFSETS = {"uint8": 0, "int8": 128}
_COMPILED_TYPES = *_OFFSETS, "uint16", "int16"
_LEAST_SCALE = float(np.finfo(np.float32).tiny)  # kernels take a denormal for zero
_ONE = Constant.of(np.ones((), np.float32))
_ZERO = Constant.of(np.zeros((), np.float32))


def _number(value: Value) -> Any:
    """Its one value, if it is a constant that has just one."""
    return value.load().item() if isinstance(value, Constant) and math.prod(value.shape) == 1 else None


def _coding(dtype: np.dtype[Any] | None, scale: Value, zero: Value | None) -> Coding | None:
    """None unless they are bytes, with one scale and one zero point, and both are constant."""
    size, point = _number(scale), _number(zero or _ZERO)
    if dtype is None or dtype.name not in _OFFSETS or size is None or point is None or scale.dtype != np.float32:
        return None
    return Coding(size, int(point) + _OFFSETS[dtype.name]) if _LEAST_SCALE <= size < math.inf else None


def _parameters(b: Builder, node: Node, shape: Shape, scale: Value, zero: Value | None) -> list[Value]:
    """The scale and the zero point in float32, so that they broadcast against a tensor of this shape."""
    if node.get("block_size"):
        raise Unsupported("it has a scale for each block")
    if scale.dtype != np.float32 or (isinstance(scale, Constant) and not (np.abs(scale.load()) >= _LEAST_SCALE).all()):
        raise Unsupported("its scale is not an ordinary float32")
    values = scale, as_float32(b, zero or _ZERO)
    shapes = (parameter_shape(node, tuple(map(fixed, shape_of(value))), shape) for value in values)
    return [b.reshape(b.native(value), wanted) for value, wanted in zip(values, shapes, strict=True)]


def _quantised(b: Builder, node: Node, x: Value, scale: Value, zero: Value | None, dtype: np.dtype[Any]) -> Widened:
    if coding := _coding(dtype, scale, zero):
        return Widened(b.decoded(b.encoded(b.native(x), coding), Coding(1, _OFFSETS[dtype.name])), dtype)
    if dtype.name not in _COMPILED_TYPES:
        raise Unsupported(f"it gives {dtype}")
    least, most = map(constant, integer_range(dtype) or ())

    def formula(value: Expr, size: Expr, point: Expr) -> Expr:
        return (value / size).apply("whole", least - point, most - point) + point

    return Widened(b.map(formula, x, *_parameters(b, node, shape_of(x), scale, zero)), dtype)


def _dequantised(b: Builder, node: Node, x: Value, scale: Value, zero: Value | None) -> Ref:
    if x.dtype is None or x.dtype.name not in _COMPILED_TYPES:
        raise Unsupported(f"it works on {x.dtype or 'values of an unknown type'}")
    numbers = b.native(as_float32(b, x))
    if coding := _coding(x.dtype, scale, zero):
        return b.decoded(b.encoded(numbers, Coding(1, _OFFSETS[x.dtype.name])), coding)
    parameters = _parameters(b, node, numbers.shape, scale, zero)
    return b.map(lambda value, size, point: (value - point).apply("scale", size), numbers, *parameters)


def _quantise(b: Builder, node: Node, x: Value, scale: Value, zero: Value | None = None) -> Widened:
    if node["precision"] or node["block_size"] or (zero is not None and zero.dtype is None):
        raise Unsupported("it has blocks, or a precision of its own")
    shape_of(x)
    return _quantised(b, node, x, scale, zero, quantised_type(node, None if zero is None else zero.dtype))


def _dequantise(b: Builder, node: Node, x: Value, scale: Value, zero: Value | None = None) -> Ref:
    if node["output_dtype"] not in (0, onnx.TensorProto.FLOAT) or node["block_size"]:
        raise Unsupported("it has blocks, or gives another type than float32")
    return _dequantised(b, node, x, scale, zero)


def _quantise_dynamically(b: Builder, node: Node, x: Value) -> list[Ref | Widened]:
    axes = range(len(shape_of(x)))
    above = b.reduce("max", axes, x, finish=X.clamp(0)).rearranged([])
    below = b.reduce("max", axes, x, formula=lambda value: value.apply("neg"), finish=X.clamp(0)).rearranged([])
    scale = b.map(lambda a, c: (a + c).apply("if_above", 0, (a + c) / LARGEST_BYTE, 1), above, below)
    zero = b.map(lambda value, size: (value / size).quantised(0), below, scale)
    stored = b.map(lambda value, size, point: (value / size).quantised(point), x, scale, zero, element=UINT8)
    return [Widened(b.decoded(stored, Coding()), UINT8.numpy), scale, Widened(zero, UINT8.numpy)]


def _weights(node: Node, w: Value, scale: Value, zero: Value | None) -> Constant:
    """A filter's parameters lie along its first axis, and a matrix's along its last."""
    is_filter = "Conv" in node.op_type
    if not is_filter and len(w.shape or ()) != 2:
        raise Unsupported("its right factor is no matrix")
    weights = folding.dequantised(replace(node, attributes={"axis": 0 if is_filter else 1}), [w, scale, zero])
    if weights is None:
        raise Unsupported("its weights, or their scales, are not constants of the usual types")
    return weights


def _scaled_layer(rule: Callable[..., Ref]) -> Rule:
    """QLinearConv or QLinearMatMul, from the rule for floats."""

    def lower(b: Builder, node: Node, *inputs: Any) -> Widened:
        x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *optional = inputs
        if not _coding(x.dtype, x_scale, x_zero) or not _coding(y_zero.dtype, y_scale, y_zero):
            raise Unsupported("its input or its output is not 8-bit with one constant scale")
        operands = [_dequantised(b, node, x, x_scale, x_zero), _weights(node, w, w_scale, w_zero)]
        for bias in filter(None, optional):
            sum_scales = Constant.of(x_scale.load().ravel() * w_scale.load())
            operands.append(_weights(node, bias, sum_scales, None))
        return _quantised(b, node, rule(b, node, *operands), y_scale, y_zero, y_zero.dtype)

    return lower


def _integer_layer(rule: Callable[..., Ref]) -> Rule:
    """ConvInteger or MatMulInteger, from the rule for floats. It gives the int32 sums themselves."""

    def lower(
        b: Builder, node: Node, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
    ) -> Ref:
        weights = _weights(node, w, _ONE, w_zero)
        if x_zero is None or _number(x_zero) is not None:
            centred = _dequantised(b, node, x, _ONE, x_zero)
        elif x_zero.shape in ((), (1,)):
            stored = b.map(lambda value, point: value - point, as_float32(b, x), as_float32(b, x_zero), element=INT16)
            centred = b.decoded(stored, Coding())
        else:
            raise Unsupported("its input has several zero points")
        sums = b.coded(rule(b, node, centred, weights))
        if not sums or sums.stored.tensor.element != INT32:
            raise Unsupported("float32 would round its sums")
        return sums.stored

    return lower


RULES: dict[str, Rule] = {
    "ConvInteger": _integer_layer(conv),
    "DequantizeLinear": _dequantise,
    "DynamicQuantizeLinear": _quantise_dynamically,
    "MatMulInteger": _integer_layer(matmul),
    "QLinearConv": _scaled_layer(conv),
    "QLinearMatMul": _scaled_layer(matmul),
    "QuantizeLinear": _quantise,
}
