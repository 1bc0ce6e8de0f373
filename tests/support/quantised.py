"""Quantised graphs built by hand, an oracle for them in NumPy's integers, and a way to run them as one chooses."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from whole_graph import lower

from autotune.compiler.executable import Executable
from autotune.core.problem import Config
from autotune.graph.model import load_model
from autotune.jit.cache import CodeCache
from autotune.jit.target import host_target
from autotune.runtime.program import Program
from autotune.runtime.thread_pool import ThreadPool
from autotune.runtime.weights import PackedWeights

HOST = host_target()
_PLAIN = replace(HOST, is_plain=True, dot_products="")
# Each way of multiplying bytes, so that this CPU can run it.
TARGETS = {
    "host": HOST,
    "sdot's twin": replace(_PLAIN, isa="generic" if HOST.is_x86 else "neon", dot_products="dotprod"),
}
if HOST.is_x86:
    TARGETS |= {
        "vpmaddubsw": replace(HOST, dot_products=""),
        "vpmaddubsw's twin": replace(_PLAIN, isa="generic"),
        "vpdpbusd's twin": replace(_PLAIN, isa="avx512", dot_products="avx512vnni"),
        "sixteen lanes": replace(HOST, isa="avx512", dot_products=""),
        "sse4": replace(HOST, isa="generic", features=("sse2", "ssse3", "sse4.1"), dot_products=""),
        "sse2": replace(HOST, isa="generic", features=("sse2",), dot_products=""),
    }
    if not HOST.dot_products:
        del TARGETS["vpmaddubsw"]


def integer_sums(x, weights, strides=(1, 1), pads=(0, 0, 0, 0), group=1, dilations=(1, 1)):
    """A convolution by its definition, in int64."""
    x = np.pad(x.astype(np.int64), ((0, 0), (0, 0), pads[::2], pads[1::2]))
    reach = [(taps - 1) * step + 1 for taps, step in zip(weights.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, reach, (2, 3))
    windows = windows[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]
    grouped = windows.reshape(len(x), group, -1, *windows.shape[2:])
    filters = weights.astype(np.int64).reshape(group, -1, *weights.shape[1:])
    return np.einsum("ngcyxij,gocij->ngoyx", grouped, filters).reshape(len(x), -1, *windows.shape[2:4])


def rounded(values, zero):
    return (np.rint(values).astype(np.int64) + zero).clip(0, 255)


class Quantised(NamedTuple):
    """A dequantised tensor of a graph, and the bytes that the oracle expects behind it."""

    name: str
    scale: np.float32
    zero: int
    expected: np.ndarray

    @property
    def centred(self):
        return (self.expected - self.zero).astype(np.float32)

    @property
    def values(self):
        return self.centred * self.scale


class QuantisedNet:
    """Builds a QDQ graph, and works out each tensor for one input as it goes. Ranges are fitted to that input."""

    def __init__(self, net, signed=False):
        self.net, self.signed = net, signed

    def requantised(self, name, values, scaled, relu=False):
        """`scaled` gives the values in steps of a scale, as the documentation defines them."""
        low, high = 0 if relu else min(float(values.min()), 0), max(float(values.max()), 0)
        scale = np.float32(0.9 * (high - low) / 255)  # so that some values saturate
        zero = int(np.clip(round(-low / scale), 0, 255))
        point = np.int8(zero - 128) if self.signed else np.uint8(zero)
        pair = self.net.DequantizeLinear(self.net.QuantizeLinear(name, scale, point), scale, point)
        return Quantised(pair, scale, zero, rounded(scaled(scale), zero))

    def input(self, array, **options):
        return self.requantised(self.net.input(*array.shape, **options), array, lambda scale: array / scale)

    def conv(self, x, outputs, kernel=3, relu=False, bias=None, **attributes):
        net = self.net
        attributes.setdefault("pads", [kernel // 2] * 4)
        inputs = x.expected.shape[1] // attributes.get("group", 1)
        weights = (45 * net.normal(outputs, inputs, kernel, kernel)).clip(-127, 127).astype(np.int8)
        scales = net.positive(outputs) / np.float32(45 * np.sqrt(weights[0].size))
        bias = net.rng.integers(-9999, 9999, outputs, np.int32) if bias is None else bias
        factors = (x.scale * scales)[:, None, None]
        sums = (integer_sums(x.expected - x.zero, weights, **attributes) + bias[:, None, None]).astype(np.float32)
        operands = net.DequantizeLinear(weights, scales, axis=0), net.DequantizeLinear(bias, factors.ravel(), axis=0)
        name = net.Conv(x.name, *operands, **attributes)
        return self.requantised(name, sums * factors, lambda scale: sums * (factors / scale), relu)

    def add(self, a, b):
        def scaled(scale):
            return a.centred * (a.scale / scale) + b.centred * (b.scale / scale)

        return self.requantised(self.net.Add(a.name, b.name), a.values + b.values, scaled)

    def concat(self, *parts):
        def scaled(scale):
            return np.concatenate([part.centred * (part.scale / scale) for part in parts], axis=1)

        return self.requantised(self.net.Concat(*(part.name for part in parts), axis=1), scaled(1), scaled)

    def function(self, x, op_type, function):
        values = function(x.values.astype(np.float64)).astype(np.float32)
        return self.requantised(self.net.node(op_type, x.name), values, lambda scale: values / scale)

    def max_pool(self, x):
        name = self.net.MaxPool(x.name, kernel_shape=[3, 3], strides=[2, 2])
        windows = np.lib.stride_tricks.sliding_window_view(x.expected, (3, 3), (2, 3))
        return x._replace(name=name, expected=windows[:, :, ::2, ::2].max(axis=(4, 5)))


def graph_of(model, feed):
    return lower(load_model(model), {name: array.shape for name, array in feed.items()})


def run_as(graph, feed, assignment, cache=None, thread_pool=None):
    """`assignment` may be one algorithm and its knobs, for the graph's only layer."""
    if isinstance(assignment, tuple):
        assignment = {(0,): Config.of(*assignment, 2)}
    cache = cache or CodeCache(HOST)
    executable = Executable(graph, assignment, 2, cache.target, borrows=False)
    return list(Program(executable, cache, PackedWeights()).run(feed, thread_pool or ThreadPool(cache)).values())
