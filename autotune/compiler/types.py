"""Tensors of other types than float32. Kernels compute in float32, so such a tensor is widened for them.

A 16-bit float takes every rule, and is rounded only for a Cast, a comparison, NumPy or an output. Booleans and
small integers take the rules that keep them exact.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from autotune.compiler.builder import Builder, Unsupported
from autotune.core.dtypes import BFLOAT16, BOOL, FLOAT16, INT8, INT16, UINT8, UINT16
from autotune.graph.values import Constant, Ref, SizeArray, Slot, Value, Widened
from autotune.operators.node import Node

FLOAT32_INTEGERS = 2**24  # up to here, float32 holds every one
HALVES = FLOAT16.name, BFLOAT16.name
_SMALL_INTEGERS = INT8.name, UINT8.name, INT16.name, UINT16.name
_MOST_CHECKED_VALUES = 4096  # of a constant of wide integers
_MOVING = {
    *(
        "Concat",
        "DepthToSpace",
        "Expand",
        "Flatten",
        "Gather",
        "MaxPool",
        "Pad",
        "Reshape",
        "Slice",
        "SpaceToDepth",
        "Split",
    ),
    *("Squeeze", "Transpose", "Unsqueeze"),
}
# A half is rounded first, or it would differ from its own copy that has been through NumPy.
_COMPARING = "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"
# Their rules see the types as they are.
_CONVERTING = {
    *("Cast", "CastLike", "ConvInteger", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger"),
    *("QLinearConv", "QLinearMatMul", "QuantizeLinear"),
}


def is_half(value: Value | None) -> bool:
    return value is not None and value.dtype is not None and value.dtype.name in HALVES


def as_float32(b: Builder, value: Value) -> Value:
    """Raises `Unsupported` if float32 might not hold its values."""
    if isinstance(value, Widened):
        return value.ref
    if value.dtype is None or value.dtype == np.float32:
        return value
    is_small = value.dtype.name in (*HALVES, *_SMALL_INTEGERS, BOOL.name)
    if isinstance(value, Constant) and (is_small or _holds_small_integers(value)):
        return Constant(value.shape, np.dtype(np.float32), lambda: value.load().astype(np.float32), (value.key, "wide"))
    if isinstance(value, Slot) and is_small:
        return b.widened(value)
    raise Unsupported(f"it works on {value.dtype}, which float32 cannot stand in for")


def rounded(b: Builder, value: Value, half: np.dtype[Any]) -> Widened:
    return Widened(b.map(lambda x: x.apply(f"round_to_{half.name}"), as_float32(b, value)), half)


def _holds_small_integers(value: Constant) -> bool:
    if value.dtype.kind != "i" or math.prod(value.shape) > _MOST_CHECKED_VALUES:
        return False
    return bool(((value.load() >= -FLOAT32_INTEGERS) & (value.load() <= FLOAT32_INTEGERS)).all())


def rule_inputs(b: Builder, node: Node, inputs: Sequence[Value | None]) -> list[Value | None]:
    """As the node's rule takes them."""
    if node.op_type in _CONVERTING:
        return list(inputs)
    if node.op_type in _COMPARING:
        inputs = [
            rounded(b, value, value.dtype) if isinstance(value, Widened) and is_half(value) else value
            for value in inputs
        ]
    moved = (len(inputs) if node.op_type == "Concat" else 1) if _moves_exact_values(node, inputs) else 0
    return [
        as_float32(b, value) if value is not None and (number < moved or is_half(value)) else value
        for number, value in enumerate(inputs)
    ]


def _moves_exact_values(node: Node, inputs: Sequence[Value | None]) -> bool:
    """A mask that NumPy holds stays there, where most moves are free."""
    if node.op_type not in _MOVING and not (node.op_type == "Resize" and node["mode"] == "nearest"):
        return False
    first = inputs[0]
    if first is None or first.dtype is None or isinstance(first, SizeArray):
        return False
    is_filled = node.op_type == "Pad" and first.dtype.itemsize > 2  # with a value that float32 might not hold
    return (isinstance(first, Widened) and not is_filled) or first.dtype.name in _SMALL_INTEGERS


def rule_output(node: Node, inputs: Sequence[Value | None], result: Ref | Widened) -> Ref | Widened:
    """With the type of the input that it is made from, unless the rule has given it one."""
    typed = inputs[-1 if node.op_type == "Where" else 0]
    if isinstance(result, Widened) or node.op_type in _CONVERTING or typed is None:
        return result
    return with_type(result, typed.dtype)


def with_type(ref: Ref, dtype: np.dtype[Any] | None) -> Ref | Widened:
    return ref if dtype is None or dtype == np.float32 else Widened(ref, dtype)
