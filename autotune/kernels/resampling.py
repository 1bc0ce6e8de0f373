"""Each output along one axis as a weighted sum of a few inputs: Resize in every mode, and Gather."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.jit.function import Function, Routine
from autotune.jit.target import Target
from autotune.jit.values import Index, Int, Pointer, Vector
from autotune.kernels.layout import Floats, Step, Table
from autotune.kernels.nest import Axis, Nest, load_strided, simplified


@dataclass(frozen=True)
class ResampleKernel(Routine):
    """Its two tables are operands of the nest that move only along the resampled axis."""

    nest: Nest
    taps: int
    weighted: bool

    def emit(self, fn: Function, arguments: Pointer, item: Int, scratch: Pointer) -> None:
        for at, count in self.nest.visit(fn, arguments.pointers(4), item):
            for start in range(0, count, fn.lanes):
                self._sum(fn, at, start, min(fn.lanes, count - start))

    def _sum(self, fn: Function, at: Sequence[Pointer], start: int, used: int) -> None:
        (target, source, offsets, weights), stride = at, self.nest.axes[-1].strides[1]
        lanes = fn.lanes if used > 1 else 1

        def value(tap: Index) -> Vector:
            return load_strided(source + offsets.int32(tap) + start * stride, stride, lanes, used)

        total = fn.register(value(0) * weights.broadcast(lanes) if self.weighted else value(0))
        for first, taps in fn.chunks(self.taps - 1, 3):
            for tap in range(1, taps + 1):
                total.add_product(value(first + tap), (weights + first + tap).broadcast(lanes))
        (target + start).store(total.value, used)


def resample_step(
    shape: Sequence[int], strides: Sequence[Sequence[int]], axis: int, indices: Table, weights: Floats, target: Target
) -> Step:
    """The operands are the result, of `shape`, and the source. `indices` and `weights` are `[output][tap]`."""
    taps = indices.shape[1]
    axes = simplified(
        [
            Axis(extent, (written, 0, taps, taps) if number == axis else (written, read, 0, 0))
            for number, (extent, written, read) in enumerate(zip(shape, *strides, strict=True))
        ]
    )
    vectorised = bool(axes) and axes[-1].strides[0] == 1 and not axes[-1].strides[2]
    nest = Nest.of(axes, 4, 4 * target.lanes if vectorised else 1, cost=taps)
    tables = (indices * strides[1][axis]).astype(np.int32), weights
    return Step(ResampleKernel(nest, taps, taps > 1 or bool((weights != 1).any())), nest.items, tables)
