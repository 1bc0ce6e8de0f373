"""Changes to a fused graph that give the same results for less work."""

from dataclasses import replace

from autotune.compiler.passes.patterns import Neighbours
from autotune.core.arrays import Array
from autotune.core.dtypes import FLOAT32
from autotune.core.extents import (
    is_fixed,
    typical,
)
from autotune.graph.ops import Conv, Map, Op, Pool, Resample
from autotune.graph.values import Constant, Ref
from autotune.kernels.conv.fused import is_pointwise
from autotune.kernels.expression import X


def cheapened(ops: list[Op]) -> list[Op]:
    for op in ops:
        if isinstance(op, Conv):
            _drop_dead_taps(op)
    near, replaced = Neighbours(ops), dict[Op, list[Op]]()
    for op in ops:
        if isinstance(op, Conv) and isinstance(pool := near.sole_reader(op), Pool):
            replaced |= _pool_first(op, pool)
        elif isinstance(op, Map) and op.expr == X and op.target.is_float32:
            replaced |= _transpose_first(op, near)
    return [new for op in ops for new in replaced.get(op, [op])]


def _drop_dead_taps(conv: Conv) -> None:
    """With a dilation larger than the image, a kernel's outer taps never see anything but padding."""
    s = conv.shape
    if not isinstance(conv.weights, Constant):
        return

    def live(size: int, outputs: int, taps: int, stride: int, dilation: int, before: int, after: int) -> range:
        if not is_fixed(size, before, after):
            return range(taps)
        first = min(max(0, (before - (outputs - 1) * stride + dilation - 1) // dilation), before // dilation, taps - 1)
        stop = max(min(taps, (before + size - 1) // dilation + 1), taps - after // dilation, first + 1)
        return range(first, stop)

    rows = live(s.in_height, s.out_height, s.kernel_height, s.stride_height, s.dilation_height, s.pad_top, s.pad_bottom)
    columns = live(s.in_width, s.out_width, s.kernel_width, s.stride_width, s.dilation_width, s.pad_left, s.pad_right)
    if len(rows) * len(columns) == s.taps:
        return
    conv.shape = replace(
        s,
        kernel_height=len(rows),
        kernel_width=len(columns),
        dilation_height=s.dilation_height if len(rows) > 1 else 1,
        dilation_width=s.dilation_width if len(columns) > 1 else 1,
        pad_top=s.pad_top - rows.start * s.dilation_height,
        pad_left=s.pad_left - columns.start * s.dilation_width,
        pad_bottom=s.pad_bottom - (s.kernel_height - rows.stop) * s.dilation_height,
        pad_right=s.pad_right - (s.kernel_width - columns.stop) * s.dilation_width,
    )

    def crop(weights: Array) -> Array:
        return weights.reshape(s.weight_shape)[:, :, rows.start : rows.stop, columns.start : columns.stop]

    conv.weights = conv.weights.derived((rows, columns), conv.shape.weight_shape, crop)


def _pool_first(conv: Conv, pool: Pool) -> dict[Op, list[Op]]:
    """A 1×1 convolution with no activation and an average commute, and the average leaves fewer pixels."""
    old, window = conv.shape, pool.shape
    is_mean = pool.kind == "sum" and not window.is_padded and conv.dtype == FLOAT32
    if not (is_mean and is_pointwise(old) and conv.expr == X and 2 * typical(window.pixels) <= typical(old.pixels)):
        return {}
    pooled, channels = Ref.new((*pool.target.shape[:3], old.in_channels)), old.in_channels
    narrow = replace(window, in_channels=channels, out_channels=channels, groups=channels)
    small = replace(old, in_height=window.out_height, in_width=window.out_width)
    first = replace(pool, sources=conv.sources, target=pooled, shape=narrow)
    return {conv: [], pool: [first, replace(conv, sources=(pooled,), target=pool.target, shape=small)]}


def _transpose_first(copy: Map, near: Neighbours) -> dict[Op, list[Op]]:
    """Change the layout before an upsampling, while the tensor is small, as at a segmentation network's output."""
    steps: list[Resample] = []
    reader: Op = copy
    while isinstance(step := near.sole_writer(reader), Resample) and step.target == reader.sources[0]:
        steps.insert(0, reader := step)
    order = copy.target.order
    if not steps or order == copy.sources[0].order or typical(4 * steps[0].sources[0].size - copy.target.size) > 0:
        return {}
    source = Ref.new(steps[0].sources[0].shape, order)
    ops: list[Op] = [replace(copy, sources=steps[0].sources, target=source)]
    for step in steps:
        target = copy.target if step is steps[-1] else Ref.new(step.target.shape, order)
        ops.append(replace(step, sources=(source,), target=target))
        source = target
    return {**{step: [] for step in steps}, copy: ops}
