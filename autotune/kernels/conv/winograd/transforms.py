"""One tile's way into Winograd's domain and back, and the weights'. Vectors run over channels.

A tile at the edge overhangs the image. In place of inputs that no real output needs, it reads the last
that one does, so it touches nothing outside the convolution's own padding, and no stale value gets in.

With whole matrices, bytes are transformed in int16 and their products are summed and transformed back in int32. Those
sums may wrap. The result is then the true one times the matrices' divisor, modulo 2**32. Multiplying by the inverse of
the divisor's odd part and shifting out the rest leaves the true one, provided that it fits the bits that are left.

Words are transformed in float32, both ways. Only the products are of integers: the transformed inputs are rounded, and
saturate at a `limit`, and each plane's weights for each output channel are rounded to a step of their own.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.core.arrays import Array
from autotune.core.dtypes import FLOAT32, INT16, INT32, DType
from autotune.core.extents import minimum
from autotune.jit import integers
from autotune.jit.function import Function, Routine
from autotune.jit.values import Index, Int, Pointer, Vector
from autotune.kernels.algorithm import Packing
from autotune.kernels.conv.winograd.matrices import Transform1d, apply
from autotune.kernels.gemm.dots import Dot, word_steps
from autotune.kernels.gemm.runs import Runs
from autotune.kernels.layer import Epilogue, Output
from autotune.kernels.layout import LINE, ceil_div, per_line, round_up

_CHANNELS = 2 * LINE  # transformed together, so that the half-way values stay in L1


def scale_pitch(channels: int) -> int:
    """From one plane's steps to the next one's."""
    return round_up(channels, LINE)


@dataclass(frozen=True)
class WinogradPacking(Packing):
    """Transformed weights as `[panel][plane][phase][input channel][width]`. With a `limit`, their steps follow."""

    shape: tuple[int, int, int, int]
    vertical: Transform1d
    horizontal: Transform1d
    width: int
    dot: Dot
    phases: tuple[int, int] = 1, 1  # of rows and columns, when they count as further channels
    limit: int = 0

    @property
    def element(self) -> DType:
        return self.dot.weights

    @property
    def _planes(self) -> int:
        return self.vertical.products * self.horizontal.products

    @property
    def _weight_count(self) -> int:
        runs = Runs(math.prod(self.phases) * self.shape[1], group=self.dot.group)
        return ceil_div(self.shape[0], self.width) * self._planes * self.dot.block_size(runs, self.width)

    @property
    def count(self) -> int:
        scales = self._planes * scale_pitch(self.shape[0]) if self.limit else 0
        return self._weight_count + scales * FLOAT32.bytes // self.element.bytes

    def pack(self, weights: Array, packed: Array) -> None:
        if self.phases != (1, 1):
            sizes = self.vertical.taps, self.phases[0], self.horizontal.taps, self.phases[1]
            padded = np.zeros((*self.shape[:2], sizes[0] * sizes[1], sizes[2] * sizes[3]), np.float32)
            padded[..., : self.shape[2], : self.shape[3]] = weights
            by_phase = padded.reshape(*self.shape[:2], *sizes).transpose(0, 3, 5, 1, 2, 4)
            weights = by_phase.reshape(self.shape[0], -1, sizes[0], sizes[2])
        if spare := -weights.shape[1] % self.dot.group:
            weights = np.pad(weights, ((0, 0), (0, spare), (0, 0), (0, 0)))
        outputs, inputs = weights.shape[:2]
        transform = np.kron(self.vertical.weights, self.horizontal.weights).astype(np.float32)
        panels = packed[: self._weight_count].reshape(-1, len(transform), inputs * self.width)
        scales = packed[self._weight_count :].view(np.float32).reshape(len(transform), -1)
        steps, group = inputs // self.dot.group, self.dot.group
        taps = np.zeros((transform.shape[1], steps, self.width, group), np.float32)
        for panel, first in zip(panels, range(0, outputs, self.width), strict=True):
            filters = weights[first : first + self.width].reshape(-1, steps, group, len(taps))
            taps[:, :, : len(filters)] = filters.transpose(3, 1, 0, 2)
            taps[:, :, len(filters) :] = 0
            if self.limit:
                planes = (transform @ taps.reshape(len(taps), -1)).reshape(-1, *taps.shape[1:])
                own = scales[:, first : first + self.width]
                own[:] = self._round(planes, panel)[:, : own.shape[1]]
            else:
                np.matmul(transform, taps.reshape(len(taps), -1), out=panel, casting="unsafe")  # whole ones are exact
        scales[:, outputs:] = 0

    def _round(self, planes: Array, panel: Array) -> Array:
        """Fill a panel from weights as `[plane][step][width][group]`. Gives their steps as `[plane][width]`."""
        sizes = np.abs(planes)
        depth = planes.shape[1] * planes.shape[3]
        steps = word_steps(sizes.max(axis=1).max(axis=2), sizes.sum(axis=1).sum(axis=2), depth, self.limit + 1)
        steps = np.maximum(steps, np.finfo(np.float32).tiny)
        planes /= np.repeat(steps[:, None, :, None], planes.shape[3], axis=3)
        np.rint(planes.reshape(panel.shape), out=panel, casting="unsafe")
        return np.asarray(steps)


def _prefetch(first: Pointer, pixels: int, pitch: int, channels: int) -> None:
    """What the next tile along the row will want: its rows are too short for the hardware to guess."""
    line = per_line(first.element)
    for offset in sorted(
        {(x * pitch + channel) // line for x in range(pixels) for channel in range(0, channels, line)}
    ):
        (first + offset * line).prefetch(2)


@dataclass(frozen=True)
class InputTransform(Routine):
    """`rows` and `columns` count the tile's real outputs. Whole vectors are written to each plane."""

    vertical: Transform1d
    horizontal: Transform1d
    channels: int
    row_pitch: int
    pixel_pitch: int
    plane_pitch: int
    looks_ahead: bool
    source: DType
    element: DType
    limit: int = 0

    def emit(self, fn: Function, source: Pointer, planes: Pointer, scales: Pointer, rows: Int, columns: Int) -> None:
        vertical, horizontal = self.vertical, self.horizontal
        source, lanes = source.to(self.source), fn.lanes * FLOAT32.bytes // self.element.bytes
        planes = planes.to(INT16) if self.limit else planes
        halfway = fn.stack(vertical.span * horizontal.products * _CHANNELS)
        half_row = horizontal.products * _CHANNELS
        last_row = (rows - 1) * vertical.stride + (vertical.taps - 1)
        last_column = (columns - 1) * horizontal.stride + (horizontal.taps - 1)
        offsets = [
            (x if x < horizontal.taps - 1 else minimum(x, last_column)) * self.pixel_pitch
            for x in range(horizontal.span)
        ]
        for first, count in fn.chunks(self.channels, _CHANNELS):
            with fn.loop(vertical.span) as y:
                line = source + minimum(y, last_row) * self.row_pitch + first
                if self.looks_ahead:
                    step = horizontal.outputs * horizontal.stride
                    _prefetch(line + horizontal.span * self.pixel_pitch, step, self.pixel_pitch, count)
                for channel, used in fn.chunks(count, lanes):
                    pixels, out = line + channel, halfway + y * half_row + channel
                    load = functools.partial(self._load, pixels, offsets, lanes, used)
                    for x, value in apply(horizontal.inputs, load):
                        (out + x * _CHANNELS).store(value)
            with fn.loop(horizontal.products) as column, fn.loop(ceil_div(count, lanes)) as vector:
                half = halfway + column * _CHANNELS + vector * lanes
                out = planes + column * self.plane_pitch + first + vector * lanes
                for row, value in apply(vertical.inputs, lambda row: (half + row * half_row).load(lanes)):  # noqa: B023
                    (out + row * horizontal.products * self.plane_pitch).store(self._stored(value))

    def _stored(self, value: Vector) -> Vector:
        if not self.limit:
            return value
        words = integers.saturated(integers.nearest_integers(value), INT16)
        return words if self.limit == np.iinfo(np.int16).max else words.at_least(-self.limit).at_most(self.limit)

    def _load(self, pixels: Pointer, offsets: Sequence[Index], lanes: int, used: int, x: int) -> Vector:
        return (pixels + offsets[x]).load(lanes, used).converted(self.element)


@dataclass(frozen=True)
class OutputTransform(Routine):
    """Transforms `channels` products back, applies the epilogue, and stores the real `rows` and `columns`."""

    vertical: Transform1d
    horizontal: Transform1d
    channels: int
    plane_pitch: int
    target_pitches: tuple[int, int]  # of rows and pixels
    residual_pitches: tuple[int, int]
    fewest_columns: int  # in any tile
    epilogue: Epilogue
    pooled: bool  # then rows and columns count 2×2 blocks, and the epilogue is one that keeps order
    looks_ahead: bool
    sums: DType  # what it computes in
    scale_pitch: int = 0  # if the products are of rounded words

    def emit(
        self,
        fn: Function,
        planes: Pointer,
        target: Pointer,
        residual: Pointer,
        constants: Pointer,
        scales: Pointer,
        rows: Int,
        columns: Int,
    ) -> None:
        vertical, horizontal = self.vertical, self.horizontal
        half_row = horizontal.products * _CHANNELS
        planes, halfway = planes.to(self.sums), fn.stack(vertical.outputs * half_row, self.sums)
        target, residual = self.epilogue.typed(target, residual)
        for first, count in fn.chunks(self.channels, _CHANNELS):
            with fn.loop(horizontal.products) as column, fn.loop(ceil_div(count, fn.lanes)) as vector:
                products = planes + column * self.plane_pitch + first + vector * fn.lanes
                out = halfway + column * _CHANNELS + vector * fn.lanes
                steps = scales + column * self.scale_pitch + first + vector * fn.lanes
                for row, value in apply(vertical.results, functools.partial(self._product, products, steps)):
                    (out + row * half_row).store(value)
            with fn.loop(rows) as y:
                across = horizontal.outputs // (1 + self.pooled)
                for base, (row_pitch, pitch) in (target, self.target_pitches), (residual, self.residual_pitches):
                    if self.looks_ahead and pitch:
                        _prefetch(base + y * row_pitch + first + across * pitch, across, pitch, count)
                for channel, used in fn.chunks(count, fn.lanes):
                    out = target + y * self.target_pitches[0] + first + channel
                    addend = residual + y * self.residual_pitches[0] + first + channel
                    tall = 1 + self.pooled
                    halves = [halfway + (y * tall + row) * half_row + channel for row in range(tall)]
                    self._finish_row(fn, halves, out, addend, constants + first + channel, columns, used)

    def _product(self, products: Pointer, steps: Pointer, row: int) -> Vector:
        """From one row of the planes. The addresses are those in the first."""
        plane, lanes = row * self.horizontal.products, products.fn.lanes
        place = products + plane * self.plane_pitch
        if not self.scale_pitch:
            return place.load(lanes)
        return place.to(INT32).load(lanes).converted(FLOAT32) * (steps + plane * self.scale_pitch).load(lanes)

    def _row(self, fn: Function, half: Pointer) -> Iterator[tuple[int, Vector]]:
        for x, value in apply(self.horizontal.results, lambda x: (half + x * _CHANNELS).load(fn.lanes)):
            yield x, _divided(value, self.vertical.divisor * self.horizontal.divisor)

    def _finish_row(
        self,
        fn: Function,
        halves: list[Pointer],
        out: Pointer,
        addend: Pointer,
        constants: Pointer,
        columns: Int,
        used: int,
    ) -> None:
        bias = self.epilogue.start(constants, self.sums)
        rows = [self._row(fn, half) for half in halves]
        if self.pooled:
            top, bottom = map(dict, rows)
            rows = [((x // 2, top[x].largest(top[x + 1], bottom[x], bottom[x + 1])) for x in range(0, len(top), 2))]
        outputs = (
            Output(
                value + bias,
                out + x * self.target_pitches[1],
                addend + x * self.residual_pitches[1],
                constants,
                used,
                is_wanted=x < self.fewest_columns or columns > x,
            )
            for x, value in rows[0]
        )
        self.epilogue.store(fn, outputs)


def spare_bits(divisor: int) -> int:
    """The bits of an int32 that dividing by `divisor` uses up."""
    return (divisor & -divisor).bit_length() - 1


def _divided(value: Vector, divisor: int) -> Vector:
    shift = spare_bits(divisor)
    if divisor >> shift > 1:
        value *= pow(divisor >> shift, -1, 2**32)
    return value.bits("ashr", shift) if shift else value
