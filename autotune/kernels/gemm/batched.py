"""Batched products of two matrices that are both computed at run time, as in attention. Neither is packed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.core.extents import Size, is_fixed, minimum, typical
from autotune.jit.function import Function, Kernel, Routine
from autotune.jit.target import Target
from autotune.jit.values import Index, Int, Pointer
from autotune.kernels.gemm.blocking import Grid, Product, Tiling, default_tile
from autotune.kernels.gemm.microkernel import Tile
from autotune.kernels.gemm.runs import Runs
from autotune.kernels.knobs import pair
from autotune.kernels.layer import Operands
from autotune.kernels.layout import Step, ceil_div
from autotune.kernels.nest import Axis, moved

_TILES_AN_ITEM = 16
_MOST_FREE_VECTORS = 2  # in a panel of free columns, since fewer columns than that go one at a time


@dataclass(frozen=True)
class MatmulKernel(Kernel):
    batch: tuple[Axis, ...]
    columns: Size
    product: Product  # with free columns, of one whole panel
    narrow: Product | None  # of one column, for when free columns are fewer than a panel's
    grid: Grid

    @property
    def callees(self) -> tuple[Routine, ...]:
        return (*self.product.tiles, *(self.narrow.tiles if self.narrow else ()))

    def emit(self, fn: Function, arguments: Pointer, item: Int, scratch: Pointer) -> None:
        pointers, matrix = arguments.pointers(3), item // self.grid.items
        for axis in reversed(self.batch):
            pointers, matrix = moved(pointers, axis, matrix % axis.extent), matrix // axis.extent
        target, left, right = pointers
        cell, width = self.grid.cell(item % self.grid.items), self.product.tiling.width

        def multiply(product: Product, first_column: Index, panel: Index) -> None:
            weights = right + first_column + panel * width
            at = Operands(left, target + first_column, fn.null, weights, *[fn.null] * 4)
            product.multiply(fn, at, cell.tiles, panel, fn.null)

        if self.narrow is None:
            with fn.loop(cell.panels[1], cell.panels[0]) as panel:
                multiply(self.product, 0, panel)
            return
        # The last panel steps back to end where the matrix does, and writes some results a second time.
        with fn.when(self.columns > width - 1), fn.loop(ceil_div(self.columns, width)) as panel:
            multiply(self.product, minimum(panel * width, self.columns - width), 0)
        with fn.when(self.columns < width), fn.loop(self.columns) as column:
            multiply(self.narrow, column, 0)


def matmul_step(
    shape: Sequence[Size], depth: Size, strides: Sequence[Sequence[Size]], threads: int, target: Target
) -> Step:
    """The operands are the result, of `shape`, and the two factors. Each is dense along its last axis."""
    *batch, rows, columns = shape
    result_pitch, left_pitch, right_pitch = (steps[-2] for steps in strides)
    knob = default_tile(max(typical(rows), 1), max(typical(columns), 1), target)

    def product_of(channels: int) -> Product:
        tiling = Tiling.of(rows, channels, knob, target)
        assert tiling
        pitches = left_pitch, result_pitch
        return Product(
            tiling, Tile(tiling.rows.most, tiling.width, right_pitch, Runs(depth), *pitches, padded_weights=False), 1
        )

    if is_fixed(columns):
        product, narrow = product_of(columns), None
    else:
        product, narrow = product_of(min(pair(knob)[1], _MOST_FREE_VECTORS) * target.lanes), product_of(1)
    matrices = math.prod(batch)
    grid = Grid.of(product.tiling, 1, _TILES_AN_ITEM, 0, "pixels", threads if typical(matrices) < threads else 1)
    axes = tuple(Axis(extent, tuple(steps)) for extent, *steps in zip(batch, *strides, strict=False))
    return Step(MatmulKernel(axes, columns, product, narrow, grid), matrices * grid.items)
