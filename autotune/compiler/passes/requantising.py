"""Making cheap the arithmetic between integers, once it has been fused.

Scales that follow each other become one, and a function of a single byte becomes a table. Neither depends on the plan
or on the CPU.
"""

import functools
from collections.abc import Callable, Collection, Sequence

import numpy as np

from autotune.compiler.integer_layers import settle_sums
from autotune.compiler.passes.tables import tabulated
from autotune.core.arrays import Floats
from autotune.core.dtypes import FLOAT32, UINT8
from autotune.graph.ops import Conv, Map, Op
from autotune.kernels.expression import LARGEST_BYTE, Expr, constant, operand

_ROUNDING = "quantise", "whole", "scale"
# Given an operand or a constant and a divisor: their quotient, or None unless the first is the same in every run.
_DivideLeaf = Callable[[Expr, float], Expr | None]


def simplify(ops: Sequence[Op]) -> None:
    for op in ops:
        if isinstance(op, Map) and _is_quantised(op.expr):
            in_bytes = {operand(n) for n, source in enumerate(op.sources) if source.tensor.element == UINT8}
            op.expr = _simplified(tabulated(op.expr, in_bytes), in_bytes, _divided_constant)
        if isinstance(op, Conv) and _is_quantised(op.expr):
            _simplify_epilogue(op)
        if isinstance(op, Conv) and op.dtype != FLOAT32:
            settle_sums(op)


def _is_quantised(expr: Expr) -> bool:
    return any(node.op in _ROUNDING for node in expr.nodes())


def _simplify_epilogue(conv: Conv) -> None:
    """Its numbers all join the per-channel constants, so that layers of one shape share their code."""

    def added(values: Floats) -> Expr:
        conv.constants = [*conv.constants, values]
        return operand(1 + len(conv.constants))

    def divided(leaf: Expr, divisor: float) -> Expr | None:
        if leaf.op == "operand" and leaf.value >= 2:
            return added(conv.constants[int(leaf.value) - 2] / np.float32(divisor))
        return _divided_constant(leaf, divisor)

    in_bytes = {operand(1) for residual in conv.sources[1:] if residual.tensor.element == UINT8}
    expr = _simplified(tabulated(conv.expr, in_bytes), in_bytes, functools.cache(divided))
    numbers = dict.fromkeys(
        node for node in expr.nodes() if node.op == "constant" and node.value not in (0, LARGEST_BYTE)
    )
    conv.expr = expr.replace(
        {node: added(np.full(conv.shape.out_channels, node.value, np.float32)) for node in numbers}
    )
    conv.drop_unused_constants()


def _divided_constant(leaf: Expr, divisor: float) -> Expr | None:
    return constant(float(np.float32(leaf.value) / np.float32(divisor))) if leaf.op == "constant" else None


def _simplified(expr: Expr, in_bytes: Collection[Expr], divide: _DivideLeaf) -> Expr:
    expr = expr.with_args(_simplified(arg, in_bytes, divide) for arg in expr.args)
    if expr.op == "sub" and expr.args[0].op == "quantise" and expr.args[0].args[-1] == expr.args[1]:
        return Expr("whole", expr.args[0].args[:-1])
    if expr.op != "quantise":
        return expr
    value, low, high, zero = expr.args
    if value.op == "div" and value.args[1].op == "constant" and value.args[1].value > 0:
        value = _divided(value.args[0], value.args[1].value, divide) or value
    while _is_needless(value, low, high):
        value = value.args[0]
    centred = value.args[0] if value.op == "sub" and value.args[1] == zero else value if zero == constant(0) else None
    if centred and (centred in in_bytes or centred.op in ("quantise", "lookup")):
        return centred
    return expr.with_args((value, low, high, zero))


def _is_needless(step: Expr, low: Expr, high: Expr) -> bool:
    """Whether a last step before rounding to this range changes nothing."""
    if step.op == "whole":
        return step.args[1:] == (low, high)
    if step.op not in ("at_least", "at_most") or any(each.op != "constant" for each in (step.args[1], low, high)):
        return False
    return step.args[1].value <= low.value if step.op == "at_least" else step.args[1].value >= high.value


def _divided(expr: Expr, divisor: float, divide: _DivideLeaf) -> Expr | None:
    """`expr` over a positive number, by changing its constants alone. None if that cannot be done."""
    if not expr.args:
        return divide(expr, divisor)
    if expr.op == "scale":
        factor = divide(expr.args[1], divisor)
        return expr.args[0] if factor == constant(1) else factor and expr.args[0].apply("scale", factor)
    if expr.op not in ("add", "sub", "at_least", "at_most"):
        return None
    left, right = (_divided(arg, divisor, divide) for arg in expr.args)
    return expr.with_args((left, right)) if left and right else None
