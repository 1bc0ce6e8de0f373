"""Direct convolution: the tile reads its inputs where they lie, and nothing is copied."""

from collections.abc import Sequence
from dataclasses import dataclass

from autotune.core.conv_shape import ConvShape
from autotune.core.dtypes import FLOAT32
from autotune.core.problem import Params, SizedProblem
from autotune.jit.function import Function, Kernel, Routine
from autotune.jit.target import Target
from autotune.jit.values import Int, Pointer
from autotune.kernels import knobs
from autotune.kernels.algorithm import Algorithm, Schedule, Work
from autotune.kernels.conv import depthwise, fused, padding, rowwise
from autotune.kernels.conv.im2col import Im2colSchedule
from autotune.kernels.gemm.blocking import Grid, PanelPacking, Product, Tiling, default_tile, in_group
from autotune.kernels.gemm.microkernel import Tile
from autotune.kernels.gemm.runs import Runs
from autotune.kernels.layer import Layer, Operands, Storage
from autotune.kernels.layout import Split, Step, round_up
from autotune.kernels.offsets import ItemTable

_ITEMS_PER_THREAD = 8
_BLOCK_BYTES = 196608


@dataclass(frozen=True)
class DirectKernel(Kernel):
    shape: ConvShape
    corner: int
    product: Product
    grid: Grid
    table: ItemTable
    storage: Storage

    @property
    def callees(self) -> tuple[Routine, ...]:
        return self.product.tiles

    def emit(self, fn: Function, arguments: Pointer, item: Int, scratch: Pointer) -> None:
        cell, panel_size = self.grid.cell(item), self.product.block_size
        at = in_group(Operands.read(arguments, self.storage), self.shape, cell.group)
        table, _ = self.table.open(fn, at.table, scratch, *map(self.product.tiling.rows.start, cell.tiles))
        at, following = at._replace(table=table), self.grid.first_panel(item + 1)
        if self.product.tile.runs.listed:
            at = at._replace(workspace=arguments.pointer(len(Operands._fields)))
        with fn.loop(cell.panels[1], cell.panels[0]) as panel:
            weights = at.weights + (cell.group * self.product.tiling.panels + panel) * panel_size
            ahead = at.weights + self.grid.next_panel(cell, panel, following) * panel_size
            operands = at._replace(source=at.source + self.corner, weights=weights)
            self.product.multiply(fn, operands, cell.tiles, panel, ahead)


@dataclass(frozen=True)
class DirectSchedule(Schedule):
    shape: ConvShape
    tiling: Tiling
    grid: Grid
    skips_padding: bool

    @property
    def packings(self) -> tuple[PanelPacking]:
        return (self.tiling.packing(self.shape, self.shape.group_inputs),)

    def steps(self, layers: Sequence[Layer]) -> list[Step]:
        [layer] = layers
        if self.skips_padding:
            return [self._skipping_step(layer)]
        product = Product.into(
            layer, self.tiling, self.tiling.runs_of(layer), layer.pitch(layer.windows), self.grid.sharers
        )
        table, offsets = layer.pixel_table(self.tiling.most_rows(self.grid))
        kernel = DirectKernel(
            self.shape, layer.corner, product, self.grid, table, layer.storage(self.tiling.dot.weights)
        )
        return [Step(kernel, self.grid.items, (offsets,), table.scratch_bytes)]

    def with_prologue(self) -> Schedule | None:
        return Im2colSchedule(self.shape, self.tiling, self.grid, None).with_prologue()

    def _skipping_step(self, layer: Layer) -> Step:
        shape, runs = self.shape, Runs(self.shape.group_inputs, listed=self.shape.taps)
        tile = Tile(self.tiling.rows.size, self.tiling.width, self.tiling.width, runs, None, None, None, layer.epilogue)
        product = Product.of(self.tiling, tile, self.grid.sharers, shape.weight_count)
        tables = padding.tables(layer, self.tiling.rows)
        kernel = DirectKernel(shape, layer.corner, product, self.grid, ItemTable(), layer.storage(FLOAT32))
        return Step(kernel, self.grid.items, tables)

    def work(self) -> Work:
        shape, grid = self.shape, self.grid
        reach = min(shape.taps, shape.stride_height * shape.stride_width * min(shape.kernel_height, 2))
        depth = (
            round(shape.depth * padding.share_computed(shape, self.tiling.rows)) if self.skips_padding else shape.depth
        )
        dot = self.tiling.dot
        work = self.tiling.work(
            max(depth, 1) if dot.group == 1 else round_up(shape.group_inputs, dot.group) * shape.taps, shape.groups
        )
        return work._replace(
            weight_bytes=self.packings[0].bytes if self.skips_padding else work.weight_bytes,
            weight_passes=grid.blocks.parts,
            source_passes=1 if grid.pixels_outer else grid.sets.parts,
            block_bytes=dot.source.bytes * grid.blocks.size * self.tiling.rows.size * shape.group_inputs * reach,
            tiles_per_panel=grid.blocks.size,
            panels_per_pass=grid.sets.size,
            items=grid.items,
            largest_item=grid.unevenness,
            pixels_outer=grid.pixels_outer,
        )


class Direct(Algorithm):
    name = "direct"
    version = 1
    fuses_chains = True
    knobs = {
        "tile": knobs.TILE,
        "block": knobs.SIZE,
        "panels": knobs.SIZE,
        "split": knobs.SPLIT,
        "padding": knobs.Choice(("read", "skip")),
        **depthwise.KNOBS,
        "last_tile": knobs.TILE,
    }

    def defaults(self, problem: SizedProblem, threads: int, target: Target) -> dict[str, int | str]:
        shape = problem.shape
        if roles := fused.roles(problem.chain):
            return fused.defaults(roles, problem.dtype, target)
        if rowwise.applies(shape, problem.dtype):
            return {}
        if depthwise.applies(shape, target):
            return depthwise.defaults(shape, target)
        tile = default_tile(shape.pixels, shape.group_outputs, target, problem.dtype)
        # A block's inputs should stay in L2 while every panel passes over them.
        reach = shape.group_inputs * min(shape.taps, 2 * shape.stride_height * shape.stride_width)
        block = max(4, min(64, _BLOCK_BYTES // (reach * problem.dtype.bytes * knobs.pair(tile)[0])))
        if shape.weight_count <= 16384:
            block = 4
        by_pixels = shape.pixels * (shape.in_channels + shape.out_channels) > shape.weight_count
        # Several items for each thread, so that one on a slower core holds up the others only briefly.
        tiling = Tiling.of(shape.pixels, shape.group_outputs, tile, target, problem.dtype)
        assert tiling
        blocks = Split.by(tiling.rows.parts, block, threads if by_pixels else 1).parts * shape.groups
        panels = 0 if threads == 1 else max(1, tiling.panels * blocks // (_ITEMS_PER_THREAD * threads))
        if not knobs.SIZE.accepts(panels):  # there are so many blocks that an item may have all the panels
            panels = 0
        params: dict[str, int | str] = {"tile": tile, "block": block, "panels": panels}
        params["split"] = "pixels" if by_pixels else "channels"
        return params | {"padding": "skip"} if _may_skip_padding(problem) else params

    def schedule(self, problem: SizedProblem, params: Params, threads: int, target: Target) -> Schedule | None:
        shape = problem.shape
        if roles := fused.roles(problem.chain):
            return fused.schedule(roles, problem.dtype, params, threads, target)
        if rowwise.applies(shape, problem.dtype):
            return rowwise.schedule(shape, threads, target)
        if depthwise.applies(shape, target):
            return depthwise.schedule(shape, problem.dtype, params, threads, target)
        tiling = Tiling.of(shape.pixels, shape.group_outputs, params["tile"], target, problem.dtype)
        if tiling is None:
            return None
        grid = Grid.of(tiling, shape.groups, int(params["block"]), int(params["panels"]), params["split"], threads)
        skips = params.get("padding") == "skip" and _may_skip_padding(problem)
        return DirectSchedule(shape, tiling, grid, skips)


def _may_skip_padding(problem: SizedProblem) -> bool:
    """The padding of integers may hold a zero point, which the sums need."""
    return problem.dtype == FLOAT32 and not problem.shape.is_free and padding.is_worth_skipping(problem.shape)
