"""Direct convolution for groups narrower than a vector, depthwise above all. Each lane keeps to its own input.

With n channels in and out of each group, a lane's input is multiplied by n weights into n sums. The sums
are turned within their groups and added only at the end, so the inner loop needs no shuffle.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.jit.function import Function, Register, Routine
from autotune.jit.target import Target
from autotune.jit.values import Index, Int, Pointer, Vector
from autotune.kernels import knobs
from autotune.kernels.algorithm import Work
from autotune.kernels.layer import Epilogue, Layer, Operands
from autotune.kernels.layout import Floats, Split, Step, ceil_div, round_up
from autotune.problem import ConvShape, Params

KNOBS = {"pixels": knobs.Count(1, 28), "rows": knobs.SIZE}
_TAPS_HELD = 5  # weights of one kernel row that stay in registers together


def applies(shape: ConvShape, target: Target) -> bool:
    fits = shape.group_outputs < target.lanes and target.lanes % shape.group_outputs == 0
    return shape.groups > 1 and fits and shape.group_inputs in (1, shape.group_outputs)


def _most_pixels(shape: ConvShape, target: Target) -> int:
    if shape.group_inputs == 1:
        return target.registers - min(shape.kernel_width, _TAPS_HELD) - 1
    return (target.registers - 1) // (shape.group_inputs + 1)


def defaults(shape: ConvShape, target: Target) -> dict[str, int | str]:
    return {"pixels": min(8, _most_pixels(shape, target)), "rows": 2}


def schedule(shape: ConvShape, params: Params, threads: int, target: Target) -> "LanewiseSchedule":
    pixels = Split.by(shape.out_width, min(int(params["pixels"]), _most_pixels(shape, target))).size
    bands = Split.by(shape.batch * shape.out_height, int(params["rows"]), threads)
    return LanewiseSchedule(shape, pixels, bands, target.lanes)


@dataclass(frozen=True)
class LanePacking:
    """Weights as `[vector][tap][turn][lane]`. At turn t, a lane feeds the output t places on in its group."""

    shape: tuple[int, int, int, int]
    lanes: int

    @property
    def floats(self) -> int:
        return round_up(self.shape[0], self.lanes) * self.shape[1] * self.shape[2] * self.shape[3]

    def pack(self, weights: Floats, packed: Floats) -> None:
        channels, turns = self.shape[:2]
        channel, turn = np.ogrid[:channels, :turns]
        padded = np.zeros((round_up(channels, self.lanes), *self.shape[1:]), np.float32)
        padded[:channels] = weights[channel - channel % turns + (channel + turn) % turns, channel % turns]
        by_vector = padded.reshape(-1, self.lanes, turns, self.shape[2] * self.shape[3])
        packed[:] = by_vector.transpose(0, 3, 2, 1).ravel()


@dataclass(frozen=True)
class LanewiseRow(Routine):
    """One row of outputs. `rows` holds the address of each input row under it, at its left border."""

    shape: ConvShape
    pixels: int
    source_pitch: int
    target_pitch: int
    residual_pitch: int
    epilogue: Epilogue

    def emit(
        self, fn: Function, rows: Pointer, weights: Pointer, target: Pointer, residual: Pointer, constants: Pointer
    ) -> None:
        shape = self.shape
        for x, pixels in fn.chunks(shape.out_width, self.pixels):
            for channel, used in fn.chunks(shape.out_channels, fn.lanes):
                firsts = [(constants + channel).load(fn.lanes), *[fn.splat(0.0)] * (shape.group_inputs - 1)]
                sums = [[fn.register(first) for first in firsts] for _ in range(pixels)]
                corner = x * (shape.stride_width * self.source_pitch) + channel // self._copies
                for y in self._kernel_rows(fn):
                    for first, taps in fn.chunks(shape.kernel_width, _TAPS_HELD):
                        inputs = rows.pointer(y) + corner + first * (shape.dilation_width * self.source_pitch)
                        tap = y * shape.kernel_width + first
                        block = weights + channel * shape.depth + tap * (shape.group_inputs * fn.lanes)
                        (self._slide if shape.group_inputs == 1 else self._turn)(inputs, block, taps, sums, used)
                result, addend = target + x * self.target_pitch + channel, residual + x * self.residual_pitch + channel
                for pixel, totals in enumerate(sums):
                    value = self.epilogue.emit(
                        fn, _gathered(totals), addend + pixel * self.residual_pitch, constants + channel, used
                    )
                    (result + pixel * self.target_pitch).store(value, used)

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
class LanewiseKernel(Routine):
    layer: Layer
    row: LanewiseRow
    bands: Split

    @property
    def callees(self) -> tuple[Routine, ...]:
        return (self.row,)

    def emit(self, fn: Function, arguments: Pointer, item: Int, scratch: Pointer) -> None:
        layer, shape, at = self.layer, self.layer.shape, Operands.read(arguments)
        first, stop = self.bands.bounds(item)
        with fn.loop(stop, first) as index:
            image, y = index // shape.out_height, index % shape.out_height
            source, target, residual = (
                base + image * view.image + y * view.row
                for base, view in (
                    (at.source + layer.corner, layer.windows),
                    (at.target, layer.target),
                    (at.residual, layer.residual or layer.target),
                )
            )
            with fn.loop(shape.kernel_height) as tap:
                scratch.words(tap).set_pointer(source + tap * (shape.dilation_height * layer.source.row))
            fn.call(self.row, scratch, at.weights, target, residual, at.constants)


@dataclass(frozen=True)
class LanewiseSchedule:
    shape: ConvShape
    pixels: int
    bands: Split
    lanes: int

    @property
    def packing(self) -> LanePacking:
        return LanePacking(self.shape.weight_shape, self.lanes)

    def steps(self, layer: Layer) -> list[Step]:
        pitches = layer.source.pixel, layer.target.pixel, layer.residual.pixel if layer.residual else 0
        kernel = LanewiseKernel(layer, LanewiseRow(self.shape, self.pixels, *pitches, layer.epilogue), self.bands)
        return [Step(kernel, self.bands.parts, (np.zeros(0, np.int32),), scratch=2 * self.shape.kernel_height)]

    def work(self) -> Work:
        shape, vectors = self.shape, ceil_div(self.shape.out_channels, self.lanes)
        tiles = self.bands.total * ceil_div(shape.out_width, self.pixels) * vectors
        columns = min(self.pixels * shape.kernel_width, (self.pixels - 1) * shape.stride_width + shape.kernel_width)
        return Work(
            fmas=shape.pixels * vectors * shape.depth,
            fma_slots=tiles * shape.depth * max(self.pixels, 8 // shape.group_inputs),
            loads=tiles * (shape.depth + shape.kernel_height * columns),
            stores=shape.pixels * vectors,
            calls=self.bands.total,
            weight_bytes=4 * self.packing.floats,
            inner_bytes=4 * shape.kernel_height * columns * shape.in_channels,
            block_bytes=4 * shape.kernel_height * shape.in_width * shape.in_channels,
            tile_rows=self.pixels,
            tile_vectors=shape.group_inputs,
            items=self.bands.parts,
        )
