"""The standard's quantised operators. Integer sums are exact, and scales apply in float32 as in compiled code."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from autotune.core.arrays import Array
from autotune.operators import fallback
from autotune.operators.library.convolution import convolve
from autotune.operators.node import Node, NumpyFunction, axis_of, per_channel

_LARGEST_BYTE = np.float32(255)


def integer_range(dtype: np.dtype[Any]) -> tuple[int, int] | None:
    """The least and the largest value of an integer type, those of under 8 bits included."""
    sign, found, bits = dtype.name.partition("int")
    if not found:
        return None
    count = 2 ** int(bits)
    return (0, count - 1) if sign == "u" else (-count // 2, count // 2 - 1)


def quantised_type(node: Node, zero_type: np.dtype[Any] | None) -> np.dtype[Any]:
    """Of a QuantizeLinear's result."""
    named = helper.tensor_dtype_to_np_dtype(node["output_dtype"] or onnx.TensorProto.UINT8)
    if zero_type is not None and node["output_dtype"] and zero_type != named:
        raise ValueError(f"its zero point is {zero_type}, but its output_dtype is {named}")
    return named if zero_type is None else zero_type


def parameter_shape(node: Node, given: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    """The shape in which a scale or a zero point broadcasts against a tensor, once any blocks are repeated."""
    size = node.get("block_size", 0)
    if not size and all(extent == 1 for extent in given):
        return ()
    axis = axis_of(node["axis"], len(shape))
    wanted = [*shape[:axis], -(-shape[axis] // size), *shape[axis + 1 :]] if size > 0 else [shape[axis]]
    if list(given) != wanted:
        raise ValueError(f"its scale and zero point must have shape {tuple(wanted)}, not {tuple(given)}")
    return tuple(given) if size else (*given, *[1] * (len(shape) - axis - 1))


def spread(node: Node, parameter: Array, shape: Sequence[int]) -> Array:
    """A scale or a zero point, so that it broadcasts against a tensor of this shape."""
    shaped = parameter.reshape(parameter_shape(node, parameter.shape, shape))
    if not node.get("block_size"):
        return shaped
    return np.asarray(shaped.take(np.arange(shape[node["axis"]]) // node["block_size"], node["axis"]))


def centred(x: Array, zero: Array | None) -> Array:
    """Integers less their zero point, in a type that holds them."""
    if x.dtype.kind == "i" and (zero is None or not zero.any()):
        return x
    wide = np.int16 if x.itemsize == 1 else np.int64
    return x.astype(wide) if zero is None else x.astype(wide) - zero.astype(wide)


def _rounded(values: Array, zero: Array | None, dtype: np.dtype[Any]) -> Array:
    """A NaN gives the least value."""
    least, most = integer_range(dtype) or (0, 0)
    moved = np.rint(values.astype(np.float32)) + (0 if zero is None else zero.astype(np.float32))
    return np.asarray(np.fmin(np.fmax(moved, least), most)).astype(np.int32).astype(dtype)


def _by_reference(node: Node, *inputs: Array | None) -> Any:
    """For the floats of 8 bits and fewer."""
    given = [value for value in inputs if value is not None]
    proto = helper.make_node(node.op_type, ["x", "scale", "zero"][: len(given)], ["y"], **node.attributes)
    return fallback.kernel(proto, node.opset)(*given)


def _quantise(node: Node, x: Array, scale: Array, zero: Array | None = None) -> Any:
    dtype = quantised_type(node, None if zero is None else zero.dtype)
    if integer_range(dtype) is None:
        return _by_reference(node, x, scale, zero)
    precision = helper.tensor_dtype_to_np_dtype(node["precision"]) if node["precision"] else scale.dtype
    precision = precision if precision.itemsize > 1 and precision.kind != "i" else np.dtype(np.float32)
    quotient = np.asarray(x.astype(precision) / spread(node, scale, x.shape).astype(precision))
    return _rounded(quotient, None if zero is None else spread(node, zero, x.shape), dtype)


def _dequantise(node: Node, x: Array, scale: Array, zero: Array | None = None) -> Any:
    if integer_range(x.dtype) is None:
        return _by_reference(node, x, scale, zero)
    steps = centred(x, None if zero is None else spread(node, zero, x.shape))
    result = steps.astype(np.float32) * spread(node, scale, x.shape).astype(np.float32)
    dtype = helper.tensor_dtype_to_np_dtype(node["output_dtype"]) if node["output_dtype"] else scale.dtype
    return np.asarray(result, dtype)


def _quantise_dynamically(node: Node, x: Array) -> tuple[Array, Array, Array]:
    least = x.min(initial=0)
    scale = np.asarray((x.max(initial=0) - least) / _LARGEST_BYTE or 1, np.float32)
    zero = _rounded(np.asarray(-least / scale), None, np.dtype(np.uint8))
    return _rounded(np.asarray(x / scale), zero, zero.dtype), scale, zero


def _exact(x: Array, zero: Array | None) -> Array:
    """Less the zero point, in float64, which BLAS sums exactly."""
    return x.astype(np.float64) - (0 if zero is None else zero.astype(np.float64))


def _single(parameter: Array | None, name: str) -> Array | None:
    if parameter is not None and parameter.size != 1:
        raise ValueError(f"its {name} must be one number, but has shape {parameter.shape}")
    return None if parameter is None else parameter.reshape(())


def _by_filter(parameter: Array | None, weights: Array) -> Array | None:
    if parameter is not None and parameter.size != 1 and parameter.shape != weights.shape[:1]:
        raise ValueError(f"it has {len(weights)} filters, but their scale or zero point has shape {parameter.shape}")
    return None if parameter is None else parameter.reshape(-1, *[1] * (weights.ndim - 1))


def _convolution_sums(
    node: Node, x: Array, w: Array, x_zero: Array | None = None, w_zero: Array | None = None
) -> Array:
    return convolve(node, _exact(x, _single(x_zero, "input's zero point")), _exact(w, _by_filter(w_zero, w)))


def _by_row(parameter: Array | None, matrix: Array) -> Array | None:
    """A left factor's list of scales or zero points has one for each row."""
    if parameter is None or parameter.size == 1:
        return _single(parameter, "")
    return parameter[:, None] if parameter.ndim == 1 < matrix.ndim else parameter


def _product_sums(node: Node, a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None) -> Array:
    return np.asarray(_exact(a, _by_row(a_zero, a)) @ _exact(b, b_zero))


def _in_int32(sums: NumpyFunction) -> NumpyFunction:
    return lambda node, *inputs: sums(node, *inputs).astype(np.int64).astype(np.int32)


def _requantised(sums: Array, scales: Sequence[Any], zero: Array) -> Array:
    """`scales` are the two factors' and the result's."""
    if integer_range(zero.dtype) is None:
        raise ValueError(f"it gives {zero.dtype}, and only integers are supported")
    left, right, result = (scale.astype(np.float32) for scale in scales)
    return _rounded(np.asarray(sums.astype(np.float32) * (left * right / result)), zero, zero.dtype)


def _linear_convolution(node: Node, *inputs: Any) -> Array:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    sums = _convolution_sums(node, x, w, x_zero, w_zero)
    if bias and bias[0] is not None:
        sums += per_channel(bias[0].reshape(len(w)), sums.ndim)
    filter_scales = per_channel(np.asarray(_by_filter(w_scale, w)).ravel(), sums.ndim)
    scales = _single(x_scale, "input's scale"), filter_scales, _single(y_scale, "output's scale")
    return _requantised(sums, scales, y_zero.reshape(()))


def _linear_product(node: Node, *inputs: Any) -> Array:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    scales = _by_row(a_scale, a), b_scale.reshape(()) if b_scale.size == 1 else b_scale, _by_row(y_scale, a)
    return _requantised(_product_sums(node, a, b, a_zero, b_zero), scales, np.asarray(_by_row(y_zero, a)))


KERNELS: dict[str, NumpyFunction] = {
    "ConvInteger": _in_int32(_convolution_sums),
    "DequantizeLinear": _dequantise,
    "DynamicQuantizeLinear": _quantise_dynamically,
    "MatMulInteger": _in_int32(_product_sums),
    "QLinearConv": _linear_convolution,
    "QLinearMatMul": _linear_product,
    "QuantizeLinear": _quantise,
}
