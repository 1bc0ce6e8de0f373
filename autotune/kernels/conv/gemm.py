"""Convolution as a blocked matrix product, in the manner of BLIS. It takes any shape.

An item is `mc` pixels by `nc` channels. For each `kc` of the reduction it packs an mc × kc block of
patches, which stays in L2, and sweeps it with kc-deep panels of weights, each of which stays in L1. The
patch matrix never exists whole. A 1×1 convolution is a plain product, and may skip the packing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune.core.conv_shape import ConvShape
from autotune.core.dtypes import FLOAT32, INT32
from autotune.core.extents import typical
from autotune.core.problem import Params, SizedProblem
from autotune.jit.function import Function, Kernel, Routine
from autotune.jit.target import Target
from autotune.jit.values import Int, Pointer, choose
from autotune.kernels import knobs
from autotune.kernels.algorithm import MAX_SCRATCH_BYTES, Algorithm, Schedule, Work
from autotune.kernels.conv.patches import CopyPatches, piece_table
from autotune.kernels.gemm.blocking import Carry, Grid, PanelPacking, Product, Tiling, default_tile, in_group
from autotune.kernels.gemm.runs import Runs
from autotune.kernels.layer import Layer, Operands, Storage
from autotune.kernels.layout import Step, ceil_div, staggered, table_of
from autotune.kernels.offsets import ItemTable


@dataclass(frozen=True)
class GemmKernel(Kernel):
    shape: ConvShape
    corner: int
    copy: CopyPatches | None
    product: Product
    grid: Grid
    table: ItemTable
    packed_bytes: int  # the carried sums follow the packed block in the scratch
    storage: Storage

    @property
    def callees(self) -> tuple[Routine, ...]:
        return (*self.product.tiles, *([self.copy] if self.copy else []))

    def emit(self, fn: Function, arguments: Pointer, item: Int, scratch: Pointer) -> None:
        cell, tiling, kc = self.grid.cell(item), self.product.tiling, self.product.tile.runs.depth
        at = in_group(Operands.read(arguments, self.storage), self.shape, cell.group)
        first, stop = map(tiling.rows.start, cell.tiles)
        slices, block_size = self.shape.depth // kc, self.product.block_size
        panel_size = slices * block_size
        table, scratch = self.table.open(fn, at.table, scratch, first, stop)
        at, block_rows = at._replace(table=table), tiling.most_rows(self.grid)
        with fn.loop(slices) as k:
            if self.copy:
                source = scratch.to(self.storage.source) + first * -self.copy.matrix_pitch
                starts = arguments.pointer(len(Operands._fields)).to(INT32) + k * self.copy.pieces
                fn.call(self.copy, at.source + self.corner, at.table, starts, at.extras, source, first, stop)
            else:
                source = at.source + self.corner + k * kc
            panels = at.weights + cell.group * (tiling.panels * panel_size) + k * block_size
            with fn.loop(cell.panels[1], cell.panels[0]) as panel:
                place = panel - cell.panels[0]
                restart = cell.panels[0] * panel_size + block_size
                ahead = panels + choose(panel + 1 < cell.panels[1], (panel + 1) * panel_size, restart)
                sums = scratch + self.packed_bytes // FLOAT32.bytes + (place * block_rows - first) * tiling.width
                operands = at._replace(source=source, weights=panels + panel * panel_size)
                self.product.multiply(fn, operands, cell.tiles, panel, ahead, Carry(sums, k, slices - 1 - k))


@dataclass(frozen=True)
class GemmSchedule(Schedule):
    shape: ConvShape
    tiling: Tiling
    grid: Grid
    kc: int  # divides the depth, and divides or is a multiple of a group's inputs
    packs: bool

    @property
    def packings(self) -> tuple[PanelPacking]:
        return (self.tiling.packing(self.shape, self.kc, self.shape.depth // self.kc),)

    @property
    def _block_rows(self) -> int:
        return self.tiling.most_rows(self.grid)

    @property
    def _packed_bytes(self) -> int:
        element = self.tiling.dot.source
        return self._block_rows * staggered(self.kc, element) * element.bytes if self.packs else 0

    @property
    def scratch_bytes(self) -> int:
        carried = self._block_rows * self.grid.sets.most * self.tiling.width if self.kc < self.shape.depth else 0
        return self._packed_bytes + carried * self.tiling.dot.sums.bytes

    def steps(self, layers: Sequence[Layer]) -> list[Step]:
        [layer] = layers
        runs, pitch = Runs.of(layer), layer.pitch(layer.windows)
        length, copy = math.gcd(runs.length, self.kc), None
        if self.packs:
            matrix_pitch = staggered(self.kc, layer.source_type)
            copy = CopyPatches(length, self.kc // length, pitch, matrix_pitch, layer.prologue, layer.source_type)
            pitch = copy.matrix_pitch
        partial_pitch = self.tiling.width if self.kc < self.shape.depth else 0
        product = Product.into(layer, self.tiling, Runs(self.kc), pitch, self.grid.sharers, partial_pitch)
        table, offsets = layer.pixel_table(self._block_rows)
        storage = layer.storage(self.tiling.dot.weights)
        kernel = GemmKernel(self.shape, layer.corner, copy, product, self.grid, table, self._packed_bytes, storage)
        tables = offsets, table_of(piece_table, runs, length)
        return [Step(kernel, self.grid.items, tables, table.scratch_bytes + self.scratch_bytes)]

    def with_prologue(self) -> Schedule | None:
        """Unless threads divide the channels, each block's inputs pass just once through the packing."""
        return replace(self, packs=True) if typical(self.grid.sets.parts) == 1 else None

    def work(self) -> Work:
        shape, grid = self.shape, self.grid
        run = min(self.kc, shape.group_inputs * (shape.kernel_width if shape.groups == 1 else 1))
        moves = shape.pixels * shape.groups * shape.depth // run * (2 * self.tiling.input_vectors(run) + 3)
        return self.tiling.work(self.kc, shape.groups * (shape.depth // self.kc))._replace(
            moves=moves * grid.sets.parts * self.packs,
            weight_passes=grid.blocks.parts,
            source_passes=1 if grid.pixels_outer else grid.sets.parts,
            block_bytes=self.scratch_bytes
            + (0 if self.packs else self._block_rows * self.kc * self.tiling.dot.source.bytes),
            tiles_per_panel=grid.blocks.size,
            panels_per_pass=grid.sets.size,
            items=grid.items,
            largest_item=grid.unevenness,
            pixels_outer=grid.pixels_outer,
        )


def _even_slice(shape: ConvShape, wanted: int) -> int:
    """The depth nearest to `wanted` that cuts the reduction evenly, between taps or evenly within them."""
    inputs = shape.group_inputs
    options = [*_divisors(inputs), *(inputs * taps for taps in _divisors(shape.taps))]
    return min(options, key=lambda depth: abs(math.log(depth / wanted)) + (depth < min(16, wanted)) * 100)


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return small + [number // divisor for divisor in small]


class Gemm(Algorithm):
    name = "gemm"
    version = 1
    is_default_candidate = False
    knobs = {
        "tile": knobs.TILE,
        "mc": knobs.SIZE,
        "nc": knobs.SIZE,
        "kc": knobs.SIZE,
        "split": knobs.SPLIT,
        "source": knobs.Choice(("packed", "in_place")),
    }

    def defaults(self, problem: SizedProblem, threads: int, target: Target) -> dict[str, int | str]:
        shape = problem.shape
        tile = default_tile(shape.pixels, shape.group_outputs, target, problem.dtype)
        split = "pixels" if shape.pixels > shape.group_outputs else "channels"
        params: dict[str, int | str] = {"tile": tile, "mc": 96, "nc": 512, "kc": 256, "split": split}
        return params | {"source": "in_place"} if shape.taps == 1 else params

    def schedule(self, problem: SizedProblem, params: Params, threads: int, target: Target) -> Schedule | None:
        shape = problem.shape
        tiling = Tiling.of(shape.pixels, shape.group_outputs, params["tile"], target, problem.dtype)
        if tiling is None:
            return None
        block = ceil_div(int(params["mc"]), tiling.rows.most)
        panels = ceil_div(int(params["nc"]), tiling.width)
        grid = Grid.of(tiling, shape.groups, block, panels, params["split"], threads)
        kc = _even_slice(shape, int(params["kc"]) or shape.depth)
        schedule = GemmSchedule(shape, tiling, grid, kc, shape.taps > 1 or params["source"] == "packed")
        return schedule if schedule.scratch_bytes <= MAX_SCRATCH_BYTES else None
