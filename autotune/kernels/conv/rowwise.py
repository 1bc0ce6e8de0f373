"""Direct convolution for so few channels that they cannot fill a vector, as in an image filter.

Vectors run along a row of outputs instead, across its pixels. Each lane is one channel of one pixel.
All its tensors are float32.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.core.arrays import Floats
from autotune.core.conv_shape import ConvShape
from autotune.core.dtypes import FLOAT32, DType
from autotune.core.extents import is_fixed, minimum, typical
from autotune.jit.function import Function, Kernel
from autotune.jit.target import Target
from autotune.jit.values import Index, Int, Pointer, Vector
from autotune.kernels.algorithm import Packing, Schedule, Work
from autotune.kernels.layer import Layer, Operands, Storage
from autotune.kernels.layout import Split, Step, ceil_div, round_up
from autotune.kernels.offsets import NO_TABLE

_MOST_PAIRS = 3  # of an input channel and an output channel that it feeds
_MOST_STEP = 4  # floats from one window to the next. Further apart, gathering them costs more than it saves
_SUMS = 6  # vectors that are summed side by side, so that none waits for its own last result
_WIDEST_LOAD = 8  # vectors that one is shuffled from
_SEGMENT_PIXELS = 3072  # of a row, in an item. A multiple of every block's
_PRODUCTS_AN_ITEM = 2**17


def applies(shape: ConvShape, dtype: DType) -> bool:
    is_narrow = shape.group_inputs * shape.out_channels <= _MOST_PAIRS
    return dtype == FLOAT32 and is_narrow and shape.taps > 1 and shape.stride_width * shape.in_channels <= _MOST_STEP


def schedule(shape: ConvShape, threads: int, target: Target) -> "RowwiseSchedule":
    segments = shape.batch * shape.out_height * ceil_div(shape.out_width, _SEGMENT_PIXELS)
    products = min(typical(shape.out_width), _SEGMENT_PIXELS) * shape.weight_count
    return RowwiseSchedule(
        shape, Split.by(segments, ceil_div(_PRODUCTS_AN_ITEM, max(products, 1)), threads), target.lanes
    )


@dataclass(frozen=True)
class RowPacking(Packing):
    """Weights as `[kernel row][kernel column][input of a group][pixel][output]`, the same for a vector's pixels."""

    shape: tuple[int, int, int, int]
    lanes: int

    @property
    def count(self) -> int:
        return int(np.prod(self.shape)) * self.lanes

    def pack(self, weights: Floats, packed: Floats) -> None:
        by_tap = weights.transpose(2, 3, 1, 0)
        packed.reshape(*by_tap.shape[:3], self.lanes, -1)[:] = by_tap[:, :, :, None]


def _picked(at: Pointer, offsets: Sequence[int]) -> Vector:
    """The floats at `offsets`, in a vector. It reads nothing before the first of them or past the last."""
    if not is_fixed(*offsets):
        return at.gather(offsets, at.fn.lanes)
    lanes, first = at.fn.lanes, min(offsets)
    span = max(offsets) - first + 1
    if span > _WIDEST_LOAD * lanes:
        return at.gather(offsets, lanes)
    places = [offset - first for offset in offsets]
    return (at + first).load(round_up(span, lanes), span).shuffle([*places, *[0] * (lanes - len(places))])


@dataclass(frozen=True)
class RowwiseKernel(Kernel):
    """An item is some segments of rows."""

    layer: Layer
    bands: Split

    def emit(self, fn: Function, arguments: Pointer, item: Int, scratch: Pointer) -> None:
        shape, at = self.layer.shape, Operands.read(arguments, Storage())
        segments = ceil_div(shape.out_width, _SEGMENT_PIXELS)
        block = _SUMS // shape.out_channels * fn.lanes
        first, stop = self.bands.bounds(item)
        with fn.loop(stop, first) as index:
            row, start = index // segments, index % segments * _SEGMENT_PIXELS
            image, y = row // shape.out_height, row % shape.out_height
            whole = shape.out_width // block
            with fn.loop(minimum((start + _SEGMENT_PIXELS) // block, whole), start // block) as number:
                self._block(fn, at, (image, y, number * block), block)
            with fn.when(start + _SEGMENT_PIXELS > shape.out_width - 1):
                for x, pixels in fn.tails(shape.out_width, block):
                    self._block(fn, at, (image, y, x), pixels)

    def _block(self, fn: Function, at: Operands, place: tuple[Index, Index, Index], pixels: int) -> None:
        layer, shape = self.layer, self.layer.shape
        outputs = [(pixel, channel) for pixel in range(pixels) for channel in range(shape.out_channels)]
        vectors = [outputs[start : start + fn.lanes] for start in range(0, len(outputs), fn.lanes)]
        sums = [fn.register(_picked(at.constants, [channel for _, channel in lanes])) for lanes in vectors]
        corner = at.source + layer.corner + layer.windows.offset(*place)
        with fn.loop(shape.kernel_height) as y, fn.loop(shape.kernel_width) as x:
            inputs = corner + layer.source.offset(0, y * shape.dilation_height, x * shape.dilation_width)
            weights = at.weights + (y * shape.kernel_width + x) * (shape.group_inputs * shape.out_channels * fn.lanes)
            for term in range(shape.group_inputs):
                for number, (lanes, total) in enumerate(zip(vectors, sums, strict=True)):
                    offsets = [
                        pixel * layer.windows.pixel + channel // shape.group_outputs * shape.group_inputs + term
                        for pixel, channel in lanes
                    ]
                    weight = weights + (term * shape.out_channels + number % shape.out_channels) * fn.lanes
                    total.add_product(_picked(inputs, offsets), weight.load(fn.lanes))
        # Every residual is read before any result is stored, since the result may lie on top of it.
        results = [self._finished(at, place, lanes, total.value) for lanes, total in zip(vectors, sums, strict=True)]
        for lanes, value in zip(vectors, results, strict=True):
            self._store(at.target + layer.target.offset(*place), lanes, value)

    def _finished(
        self, at: Operands, place: tuple[Index, Index, Index], lanes: Sequence[tuple[int, int]], total: Vector
    ) -> Vector:
        epilogue, residual = self.layer.epilogue, self.layer.residual

        def load(number: int) -> Vector:
            if number == 0:
                return total
            if number == 1 and residual:
                offsets = [pixel * residual.pixel + channel for pixel, channel in lanes]
                return _picked(at.residual + residual.offset(*place), offsets)
            return _picked(at.constants + (number - 1) * epilogue.constants_pitch, [channel for _, channel in lanes])

        return epilogue.expr.emit(total.fn, load)

    def _store(self, target: Pointer, lanes: Sequence[tuple[int, int]], value: Vector) -> None:
        offsets = [pixel * self.layer.target.pixel + channel for pixel, channel in lanes]
        if self.layer.target.pixel == self.layer.shape.out_channels:
            (target + offsets[0]).store(value, len(lanes))
            return
        for lane, offset in enumerate(offsets):
            (target + offset).store(value.shuffle([lane]))


@dataclass(frozen=True)
class RowwiseSchedule(Schedule):
    shape: ConvShape
    bands: Split
    lanes: int

    @property
    def packings(self) -> tuple[RowPacking]:
        return (RowPacking(self.shape.weight_shape, self.lanes),)

    def steps(self, layers: Sequence[Layer]) -> list[Step]:
        [layer] = layers
        return [Step(RowwiseKernel(layer, self.bands), self.bands.parts, (NO_TABLE,))]

    def work(self) -> Work:
        shape = self.shape
        vectors = shape.batch * shape.out_height * ceil_div(shape.out_width * shape.out_channels, self.lanes)
        return Work(
            fmas=vectors * shape.depth,
            fma_slots=vectors * shape.depth,
            loads=vectors * shape.depth * shape.stride_width,
            stores=vectors,
            calls=ceil_div(vectors, _SUMS),
            weight_bytes=self.packings[0].bytes,
            tile_rows=_SUMS,
            items=self.bands.parts,
            largest_item=self.bands.unevenness,
        )
