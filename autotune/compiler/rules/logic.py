"""Casts, comparisons and choices. A boolean is held as 0 or 1."""

import math
from collections.abc import Callable

import numpy as np
import onnx

from autotune.compiler.builder import Builder, Coding, Rule, Unsupported, shape_of
from autotune.compiler.types import FLOAT32_INTEGERS, HALVES, as_float32, rounded, with_type
from autotune.core.dtypes import DTYPES
from autotune.core.extents import constant as fixed
from autotune.graph.values import Constant, Ref, Value, Widened
from autotune.kernels.expression import Expr, X, constant
from autotune.operators.node import Node, axis_of

_BOOL = np.dtype(bool)


def _negated(x: Expr) -> Expr:
    return constant(1) - x


_TESTS: dict[str, Callable[..., Expr]] = {
    "Equal": lambda a, b: a.apply("equal", b),
    "Less": lambda a, b: a.apply("less", b),
    "LessOrEqual": lambda a, b: a.apply("less_equal", b),
    "Greater": lambda a, b: b.apply("less", a),
    "GreaterOrEqual": lambda a, b: b.apply("less_equal", a),
    "IsNaN": lambda x: x.apply("is_nan"),
    "Not": _negated,
    "And": lambda a, b: a * b,
    "Or": lambda a, b: a.apply("at_least", b),
    "Xor": lambda a, b: (a - b).apply("abs"),
}


def _test(b: Builder, node: Node, *inputs: Value) -> Widened:
    return Widened(b.map(_TESTS[node.op_type], *(as_float32(b, value) for value in inputs)), _BOOL)


def _where(b: Builder, node: Node, *inputs: Value) -> Ref:
    return b.map(lambda condition, yes, no: condition.apply("select", yes, no), *(as_float32(b, x) for x in inputs))


def _cast(b: Builder, node: Node, x: Value, like: Value | None = None) -> Ref | Widened:
    if like is None and node["to"] not in onnx.helper.get_all_tensor_dtypes():
        raise Unsupported("its type is unknown")
    wanted = onnx.helper.tensor_dtype_to_np_dtype(node["to"]) if like is None else like.dtype
    if wanted is None or x.dtype is None:
        raise Unsupported("its type depends on the data")
    if wanted == np.float32 and isinstance(x, Ref) and not x.is_float32:
        return b.decoded(x, Coding())
    if wanted == np.float32 or (wanted == x.dtype and isinstance(x, Widened)):
        return with_type(b.native(as_float32(b, x)), wanted)
    if wanted.name in HALVES:
        return rounded(b, x, wanted)
    if wanted == _BOOL:
        return Widened(b.map(lambda value: _negated(value.apply("equal", 0)), as_float32(b, x)), _BOOL)
    if isinstance(x, Widened) and wanted.kind in "iu" and wanted.name in DTYPES and np.can_cast(x.dtype, wanted):
        return Widened(x.ref, wanted)
    raise Unsupported(f"it converts {x.dtype} to {wanted}")


def _arg_extreme(b: Builder, node: Node, x: Value) -> Widened:
    """Two reductions: the extreme, and then the first or last place that holds it or a NaN."""
    shape = shape_of(x)
    axis = axis_of(node["axis"], len(shape))
    if fixed(shape[axis]) > FLOAT32_INTEGERS:
        raise Unsupported("its axis is too long")
    direction = 1 if node.get("select_last_index") else -1
    places = direction * np.arange(shape[axis], dtype=np.float32).reshape(-1, *[1] * (len(shape) - axis - 1))

    def signed(value: Expr) -> Expr:
        return value if node.op_type == "ArgMax" else value.apply("neg")

    def candidate(value: Expr, extreme: Expr, place: Expr) -> Expr:
        is_hit = extreme.apply("is_nan").apply(
            "select", value.apply("is_nan"), extreme.apply("if_above", signed(value), 0, 1)
        )
        return is_hit.apply("select", place, -math.inf)

    extreme = b.reduce("max", [axis], x, formula=signed)
    result = b.reduce("max", [axis], x, extreme, Constant.of(places), formula=candidate, finish=X.apply("abs"))
    kept = [number for number in range(len(shape)) if number != axis or node["keepdims"]]
    return Widened(result.rearranged(kept), np.dtype(np.int64))


RULES: dict[str, Rule] = {
    **dict.fromkeys(_TESTS, _test),
    **dict.fromkeys(("ArgMax", "ArgMin"), _arg_extreme),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    "Where": _where,
}
