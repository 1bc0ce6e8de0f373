"""Copying the inputs under each output pixel into a row of a matrix, for `im2col` and `gemm`."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.core.dtypes import FLOAT32, DType
from autotune.jit.function import Function, Routine
from autotune.jit.values import Index, Int, Pointer
from autotune.kernels.expression import X
from autotune.kernels.gemm.runs import Runs
from autotune.kernels.layer import Prologue
from autotune.kernels.layout import Table
from autotune.kernels.offsets import PIXEL_COLUMNS


def piece_table(runs: Runs, length: int) -> Table:
    """Where each piece of a patch starts, with its runs cut into pieces of `length`."""
    loops = (*runs.loops, (runs.length // length, length))
    steps = ([index * step for index in range(count)] for count, step in loops)
    return np.array([sum(offsets) for offsets in itertools.product(*steps)], np.int32)


@dataclass(frozen=True)
class CopyPatches(Routine):
    """For the pixels from `first` to `stop`, copy `pieces` pieces of `length` values. `matrix` is at pixel 0's row."""

    length: int
    pieces: int
    source_pitch: int | None
    matrix_pitch: int
    prologue: Prologue | None = None
    element: DType = FLOAT32

    def emit(
        self,
        fn: Function,
        source: Pointer,
        table: Pointer,
        starts: Pointer,
        extras: Pointer,
        matrix: Pointer,
        first: Int,
        stop: Int,
    ) -> None:
        lanes, pitch = (
            min(fn.lanes * FLOAT32.bytes // self.element.bytes, 1 << (self.length.bit_length() - 1)),
            self.source_pitch,
        )
        with fn.loop(stop, first) as pixel, fn.loop(self.pieces) as piece:
            reads = [source + (table.int32(pixel * PIXEL_COLUMNS) if pitch is None else pixel * pitch)]
            if self.prologue:
                image = pixel // self.prologue.image_pixels
                reads += [extras.pointer(n) + image * step for n, step in enumerate(self.prologue.image_pitches)]
            start = starts.int32(piece)
            reads, row = [read + start for read in reads], matrix + pixel * self.matrix_pitch + piece * self.length
            for offset, count in fn.chunks(self.length // lanes * lanes, 4 * lanes):
                for vector in range(0, count, lanes):
                    self._move(fn, reads, row, offset + vector, lanes)
            if self.length % lanes:  # the last vector overlaps the one before, and ends where the piece does
                self._move(fn, reads, row, self.length - lanes, lanes)

    def _move(self, fn: Function, reads: Sequence[Pointer], row: Pointer, offset: Index, lanes: int) -> None:
        expr = self.prologue.expr if self.prologue else X
        (row + offset).store(expr.emit(fn, lambda number: (reads[number] + offset).load(lanes), lanes))
