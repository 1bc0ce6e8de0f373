"""Winograd's minimal filtering, F(m, r) on each axis, for kernels whose windows overlap.

Stride 2 splits the input into phases, each under a dense filter. As `planes`, each phase has products of its
own, the fewest possible. As `channels`, the phases are summed within the products, which leaves far less
to transform back: that suits a network's first layer.
"""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from autotune.core.conv_shape import ConvShape
from autotune.core.dtypes import FLOAT32, INT8, INT16, INT32, DType
from autotune.core.extents import Size, is_fixed, typical
from autotune.core.precision import LARGEST_WORD
from autotune.core.problem import SUM_LIMITS, SizedProblem
from autotune.kernels.conv.winograd.matrices import MOST_POINTS, MOST_WHOLE_POINTS, Transform1d, gain
from autotune.kernels.conv.winograd.method import Phase
from autotune.kernels.conv.winograd.transforms import (
    InputTransform,
    OutputTransform,
    WinogradPacking,
    scale_pitch,
    spare_bits,
)
from autotune.kernels.expression import LARGEST_BYTE
from autotune.kernels.gemm.blocking import Tiling
from autotune.kernels.layer import Layer
from autotune.kernels.layout import Split, View, ceil_div
from autotune.kernels.offsets import TILE_COLUMNS, Offsets, TiledAxis

_LARGEST_WEIGHT = 128
_EVEN_DEPTH = 256  # with sums this long, rounding the inputs to 15 bits costs about what rounding the weights does
_CACHED_BYTES = 2**20  # prefetching costs a little, and pays only for tensors that are farther from the core


def refusal(problem: SizedProblem) -> str | None:
    shape = problem.shape
    axes = (
        (shape.kernel_height, shape.stride_height, shape.dilation_height),
        (shape.kernel_width, shape.stride_width, shape.dilation_width),
    )
    if any(stride > 2 or (stride > 1 and dilation > 1) for _, stride, dilation in axes):
        return "its stride is above 2, or comes with dilation"
    if all(taps <= stride for taps, stride, _ in axes):
        return "its windows do not overlap, so there is nothing to save"
    if any(ceil_div(taps, stride) >= _most_points(problem.dtype) for taps, stride, _ in axes):
        return "its kernel is too large to transform accurately"
    if not fits(problem, (2, 2), "planes"):
        return "its transformed weights would not fit int16"
    return None


def _most_points(dtype: DType) -> int:
    return MOST_POINTS if dtype == FLOAT32 else MOST_WHOLE_POINTS


def _plane_limit(shape: ConvShape, dtype: DType) -> int:
    """For int16, the size at which transformed inputs saturate. They and the weights share the bits of a sum."""
    return min(2**15 - 1, int(LARGEST_WORD * math.sqrt(_EVEN_DEPTH / shape.in_channels))) if dtype == INT16 else 0


def phases(shape: ConvShape) -> tuple[int, int]:
    """Of the rows and of the columns."""
    return min(shape.stride_height, shape.kernel_height), min(shape.stride_width, shape.kernel_width)


def _transforms(shape: ConvShape, dtype: DType, m: tuple[int, int], form: object) -> tuple[Transform1d, Transform1d]:
    """Of the rows and of the columns, with as many outputs as asked for, or as the points allow."""
    level = math.sqrt(_plane_limit(shape, dtype) / LARGEST_WORD)

    def axis(outputs: int, taps: int, stride: int, merged: int) -> Transform1d:
        phase_taps = ceil_div(taps, stride)
        outputs = 1 if phase_taps == 1 else min(outputs, _most_points(dtype) + 1 - phase_taps)
        return Transform1d(outputs, ceil_div(taps, merged), stride // merged, dtype == INT8, level)

    rows, columns = _merged(shape, form)
    vertical = axis(m[0], shape.kernel_height, shape.stride_height, rows)
    return vertical, axis(m[1], shape.kernel_width, shape.stride_width, columns)


def _merged(shape: ConvShape, form: object) -> tuple[int, int]:
    return phases(shape) if form == "channels" else (1, 1)


def fits(problem: SizedProblem, m: tuple[int, int], form: object) -> bool:
    """For int8: whether no transformed value can overflow, and every sum comes back exactly.

    That then holds for the smaller tiles of a small image too.
    """
    if problem.dtype != INT8:
        return True
    down, across = _transforms(problem.shape, problem.dtype, m, form)
    largest = LARGEST_BYTE * gain(down.inputs, across.inputs), _LARGEST_WEIGHT * gain(down.weights, across.weights)
    return max(largest) < 2**15 and SUM_LIMITS[problem.numerics] << spare_bits(down.divisor * across.divisor) <= 2**31


@functools.lru_cache(maxsize=256)
def method(shape: ConvShape, dtype: DType, m: tuple[int, int], form: object) -> "Filtering":
    """With the smallest tiles that cover the image in as few as `m` does."""

    def fitted(axis: Transform1d, size: int, dilation: int) -> Transform1d:
        return replace(axis, outputs=Split.by(ceil_div(size, dilation), axis.outputs).most)

    down, across = _transforms(shape, dtype, m, form)
    vertical = fitted(down, shape.out_height, shape.dilation_height)
    horizontal = fitted(across, shape.out_width, shape.dilation_width)
    return Filtering(shape, dtype, vertical, horizontal, _merged(shape, form))


def _is_worth_prefetching(size_bytes: Size, *views: View | None) -> bool:
    return typical(size_bytes) > _CACHED_BYTES and all(is_fixed(view.pixel) for view in views if view)


@dataclass(frozen=True)
class Filtering:
    shape: ConvShape
    dtype: DType
    vertical: Transform1d
    horizontal: Transform1d
    merged: tuple[int, int]  # phases of rows and of columns that count as channels

    @property
    def planes(self) -> int:
        return self.vertical.products * self.horizontal.products

    @functools.cached_property
    def tiles(self) -> int:
        return self.shape.batch * self._down.tiles * self._across.tiles

    @property
    def depth(self) -> int:
        return self.shape.in_channels * self.merged[0] * self.merged[1]

    @property
    def channels(self) -> int:
        return self.shape.out_channels

    @property
    def plane_type(self) -> DType:
        return FLOAT32 if self.dtype == FLOAT32 else INT16

    @property
    def _limit(self) -> int:
        return _plane_limit(self.shape, self.dtype)

    @property
    def _transform_type(self) -> DType:
        """What the input transform computes in."""
        return INT16 if self.dtype == INT8 else FLOAT32

    @property
    def takes_pool(self) -> bool:
        is_dense = self.shape.dilation_height == self.shape.dilation_width == 1
        return is_dense and self.vertical.outputs % 2 == self.horizontal.outputs % 2 == 0

    @property
    def _down(self) -> TiledAxis:
        return TiledAxis(self.shape.out_height, self.vertical.outputs, self.shape.dilation_height)

    @property
    def _across(self) -> TiledAxis:
        return TiledAxis(self.shape.out_width, self.horizontal.outputs, self.shape.dilation_width)

    def packing(self, tiling: Tiling) -> WinogradPacking:
        axes = self.vertical, self.horizontal
        return WinogradPacking(self.shape.weight_shape, *axes, tiling.width, tiling.dot, self.merged, self._limit)

    def offsets(self, layer: Layer) -> Offsets:
        return layer.offsets(self._down, self._across, TILE_COLUMNS)

    def scatter(self, layer: Layer, plane_pitch: int) -> tuple[InputTransform, tuple[Phase, ...]]:
        shape, source, (rows, columns) = self.shape, layer.source, self.merged
        # Two adjacent phases of a few channels fill one vector, if the last window's spare column exists.
        needed = (shape.out_width - 1) * shape.stride_width + self.horizontal.taps * columns
        spare = shape.pad_left + shape.in_width + shape.pad_right - needed
        exists = is_fixed(spare) and spare >= 0
        together = columns if exists and source.pixel == shape.in_channels else 1
        calls = tuple(
            Phase(
                corner=layer.corner + y * source.row + x * source.pixel,
                channel=(y * columns + x) * shape.in_channels,
                rows_short=y * (shape.kernel_height % 2),
                columns_short=x * (shape.kernel_width % 2),
            )
            for y in range(rows)
            for x in range(0, columns, together)
        )
        axes, pitches = (self.vertical, self.horizontal), self._pitches(source.strided(rows, columns))
        is_large = _is_worth_prefetching(shape.input_count * layer.source_type.bytes, source)
        sizes = shape.in_channels * together, *pitches, plane_pitch
        return InputTransform(*axes, *sizes, is_large, layer.source_type, self._transform_type, self._limit), calls

    def gather(self, layer: Layer, channels: int, plane_pitch: int) -> OutputTransform:
        across = self._across
        fewest_columns = int(across.real_outputs(np.arange(across.tiles)).min()) if is_fixed(across.size) else 1
        return OutputTransform(
            self.vertical,
            self.horizontal,
            channels,
            plane_pitch,
            self._pitches(layer.target),
            self._pitches(layer.residual),
            fewest_columns=fewest_columns // (1 + layer.pooled),
            epilogue=layer.epilogue,
            pooled=layer.pooled,
            looks_ahead=_is_worth_prefetching(
                self.shape.output_count * layer.epilogue.target.bytes, layer.target, layer.residual
            ),
            sums=INT32 if self.dtype == INT8 else FLOAT32,
            scale_pitch=scale_pitch(self.channels) if self._limit else 0,
        )

    def moves(self, lanes: int) -> tuple[int, int]:
        """A load, a store and about three operations for each value of each pass."""
        vertical, across = self.vertical, self.horizontal.products
        vectors = self.merged[0] * ceil_div(
            self.shape.in_channels * self.merged[1] * self._transform_type.bytes, lanes * FLOAT32.bytes
        )
        scatter = 5 * (vertical.span + vertical.products) * across * vectors
        return scatter, 5 * (vertical.products + vertical.outputs) * across * ceil_div(self.channels, lanes)

    def _pitches(self, view: View | None) -> tuple[int, int]:
        return (view.row * self.shape.dilation_height, view.pixel * self.shape.dilation_width) if view else (0, 0)
