"""Folding more than plain constants while lowering.

Small integer arrays of free sizes are worked out as formulas, as exporters compute a Reshape's shape. Quantised weights
are dequantised only if something reads them as floats.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from autotune.core.arrays import Array
from autotune.core.extents import Size, is_at_least, is_equal, is_fixed, maximum, minimum
from autotune.graph.values import Constant, QuantisedConstant, SizeArray, Value
from autotune.operators import prepare
from autotune.operators.dispatch import evaluate
from autotune.operators.library.quantisation import centred, integer_range, parameter_shape, spread
from autotune.operators.node import Node

_MOST_ITEMS = 64
_MOST_CHANGES = 16  # of a constant that are put off, each a call deeper
# The inputs whose items these operators only move. Their other inputs must be constants.
_MOVED: dict[str, slice] = {
    **dict.fromkeys(("Gather", "Slice", "Split", "Squeeze", "Unsqueeze"), slice(1)),
    **dict.fromkeys(("Expand", "Flatten", "Reshape", "Transpose"), slice(1)),
    "Concat": slice(None),
    "Where": slice(1, None),
}


def _for_positive(function: Callable[[Size, Size], Size]) -> Callable[[Size, Size], Size | None]:
    """ONNX and Python divide negative numbers differently."""
    return lambda first, second: function(first, second) if is_at_least(first, 0) and is_at_least(second, 1) else None


_ARITHMETIC: dict[str, Callable[..., Size | None]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _for_positive(operator.floordiv),
    "Mod": _for_positive(operator.mod),
    "Neg": operator.neg,
    "Max": lambda *items: functools.reduce(maximum, items),
    "Min": lambda *items: functools.reduce(minimum, items),
}
_COMPARISONS: dict[str, Callable[[Size, Size], bool]] = {
    "Equal": is_equal,
    "GreaterOrEqual": is_at_least,
    "Greater": lambda first, second: is_at_least(first, second + 1),
    "LessOrEqual": lambda first, second: is_at_least(second, first),
    "Less": lambda first, second: is_at_least(second, first + 1),
}
FOLDED = frozenset({*_MOVED, *_ARITHMETIC, *_COMPARISONS, "Cast", "ReduceProd"})


def size_array(items: Any, dtype: np.dtype[Any]) -> Constant | SizeArray:
    """A constant if none of the items is free."""
    array = np.array(items, object)
    return Constant.of(array.astype(dtype)) if is_fixed(*array.flat) else SizeArray(array, dtype)


def folded(node: onnx.NodeProto, parsed: Node, inputs: Sequence[Value | None]) -> Sequence[Value] | None:
    """The outputs of a node that reads arrays of sizes. None if it has to wait for a run."""
    values = [value for value in inputs if value is not None]
    if not all(isinstance(value, Constant | SizeArray) and math.prod(value.shape) <= _MOST_ITEMS for value in values):
        return None
    dtype = next(value.dtype for value in values if isinstance(value, SizeArray))
    if node.op_type in _MOVED:
        return _moved(node, parsed.opset, inputs, dtype)
    if node.op_type == "Cast":
        wanted = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(parsed["to"]))
        return [size_array(_items(values[0]), wanted)] if wanted in (np.int32, np.int64) else None
    if node.op_type == "ReduceProd" and len(values) == 1 and _items(values[0]).ndim == 1:
        product = math.prod(_items(values[0]))
        is_plain = not parsed.get("noop_with_empty_axes")
        return [size_array([product] if parsed["keepdims"] else product, dtype)] if is_plain else None
    if (function := _ARITHMETIC.get(node.op_type) or _COMPARISONS.get(node.op_type)) is None:
        return None
    operands = np.broadcast_arrays(*map(_items, values))
    results = [function(*items) for items in zip(*(array.flat for array in operands), strict=True)]
    if None in results:
        return None
    result_type = np.dtype(bool) if node.op_type in _COMPARISONS else dtype
    return [size_array(np.array(results, object).reshape(operands[0].shape), result_type)]


def _items(value: Any) -> Array:
    return np.asarray(value.items if isinstance(value, SizeArray) else value.load().astype(object))


def _moved(node: onnx.NodeProto, opset: int, inputs: Sequence[Any], dtype: np.dtype[Any]) -> Sequence[Value] | None:
    """NumPy's operator moves the items' numbers in a table, which are then looked up."""
    moved = range(len(inputs))[_MOVED[node.op_type]]
    table: list[Size] = []
    arguments: list[Array | None] = []
    for number, value in enumerate(inputs):
        if number in moved:
            items = _items(value)
            arguments.append(np.arange(len(table), len(table) + items.size).reshape(items.shape))
            table += items.flat
        elif isinstance(value, SizeArray):
            return None
        else:
            arguments.append(None if value is None else value.load())
    results = prepare(node, opset)(arguments)
    if any(result.size > _MOST_ITEMS for result in results):
        return None
    return [size_array(np.array(table, object)[result], dtype) for result in results]


def dequantised(node: Node, inputs: Sequence[Value | None]) -> Constant | None:
    """A DequantizeLinear of constant integers to float32, which remembers them and is worked out only if it is read."""
    x, scale, zero = (*inputs, None)[:3]
    if not isinstance(x, Constant) or not isinstance(scale, Constant) or not isinstance(zero, Constant | None):
        return None
    if (
        integer_range(x.dtype) is None
        or scale.dtype != np.float32
        or node.get("output_dtype", 0) > onnx.TensorProto.FLOAT
    ):
        return None
    for parameter in filter(None, (scale, zero)):
        parameter_shape(node, parameter.shape, x.shape)
    layout = node["axis"], node.get("block_size", 0), x.shape

    def load_integers() -> Array:
        return centred(x.load(), None if zero is None else spread(node, zero.load(), x.shape))

    def load_scales() -> Array:
        return np.broadcast_to(spread(node, scale.load(), x.shape), x.shape)

    integers = Constant(x.shape, np.dtype(np.int64), load_integers, (x.key, zero and zero.key, layout))
    parts = QuantisedConstant(integers, Constant(x.shape, scale.dtype, load_scales, (scale.key, layout)))

    def load() -> Array:
        return np.asarray(load_integers().astype(np.float32) * load_scales())

    return Constant(x.shape, scale.dtype, load, (integers.key, scale.key), quantised=parts)


def rearranged(node: Node, inputs: Sequence[Value | None]) -> Constant | None:
    """A dequantised constant after an operator that only changes its shape, still with its integers."""
    x, *settings = inputs
    if not isinstance(x, Constant) or not x.quantised or x.changes >= _MOST_CHANGES:
        return None
    arrays = [setting.load() if isinstance(setting, Constant) else None for setting in settings]
    shape = evaluate(node, np.broadcast_to(np.int8(0), x.shape), *arrays).shape
    return x.derived(
        (tuple(node.get("perm") or ()), node.op_type, shape), shape, lambda array: evaluate(node, array, *arrays)
    )


# The operators that may fold constants without reading them.
LAZY = {
    "DequantizeLinear": dequantised,
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"), rearranged),
}
