"""All that is decided about a program before any code is compiled or any memory is taken."""

from autotune.engine.placement import Placement
from autotune.engine.scheduling import Convolution, scheduled
from autotune.graph.ops import Feed, Fetch, Graph, Host, Map, Matmul, Op, Pool, Reduce, Resample
from autotune.graph.values import Ref
from autotune.jit.target import Target
from autotune.kernels.elementwise import map_step
from autotune.kernels.layer import Epilogue, Layer, Prologue, constants_pitch
from autotune.kernels.layout import Step, View
from autotune.kernels.matmul import matmul_step
from autotune.kernels.pooling import pool_step
from autotune.kernels.reduction import reduce_step
from autotune.kernels.resampling import resample_step
from autotune.problem import Lineup


class Blueprint:
    """`threads` is for the operations that no line-up covers.

    A `frugal` program saves energy: those take no more threads than the convolutions do, and idle threads sleep.
    One that never `borrows` the caller's arrays has every tensor in its own memory, where it can be watched.
    """

    def __init__(
        self, graph: Graph, lineup: Lineup, threads: int, target: Target, frugal: bool = False, borrows: bool = True
    ) -> None:
        self.naps = frugal
        if frugal:
            threads = min(threads, max((config.threads for config in lineup.values()), default=1))
        self.graph, self.lineup, self._threads, self._target = graph, lineup, threads, target
        ops, self.charges = scheduled(graph, lineup, threads, target)
        self.placement = Placement(ops, borrows)
        self.native = {
            op: self._convolve(op) if isinstance(op, Convolution) else [self._step(op)]
            for op in self.placement.ops
            if not isinstance(op, Feed | Fetch | Host)
        }
        self.steps = [step for steps in self.native.values() for step in steps]

    def threads(self, op: Op) -> int:
        return op.config.threads if isinstance(op, Convolution) else self._threads

    def _view(self, ref: Ref) -> View:
        """A Ref has no stride along an axis of length 1, but a convolution steps along it into the border."""
        strides, pitches = self.placement.locate(ref).strides, self.placement.pitches(ref.tensor)
        return View(*(strides[axis] if ref.shape[axis] > 1 else pitches[axis] for axis in range(3)))

    def _convolve(self, op: Convolution) -> list[Step]:
        source, target, prologue, layers = self._view(op.sources[0]), self._view(op.target), None, []
        if op.prologue:
            pitches = tuple(self.placement.locate(extra).strides[0] for extra in op.extras)
            prologue = Prologue(op.prologue, pitches, op.target.shape[1] * op.target.shape[2])
        for member in op.members:
            residual = self._view(op.residual) if op.residual and member is op.members[-1] else None
            pitch = constants_pitch(member.shape.out_channels) if member.constants else 0
            epilogue = Epilogue(member.expr, bool(residual), pitch)
            layers.append(Layer(member.shape, source, target, residual, epilogue, prologue, op.pooled))
        return op.schedule.steps(layers)

    def _step(self, op: Op) -> Step:
        """Its operands are the target and then the sources."""
        strides, target = [self.placement.locate(ref).strides for ref in (*op.targets, *op.sources)], self._target
        match op:
            case Map():
                return map_step(op.expr, op.target.shape, strides, target)
            case Reduce():
                return reduce_step(op.kind, op.expr, op.finish, op.sources[0].shape, strides, target)
            case Resample():
                return resample_step(op.target.shape, strides, op.axis, op.indices, op.weights, target)
            case Matmul():
                return matmul_step(op.target.shape, op.sources[0].shape[-1], strides, self._threads, target)
            case Pool():
                views = self._view(op.sources[0]), self._view(op.target)
                return pool_step(op.kind, op.shape, op.scales, *views, self._threads)
        raise TypeError(f"{type(op).__name__} is not a native operation")
