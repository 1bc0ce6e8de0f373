"""Pools and reductions."""

import numpy as np

from autotune.graph.builder import Builder, Declined, Rule, known_or_none, shape_of
from autotune.graph.ops import Pool
from autotune.graph.rules.convolution import as_image, from_image, over, planar
from autotune.graph.values import Array, Ref, Value
from autotune.kernels.expression import X
from autotune.operators.node import Node, axis_of
from autotune.operators.windows import Window, window


def _counts(w: Window, axis: int, size: int, with_pads: bool) -> Array:
    """How many elements each window along `axis` covers."""
    places = np.arange(w.out[axis])[:, None] * w.strides[axis] + np.arange(w.kernel[axis]) * w.dilations[axis]
    begin = w.pads_begin[axis]
    low, high = (0, begin + size + w.pads_end[axis]) if with_pads else (begin, begin + size)
    return np.asarray(((places >= low) & (places < high)).sum(axis=1))


def _pool(b: Builder, node: Node, x: Value) -> Ref:
    sizes = shape_of(x)
    if len(sizes) not in (3, 4):
        raise Declined
    w, spatial = window(node.attributes, sizes[2:], node["kernel_shape"], pool=True), list(enumerate(sizes[2:]))
    if not all(_counts(w, axis, size, with_pads=False).all() for axis, size in spatial):
        raise Declined
    if max(w.kernel) == 1:
        return b.native(x)[(slice(None), slice(None), *(slice(None, None, stride) for stride in w.strides))]
    # With ceil_mode the last window overhangs the pads.
    ends = [
        max(
            0,
            (w.out[axis] - 1) * w.strides[axis]
            + (w.kernel[axis] - 1) * w.dilations[axis]
            + 1
            - size
            - w.pads_begin[axis],
        )
        for axis, size in spatial
    ]
    image = as_image(b, b.native(x))
    steps = *planar(w.kernel, 1), *planar(w.strides, 1), *planar(w.dilations, 1)
    pads = *planar(w.pads_begin, 0), *planar(ends, 0)
    shape = over(image, sizes[1], *steps, *pads, sizes[1])
    if (shape.out_height, shape.out_width) != planar(w.out, 1):
        raise Declined
    counts = [np.ones(1), *(_counts(w, axis, size, node.get("count_include_pad", 0)) for axis, size in spatial)]
    pool = b.add(
        Pool,
        sources=(image,),
        target=Ref.new((sizes[0], shape.out_height, shape.out_width, sizes[1])),
        kind="max" if node.op_type == "MaxPool" else "sum",
        shape=shape,
        scales=(1 / np.outer(*counts[-2:])).astype(np.float32),
    )
    return from_image(pool.target, len(sizes))


def _global_pool(b: Builder, node: Node, x: Value) -> Ref:
    axes = range(2, len(shape_of(x)))
    return b.reduce("max", axes, x) if node.op_type == "GlobalMaxPool" else b.mean(axes, x)


def _reduce(b: Builder, node: Node, x: Value, given: Value | None = None) -> Ref:
    sizes, listed = shape_of(x), node.integers("axes", known_or_none(given))
    if not listed and node.get("noop_with_empty_axes"):
        raise Declined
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
