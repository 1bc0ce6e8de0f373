"""The register tile under every matrix product: a few pixels by a few vectors of output channels."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

from autotune.jit.function import Function, Register, Routine
from autotune.jit.values import Index, Int, Pointer
from autotune.kernels.layer import Epilogue, Layer
from autotune.kernels.layout import LINE

TABLE_COLUMNS = 3  # source, target, residual
UNROLL = 4


@dataclass(frozen=True)
class Runs:
    """Where one pixel's inputs lie: runs of `length` adjacent floats, under loops of (count, step)."""

    length: int
    loops: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(cls, layer: Layer) -> Self:
        shape, length, loops = layer.shape, layer.shape.group_inputs, list[tuple[int, int]]()
        for count, step in (
            (shape.kernel_width, shape.dilation_width * layer.source.pixel),
            (shape.kernel_height, shape.dilation_height * layer.source.row),
        ):
            if step == length and not loops:
                length *= count
            elif count > 1:
                loops.insert(0, (count, step))
        return cls(length, tuple(loops))

    @property
    def depth(self) -> int:
        return self.length * math.prod(count for count, _ in self.loops)

    @property
    def unroll(self) -> int:
        if self.length <= 9:
            return self.length
        return next((factor for factor in (UNROLL, 3, 7, 5) if self.length % factor == 0), UNROLL)

    def chunks(self, fn: Function) -> Iterator[tuple[Index, Index, int]]:
        """Loop over the reduction, giving the offset in the source, the index in the weights and a length."""
        with ExitStack() as loops:
            offset: Index = 0
            run: Index = 0
            for count, step in self.loops:
                index = loops.enter_context(fn.loop(count))
                offset, run = offset + index * step, run * count + index
            for start, length in fn.chunks(self.length, self.unroll):
                yield offset + start, run * self.length + start, length


@dataclass(frozen=True)
class Tile(Routine):
    """`rows` pixels times a panel of weights, `[k][width]` at `weight_pitch`.

    A pitch of None means that the pixels are found in the table, so they may lie in several rows or images.
    """

    rows: int
    width: int  # output channels
    weight_pitch: int
    runs: Runs
    source_pitch: int | None
    target_pitch: int | None
    residual_pitch: int | None = 0
    epilogue: Epilogue | None = None  # None for a bare product, without a bias
    prefetches: int = 0  # lines of the next panel asked for in each turn of the inner loop
    partial_pitch: int = 0  # when the reduction takes several calls: of the sums carried between them
    padded_weights: bool = True

    @property
    def label(self) -> str:
        return f"tile_{self.rows}x{self.width}"

    def emit(
        self,
        fn: Function,
        source: Pointer,
        weights: Pointer,
        target: Pointer,
        residual: Pointer,
        table: Pointer,
        constants: Pointer,
        ahead: Pointer,
        ahead_step: Int,
        partial: Pointer,
        calls_before: Int,
        calls_after: Int,
    ) -> None:
        columns = range(0, self.width, fn.lanes)
        firsts = [(constants + column).load(fn.lanes) if self.epilogue else fn.splat(0.0) for column in columns]
        sums = [[fn.register(first) for first in firsts] for _ in range(self.rows)]
        carried = [
            (partial + (row * self.partial_pitch + column), total)
            for row in range(self.rows if self.partial_pitch else 0)
            for column, total in zip(columns, sums[row], strict=True)
        ]
        with fn.when(calls_before > 0 if carried else False):
            for place, total in carried:
                total.set(place.load(fn.lanes))
        with fn.when(calls_after.equals(0) if carried else True):
            self._prefetch_results(target, residual, table)

        self._accumulate(fn, self._pixels(source, self.source_pitch, table, 0), weights, sums, ahead, ahead_step)

        with fn.when(calls_after > 0 if carried else False):
            for place, total in carried:
                place.store(total.value)
        with fn.when(calls_after.equals(0) if carried else True):
            self._store(fn, sums, target, residual, table, constants)

    def _pixels(self, base: Pointer, pitch: int | None, table: Pointer, column: int) -> Iterator[Pointer]:
        for row in range(self.rows):
            yield base + (table.int32(row * TABLE_COLUMNS + column) if pitch is None else row * pitch)

    def _prefetch_results(self, target: Pointer, residual: Pointer, table: Pointer) -> None:
        if self.epilogue is None:
            return
        pixels = list(self._pixels(target, self.target_pitch, table, 1))
        if self.epilogue.residual:
            pixels += self._pixels(residual, self.residual_pitch, table, 2)
        for pixel in pixels:
            for line in range(0, self.width, LINE):
                (pixel + line).prefetch(3)

    def _accumulate(
        self,
        fn: Function,
        sources: Iterator[Pointer],
        panel: Pointer,
        sums: Sequence[Sequence[Register]],
        ahead: Pointer,
        ahead_step: Int,
    ) -> None:
        pixels = list(sources)
        fetched = fn.counter(0)
        for offset, first, length in self.runs.chunks(fn):
            if self.prefetches:
                position = fetched.word()
                for line in range(self.prefetches):
                    (ahead + position + line * LINE).prefetch(2)
                fetched.set_word(position + ahead_step)
            inputs, block = [pixel + offset for pixel in pixels], panel + first * self.weight_pitch
            for k in range(length):
                weights = [
                    (block + (k * self.weight_pitch + column)).load(
                        fn.lanes, None if self.padded_weights else min(fn.lanes, self.width - column)
                    )
                    for column in range(0, self.width, fn.lanes)
                ]
                for pixel, totals in zip(inputs, sums, strict=True):
                    value = (pixel + k).broadcast(fn.lanes)
                    for total, weight in zip(totals, weights, strict=True):
                        total.add_product(value, weight)

    def _store(
        self,
        fn: Function,
        sums: Sequence[Sequence[Register]],
        target: Pointer,
        residual: Pointer,
        table: Pointer,
        constants: Pointer,
    ) -> None:
        targets = self._pixels(target, self.target_pitch, table, 1)
        residuals = self._pixels(residual, self.residual_pitch, table, 2)
        for totals, pixel, addend in zip(sums, targets, residuals, strict=True):
            for total, column in zip(totals, range(0, self.width, fn.lanes), strict=True):
                value, used = total.value, min(fn.lanes, self.width - column)
                if self.epilogue:
                    value = self.epilogue.emit(fn, value, addend + column, constants + column, used)
                (pixel + column).store(value, used)
