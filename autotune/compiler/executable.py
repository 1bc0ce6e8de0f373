"""All that is decided about a program before any code is compiled or any memory is taken."""

import functools
import math
from collections.abc import Iterable

from autotune.compiler.memory_plan import MemoryPlan
from autotune.compiler.scheduling import Convolution, scheduled
from autotune.core.dtypes import FLOAT32
from autotune.core.extents import (
    Size,
    maximum,
    now,
)
from autotune.core.problem import Assignment
from autotune.graph.ops import (
    CopyIn,
    CopyOut,
    Graph,
    GridSample,
    Map,
    Matmul,
    NumpyOp,
    Op,
    Pool,
    ReadSizes,
    Recurrence,
    Reduce,
    Resample,
    RoiAlign,
)
from autotune.graph.values import Constant, Ref
from autotune.jit.target import Target
from autotune.kernels.conv.border import border_step
from autotune.kernels.gemm.batched import matmul_step
from autotune.kernels.layer import Layer, Prologue
from autotune.kernels.layout import LINE_BYTES, LateTable, Step, View, ceil_div, round_up, staggered
from autotune.kernels.ops.elementwise import map_step
from autotune.kernels.ops.pooling import pool_step
from autotune.kernels.ops.recurrence import recurrence_step
from autotune.kernels.ops.reduction import reduce_step
from autotune.kernels.ops.resampling import resample_step
from autotune.kernels.ops.sampling import SampledImage, grid_sample_step, roi_align_step
from autotune.kernels.registry import mixes_windows
from autotune.system import limits

_TABLE_BYTES_A_PIXEL = 32


def _largest(sizes: Iterable[Size]) -> Size:
    return functools.reduce(maximum, dict.fromkeys(sizes), 0)


def scratch_pitch(steps: Iterable[Step]) -> Size:
    """The bytes from one thread's scratch to the next one's."""
    return staggered(ceil_div(_largest(step.scratch_bytes for step in steps), FLOAT32.bytes)) * FLOAT32.bytes


class Executable:
    """`threads` is for the operations that no assignment covers.

    A `frugal` program saves energy: those take no more threads than the convolutions do, and idle threads sleep.
    One that never `borrows` the caller's arrays has every tensor in its own memory, where it can be watched.

    It holds no address. A run needs `arena_bytes`: for the tensors, then the workspace, then each thread's scratch.
    """

    @limits.explaining_exhaustion("the model")
    def __init__(
        self,
        graph: Graph,
        assignment: Assignment,
        threads: int,
        target: Target,
        frugal: bool = False,
        borrows: bool = True,
    ) -> None:
        self.naps = frugal
        if frugal:
            threads = min(threads, max((config.threads for config in assignment.values()), default=1))
        self.graph, self.assignment, self._threads, self._target = graph, assignment, threads, target
        ops, self.charges = scheduled(graph, assignment, target)
        self.memory_plan = MemoryPlan(ops, borrows)
        # Steps have tables, which take a few words for each pixel while they are made.
        pixels = max((now(op.members[0].shape.pixels) for op in ops if isinstance(op, Convolution)), default=0)
        size = self._tensor_bytes()
        limits.check_memory(max(size, _TABLE_BYTES_A_PIXEL * pixels), "the model at this input size")
        self.native = {
            op: self._convolve(op) if isinstance(op, Convolution) else [self._step(op)]
            for op in self.memory_plan.ops
            if not isinstance(op, CopyIn | CopyOut | NumpyOp | ReadSizes)
        }
        self.steps = [step for steps in self.native.values() for step in steps]
        if len(self.steps) > limits.MAX_KERNELS:
            kernels = len({step.kernel for step in self.steps})
            limits.check_count(kernels, limits.MAX_KERNELS, "the model", "distinct kernels", "split it")
        self.workspace_start = round_up(self.memory_plan.bytes, LINE_BYTES)
        self.scratch_start = round_up(
            self.workspace_start + _largest(step.workspace_bytes for step in self.steps), LINE_BYTES
        )
        self.scratch_pitch = scratch_pitch(self.steps)
        self.arena_bytes = self.scratch_start + self.scratch_pitch * max(map(self.threads, self.native), default=1)
        tables = sum(table.nbytes for step in self.steps for table in step.tables if not isinstance(table, LateTable))
        limits.check_memory(
            size + now(self.arena_bytes - self.memory_plan.bytes) + tables, "the model at this input size"
        )

    @property
    def is_local(self) -> bool:
        """Whether every layer sums each output from its own window alone."""
        return not any(mixes_windows(op.problem, op.config) for op in self.native if isinstance(op, Convolution))

    def threads(self, op: Op) -> int:
        return op.config.threads if isinstance(op, Convolution) else self._threads

    def _tensor_bytes(self) -> int:
        """The arena, the constants, the packed weights, and those of a run's arrays whose size is known by now."""
        ops = self.memory_plan.ops
        constants = {ref.tensor for op in ops for ref in op.sources if ref.tensor.data is not None}
        packed = {
            (member.weights.origin or member.weights if isinstance(member.weights, Constant) else member, packing)
            for op in ops
            if isinstance(op, Convolution)
            for member, packing in zip(op.members, op.schedule.packings, strict=True)
        }
        fixed = sum(each.size * each.element.bytes for each in constants) + sum(packing.bytes for _, packing in packed)
        # An output is copied unless it is fresh from native memory.
        fetched = {op.slot for op in ops if isinstance(op, CopyOut)}
        copies = [value for value in self.graph.outputs.values() if value not in fetched]
        arrays = [*(slot for op in ops for slot in op.slots_written), *copies]
        held = sum(math.prod(a.shape) * a.dtype.itemsize for a in arrays if a.shape is not None and a.dtype is not None)
        return now(self.memory_plan.bytes + fixed + held)

    def _view(self, ref: Ref) -> View:
        """A Ref has no stride along an axis of length 1, but a convolution steps along it into the border."""
        strides, pitches = self.memory_plan.locate(ref).strides, self.memory_plan.pitches(ref.tensor)
        return View(*(strides[axis] if ref.shape[axis] != 1 else pitches[axis] for axis in range(3)))

    def _convolve(self, op: Convolution) -> list[Step]:
        source, target, prologue, layers = self._view(op.sources[0]), self._view(op.target), None, []
        if op.prologue:
            pitches = tuple(self.memory_plan.locate(extra).strides[0] for extra in op.extras)
            prologue = Prologue(op.prologue, pitches, op.target.shape[1] * op.target.shape[2])
        for member in op.members:
            residual = self._view(op.residual) if op.residual and member is op.members[-1] else None
            tensors = member.sources[0].tensor.element, member.zero_point
            layers.append(Layer(member.shape, source, target, residual, member.epilogue, prologue, op.pooled, *tensors))
        border = [border_step(layers[0])] if op in self.memory_plan.clearing else []
        return [*border, *op.schedule.steps(layers)]

    def _sampled(self, op: GridSample | RoiAlign) -> SampledImage:
        _, height, width, channels = op.sources[0].shape
        return SampledImage(height, width, channels, self._view(op.sources[0]))

    def _step(self, op: Op) -> Step:
        """Its operands are the target and then the sources."""
        strides, target = [self.memory_plan.locate(ref).strides for ref in (*op.targets, *op.sources)], self._target
        stored = [ref.tensor.element for ref in (*op.targets, *op.sources)]
        match op:
            case Map():
                return map_step(op.expr, op.target.shape, strides, target, stored=stored)
            case Recurrence():
                return recurrence_step(op.cell, op.weights.load(), op.target.shape, strides, self._threads, target)
            case GridSample():
                points = self._view(op.sources[1]), self._view(op.sources[2])
                return grid_sample_step(
                    self._sampled(op), op.is_nearest, op.target.shape, self._view(op.target), points
                )
            case RoiAlign():
                regions = strides[2][0], strides[2][1]
                return roi_align_step(self._sampled(op), op.samples, op.target.shape, self._view(op.target), regions)
            case Reduce():
                return reduce_step(op.kind, op.expr, op.finish, op.sources[0].shape, strides, target, stored)
            case Resample():
                return resample_step(op.target.shape, strides, op.axis, op.taps, target)
            case Matmul():
                return matmul_step(op.target.shape, op.sources[0].shape[-1], strides, self._threads, target)
            case Pool():
                views = self._view(op.sources[0]), self._view(op.target)
                return pool_step(op.kind, op.shape, op.scales, *views, self._threads, stored[0])
        raise TypeError(f"{type(op).__name__} is not a native operation")
