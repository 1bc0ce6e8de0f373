"""Pools and reductions."""

import functools
from dataclasses import replace

import numpy as np

from autotune.compiler.builder import Builder, Rule, Unsupported, known_or_none, shape_of
from autotune.compiler.rules import volumes
from autotune.compiler.rules.convolution import as_image, from_image, shape_over
from autotune.core.arrays import Floats
from autotune.core.dtypes import UINT8
from autotune.core.extents import (
    Size,
    constant,
    is_at_least,
    is_fixed,
    maximum,
    typical,
)
from autotune.graph.ops import Pool
from autotune.graph.shapes import Shape, are_same
from autotune.graph.values import Ref, Value
from autotune.kernels.expression import X
from autotune.kernels.layout import table_of
from autotune.kernels.offsets import NO_TABLE
from autotune.operators.node import Node, axis_of
from autotune.operators.windows import Window, divisors, window

_SHORTEST_ROW = 32  # that is worth running vectors along


def _pool(b: Builder, node: Node, x: Value) -> Ref:
    sizes = shape_of(x)
    if len(sizes) not in (3, 4, 5):
        raise Unsupported("it has more than three spatial axes")
    w = window(node.attributes, sizes[2:], node["kernel_shape"], pool=True)
    if not all(_always_covers_input(w, axis, size) for axis, size in enumerate(sizes[2:])):
        raise Unsupported("some of its windows hold only padding")
    source = b.native(x)
    if b.coded(source) or not source.is_contiguous or typical(sizes[-1]) < _SHORTEST_ROW:
        return _pooled_channels(b, node, source, w)
    # Each channel is an image of its own as it lies, which saves changing the layout.
    planes = b.reshape(source, (sizes[0] * sizes[1], 1, *sizes[2:]))
    return b.reshape(_pooled_channels(b, node, planes, w), (*sizes[:2], *w.out))


def _pooled_channels(b: Builder, node: Node, x: Ref, w: Window) -> Ref:
    if len(x.shape) == 5:
        return _pool_3d(b, node, x, w)
    return from_image(_pooled(b, node, as_image(b, x), w.planar), len(x.shape))


def _pool_3d(b: Builder, node: Node, x: Ref, w: Window) -> Ref:
    """Each slice, and then along the depth, with a slice's pixels as one row."""
    batch, channels, depth = x.shape[:3]
    slices = _pooled(b, node, volumes.as_slices(b, volumes.as_volume(x)), w.along(slice(1, None)))
    pixels = w.out[1] * w.out[2]
    rows = b.dense_last(b.reshape(slices, (batch, depth, pixels, channels)))
    down = Window(
        (w.kernel[0], 1),
        (w.strides[0], 1),
        (w.dilations[0], 1),
        (w.pads_begin[0], 0),
        (w.pads_end[0], 0),
        (w.out[0], pixels),
    )
    return volumes.from_volume(b.reshape(_pooled(b, node, rows, down), (batch, *w.out, channels)))


def _pooled(b: Builder, node: Node, image: Ref, w: Window) -> Ref:
    if max(w.kernel) == 1:
        return image[:, :: w.strides[0], :: w.strides[1]]
    sides, channels = image.shape[1:3], constant(image.shape[3])
    ends = tuple(_end_pad(w, axis, side) for axis, side in enumerate(sides))
    shape = shape_over(image, channels, replace(w, pads_end=ends), channels)
    if not are_same((shape.out_height, shape.out_width), w.out):
        raise Unsupported("its windows leave part of the input over")
    is_max = node.op_type == "MaxPool"
    coded = b.coded(image)
    in_bytes = coded if coded and is_max and coded.stored.tensor.element == UINT8 else None
    source = in_bytes.stored if in_bytes else image
    result = b.add(
        Pool,
        sources=(source,),
        target=Ref.new((image.shape[0], *w.out, channels), element=source.tensor.element),
        kind="max" if is_max else "sum",
        shape=shape,
        scales=NO_TABLE if is_max else table_of(functools.partial(_scales, node), w, sides),
    ).target
    return b.decoded(result, in_bytes.coding) if in_bytes else result


def _always_covers_input(w: Window, axis: int, size: Size) -> bool:
    """Whether each window along an axis holds some real element."""
    begin, stride = w.pads_begin[axis], w.strides[axis]
    if not is_at_least(begin, 0):
        return False
    if w.dilations[axis] > 1 and begin != 0:
        return bool(w.covered(axis, 0, constant(size)).all())
    return is_at_least(w.kernel[axis] - 1, begin) and is_at_least(size + begin - 1, (w.out[axis] - 1) * stride)


def _end_pad(w: Window, axis: int, size: Size) -> Size:
    """Enough padding for the last window, and too little for another."""
    reach = (w.kernel[axis] - 1) * w.dilations[axis] + 1
    overhang = (w.out[axis] - 1) * w.strides[axis] + reach - w.pads_begin[axis] - size
    if is_fixed(overhang):
        return max(overhang, 0)
    for pad in w.pads_end[axis], w.pads_end[axis] + w.strides[axis] - 1:  # rounding down, then up
        if (size + w.pads_begin[axis] + pad - reach) // w.strides[axis] + 1 == w.out[axis]:
            return pad
    end: Size = maximum(overhang, 0)
    return end


def _scales(node: Node, w: Window, sizes: Shape) -> Floats:
    """For each output pixel of an average: 1 over the number of elements that it counts."""
    rows, columns = divisors(node, w, sizes)
    return np.asarray(1 / np.outer(rows, columns), np.float32)


def _global_pool(b: Builder, node: Node, x: Value) -> Ref:
    axes = range(2, len(shape_of(x)))
    return b.reduce("max", axes, x) if node.op_type == "GlobalMaxPool" else b.mean(axes, x)


def _reduce(b: Builder, node: Node, x: Value, given: Value | None = None) -> Ref:
    sizes, listed = shape_of(x), node.integers("axes", known_or_none(given))
    if not listed and node.get("noop_with_empty_axes"):
        raise Unsupported("it reduces no axis")
    axes = sorted({axis_of(axis, len(sizes)) for axis in listed or range(len(sizes))})
    match node.op_type:
        case "ReduceMean":
            result = b.mean(axes, x)
        case "ReduceSum":
            result = b.reduce("sum", axes, x)
        case "ReduceMax":
            result = b.reduce("max", axes, x)
        case "ReduceMin":
            result = b.reduce("max", axes, x, formula=lambda x: x.apply("neg"), finish=X.apply("neg"))
        case _:
            finish = X.apply("sqrt") if node.op_type == "ReduceL2" else X
            result = b.reduce("sum", axes, x, formula=lambda x: x * x, finish=finish)
    return result if node["keepdims"] else result.rearranged([axis for axis in range(len(sizes)) if axis not in axes])


RULES: dict[str, Rule] = {
    **dict.fromkeys(("MaxPool", "AveragePool"), _pool),
    **dict.fromkeys(("GlobalMaxPool", "GlobalAveragePool"), _global_pool),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceSumSquare"), _reduce),
}
