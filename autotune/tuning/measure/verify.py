"""One problem set up alone with random data, to check candidates on and then to time them."""

import functools
import weakref
from collections.abc import Sequence

import numpy as np

from autotune.core.arrays import Array, Floats
from autotune.core.dtypes import FLOAT32, DType
from autotune.core.extents import now
from autotune.core.kinds import ProblemShape
from autotune.core.problem import SizedProblem
from autotune.jit.library import Library
from autotune.kernels.algorithm import Packing
from autotune.kernels.layer import Layer, pack_constants
from autotune.kernels.layout import LateTable, Step, Table, View, ceil_div, staggered
from autotune.runtime import memory
from autotune.runtime.thread_pool import Call, StepTable, ThreadPool
from autotune.tuning.measure.operands import LayerOperands, operands_for
from autotune.tuning.measure.reference import REFERENCES, OperandLayout

_GUARD = 272  # floats of NaN before and after each buffer
_NAN_BITS = 0x7FC00000


class Guarded:
    """A buffer with the bits of NaNs, between guard zones. A stray read spoils the result, and a stray write shows."""

    def __init__(self, count: int, element: DType = FLOAT32) -> None:
        self._whole = memory.zeros(ceil_div(count * element.bytes, FLOAT32.bytes) + 2 * _GUARD)
        self.poison()
        self.data = self._whole[_GUARD:].view(element.numpy)[:count]
        self.address = memory.address(self.data)

    def poison(self) -> None:
        self._whole[:] = np.nan

    def is_intact_outside(self, used: Array) -> bool:
        """Whether every bit is as it was made, but for this view of its data."""
        fresh = np.full(len(self._whole), _NAN_BITS, np.int32)
        start = memory.address(used) - memory.address(self._whole)
        np.ndarray(used.shape, used.dtype, fresh, start, used.strides)[...] = used
        return bool((fresh == self._whole.view(np.int32)).all())

    @property
    def intact(self) -> bool:
        return all((zone.view(np.int32) == _NAN_BITS).all() for zone in (self._whole[:_GUARD], self._whole[-_GUARD:]))


class Image(Guarded):
    """A channels-last tensor inside a border, with `spare` channels of poison beside each pixel."""

    def __init__(
        self, shape: Sequence[int], element: DType, pads: Sequence[int] = (0, 0, 0, 0), spare: int = 0
    ) -> None:
        (batch, height, width, channels), (top, left, bottom, right) = shape, pads
        full = batch, top + height + bottom, left + width + right, channels + spare
        super().__init__(int(np.prod(full)), element)
        self.padded = self.data.reshape(full)
        self.pixels = self.padded[:, top : top + height, left : left + width, :channels]
        self.view = View(full[1] * full[2] * full[3], full[2] * full[3], full[3])
        self.address = memory.address(self.pixels)


class Fixture:
    """A problem's random operands and its expected result.

    `margin` adds a border to the outputs and spare channels to every tensor, as neighbours in a network do.
    """

    def __init__(self, problem: SizedProblem, seed: int = 0, margin: int = 0) -> None:
        self.problem = problem
        self._reference = REFERENCES[problem.kind]
        self._kind = operands_for(problem)
        self.element = self._kind.element
        layouts = [self._reference.layout(shape) for shape in problem.chain]
        random = np.random.default_rng(seed)
        first = layouts[0]
        out_shape = layouts[-1].output_shape
        self.source = Image(first.input_shape, self.element, first.input_pads, margin)
        self.source.padded[..., : first.input_shape[-1]] = 0
        self.target = Image(out_shape, self.element, (margin,) * 4, margin)
        self.residual = Image(out_shape, self.element, (0, margin, 0, 0), 2 * margin) if problem.residual else None
        for image in filter(None, (self.source, self.residual)):
            image.pixels[...] = self._kind.values(random, image.pixels.shape)
        self._operands = [self._operands_of(number, layout, random) for number, layout in enumerate(layouts)]
        self.weights = [operands.weights for operands in self._operands]
        self.constants = [memory.placed(pack_constants(operands.constants)) for operands in self._operands]
        self.layers = list(map(self._layer, problem.chain, self._operands))
        self._placed: weakref.WeakKeyDictionary[Step, list[Table]] = weakref.WeakKeyDictionary()
        self._packed: tuple[Sequence[Packing], list[Guarded]] = (), []

    def _operands_of(self, number: int, layout: OperandLayout, random: np.random.Generator) -> LayerOperands:
        problem = self.problem
        weights, constants = self._kind.parameters(random, problem.chain[number].weight_shape, layout.fan_in)
        # The 1×1 that ends a chain seldom has more than a clamp.
        is_costly = problem.activation != "clamp" and not (number > 0 and layout.is_dense)
        return self._kind(weights, constants, problem.residual and number == len(problem.chain) - 1, is_costly)

    def _layer(self, shape: ProblemShape, operands: LayerOperands) -> Layer:
        residual = self.residual.view if self.residual and operands.has_residual else None
        return Layer(shape, self.source.view, self.target.view, residual, operands.epilogue, source_type=self.element)

    @property
    def floats(self) -> int:
        """About how much memory this holds."""
        return 2 * self.source.data.size + 3 * self.target.data.size + 4 * sum(weights.size for weights in self.weights)

    @functools.cached_property
    def original(self) -> Image:
        """A copy of the source, to rewrite it from."""
        image = Image(self.source.pixels.shape, self.element)
        image.pixels[...] = self.source.pixels
        return image

    @functools.cached_property
    def expected(self) -> Floats:
        values = self.source.pixels
        for shape, operands in zip(self.problem.chain, self._operands, strict=True):
            sums = self._reference.compute(shape, values.astype(np.float64), operands.weights)
            values = operands.finished(sums, self.residual.pixels if self.residual and operands.has_residual else None)
        return values.astype(np.float32)

    def calls(self, steps: Sequence[Step], threads: int, weights: Sequence[int], workspace: int) -> list[Call]:
        """Bind the steps to this fixture's tensors. `weights` has the address of each layer's."""
        tensors = self.source.address, self.target.address, self.residual.address if self.residual else 0
        rows = zip(weights, map(memory.address, self.constants), strict=True)
        operands = tuple(address for row in rows for address in (*tensors, *row, workspace, 0))
        return [Call(step, memory.placed(np.array([*operands, *self._tables(step)])), threads) for step in steps]

    def _tables(self, step: Step) -> list[int]:
        """Return the addresses of the step's tables, which hold while the step lives."""
        if step not in self._placed:
            self._placed[step] = [memory.placed(table) for table in step.tables if not isinstance(table, LateTable)]
        return [memory.address(table) for table in self._placed[step]]

    def packed(self, packings: Sequence[Packing]) -> list[Guarded]:
        if self._packed[0] != packings:
            self._packed = packings, [Guarded(packing.count, packing.element) for packing in packings]
            for packing, weights, buffer in zip(packings, self.weights, self._packed[1], strict=True):
                packing.pack(weights, buffer.data)
        return self._packed[1]

    def fault(
        self,
        packings: Sequence[Packing],
        steps: Sequence[Step],
        threads: int,
        library: Library,
        thread_pool: ThreadPool,
    ) -> str | None:
        """Run the steps once, and say what is wrong with what they did."""
        weights = self.packed(packings)
        floats = ceil_div(max(now(step.scratch_bytes) for step in steps), FLOAT32.bytes)
        pitch = staggered(floats + _GUARD)
        scratch = Guarded(threads * pitch)
        workspace = Guarded(workspace_floats(steps))
        rows = scratch.data.reshape(threads, pitch)
        self.target.poison()
        calls = self.calls(steps, threads, [buffer.address for buffer in weights], workspace.address)
        thread_pool.run(StepTable(calls, library, rows))

        error = float(np.abs(self.target.pixels - self.expected).max() / (np.abs(self.expected).max() or 1))
        if not error <= self._kind.tolerance:
            return f"the result is off by {error:.1e} of the largest output"
        others = self.source, workspace, *weights, self.residual or self.source
        is_kept_in = self.target.is_intact_outside(self.target.pixels) and scratch.is_intact_outside(rows[:, :floats])
        return None if is_kept_in and all(buffer.intact for buffer in others) else "it wrote outside its buffers"


def workspace_floats(steps: Sequence[Step]) -> int:
    """The size of a workspace that does for all the steps."""
    return ceil_div(max(now(step.workspace_bytes) for step in steps), FLOAT32.bytes)
