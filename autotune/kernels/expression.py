"""Arithmetic on single elements: what an elementwise step computes, and what a convolution does before it stores."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from autotune.core.dtypes import FLOAT32, INT16, INT32, UINT8, DType
from autotune.core.extents import Extent
from autotune.jit import integers
from autotune.jit.function import Function
from autotune.jit.values import Vector
from autotune.kernels import conversions, transcendental

LARGEST_BYTE = 255
_MANTISSA_MASK = 0x7FFFFF


def _compared(test: Callable[..., Vector], a: Vector, b: Vector) -> Vector:
    """1 or 0. Kernels take denormals for zero, so where both look like zero their mantissas decide."""
    mantissas = (x.reinterpreted(INT32).bits("and", _MANTISSA_MASK).converted(FLOAT32).with_sign_of(x) for x in (a, b))
    return (abs(a) + abs(b)).if_equal(0.0, test(*mantissas, 1.0, 0.0), test(a, b, 1.0, 0.0))


_CHEAP: dict[str, Callable[..., Vector]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "scale": operator.mul,  # never fused with a sum, so that CPUs with and without FMA give the same bits
    "neg": operator.neg,
    "abs": abs,
    "max": Vector.largest,
    "min": lambda a, b: -(-a).largest(-b),
    "at_least": Vector.at_least,
    "at_most": Vector.at_most,
    "if_below": Vector.if_below,
    "if_above": Vector.if_above,
    "equal": functools.partial(_compared, Vector.if_equal),
    "less": functools.partial(_compared, Vector.if_below),
    "less_equal": functools.partial(_compared, Vector.if_at_most),
    "is_nan": lambda x: x.if_equal(x, 0.0, 1.0),
    "select": lambda condition, yes, no: condition.if_above(0.0, yes, no),
    "whole": conversions.whole,
    "quantise": lambda x, low, high, zero: conversions.whole(x, low, high) + zero,
}
_COSTLY: dict[str, Callable[..., Vector]] = {
    "div": operator.truediv,
    "sqrt": Vector.sqrt,
    "exp": transcendental.exp,
    "expm1": transcendental.expm1,
    "log": transcendental.log,
    "erf": transcendental.erf,
    "tanh": transcendental.tanh,
    "sigmoid": transcendental.sigmoid,
    "softplus": transcendental.softplus,
    "round_to_float16": conversions.rounded_to_float16,
    "round_to_bfloat16": conversions.rounded_to_bfloat16,
}
_OPERATIONS = _CHEAP | _COSTLY


@dataclass(frozen=True)
class Expr:
    """An operation on `args`, or a leaf: a `constant`, a free `size`, or the `operand` whose number is `value`.

    Every value is a float. A `lookup` gives the entry of its `table` for a whole number from 0 to 255.
    """

    op: str
    args: tuple[Expr, ...] = ()
    value: float = 0
    table: bytes = b""
    is_negative: bool = field(init=False, repr=False)  # or else 0 and -0 would be equal constants

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_negative", self.op == "constant" and math.copysign(1, self.value) < 0)

    def apply(self, op: str, *others: Expr | float) -> Expr:
        return Expr(op, (self, *(other if isinstance(other, Expr) else constant(other) for other in others)))

    def __add__(self, other: Expr | float) -> Expr:
        return self.apply("add", other)

    def __sub__(self, other: Expr | float) -> Expr:
        return self.apply("sub", other)

    def __mul__(self, other: Expr | float) -> Expr:
        return self.apply("mul", other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return self.apply("div", other)

    def clamp(self, low: Expr | float | None, high: Expr | float | None = None) -> Expr:
        result = self if low is None else self.apply("at_least", low)
        return result if high is None else result.apply("at_most", high)

    def quantised(self, zero: Expr | float) -> Expr:
        """Rounded, moved by a zero point, and clamped to the range of a byte."""
        if isinstance(zero, Expr) and zero.op != "constant":
            return self.apply("quantise", zero.apply("neg"), constant(LARGEST_BYTE) - zero, zero)
        point = int(zero.value if isinstance(zero, Expr) else zero)
        return self.apply("quantise", -point, LARGEST_BYTE - point, point)

    def with_args(self, args: Iterable[Expr]) -> Expr:
        return Expr(self.op, tuple(args), self.value, self.table)

    @property
    def size(self) -> int:
        return 1 + sum(arg.size for arg in self.args)

    @property
    def is_costly(self) -> bool:
        return self.op in _COSTLY or self.op == "lookup" or any(arg.is_costly for arg in self.args)

    def nodes(self) -> Iterator[Expr]:
        yield self
        for arg in self.args:
            yield from arg.nodes()

    def replace(self, parts: Mapping[Expr, Expr]) -> Expr:
        return parts.get(self) or self.with_args(arg.replace(parts) for arg in self.args)

    def substitute(self, operands: Mapping[int, Expr]) -> Expr:
        return self.replace({operand(number): value for number, value in operands.items()})

    def emit(
        self, fn: Function, load: Callable[[int], Vector], lanes: int | None = None, element: DType | None = None
    ) -> Vector:
        """The value, as it is stored in `element`, given a way to `load` each operand as that is stored."""
        return _Emitter(fn, load, lanes).stored(self, element or fn.element)


class _Emitter:
    """Writes one expression. Equal subexpressions are computed once."""

    def __init__(self, fn: Function, load: Callable[[int], Vector], lanes: int | None) -> None:
        self._fn = fn
        self._load = functools.cache(load)
        self._lanes = lanes
        self._known: dict[Expr, Vector] = {}

    def stored(self, node: Expr, element: DType) -> Vector:
        """Integers that are loaded, looked up or rounded reach an integer type without a detour through floats."""
        if node.op == "operand" and (value := self._load(int(node.value))).element == element:
            return value
        if node.op == "lookup" and element == UINT8:
            return integers.looked_up(self.stored(node.args[0], UINT8), node.table)
        if node.op == "quantise" and element == UINT8:
            return conversions.to_bytes(*map(self.value, node.args))
        if node.op == "whole" and element == INT16:
            return conversions.to_words(*map(self.value, node.args))
        value = self.value(node)
        return value if value.element == element else conversions.narrowed(value, element)

    def value(self, node: Expr) -> Vector:
        if node.op in ("constant", "size"):
            return self._fn.splat(node.value, self._lanes)
        if node not in self._known:
            self._known[node] = self._computed(node)
        return self._known[node]

    def _computed(self, node: Expr) -> Vector:
        if node.op == "operand":
            value = self._load(int(node.value))
            return value if value.element == self._fn.element else conversions.widened(value)
        if node.op == "lookup":
            return conversions.widened(self.stored(node, UINT8))
        if node.op == "add" and node.args[0].op == "mul":
            a, b = map(self.value, node.args[0].args)
            return a.times_plus(b, self.value(node.args[1]))
        if node.op == "quantise" and node.args[-1] == constant(0):
            return conversions.whole(*map(self.value, node.args[:-1]))
        return _OPERATIONS[node.op](*map(self.value, node.args))


def operand(number: int) -> Expr:
    return Expr("operand", value=number)


def constant(value: float) -> Expr:
    return Expr("size", value=value) if isinstance(value, Extent) else Expr("constant", value=float(value))


X = operand(0)
