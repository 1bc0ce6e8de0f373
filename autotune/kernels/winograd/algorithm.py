"""Winograd's knobs, and the two schedules.

`blocked` suits large maps: an item transforms a block of tiles, multiplies and writes back within L2.
`shared` suits small ones: a first step transforms all tiles, then threads split the output channels, so
each weight is read once.

Stride 2 splits the input into phases, each under a dense filter. As `planes`, each phase has products of its
own, the fewest possible. As `channels`, the phases are summed within the products, which leaves far less
to transform back: that suits a network's first layer.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from autotune.jit.target import Target
from autotune.kernels import knobs
from autotune.kernels.algorithm import MAX_SCRATCH_FLOATS, Algorithm, Schedule, Work
from autotune.kernels.layer import Layer
from autotune.kernels.layout import Split, Step, Table, View, ceil_div, round_up, staggered
from autotune.kernels.product import Grid, Product, Tiling, default_tile
from autotune.kernels.tile import Runs, Tile
from autotune.kernels.winograd.kernel import Phase, Scatter, ScatterKernel, WinogradKernel
from autotune.kernels.winograd.matrices import MOST_POINTS, Axis
from autotune.kernels.winograd.transforms import InputTransform, OutputTransform, WinogradPacking
from autotune.problem import ConvShape, Params

# Prefetching costs a little, and pays only for tensors that are far from the core,
# and for transformed inputs of this many channels.
_CACHED_FLOATS = 2**18
_DEEP = 128


def _starts(size: int, outputs: int, dilation: int) -> list[int]:
    """Each tile's first output. With dilation, a tile's outputs lie as far apart as the filter's taps."""
    return [
        first + phase for first in range(0, size, outputs * dilation) for phase in range(min(dilation, size - first))
    ]


def _phases(shape: ConvShape, form: object) -> tuple[int, int]:
    """How many phases of rows and of columns count as channels."""
    if form != "channels":
        return 1, 1
    return min(shape.stride_height, shape.kernel_height), min(shape.stride_width, shape.kernel_width)


@functools.lru_cache(maxsize=256)
def _axes(shape: ConvShape, m: tuple[int, int], phases: tuple[int, int]) -> tuple[Axis, Axis]:
    """With as many outputs as asked for, or as the points and the image allow, in as few tiles."""

    def axis(outputs: int, size: int, taps: int, stride: int, dilation: int, phases: int) -> Axis:
        phase_taps = ceil_div(taps, stride)
        outputs = 1 if phase_taps == 1 else min(outputs, MOST_POINTS + 1 - phase_taps)
        return Axis(Split.by(ceil_div(size, dilation), outputs).size, ceil_div(taps, phases), stride // phases)

    return (
        axis(m[0], shape.out_height, shape.kernel_height, shape.stride_height, shape.dilation_height, phases[0]),
        axis(m[1], shape.out_width, shape.kernel_width, shape.stride_width, shape.dilation_width, phases[1]),
    )


@functools.lru_cache(maxsize=256)
def _tile_count(shape: ConvShape, vertical: Axis, horizontal: Axis) -> int:
    rows = _starts(shape.out_height, vertical.outputs, shape.dilation_height)
    return shape.batch * len(rows) * len(_starts(shape.out_width, horizontal.outputs, shape.dilation_width))


@dataclass(frozen=True)
class WinogradSchedule:
    shape: ConvShape
    vertical: Axis
    horizontal: Axis
    tiling: Tiling
    grid: Grid
    panels: int
    bands: Split | None  # of the tiles, when a step of its own transforms them
    phases: tuple[int, int]

    @property
    def packings(self) -> tuple[WinogradPacking]:
        return (
            WinogradPacking(self.shape.weight_shape, self.vertical, self.horizontal, self.tiling.width, self.phases),
        )

    @property
    def _planes(self) -> int:
        return self.vertical.products * self.horizontal.products

    @property
    def _depth(self) -> int:
        return self.shape.in_channels * self.phases[0] * self.phases[1]

    @property
    def _block(self) -> int:
        return self.grid.blocks.size * self.tiling.rows.size

    @property
    def _tile_pitch(self) -> int:
        spare = self.tiling.lanes if self.phases != (1, 1) else 0  # a phase need not start on a vector
        channels = round_up(
            self._depth + (spare if self.shape.in_channels % self.tiling.lanes else 0), self.tiling.lanes
        )
        return staggered(channels) if channels % 256 == 0 else channels

    @property
    def _input_pitch(self) -> int:
        return staggered((self.tiling.rows.total if self.bands else self._block) * self._tile_pitch)

    @property
    def _product_pitch(self) -> int:
        return staggered(self._block * self.panels * self.tiling.width)

    @property
    def floats(self) -> int:
        return self._planes * (self._input_pitch + self._product_pitch)

    def steps(self, layers: Sequence[Layer]) -> list[Step]:
        [layer] = layers
        shape, tiling, axes = self.shape, self.tiling, (self.vertical, self.horizontal)
        table, width = self._table(layer), self.panels * tiling.width

        def pitches(view: View | None) -> tuple[int, int]:
            return (view.row * shape.dilation_height, view.pixel * shape.dilation_width) if view else (0, 0)

        scatter = self._scatter(layer)
        results, fewest = (pitches(layer.target), pitches(layer.residual)), int(table[:, 4].min()) // (1 + layer.pooled)
        counts = dict.fromkeys((min(width, shape.out_channels), (shape.out_channels - 1) % width + 1))
        is_large = shape.pixels * shape.out_channels > _CACHED_FLOATS
        gather = OutputTransform(
            *axes, width, self._product_pitch, *results, fewest, layer.epilogue, layer.pooled, is_large
        )
        gathers = tuple(replace(gather, channels=count) for count in counts)
        # Products fill whole vectors, as the transform back reads them.
        padded = replace(tiling, channels=round_up(tiling.channels, tiling.lanes))
        tile = Tile(tiling.rows.size, tiling.width, tiling.width, Runs(self._depth), self._tile_pitch, width)
        if self._depth >= _DEEP:
            tile = replace(tile, next_source=self._input_pitch)
        product = Product.of(padded, tile, self.grid.sharers, self.packings[0].floats)
        kernel = WinogradKernel(scatter, bool(self.bands), product, self.grid, self.panels, gathers)
        if not self.bands:
            return [Step(kernel, self.grid.items, (table,), scratch=self.floats)]
        return [
            Step(ScatterKernel(scatter, self.bands), self.bands.parts, (table,), 0, self._planes * self._input_pitch),
            Step(kernel, self.grid.items, (table,), scratch=self._planes * self._product_pitch),
        ]

    def _scatter(self, layer: Layer) -> Scatter:
        shape, source, (rows, columns) = self.shape, layer.source, self.phases
        # Two adjacent phases of a few channels fill one vector, if the last window's spare column exists.
        needed = (shape.out_width - 1) * shape.stride_width + self.horizontal.taps * columns
        exists = needed <= shape.pad_left + shape.in_width + shape.pad_right
        together = columns if exists and source.pixel == shape.in_channels else 1
        phases = tuple(
            Phase(
                layer.corner + y * source.row + x * source.pixel,
                y * (shape.kernel_height % 2),
                x * (shape.kernel_width % 2),
            )
            for y in range(rows)
            for x in range(0, columns, together)
        )
        pitches = source.row * shape.dilation_height * rows, source.pixel * shape.dilation_width * columns
        is_large = shape.batch * shape.in_height * shape.in_width * shape.in_channels > _CACHED_FLOATS
        transform = InputTransform(
            self.vertical, self.horizontal, shape.in_channels * together, *pitches, self._input_pitch, is_large
        )
        return Scatter(transform, phases, self._tile_pitch)

    def _table(self, layer: Layer) -> Table:
        shape = self.shape
        rows = _starts(shape.out_height, self.vertical.outputs, shape.dilation_height)
        columns = _starts(shape.out_width, self.horizontal.outputs, shape.dilation_width)
        heights = [min(self.vertical.outputs, ceil_div(shape.out_height - y, shape.dilation_height)) for y in rows]
        widths = [min(self.horizontal.outputs, ceil_div(shape.out_width - x, shape.dilation_width)) for x in columns]
        sizes = np.stack(np.meshgrid(heights, widths, indexing="ij"), axis=-1).reshape(-1, 2)
        offsets = layer.offsets(rows, columns)
        if layer.pooled:
            offsets[:, 1] = layer.target.offsets(shape.batch, [y // 2 for y in rows], [x // 2 for x in columns])
        return np.hstack([offsets, np.tile(sizes, (shape.batch, 1))]).astype(np.int32)

    def work(self) -> Work:
        shape, grid, vertical, horizontal = self.shape, self.grid, self.vertical, self.horizontal
        copies = 1 if self.bands else grid.sets.parts
        # A load, a store and about three operations for each value of each pass.
        scatter = 5 * (vertical.span + vertical.products) * horizontal.products * copies * self.phases[0]
        gather = 4 * (vertical.products + vertical.outputs) * horizontal.products
        vectors = (
            ceil_div(channels, self.tiling.lanes)
            for channels in (shape.in_channels * self.phases[1], shape.out_channels)
        )
        return self.tiling.work(self._depth, self._planes)._replace(
            moves=self.tiling.rows.total * (scatter * next(vectors) + gather * next(vectors)),
            weight_passes=grid.blocks.parts,
            source_passes=copies,
            workspace_bytes=4 * self._planes * self._input_pitch if self.bands else 0,
            block_bytes=4 * self._planes * (self._block * self._tile_pitch + self._product_pitch),
            items=grid.items,
            steps=2 if self.bands else 1,
            pixels_outer=grid.pixels_outer,
        )


class Winograd(Algorithm):
    name = "winograd"
    version = 1
    knobs = {
        "m": knobs.Pair((7, 7)),
        "tile": knobs.TILE,
        "block": knobs.SIZE,
        "panels": knobs.Count(1, 256),
        "schedule": knobs.Choice(("blocked", "shared")),
        "phases": knobs.Choice(("planes", "channels")),
    }

    def refusal(self, shape: ConvShape) -> str | None:
        axes = (
            (shape.kernel_height, shape.stride_height, shape.dilation_height),
            (shape.kernel_width, shape.stride_width, shape.dilation_width),
        )
        if shape.groups > 1:
            return "it has groups"
        if any(stride > 2 or (stride > 1 and dilation > 1) for _, stride, dilation in axes):
            return "its stride is above 2, or comes with dilation"
        if all(taps <= stride for taps, stride, _ in axes):
            return "its windows do not overlap, so there is nothing to save"
        if any(ceil_div(taps, stride) >= MOST_POINTS for taps, stride, _ in axes):
            return "its kernel is too large to transform accurately"
        if shape.in_channels > 8192:
            return "it has too many input channels"
        return None

    def defaults(self, shape: ConvShape, threads: int, target: Target) -> dict[str, int | str]:
        form = "channels" if shape.in_channels <= 16 else "planes"
        phases = _phases(shape, form)

        def cost(m: int) -> float:
            """Per weight: the products, or reading the weight from memory, which takes as long as some 14 tiles."""
            vertical, horizontal = _axes(shape, (m, m), phases)
            tiles = _tile_count(shape, vertical, horizontal)
            return vertical.products * horizontal.products * (max(tiles, 14) + 2)

        m = min(range(2, 7 if phases == (shape.stride_height, shape.stride_width) else 5), key=cost)
        vertical, horizontal = _axes(shape, (m, m), phases)
        tiles, planes = _tile_count(shape, vertical, horizontal), vertical.products * horizontal.products
        shared = tiles <= 36 * threads and tiles * planes * shape.in_channels <= MAX_SCRATCH_FLOATS // 4
        return {
            "m": f"{m}x{m}",
            "tile": default_tile(max(3, min(tiles, 24)), shape.out_channels, target),
            "block": 36 if shared else 24,
            "panels": 1 if shared else 2,
            "schedule": "shared" if shared else "blocked",
            **({"phases": form} if _phases(shape, "channels") != (1, 1) else {}),
        }

    def schedule(self, shape: ConvShape, params: Params, threads: int, target: Target) -> Schedule | None:
        phases = _phases(shape, params.get("phases"))
        vertical, horizontal = _axes(shape, knobs.pair(params["m"]), phases)
        tiles = _tile_count(shape, vertical, horizontal)
        tiling = Tiling.of(tiles, shape.out_channels, params["tile"], target)
        if tiling is None:
            return None
        panels = min(int(params["panels"]), tiling.panels)
        bundles, block = replace(tiling, width=panels * tiling.width), ceil_div(int(params["block"]), tiling.rows.size)
        if params["schedule"] == "shared":
            grid = replace(Grid.of(bundles, 1, block, 1, "channels", threads), pixels_outer=True)
            bands = Split.by(tiles, 4, threads)
        else:
            grid, bands = Grid.of(bundles, 1, block, 0, "pixels", threads), None
        schedule = WinogradSchedule(shape, vertical, horizontal, tiling, grid, panels, bands, phases)
        return schedule if schedule.floats <= MAX_SCRATCH_FLOATS else None
