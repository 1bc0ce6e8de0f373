"""Replacing a function from one byte to another, such as a quantised activation, by a table of its 256 values."""

import functools
import math
import operator
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from autotune.core.arrays import Floats
from autotune.kernels.expression import LARGEST_BYTE, Expr


def _whole(x: Any, low: Any, high: Any) -> Any:
    return np.rint(np.fmin(np.fmax(x, low), high))


# These cost less than looking a byte up.
_CHEAP: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "scale": operator.mul,
    "at_least": np.maximum,
    "at_most": np.minimum,
    "whole": _whole,
    "quantise": lambda x, low, high, zero: _whole(x, low, high) + zero,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_CHEAP,
    **{name: getattr(np, name) for name in ("abs", "exp", "expm1", "log", "sqrt", "tanh")},
    "div": operator.truediv,
    "mul": operator.mul,
    "neg": operator.neg,
    "max": np.maximum,
    "min": np.minimum,
    "if_below": lambda x, bound, yes, no: np.where(x < bound, yes, no),
    "if_above": lambda x, bound, yes, no: np.where(x > bound, yes, no),
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(0, x),
}


def tabulated(expr: Expr, in_bytes: Collection[Expr]) -> Expr:
    """`in_bytes` are the operands that hold bytes."""

    @functools.cache
    def sources(node: Expr) -> frozenset[Expr]:
        """The earliest single byte that the node is a function of. Failing that, some nodes that are not one byte."""
        found = frozenset().union(*map(sources, node.args))
        if node.op == "constant" or (node.op in _FUNCTIONS and (is_one_byte(found) or node.op != "quantise")):
            return found
        return frozenset([node])

    def is_one_byte(nodes: frozenset[Expr]) -> bool:
        return len(nodes) == 1 and all(node in in_bytes or node.op == "quantise" for node in nodes)

    def visit(node: Expr) -> Expr:
        if node.op == "quantise" and node not in sources(node):
            [byte] = sources(node)
            if _is_dear(node, byte):
                return Expr("lookup", (visit(byte),), table=_values(node, byte).astype(np.uint8).tobytes())
        return node.with_args(map(visit, node.args))

    return visit(expr)


def _is_dear(node: Expr, byte: Expr) -> bool:
    """Whether the way from the byte to the node does more than change scales and clamp."""
    if node == byte or node.op == "constant":
        return False
    is_cheap = node.op in _CHEAP or (node.op == "div" and node.args[1].op == "constant")
    return not is_cheap or any(_is_dear(arg, byte) for arg in node.args)


def _values(node: Expr, byte: Expr) -> Floats:
    """For each value of the byte. Each step is worked out in float64, and rounded to float32."""
    if node == byte:
        return np.arange(LARGEST_BYTE + 1, dtype=np.float32)
    if node.op == "constant":
        return np.full(LARGEST_BYTE + 1, node.value, np.float32)
    return np.asarray(_FUNCTIONS[node.op](*(_values(arg, byte).astype(np.float64) for arg in node.args)), np.float32)
