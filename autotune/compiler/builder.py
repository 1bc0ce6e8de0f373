"""What lowering rules build a graph with."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from autotune.core.arrays import Array
from autotune.core.dtypes import DTYPES, FLOAT32, UINT8, DType
from autotune.core.extents import (
    is_equal,
    large,
)
from autotune.errors import AutotuneError
from autotune.graph.ops import Conv, CopyIn, CopyOut, Map, NumpyOp, Op, ReadSizes, Reduce
from autotune.graph.shapes import Shape, broadcast_shape, is_empty, shape_now
from autotune.graph.values import Constant, Ref, SizeArray, Slot, Tensor, Value, Widened
from autotune.kernels.expression import Expr, X, constant, operand
from autotune.kernels.ops.reduction import ReductionKind
from autotune.operators.budget import spend_work
from autotune.system import limits

Rule = Callable[..., Ref | Widened | Sequence[Ref | Widened]]
_SomeOp = TypeVar("_SomeOp", bound=Op)
MOST_OPERANDS = 32  # a formula is as deep as it has operands, and is walked by recursion


class Unsupported(Exception):
    """No kernel takes this form of the node, so NumPy runs it. The message says why."""


def known(value: Value) -> Array:
    """The contents of a value that must be a constant."""
    if not isinstance(value, Constant):
        raise Unsupported("one of its settings is computed during the run")
    return value.load()


def known_or_none(value: Value | None) -> Array | None:
    return None if value is None else known(value)


def known_sizes(value: Value | None) -> Array | None:
    """The same for a setting that may hold free sizes."""
    return value.items if isinstance(value, SizeArray) else known_or_none(value)


def shape_of(value: Value) -> Shape:
    """Of a value that native code can hold."""
    if value.shape is None:
        raise Unsupported("the shape of an input depends on the data")
    if value.dtype != np.float32:
        raise Unsupported(f"it works on {value.dtype or 'values of an unknown type'}, for which it is not compiled")
    if is_empty(value.shape):
        raise Unsupported("an input is empty")
    return value.shape


class Coding(NamedTuple):
    """How stored integers stand for numbers: as `(integer - zero_point) * scale`."""

    scale: float = 1.0
    zero_point: int = 0

    def decoded(self, stored: Expr) -> Expr:
        centred = stored - self.zero_point if self.zero_point else stored
        return centred if self.scale == 1 else centred.apply("scale", self.scale)

    def encoded(self, value: Expr) -> Expr:
        """As a byte."""
        return (value if self.scale == 1 else value / self.scale).quantised(self.zero_point)


class Coded(NamedTuple):
    stored: Ref
    coding: Coding


class Builder:
    """Rules see only float32 tensors. One that was decoded from integers remembers them, and whatever can read those
    instead does. If all its readers can, it is never written.
    """

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.name = self.op_type = ""  # of the node being lowered
        self.node = 0  # its place among the graph's outcomes
        self.joins: dict[tuple[int, tuple[Ref, ...]], Ref] = {}  # each Concat's result, by its axis and parts
        self.zero_pads: list[tuple[Ref, Ref, list[tuple[int, int]]]] = []  # padded, unpadded, widths by axis
        self.remarks: dict[int, str] = {}  # on how a node is compiled, by its place
        self._codes: dict[Tensor, tuple[Tensor, Coding]] = {}
        self._decoded: dict[tuple[Tensor, Coding], Tensor] = {}
        self._encoded: dict[tuple[Ref, Coding], Ref] = {}
        self._writers: dict[Tensor, list[Op]] = defaultdict(list)
        self._moves: set[Op] = set()  # what `write` and `fill` have added
        self._natives: dict[Value, Ref] = {}
        self._convolved: set[Tensor] = set()  # the results of convolutions, and what is mapped from those as it lies
        self._widened: dict[Slot, Ref] = {}
        self._slots: dict[Value, Slot] = {}
        self._copies: dict[tuple[Ref, tuple[int, ...]], Ref] = {}

    def add(self, kind: type[_SomeOp], /, **fields: Any) -> _SomeOp:
        op = kind(name=self.name, op_type=self.op_type, nodes=(self.node,), **fields)
        self.ops.append(op)
        for target in op.targets:
            self._writers[target.tensor].append(op)
        if isinstance(op, Conv) or any(self._is_laid_like_convolved(op, source) for source in op.sources):
            self._convolved.update(target.tensor for target in op.targets)
        limits.check_count(len(self.ops), limits.MAX_OPERATIONS, "the model", "operations", "split it")
        return op

    def _is_laid_like_convolved(self, op: Op, source: Ref) -> bool:
        return isinstance(op, Map) and source.tensor in self._convolved and source.strides == op.target.strides

    def native(self, value: Value) -> Ref:
        if isinstance(value, Ref):
            return value
        if value not in self._natives:
            if isinstance(value, Constant):
                limits.check_memory(4 * math.prod(shape_of(value)), "a constant")
                spend_work(math.prod(value.shape))
                self._natives[value] = Ref.new(shape_of(value), data=value.load())
            else:
                target = Ref.new(shape_of(value))
                self._natives[value] = self.add(CopyIn, slot=value, target=target).target
        return self._natives[value]

    def widened(self, slot: Slot) -> Ref:
        """In float32, from one of the other types that kernels can load."""
        if slot not in self._widened:
            assert slot.dtype is not None
            shape = shape_of(replace(slot, dtype=FLOAT32.numpy))
            stored = self.add(CopyIn, slot=slot, target=Ref.new(shape, element=DTYPES[slot.dtype.name])).target
            if stored.tensor.element == UINT8:
                self._widened[slot] = self.decoded(stored, Coding())
            else:
                self._widened[slot] = self.add(Map, target=Ref.new(shape), sources=(stored,)).target
        return self._widened[slot]

    def decoded(self, stored: Ref, coding: Coding) -> Ref:
        """The numbers that these integers stand for."""
        key = stored.tensor, coding
        if key not in self._decoded:
            twin = self._decoded[key] = Tensor(stored.tensor.shape)
            self._codes[twin] = key
            self.add(Map, target=twin.whole, sources=(stored.tensor.whole,), expr=coding.decoded(X))
        return stored.within(self._decoded[key])

    def coded(self, ref: Ref) -> Coded | None:
        """The integers that it was decoded from, if any."""
        if ref.tensor not in self._codes:
            return None
        tensor, coding = self._codes[ref.tensor]
        return Coded(ref.within(tensor), coding)

    def encoded(self, ref: Ref, coding: Coding) -> Ref:
        """In bytes. A tensor that was put together from pieces, as by Concat or Pad, is encoded piece by piece."""
        coded = self.coded(ref)
        if coded and coded.coding == coding and coded.stored.tensor.element == UINT8:
            return coded.stored
        if (ref, coding) not in self._encoded:
            pieces = [op for op in self._writers[ref.tensor] if isinstance(op, Map) and op in self._moves]
            if pieces and pieces == self._writers[ref.tensor]:
                result = ref.within(Tensor(ref.tensor.shape, UINT8))
                for piece in pieces:
                    target, expr = piece.target.within(result.tensor), coding.encoded(piece.expr)
                    self.add(Map, target=target, sources=piece.sources, expr=expr).nodes += piece.nodes
            else:
                result = self.map(coding.encoded, ref, element=UINT8)
            self._encoded[ref, coding] = result
        return self._encoded[ref, coding]

    def host(self, value: Value) -> Constant | Slot:
        """The value as NumPy code can read it."""
        if isinstance(value, Constant | Slot):
            return value
        if value not in self._slots:
            slot = self._slots[value] = Slot(self.name, value.dtype, value.shape)
            if isinstance(value, SizeArray):
                self.add(ReadSizes, sizes=value, slot=slot)
            else:
                self.add(CopyOut, sources=(self._stored(value),), slot=slot)
        return self._slots[value]

    def _stored(self, value: Ref | Widened) -> Ref:
        """In its own type, and in rows, since NumPy is slow at transposing."""
        if isinstance(value, Widened):
            target = Ref.new(value.shape, element=DTYPES[value.dtype.name])
            self.write(target, value.ref)
            return target
        if not value.is_float32:  # sums, which a copy through float32 would round
            return value
        return self.dense_last(value) if value.shape else value

    def in_numpy(self, function: Callable[..., Array], shape: Shape, *values: Value) -> Slot:
        """A float32 array of this shape, which `function` makes from the values in each run."""
        slot, name = Slot(self.name, FLOAT32.numpy, shape), f"node {self.name!r} ({self.op_type})"

        def operator(arrays: Sequence[Array]) -> list[Array]:
            try:
                return [function(*arrays)]
            except (AutotuneError, TypeError, ValueError) as error:
                kind = type(error) if isinstance(error, AutotuneError) else AutotuneError
                raise kind(f"{name}: {error}") from None

        self.add(NumpyOp, operator=operator, inputs=tuple(map(self.host, values)), outputs=(slot,))
        return slot

    def write(self, target: Ref, source: Ref) -> None:
        expr, sources = self._operands(lambda x: x, [source], target.shape)
        self._moves.add(self.add(Map, target=target, sources=sources, expr=expr))

    def fill(self, target: Ref, value: float) -> None:
        self._moves.add(self.add(Map, target=target, expr=constant(value)))

    def copy(self, source: Ref, order: Sequence[int]) -> Ref:
        if coded := self._copyable(source):
            return self.decoded(self.copy(coded.stored, order), coded.coding)
        key = source, tuple(order)
        if key not in self._copies:
            self._copies[key] = Ref.new(source.shape, order, element=source.tensor.element)
            self.add(Map, target=self._copies[key], sources=(source,)).op_type = "Reorder"
        return self._copies[key]

    def _copyable(self, ref: Ref) -> Coded | None:
        """Its integers, if a copy of them is exact and smaller."""
        coded = self.coded(ref)
        return coded if coded and coded.stored.tensor.element.bytes < FLOAT32.bytes else None

    def dense_last(self, source: Ref) -> Ref:
        return source if source.is_dense_last else self.copy(source, range(len(source.shape)))

    def reshape(self, source: Ref, shape: Shape) -> Ref:
        if not is_equal(math.prod(shape), source.size):
            raise ValueError(f"shape {shape_now(source.shape)} cannot become {shape_now(shape)}")
        if view := source.reshaped(shape):
            return view
        if coded := self._copyable(source):
            return self.decoded(self.reshape(coded.stored, shape), coded.coding)
        # Stay channels-last where the copy can, as in a channel shuffle.
        order = [0, 2, 3, 1] if len(shape) == 4 and not source.is_dense_last else None
        result = Ref.new(shape, order, element=source.tensor.element)
        if not result.reshaped(source.shape):
            result = Ref.new(shape, element=source.tensor.element)
        self.write(result.reshaped(source.shape) or result, source)
        return result

    def map(self, formula: Callable[..., Expr], *values: Value, element: DType = FLOAT32) -> Ref:
        """`formula` of the values, broadcast against each other. An integer `element` must hold every result."""
        if len(values) > MOST_OPERANDS:
            raise Unsupported(f"it has more than {MOST_OPERANDS} inputs")
        shape = broadcast_shape(*map(shape_of, values))
        expr, sources = self._operands(formula, values, shape)
        target = Ref.new(shape, self.leading_order(sources), element=element)
        return self.add(Map, target=target, sources=sources, expr=expr).target

    def reduce(
        self,
        kind: ReductionKind,
        axes: Sequence[int],
        *values: Value,
        formula: Callable[..., Expr] = lambda x: x,
        finish: Expr = X,
    ) -> Ref:
        """`finish` of the sum or maximum of `formula` along `axes`, which stay with length 1."""
        shape = broadcast_shape(*map(shape_of, values))
        expr, sources = self._operands(formula, [self.native(values[0]), *values[1:]], shape)
        target = Ref.new(tuple(1 if axis in axes else extent for axis, extent in enumerate(shape)), sources[0].order)
        return self.add(Reduce, target=target, sources=sources, kind=kind, expr=expr, finish=finish).target

    def mean(self, axes: Sequence[int], x: Value) -> Ref:
        return self.reduce("sum", axes, x, finish=X / math.prod(shape_of(x)[axis] for axis in axes))

    def leading_order(self, sources: Sequence[Ref]) -> list[int] | None:
        """The layout of the source that matters most: a large, computed one, laid out by a convolution if any is."""

        def weight(source: Ref) -> tuple[int, bool, bool, bool]:
            moving = math.prod(
                extent for extent, stride in zip(source.shape, source.strides, strict=True) if stride != 0
            )
            is_channels_last = source.order != sorted(source.order)
            return large(moving), source.tensor.data is None, source.tensor in self._convolved, is_channels_last

        return max(sources, key=weight).order if sources else None

    def _operands(
        self, formula: Callable[..., Expr], values: Sequence[Value], shape: Shape
    ) -> tuple[Expr, tuple[Ref, ...]]:
        sources: dict[Ref, Expr] = {}

        def leaf(value: Value) -> Expr:
            if isinstance(value, Constant) and math.prod(value.shape) == 1:
                return constant(value.load().item())
            ref = self.native(value).broadcast(shape)
            stored, coding = self.coded(ref) or (ref, Coding())
            return coding.decoded(sources.setdefault(stored, operand(len(sources))))

        return formula(*map(leaf, values)), tuple(sources)
