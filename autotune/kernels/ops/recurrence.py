"""The time loop of a recurrent layer. The products of its inputs are taken beforehand, for all steps at once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from autotune.core.arrays import Floats
from autotune.core.conv_shape import ConvShape
from autotune.core.dtypes import FLOAT32
from autotune.core.extents import Size, typical
from autotune.jit.function import Function, Kernel, Routine
from autotune.jit.target import Target
from autotune.jit.values import Index, Int, Pointer, Vector, choose
from autotune.kernels.expression import Expr, operand
from autotune.kernels.gemm.blocking import Product, Tiling, default_tile
from autotune.kernels.gemm.microkernel import Tile
from autotune.kernels.gemm.runs import Runs
from autotune.kernels.layer import Operands
from autotune.kernels.layout import LINE, Step, ceil_div, round_up
from autotune.kernels.nest import load_strided

_MOST_OF_A_KIND = 4
# What a cell's formulas may read, for one hidden unit of one sequence.
INPUTS, SUMS, STATES, CONSTANTS, (TIME, LENGTH, *_) = (
    [operand(kind * _MOST_OF_A_KIND + number) for number in range(_MOST_OF_A_KIND)] for kind in range(5)
)


class Update(NamedTuple):
    """A state times some of the gates' weights, which gives `SUMS`, and then new values for some states."""

    multiplied: int
    gates: range
    formulas: tuple[tuple[int, Expr], ...]


class RecurrentCell(NamedTuple):
    """One time step. Only the first `kept` states last from step to step."""

    updates: tuple[Update, ...]
    output: Expr
    kept: int
    backwards: tuple[bool, ...]  # for each direction


class _Strides(NamedTuple):
    """Of an operand with these axes."""

    entry: Size  # the time step, or the number of a state or a constant
    direction: Size
    row: Size
    unit: Size


@dataclass(frozen=True)
class RecurrenceKernel(Kernel):
    """An item is one direction of a few sequences. Their states, and then their sums, lie in its scratch."""

    cell: RecurrentCell
    steps: Size
    hidden: int
    products: tuple[Product, ...]  # for each update
    strides: tuple[_Strides, ...]  # of the result, the inputs, the constants, the lengths and each first state

    @property
    def callees(self) -> tuple[Routine, ...]:
        return tuple(tile for product in self.products for tile in product.tiles)

    def emit(self, fn: Function, arguments: Pointer, item: Int, scratch: Pointer) -> None:
        rows, directions = self.products[0].tiling.rows, len(self.cell.backwards)
        tile, direction = item // directions, item % directions
        pointers = arguments.pointers(len(self.strides) + len(self.products))
        tensors = [at + direction * each.direction for at, each in zip(pointers, self.strides, strict=False)]
        bounds = rows.bounds(tile)
        work = scratch + bounds[0] * -_row_pitch(self.hidden)  # so that rows count from the batch's first
        pitch = round_up(self.hidden, LINE)

        def store_result(index: Index, row: Index, unit: Index, value: Vector, used: int) -> None:
            (tensors[0] + index * self.strides[0].entry + row * self.strides[0].row + unit).store(value, used)

        for row, unit, used, own in self._units(fn, bounds, work):
            for state in range(self.cell.kept):
                (own + state * pitch).store(self._read(tensors, 4 + state, 0, row, unit, used))
        with fn.loop(self.steps) as turn:
            is_backward = direction > 0 if directions > 1 else self.cell.backwards[0]
            time = choose(is_backward, self.steps - 1 - turn, turn)
            for number, update in enumerate(self.cell.updates):
                weights = pointers[len(self.strides) + number]
                self._multiply(fn, number, work, weights, direction, tile, turn)
                for row, unit, used, own in self._units(fn, bounds, work):
                    load = self._loader(tensors, time, row, unit, used, own)
                    values = [formula.emit(fn, load) for _, formula in update.formulas]
                    for (state, _), value in zip(update.formulas, values, strict=True):
                        (own + state * pitch).store(value)
                    if number == len(self.products) - 1:
                        store_result(time, row, unit, self.cell.output.emit(fn, load), used)
        for row, unit, used, own in self._units(fn, bounds, work):
            for state in range(self.cell.kept):
                store_result(self.steps + state, row, unit, (own + state * pitch).load(fn.lanes), used)

    def _units(
        self, fn: Function, bounds: tuple[Index, Index], work: Pointer
    ) -> Iterator[tuple[Index, Index, int, Pointer]]:
        """Loop over vectors of hidden units: the row, the first unit, their number, and their place in the scratch."""
        with fn.loop(bounds[1], bounds[0]) as row:
            for unit, used in fn.chunks(self.hidden, fn.lanes):
                yield row, unit, used, work + row * _row_pitch(self.hidden) + unit

    def _read(
        self, tensors: Sequence[Pointer], number: int, index: Index, row: Index, unit: Index, used: int
    ) -> Vector:
        strides, base = self.strides[number], tensors[number]
        at = base + index * strides.entry + row * strides.row + unit * strides.unit
        return load_strided(at, strides.unit, base.fn.lanes, used)

    def _loader(
        self, tensors: Sequence[Pointer], time: Index, row: Index, unit: Index, used: int, own: Pointer
    ) -> Callable[[int], Vector]:
        fn = own.fn

        def load(operand_number: int) -> Vector:
            read, number = operand(operand_number), operand_number % _MOST_OF_A_KIND
            if read in INPUTS:
                return self._read(tensors, 1, time, row, unit + number * self.hidden, used)
            if read in SUMS:
                return (own + _sums_start(self.hidden) + number * self.hidden).load(fn.lanes, used)
            if read in STATES:
                return (own + number * round_up(self.hidden, LINE)).load(fn.lanes)
            if read in CONSTANTS:
                return self._read(tensors, 2, number, row, unit, used)
            return fn.splat(time) if read == TIME else self._read(tensors, 3, 0, row, unit, used)

        return load

    def _multiply(
        self, fn: Function, number: int, work: Pointer, weights: Pointer, direction: Index, tile: Index, turn: Index
    ) -> None:
        product = self.products[number]
        panels, panel_floats = product.tiling.panels, self.hidden * product.tiling.width
        state = work + self.cell.updates[number].multiplied * round_up(self.hidden, LINE)
        with fn.loop(panels) as count:
            # Every other step goes backwards, and so starts with the weights that are still in the cache.
            panel = choose(turn % 2 > 0, panels - 1 - count, count)
            own = weights + (direction * panels + panel) * panel_floats
            at = Operands(state, work + _sums_start(self.hidden), fn.null, own, *[fn.null] * 4)
            product.multiply(fn, at, (tile, tile + 1), panel, fn.null)


def _sums_start(hidden: int) -> int:
    return _MOST_OF_A_KIND * round_up(hidden, LINE)


def _row_pitch(hidden: int) -> int:
    return 2 * _sums_start(hidden) + LINE


def recurrence_step(
    cell: RecurrentCell,
    weights: Floats,
    shape: Sequence[Size],
    strides: Sequence[Sequence[Size]],
    threads: int,
    target: Target,
) -> Step:
    """`weights` are `[direction][gate][output][input]`. All operands have the axes of `_Strides`.

    The result has `shape`: the output of each time step, and then the last value of each kept state.
    """
    count, directions, batch, hidden = shape
    sharing = ceil_div(typical(batch), ceil_div(threads, directions))
    products, tables = [], []
    for update in cell.updates:
        channels = len(update.gates) * hidden
        tiling = Tiling.of(batch, channels, default_tile(sharing, weights.shape[1] * hidden, target), target)
        assert tiling
        pitch = _row_pitch(hidden)
        products.append(
            Product(tiling, Tile(tiling.rows.most, tiling.width, tiling.width, Runs(hidden), pitch, pitch), 1)
        )
        packing = tiling.packing(
            ConvShape(1, directions * hidden, 1, 1, directions * channels, groups=directions), hidden
        )
        tables.append(np.empty(packing.count, np.float32))
        packing.pack(weights[:, update.gates.start : update.gates.stop].reshape(packing.shape), tables[-1])
    rows = products[0].tiling.rows
    kernel = RecurrenceKernel(cell, count - cell.kept, hidden, tuple(products), tuple(map(_Strides._make, strides)))
    return Step(kernel, rows.parts * directions, tuple(tables), rows.most * _row_pitch(hidden) * FLOAT32.bytes)
