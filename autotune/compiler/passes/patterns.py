"""Operations that could run as part of a convolution beside them. Whether they do depends on how it is run."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from autotune.core.dtypes import FLOAT32
from autotune.graph.ops import Conv, Map, Op, Pool, Writer
from autotune.graph.values import Constant, Ref, Tensor
from autotune.kernels.conv.fused import is_depthwise, is_pointwise, roles
from autotune.kernels.expression import Expr, operand


class Before(NamedTuple):
    """A Map as a prologue: `expr` of `source` and of `extras`, which do not vary within an image."""

    op: Map
    expr: Expr
    source: Ref
    extras: tuple[Ref, ...]


class Neighbours:
    def __init__(self, ops: Sequence[Op]) -> None:
        self._ops = ops
        self._readers: dict[Tensor, list[Op]] = defaultdict(list)
        self._writers: dict[Tensor, list[Op]] = defaultdict(list)
        for op in ops:
            for source in op.sources:
                self._readers[source.tensor].append(op)
            for target in op.targets:
                self._writers[target.tensor].append(op)

    def readers(self, tensor: Tensor) -> list[Op]:
        return self._readers[tensor]

    def writers(self, tensor: Tensor) -> list[Op]:
        return self._writers[tensor]

    def sole_reader(self, op: Writer) -> Op | None:
        """The operation that takes just what `op` writes as its first source, if nothing else touches that."""
        readers, writers = self._readers[op.target.tensor], self._writers[op.target.tensor]
        return readers[0] if len(readers) == len(writers) == 1 and readers[0].sources[0] == op.target else None

    def sole_writer(self, op: Op) -> Writer | None:
        """The only operation to write the tensor of `op`'s first source, if nothing else reads that."""
        readers, writers = self._readers[op.sources[0].tensor], self._writers[op.sources[0].tensor]
        return writers[0] if len(readers) == len(writers) == 1 and isinstance(writers[0], Writer) else None

    def chains(self) -> list[tuple[Conv, ...]]:
        """Each depthwise convolution with those of its neighbours that it can be fused with. No two overlap."""
        found: list[tuple[Conv, ...]] = []
        taken: set[Op] = set()
        for middle in self._ops:
            if isinstance(middle, Conv) and is_depthwise(middle.shape):
                first, last = self.sole_writer(middle), self.sole_reader(middle)
                chain = [middle]
                if isinstance(first, Conv) and first not in taken and self._links(first, middle):
                    chain.insert(0, first)
                if isinstance(last, Conv) and not is_depthwise(last.shape) and self._links(middle, last):
                    chain.append(last)
                if roles([conv.shape for conv in chain]):
                    found.append(tuple(chain))
                    taken.update(chain)
        return found

    def _links(self, a: Conv, b: Conv) -> bool:
        plain = all(not conv.is_product and isinstance(conv.weights, Constant) for conv in (a, b))
        return (
            plain
            and a.dtype == b.dtype
            and len(a.sources) == 1
            and self.sole_reader(a) is b
            and bool(roles([a.shape, b.shape]))
        )

    def before(self, conv: Conv) -> Before | None:
        """A per-channel step that only this 1×1 convolution reads."""
        op = self.sole_writer(conv)
        if not isinstance(op, Map) or not is_pointwise(conv.shape) or op.expr.is_costly or len(op.sources) < 2:
            return None
        if conv.dtype != FLOAT32 or (axes := conv.sources[0].axes_in(op.target)) is None:
            return None
        images = [source.rearranged(axes) for source in op.sources]
        order = sorted(range(len(images)), key=lambda number: not images[number].moves_along(1, 2))
        source, *extras = (images[number] for number in order)
        if not all(image.is_dense_last and image.is_float32 for image in images) or any(
            extra.moves_along(1, 2) for extra in extras
        ):
            return None
        return Before(op, op.expr.substitute({old: operand(new) for new, old in enumerate(order)}), source, (*extras,))

    def pool_after(self, conv: Conv) -> Pool | None:
        """A 2×2 max pool that alone reads this convolution, and can just as well come before its activation."""
        pool = self.sole_reader(conv)
        if not isinstance(pool, Pool) or pool.kind != "max" or len(conv.sources) > 1 or pool.shape.is_padded:
            return None
        shape = pool.shape
        steps = shape.kernel_height, shape.kernel_width, shape.stride_height, shape.stride_width
        is_plain = steps == (2, 2, 2, 2) and shape.dilation_height == shape.dilation_width == 1
        return pool if is_plain and conv.target.is_float32 and _keeps_order(conv.expr) else None


def _keeps_order(expr: Expr) -> bool:
    if expr.op in ("at_least", "at_most"):
        return expr.args[1].op == "constant" and _keeps_order(expr.args[0])
    return expr == operand(0)
