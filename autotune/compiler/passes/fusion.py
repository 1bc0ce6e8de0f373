"""Merging elementwise operations into each other, and into the convolution before them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from autotune.core.arrays import Array, Floats
from autotune.core.dtypes import FLOAT32, INT16, UINT8
from autotune.core.extents import (
    is_fixed,
)
from autotune.graph.ops import Conv, Map, Op, Writer
from autotune.graph.values import Constant, Ref, Tensor, digest
from autotune.kernels.conv import rowwise
from autotune.kernels.expression import Expr, X, operand

_LARGEST_EXPRESSION = 160
_MOST_SOURCES = 8
_EPILOGUE_TYPES = {FLOAT32, UINT8, INT16}
_MOST_SCALINGS = 16
_LARGEST_FACTOR = 1e12
_LARGEST_SCALED_BIAS = 1e3  # its rounding error, 6e-5, is what is left where the sum cancels it

# Given a Map, the operation that writes one of its sources, and that source: the two as one, if they can be.
_Fusion = Callable[[Map, Writer, Ref], Writer | None]


def fuse(ops: list[Op]) -> list[Op]:
    # Convolutions go first, one Map at a time, so each takes as much as it can. What reads a value twice,
    # as SiLU does, must become one Map before it can follow. Transposes would block both, and go last.
    for fusion in _into_conv, _into_map, _into_conv, _into_transposing_map:
        ops = _apply(fusion, ops)
    return ops


def _apply(fusion: _Fusion, ops: list[Op]) -> list[Op]:
    readers: dict[Tensor, set[int]] = defaultdict(set)
    writers: dict[Tensor, list[int]] = defaultdict(list)
    for index, op in enumerate(ops):
        for source in op.sources:
            readers[source.tensor].add(index)
        for target in op.targets:
            writers[target.tensor].append(index)
    result: dict[int, Op] = dict(enumerate(ops))

    def candidates(index: int, op: Map) -> Iterator[tuple[int, Writer]]:
        for source in sorted(op.sources, key=lambda source: writers[source.tensor], reverse=True):
            alone = sum(other.tensor is source.tensor for other in op.sources) == 1
            if alone and readers[source.tensor] == {index} and len(writers[source.tensor]) == 1:
                [earlier] = writers[source.tensor]
                writer = result[earlier]
                if isinstance(writer, Writer) and (merged := fusion(op, writer, source)):
                    yield earlier, merged

    for index in range(len(ops)):
        while isinstance(op := result[index], Map) and (found := next(candidates(index, op), None)):
            earlier, result[index] = found
            for source in result.pop(earlier).sources:
                readers[source.tensor] = readers[source.tensor] - {earlier} | {index}
    return list(result.values())


def _into_map(op: Map, writer: Writer, source: Ref) -> Map | None:
    return _into_transposing_map(op, writer, source) if source.order == op.target.order else None


def _into_transposing_map(op: Map, writer: Writer, source: Ref) -> Map | None:
    if not isinstance(writer, Map) or (axes := source.axes_in(writer.target)) is None:
        return None
    sources: dict[Ref, Expr] = {}

    def number(ref: Ref) -> Expr:
        return sources.setdefault(ref, operand(len(sources)))

    inner = writer.expr.substitute({i: number(ref.rearranged(axes)) for i, ref in enumerate(writer.sources)})
    expr = op.expr.substitute({i: inner if ref == source else number(ref) for i, ref in enumerate(op.sources)})
    if expr.size > _LARGEST_EXPRESSION or len(sources) > _MOST_SOURCES:
        return None
    named, other = (op, writer) if op.expr != X else (writer, op)
    nodes = named.nodes + other.nodes
    return Map(name=named.name, op_type=named.op_type, nodes=nodes, target=op.target, sources=tuple(sources), expr=expr)


def _into_conv(op: Map, conv: Writer, source: Ref) -> Conv | None:
    if not isinstance(conv, Conv) or (axes := conv.target.axes_in(source)) is None:
        return None
    types = {FLOAT32} if rowwise.applies(conv.shape, conv.dtype) else _EPILOGUE_TYPES
    if not all(ref.tensor.element in types or ref == source for ref in (op.target, *op.sources)):
        return None
    target, sources, constants = op.target.rearranged(axes), list(conv.sources), list(conv.constants)
    operands = {}
    for number, ref in enumerate(op.sources):
        image = ref.rearranged(axes)
        if ref == source:
            operands[number] = conv.expr
        elif ref.tensor.data is not None and not image.moves_along(0, 1, 2) and is_fixed(image.offset):
            constants.append(ref.tensor.data.ravel()[image.offset + np.arange(image.shape[3]) * image.strides[3]])
            operands[number] = operand(1 + len(constants))
        elif image.is_dense_last and len(sources) == 1:
            sources.append(image)
            operands[number] = operand(1)
        else:
            return None
    expr = (_with_reciprocals(op.expr) if conv.dtype == FLOAT32 and source.is_float32 else op.expr).substitute(operands)
    if not target.is_dense_last or expr.size > _LARGEST_EXPRESSION:
        return None
    conv.target, conv.sources, conv.expr, conv.constants = target, tuple(sources), expr, constants
    conv.nodes += op.nodes
    if conv.dtype == FLOAT32:
        _fold_linear(conv)
    return conv


def _with_reciprocals(expr: Expr) -> Expr:
    """Only for sums that are rounded anyway: 41 * (1 / 41) is below 1, which a Floor of an index would show."""
    args = tuple(map(_with_reciprocals, expr.args))
    if expr.op == "div" and args[1].op == "constant" and 1e-30 < abs(args[1].value) < 1e30:
        return args[0] * (1 / args[1].value)
    return expr.with_args(args)


def _fold_linear(conv: Conv) -> None:
    """Move each scale and shift that comes straight after the sum into the weights and the bias."""
    while len(users := {node for node in conv.expr.nodes() if X in node.args}) == 1:
        [user] = users
        if user.op not in ("add", "sub", "mul") or (user.op == "sub" and user.args[0] != X):
            break
        values = _per_channel(conv, user.args[user.args[0] == X])
        if values is None or not np.isfinite(values).all():
            break
        if user.op != "mul":
            conv.bias = conv.bias + values if user.op == "add" else conv.bias - values
        elif isinstance(conv.weights, Constant) and conv.weights.changes < _MOST_SCALINGS and _folds(conv, values):
            conv.bias, conv.weights = conv.bias * values, _scaled(conv.weights, values)
        else:
            break
        conv.expr = conv.expr.replace({user: X})
    conv.drop_unused_constants()


def _folds(conv: Conv, factors: Floats) -> bool:
    """Whether the weights and the bias can take these factors: neither may overflow, vanish, or cancel grossly."""
    sizes = np.abs(factors[factors != 0])
    is_moderate = ((sizes > 1 / _LARGEST_FACTOR) & (sizes < _LARGEST_FACTOR)).all()
    return bool(is_moderate and np.abs(conv.bias * factors).max() < _LARGEST_SCALED_BIAS)


def _per_channel(conv: Conv, leaf: Expr) -> Floats | None:
    if leaf.op == "constant":
        return np.full(conv.shape.out_channels, leaf.value, np.float32)
    return conv.constants[int(leaf.value) - 2] if leaf.op == "operand" and leaf.value >= 2 else None


def _scaled(weights: Constant, factors: Floats) -> Constant:
    def scale(array: Array) -> Array:
        return array * factors.reshape(-1, *[1] * (array.ndim - 1))

    return replace(weights, quantised=None).derived(digest(factors), weights.shape, scale)
