"""An expression of strided operands, element by element. Copies, transposes and broadcasts are all this."""

from collections.abc import Sequence
from dataclasses import dataclass

from autotune.core.dtypes import FLOAT32, UINT8, DType
from autotune.core.extents import is_fixed, large
from autotune.jit.function import Function, Kernel
from autotune.jit.target import Target
from autotune.jit.values import Int, Pointer, Vector, joined
from autotune.kernels.conversions import narrowed
from autotune.kernels.expression import Expr
from autotune.kernels.layout import LINE, Step
from autotune.kernels.nest import Axis, Nest, load_strided, moved, simplified

_LARGEST_TURNED = 40  # an expression, which a transposing kernel holds many copies of
_SHORTEST_TURNED = 5
_LINES_AHEAD = 3


def evaluate(
    fn: Function, expr: Expr, at: Sequence[Pointer], axis: Axis, lanes: int, used: int, element: DType | None = None
) -> Vector:
    """`expr` over `used` elements along `axis`, as stored in `element`. Its operands follow the target in `at`."""
    return expr.emit(
        fn, lambda number: load_strided(at[number + 1], axis.strides[number + 1], lanes, used), lanes, element
    )


def typed_operands(arguments: Pointer, stored: Sequence[DType]) -> list[Pointer]:
    return [arguments.pointer(number).to(element) for number, element in enumerate(stored)]


def _stored_lanes(lanes: int, element: DType) -> int:
    """How many results are worked out together. Bytes fill a register, which packs them and looks them up faster."""
    return lanes * FLOAT32.bytes if element == UINT8 else lanes


def _as_stored(value: Vector, target: Pointer) -> Vector:
    return value if value.element == target.element else narrowed(value, target.element)


@dataclass(frozen=True)
class MapKernel(Kernel):
    expr: Expr
    nest: Nest
    stored: tuple[DType, ...]
    element: DType

    def emit(self, fn: Function, arguments: Pointer, item: Int, scratch: Pointer) -> None:
        axis = self.nest.axes[-1]
        for at, count in self.nest.visit(fn, typed_operands(arguments, self.stored), item):
            lanes = min(_stored_lanes(fn.lanes, at[0].element), 1 << (count - 1).bit_length())
            for start in range(0, count, lanes):
                place, used = moved(at, axis, start), min(lanes, count - start)
                place[0].store(evaluate(fn, self.expr, place, axis, lanes, used, place[0].element), used)


@dataclass(frozen=True)
class InterleaveKernel(Kernel):
    """For a result whose last axis is a few elements from as many dense runs: an image's planes, a channel shuffle."""

    expr: Expr
    nest: Nest  # without that axis
    parts: Axis
    stored: tuple[DType, ...]
    element: DType

    def emit(self, fn: Function, arguments: Pointer, item: Int, scratch: Pointer) -> None:
        axis, count = self.nest.axes[-1], self.parts.extent
        for at, used in self.nest.visit(fn, typed_operands(arguments, self.stored), item):
            places = [moved(at, self.parts, part) for part in range(count)]
            runs = joined([evaluate(fn, self.expr, place, axis, fn.lanes, used, at[0].element) for place in places])
            at[0].store(runs.shuffle([part * fn.lanes + lane for lane in range(used) for part in range(count)]))


@dataclass(frozen=True)
class TransposeKernel(Kernel):
    """For a result that is dense along one axis, of sources that are dense along another. It turns square blocks.

    The longer of the two axes ends the nest. Both go a cache line at a time, so that each line is met just once.
    """

    expr: Expr
    nest: Nest
    short: Axis
    stored: tuple[DType, ...]
    element: DType

    def emit(self, fn: Function, arguments: Pointer, item: Int, scratch: Pointer) -> None:
        long = self.nest.axes[-1]
        for at, count in self.nest.visit(fn, typed_operands(arguments, self.stored), item):
            for line, line_count in fn.chunks(self.short.extent, LINE):
                self._prefetch(fn, moved(at, self.short, line), line_count)
                for first, length in fn.chunks(count, fn.lanes):
                    for start, breadth in fn.chunks(line_count, fn.lanes):
                        corner = moved(moved(at, long, first), self.short, line + start)
                        sides = long._replace(extent=length), self.short._replace(extent=breadth)
                        self._turn(fn, corner, *(sides if long.strides[0] == 1 else sides[::-1]))

    def _prefetch(self, fn: Function, at: Sequence[Pointer], rows: int) -> None:
        """The hardware does not follow as many streams as the short axis has."""
        long = self.nest.axes[-1]
        with fn.loop(rows) as row:
            for pointer, stride in zip(moved(at, self.short, row), long.strides, strict=True):
                if stride == 1:
                    (pointer + _LINES_AHEAD * LINE).prefetch(2)

    def _turn(self, fn: Function, at: Sequence[Pointer], written: Axis, read: Axis) -> None:
        rows = [
            evaluate(fn, self.expr, moved(at, written, row), read, fn.lanes, read.extent)
            for row in range(written.extent)
        ]
        rows += [fn.splat(0)] * (fn.lanes - len(rows))
        for place, column in enumerate(_transposed(rows)[: read.extent]):
            target = moved(at, read, place)[0]
            target.store(_as_stored(column, target), written.extent)


def _transposed(rows: list[Vector]) -> list[Vector]:
    """Of a square. Each round swaps one bit of the row's number with that bit of the lane's."""
    lanes = len(rows)
    for bit in (1 << power for power in range(lanes.bit_length() - 1)):
        low = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
        high = [place + bit for place in low]
        rows = [rows[row & ~bit].shuffle(high if row & bit else low, rows[row | bit]) for row in range(lanes)]
    return rows


def _transposing_axes(axes: Sequence[Axis], expr: Expr) -> tuple[Axis, Axis] | None:
    """The axis along which the result is dense and that along which its sources are, the longer first."""
    if len(axes) < 2 or axes[-1].strides[0] != 1 or set(axes[-1].strides[1:]) <= {0, 1} or expr.size > _LARGEST_TURNED:
        return None
    read = next((axis for axis in axes[:-1] if 1 in axis.strides[1:] and set(axis.strides[1:]) <= {0, 1}), None)
    if read is None:
        return None
    short, long = sorted((axes[-1], read), key=lambda axis: large(axis.extent))
    return (long, short) if is_fixed(short.extent) and short.extent >= _SHORTEST_TURNED else None


def _interleaves(axes: Sequence[Axis]) -> bool:
    if (
        len(axes) < 2
        or axes[-1].extent not in (2, 3, 4)
        or axes[-1].strides[0] != 1
        or axes[-2].strides[0] != axes[-1].extent
    ):
        return False
    return set(axes[-2].strides[1:]) <= {0, 1}


def map_step(
    expr: Expr,
    shape: Sequence[int],
    strides: Sequence[Sequence[int]],
    target: Target,
    element: DType = FLOAT32,
    stored: Sequence[DType] = (),
) -> Step:
    """The operands, and so the rows of `strides`, are the result and then the expression's.

    It computes in `element`. If that is float32, the operands may be `stored` in other types.
    """
    stored = tuple(stored) or (element,) * len(strides)
    axes = simplified([Axis(extent, tuple(steps)) for extent, *steps in zip(shape, *strides, strict=True)])
    if _interleaves(axes):
        nest = Nest.of(axes[:-1], len(strides), target.lanes, cost=axes[-1].extent)
        return Step(InterleaveKernel(expr, nest, axes[-1], stored, element), nest.items)
    whole = simplified(axes, longest_gather=None)
    if turned := _transposing_axes(whole, expr):
        long, short = turned
        nest = Nest.of([*(axis for axis in whole if axis not in turned), long], len(strides), LINE, cost=short.extent)
        return Step(TransposeKernel(expr, nest, short, stored, element), nest.items)
    width = 1
    if axes and axes[-1].strides[0] == 1:
        is_dense = set(axes[-1].strides) <= {0, 1}
        width = target.lanes * (2 if expr.size < 12 and is_dense else 1)
        if is_dense:
            width = max(width, _stored_lanes(target.lanes, stored[0]))
    nest = Nest.of(axes, len(strides), width)
    return Step(MapKernel(expr, nest, stored, element), nest.items)
