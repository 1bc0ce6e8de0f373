"""Reading an image between its pixels, at places that only a run will tell: GridSample and RoiAlign.

Coordinates are single floats, and vectors run along the channels. Every coordinate is clamped before it is an index.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autotune.core.extents import Size, minimum
from autotune.jit.function import Function, Kernel, Register
from autotune.jit.integers import ROUNDER
from autotune.jit.values import Index, Int, Pointer, Vector
from autotune.kernels.layout import Step, View

_VECTORS = 8  # of channels that are summed together
_MOST_SAMPLES = 2.0**20  # along one side of a bin
MOST_SIDE = 2**22 - 4  # of an image whose coordinates that rounding can take


class SampledImage(NamedTuple):
    height: Size
    width: Size
    channels: int
    view: View


class _Tap(NamedTuple):
    place: Int
    weight: Vector


def _within(at: Vector, low: Vector | float, high: Vector | float) -> Vector:
    """A NaN becomes `low`."""
    return at.if_above(low, at.if_below(high, at, high), low)


def _linear_taps(at: Vector) -> list[_Tap]:
    nearest = at + ROUNDER - ROUNDER
    low = nearest.if_above(at, nearest - 1.0, nearest)
    return [_Tap(low.as_index(), 1.0 - (at - low)), _Tap(low.as_index() + 1, at - low)]


def _channel_sums(fn: Function, channels: int) -> Iterator[tuple[Index, list[tuple[int, int, Register]]]]:
    """Loop over the channels in parts: a part's first, and the start, length and sum of each of its vectors."""
    for first, count in fn.chunks(channels, _VECTORS * fn.lanes):
        starts = range(0, count, fn.lanes)
        yield first, [(start, min(fn.lanes, count - start), fn.register(fn.splat(0.0))) for start in starts]


def _add_pixel(sums: Sequence[tuple[int, int, Register]], pixel: Pointer, weight: Vector) -> None:
    spread = weight.shuffle([0] * pixel.fn.lanes)
    for start, used, total in sums:
        total.add_product((pixel + start).load(pixel.fn.lanes, used), spread)


@dataclass(frozen=True)
class GridSampleKernel(Kernel):
    """An item is a row of points. Pixels outside the image count as zero."""

    image: SampledImage
    is_nearest: bool
    rows: Size
    columns: Size
    target: View
    points: tuple[View, View]  # of the points' rows and of their columns, in pixels

    def emit(self, fn: Function, arguments: Pointer, item: Int, scratch: Pointer) -> None:
        image = self.image
        target, source, *coordinates = arguments.pointers(4)
        number, row = item // self.rows, item % self.rows
        with fn.loop(self.columns) as column:
            down, across = (
                self._taps((at + view.offset(number, row, column)).load(1), side)
                for at, view, side in zip(coordinates, self.points, (image.height, image.width), strict=True)
            )
            for first, sums in _channel_sums(fn, image.channels):
                for y in down:
                    with fn.when(y.place > -1), fn.when(y.place < image.height):
                        for x in across:
                            with fn.when(x.place > -1), fn.when(x.place < image.width):
                                pixel = source + image.view.offset(number, y.place, x.place) + first
                                _add_pixel(sums, pixel, y.weight * x.weight)
                for start, used, total in sums:
                    (target + self.target.offset(number, row, column) + first + start).store(total.value, used)

    def _taps(self, at: Vector, side: Index) -> list[_Tap]:
        at = _within(at, -2.0, at.fn.splat(side + 1, 1))
        if self.is_nearest:
            return [_Tap((at + ROUNDER - ROUNDER).as_index(), at.fn.splat(1.0, 1))]
        return _linear_taps(at)


def grid_sample_step(
    image: SampledImage, is_nearest: bool, shape: Sequence[Size], target: View, points: tuple[View, View]
) -> Step:
    """The operands are the result, of `shape`, the image, and the points' two coordinates."""
    batch, rows, columns, _ = shape
    return Step(GridSampleKernel(image, is_nearest, rows, columns, target, points), batch * rows)


@dataclass(frozen=True)
class RoiAlignKernel(Kernel):
    """An item is a row of one region's bins. Each bin is the mean of its samples."""

    image: SampledImage
    samples: int  # along each side of a bin, or 0 for one to a pixel
    rows: int
    columns: int
    target: View
    regions: tuple[Size, Size]  # the strides of a table whose columns are the image, top, left, height and width

    def emit(self, fn: Function, arguments: Pointer, item: Int, scratch: Pointer) -> None:
        image = self.image
        target, source, regions = arguments.pointers(3)
        region, row = item // self.rows, item % self.rows
        number, top, left, height, width = (
            (regions + region * self.regions[0] + column * self.regions[1]).load(1) for column in range(5)
        )
        bin_height, bin_width = height / float(self.rows), width / float(self.columns)
        counts = self._count(bin_height), self._count(bin_width)
        share = (1.0 / (counts[0] * counts[1]).at_least(1.0)).shuffle([0] * fn.lanes)
        with fn.loop(self.columns) as column:
            for first, sums in _channel_sums(fn, image.channels):
                for down in _samples(top + bin_height * fn.splat(row, 1), bin_height, counts[0], image.height):
                    for across in _samples(left + bin_width * fn.splat(column, 1), bin_width, counts[1], image.width):
                        for y in down:
                            for x in across:
                                pixel = source + image.view.offset(number.as_index(), y.place, x.place) + first
                                _add_pixel(sums, pixel, y.weight * x.weight)
                for start, used, total in sums:
                    (target + self.target.offset(region, row, column) + first + start).store(total.value * share, used)

    def _count(self, side: Vector) -> Vector:
        if self.samples:
            return side.fn.splat(self.samples, 1)
        side = _within(side, 0.0, _MOST_SAMPLES)
        nearest = side + ROUNDER - ROUNDER
        return nearest.if_below(side, nearest + 1.0, nearest)


def _samples(start: Vector, length: Vector, count: Vector, side: Index) -> Iterator[list[_Tap]]:
    """Loop over a bin's samples along one axis, without those that lie more than a pixel outside the image."""
    fn = start.fn
    with fn.loop(count.as_index()) as sample:
        at = start + (fn.splat(sample, 1) + 0.5) * length / count
        is_inside = _within(at, -1.0, fn.splat(side, 1)).if_equal(at, 1.0, 0.0)
        with fn.when(is_inside.as_index() > 0):
            low, high = _linear_taps(_within(at, 0.0, fn.splat(side - 1, 1)))
            yield [low, _Tap(minimum(high.place, side - 1), high.weight)]


def roi_align_step(
    image: SampledImage, samples: int, shape: Sequence[Size], target: View, regions: tuple[Size, Size]
) -> Step:
    """The operands are the result, of `shape`, the images, and the regions, whose images must all exist."""
    count, rows, columns, _ = shape
    return Step(RoiAlignKernel(image, samples, rows, columns, target, regions), count * rows)
