"""Winograd's matrices for one axis, derived from interpolation points, and the code that applies them."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.polynomial.polynomial import polyfromroots
from numpy.typing import NDArray

from autotune.jit.values import Vector

Coefficients: TypeAlias = NDArray[np.float64]

# By the number of products. Infinity is always one more point. Past eight, float32 loses too much.
_POINTS: dict[int, tuple[float, ...]] = {
    3: (0, 1),
    4: (0, 1, -1),
    5: (0, 1, -1, 2),
    6: (0, math.sqrt(0.5), -math.sqrt(0.5), math.sqrt(2), -math.sqrt(2)),
    7: (0, 1, -1, 0.5, -0.5, 2),
    8: (0, 1, -1, 0.5, -0.5, 2, -2),
}
MOST_POINTS = max(_POINTS)
# For whole numbers. With more points, transformed bytes would not fit int16, and rounded words would lose too much.
_WHOLE_POINTS = {3: _POINTS[3], 4: _POINTS[4], 5: _POINTS[5], 6: (0, 1, -1, 2, -2)}
MOST_WHOLE_POINTS = max(_WHOLE_POINTS)
_MOST_WEIGHT_GAIN = 15  # on each of two axes, it keeps a transformed byte within int16
_COMMON_DENOMINATOR = 24  # of the weights' matrices at those points


@dataclass(frozen=True)
class Transform1d:
    """`outputs` results of a filter of `taps`: `results @ ((weights @ filter) * (inputs @ signal))`.

    A strided filter is the sum of one dense filter for each phase of the signal.
    If it `is_whole`, so is every coefficient, and the results come out `divisor` times too large.
    With a `level`, each product's input is scaled to about that multiple of the signal's size, ready to be rounded.
    """

    outputs: int
    taps: int
    stride: int = 1
    is_whole: bool = False
    level: float = 0

    @property
    def span(self) -> int:
        return (self.outputs - 1) * self.stride + self.taps

    @property
    def products(self) -> int:
        return self.taps + min(self.stride, self.taps) * (self.outputs - 1)

    @property
    def inputs(self) -> Coefficients:
        return _matrices(self).inputs

    @property
    def weights(self) -> Coefficients:
        return _matrices(self).weights

    @property
    def results(self) -> Coefficients:
        return _matrices(self).results

    @property
    def divisor(self) -> int:
        return _matrices(self).divisor


class _Matrices(NamedTuple):
    inputs: Coefficients
    weights: Coefficients
    results: Coefficients
    divisor: int = 1


def gain(*matrices: Coefficients) -> int:
    """The most that applying whole matrices, one on each axis, can multiply a value's size by."""
    return math.prod(int(np.abs(matrix).sum(axis=1).max()) for matrix in matrices)


@functools.cache
def _matrices(axis: Transform1d) -> _Matrices:
    inputs, weights = np.zeros((axis.products, axis.span)), np.zeros((axis.products, axis.taps))
    results, first = np.zeros((axis.outputs, axis.products)), 0
    points = _WHOLE_POINTS if axis.is_whole else _POINTS
    for phase in range(min(axis.stride, axis.taps)):
        taps = len(range(phase, axis.taps, axis.stride))
        size = axis.outputs + taps - 1
        rows, columns = slice(first, first + size), slice(phase, phase + size * axis.stride, axis.stride)
        inputs[rows, columns], weights[rows, columns], results[:, rows] = _toom_cook(axis.outputs, taps, points)
        if axis.level:
            factors = axis.level / _usual_gains(inputs[rows, columns])[:, None]
            inputs[rows] *= factors
            weights[rows] /= factors
        first += size
    return _made_whole(inputs, weights, results) if axis.is_whole else _Matrices(inputs, weights, results)


def _usual_gains(rows: Coefficients) -> Coefficients:
    """What each row makes of a flat signal, an alternating one or a spike, whichever is most."""
    flat_or_alternating = np.abs(rows[:, ::2].sum(axis=1)) + np.abs(rows[:, 1::2].sum(axis=1))
    return np.asarray(np.maximum(flat_or_alternating, np.abs(rows).max(axis=1)).round(6))


def _made_whole(inputs: Coefficients, weights: Coefficients, results: Coefficients) -> _Matrices:
    """Only the weights have fractions. A row that grows too much by losing them hands a factor to the results."""
    weights = np.round(weights * _COMMON_DENOMINATOR)
    common = math.gcd(_COMMON_DENOMINATOR, *weights.astype(int).flat)
    weights /= common
    for row, column in zip(weights, results.T, strict=True):
        while np.abs(row).sum() > _MOST_WEIGHT_GAIN and not (row % 2).any():
            row /= 2
            column *= 2
    return _Matrices(inputs, weights, results, _COMMON_DENOMINATOR // common)


def _toom_cook(
    outputs: int, taps: int, points_by_size: Mapping[int, Sequence[float]]
) -> tuple[Coefficients, Coefficients, Coefficients]:
    size = outputs + taps - 1
    if outputs == 1:
        return np.eye(size), np.eye(size), np.ones((1, size))
    if taps == 1:
        return np.eye(size), np.ones((size, 1)), np.eye(size)
    points = points_by_size[size]
    inputs, weights, results = np.zeros((size, size)), np.zeros((size, taps)), np.zeros((outputs, size))
    for row, point in enumerate(points):
        others = [other for other in points if other != point]
        inputs[row, :-1] = polyfromroots(others)
        weights[row] = float(point) ** np.arange(taps) / math.prod(point - other for other in others)
        results[:, row] = float(point) ** np.arange(outputs)
    inputs[-1], weights[-1, -1], results[-1, -1] = polyfromroots(points), 1, 1
    return np.round(inputs, 12), weights, np.round(results, 12)


def apply(matrix: Coefficients, load: Callable[[int], Vector]) -> Iterator[tuple[int, Vector]]:
    """Each row's number and its product with the vectors that `load` gives.

    The rows, or the columns, for the points p and -p differ only in signs, and share their halves.
    """
    loaded = functools.cache(load)
    values: list[Callable[[], Vector]] = [functools.partial(loaded, column) for column in range(matrix.shape[1])]
    matrix = matrix.copy()
    for a, b in _mirrored(matrix.T):
        matrix[:, a], matrix[:, b] = (matrix[:, a] + matrix[:, b]) / 2, (matrix[:, a] - matrix[:, b]) / 2
        values[a] = functools.cache(lambda a=a, b=b: loaded(a) + loaded(b))
        values[b] = functools.cache(lambda a=a, b=b: loaded(a) - loaded(b))
    partners = dict(_mirrored(matrix))
    for row in range(len(matrix)):
        if row in partners:
            other = partners[row]
            even = _scaled(*_combine((matrix[row] + matrix[other]) / 2, values))
            scale, odd = _combine((matrix[row] - matrix[other]) / 2, values)
            yield row, _add(even, scale, odd)
            yield other, _add(even, -scale, odd)
        elif row not in partners.values():
            yield row, _scaled(*_combine(matrix[row], values))


def _mirrored(rows: Coefficients) -> list[tuple[int, int]]:
    """Neighbouring rows whose sum and difference have few enough terms to be worth computing instead."""
    pairs: list[tuple[int, int]] = []
    for a, b in itertools.pairwise(range(len(rows))):
        halves = np.count_nonzero(rows[a] + rows[b]), np.count_nonzero(rows[a] - rows[b])
        if min(halves) and sum(halves) + 2 <= np.count_nonzero(rows[[a, b]]) and not (pairs and pairs[-1][1] == a):
            pairs.append((a, b))
    return pairs


def _combine(coefficients: Coefficients, values: Sequence[Callable[[], Vector]]) -> tuple[float, Vector]:
    """A scale and a vector whose product is the weighted sum. Leaving the scale out saves a multiplication."""
    terms = sorted(np.flatnonzero(coefficients).tolist(), key=lambda column: coefficients[column] != 1)
    scale, total = float(coefficients[terms[0]]), values[terms[0]]()
    if total.element.kind != "float" and (coefficients % scale).any():
        scale, total = 1, _scaled(scale, total)
    for column in terms[1:]:
        total = _add(total, float(coefficients[column]) / scale, values[column]())
    return scale, total


def _scaled(scale: float, value: Vector) -> Vector:
    return value if scale == 1 else value * scale


def _add(total: Vector, scale: float, value: Vector) -> Vector:
    if abs(scale) == 1:
        return total + value if scale > 0 else total - value
    return value.times_plus(scale, total)
