"""Max and average pools, one axis after the other. Windows are clipped, so a border is never read.

A maximum may be of integers.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from autotune.core.conv_shape import ConvShape
from autotune.core.dtypes import FLOAT32, INT64, DType
from autotune.core.extents import minimum, typical
from autotune.jit.function import Function, Kernel, Routine
from autotune.jit.values import Index, Int, Pointer, Vector, choose
from autotune.kernels.layout import LINE, AnyTable, Split, Step, Table, View, ceil_div, per_line, round_up, table_of
from autotune.kernels.ops.reduction import IDENTITY, ReductionKind, combine

_FLOATS_AN_ITEM = 8192
_LINES = 4  # of channels that are pooled together, so that a row of column results stays in L1
_FEW_CHANNELS = 8
_SHORTEST_RUN = 4
_FLAT_VECTORS = 4  # side by side, so that none waits for its own last result


@dataclass(frozen=True)
class PoolRow(Routine):
    """One row of outputs, from the `count` real input rows whose addresses are in `rows`.

    The last address repeats up to the window's height. `scales` has an average's factor for each output.
    """

    kind: ReductionKind
    shape: ConvShape
    source_pitch: int
    target_pitch: int
    element: DType = FLOAT32

    @property
    def _channels(self) -> int:
        return _LINES * per_line(self.element)

    @property
    def _line_pitch(self) -> int:
        channels = self.shape.in_channels
        return channels if self.is_flat else min(self._channels, round_up(channels, per_line(self.element)))

    def _lanes(self, fn: Function) -> int:
        return fn.lanes * FLOAT32.bytes // self.element.bytes

    def _identity(self, fn: Function, lanes: int) -> Vector:
        return fn.splat(IDENTITY[self.kind] if self.element == FLOAT32 else np.iinfo(self.element.numpy).min, lanes)

    @property
    def is_flat(self) -> bool:
        """Whether vectors run along the row, across pixels, since the channels are too few to fill them."""
        return (
            self.element == FLOAT32
            and self.shape.in_channels < _FEW_CHANNELS
            and self.source_pitch == self.shape.in_channels
        )

    @property
    def line_size(self) -> int:
        count = (self.shape.pad_left + self.shape.in_width + self.shape.pad_right) * self._line_pitch
        return round_up(count, LINE) + LINE if self.is_flat else count  # a flat line is read in whole vectors

    def emit(self, fn: Function, rows: Pointer, count: Int, target: Pointer, scales: Pointer, line: Pointer) -> None:
        shape, pitch, lanes = self.shape, self._line_pitch, self._lanes(fn)
        for first, pad in (0, shape.pad_left), (shape.pad_left + shape.in_width, shape.pad_right):
            for start, used in fn.chunks(pad * pitch, lanes):
                (line + first * pitch + start).store(self._identity(fn, lanes), used)
        if self.is_flat:
            self._down_flat(fn, rows, count, line + shape.pad_left * pitch)
            self._across_flat(fn, line, target, scales)
            return
        for first_channel, channels in fn.chunks(shape.in_channels, self._channels):
            self._down(fn, rows, count, line + shape.pad_left * pitch, first_channel, channels)
            self._across(fn, line, target + first_channel, scales, channels)

    def _down(self, fn: Function, rows: Pointer, count: Int, line: Pointer, first: Index, channels: int) -> None:
        # A repeated row does not change a maximum, so a small one needs no loop.
        height, lanes = self.shape.kernel_height, self._lanes(fn)
        held = rows.pointers(height) if self.kind == "max" and height <= 3 else []
        with fn.loop(self.shape.in_width) as x:
            for channel in range(0, channels, lanes):
                offset, used = x * self.source_pitch + first + channel, min(lanes, channels - channel)

                def load(y: Index, offset: Index = offset, used: int = used) -> Vector:
                    return ((held[y] if held and isinstance(y, int) else rows.pointer(y)) + offset).load(lanes, used)

                (line + x * self._line_pitch + channel).store(self._fold(fn, len(held) or count, load))

    def _across(self, fn: Function, line: Pointer, target: Pointer, scales: Pointer, channels: int) -> None:
        shape, pitch, lanes = self.shape, self._line_pitch, self._lanes(fn)
        with fn.loop(shape.out_width) as x:
            for channel in range(0, channels, lanes):

                def load(tap: Index, window: Pointer = line + x * (shape.stride_width * pitch) + channel) -> Vector:
                    return (window + tap * (shape.dilation_width * pitch)).load(lanes)

                value = self._fold(fn, shape.kernel_width, load)
                if self.kind == "sum":
                    value *= (scales + x).broadcast(lanes)
                (target + x * self.target_pitch + channel).store(value, min(lanes, channels - channel))

    def _down_flat(self, fn: Function, rows: Pointer, count: Int, line: Pointer) -> None:
        for start, used in fn.chunks(self.shape.in_width * self.source_pitch, _FLAT_VECTORS * fn.lanes):

            def load(y: Index, start: Index = start, used: int = used) -> Vector:
                return (rows.pointer(y) + start).load(round_up(used, fn.lanes), used)

            height = 1 if self.shape.kernel_height == 1 else count
            (line + start).store(self._fold(fn, height, load, round_up(used, fn.lanes)), used)

    def _across_flat(self, fn: Function, line: Pointer, target: Pointer, scales: Pointer) -> None:
        """Windows start at every float of a stretch, and those that the stride wants are picked from them."""
        shape, channels = self.shape, self.shape.in_channels
        step = shape.stride_width * channels
        taps = self._shortened_taps(fn, line)
        most = max(1, _FLAT_VECTORS * fn.lanes // step) if self.target_pitch == channels else 1
        for x, pixels in fn.chunks(shape.out_width, most):
            lanes = round_up((pixels - 1) * step + channels, fn.lanes)

            def load(tap: Index, window: Pointer = line + x * step, lanes: int = lanes) -> Vector:
                place: Index = minimum(tap * taps.step, taps.stop - 1)
                return (window + place * (shape.dilation_width * channels)).load(lanes)

            wanted = [pixel * step + channel for pixel in range(pixels) for channel in range(channels)]
            value = self._fold(fn, ceil_div(taps.stop - 1, taps.step) + 1, load, lanes).shuffle(wanted)
            if self.kind == "sum":
                value *= (scales + x).load(pixels).shuffle([place // step for place in wanted])
            (target + x * self.target_pitch).store(value)

    def _shortened_taps(self, fn: Function, line: Pointer) -> range:
        """For a wide maximum, make each pixel of the line that of a short run from it on. Gives the taps left to read.

        The last of them is `stop - 1`, whatever the step.
        """
        shape = self.shape
        run, step = math.isqrt(shape.kernel_width), shape.dilation_width * shape.in_channels
        if self.kind != "max" or run < _SHORTEST_RUN or shape.stride_width > run:
            return range(shape.kernel_width)
        floats = (shape.pad_left + shape.in_width + shape.pad_right) * shape.in_channels - (run - 1) * step
        for start, used in fn.chunks(floats, _FLAT_VECTORS * fn.lanes):

            def load(tap: Index, start: Index = start, used: int = used) -> Vector:
                return (line + start + tap * step).load(round_up(used, fn.lanes))

            (line + start).store(self._fold(fn, run, load, round_up(used, fn.lanes)), used)
        return range(0, shape.kernel_width - run + 1, run)

    def _fold(self, fn: Function, count: Index, load: Callable[[Index], Vector], lanes: int | None = None) -> Vector:
        if isinstance(count, int) and count <= 5:
            return combine(self.kind, [load(index) for index in range(count)])
        total = fn.register(self._identity(fn, lanes or self._lanes(fn)))
        with fn.loop(count) as index:
            total.set(combine(self.kind, [total.value, load(index)]))
        return total.value


def _real_rows(shape: ConvShape) -> Table:
    """For each output row: the first input row under it that is no padding, and how many there are."""
    tops, step = np.arange(shape.out_height) * shape.stride_height - shape.pad_top, shape.dilation_height
    firsts = np.where(tops >= 0, tops, tops % step)
    stops = np.minimum(shape.in_height, tops + shape.kernel_height * step)
    return np.stack([firsts, (stops - firsts + step - 1) // step], axis=1).astype(np.int32)


@dataclass(frozen=True)
class PoolKernel(Kernel):
    row: PoolRow
    source: View
    target: View
    bands: Split
    element: DType

    @property
    def callees(self) -> tuple[Routine, ...]:
        return (self.row,)

    def emit(self, fn: Function, arguments: Pointer, item: Int, scratch: Pointer) -> None:
        shape, (target, source, windows, scales) = self.row.shape, arguments.pointers(4)
        rows, (first, stop) = scratch + self.row.line_size, self.bands.bounds(item)
        with fn.loop(stop, first) as index:
            image, y = index // shape.out_height, index % shape.out_height
            top, count = windows.int32(y * 2), windows.int32(y * 2 + 1)
            with fn.loop(shape.kernel_height) as tap:
                row = top + choose(count > tap, tap, count - 1) * shape.dilation_height
                rows.words(tap).set_pointer(source + image * self.source.image + row * self.source.row)
            result = target + image * self.target.image + y * self.target.row
            fn.call(self.row, rows, count, result, scales + y * shape.out_width, scratch)


def pool_step(
    kind: ReductionKind, shape: ConvShape, scales: AnyTable, source: View, target: View, threads: int, element: DType
) -> Step:
    """The operands are the target and the source. Every window must cover a real row."""
    row = PoolRow(kind, shape, source.pixel, target.pixel, element)
    rows_an_item = max(1, _FLOATS_AN_ITEM // max(typical(shape.in_width * shape.in_channels), 1))
    bands = Split.by(shape.batch * shape.out_height, rows_an_item, threads)
    scratch_bytes = row.line_size * element.bytes + shape.kernel_height * INT64.bytes
    return Step(
        PoolKernel(row, source, target, bands, element),
        bands.parts,
        (table_of(_real_rows, shape), scales),
        scratch_bytes,
    )
