"""The loops around Winograd's transforms and its one matrix product for each plane.

Transformed inputs are `[plane][tile][channel]`, and so are the products. "Tile" here is Winograd's patch of
outputs; the rows of a register tile are several of those.
"""

from dataclasses import dataclass

from autotune.core.dtypes import FLOAT32
from autotune.core.extents import minimum
from autotune.jit.function import Function, Kernel, Routine
from autotune.jit.values import Index, Int, Pointer, choose
from autotune.kernels.conv.winograd.method import Phase
from autotune.kernels.gemm.blocking import Grid, Product
from autotune.kernels.layer import Operands, Storage
from autotune.kernels.layout import Split
from autotune.kernels.offsets import TILE_COLUMNS, ItemTable


@dataclass(frozen=True)
class Scatter:
    """Transforms a range of tiles into planes."""

    transform: Routine
    phases: tuple[Phase, ...]
    tile_pitch: int
    plane_pitch: int
    scales_start: int  # in the weights
    storage: Storage  # the planes have the type of its weights

    def emit(self, fn: Function, at: Operands, planes: Pointer, first: Index, stop: Index) -> None:
        with fn.loop(stop, first) as tile:
            entry = at.table + tile * TILE_COLUMNS
            # In this order, each phase overwrites the unused lanes that the one before wrote.
            for phase in self.phases:
                source = at.source + phase.corner + entry.int32(0)
                place = planes + tile * self.tile_pitch + phase.channel
                fn.call(
                    self.transform,
                    source,
                    place,
                    at.weights + self.scales_start,
                    entry.int32(3) - phase.rows_short,
                    entry.int32(4) - phase.columns_short,
                )


@dataclass(frozen=True)
class ScatterKernel(Kernel):
    scatter: Scatter
    bands: Split
    table: ItemTable

    @property
    def callees(self) -> tuple[Routine, ...]:
        return (self.scatter.transform,)

    def emit(self, fn: Function, arguments: Pointer, item: Int, scratch: Pointer) -> None:
        at = Operands.read(arguments, self.scatter.storage)
        first, stop = self.bands.bounds(item)
        table, _ = self.table.open(fn, at.table, scratch, first, stop)
        self.scatter.emit(fn, at._replace(table=table), at.workspace.to(at.weights.element), first, stop)


@dataclass(frozen=True)
class WinogradKernel(Kernel):
    scatter: Scatter
    shared: bool  # the inputs are already transformed, in the workspace
    product: Product
    grid: Grid
    planes: int
    product_pitch: int  # from plane to plane
    panels: int  # multiplied before their products are transformed back
    gathers: tuple[Routine, ...]  # for that many panels, then for the layer's last few if they differ
    pooled: bool
    table: ItemTable

    @property
    def callees(self) -> tuple[Routine, ...]:
        return (*self.product.tiles, *self.gathers, *([] if self.shared else [self.scatter.transform]))

    def emit(self, fn: Function, arguments: Pointer, item: Int, scratch: Pointer) -> None:
        at = Operands.read(arguments, self.scatter.storage)
        cell, tiling = self.grid.cell(item), self.product.tiling
        first, stop = map(tiling.rows.start, cell.tiles)
        table, scratch = self.table.open(fn, at.table, scratch, first, stop)
        at, next_item = at._replace(table=table), self.grid.first_panel(item + 1)
        width = self.panels * tiling.width
        products, inputs = scratch + first * -width, at.workspace.to(at.weights.element)
        if not self.shared:
            inputs = (scratch + self.planes * self.product_pitch).to(inputs.element) + first * -self.scatter.tile_pitch
            self.scatter.emit(fn, at, inputs, first, stop)

        # The grid's panels are bundles of `self.panels` real ones.
        with fn.loop(cell.panels[1], cell.panels[0]) as bundle:
            following = self.grid.next_panel(cell, bundle, next_item)
            self._multiply(fn, at._replace(source=inputs, target=products), cell.tiles, bundle, following)
            last = self.grid.sets.total - 1
            for index, gather in enumerate(self.gathers):
                wanted = len(self.gathers) == 1 or (bundle > last - 1 if index else bundle < last)
                with fn.when(wanted), fn.loop(stop, first) as tile:
                    entry, channel = at.table + tile * TILE_COLUMNS, bundle * width
                    results = at.target + entry.int32(1) + channel, at.residual + entry.int32(2) + channel
                    sizes = (entry.int32(column) // (1 + self.pooled) for column in (3, 4))
                    fn.call(
                        gather,
                        products + tile * width,
                        *results,
                        at.constants + channel,
                        (at.weights + self.scatter.scales_start).to(FLOAT32) + channel,
                        *sizes,
                    )

    def _multiply(
        self, fn: Function, at: Operands, tiles: tuple[Index, Index], bundle: Index, following: Index
    ) -> None:
        tiling, planes = self.product.tiling, self.planes
        block = self.product.block_size
        first = bundle * self.panels
        count = minimum(self.panels, tiling.panels - first) if tiling.panels % self.panels else self.panels
        with fn.loop(planes) as plane, fn.loop(count) as place:
            panel = first + place
            onward = choose(plane < planes - 1, first * planes + plane + 1, following * self.panels * planes)
            ahead = choose(place + 1 < count, (panel + 1) * planes + plane, onward)
            operands = at._replace(
                source=at.source + plane * self.scatter.plane_pitch,
                target=at.target + plane * self.product_pitch + first * -tiling.width,
                weights=at.weights + (panel * planes + plane) * block,
            )
            self.product.multiply(fn, operands, tiles, panel, at.weights + ahead * block)
