"""Running some float32 layers in int16 or int8, as a plan says (docs/design/precision.md).

Whatever writes a narrow tensor encodes it, and whatever reads one decodes it. A conversion is an operation of its own
only where a layer's input cannot be held in the layer's type.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from autotune.compiler.encodings import Encoding, narrow_weights, rescale_epilogue
from autotune.compiler.integer_layers import settle_sums
from autotune.compiler.passes.storage import NarrowTensors, channels_of
from autotune.core.arrays import Floats
from autotune.core.dtypes import FLOAT32, INT8, DType
from autotune.core.precision import Narrowing, Narrowings
from autotune.graph.ops import Conv, Map, Op, Pool
from autotune.graph.values import Constant, Ref
from autotune.kernels.expression import Expr, constant, operand

_MOST_DEPTH = 2**15  # of a sum. Any of bytes then fits int32, and one of words leaves its weights a few bits


def narrowable(layers: Sequence[Conv]) -> list[Conv]:
    """Those that a plan can give a narrow type. It knows them by name."""
    names = Counter(layer.name for layer in layers)
    return [
        layer
        for layer in layers
        if names[layer.name] == 1 and layer.dtype == FLOAT32 and layer.sources[0].is_float32
        if isinstance(layer.weights, Constant) and layer.shape.depth <= _MOST_DEPTH
    ]


def narrowed(ops: list[Op], narrowings: Narrowings) -> list[Op]:
    layers = {
        layer: narrowing
        for layer in narrowable([op for op in ops if isinstance(op, Conv)])
        if (narrowing := narrowings.get(layer.name)) and len(narrowing.calibration.means) == layer.shape.in_channels
    }
    return _Rewriter(ops, layers).rewritten() if layers else ops


class _Rewriter:
    def __init__(self, ops: Sequence[Op], layers: Mapping[Conv, Narrowing]) -> None:
        self._ops = ops
        self._layers = layers
        self._storage = NarrowTensors(ops, layers)
        self._converted: dict[tuple[Ref, DType], Ref] = {}

    def rewritten(self) -> list[Op]:
        ops: list[Op] = []
        for op in self._ops:
            match op:
                case Conv():
                    ops += self._conv(op)
                case Pool():
                    ops += self._pool(op)
                case Map():
                    ops.append(self._map(op))
                case _:
                    ops.append(op)
        for tensor, encoding in self._storage.encodings.items():
            tensor.element = encoding.element
        return ops

    def _conv(self, conv: Conv) -> Iterator[Op]:
        storage, narrowing, sums = self._storage, self._layers.get(conv), None
        if narrowing:
            yield from self._convert_input(conv, Encoding.of(narrowing))
            source = storage.of_image(conv.sources[0])
            assert source
            sums = narrow_weights(conv, narrowing, source)
        residual = storage.of(conv.sources[1]) if len(conv.sources) > 1 else None
        target = storage.of(conv.target)
        if sums or residual or target:
            rescale_epilogue(conv, sums, residual, target)
        if narrowing and narrowing.dtype == INT8:
            settle_sums(conv)
        yield conv

    def _convert_input(self, conv: Conv, wanted: Encoding) -> Iterator[Map]:
        """Unless it is in the right type already. Layers that read the same values share the copy."""
        source = conv.sources[0]
        held = self._storage.of_image(source)
        if held and held.element == wanted.element:
            return
        key = source, wanted.element
        if key not in self._converted:
            self._converted[key] = self._new(source, wanted)
            yield self._conversion(conv, source, self._converted[key])
        conv.sources = self._converted[key], *conv.sources[1:]

    def _pool(self, pool: Pool) -> Iterator[Op]:
        """A maximum is in its input's encoding."""
        storage = self._storage
        source, target = storage.of(pool.sources[0]), storage.of(pool.target)
        if source and target and source.element == target.element and storage.is_all_of_tensor(pool):
            target = storage.encodings[pool.target.tensor] = source
        if source.equals(target) if source else target is None:
            yield pool
        else:
            pooled = self._new(pool.target, source)
            yield replace(pool, target=pooled)
            yield self._conversion(pool, pooled, pool.target)

    def _new(self, like: Ref, encoding: Encoding | None) -> Ref:
        ref = Ref.new(like.shape)
        if encoding:
            self._storage.encodings[ref.tensor] = encoding
        return ref

    def _conversion(self, owner: Op, source: Ref, target: Ref) -> Map:
        return self._map(Map(name=owner.name, op_type="Convert", sources=(source,), target=target))

    def _map(self, op: Map) -> Map:
        storage, sources = self._storage, list(op.sources)
        target = storage.of(op.target)
        if target and storage.is_plain_copy(op) and target.equals(storage.of(op.sources[0])):
            return op

        def factor(ref: Ref, values: Floats) -> Expr:
            """One for each of the Ref's channels."""
            channels = channels_of(ref)
            if (values == values[0]).all() or channels is None:
                return constant(float(values[0]))
            along = [0 if axis == channels.axis else None for axis in range(len(ref.shape))]
            sources.append(Ref.new(values.shape, data=values).rearranged(along).broadcast(ref.shape))
            return operand(len(sources) - 1)

        decoded = {
            number: encoding.steps(operand(number)) * factor(source, encoding.scales)
            for number, source in enumerate(op.sources)
            if (encoding := storage.of(source))
        }
        expr = op.expr.substitute(decoded)
        if target:
            expr = target.stored(expr * factor(op.target, np.reciprocal(target.scales)))
        return replace(op, expr=expr, sources=tuple(sources))
