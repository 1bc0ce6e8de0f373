"""Copying the inputs under each output pixel into a row of a matrix, for `im2col` and `gemm`."""

import itertools
from dataclasses import dataclass

import numpy as np

from autotune.jit.function import Function, Routine
from autotune.jit.values import Int, Pointer
from autotune.kernels.layout import Table
from autotune.kernels.tile import TABLE_COLUMNS, Runs


def piece_table(runs: Runs, length: int) -> Table:
    """Where each piece of a patch starts, with its runs cut into pieces of `length`."""
    loops = (*runs.loops, (runs.length // length, length))
    steps = ([index * step for index in range(count)] for count, step in loops)
    return np.array([sum(offsets) for offsets in itertools.product(*steps)], np.int32)


@dataclass(frozen=True)
class CopyPatches(Routine):
    """For the pixels from `first` to `stop`, copy `pieces` pieces of `length` floats. `matrix` is at pixel 0's row."""

    length: int
    pieces: int
    source_pitch: int | None
    matrix_pitch: int

    def emit(
        self, fn: Function, source: Pointer, table: Pointer, starts: Pointer, matrix: Pointer, first: Int, stop: Int
    ) -> None:
        with fn.loop(stop, first) as pixel:
            pitch = self.source_pitch
            patch = source + (table.int32(pixel * TABLE_COLUMNS) if pitch is None else pixel * pitch)
            with fn.loop(self.pieces) as piece:
                self._copy(fn, patch + starts.int32(piece), matrix + pixel * self.matrix_pitch + piece * self.length)

    def _copy(self, fn: Function, source: Pointer, target: Pointer) -> None:
        lanes = min(fn.lanes, 1 << (self.length.bit_length() - 1))
        for start, floats in fn.chunks(self.length // lanes * lanes, 4 * lanes):
            for offset in range(0, floats, lanes):
                (target + start + offset).store((source + start + offset).load(lanes))
        if self.length % lanes:  # the last vector overlaps the one before, and ends where the piece does
            (target + (self.length - lanes)).store((source + (self.length - lanes)).load(lanes))
