"""The operations of a lowered graph. Each tensor element is written once, before anything reads it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import onnx

from autotune.core.arrays import Array, Floats
from autotune.core.conv_shape import ConvShape
from autotune.core.dtypes import FLOAT32, INT32, DType
from autotune.core.extents import (
    Size,
)
from autotune.core.precision import Narrowings
from autotune.core.problem import Activation, FusedGroup, Numerics, SizedProblem
from autotune.graph.shapes import Shape
from autotune.graph.values import Constant, Ref, SizeArray, Slot
from autotune.kernels.expression import Expr, X, operand
from autotune.kernels.layer import Epilogue, constants_pitch
from autotune.kernels.layout import AnyTable
from autotune.kernels.ops.recurrence import RecurrentCell
from autotune.kernels.ops.reduction import ReductionKind
from autotune.kernels.ops.resampling import Taps
from autotune.operators import Operator


@dataclass(eq=False, kw_only=True)
class Op:
    name: str
    op_type: str  # of the ONNX node that it came from
    nodes: tuple[int, ...] = ()  # the places of that node and of those fused with it, among the graph's `outcomes`
    sources: tuple[Ref, ...] = ()

    @property
    def targets(self) -> tuple[Ref, ...]:
        return ()

    @property
    def slots_read(self) -> tuple[Slot, ...]:
        return ()

    @property
    def slots_written(self) -> tuple[Slot, ...]:
        return ()


@dataclass(eq=False, kw_only=True)
class Writer(Op):
    target: Ref

    @property
    def targets(self) -> tuple[Ref, ...]:
        return (self.target,)


@dataclass(eq=False, kw_only=True)
class Conv(Writer):
    """The sources are the input and perhaps a residual. They and the target are (batch, height, width, channels).

    If its `dtype` is an integer, so are its input and its bias, and its weights once they are packed.
    """

    shape: ConvShape
    weights: Constant | Slot
    bias: Array
    expr: Expr = X  # with the operands of an Epilogue
    constants: list[Floats] = field(default_factory=list)
    is_product: bool = False  # a matrix product, whose rows are the pixels. They may be different images
    numerics: Numerics = "any"
    dtype: DType = FLOAT32
    zero_point: int = 0  # what its input holds for a zero
    has_wide_bias: bool = False  # as in an Epilogue

    @property
    def slots_read(self) -> tuple[Slot, ...]:
        return (self.weights,) if isinstance(self.weights, Slot) else ()

    def drop_unused_constants(self) -> None:
        used = sorted({int(node.value) for node in self.expr.nodes() if node.op == "operand" and node.value >= 2})
        self.expr = self.expr.substitute({old: operand(new) for new, old in enumerate(used, 2)})
        self.constants = [self.constants[old - 2] for old in used]

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(
            self.expr,
            residual=self.sources[1].tensor.element if len(self.sources) > 1 else None,
            constants_pitch=constants_pitch(self.shape.out_channels) if self.constants else 0,
            target=self.target.tensor.element,
            bias=FLOAT32 if self.dtype == FLOAT32 else INT32,
            has_wide_bias=self.has_wide_bias,
        )

    @property
    def problem(self) -> SizedProblem:
        activation: Activation = "transcendental" if self.expr.is_costly else "clamp"
        numerics: Numerics = "local" if self.is_product else self.numerics
        return SizedProblem((self.shape.typical,), len(self.sources) > 1, activation, numerics, self.dtype)


@dataclass(eq=False, kw_only=True)
class Pool(Writer):
    """The source and the target are (batch, height, width, channels)."""

    kind: ReductionKind
    shape: ConvShape
    scales: AnyTable  # of an average, for each output pixel


@dataclass(eq=False, kw_only=True)
class Map(Writer):
    """The sources are already broadcast to the target's shape."""

    expr: Expr = X


@dataclass(eq=False, kw_only=True)
class Reduce(Writer):
    """The target keeps the reduced axes, with length 1."""

    kind: ReductionKind
    expr: Expr
    finish: Expr

    @property
    def terms(self) -> Size:
        """How many values each result is made of."""
        return math.prod(
            whole for whole, kept in zip(self.sources[0].shape, self.target.shape, strict=True) if kept == 1
        )


@dataclass(eq=False, kw_only=True)
class Resample(Writer):
    axis: int
    taps: Taps


@dataclass(eq=False, kw_only=True)
class Matmul(Writer):
    """The sources are already broadcast to the target's batch axes."""


@dataclass(eq=False, kw_only=True)
class Recurrence(Writer):
    """The time loop of a recurrent layer, with the operands of `recurrence_step`."""

    cell: RecurrentCell
    weights: Constant


@dataclass(eq=False, kw_only=True)
class GridSample(Writer):
    """The sources are an image and the points' rows and columns. All are (batch, height, width, channels)."""

    is_nearest: bool


@dataclass(eq=False, kw_only=True)
class RoiAlign(Writer):
    """The sources are channels-last images and a table of regions."""

    samples: int  # along each side of a bin, or 0 for one to a pixel


@dataclass(eq=False, kw_only=True)
class CopyIn(Writer):
    """From NumPy to native memory."""

    slot: Slot

    @property
    def slots_read(self) -> tuple[Slot, ...]:
        return (self.slot,)


@dataclass(eq=False, kw_only=True)
class CopyOut(Op):
    """From native memory to a fresh NumPy array."""

    slot: Slot

    @property
    def slots_written(self) -> tuple[Slot, ...]:
        return (self.slot,)


@dataclass(eq=False, kw_only=True)
class ReadSizes(Op):
    """From an array of sizes to a NumPy array of their values."""

    sizes: SizeArray
    slot: Slot

    @property
    def slots_written(self) -> tuple[Slot, ...]:
        return (self.slot,)


@dataclass(eq=False, kw_only=True)
class NumpyOp(Op):
    """A node that NumPy runs."""

    operator: Operator
    inputs: tuple[Constant | Slot | None, ...]
    outputs: tuple[Slot, ...]

    @property
    def slots_read(self) -> tuple[Slot, ...]:
        return tuple(value for value in self.inputs if isinstance(value, Slot))

    @property
    def slots_written(self) -> tuple[Slot, ...]:
        return self.outputs


class NamedProduct(NamedTuple):
    """A name and a problem, as any layer has, of a layer that is a matrix product. Its default is by a fixed rule."""

    name: str
    problem: SizedProblem


class NodeOutcome(NamedTuple):
    """What lowering made of one node."""

    name: str
    op_type: str
    way: Literal["constant", "sizes", "native", "view", "numpy", "bodies", "later"]
    reason: str = ""  # why NumPy runs it, why it waits for a later region, or why it does not multiply integers


@dataclass(frozen=True)
class Region:
    """Nodes that are lowered together, once the shapes of their inputs are known.

    A model is one, and so is the body of an If, a Loop or a Scan, and all that follows a shape that depends on data.
    """

    opset: int
    nodes: Sequence[onnx.NodeProto]
    constants: Mapping[str, Constant]
    outputs: Sequence[str]
    stored_values: int  # which bound the work of folding constants
    narrowings: Narrowings = field(default_factory=dict)
    is_body: bool = False


@dataclass(frozen=True)
class Graph:
    """A region, lowered for one set of input shapes. Those may have free sizes."""

    shapes: dict[str, Shape]
    ops: list[Op]
    inputs: dict[str, Slot]
    outputs: dict[str, Constant | Slot]
    chains: list[FusedGroup]  # the layers that could run fused
    outcomes: Sequence[NodeOutcome] = ()
    rest: Region | None = None  # the nodes that must wait for shapes that only this graph's run will tell
    rest_inputs: Mapping[str, Slot | SizeArray] = field(default_factory=dict)  # each is also among the outputs

    @property
    def layers(self) -> list[Conv]:
        """The convolutions and the products with constant weights, which a plan lists."""
        return [op for op in self.ops if isinstance(op, Conv)]

    @property
    def problems(self) -> list[tuple[str, SizedProblem]]:
        """Of the layers, with their names."""
        return [
            NamedProduct(layer.name, layer.problem) if layer.is_product else (layer.name, layer.problem)
            for layer in self.layers
        ]
