"""The reduction of a matrix product, as loops over runs of adjacent inputs."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

from autotune.core.dtypes import INT32
from autotune.core.extents import is_fixed
from autotune.jit.function import Function
from autotune.jit.values import Index, Pointer
from autotune.kernels.layer import Layer
from autotune.kernels.layout import ceil_div

UNROLL = 4


@dataclass(frozen=True)
class Runs:
    """Where one pixel's inputs lie: runs of `length` adjacent values, under loops of (count, step).

    With `listed` taps, each tile has a row in a table instead: how many of the taps it needs, then each
    one's offset and number.

    A step of the reduction takes a `group` of inputs. A run's last step may read past its end, where the weights are 0.
    """

    length: int
    loops: tuple[tuple[int, int], ...] = ()
    listed: int = 0
    streams: int = 1  # equal parts of a run that are read side by side
    group: int = 1

    @classmethod
    def of(cls, layer: Layer, joins_taps: bool = True) -> Self:
        """With `joins_taps`, taps that lie end to end make one run."""
        shape, length, loops = layer.shape, layer.shape.group_inputs, list[tuple[int, int]]()
        for count, step in (
            (shape.kernel_width, shape.dilation_width * layer.source.pixel),
            (shape.kernel_height, shape.dilation_height * layer.source.row),
        ):
            if joins_taps and step == length and not loops:
                length *= count
            elif count > 1:
                loops.insert(0, (count, step))
        return cls(length, tuple(loops))

    @property
    def count(self) -> int:
        return self.listed or math.prod(count for count, _ in self.loops)

    @property
    def depth(self) -> int:
        return self.length * self.count

    @property
    def steps(self) -> int:
        """In one run."""
        return self.length if self.group == 1 else ceil_div(self.length, self.group)

    @property
    def list_pitch(self) -> int:
        return 1 + 2 * self.listed

    @property
    def unroll(self) -> int:
        if not is_fixed(self.length):
            return UNROLL
        if self.steps <= 9:
            return self.steps
        return next((factor for factor in (UNROLL, 3, 7, 5) if self.steps % factor == 0), UNROLL)

    def starts(self, fn: Function, taps: Pointer) -> Iterator[tuple[Index, Index]]:
        """Loop over the runs, giving each one's offset in the source and its number."""
        with ExitStack() as loops:
            offset: Index = 0
            run: Index = 0
            for count, step in self.loops:
                index = loops.enter_context(fn.loop(count))
                offset, run = offset + index * step, run * count + index
            if self.listed:
                entry = taps.to(INT32) + 1 + loops.enter_context(fn.loop(taps.int32())) * 2
                offset, run = entry.int32(0), entry.int32(1)
            yield offset, run

    def chunks(self, fn: Function, taps: Pointer) -> Iterator[tuple[Index, Index, int]]:
        """Loop over the reduction, giving the offset in the source, the number of the step, and how many steps."""
        for offset, run in self.starts(fn, taps):
            for start, count in self._within_run(fn):
                yield offset + start * self.group, run * self.steps + start, count

    def _within_run(self, fn: Function) -> Iterator[tuple[Index, int]]:
        if self.streams == 1:
            yield from fn.chunks(self.steps, self.unroll)
            return
        part = self.steps // self.streams
        with fn.loop(part) as start:
            for first in range(0, part * self.streams, part):
                yield start + first, 1
        if rest := self.steps % self.streams:
            yield self.steps - rest, rest
