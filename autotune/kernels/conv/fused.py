"""A depthwise convolution fused with the convolution before it, the 1×1 after it, or both.

An item is a strip of a few rows. For each slice of channels, the first convolution fills a ring of just
the rows that the depthwise window covers, and the depthwise one writes its part of the strip. The last
then multiplies the strip. So the two wide tensors never exist, and the ring stays in L1. A thread keeps its
rings from one strip to the next, so rows are computed twice only where another thread takes over.

The rings are float32 even for integers, since that is what the depthwise convolution multiplies.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from autotune.core.conv_shape import ConvShape
from autotune.core.dtypes import FLOAT32, DType
from autotune.core.extents import maximum, minimum, typical
from autotune.core.problem import Params
from autotune.jit.function import Function, Kernel, Routine
from autotune.jit.target import Target
from autotune.jit.values import Index, Int, Pointer, choose
from autotune.kernels.algorithm import MAX_SCRATCH_BYTES, Packing, Schedule, Work
from autotune.kernels.conv import depthwise
from autotune.kernels.conv.depthwise import LanePacking, LanewiseRows
from autotune.kernels.gemm.blocking import Product, Tiling, default_tile
from autotune.kernels.gemm.microkernel import Tile
from autotune.kernels.gemm.runs import Runs
from autotune.kernels.layer import Layer, Operands, Storage
from autotune.kernels.layout import LINE, Split, Step, View, ceil_div, round_up, staggered
from autotune.kernels.offsets import NO_TABLE


class Roles(NamedTuple):
    first: ConvShape | None
    middle: ConvShape
    last: ConvShape | None


def is_depthwise(shape: ConvShape) -> bool:
    return shape.groups == shape.in_channels == shape.out_channels > 1


def is_pointwise(shape: ConvShape) -> bool:
    return shape.taps == shape.groups == shape.stride_height == shape.stride_width == 1 and not shape.is_padded


def roles(chain: Sequence[ConvShape]) -> Roles | None:
    """None if these convolutions cannot run as one."""
    padded: list[ConvShape | None] = [*[None] * is_depthwise(chain[0]), *chain, None, None]
    first, middle, last, *extra = padded
    if len(chain) < 2 or any(extra) or middle is None or not is_depthwise(middle):
        return None
    if (first and first.groups > 1) or (last and not is_pointwise(last)):
        return None
    for a, b in itertools.pairwise(chain):
        if (a.batch, a.out_height, a.out_width, a.out_channels) != (b.batch, b.in_height, b.in_width, b.in_channels):
            return None
    return Roles(first, middle, last)


def defaults(chain: Roles, dtype: DType, target: Target) -> dict[str, int | str]:
    params = {"pixels": depthwise.default_pixels(chain.middle, target), "channels": 48, "rows": 4}
    tiles = {"tile": chain.first, "last_tile": chain.last}
    return {
        **params,
        **{knob: default_tile(s.out_width, s.out_channels, target, dtype) for knob, s in tiles.items() if s},
    }


def schedule(chain: Roles, dtype: DType, params: Params, threads: int, target: Target) -> "ChainSchedule | None":
    first, last = (
        Tiling.of(shape.out_width, shape.out_channels, params[knob], target, dtype) if shape else None
        for shape, knob in ((chain.first, "tile"), (chain.last, "last_tile"))
    )
    if (chain.first and not first) or (chain.last and not last):
        return None
    middle, unit = chain.middle, first.width if first else LINE
    channels = round_up(min(int(params["channels"]) or middle.in_channels, middle.in_channels), unit)
    multiple = threads // math.gcd(threads, typical(middle.batch))
    strips = Split.by(middle.out_height, int(params["rows"]), multiple)
    pixels = depthwise.fitted_pixels(middle, int(params["pixels"]), target)
    settled = ChainSchedule(
        chain, dtype, first, last, pixels, channels, strips, min(multiple, typical(strips.parts)), target.lanes
    )
    return settled if typical(settled.scratch_bytes) <= MAX_SCRATCH_BYTES else None


@dataclass(frozen=True)
class ChainSchedule(Schedule):
    chain: Roles
    dtype: DType
    first: Tiling | None  # of one row
    last: Tiling | None
    pixels: int
    channels: int  # in a slice
    strips: Split  # of an image's rows
    sharers: int  # threads among which an image is divided
    lanes: int

    @property
    def rows(self) -> int:
        return self.strips.most

    @property
    def slices(self) -> int:
        return ceil_div(self.chain.middle.in_channels, self.channels)

    @property
    def reach(self) -> int:
        """The rows in a ring."""
        return (self.chain.middle.kernel_height - 1) * self.chain.middle.dilation_height + 1

    @property
    def ring_pitch(self) -> int:
        middle = self.chain.middle
        return staggered((middle.pad_left + middle.in_width + middle.pad_right) * self.channels) if self.first else 0

    @property
    def strip_pitch(self) -> int:
        return staggered(self.chain.middle.out_channels, self.dtype) if self.last else 0

    @property
    def rings_start(self) -> int:
        """The scratch holds the window's row addresses, a ring for each slice, and the strip."""
        return round_up(2 * self.chain.middle.kernel_height, LINE)

    @property
    def strip_start(self) -> int:
        return self.rings_start + self.slices * self.reach * self.ring_pitch

    @property
    def scratch_bytes(self) -> int:
        strip = self.rows * self.chain.middle.out_width * self.strip_pitch
        return self.strip_start * FLOAT32.bytes + strip * self.dtype.bytes

    @property
    def _sums(self) -> DType:
        """Of the depthwise convolution."""
        return depthwise.sum_type(self.chain.middle, self.dtype)

    @property
    def packings(self) -> tuple[Packing, ...]:
        first, last = (
            [tiling.packing(shape, shape.group_inputs)] if shape and tiling else []
            for shape, tiling in ((self.chain.first, self.first), (self.chain.last, self.last))
        )
        return *first, LanePacking(self.chain.middle.weight_shape, self.lanes, self._sums), *last

    def steps(self, layers: Sequence[Layer]) -> list[Step]:
        """Of the views, only the first layer's source and the last one's target and residual are real."""
        start, middle, end = layers[0], layers[1 if self.first else 0], layers[-1]
        first = last = None
        residual_pitch = end.residual.pixel if end.residual else 0
        if self.first:
            start = replace(start, epilogue=replace(start.epilogue, target=FLOAT32))
            middle = replace(middle, source_type=FLOAT32)
            # Whole vectors go to the ring: the weights and the bias are padded with zeros.
            tiling = replace(self.first, channels=round_up(self.first.channels, self.lanes))
            pitches = start.windows.pixel, self.channels, 0
            first = self._product(start, tiling, tiling.runs_of(start), pitches, self.rows * middle.shape.stride_height)
        if self.last:
            pitches = self.strip_pitch, end.target.pixel, residual_pitch
            last = self._product(end, self.last, Runs(end.shape.depth), pitches, self.rows)
        pitches = self.channels if first else start.source.pixel, self.strip_pitch or end.target.pixel, residual_pitch
        rows = LanewiseRows.of(middle, self._sums, self.pixels, self.channels, pitches)
        source = start.windows if first else start.source
        members = [layer for layer, shape in zip((start, middle, end), self.chain, strict=True) if shape]
        storages = tuple(layer.storage(packing.element) for layer, packing in zip(members, self.packings, strict=True))
        views = source, start.corner, end.target, end.residual or end.target
        kernel = ChainKernel(self, first, rows, last, *views, storages, middle.zero_point)
        return [Step(kernel, middle.shape.batch * self.strips.parts, (NO_TABLE,), self.scratch_bytes)]

    def _product(self, layer: Layer, tiling: Tiling, runs: Runs, pitches: tuple[int, int, int], rows: int) -> Product:
        tile = Tile(tiling.rows.most, tiling.width, tiling.width, runs, *pitches, layer.epilogue)
        return Product.of(tiling, tile, rows * max(typical(tiling.rows.parts), 1), layer.shape.weight_count)

    def work(self) -> Work:
        first, middle, last = self.chain
        parts = [depthwise.row_work(middle, self.pixels, self.slices, self.lanes)]
        if first and self.first:
            shared = (self.sharers - 1) * max(0, self.reach - middle.stride_height)
            parts.append(self.first.work(first.depth, first.batch * (first.out_height + shared)))
        if last and self.last:
            parts.append(self.last.work(last.depth, last.batch * last.out_height))
        return Work(
            fmas=sum(part.fmas for part in parts),
            fma_slots=sum(part.fma_slots for part in parts),
            loads=sum(part.loads for part in parts),
            stores=sum(part.stores for part in parts),
            calls=sum(part.calls for part in parts),
            moves=parts[0].moves // 2,
            weight_bytes=sum(packing.bytes for packing in self.packings),
            weight_passes=middle.batch * self.strips.parts,
            inner_bytes=4 * (self.reach * middle.in_width + (first.depth if first else 0)) * self.channels,
            block_bytes=self.scratch_bytes,
            tile_rows=parts[1].tile_rows,
            tile_vectors=parts[1].tile_vectors,
            last_tile_vectors=parts[-1].tile_vectors if last else 0,
            lane_pixels=self.pixels,
            tiles_per_panel=self.rows,
            panels_per_pass=self.slices,
            items=middle.batch * self.strips.parts,
            largest_item=self.strips.unevenness,
        )


@dataclass(frozen=True)
class ChainKernel(Kernel):
    schedule: ChainSchedule
    first: Product | None
    middle: LanewiseRows
    last: Product | None
    source: View  # from one of the first convolution's output rows to the next, or the depthwise one's input rows
    corner: int
    target: View
    residual: View
    storages: tuple[Storage, ...]  # of each convolution
    zero_point: int  # of the rings

    @property
    def callees(self) -> tuple[Routine, ...]:
        return (
            *self.middle.variants,
            *(tile for product in (self.first, self.last) if product for tile in product.tiles),
        )

    def emit(self, fn: Function, arguments: Pointer, item: Int, scratch: Pointer, previous: Int) -> None:
        schedule, shape = self.schedule, self.schedule.chain.middle
        each = [Operands.read(arguments, storage, number) for number, storage in enumerate(self.storages)]
        image, (top, bottom) = item // schedule.strips.parts, schedule.strips.bounds(item % schedule.strips.parts)
        start = each[0]._replace(source=each[0].source + self.corner + image * self.source.image)
        target, residual = each[-1].target + image * self.target.image, each[-1].residual + image * self.residual.image
        end, middle = each[-1]._replace(target=target, residual=residual), each[1 if self.first else 0]
        rings, strip, strip_row = (
            scratch + schedule.rings_start,
            (scratch + schedule.strip_start).to(self.storages[-1].source),
            shape.out_width * schedule.strip_pitch,
        )
        # The first row whose window finds rows already in the rings.
        warm = choose(previous.equals(item - 1), maximum(top, 1), top + 1)
        if self.first:
            with fn.when(warm > top), fn.loop(schedule.slices * schedule.reach) as slot:
                self._clear(fn, rings + slot * schedule.ring_pitch, shape.pad_left * schedule.channels)
                right = rings + slot * schedule.ring_pitch + (shape.pad_left + shape.in_width) * schedule.channels
                self._clear(fn, right, shape.pad_right * schedule.channels)

        with fn.loop(schedule.slices) as part, fn.loop(bottom, top) as y:
            ring, window = rings + part * (schedule.reach * schedule.ring_pitch), y * shape.stride_height
            if self.first:
                held = choose(y < warm, 0, max(0, schedule.reach - shape.stride_height))
                with fn.loop(window + schedule.reach, window + held) as row:
                    self._fill(fn, start, ring + row % schedule.reach * schedule.ring_pitch, row, part)
            with fn.loop(shape.kernel_height) as tap:
                row = window + tap * shape.dilation_height
                if self.first:
                    scratch.words(tap).set_pointer(ring + row % schedule.reach * schedule.ring_pitch)
                else:
                    scratch.words(tap).set_pointer(start.source + row * self.source.row + part * schedule.channels)
            out = strip + (y - top) * strip_row if self.last else end.target + y * self.target.row
            self.middle.call(fn, scratch, middle._replace(target=out, residual=residual + y * self.residual.row), part)
        if self.last:
            self._finish(fn, self.last, end._replace(source=strip + top * -strip_row), top, bottom)

    def _fill(self, fn: Function, at: Operands, slot: Pointer, padded_row: Index, part: Index) -> None:
        """One slice of one row of the depthwise convolution's padded input."""
        assert self.first
        schedule, shape, tiling = self.schedule, self.schedule.chain.middle, self.first.tiling
        pixels, row = slot + shape.pad_left * schedule.channels, padded_row - shape.pad_top
        is_real = choose(row < 0, 0, choose(row < shape.in_height, 1, 0))
        with fn.when(is_real < 1):
            self._clear(fn, pixels, shape.in_width * schedule.channels)
        panels, panel_size = schedule.channels // tiling.width, self.first.block_size
        rows = schedule.rows * shape.stride_height
        with fn.when(is_real > 0), fn.loop(minimum((part + 1) * panels, tiling.panels), part * panels) as panel:
            operands = at._replace(
                source=at.source + row * self.source.row,
                target=pixels + part * -schedule.channels,
                weights=at.weights + panel * panel_size,
            )
            ahead = operands.weights + panels * panel_size + padded_row % rows * (panel_size // rows)
            self.first.multiply(fn, operands, (0, tiling.rows.parts), panel, ahead)

    def _finish(self, fn: Function, last: Product, at: Operands, first_y: Index, stop_y: Index) -> None:
        tiling, panel_size = last.tiling, last.block_size
        with fn.loop(tiling.panels) as panel, fn.loop(stop_y, first_y) as y:
            operands = at._replace(
                source=at.source + y * (tiling.rows.total * self.schedule.strip_pitch),
                target=at.target + y * self.target.row,
                residual=at.residual + y * self.residual.row,
                weights=at.weights + panel * panel_size,
            )
            ahead = operands.weights + panel_size + (y - first_y) * (panel_size // self.schedule.rows)
            last.multiply(fn, operands, (0, tiling.rows.parts), panel, ahead)

    def _clear(self, fn: Function, start: Pointer, floats: Index) -> None:
        with fn.loop(floats // fn.lanes) as vector:
            (start + vector * fn.lanes).store(fn.splat(self.zero_point))
