"""What a node will take, told from its inputs before it runs. Most take no more than their largest input has."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from autotune.core.arrays import Array
from autotune.core.conv_shape import MAX_TENSOR_VALUES
from autotune.errors import AutotuneError, TooLargeError
from autotune.operators.budget import spend_work
from autotune.operators.node import Node
from autotune.operators.windows import transposed_window, window
from autotune.system import limits

_STEP = 2000  # the work of one turn of a loop in Python
_PRODUCTS = 32  # that BLAS does for one unit of work
_BYTES = 12  # for each value: the result and a temporary or two
_TABLE_ENTRY_VALUES = 4  # an entry of an index table takes the memory of this many values while it is made
_TABLE_ENTRY_WORK = 16
_MOST_PACKED = 8  # values in a byte


class Demand(NamedTuple):
    values: int  # in its largest array
    work: int = 0  # beyond writing those
    tables: int = 0  # the values of the index tables that are made even if it is compiled


def admit(node: Node, inputs: Sequence[Any]) -> None:
    """Raise unless NumPy may run the node."""
    if node.op_type == "If" or (node.op_type in _BROADCASTING and all(getattr(x, "size", 0) == 1 for x in inputs)):
        return  # a branch's own nodes are checked, and checking single numbers would cost more than their work
    values, work, tables = _demand(node, inputs)
    if values > MAX_TENSOR_VALUES:
        raise TooLargeError(f"it makes a tensor of {values:,} values, and 2**31 are too many: use a smaller size")
    limits.check_memory(_BYTES * (values + _TABLE_ENTRY_VALUES * tables), "it")
    spend_work(values + work + _TABLE_ENTRY_WORK * tables)


def admit_compiled(node: Node, inputs: Sequence[Any]) -> None:
    """Raise unless the index tables of a `TABULATED` node may be made. Of large inputs it reads only the shapes."""
    tables = _demand(node, inputs).tables
    limits.check_memory(_BYTES * _TABLE_ENTRY_VALUES * tables, "it")
    spend_work(_TABLE_ENTRY_WORK * tables)


def _demand(node: Node, inputs: Sequence[Any]) -> Demand:
    if rule := _RULES.get(node.op_type):
        try:
            found = rule(node, *inputs)
            return found if isinstance(found, Demand) else Demand(found)
        except (AutotuneError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            pass  # The node is invalid, and its operator says how.
    return Demand(max([x.size for x in inputs if isinstance(x, np.ndarray)], default=0))


def _count(extents: Iterable[Any]) -> int:
    return math.prod(max(int(extent), 1) for extent in extents)


def _joint(*shapes: Sequence[int]) -> int:
    """The count of values in the shapes broadcast together."""
    rank = max(map(len, shapes))
    return _count(map(max, zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)))


def _broadcast(node: Node, *inputs: Array | None) -> Demand:
    large = [x for x in inputs if x is not None and x.size != 1]
    values = _joint(*(x.shape for x in large)) if len(large) > 1 else large[0].size if large else 1
    return Demand(values, values * max(len(inputs) - 2, 0))


def _cast(node: Node, x: Array, like: Array | None = None) -> Demand:
    """The demand of a cast, which is high for strings: each is a Python object."""
    is_text = x.dtype.hasobject or (node["to"] == TensorProto.STRING if like is None else like.dtype.hasobject)
    return Demand(8 * x.size, x.size * _STEP) if is_text else Demand(x.size)


def _total(items: Sequence[Array]) -> Demand:
    return Demand(sum(x.size for x in items), len(items) * _STEP // 10)


def _pad(node: Node, x: Array, pads: Any = None, value: Any = None, axes: Any = None) -> Demand:
    sizes = list(x.shape)
    listed = range(x.ndim) if axes is None else axes.tolist()
    numbers = node.integers("pads", pads)
    tables = steps = 0
    for axis, before, after in zip(listed, numbers or (), (numbers or ())[len(listed) :], strict=False):
        sizes[axis] += max(before, 0) + max(after, 0)
        if node["mode"] != "constant":
            # NumPy may reflect or wrap one length of the axis at a time.
            tables += sizes[axis]
            steps += sizes[axis] // max(x.shape[axis], 1)
    if node["mode"] != "edge":
        tables += steps * _STEP // _TABLE_ENTRY_WORK
    return Demand(_count(sizes), 0, tables)


def _resize(node: Node, x: Array, *inputs: Any) -> Demand:
    if node.op_type == "Upsample" or node.opset < 11:
        inputs = None, inputs[0] if inputs else node["scales"]
    scales, sizes = (None if v is None or not np.size(v) else np.ravel(v) for v in [*inputs, None, None][1:3])
    lengths = [max(length, 1) for length in x.shape]
    axes = node.get("axes") or range(x.ndim)
    factors = np.asarray(scales, float) if sizes is None else sizes / np.array([lengths[a] for a in axes], float)
    if sizes is not None and (policy := node.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
        factors[:] = factors.min() if policy == "not_larger" else factors.max()
    tables = 0
    most_taps = 1
    for axis, factor in zip(axes, factors.tolist(), strict=True):
        taps = math.ceil(4 / min(factor, 1)) if node.get("antialias") else 1 if node["mode"] == "nearest" else 4
        tables += taps * math.ceil(lengths[axis] * factor)
        most_taps = max(most_taps, taps)
        lengths[axis] = int(lengths[axis] * max(factor, 1))
    return Demand(_count(lengths), most_taps * _STEP + 8 * _count(lengths), tables)


def _windowed(node: Node, x: Array, weights: Array | None = None, *_: Any) -> Demand:
    w = window(node.attributes, x.shape[2:], node["kernel_shape"] if weights is None else weights.shape[2:], pool=True)
    axes = zip(w.out, w.strides, w.kernel, w.dilations, x.shape[2:], strict=True)
    padded = _count((*x.shape[:2], *(max((o - 1) * s + (k - 1) * d + 1, size) for o, s, k, d, size in axes)))
    taps = _count(w.kernel)
    pixels = _count((len(x), *w.out))
    if weights is None:
        tables = sum(out * (kernel + 32) for out, kernel in zip(w.out, w.kernel, strict=True)) + _count(w.out) // 8
        return Demand(padded, taps * (pixels * x.shape[1] + _STEP), tables)
    patch_positions = w.out[1:] if node.op_type != "DeformConv" else w.out
    patches = _count((x.shape[1], taps, *patch_positions))
    work = pixels * (weights.size // _PRODUCTS + taps * x.shape[1]) + len(x) * _STEP
    return Demand(max(padded, patches, pixels * len(weights)), work)


def _conv_transpose(node: Node, x: Array, weights: Array, *_: Any) -> Demand:
    w = transposed_window(node.attributes, x.shape[2:], weights.shape[2:])
    full = (out + begin + max(end, 0) for out, begin, end in zip(w.out, w.pads_begin, w.pads_end, strict=True))
    work = _count(w.kernel) * _STEP + _count((len(x), *x.shape[2:])) * weights.size // _PRODUCTS
    phases = sum(min(stride, 1024) * kernel for stride, kernel in zip(w.strides, w.kernel, strict=True))
    return Demand(_count((len(x), weights.shape[1], node["group"], *full)), work, 4 * phases)


def _columns_to_image(node: Node, x: Array, image: Array, block: Array) -> Demand:
    w = window(node.attributes, image.tolist(), block.tolist())
    padded = map(sum, zip(image.tolist(), w.pads_begin, w.pads_end, strict=True))
    taps = _count(w.kernel)
    return Demand(_count((len(x), x.shape[1] // taps, *padded)), x.size + taps * _STEP)


def _max_unpool(node: Node, x: Array, indices: Array, shape: Array | None = None) -> int:
    inferred = x.shape[:2] + transposed_window(node.attributes, x.shape[2:], node["kernel_shape"]).out
    return _count(inferred if shape is None else shape.tolist())


def _product(node: Node, a: Array, b: Array, *_: Any) -> Demand:
    left = a.shape[::-1] if node.get("transA") else (1, *a.shape)
    right = b.shape[::-1] if node.get("transB") else b.shape if b.ndim > 1 else (*b.shape, 1)
    values = _joint(left[:-2], right[:-2]) * _count((left[-2], right[-1]))
    return Demand(values, values * left[-1] // (_PRODUCTS if a.dtype.kind == "f" else 1))


def _einsum(node: Node, *xs: Array) -> Demand:
    terms, arrow, result = node["equation"].replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    batches = []
    for term, x in zip(terms.split(","), xs, strict=True):
        head, _, tail = term.partition("...")
        batches.append(x.shape[len(head) : x.ndim - len(tail)])
        for letter, size in zip(head + tail, x.shape[: len(head)] + x.shape[x.ndim - len(tail) :], strict=True):
            sizes[letter] = max(sizes.get(letter, 1), size)
    kept = (size for letter, size in sizes.items() if (letter in result if arrow else terms.count(letter) == 1))
    work = _joint(*batches) * _count(sizes.values()) // _PRODUCTS + len(xs) ** 3 * _STEP
    return Demand(_joint(*batches) * _count(kept), work)


def _roi_align(node: Node, x: Array, rois: Array, *_: Any) -> Demand:
    bins = (node["output_height"], node["output_width"])
    ratio = node["sampling_ratio"]
    sides = np.abs((rois[:, :1:-1].astype(float) - rois[:, 1::-1]) * node["spatial_scale"])
    spans = np.nan_to_num(sides, posinf=2**62).max(axis=0, initial=0).tolist()
    samples = 4 * x.shape[1] * _count(n * ratio if ratio > 0 else span + n for n, span in zip(bins, spans, strict=True))
    return Demand(max(samples, _count((len(rois), x.shape[1], *bins))), len(rois) * (samples + 10 * _STEP))


def _max_roi_pool(node: Node, x: Array, rois: Array) -> Demand:
    bins = _count((len(rois), *node["pooled_shape"]))
    return Demand(bins * x.shape[1], bins * _STEP + len(rois) * x.size)


def _recurrent(node: Node, x: Array, w: Array, r: Array, *_: Any) -> Demand:
    rows = _count(x.shape[:2])
    steps = x.shape[1 if node.get("layout") else 0]
    return Demand(rows * max(_count(w.shape[:2]), r.shape[2]), steps * 10 * _STEP + rows * r.size // _PRODUCTS)


def _grid_sample(node: Node, x: Array, grid: Array) -> Demand:
    values = _count((*x.shape[:2], *grid.shape[1:-1]))
    corners = (4 if "cubic" in node["mode"] else 2) ** (x.ndim - 2)
    return Demand(values, corners * (values + len(x) * 10 * _STEP))


def _lrn(node: Node, x: Array) -> Demand:
    return Demand(_count((len(x), x.shape[1] + node["size"], *x.shape[2:])), node["size"] * (x.size + _STEP))


def _in_python(values: int) -> Demand:
    """The demand of an operator that `onnx.reference` computes a value at a time."""
    return Demand(values, values * _STEP)


def _stft(node: Node, x: Array, step: Array, taper: Array | None = None, length: Array | None = None) -> Demand:
    size = length.item() if length is not None else x.shape[1] if taper is None else taper.size
    frames = (x.shape[1] - size) // max(step.item(), 1) + 1
    values = _count((len(x), frames, min(size, x.shape[1]), 2))
    return Demand(values, values * int(size).bit_length())


def _texts(node: Node, *xs: Array) -> int:
    """The characters in the result, as NumPy widens every string to the longest."""
    return _joint(*(x.shape for x in xs)) * max(sum(max(map(len, x.flat), default=0) for x in xs), 1)


def _match(node: Node, x: Array) -> Demand:
    """The worst case of matching a regular expression.

    Python's engine backtracks: each repeat can multiply the time by the text's length, and a repeated group more.
    """
    pattern = re.sub(r"\\.|\[\^?\]?(?:\\.|[^]\\])*\]", "x", node["pattern"], flags=re.DOTALL)
    longest = max(map(len, x.flat), default=0) + 1
    repeats = len(re.findall(r"[*+{]", pattern))
    choices = len(re.findall(r"[?|]", pattern))
    doublings = choices
    if re.search(r"\)[*+{]", pattern):
        doublings += longest * (repeats + choices - 1)
    return Demand(x.size, x.size * longest ** min(repeats, 64) * 2 ** min(doublings, 64))


_BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "PRelu", "Max", "Min", "Mean", "Sum", "Where", "BitShift"),
    *("And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "LayerNormalization", "RMSNormalization"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
)
_VIEWS = "Shape", "Size", "Identity", "Slice", "Split", "Squeeze", "Unsqueeze", "Transpose"
_POOLS = "AveragePool", "LpPool", "MaxPool"

_RULES: dict[str, Callable[..., Demand | int]] = {
    **dict.fromkeys(_BROADCASTING, _broadcast),
    **dict.fromkeys(_VIEWS, lambda n, *_: 0),
    **dict.fromkeys((*_POOLS, "Conv", "ConvInteger", "DeformConv"), _windowed),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    **dict.fromkeys(("Gemm", "MatMul", "MatMulInteger"), _product),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(("RandomNormal", "RandomUniform"), lambda n: _count(n["shape"])),
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow"), lambda n, size: 4 * _count(size.flat)),
    **dict.fromkeys(("StringConcat", "StringNormalizer", "StringSplit"), _texts),
    "AffineGrid": lambda n, theta, size: 4 * _count((len(theta), *size[2:], len(size))),
    "Attention": lambda n, q, k, *_: _count((*q.shape[:-1], k.shape[-2], n.get("q_num_heads", 1))),
    "CenterCropPad": lambda n, x, shape: _count((dict(enumerate(x.shape)) | _by_axis(n, x, shape)).values()),
    "Col2Im": _columns_to_image,
    "Concat": lambda n, *xs: _total(xs),
    "ConcatFromSequence": lambda n, items: _total(items),
    "ConstantOfShape": lambda n, shape: _count(shape.flat),
    "ConvTranspose": _conv_transpose,
    "DFT": lambda n, x, length=None, *_: 4 * max(x.size, _stretched(x, length)),
    "DequantizePacked": lambda n, x, *_: _MOST_PACKED * x.size,
    "Det": lambda n, x: Demand(x.size, x.size * x.shape[-1] // _PRODUCTS),
    "Einsum": _einsum,
    "Expand": lambda n, x, shape: _joint(x.shape, shape.ravel().tolist()),
    "Gather": lambda n, x, indices: indices.size * (x.size // max(x.shape[n["axis"]], 1)),
    "GatherND": lambda n, x, at: _count((*at.shape[:-1], *x.shape[n.get("batch_dims", 0) + at.shape[-1] :])),
    "GridSample": _grid_sample,
    "LRN": _lrn,
    "MaxRoiPool": _max_roi_pool,
    "MaxUnpool": _max_unpool,
    "MelWeightMatrix": lambda n, bins, length, *_: _in_python(_count((*bins.flat, *length.flat)) // 16),
    "Multinomial": lambda n, logits: _count((*logits.shape, n["sample_size"])),
    "NonZero": lambda n, x: x.size * x.ndim,
    "OneHot": lambda n, indices, depth, values: 2 * _count((*indices.shape, *depth.flat)),
    "Pad": _pad,
    "QLinearConv": lambda n, x, scale, zero, weights, *_: _windowed(n, x, weights),
    "QLinearMatMul": lambda n, a, scale, zero, b, *_: _product(n, a, b),
    "Range": lambda n, start, limit, delta: _count([(limit.item() - start.item()) / delta.item()]),
    "RegexFullMatch": _match,
    "RoiAlign": _roi_align,
    "STFT": _stft,
    "SplitToSequence": lambda n, x, *_: Demand(16 * x.shape[n["axis"]], x.shape[n["axis"]] * _STEP),
    "TfIdfVectorizer": lambda n, x: Demand(
        _count((*x.shape[:-1], max(n["ngram_indexes"]))), _count((x.size, n["max_skip_count"], _STEP))
    ),
    "Tile": lambda n, x, repeats: _count((*x.shape, *repeats.flat)),
}

TABULATED = frozenset({*_POOLS, "ConvTranspose", "Pad", "Resize", "Upsample"})


def _by_axis(node: Node, x: Array, shape: Array) -> dict[int, int]:
    return {axis % x.ndim: size for axis, size in zip(node.get("axes") or range(x.ndim), shape.tolist(), strict=True)}


def _stretched(x: Array, length: Array | None) -> int:
    """The most values that padding `x` to `length` can give, whichever axis the transform is along."""
    longer = [size for size in x.shape[:-1] if size > 1]
    return 0 if length is None else x.size // min(longer, default=1) * int(length.item())
