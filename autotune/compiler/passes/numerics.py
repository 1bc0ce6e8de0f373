"""Finding the convolutions whose zeros, signs and whole numbers must be exact.

Winograd's method gives about ±1e-6 where a direct sum gives 0. That is harmless until it meets a square root, a
division or a comparison. So this pass walks back from each such operator, and marks the convolutions that it reaches.

The walk carries a `clearance`: how far from the dangerous point a value's zero lands, as the epsilon in
`sqrt(variance + epsilon)` does. It ends where a value cannot be negative and has enough of that, and at a trained bias.
"""

import math
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np

from autotune.core.dtypes import FLOAT32
from autotune.core.extents import (
    Size,
    typical,
)
from autotune.graph.ops import Conv, Map, NumpyOp, Op, Reduce
from autotune.graph.values import Slot, Tensor
from autotune.kernels.expression import Expr

_ENOUGH_CLEARANCE = 5e-4  # some hundreds of times the rounding error on values near 1
_ANYWHERE = -math.inf  # the clearance before a step that may lie at any value

# The argument at whose zero each function of an expression is singular.
_SINGULAR_ARGUMENT = {"sqrt": 0, "log": 0, "div": 1}
_COMPARISONS = "equal", "less", "less_equal"
_POSITIVE_FUNCTIONS = "exp", "sigmoid", "softplus"
# Of the operators that NumPy runs, those with a step or a pole. A subgraph may hold any of them.
_SENSITIVE_OPERATORS = {
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "NonZero", "Unique"),
    *("Ceil", "Floor", "Mod", "Round", "Shrink", "Sign", "ThresholdedRelu"),
    *("ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "TopK"),
    *("Acos", "Acosh", "Asin", "Atanh", "Div", "Log", "Pow", "Reciprocal", "ReduceLogSum", "Sqrt"),
    *("LpNormalization", "MeanVarianceNormalization"),
    *("If", "Loop", "Scan", "SequenceMap"),
}

# The least clearance of each value that reaches a sensitive operator.
_Clearances = dict[Tensor | Slot, float]


def mark_local_layers(ops: Sequence[Op], passed_on: Iterable[object]) -> None:
    """Set `numerics` on each convolution whose result reaches an operator that is singular or discontinuous.

    The values that are `passed_on` to another region may meet any operator there.
    """
    clearances: _Clearances = {value: _ANYWHERE for value in passed_on if isinstance(value, Slot)}
    for op in reversed(ops):
        written: list[Tensor | Slot] = [*(ref.tensor for ref in op.targets), *op.slots_written]
        read: list[Tensor | Slot] = [*(ref.tensor for ref in op.sources), *op.slots_read]
        clearance = min((clearances[value] for value in written if value in clearances), default=None)
        for number, found in _input_clearances(op, len(read), clearance).items():
            clearances[read[number]] = min(found, clearances.get(read[number], math.inf))


def _input_clearances(op: Op, count: int, clearance: float | None) -> dict[int, float]:
    """By the input's number. `clearance` is the result's, or None if that reaches nothing sensitive."""
    match op:
        case Conv():
            return _through_convolution(op, clearance)
        case Map():
            return _operand_clearances(op.expr, clearance)
        case Reduce():
            total = _operand_clearances(op.finish, clearance).get(0)
            terms = max(typical(op.terms), 1) if op.kind == "sum" else 1
            return _operand_clearances(op.expr, None if total is None else total / terms)
        case NumpyOp() if _is_sensitive(op):
            return dict.fromkeys(range(count), _ANYWHERE)
    return {} if clearance is None else dict.fromkeys(range(count), min(clearance, 0))


def _is_sensitive(op: NumpyOp) -> bool:
    if op.op_type in ("Cast", "CastLike"):
        return not all(slot.dtype is not None and slot.dtype.kind == "f" for slot in op.outputs)
    return op.op_type in _SENSITIVE_OPERATORS


def _through_convolution(conv: Conv, clearance: float | None) -> dict[int, float]:
    """Marks `conv` if its sum matters. Its epilogue reads that as operand 0, and the residual as operand 1."""
    found = _operand_clearances(conv.expr, clearance)
    inputs = {1: found[1]} if 1 in found else {}
    if 0 in found and conv.dtype == FLOAT32:  # sums of integers are exact anyway
        conv.numerics = "local"
        if not _has_trained_bias(conv):
            inputs[0] = min(found[0], 0)
    return inputs


def _has_trained_bias(conv: Conv) -> bool:
    """Such a bias leaves no exact value to keep. A hand-made one is absent, an epsilon, or a count such as 8 or 4.5."""
    is_round = conv.bias * 2 == np.round(conv.bias * 2)
    return not is_round.any() and bool(np.abs(conv.bias).max() >= _ENOUGH_CLEARANCE)


def _operand_clearances(expr: Expr, clearance: float | None) -> dict[int, float]:
    """By the operand's number, for those that reach something sensitive inside `expr` or after it."""
    if expr.op == "operand":
        return {} if clearance is None else {int(expr.value): clearance}
    found: dict[int, float] = {}
    for index, argument in enumerate(expr.args):
        for number, each in _operand_clearances(argument, _argument_clearance(expr, index, clearance)).items():
            found[number] = min(each, found.get(number, math.inf))
    return found


def _argument_clearance(expr: Expr, index: int, clearance: float | None) -> float | None:
    """Of one of `expr`'s arguments, given that of its result."""
    if expr.op == "if_above" and index == 0:  # a threshold. `if_below` only joins the halves of an activation
        return _ANYWHERE
    if expr.op in _COMPARISONS:
        return _ANYWHERE
    if expr.op.startswith("round_to"):
        return clearance
    if _SINGULAR_ARGUMENT.get(expr.op) == index:
        return _ANYWHERE if clearance == _ANYWHERE else 0
    if clearance is None or clearance == _ANYWHERE:
        return clearance
    if expr.op in _POSITIVE_FUNCTIONS:
        return None if clearance >= 0 else _ANYWHERE
    other = expr.args[index - 1]
    if expr.op == "mul" and other == expr.args[index]:
        return _unless_enough(math.sqrt(clearance)) if clearance >= 0 else _ANYWHERE
    if expr.op == "abs":
        return _unless_enough(clearance)
    if len(expr.args) == 2 and other.op in ("constant", "size"):
        value = typical(cast(Size, other.value)) if other.op == "size" else other.value
        return _beside_constant(expr.op, index, value, clearance)
    if expr.op == "add":
        return clearance
    return 0 if clearance == 0 else _ANYWHERE


def _beside_constant(function: str, index: int, constant: float, clearance: float) -> float | None:
    if not math.isfinite(constant):
        return clearance
    if function == "add":
        return clearance + constant
    if function == "sub" and index == 0:
        return clearance - constant
    if function == "mul" and constant > 0:
        return clearance / constant
    if function == "div" and constant > 0:
        return clearance * constant
    if function == "at_least":
        return clearance if clearance + constant < _ENOUGH_CLEARANCE else None
    if function == "at_most":
        return clearance
    return 0 if clearance == 0 and function != "sub" else _ANYWHERE


def _unless_enough(clearance: float) -> float | None:
    """For the argument of a function that is never negative."""
    return None if clearance >= _ENOUGH_CLEARANCE else min(clearance, 0)
