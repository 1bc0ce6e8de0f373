"""Direct convolution for groups narrower than a vector, depthwise above all. Each lane keeps to its own input.

With n channels in and out of each group, a lane's input is multiplied by n weights into n sums. The sums
are turned within their groups and added only at the end, so the inner loop needs no shuffle.

Integers are summed in float32 too, where each sum of bytes is exact. Without a second channel to pair it with, an
integer product takes more instructions than an FMA. Only a very large window is summed in int32.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from autotune.core.arrays import Array
from autotune.core.conv_shape import ConvShape
from autotune.core.dtypes import FLOAT32, INT32, INT64, DType
from autotune.core.extents import Size
from autotune.core.problem import Params
from autotune.jit.function import Function, Kernel, Register, Routine
from autotune.jit.target import Target
from autotune.jit.values import Index, Int, Pointer, Vector
from autotune.kernels import knobs
from autotune.kernels.algorithm import Packing, Schedule, Work
from autotune.kernels.layer import Epilogue, Layer, Operands, Output, Storage
from autotune.kernels.layout import LINE, Split, Step, ceil_div, round_up
from autotune.kernels.offsets import NO_TABLE

KNOBS = {"pixels": knobs.WholeRange(1, 28), "rows": knobs.SIZE, "channels": knobs.SIZE}
EXACT_FLOAT_DEPTH = 256  # so many products of two bytes stay below 2**24
_TAPS_HELD = 5  # weights of one kernel row that stay in registers together


def applies(shape: ConvShape, target: Target) -> bool:
    fits = shape.group_outputs < target.lanes and target.lanes % shape.group_outputs == 0
    return shape.groups > 1 and fits and shape.group_inputs in (1, shape.group_outputs)


def sum_type(shape: ConvShape, dtype: DType) -> DType:
    return FLOAT32 if dtype == FLOAT32 or shape.depth <= EXACT_FLOAT_DEPTH else INT32


def _most_pixels(shape: ConvShape, target: Target) -> int:
    if shape.group_inputs == 1:
        return target.registers - min(shape.kernel_width, _TAPS_HELD) - 1
    return (target.registers - 1) // (shape.group_inputs + 1)


def fitted_pixels(shape: ConvShape, pixels: int, target: Target) -> int:
    return Split.by(shape.out_width, min(pixels, _most_pixels(shape, target))).most


def default_pixels(shape: ConvShape, target: Target) -> int:
    return min(8, _most_pixels(shape, target))


def defaults(shape: ConvShape, target: Target) -> dict[str, int | str]:
    # The rows under a window should stay in L1 from one row of outputs to the next.
    reach = (shape.kernel_height - 1) * shape.dilation_height + 1
    channels = 6144 // (reach * shape.in_width)
    split = "pixels" if shape.batch * shape.out_height > 2 * reach + 2 else "channels"
    if channels < 64:
        return {"pixels": default_pixels(shape, target), "channels": 0, "rows": 2, "split": split}
    return {"pixels": default_pixels(shape, target), "channels": channels, "rows": 16, "split": split}


def schedule(shape: ConvShape, dtype: DType, params: Params, threads: int, target: Target) -> "LanewiseSchedule":
    lines = Split.by(ceil_div(shape.out_channels, LINE), ceil_div(int(params["channels"]), LINE))
    rows = Split.by(shape.batch * shape.out_height, int(params["rows"]))
    if params["split"] == "channels":
        lines = Split.by(lines.total, lines.size, threads)
    slices = ceil_div(lines.total, lines.size)
    rows = Split.by(rows.total, rows.most, threads if params["split"] == "pixels" else ceil_div(threads, slices))
    pixels_outer = params["split"] == "pixels" or slices == 1
    pixels = fitted_pixels(shape, int(params["pixels"]), target)
    return LanewiseSchedule(shape, dtype, pixels, lines.size * LINE, rows, pixels_outer, target.lanes)


@dataclass(frozen=True)
class LanePacking(Packing):
    """Weights as `[vector][tap][turn][lane]`. At turn t, a lane feeds the output t places on in its group."""

    shape: tuple[int, int, int, int]
    lanes: int
    sums: DType

    @property
    def element(self) -> DType:
        return self.sums

    @property
    def count(self) -> int:
        return round_up(self.shape[0], self.lanes) * self.shape[1] * self.shape[2] * self.shape[3]

    def pack(self, weights: Array, packed: Array) -> None:
        (channels, turns), weights = self.shape[:2], self.rounded(weights)
        channel, turn = np.ogrid[:channels, :turns]
        padded = np.zeros((round_up(channels, self.lanes), *self.shape[1:]), packed.dtype)
        padded[:channels] = weights[channel - channel % turns + (channel + turn) % turns, channel % turns]
        by_vector = padded.reshape(-1, self.lanes, turns, self.shape[2] * self.shape[3])
        packed[:] = by_vector.transpose(0, 3, 2, 1).ravel()


@dataclass(frozen=True)
class LanewiseRow(Routine):
    """One row of outputs. `rows` holds the address of each input row under it, at its left border."""

    shape: ConvShape  # of one window
    width: Size
    pixels: int
    source_pitch: int
    target_pitch: int
    residual_pitch: int
    epilogue: Epilogue
    storage: Storage  # its weights have the type of its sums

    def emit(
        self, fn: Function, rows: Pointer, weights: Pointer, target: Pointer, residual: Pointer, constants: Pointer
    ) -> None:
        shape, storage = self.shape, self.storage
        weights, (target, residual) = weights.to(storage.weights), self.epilogue.typed(target, residual)
        zero = fn.splat(0, element=storage.weights)
        for x, pixels in fn.chunks(self.width, self.pixels):
            for channel, used in fn.chunks(shape.out_channels, fn.lanes):
                firsts = [self.epilogue.start(constants + channel, storage.weights), *[zero] * (shape.group_inputs - 1)]
                sums = [[fn.register(first) for first in firsts] for _ in range(pixels)]
                corner = x * (shape.stride_width * self.source_pitch) + channel // self._copies
                for y in self._kernel_rows(fn):
                    for first, taps in fn.chunks(shape.kernel_width, _TAPS_HELD):
                        inputs = (
                            rows.pointer(y).to(storage.source)
                            + corner
                            + first * (shape.dilation_width * self.source_pitch)
                        )
                        tap = y * shape.kernel_width + first
                        block = weights + channel * shape.depth + tap * (shape.group_inputs * fn.lanes)
                        (self._slide if shape.group_inputs == 1 else self._turn)(inputs, block, taps, sums, used)
                        fn.settle(total for totals in sums for total in totals)
                result, addend = target + x * self.target_pitch + channel, residual + x * self.residual_pitch + channel
                outputs = (
                    Output(
                        _gathered(totals),
                        result + pixel * self.target_pitch,
                        addend + pixel * self.residual_pitch,
                        constants + channel,
                        used,
                    )
                    for pixel, totals in enumerate(sums)
                )
                self.epilogue.store(fn, outputs)

    @property
    def _copies(self) -> int:
        """Lanes that read the same input: a depthwise convolution's multiplier."""
        return self.shape.group_outputs // self.shape.group_inputs

    def _kernel_rows(self, fn: Function) -> Iterator[Index]:
        if self.shape.depth <= 9:
            yield from range(self.shape.kernel_height)
        else:
            with fn.loop(self.shape.kernel_height) as y:
                yield y

    def _load(self, inputs: Pointer, column: int, used: int) -> Vector:
        lanes, copies = inputs.fn.lanes, self._copies
        value = (inputs + column * self.source_pitch).load(lanes, used // copies)
        value = value if value.element == FLOAT32 else value.converted(INT32)
        value = value.converted(self.storage.weights)
        return value if copies == 1 else value.shuffle([lane // copies for lane in range(lanes)])

    def _slide(self, inputs: Pointer, block: Pointer, taps: int, sums: Sequence[Sequence[Register]], used: int) -> None:
        """Hold the weights, and load each input once for all the pixels whose windows cover it."""
        lanes = inputs.fn.lanes
        weights = [(block + tap * lanes).load(lanes) for tap in range(taps)]
        readers: dict[int, list[tuple[Register, Vector]]] = {}
        for pixel, [total] in enumerate(sums):
            for tap, weight in enumerate(weights):
                column = pixel * self.shape.stride_width + tap * self.shape.dilation_width
                readers.setdefault(column, []).append((total, weight))
        for column in sorted(readers):
            value = self._load(inputs, column, used)
            for total, weight in readers[column]:
                total.add_product(value, weight)

    def _turn(self, inputs: Pointer, block: Pointer, taps: int, sums: Sequence[Sequence[Register]], used: int) -> None:
        """Hold the inputs, and load each weight once for all the pixels."""
        shape, lanes = self.shape, inputs.fn.lanes
        for tap in range(taps):
            columns = (pixel * shape.stride_width + tap * shape.dilation_width for pixel in range(len(sums)))
            values = [self._load(inputs, column, used) for column in columns]
            for turn in range(shape.group_inputs):
                weight = (block + (tap * shape.group_inputs + turn) * lanes).load(lanes)
                for value, totals in zip(values, sums, strict=True):
                    totals[turn].add_product(value, weight)


def _gathered(totals: Sequence[Register]) -> Vector:
    result, turns = totals[0].value, len(totals)
    for turn in range(1, turns):
        lanes = [lane - lane % turns + (lane - turn) % turns for lane in range(result.lanes)]
        result += totals[turn].value.shuffle(lanes)
    return result


@dataclass(frozen=True)
class LanewiseRows:
    """A row's code for a slice of `channels` outputs, then for the last slice if that is narrower."""

    variants: tuple[LanewiseRow, ...]
    channels: int
    slices: int

    @classmethod
    def of(cls, layer: Layer, sums: DType, pixels: int, channels: int, pitches: tuple[int, int, int]) -> "LanewiseRows":
        shape, variants = layer.shape, []
        window = shape.window
        for count in dict.fromkeys((min(channels, shape.out_channels), (shape.out_channels - 1) % channels + 1)):
            groups = count // shape.group_outputs
            narrow = replace(window, in_channels=groups * shape.group_inputs, out_channels=count, groups=groups)
            variants.append(LanewiseRow(narrow, shape.out_width, pixels, *pitches, layer.epilogue, layer.storage(sums)))
        return cls(tuple(variants), channels, ceil_div(shape.out_channels, channels))

    def call(self, fn: Function, rows: Pointer, at: Operands, part: Index) -> None:
        """`rows` point into slice number `part`. The other operands are at channel 0."""
        first = part * self.channels
        weights = at.weights + first * self.variants[0].shape.depth
        for index, row in enumerate(self.variants):
            with fn.when(len(self.variants) == 1 or (part > self.slices - 2 if index else part < self.slices - 1)):
                fn.call(row, rows, weights, at.target + first, at.residual + first, at.constants + first)


@dataclass(frozen=True)
class LanewiseKernel(Kernel):
    layer: Layer
    rows: LanewiseRows
    bands: Split
    pixels_outer: bool

    @property
    def callees(self) -> tuple[Routine, ...]:
        return self.rows.variants

    def emit(self, fn: Function, arguments: Pointer, item: Int, scratch: Pointer) -> None:
        layer, shape = self.layer, self.layer.shape
        at = Operands.read(arguments, self.rows.variants[0].storage)
        if self.pixels_outer:
            band, part = item // self.rows.slices, item % self.rows.slices
        else:
            band, part = item % self.bands.parts, item // self.bands.parts
        first, stop = self.bands.bounds(band)
        inputs = at.source + layer.corner + part * (self.rows.channels // shape.group_outputs * shape.group_inputs)
        with fn.loop(stop, first) as index:
            image, y = index // shape.out_height, index % shape.out_height
            source, target, residual = (
                base + image * view.image + y * view.row
                for base, view in (
                    (inputs, layer.windows),
                    (at.target, layer.target),
                    (at.residual, layer.residual or layer.target),
                )
            )
            with fn.loop(shape.kernel_height) as tap:
                scratch.words(tap).set_pointer(source + tap * (shape.dilation_height * layer.source.row))
            self.rows.call(fn, scratch, at._replace(target=target, residual=residual), part)


def row_work(shape: ConvShape, pixels: int, slices: int, lanes: int) -> Work:
    vectors = ceil_div(shape.out_channels, lanes)
    tiles = shape.batch * shape.out_height * ceil_div(shape.out_width, pixels) * vectors
    columns = min(pixels * shape.kernel_width, (pixels - 1) * shape.stride_width + shape.kernel_width)
    return Work(
        fmas=shape.pixels * vectors * shape.depth,
        fma_slots=tiles * shape.depth * max(pixels, 8 // shape.group_inputs),
        loads=tiles * (shape.depth + shape.kernel_height * columns),
        stores=shape.pixels * vectors,
        calls=shape.batch * shape.out_height * slices,
        moves=tiles * shape.kernel_height * columns,  # inputs are not reused from registers, and often miss L1
        weight_bytes=4 * vectors * lanes * shape.depth,
        tile_rows=pixels,
        tile_vectors=shape.group_inputs,
        lane_pixels=pixels,
    )


@dataclass(frozen=True)
class LanewiseSchedule(Schedule):
    shape: ConvShape
    dtype: DType
    pixels: int
    channels: int  # in a slice
    bands: Split
    pixels_outer: bool
    lanes: int

    @property
    def packings(self) -> tuple[LanePacking]:
        return (LanePacking(self.shape.weight_shape, self.lanes, sum_type(self.shape, self.dtype)),)

    def steps(self, layers: Sequence[Layer]) -> list[Step]:
        [layer] = layers
        pitches = layer.source.pixel, layer.target.pixel, layer.residual.pixel if layer.residual else 0
        rows = LanewiseRows.of(layer, sum_type(self.shape, self.dtype), self.pixels, self.channels, pitches)
        kernel, items = LanewiseKernel(layer, rows, self.bands, self.pixels_outer), self.bands.parts * rows.slices
        return [Step(kernel, items, (NO_TABLE,), self.shape.kernel_height * INT64.bytes)]

    def work(self) -> Work:
        shape, slices = self.shape, ceil_div(self.shape.out_channels, self.channels)
        work = row_work(shape, self.pixels, slices, self.lanes)
        return work._replace(
            moves=work.moves * (1 if self.dtype == FLOAT32 else 2),  # an integer is widened and converted
            inner_bytes=self.dtype.bytes * shape.kernel_height * shape.in_width * self.channels,
            block_bytes=self.dtype.bytes * self.bands.size * shape.stride_height * shape.in_width * self.channels,
            tiles_per_panel=self.bands.size,
            panels_per_pass=slices,
            items=self.bands.parts * slices,
            largest_item=self.bands.unevenness * self.channels * slices / round_up(shape.out_channels, LINE),
            pixels_outer=self.pixels_outer,
        )
