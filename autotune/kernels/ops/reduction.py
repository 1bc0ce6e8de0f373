"""Sums and maxima of an expression along some axes: global pools, and the statistics of norms and Softmax."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from autotune.core.dtypes import DType
from autotune.core.extents import is_fixed, minimum
from autotune.jit.function import Function, Kernel
from autotune.jit.target import Target
from autotune.jit.values import Index, Int, Pointer, Vector
from autotune.kernels.expression import Expr
from autotune.kernels.layout import Step, ceil_div
from autotune.kernels.nest import Axis, Nest, moved, simplified
from autotune.kernels.ops.elementwise import evaluate, typed_operands

ReductionKind = Literal["sum", "max"]
IDENTITY: dict[ReductionKind, float] = {"sum": 0.0, "max": -math.inf}

_LONGEST_SUM = 256  # a longer one is a sum of sums, or float32 would drop the late terms
_LoadTerms = Callable[[Sequence[Pointer]], list[Vector]]


def combine(kind: ReductionKind, values: Sequence[Vector]) -> Vector:
    return sum(values[1:], values[0]) if kind == "sum" else values[0].largest(*values[1:])


@dataclass(frozen=True)
class ReduceKernel(Kernel):
    kind: ReductionKind
    expr: Expr
    finish: Expr  # of the reduced value
    nest: Nest  # over the results
    reduced: tuple[Axis, ...]
    horizontal: bool  # vectors run along the last reduced axis, not along the results
    stored: tuple[DType, ...]

    def emit(self, fn: Function, arguments: Pointer, item: Int, scratch: Pointer) -> None:
        for at, count in self.nest.visit(fn, typed_operands(arguments, self.stored), item):
            totals = [self._across(fn, at)] if self.horizontal else self._down(fn, at, count)
            for start, total in zip(range(0, count, fn.lanes), totals, strict=True):
                result = self.finish.emit(fn, [total].__getitem__, total.lanes)
                (at[0] + start).store(result, min(total.lanes, count - start))

    def _down(self, fn: Function, at: Sequence[Pointer], count: int) -> list[Vector]:
        axis, starts = self.nest.axes[-1], range(0, count, fn.lanes)

        def terms(place: Sequence[Pointer]) -> list[Vector]:
            return [
                evaluate(fn, self.expr, moved(place, axis, start), axis, fn.lanes, min(fn.lanes, count - start))
                for start in starts
            ]

        return self._fold(fn, at, self.reduced, terms, len(starts))

    def _across(self, fn: Function, at: Sequence[Pointer]) -> Vector:
        last, lanes = self.reduced[-1], fn.lanes
        by_vectors = Axis(last.extent // lanes, tuple(stride * lanes for stride in last.strides))
        identity = fn.splat(IDENTITY[self.kind])

        def vector(place: Sequence[Pointer]) -> list[Vector]:
            return [evaluate(fn, self.expr, place, last, lanes, lanes)]

        def line(start: Sequence[Pointer]) -> list[Vector]:
            total = fn.register(self._fold(fn, start, [by_vectors], vector)[0] if by_vectors.extent != 0 else identity)
            for first, count in fn.tails(last.extent, lanes):
                tail = evaluate(fn, self.expr, moved(start, last, first), last, lanes, count)
                padded = tail.shuffle([*range(count), *[lanes] * (lanes - count)], identity)
                total.set(combine(self.kind, [total.value, padded]))
            return [total.value]

        [total] = self._fold(fn, at, self.reduced[:-1], line)
        while total.lanes > 1:
            half = total.lanes // 2
            total = combine(self.kind, [total.shuffle(range(half)), total.shuffle(range(half, 2 * half))])
        return total

    def _fold(
        self, fn: Function, at: Sequence[Pointer], axes: Sequence[Axis], terms: _LoadTerms, vectors: int = 1
    ) -> list[Vector]:
        if not axes:
            return terms(at)
        totals = [fn.register(fn.splat(IDENTITY[self.kind])) for _ in range(vectors)]
        for start, inner in _pieces(fn, axes[0]):
            parts = self._fold(fn, moved(at, axes[0], start), [*inner, *axes[1:]], terms, vectors)
            for total, part in zip(totals, parts, strict=True):
                total.set(combine(self.kind, [total.value, part]))
        return [total.value for total in totals]


def _pieces(fn: Function, axis: Axis) -> Iterator[tuple[Index, list[Axis]]]:
    """Loop over few enough pieces of an axis: where each starts, and its own axis unless it is one element."""
    most = axis.extent if is_fixed(axis.extent) else axis.most or _LONGEST_SUM**3
    size = 1
    while size * _LONGEST_SUM < most:
        size *= _LONGEST_SUM
    if is_fixed(axis.extent) or size == 1:
        for start, extent in fn.chunks(axis.extent, size):
            yield start, [Axis(extent, axis.strides)] if extent > 1 else []
        return
    with fn.loop(ceil_div(axis.extent, size)) as index:
        yield index * size, [Axis(minimum(axis.extent - index * size, size), axis.strides, most=size)]


def reduce_step(
    kind: ReductionKind,
    expr: Expr,
    finish: Expr,
    shape: Sequence[int],
    strides: Sequence[Sequence[int]],
    target: Target,
    stored: Sequence[DType],
) -> Step:
    """The first of the `strides` and of the `stored` types are the result's, with zeros for the axes to reduce."""
    axes = [Axis(extent, tuple(steps)) for extent, *steps in zip(shape, *strides, strict=True)]
    kept = simplified([axis for axis in axes if axis.strides[0] != 0])
    reduced = simplified([axis for axis in axes if axis.strides[0] == 0], leader=1)
    horizontal = bool(reduced) and reduced[-1].strides[1] == 1
    width = 1
    if kept and not horizontal and kept[-1].strides[0] == 1:
        width = target.lanes * (4 if kept[-1].strides[1] == 1 and expr.size < 12 else 1)
    nest = Nest.of(kept, len(strides), width, cost=math.prod(axis.extent for axis in reduced))
    return Step(ReduceKernel(kind, expr, finish, nest, tuple(reduced), horizontal, tuple(stored)), nest.items)
