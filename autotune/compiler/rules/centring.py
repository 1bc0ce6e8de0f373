"""Subtracting a mean without rounding it, in norms and where exporters spell one out in primitives.

A norm divides `x - mean` by the deviation, which on flat data magnifies the mean's rounding up to a million times.
So the mean is kept as a pivot, which is one of the values, and the mean distance from it. On flat data both
subtractions give exactly zero, and otherwise they round in proportion to the deviation, however large the mean is.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autotune.compiler.builder import Builder
from autotune.core.extents import (
    is_fixed,
)
from autotune.graph.ops import Map, Reduce, Writer
from autotune.graph.shapes import Shape
from autotune.graph.values import Ref, Value
from autotune.kernels.expression import Expr, X, operand

_RECENT_OPERATIONS = 64  # a norm's own lie close together, and a longer search would make lowering quadratic
_SAMPLES = 19, 50, 83  # percent of the way along each axis: away from borders and from each other, as outliers cluster


class Mean(NamedTuple):
    """The mean is the sum of the two, which is never computed."""

    pivot: Ref
    offset: Ref


def centred(x: Expr, pivot: Expr, offset: Expr) -> Expr:
    return x - pivot - offset


def pivot_of(b: Builder, x: Ref, axes: Sequence[int]) -> Ref:
    """The median of three values along `axes`, so that one outlier is never the pivot. 0 if that is not finite."""

    def sample(percent: int) -> Ref:
        view = x
        for axis in axes:
            view = view.along(axis, x.shape[axis] * percent // 100, 1)
        return view

    def finite_median(first: Expr, second: Expr, third: Expr) -> Expr:
        median = third.clamp(first.apply("at_most", second), first.apply("at_least", second))
        return median.apply("abs").apply("if_below", math.inf, median, 0)

    return b.map(finite_median, *map(sample, _SAMPLES))


def mean_of(b: Builder, x: Ref, axes: Sequence[int]) -> Mean:
    pivot, count = pivot_of(b, x, axes), math.prod(x.shape[axis] for axis in axes)
    return Mean(pivot, b.reduce("sum", axes, x, pivot, formula=Expr.__sub__, finish=X / count))


def spelled_difference(b: Builder, x: Value, mean: Value) -> Ref | None:
    """`x - mean`, if `mean` is the mean of `x` along some axes."""
    parts = _mean_behind(b, x, mean)
    return b.map(centred, x, *parts) if parts else None


def spelled_sum(b: Builder, left: Value, right: Value) -> Ref | None:
    """`left + right`, if that is TensorFlow's `x * factor + (shift - mean * factor)`, whose two products cancel."""

    def formula(x: Expr, pivot: Expr, offset: Expr, factor: Expr, shift: Expr) -> Expr:
        return centred(x, pivot, offset) * factor + shift

    scaled, rest = _arguments(b, left, "mul"), _arguments(b, right, "sub")
    if not scaled or not rest or not (scaled_mean := _arguments(b, rest[1], "mul")):
        return None
    for x, factor in scaled, scaled[::-1]:
        for mean, same_factor in scaled_mean, scaled_mean[::-1]:
            if _spreads_to(same_factor, factor) and (parts := _mean_behind(b, x, mean)):
                return b.map(formula, x, *parts, factor, rest[0])
    return None


def _mean_behind(b: Builder, x: Value, mean: Value) -> Mean | None:
    """The parts of `mean`, if it is the mean of `x` along some axes. Lowering drops it if nothing else reads it."""
    writer, division = _writer(b, mean), X
    if isinstance(writer, Map) and len(writer.sources) == 1 and _spreads_to(writer.target, mean):
        mean, division = writer.sources[0], writer.expr  # a sum may be divided in a node of its own
        writer = _writer(b, mean)
    if not isinstance(writer, Reduce) or (writer.kind, writer.expr) != ("sum", X):
        return None
    source, means = writer.sources[0], writer.target
    count = writer.terms
    quotients = [X / count, X * float(np.float32(1 / count))] if is_fixed(count) else [X / count]
    if count == 1 or division.substitute({0: writer.finish}) not in quotients:
        return None
    if source.shape != x.shape or source != b.native(x) or not _spreads_to(mean, means.broadcast(source.shape)):
        return None
    axes = [axis for axis, extent in enumerate(means.shape) if extent != source.shape[axis]]
    return _known_mean(b, source, means.shape) or mean_of(b, source, axes)


def _known_mean(b: Builder, x: Ref, shape: Shape) -> Mean | None:
    """What `mean_of` has just given for `x`, since exporters often subtract one mean twice."""
    for op in b.ops[-_RECENT_OPERATIONS:]:
        if not isinstance(op, Reduce) or (op.sources[0], op.target.shape) != (x, shape):
            continue
        if (op.expr, op.finish) == (X - operand(1), X / op.terms):
            return Mean(op.sources[1], op.target)
    return None


def _writer(b: Builder, value: Value) -> Writer | None:
    if not isinstance(value, Ref):
        return None
    recent = b.ops[-_RECENT_OPERATIONS:]
    writers = [op for op in recent if isinstance(op, Writer) and op.target.tensor is value.tensor]
    return writers[0] if len(writers) == 1 and all(source.is_float32 for source in writers[0].sources) else None


def _arguments(b: Builder, value: Value, op: str) -> tuple[Ref, ...]:
    """The two tensors of which `value` is this operation, or nothing."""
    writer = _writer(b, value)
    if isinstance(writer, Map) and writer.expr == X.apply(op, operand(1)) and _spreads_to(writer.target, value):
        return writer.sources
    return ()


def _spreads_to(small: Value, large: Value) -> bool:
    """Whether broadcasting `small` gives `large`."""
    if not isinstance(small, Ref) or not isinstance(large, Ref) or len(small.shape) > len(large.shape):
        return False
    fits = all(ours in (1, theirs) for ours, theirs in zip(small.shape[::-1], large.shape[::-1], strict=False))
    return fits and small.broadcast(large.shape) == large
