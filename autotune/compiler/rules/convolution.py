"""Convolutions of one, two and three axes. All become 2-D ones on channels-last images."""

import functools
import math
import operator
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from autotune.compiler import integer_layers
from autotune.compiler.builder import Builder, Rule, Unsupported, shape_of
from autotune.compiler.rules import volumes
from autotune.core.arrays import Array
from autotune.core.conv_shape import ConvShape
from autotune.core.extents import (
    constant,
    is_at_least,
    is_equal,
)
from autotune.graph.ops import Conv
from autotune.graph.shapes import Shape, shape_now
from autotune.graph.values import Constant, Ref, Slot, Value
from autotune.operators.node import Node
from autotune.operators.windows import Window, window


def as_image(b: Builder, x: Ref) -> Ref:
    """(batch, channels, [height,] width) as (batch, height, width, channels), with the channels adjacent."""
    return b.dense_last(x.rearranged([0, 2, 3, 1] if len(x.shape) == 4 else [0, None, 2, 1]))


def from_image(image: Ref, rank: int) -> Ref:
    return image.rearranged([0, 3, 1, 2] if rank == 4 else [0, 3, 2])


def over(image: Ref, *rest: int) -> ConvShape:
    """The shape of a window over `image`, given the fields from `out_channels` on."""
    batch, height, width, channels = image.shape
    return ConvShape(batch, constant(channels), height, width, *rest)


def convolved(
    b: Builder,
    image: Ref,
    weights: Constant | Slot,
    shape: ConvShape,
    bias: Value | None = None,
    is_product: bool = False,
) -> Ref:
    if integer_layers.is_quantised(b, image, weights):
        try:
            result = integer_layers.convolved(b, image, weights, shape, bias, is_product)
            return with_bias(b, result.values, None if result.has_bias else bias)
        except Unsupported as reason:
            b.remarks[b.node] = f"it multiplies floats, since {reason}"
    target = Ref.new((shape.batch, shape.out_height, shape.out_width, shape.out_channels))
    zeros = np.zeros(shape.out_channels, np.float32)
    b.add(Conv, sources=(image,), target=target, shape=shape, weights=weights, bias=zeros, is_product=is_product)
    return with_bias(b, target, bias)


def with_bias(b: Builder, image: Ref, bias: Value | None) -> Ref:
    if bias is None:
        return image
    if shape_of(bias) != image.shape[-1:]:
        raise ValueError(f"its bias has shape {bias.shape}, but it has {image.shape[-1]} output channels")
    return b.map(operator.add, image, bias)


def _unpadded(b: Builder, x: Ref) -> tuple[Ref, list[tuple[int, int]]]:
    """What `x` was before a Pad with zeros that a convolution's own border can replace, and that Pad's widths."""
    for padded, inner, widths in b.zero_pads:
        if axes := x.axes_in(padded):
            ours = [(0, 0) if axis is None else widths[axis] for axis in axes]
            if ours[:2] == [(0, 0), (0, 0)]:
                return inner.rearranged(axes), ours[2:]
    return x, [(0, 0)] * (len(x.shape) - 2)


def fixed_shape(shape: Shape) -> Shape:
    return tuple(map(constant, shape))


def check_operands(x: Shape, weights: Shape, channels: int) -> None:
    if len(x) not in (3, 4, 5):
        raise Unsupported("it has more than three spatial axes")
    if len(weights) != len(x) or not is_equal(x[1], channels):
        raise ValueError(
            f"its input of shape {shape_now(x)} does not fit its weights of shape {weights} and its groups"
        )


def rearranged_weights(
    b: Builder, weights: Value, how: Hashable, shape: Shape, change: Callable[[Array], Array]
) -> Constant | Slot:
    """`change` of the weights: once if they are constant, and otherwise in each run. `how` names the change."""
    whole = b.host(weights)
    return whole.derived(how, shape, change) if isinstance(whole, Constant) else b.in_numpy(change, shape, whole)


def conv(b: Builder, node: Node, x: Value, weights: Value, bias: Value | None = None) -> Ref:
    sizes, filters, groups = shape_of(x), fixed_shape(shape_of(weights)), node["group"]
    check_operands(sizes, filters, math.prod(filters[1:2]) * groups)
    w = window(node.attributes, sizes[2:], filters[2:])
    source = b.native(x)[w.reached]
    w = replace(w, pads_begin=tuple(pad if is_at_least(pad, 0) else 0 for pad in w.pads_begin))
    if len(sizes) == 5:
        return _conv_3d(b, source, weights, bias, w, groups)
    inner, widths = _unpadded(b, source)
    before = tuple(pad + width[0] for pad, width in zip(w.pads_begin, widths, strict=True))
    after = tuple(pad + width[1] for pad, width in zip(w.pads_end, widths, strict=True))
    image = as_image(b, inner)
    shape = shape_over(image, filters[0], replace(w, pads_begin=before, pads_end=after), groups)
    return from_image(convolved(b, image, b.host(weights), shape, bias), len(sizes))


def shape_over(image: Ref, outputs: int, w: Window, groups: int) -> ConvShape:
    """Of a window on one or two axes."""
    w = w.planar
    return over(image, outputs, *w.kernel, *w.strides, *w.dilations, *w.pads_begin, *w.pads_end, groups)


def _conv_3d(b: Builder, x: Ref, weights: Value, bias: Value | None, w: Window, groups: int) -> Ref:
    """Each slice of the output is a 2-D convolution, whose input has the slices under its depth taps as channels.

    With groups that would part a group's channels, so there each tap is a convolution, added to the last.
    """
    outputs, inputs, depth, *plane = shape_of(weights)
    taps = volumes.depth_taps(b, volumes.as_volume(x), w.along(slice(1)))
    result = None
    for part in [range(depth)] if groups == 1 else [range(tap, tap + 1) for tap in range(depth)]:
        image = volumes.stacked(b, taps.along(4, part.start, len(part)))
        shape = outputs, len(part) * inputs, *plane
        chosen = rearranged_weights(b, weights, ("depth", part), shape, functools.partial(_depth_taps, part, shape))
        term = convolved(b, image, chosen, shape_over(image, outputs, w.along(slice(1, None)), groups))
        result = with_bias(b, term, bias) if result is None else b.map(operator.add, term, result)
    assert result is not None
    return volumes.from_volume(volumes.from_slices(b, result, taps.shape[:2]))


def _depth_taps(part: range, shape: Shape, weights: Array) -> Array:
    return weights[:, :, part.start : part.stop].swapaxes(1, 2).reshape(shape)


RULES: dict[str, Rule] = {"Conv": conv}
