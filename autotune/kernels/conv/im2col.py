"""im2col: lower whole patches to the rows of a matrix, then multiply it by the weights in one pass over k.

A block of rows is lowered into a thread's scratch and used at once. With `rows = 0` one step lowers
the whole matrix into the workspace and a second multiplies it, so no patch is ever copied twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from autotune.core.conv_shape import ConvShape
from autotune.core.extents import typical
from autotune.core.problem import Params, SizedProblem
from autotune.jit.function import Function, Kernel, Routine
from autotune.jit.target import Target
from autotune.jit.values import Int, Pointer
from autotune.kernels import knobs
from autotune.kernels.algorithm import MAX_SCRATCH_BYTES, Algorithm, Schedule, Work
from autotune.kernels.conv.patches import CopyPatches, piece_table
from autotune.kernels.gemm.blocking import Grid, PanelPacking, Product, Tiling, default_tile, in_group
from autotune.kernels.gemm.runs import Runs
from autotune.kernels.layer import Layer, Operands, Storage
from autotune.kernels.layout import Split, Step, ceil_div, staggered, table_of
from autotune.kernels.offsets import ItemTable

_MOST_COPIED_BYTES = 2**19  # by an item, for the sake of a prologue
_CACHED_BYTES = 2**18  # a block of the matrix that stays in L2


@dataclass(frozen=True)
class LowerKernel(Kernel):
    shape: ConvShape
    corner: int
    copy: CopyPatches
    bands: Split
    table: ItemTable
    storage: Storage

    @property
    def callees(self) -> tuple[Routine, ...]:
        return (self.copy,)

    def emit(self, fn: Function, arguments: Pointer, item: Int, scratch: Pointer) -> None:
        at, starts = Operands.read(arguments, self.storage), arguments.pointer(len(Operands._fields))
        first, stop = self.bands.bounds(item)
        table, _ = self.table.open(fn, at.table, scratch, first, stop)
        with fn.loop(self.shape.groups) as group:
            source = at.source + self.corner + group * self.shape.group_inputs
            matrix = at.workspace.to(self.storage.source) + group * (self.shape.pixels * self.copy.matrix_pitch)
            fn.call(self.copy, source, table, starts, at.extras, matrix, first, stop)


@dataclass(frozen=True)
class Im2colKernel(Kernel):
    shape: ConvShape
    corner: int
    copy: CopyPatches | None  # None when the matrix is already in the workspace
    product: Product
    grid: Grid
    table: ItemTable
    storage: Storage

    @property
    def callees(self) -> tuple[Routine, ...]:
        return (*self.product.tiles, *([self.copy] if self.copy else []))

    def emit(self, fn: Function, arguments: Pointer, item: Int, scratch: Pointer) -> None:
        cell, tiling, element = self.grid.cell(item), self.product.tiling, self.storage.source
        pitch = staggered(self.shape.depth, element)
        at = in_group(Operands.read(arguments, self.storage), self.shape, cell.group)
        first, stop = map(tiling.rows.start, cell.tiles)
        table, scratch = self.table.open(fn, at.table, scratch, first, stop)
        at, following = at._replace(table=table), self.grid.first_panel(item + 1)
        if self.copy:
            matrix, starts = scratch.to(element) + first * -pitch, arguments.pointer(len(Operands._fields))
            fn.call(self.copy, at.source + self.corner, at.table, starts, at.extras, matrix, first, stop)
        else:
            matrix = at.workspace.to(element) + cell.group * (self.shape.pixels * pitch)
        panel_size = self.product.block_size
        with fn.loop(cell.panels[1], cell.panels[0]) as panel:
            weights = at.weights + (cell.group * tiling.panels + panel) * panel_size
            ahead = at.weights + self.grid.next_panel(cell, panel, following) * panel_size
            self.product.multiply(fn, at._replace(source=matrix, weights=weights), cell.tiles, panel, ahead)


@dataclass(frozen=True)
class Im2colSchedule(Schedule):
    shape: ConvShape
    tiling: Tiling
    grid: Grid
    bands: Split | None  # of the pixels, when a step of its own lowers them

    @property
    def packings(self) -> tuple[PanelPacking]:
        return (self.tiling.packing(self.shape, self.shape.depth),)

    @property
    def matrix_bytes(self) -> int:
        rows = self.shape.pixels * self.shape.groups if self.bands else self.tiling.most_rows(self.grid)
        element = self.tiling.dot.source
        return rows * staggered(self.shape.depth, element) * element.bytes

    def steps(self, layers: Sequence[Layer]) -> list[Step]:
        [layer] = layers
        shape, runs, storage = self.shape, Runs.of(layer), layer.storage(self.tiling.dot.weights)
        pitches = layer.pitch(layer.windows), staggered(shape.depth, storage.source)
        copy = CopyPatches(runs.length, shape.depth // runs.length, *pitches, layer.prologue, storage.source)
        product = Product.into(layer, self.tiling, Runs(shape.depth), copy.matrix_pitch, self.grid.sharers)
        table, offsets = layer.pixel_table(self.tiling.most_rows(self.grid))
        kernel = Im2colKernel(shape, layer.corner, None if self.bands else copy, product, self.grid, table, storage)
        pieces, matrix_bytes = table_of(piece_table, runs, runs.length), self.matrix_bytes
        if not self.bands:
            return [Step(kernel, self.grid.items, (offsets, pieces), table.scratch_bytes + matrix_bytes)]
        band_table, _ = layer.pixel_table(self.bands.most)
        lower = LowerKernel(shape, layer.corner, copy, self.bands, band_table, storage)
        return [
            Step(lower, self.bands.parts, (offsets, pieces), band_table.scratch_bytes, matrix_bytes),
            Step(kernel, self.grid.items, (offsets, pieces), table.scratch_bytes),
        ]

    def with_prologue(self) -> Schedule | None:
        is_copied_once = typical(self.grid.sets.parts) == 1 and typical(self.matrix_bytes) <= _MOST_COPIED_BYTES
        return self if self.bands or is_copied_once else None

    def work(self) -> Work:
        shape, grid = self.shape, self.grid
        copies = 1 if self.bands else grid.sets.parts
        run = shape.group_inputs * (shape.kernel_width if shape.groups == 1 else 1)
        moves = shape.pixels * shape.groups * shape.depth // run * (2 * self.tiling.input_vectors(run) + 3)
        return self.tiling.work(shape.depth, shape.groups)._replace(
            moves=moves * copies,
            weight_passes=grid.blocks.parts,
            source_passes=copies,
            workspace_bytes=self.matrix_bytes if self.bands else 0,
            block_bytes=self.tiling.dot.source.bytes * grid.blocks.size * self.tiling.rows.size * shape.depth,
            tiles_per_panel=grid.blocks.size,
            panels_per_pass=grid.sets.size,
            items=grid.items,
            largest_item=grid.unevenness,
            steps=2 if self.bands else 1,
            pixels_outer=grid.pixels_outer,
        )


class Im2col(Algorithm):
    name = "im2col"
    version = 1
    is_default_candidate = False
    knobs = {"tile": knobs.TILE, "rows": knobs.SIZE, "panels": knobs.SIZE, "split": knobs.SPLIT}

    def refusal(self, problem: SizedProblem) -> str | None:
        shape = problem.shape
        return "its patches are too long to copy" if shape.depth > MAX_SCRATCH_BYTES // 256 else None

    def defaults(self, problem: SizedProblem, threads: int, target: Target) -> dict[str, int | str]:
        shape = problem.shape
        tile = default_tile(shape.pixels, shape.group_outputs, target, problem.dtype)
        rows = max(24, min(192, _CACHED_BYTES // (shape.depth * problem.dtype.bytes)))
        return {"tile": tile, "rows": rows, "panels": 0, "split": "pixels"}

    def schedule(self, problem: SizedProblem, params: Params, threads: int, target: Target) -> Schedule | None:
        shape = problem.shape
        tiling = Tiling.of(shape.pixels, shape.group_outputs, params["tile"], target, problem.dtype)
        if tiling is None:
            return None
        rows = int(params["rows"])
        block = ceil_div(rows or max(48, _CACHED_BYTES // (shape.depth * problem.dtype.bytes)), tiling.rows.most)
        grid = Grid.of(tiling, shape.groups, block, int(params["panels"]), params["split"], threads)
        schedule = Im2colSchedule(shape, tiling, grid, None if rows else Split.by(shape.pixels, 32, threads))
        return schedule if typical(schedule.matrix_bytes) <= MAX_SCRATCH_BYTES else None
