"""The register tile under every matrix product: a few pixels by a few vectors of output channels."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autotune.core.dtypes import FLOAT32, INT32
from autotune.jit.function import Function, Register, Routine
from autotune.jit.values import Int, Pointer, Vector
from autotune.kernels.gemm.dots import Dot
from autotune.kernels.gemm.runs import Runs
from autotune.kernels.layer import Epilogue, Output
from autotune.kernels.layout import per_line
from autotune.kernels.offsets import PIXEL_COLUMNS


@dataclass(frozen=True)
class Tile(Routine):
    """`rows` pixels times a block of weights for `weight_pitch` channels, which lies as its `dot` says.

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
    next_source: int = 0  # how far on the inputs of a later call lie, to be fetched meanwhile
    fixed_step: int = 0  # in place of `ahead_step`, where the pixels' addresses leave no register for it
    dot: Dot = Dot()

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
        taps: Pointer,
        partial: Pointer,
        calls_before: Int,
        calls_after: Int,
    ) -> None:
        dot, columns = self.dot, range(0, self.width, fn.lanes)
        source, weights, ahead = source.to(dot.source), weights.to(dot.weights), ahead.to(dot.weights)
        target, residual = self.epilogue.typed(target, residual) if self.epilogue else (target.to(dot.sums), residual)
        partial = partial.to(dot.sums)
        firsts = [self._first(fn, weights, constants, column) for column in columns]
        sums = [[fn.register(first) for first in firsts] for _ in range(self.rows)]
        carried = [
            (partial + (row * self.partial_pitch + column), total)
            for row in range(self.rows if self.partial_pitch else 0)
            for column, total in zip(columns, sums[row], strict=True)
        ]
        with fn.when(calls_before > 0 if carried else False):
            for (place, total), column in zip(carried, itertools.cycle(columns)):
                total.set(self._corrected(place.load(fn.lanes), weights, column))
        with fn.when(calls_after.equals(0) if carried else True):
            self._prefetch_results(target, residual, table)

        self._accumulate(fn, self._pixels(source, self.source_pitch, table, 0), weights, sums, ahead, ahead_step, taps)

        with fn.when(calls_after > 0 if carried else False):
            for place, total in carried:
                place.store(total.value)
        with fn.when(calls_after.equals(0) if carried else True):
            self._store(fn, sums, target, residual, table, constants)

    def _first(self, fn: Function, weights: Pointer, constants: Pointer, column: int) -> Vector:
        sums = self.dot.sums
        bias = self.epilogue.start(constants + column, sums) if self.epilogue else fn.splat(0, element=sums)
        return self._corrected(bias, weights, column)

    def _corrected(self, total: Vector, weights: Pointer, column: int) -> Vector:
        return total + (weights.to(INT32) + column).load(total.lanes) if self.dot.has_correction else total

    def _pixels(self, base: Pointer, pitch: int | None, table: Pointer, column: int) -> Iterator[Pointer]:
        for row in range(self.rows):
            yield base + (table.int32(row * PIXEL_COLUMNS + column) if pitch is None else row * pitch)

    def _prefetch_results(self, target: Pointer, residual: Pointer, table: Pointer) -> None:
        if self.epilogue is None:
            return
        pixels = list(self._pixels(target, self.target_pitch, table, 1))
        if self.epilogue.residual:
            pixels += self._pixels(residual, self.residual_pitch, table, 2)
        for pixel in pixels:
            for line in range(0, self.width, per_line(pixel.element)):
                (pixel + line).prefetch(3)

    def _accumulate(
        self,
        fn: Function,
        sources: Iterator[Pointer],
        panel: Pointer,
        sums: Sequence[Sequence[Register]],
        ahead: Pointer,
        ahead_step: Int,
        taps: Pointer,
    ) -> None:
        dot, pixels = self.dot, list(sources)
        weights = panel + dot.header_size(self.runs, self.weight_pitch)
        upcoming = fn.counter(0)
        upcoming.set_pointer(ahead)
        for turn in dot.turns(fn, self.runs, panel, self.weight_pitch, taps):
            if self.prefetches:
                for line in range(self.prefetches):
                    (upcoming.pointer().to(dot.weights) + line * per_line(dot.weights)).prefetch(2)
                # Read again: LLVM then keeps the address as an integer, and a tile of 12 rows does not spill.
                upcoming.set_pointer(upcoming.pointer().to(dot.weights) + (self.fixed_step or ahead_step))
            count = self.rows * turn.steps * dot.group if self.next_source != 0 else 0
            for line in range(0, count, per_line(dot.source)):
                (pixels[0] + turn.offset * self.rows + (self.next_source + line)).prefetch(2)
            inputs = [pixel + turn.offset for pixel in pixels]
            block = weights + turn.first * (self.weight_pitch * dot.group)
            for step in range(turn.steps):
                self._add_step(fn, inputs, block, turn.masks, step, sums)

    def _add_step(
        self,
        fn: Function,
        inputs: Sequence[Pointer],
        block: Pointer,
        masks: Pointer | None,
        step: int,
        sums: Sequence[Sequence[Register]],
    ) -> None:
        """The addresses are those of the turn's first step."""
        dot, columns = self.dot, range(0, self.width, fn.lanes)
        places = [(step * self.weight_pitch + column) * dot.group for column in columns]
        weights = [
            dot.factors(block + place, None if self.padded_weights else min(fn.lanes, self.width - column))
            for place, column in zip(places, columns, strict=True)
        ]
        loads = (dot.inputs(pixel + step * dot.group) for pixel in inputs)
        # Arm needs its order spelled out. Each input is loaded a row early, for cores that run in order.
        spare = fn.target.registers - self.rows * len(weights) - dot.registers(len(weights), fn.target)
        early = not fn.target.is_x86 and spare > 0
        values = list(itertools.islice(loads, int(early)))
        for row, totals in enumerate(sums):
            values += itertools.islice(loads, 1)
            for total, weight, place in zip(totals, weights, places, strict=True):
                value = values[row]
                if masks:  # read again for each row, since no register is free to hold it
                    value = value.bits("xor", dot.factors(masks + place, None).name)
                total.set(dot.added(total.value, value, weight))
            if not fn.target.is_x86 or dot.sums != FLOAT32:  # LLVM would reorder sums of integers, and spill
                fn.settle(totals)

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
        outputs = (
            Output(
                total.value,
                pixel + column,
                addend + column,
                constants + column,
                min(fn.lanes, self.width - column),
                adjoins=column > 0,
            )
            for totals, pixel, addend in zip(sums, targets, residuals, strict=True)
            for total, column in zip(totals, range(0, self.width, fn.lanes), strict=True)
        )
        (self.epilogue or Epilogue(target=self.dot.sums)).store(fn, outputs)
