"""A convolution as a kernel sees it: its shape, the pitches of its tensors, and what happens before the store."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from autotune.core.arrays import Array, Floats
from autotune.core.conv_shape import ConvShape
from autotune.core.dtypes import FLOAT32, FLOAT64, INT32, DType
from autotune.jit.function import Function
from autotune.jit.values import Condition, Pointer, Vector, joined
from autotune.kernels.expression import Expr, X
from autotune.kernels.layout import LINE, Table, View, round_up
from autotune.kernels.offsets import PIXEL_COLUMNS, ItemTable, Offsets, TiledAxis


class Output(NamedTuple):
    """One vector of sums, with the addresses of its first channel."""

    total: Vector
    target: Pointer
    residual: Pointer
    constants: Pointer
    used: int  # lanes
    is_wanted: Condition | bool = True  # if not, its target and its residual may not exist
    adjoins: bool = False  # whether it lies straight after the one before, and is wanted with it


@dataclass(frozen=True)
class Epilogue:
    """`expr` reads the sum with its bias as operand 0, the residual as 1, and per-channel constants from 2 on.

    An integer layer's bias is an int32, and operand 0 is the exact sum, rounded once. If that sum might not fit, the
    layer `has_wide_bias`: its sums start from a small part of the bias, and the rest is operand 2.
    """

    expr: Expr = X
    residual: DType | None = None  # its type, if there is one
    constants_pitch: int = 0  # 0 when there is only the bias, so that more layers share a tile
    target: DType = FLOAT32
    bias: DType = FLOAT32
    has_wide_bias: bool = False

    def start(self, constants: Pointer, element: DType) -> Vector:
        """What a vector of sums starts from."""
        return constants.to(self.bias).load(constants.fn.lanes).converted(element)

    def store(self, fn: Function, outputs: Iterable[Output]) -> None:
        """Finish and store them. Narrow results go in bundles that fill a register, which is how they pack best."""
        pending = iter(outputs)
        while bundle := list(itertools.islice(pending, FLOAT32.bytes // self.target.bytes)):
            if len(bundle) == 1:
                [output] = bundle
                with fn.when(output.is_wanted):
                    output.target.store(self._finished(fn, [output._replace(is_wanted=True)]), output.used)
            else:
                self._store_bundle(fn, bundle)

    def _store_bundle(self, fn: Function, bundle: Sequence[Output]) -> None:
        results = self._finished(fn, bundle)
        starts = [place for place, output in enumerate(bundle) if not (place and output.adjoins)]
        for first, stop in itertools.pairwise([*starts, len(bundle)]):
            used = sum(output.used for output in bundle[first:stop])
            with fn.when(bundle[first].is_wanted):
                bundle[first].target.store(results.shuffle(range(first * fn.lanes, stop * fn.lanes)), used)

    def _finished(self, fn: Function, bundle: Sequence[Output]) -> Vector:
        def load(number: int) -> Vector:
            return joined([self._operand(number, output) for output in bundle])

        return self.expr.emit(fn, load, fn.lanes << (len(bundle) - 1).bit_length(), self.target)

    def _operand(self, number: int, output: Output) -> Vector:
        lanes = output.total.lanes
        if number == 0 and self.has_wide_bias:
            return (output.total.converted(FLOAT64) + self._operand(2, output).converted(FLOAT64)).converted(FLOAT32)
        if number == 0:
            return output.total
        if number == 1:
            return (
                output.constants.to(output.residual.element)
                .unless(output.is_wanted, output.residual)
                .load(lanes, output.used)
            )
        return (output.constants + (number - 1) * self.constants_pitch).load(lanes)

    def typed(self, target: Pointer, residual: Pointer) -> tuple[Pointer, Pointer]:
        return target.to(self.target), residual.to(self.residual or FLOAT32)


@dataclass(frozen=True)
class Prologue:
    """What a 1×1 convolution does to each input first, as DenseNet's norm and ReLU or squeeze-and-excite's gate.

    Operand 0 is the input. Each further one has a value for each channel, at its pitch from image to image.
    """

    expr: Expr
    image_pitches: tuple[int, ...]
    image_pixels: int


def constants_pitch(channels: int) -> int:
    """With room for a whole vector to be read from any channel on."""
    return round_up(channels, LINE) + LINE


def pack_constants(rows: Sequence[Array]) -> Floats:
    """The bias, then the epilogue's constants. Each row is of float32 or int32, and keeps its bits."""
    packed = np.zeros((len(rows), constants_pitch(len(rows[0]))), np.float32)
    for row, values in zip(packed, rows, strict=True):
        row.view(np.int32 if values.dtype.kind == "i" else np.float32)[: len(values)] = values
    return packed


class Storage(NamedTuple):
    """The types of a convolution's operands."""

    source: DType = FLOAT32
    target: DType = FLOAT32
    residual: DType = FLOAT32
    weights: DType = FLOAT32


class Operands(NamedTuple):
    """The arguments of every convolution step. `source` is at the first real pixel, inside its zero border."""

    source: Pointer
    target: Pointer
    residual: Pointer  # may be the target itself
    weights: Pointer
    constants: Pointer
    workspace: Pointer
    extras: Pointer  # the addresses of a prologue's further operands
    table: Pointer

    @classmethod
    def read(cls, arguments: Pointer, storage: Storage, convolution: int = 0) -> Self:
        """A chain's step has all but the table for each convolution in turn."""
        *pointers, table = arguments.words(convolution * (len(cls._fields) - 1)).pointers(len(cls._fields))
        typed = (pointer.to(element) for pointer, element in zip(pointers, storage, strict=False))
        return cls._make([*typed, *pointers[len(storage) :], table.to(INT32)])


@dataclass(frozen=True)
class Layer:
    shape: ConvShape
    source: View
    target: View
    residual: View | None = None
    epilogue: Epilogue = Epilogue()
    prologue: Prologue | None = None
    pooled: bool = False  # the target holds the maximum of each 2×2 block of outputs
    source_type: DType = FLOAT32
    zero_point: int = 0  # what the source holds for a zero, and so what its border is filled with

    def storage(self, weights: DType) -> Storage:
        return Storage(self.source_type, self.epilogue.target, self.epilogue.residual or FLOAT32, weights)

    @property
    def corner(self) -> int:
        """From the source's first real pixel to the first one of the first window."""
        return -self.shape.pad_top * self.source.row - self.shape.pad_left * self.source.pixel

    @property
    def windows(self) -> View:
        """The source's pitches from one output pixel to the next."""
        return self.source.strided(self.shape.stride_height, self.shape.stride_width)

    def pitch(self, view: View | None) -> int | None:
        return view.pitch(self.shape.batch, self.shape.out_height, self.shape.out_width) if view else 0

    def offsets(self, down: TiledAxis, across: TiledAxis, columns: int = PIXEL_COLUMNS) -> Offsets:
        """For each tile of outputs: where its windows, its results and its residuals lie."""
        views = self.windows, self.target, self.residual or self.target
        return Offsets(self.shape.batch, down, across, *views, columns, pooling=2 if self.pooled else 1)

    @property
    def pixel_offsets(self) -> Offsets:
        return self.offsets(TiledAxis(self.shape.out_height), TiledAxis(self.shape.out_width))

    def pixel_table(self, most_pixels: int) -> tuple[ItemTable, Table]:
        """For items of at most so many pixels. There is none where each tensor's pixels lie at one pitch."""
        is_even = all(self.pitch(view) is not None for view in (self.windows, self.target, self.residual))
        return ItemTable.of(None if is_even else self.pixel_offsets, most_pixels)
