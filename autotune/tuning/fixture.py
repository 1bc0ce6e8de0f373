"""One problem set up alone with random data, to check candidates on and then to time them."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from autotune.engine import memory
from autotune.engine.team import Call, Stretch, Team
from autotune.jit.library import Library
from autotune.kernels.algorithm import Packing
from autotune.kernels.expression import X, operand
from autotune.kernels.layer import Epilogue, Layer, pack_constants
from autotune.kernels.layout import Step, View, staggered
from autotune.problem import Problem
from autotune.tuning.reference import convolve

TOLERANCE = 5e-5  # the largest error over the largest output
_GUARD = 272  # floats of NaN before and after each buffer


class Guarded:
    """A buffer of NaN between guard zones. A stray read spoils the result, and a stray write shows here."""

    def __init__(self, floats: int) -> None:
        self._whole = memory.zeros(floats + 2 * _GUARD)
        self._whole[:] = np.nan
        self.data = self._whole[_GUARD:-_GUARD]
        self.address = memory.address(self._whole) + 4 * _GUARD

    @property
    def intact(self) -> bool:
        # By bit pattern: the sum of a NaN and something else is a NaN too.
        return all((zone.view(np.int32) == 0x7FC00000).all() for zone in (self._whole[:_GUARD], self._whole[-_GUARD:]))


class Image(Guarded):
    """A channels-last tensor inside a zero border, with `spare` channels of NaN beside each pixel."""

    def __init__(self, shape: Sequence[int], pads: Sequence[int] = (0, 0, 0, 0), spare: int = 0) -> None:
        (batch, height, width, channels), (top, left, bottom, right) = shape, pads
        full = batch, top + height + bottom, left + width + right, channels + spare
        super().__init__(int(np.prod(full)))
        self.padded = self.data.reshape(full)
        self.pixels = self.padded[:, top : top + height, left : left + width, :channels]
        self.view = View(full[1] * full[2] * full[3], full[2] * full[3], full[3])
        self.address += 4 * (top * self.view.row + left * self.view.pixel)


class Fixture:
    """`margin` adds a border to the outputs and spare channels to every tensor, as neighbours in a network do."""

    def __init__(self, problem: Problem, seed: int = 0, margin: int = 0) -> None:
        self.problem, shape, random = problem, problem.shape, np.random.default_rng(seed)
        out_shape = shape.batch, shape.out_height, shape.out_width, shape.out_channels
        self.source = Image((shape.batch, shape.in_height, shape.in_width, shape.in_channels), shape.pads, margin)
        self.source.padded[..., : shape.in_channels] = 0
        self.target = Image(out_shape, (margin,) * 4, margin)
        self.residual = Image(out_shape, (0, margin, 0, 0), 2 * margin) if problem.residual else None
        self.weights = np.empty(shape.weight_shape, np.float32)
        bias = np.empty(shape.out_channels, np.float32)
        for array in self.source.pixels, self.weights, bias, *([self.residual.pixels] if self.residual else []):
            array[...] = 2 * random.random(array.shape, np.float32) - 1
        self.weights *= np.float32(3 / np.sqrt(shape.depth))
        self.constants = pack_constants([bias])

        total = X + operand(1) if problem.residual else X
        # A clamp that costs what any does, and hides no wrong value.
        expr = total.clamp(-1e30) if problem.activation == "clamp" else total * total.apply("sigmoid")
        residual = self.residual.view if self.residual else None
        self.layer = Layer(shape, self.source.view, self.target.view, residual, Epilogue(expr, problem.residual))
        self._packed: tuple[Packing, Guarded] | None = None

    @property
    def floats(self) -> int:
        """About how much memory this holds."""
        return 2 * self.source.data.size + 3 * self.target.data.size + 4 * self.weights.size

    @functools.cached_property
    def original(self) -> Image:
        """A copy of the source, to rewrite it from."""
        image = Image(self.source.pixels.shape)
        image.pixels[...] = self.source.pixels
        return image

    @functools.cached_property
    def expected(self) -> NDArray[np.float32]:
        shape = self.problem.shape
        total = convolve(shape, self.source.pixels, self.weights) + self.constants[0, : shape.out_channels]
        if self.residual:
            total += self.residual.pixels
        return (total if self.problem.activation == "clamp" else total / (1 + np.exp(-total))).astype(np.float32)

    def calls(self, steps: Sequence[Step], threads: int, weights: int, workspace: int) -> list[Call]:
        residual = self.residual.address if self.residual else 0
        operands = (
            self.source.address,
            self.target.address,
            residual,
            weights,
            memory.address(self.constants),
            workspace,
        )
        return [Call(step, operands, threads) for step in steps]

    def fault(self, packing: Packing, steps: Sequence[Step], threads: int, library: Library, team: Team) -> str | None:
        """Run the steps once, and say what is wrong with what they did."""
        if self._packed is None or self._packed[0] != packing:
            self._packed = packing, Guarded(packing.floats)
            packing.pack(self.weights, self._packed[1].data)
        floats = max(step.scratch for step in steps)
        pitch = staggered(floats + _GUARD)
        scratch, workspace = Guarded(threads * pitch), Guarded(max(step.workspace for step in steps))
        rows = scratch.data.reshape(threads, pitch)
        self.target.data[:] = np.nan
        team.run(Stretch(self.calls(steps, threads, self._packed[1].address, workspace.address), library, rows))

        error = float(np.abs(self.target.pixels - self.expected).max() / np.abs(self.expected).max())
        if not error <= TOLERANCE:
            return f"the result is off by {error:.1e} of the largest output"
        buffers = self.source, self.target, scratch, workspace, self._packed[1], self.residual or self.source
        spilled = self.target.data.size - np.count_nonzero(np.isnan(self.target.data)) > self.target.pixels.size
        if spilled or not np.isnan(rows[:, floats:]).all() or not all(buffer.intact for buffer in buffers):
            return "it wrote outside its buffers"
        return None
