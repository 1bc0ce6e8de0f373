"""The kinds of value in a graph: constants, arrays of sizes, NumPy's run-time arrays, and views of native tensors."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from autotune.core.arrays import Array
from autotune.core.dtypes import FLOAT32, DType
from autotune.core.extents import (
    Size,
    are_known_equal,
    exact_quotient,
    is_at_least,
    is_equal,
    large,
    long_division,
    now,
    stays_at_least,
)
from autotune.graph.shapes import Shape as Shape
from autotune.graph.shapes import check_shape, dense_strides, is_empty, shape_now, slice_range, spreads
from autotune.operators.budget import spend_work


def digest(array: Array) -> Hashable:
    spend_work(array.size)
    return array.shape, array.dtype.str, hashlib.sha256(np.ascontiguousarray(array).view(np.uint8).data).digest()


@dataclass(frozen=True, eq=False)
class Constant:
    """Known when the model is compiled. Large ones stay in the model's file until `load` is called."""

    shape: Shape
    dtype: np.dtype[Any]
    load: Callable[[], Array]
    origin: Hashable = None
    changes: int = 0  # that `load` makes, each a call deeper
    quantised: QuantisedConstant | None = None  # what it was dequantised from

    @classmethod
    def of(cls, array: Array) -> Constant:
        return cls(array.shape, array.dtype, lambda: array)

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for equal contents, in every compilation of one model."""
        return digest(self.load()) if self.origin is None else self.origin

    def derived(self, how: Hashable, shape: Shape, change: Callable[[Array], Array]) -> Constant:
        """After a `change` that only moves values. `how` names it."""
        parts = self.quantised and QuantisedConstant(*(part.derived(how, shape, change) for part in self.quantised))
        return Constant(shape, self.dtype, lambda: change(self.load()), (self.key, how), self.changes + 1, parts)


class QuantisedConstant(NamedTuple):
    """The two factors of a constant. Both have its shape."""

    integers: Constant  # less their zero point
    scales: Constant


@dataclass(frozen=True, eq=False)
class Slot:
    """A value that Python holds during a run. Its type and shape are None where only the run will tell."""

    name: str
    dtype: np.dtype[Any] | None = None
    shape: Shape | None = None


@dataclass(frozen=True, eq=False)
class SizeArray:
    """A few integers, some of which are free sizes, as Shape gives. They are known before a run's first operation."""

    items: Array  # of objects
    dtype: np.dtype[Any]

    @property
    def shape(self) -> Shape:
        return self.items.shape


@dataclass(eq=False)
class Tensor:
    """Storage with four axes, which convolutions read as images, rows, pixels and channels."""

    shape: Shape
    element: DType = FLOAT32
    data: Array | None = None  # for a constant

    def __post_init__(self) -> None:
        check_shape(self.shape, "a tensor")

    @functools.cached_property
    def pitches(self) -> Shape:
        return dense_strides(self.shape)

    @property
    def size(self) -> Size:
        return self.shape[0] * self.pitches[0]

    @property
    def whole(self) -> Ref:
        return Ref.of(self, self.shape, self.pitches)


class Course(NamedTuple):
    """A Ref in its tensor's own coordinates: where it starts, and the axis and step of each of its own axes."""

    origin: Shape
    moves: list[tuple[int, Size]]


@dataclass(frozen=True)
class Ref:
    """Some of a tensor's elements in any arrangement. Strides and offset count as if the tensor were dense."""

    tensor: Tensor
    shape: Shape
    strides: Shape  # 0 along an axis of length 1
    offset: Size

    @classmethod
    def of(cls, tensor: Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size = 0) -> Ref:
        if is_empty(shape):
            raise ValueError("the result is empty")
        moving = tuple(0 if extent == 1 else stride for extent, stride in zip(shape, strides, strict=True))
        return cls(tensor, tuple(shape), moving, offset)

    @classmethod
    def new(
        cls, shape: Shape, order: Sequence[int] | None = None, data: Array | None = None, element: DType = FLOAT32
    ) -> Ref:
        """A tensor of its own, with its axes laid out from outermost to innermost in `order`."""
        order = list(range(len(shape)) if order is None else order)
        laid = [shape[axis] for axis in order]
        physical = (laid[0], 1, *laid[1:]) if len(laid) == 3 else (math.prod(laid[:-3]), *[1, 1, 1, *laid][-3:])
        tensor = Tensor(physical, element, None if data is None else np.ascontiguousarray(data.transpose(order)))
        strides = dict(zip(order, dense_strides(laid), strict=True))
        return cls.of(tensor, shape, [strides[axis] for axis in range(len(shape))])

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.tensor.element.numpy

    @property
    def is_float32(self) -> bool:
        """Rules see no other type, save the int32 sums of ConvInteger and MatMulInteger."""
        return self.tensor.element == FLOAT32

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def order(self) -> list[int]:
        """The axes from outermost to innermost. Where axes of length 1 leave a choice, channels go last."""
        rank = len(self.shape)
        moving = [axis for axis, stride in enumerate(self.strides) if stride != 0]
        ranked = sorted(moving, key=lambda axis: -abs(large(self.strides[axis])))
        for usual in ([0, *range(2, rank), 1] if rank in (4, 5) else []), list(range(rank)):
            if len(usual) == rank and [axis for axis in usual if axis in moving] == ranked:
                return usual
        return [axis for axis in range(rank) if axis not in moving] + ranked

    @property
    def is_dense_last(self) -> bool:
        return self.shape[-1] == 1 or self.strides[-1] == 1

    @property
    def is_contiguous(self) -> bool:
        """Whether it lies as a new NumPy array would."""
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(extent == 1 or stride == dense for extent, stride, dense in axes)

    def within(self, twin: Tensor) -> Ref:
        """The same elements of another tensor of the same shape."""
        return Ref(twin, self.shape, self.strides, self.offset)

    def moves_along(self, *axes: int) -> bool:
        return any(self.strides[axis] != 0 for axis in axes)

    @functools.cached_property
    def course(self) -> Course | None:
        """None if some axis of the Ref crosses from one axis of the tensor to another."""
        shape, pitches = self.tensor.shape, self.tensor.pitches
        if self == self.tensor.whole:  # the examples below mislead if a size shrinks as the free axes grow
            return Course((0, 0, 0, 0), [(3, 0) if extent == 1 else (axis, 1) for axis, extent in enumerate(shape)])
        origin, rest = [], self.offset
        for pitch in pitches:
            position, rest = long_division(rest, pitch)
            if large(rest) < 0:
                position, rest = position - 1, rest + pitch
            origin.append(position)
        low, high, moves = list(origin), list(origin), []
        for extent, stride in zip(self.shape, self.strides, strict=True):
            reach = abs(large(stride))
            axis = next((axis for axis in range(4) if shape[axis] != 1 and large(pitches[axis]) <= reach), 3)
            if (step := exact_quotient(stride, pitches[axis])) is None:
                return None
            moves.append((axis, step))
            ends = high if large(stride) > 0 else low
            ends[axis] += (extent - 1) * step
        for first, last, extent in zip(low, high, shape, strict=True):
            if not (stays_at_least(first, 0) and stays_at_least(extent - 1, last)):
                return None
        return Course(tuple(origin), moves)

    def __getitem__(self, index: tuple[slice, ...]) -> Ref:
        """The slices are of the leading axes."""
        shape, strides, offset = list(self.shape), list(self.strides), self.offset
        for axis, part in enumerate(index):
            start, shape[axis], step = slice_range(part, shape[axis])
            offset += start * strides[axis]
            strides[axis] *= step
        return Ref.of(self.tensor, shape, strides, offset)

    def along(self, axis: int, start: Size, count: Size) -> Ref:
        """So many positions of one axis, which must all exist."""
        if not (is_at_least(start, 0) and is_at_least(self.shape[axis], start + count)):
            raise ValueError(f"an axis of {now(self.shape[axis])} has no position {now(start + count - 1)}")
        shape = *self.shape[:axis], count, *self.shape[axis + 1 :]
        return Ref.of(self.tensor, shape, self.strides, self.offset + start * self.strides[axis])

    def broadcast(self, shape: Shape) -> Ref:
        added = len(shape) - len(self.shape)
        if added < 0:
            raise ValueError(f"shape {shape_now(self.shape)} cannot be broadcast to {shape_now(shape)}")
        axes = zip(self.shape, self.strides, shape[added:], strict=True)
        strides = [0 if spreads(extent, wanted) else stride for extent, stride, wanted in axes]
        return Ref.of(self.tensor, shape, [0] * added + strides, self.offset)

    def reshaped(self, shape: Shape) -> Ref | None:
        """To a shape of the same size. None if that takes a copy."""
        if self.is_contiguous:
            return Ref.of(self.tensor, shape, dense_strides(shape), self.offset)
        runs, strides = self._runs(), []
        left, stride = 1, 0
        for extent in reversed(shape):
            if extent != 1 and left == 1:
                if not runs:
                    return None
                left, stride = runs.pop()
            if (quotient := exact_quotient(left, extent)) is None:
                return None
            strides.append(stride)
            left, stride = quotient, stride * extent
        return None if runs or left != 1 else Ref.of(self.tensor, shape, strides[::-1], self.offset)

    def _runs(self) -> list[tuple[Size, Size]]:
        """The extent and stride of each group of axes that steps evenly through memory, outermost first."""
        runs: list[tuple[Size, Size]] = []
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if extent == 1:
                continue
            if runs and runs[-1][1] == stride * extent:
                runs[-1] = runs[-1][0] * extent, stride
            else:
                runs.append((extent, stride))
        return runs

    def axes_in(self, other: Ref) -> list[int | None] | None:
        """If this is `other` transposed, give or take axes of length 1: the axis of `other` behind each of ours."""
        if self.tensor is not other.tensor or self.offset != other.offset:
            return None
        unused = [axis for axis, extent in enumerate(other.shape) if extent != 1]
        axes: list[int | None] = []
        for extent, stride in zip(self.shape, self.strides, strict=True):
            same = (a for a in unused if other.strides[a] == stride and are_known_equal(other.shape[a], extent))
            axes.append(axis := next(same, None))
            if axis is not None:
                unused.remove(axis)
            elif extent != 1:
                return None
        return None if unused else axes

    def rearranged(self, axes: Sequence[int | None]) -> Ref:
        """With these of its axes, and a new one of length 1 for each None. Those left out must have length 1."""
        if not all(axis in axes or is_equal(extent, 1) for axis, extent in enumerate(self.shape)):
            raise ValueError(f"shape {shape_now(self.shape)} has more axes than {list(axes)}")
        shape = [1 if axis is None else self.shape[axis] for axis in axes]
        strides = [0 if axis is None else self.strides[axis] for axis in axes]
        return Ref.of(self.tensor, shape, strides, self.offset)


@dataclass(frozen=True)
class Widened:
    """A tensor of another type, which native code holds in float32."""

    ref: Ref
    dtype: np.dtype[Any]

    @property
    def shape(self) -> Shape:
        return self.ref.shape


Value: TypeAlias = Constant | SizeArray | Slot | Ref | Widened
