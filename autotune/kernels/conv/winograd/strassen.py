"""Strassen's method for 1×1 kernels, which have no overlap for minimal filtering to use.

Two adjacent pixels, the two halves of the input channels and the two halves of the outputs make a 2×2
block product, which takes seven multiplications and not eight. A 2×2 tile of pixels does so twice over.
A tile never spans two images, so one image cannot disturb another's result.

The method adds different channels together, so a large one would drown a small one that has large weights.
Each row and column of the weights is therefore scaled to a like size by a power of two, which the
transforms undo. That makes the error, like a direct product's, independent of the channels' scales.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.core.arrays import Floats
from autotune.core.conv_shape import ConvShape
from autotune.core.dtypes import FLOAT32, DType
from autotune.core.problem import SizedProblem
from autotune.jit.function import Function, Routine
from autotune.jit.values import Int, Pointer, Vector
from autotune.kernels.algorithm import Packing
from autotune.kernels.conv.winograd.matrices import Coefficients, apply
from autotune.kernels.conv.winograd.method import Phase
from autotune.kernels.gemm.blocking import Tiling
from autotune.kernels.layer import Epilogue, Layer, Output, constants_pitch
from autotune.kernels.layout import View, ceil_div, round_up
from autotune.kernels.offsets import TILE_COLUMNS, Offsets, TiledAxis

# By product, over (pixel, input half), (input half, output half) and, transposed, (pixel, output half).
_INPUTS = np.array(
    [[1, 0, 0, 1], [0, 0, 1, 1], [1, 0, 0, 0], [0, 0, 0, 1], [1, 1, 0, 0], [-1, 0, 1, 0], [0, 1, 0, -1]], float
)
_WEIGHTS = np.array(
    [[1, 0, 0, 1], [1, 0, 0, 0], [0, 1, 0, -1], [-1, 0, 1, 0], [0, 0, 0, 1], [1, 1, 0, 0], [0, 0, 1, 1]], float
)
_RESULTS = np.array(
    [[1, 0, 0, 1, -1, 0, 1], [0, 0, 1, 0, 1, 0, 0], [0, 1, 0, 1, 0, 0, 0], [1, -1, 1, 0, 0, 1, 0]], float
)
_PLANES = {1: 7, 2: 49}
_FEWEST_CHANNELS = 64


def refusal(problem: SizedProblem) -> str | None:
    shape = problem.shape
    if problem.dtype != FLOAT32:
        return "it is a 1×1 of integers"
    if min(shape.in_channels, shape.out_channels) < _FEWEST_CHANNELS or shape.out_width < 2:
        return "it is a 1×1 too small to gain"
    return "it is a 1×1 with an odd number of channels" if shape.in_channels % 2 or shape.out_channels % 2 else None


def method(shape: ConvShape, m: tuple[int, int]) -> "Strassen":
    is_deep = m[0] > 1 and shape.out_height != 1 and shape.in_channels % 4 == shape.out_channels % 4 == 0
    return Strassen(shape, 1 + is_deep)


def _nested(matrix: Coefficients, levels: int, load: Callable[[int], Vector]) -> Sequence[Vector]:
    """The product with the Kronecker power of `matrix`, one level at a time."""
    if levels == 0:
        return [load(0)]
    size = matrix.shape[1] ** (levels - 1)
    blocks = [_nested(matrix, levels - 1, lambda i, j=j: load(j * size + i)) for j in range(matrix.shape[1])]  # type: ignore[misc]
    columns = [dict(apply(matrix, column.__getitem__)) for column in zip(*blocks, strict=True)]
    return [column[row] for row in range(len(matrix)) for column in columns]


def _place(index: int, levels: int) -> tuple[int, int, int]:
    """A block's row, column and part of the channels. The last level pairs columns, the one before it rows."""
    outer, inner = divmod(index, 4) if levels == 2 else (0, index)
    return outer // 2, inner // 2, outer % 2 * 2 + inner % 2


def _balanced(matrix: Floats, axis: int) -> tuple[Floats, Floats]:
    """The matrix with each line along `axis` scaled to a largest value near 1, and the factors that undo that."""
    largest = np.maximum(matrix.max(axis, keepdims=True), -matrix.min(axis, keepdims=True))
    scales = np.ldexp(np.float32(1), np.frexp(largest)[1].clip(-126, 126))
    return matrix * (1 / scales), np.where(largest == 0, 0, scales)


@dataclass(frozen=True)
class StrassenPacking(Packing):
    """The panels, then the input channels' scales, then the output channels'."""

    shape: tuple[int, int, int, int]
    levels: int
    width: int

    @property
    def count(self) -> int:
        return self.scales_start + self.shape[1] + constants_pitch(self.shape[0])

    @property
    def scales_start(self) -> int:
        outputs, inputs = (channels >> self.levels for channels in self.shape[:2])
        return round_up(outputs, self.width) * _PLANES[self.levels] * inputs

    def pack(self, weights: Floats, packed: Floats) -> None:
        parts, transform = 2**self.levels, functools.reduce(np.kron, [_WEIGHTS] * self.levels).astype(np.float32)
        balanced, output_scales = _balanced(weights.reshape(self.shape[:2]), axis=1)
        balanced, input_scales = _balanced(balanced, axis=0)
        packed, scales = np.split(packed, [self.scales_start])
        scales[:] = np.pad(np.append(input_scales, output_scales), (0, len(scales) - sum(self.shape[:2])))
        by_part = balanced.reshape(parts, -1, parts, self.shape[1] // parts)
        # A block's number has, for each level, a bit of its input part and then one of its output part.
        places = [_place(index, self.levels) for index in range(4**self.levels)]
        blocks = np.zeros((len(places), by_part.shape[3], self.width), np.float32)
        for number, panel in enumerate(packed.reshape(-1, len(transform), blocks[0].size)):
            filters = by_part[:, number * self.width : (number + 1) * self.width]
            blocks[..., filters.shape[1] :] = 0
            for block, (high, low, output) in zip(blocks, places, strict=True):
                block[:, : filters.shape[1]] = filters[output, :, 2 * high + low].T
            np.matmul(transform, blocks.reshape(len(blocks), -1), out=panel)


@dataclass(frozen=True)
class StrassenInput(Routine):
    """Where a tile overhangs the image, it reads its first pixel again."""

    levels: int
    depth: int
    pitches: tuple[int, int]
    plane_pitch: int

    def emit(self, fn: Function, source: Pointer, planes: Pointer, scales: Pointer, rows: Int, columns: Int) -> None:
        down, across = (rows - 1) * self.pitches[0], (columns - 1) * self.pitches[1]
        places = [_place(index, self.levels) for index in range(4**self.levels)]
        blocks = [source + (down if y else 0) + (across if x else 0) + part * self.depth for y, x, part in places]
        for channel, used in fn.chunks(self.depth, fn.lanes):
            values = [
                (block + channel).load(fn.lanes, used) * (scales + channel + part * self.depth).load(fn.lanes)
                for block, (_, _, part) in zip(blocks, places, strict=True)
            ]
            for plane, value in enumerate(_nested(_INPUTS, self.levels, values.__getitem__)):
                (planes + channel + plane * self.plane_pitch).store(value)


@dataclass(frozen=True)
class StrassenOutput(Routine):
    levels: int
    channels: int
    part_pitch: int  # from one part of the output channels to the next
    inputs: int  # whose scales come first
    plane_pitch: int
    target_pitches: tuple[int, int]
    residual_pitches: tuple[int, int]
    overhangs: tuple[bool, bool]  # whether any tile has a row, or a column, too many
    epilogue: Epilogue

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
        target, residual = self.epilogue.typed(target, residual)
        for channel, used in fn.chunks(self.channels, fn.lanes):
            products = [planes + channel + plane * self.plane_pitch for plane in range(_PLANES[self.levels])]
            results = _nested(_RESULTS, self.levels, lambda plane: products[plane].load(fn.lanes))  # noqa: B023
            for index, value in enumerate(results):
                y, x, part = _place(index, self.levels)
                first = channel + part * self.part_pitch
                out = target + first + (y * self.target_pitches[0] + x * self.target_pitches[1])
                addend = residual + first + (y * self.residual_pitches[0] + x * self.residual_pitches[1])
                has_row = not (y and self.overhangs[0]) or rows > 1
                has_column = not (x and self.overhangs[1]) or columns > 1
                with fn.when(has_row), fn.when(has_column):
                    scale, bias = (scales + self.inputs + first).load(fn.lanes), (constants + first).load(fn.lanes)
                    output = Output(value.times_plus(scale, bias), out, addend, constants + first, used)
                    self.epilogue.store(fn, [output])


@dataclass(frozen=True)
class Strassen:
    shape: ConvShape
    levels: int  # 1 or 2, and so the rows of a tile

    @property
    def planes(self) -> int:
        return _PLANES[self.levels]

    @property
    def tiles(self) -> int:
        return self.shape.batch * ceil_div(self.shape.out_height, self.levels) * ceil_div(self.shape.out_width, 2)

    @property
    def depth(self) -> int:
        return self.shape.in_channels >> self.levels

    @property
    def channels(self) -> int:
        return self.shape.out_channels >> self.levels

    @property
    def plane_type(self) -> DType:
        return FLOAT32

    def packing(self, tiling: Tiling) -> StrassenPacking:
        return StrassenPacking(self.shape.weight_shape, self.levels, tiling.width)

    @property
    def takes_pool(self) -> bool:
        return False

    def offsets(self, layer: Layer) -> Offsets:
        down, across = TiledAxis(self.shape.out_height, self.levels), TiledAxis(self.shape.out_width, 2)
        return layer.offsets(down, across, TILE_COLUMNS)

    def scatter(self, layer: Layer, plane_pitch: int) -> tuple[StrassenInput, tuple[Phase, ...]]:
        return StrassenInput(self.levels, self.depth, _pitches(layer.windows), plane_pitch), (Phase(layer.corner),)

    def gather(self, layer: Layer, channels: int, plane_pitch: int) -> StrassenOutput:
        overhangs = self.shape.out_height % self.levels != 0, self.shape.out_width % 2 != 0
        pitches = _pitches(layer.target), _pitches(layer.residual)
        return StrassenOutput(
            self.levels,
            channels,
            self.channels,
            self.shape.in_channels,
            plane_pitch,
            *pitches,
            overhangs,
            layer.epilogue,
        )

    def moves(self, lanes: int) -> tuple[int, int]:
        return 3 * self.planes * ceil_div(self.depth, lanes), 4 * self.planes * ceil_div(self.channels, lanes)


def _pitches(view: View | None) -> tuple[int, int]:
    return (view.row, view.pixel) if view else (0, 0)
