"""Convolutions and pools of any rank."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from autotune.core.arrays import Array
from autotune.operators.library.reductions import lowest
from autotune.operators.node import Node, NumpyFunction, arithmetic, per_channel, widen
from autotune.operators.windows import Window, divisors, transposed_window, window

_PATCH_ELEMENTS = 1 << 20  # Patches are lowered a few rows at a time, to bound their memory.


def _patches(x: Array, w: Window, fill: Any) -> Array:
    """A view of shape (batch, channels, *out, *kernel) onto the padded input."""
    extents = [(k - 1) * d + 1 for k, d in zip(w.kernel, w.dilations, strict=True)]
    pads = [(max(begin, 0), end) for begin, end in zip(w.pads_begin, w.overhangs(x.shape[2:]), strict=True)]
    x = x[w.reached]
    if any(map(any, pads)):
        x = np.pad(x, [(0, 0), (0, 0), *pads], constant_values=fill)
    views: Any = sliding_window_view(x, tuple(extents), tuple(range(2, x.ndim)))
    positions = (slice(0, out * stride, stride) for out, stride in zip(w.out, w.strides, strict=True))
    return np.asarray(views[(..., *positions, *(slice(None, None, d) for d in w.dilations))])


def _taps(x: Array, w: Window, fill: Any) -> Iterator[Array]:
    """For each tap of the kernel, the input that it reads at every output position."""
    patches = _patches(x, w, fill)
    return (patches[(..., *tap)] for tap in np.ndindex(w.kernel))


def _biased(y: Array, bias: Array | None) -> Array:
    if bias is not None and bias.shape != y.shape[1:2]:
        raise ValueError(f"the bias has shape {bias.shape}, but there are {y.shape[1]} output channels")
    return y if bias is None else y + per_channel(bias, y.ndim)


def convolve(node: Node, x: Array, weights: Array, bias: Array | None = None) -> Array:
    w = window(node.attributes, x.shape[2:], weights.shape[2:])
    groups = node["group"]
    if x.shape[1] != weights.shape[1] * groups or len(weights) % groups:
        raise ValueError(f"an input of shape {x.shape} does not fit weights of shape {weights.shape}, group {groups}")
    if not weights.size:
        return _biased(np.zeros((len(x), len(weights), *w.out), x.dtype), bias)
    rank = len(w.out)
    depth = math.prod(weights.shape[1:])
    patches = np.moveaxis(_patches(x, w, 0), range(-rank, 0), range(2, 2 + rank))
    matrix = weights.reshape(groups, -1, depth)
    y = np.empty((len(x), len(weights), *w.out), x.dtype)
    rows = max(_PATCH_ELEMENTS // (groups * depth * math.prod(w.out[1:])), 1)
    for image, result in zip(patches, y, strict=True):
        for row in range(0, w.out[0], rows):
            block = image[(slice(None),) * (1 + rank) + (slice(row, row + rows),)]
            product = matrix @ np.ascontiguousarray(block).reshape(groups, depth, -1)
            result[:, row : row + rows] = product.reshape(len(weights), -1, *w.out[1:])
    return _biased(y, bias)


def _reached_by(tap: Sequence[int], w: Window, positions: Sequence[int]) -> tuple[Any, ...]:
    """An index of what one tap meets in a padded image, as the window takes this many positions on each axis."""
    axes = zip(tap, w.dilations, w.strides, positions, strict=True)
    return ..., *(slice(t * d, t * d + count * stride, stride) for t, d, stride, count in axes)


def _conv_transpose(node: Node, x: Array, weights: Array, bias: Array | None = None) -> Array:
    sizes = x.shape[2:]
    groups = node["group"]
    w = transposed_window(node.attributes, sizes, weights.shape[2:])
    if x.shape[1] != len(weights) or len(weights) % groups:
        raise ValueError(f"an input of shape {x.shape} does not fit weights of shape {weights.shape}, group {groups}")
    leading = len(x), weights.shape[1] * groups
    full = [out + begin + max(end, 0) for out, begin, end in zip(w.out, w.pads_begin, w.pads_end, strict=True)]
    y: Any = np.zeros((*leading, *full), x.dtype)
    pixels = x.reshape(len(x), groups, len(weights) // groups, math.prod(sizes))
    for tap in np.ndindex(w.kernel):
        matrix = np.ascontiguousarray(weights[(..., *tap)]).reshape(groups, -1, weights.shape[1]).swapaxes(1, 2)
        y[_reached_by(tap, w, sizes)] += (matrix @ pixels).reshape(*leading, *sizes)
    kept = (slice(begin, begin + out) for begin, out in zip(w.pads_begin, w.out, strict=True))
    return _biased(y[(..., *kept)], bias)


def _columns_to_image(node: Node, x: Array, image: Array, block: Array) -> Array:
    sizes = image.tolist()
    w = window(node.attributes, sizes, block.tolist())
    taps = math.prod(w.kernel)
    blocks = math.prod(w.out)
    if x.ndim != 3 or x.shape[1] % taps or x.shape[2] != blocks:
        raise ValueError(f"its input has shape {x.shape}, but must be (batch, a multiple of {taps}, {blocks})")
    leading = len(x), x.shape[1] // taps
    columns = x.reshape(*leading, *w.kernel, *w.out)
    y: Any = np.zeros((*leading, *map(sum, zip(sizes, w.pads_begin, w.pads_end, strict=True))), x.dtype)
    for tap in np.ndindex(w.kernel):
        y[_reached_by(tap, w, w.out)] += columns[(slice(None), slice(None), *tap)]
    return np.asarray(y[(..., *(slice(begin, begin + size) for begin, size in zip(w.pads_begin, sizes, strict=True)))])


def _pool_window(node: Node, x: Array) -> Window:
    return window(node.attributes, x.shape[2:], node["kernel_shape"], pool=True)


def _max_pool(node: Node, x: Array) -> Any:
    w = _pool_window(node, x)
    wide = widen(x)
    y = reduce(np.maximum, _taps(wide, w, lowest(wide.dtype)))
    if node.outputs == 1:
        return y.astype(x.dtype, copy=False)
    sizes = x.shape[2:]
    plane = np.arange(math.prod(sizes)).reshape((1, 1, *sizes), order="F" if node["storage_order"] else "C")
    indices = np.full(y.shape, -1, np.int64)
    for values, places in zip(_taps(wide, w, 0), _taps(plane, w, -1), strict=True):
        np.copyto(indices, places, where=(indices < 0) & ((values == y) | (values != values)))
    planes = np.arange(math.prod(x.shape[:2])).reshape(x.shape[:2] + (1,) * len(sizes))
    return y.astype(x.dtype, copy=False), indices + planes * plane.size


def _average_pool(node: Node, x: Array) -> Any:
    w = _pool_window(node, x)
    counts = reduce(np.multiply.outer, divisors(node, w, x.shape[2:]))
    return reduce(np.add, _taps(x, w, 0)) / np.maximum(counts, 1).astype(x.dtype)


def _lp_pool(node: Node, x: Array) -> Any:
    return reduce(np.add, _taps(np.abs(x) ** node["p"], _pool_window(node, x), 0)) ** (1 / node["p"])


def _max_unpool(node: Node, x: Array, indices: Array, shape: Array | None = None) -> Array:
    if indices.shape != x.shape or (indices < 0).any():
        raise ValueError(f"its indices must have the input's shape {x.shape}, and none may be negative")
    inferred = x.shape[:2] + transposed_window(node.attributes, x.shape[2:], node["kernel_shape"]).out
    # As in ONNX Runtime and PyTorch, the indices refer to `shape` when it is given.
    y = np.zeros(inferred if shape is None else shape.tolist(), x.dtype)
    y.reshape(-1)[indices.ravel()] = x.ravel()
    return y


KERNELS: dict[str, NumpyFunction] = {
    "AveragePool": arithmetic(_average_pool),
    "Col2Im": arithmetic(_columns_to_image),
    "Conv": arithmetic(convolve),
    "ConvTranspose": arithmetic(_conv_transpose),
    "LpPool": arithmetic(_lp_pool),
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
}
