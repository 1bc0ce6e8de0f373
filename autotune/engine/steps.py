"""The kernels that carry out each native operation, once its tensors have their places."""

from dataclasses import dataclass

from autotune.engine.placement import Placement
from autotune.graph.ops import Conv, Map, Matmul, Op, Pool, Reduce, Resample
from autotune.graph.values import Ref
from autotune.jit.target import Target
from autotune.kernels.algorithm import Packing
from autotune.kernels.elementwise import map_step
from autotune.kernels.layer import Epilogue, Layer, constants_pitch
from autotune.kernels.layout import Step, View
from autotune.kernels.matmul import matmul_step
from autotune.kernels.pooling import pool_step
from autotune.kernels.reduction import reduce_step
from autotune.kernels.registry import schedule
from autotune.kernels.resampling import resample_step
from autotune.problem import Config


@dataclass(frozen=True)
class Recipe:
    steps: list[Step]
    threads: int
    packing: Packing | None = None


def _view(placement: Placement, ref: Ref) -> View:
    """A Ref has no stride along an axis of length 1, but a convolution steps along it into the border."""
    strides, pitches = placement.locate(ref)[1], placement.pitches(ref.tensor)
    return View(*(strides[axis] if ref.shape[axis] > 1 else pitches[axis] for axis in range(3)))


def conv_recipe(op: Conv, config: Config, placement: Placement, target: Target) -> Recipe:
    residual = _view(placement, op.sources[1]) if len(op.sources) > 1 else None
    epilogue = Epilogue(op.expr, bool(residual), constants_pitch(op.shape.out_channels) if op.constants else 0)
    layer = Layer(op.shape, _view(placement, op.sources[0]), _view(placement, op.target), residual, epilogue)
    settled = schedule(op.shape, config, target)
    return Recipe(settled.steps(layer), config.threads, settled.packing)


def plain_recipe(op: Op, threads: int, placement: Placement, target: Target) -> Recipe:
    """For the operations that are not tuned. Their operands are the target and then the sources."""
    strides = [placement.locate(ref)[1] for ref in (*op.targets, *op.sources)]
    match op:
        case Map():
            step = map_step(op.expr, op.target.shape, strides, target)
        case Reduce():
            step = reduce_step(op.kind, op.expr, op.finish, op.sources[0].shape, strides, target)
        case Resample():
            step = resample_step(op.target.shape, strides, op.axis, op.indices, op.weights, target)
        case Matmul():
            step = matmul_step(op.target.shape, op.sources[0].shape[-1], strides, threads, target)
        case Pool():
            views = _view(placement, op.sources[0]), _view(placement, op.target)
            step = pool_step(op.kind, op.shape, op.scales, *views, threads)
        case _:
            raise TypeError(f"{type(op).__name__} is not a native operation")
    return Recipe([step], threads)
