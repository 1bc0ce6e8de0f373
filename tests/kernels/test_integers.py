"""Every integer kernel, on every kind of CPU, gives the very bits that NumPy's integers do."""

from dataclasses import replace

import numpy as np
import pytest
from handmade import Net
from quantised import HOST, TARGETS, graph_of, integer_sums, run_as
from random_layers import random_faults

from autotune.core.dtypes import INT8, INT16
from autotune.errors import AutotuneError
from autotune.jit.cache import CodeCache
from autotune.jit.host import this_machine
from autotune.jit.library import Library
from autotune.jit.target import DOT_PRODUCTS
from autotune.kernels.registry import ALGORITHMS
from autotune.runtime.thread_pool import ThreadPool

CASES = [(kind, dtype) for kind in (*ALGORITHMS, "fused") for dtype in (INT8, INT16)]
ARM_CPUS = {"neoverse-n1": DOT_PRODUCTS["neon"], "cortex-a72": ""}
CHOICES = [
    ("direct", {}),
    ("im2col", {}),
    ("gemm", {"kc": 50}),
    ("winograd", {"m": "2x2"}),
    ("winograd", {"m": "4x4"}),
]


@pytest.mark.parametrize(("kind", "dtype"), CASES, ids=str)
@pytest.mark.parametrize("name", TARGETS)
def test_random_layers(name, kind, dtype):
    cache, count = CodeCache(TARGETS[name]), 24 if name == "host" else 2
    faults = random_faults(kind, cache.target, lambda kernels: Library(kernels, cache), ThreadPool(cache), count, dtype)
    assert faults == []


@pytest.fixture(params=ARM_CPUS)
def each_arm(request, arm):
    arm.cache = CodeCache(replace(arm.cache.target, cpu=request.param, dot_products=ARM_CPUS[request.param]))
    return arm


@pytest.mark.parametrize(("kind", "dtype"), CASES, ids=str)
def test_random_layers_under_emulation(kind, dtype, each_arm):
    assert random_faults(kind, each_arm.cache.target, each_arm.link, each_arm, 2, dtype) == []


def bare_sums(x, weights, **attributes):
    net = Net()
    model = net.model(net.ConvInteger(net.input(*x.shape, dtype=np.uint8), weights, **attributes))
    return graph_of(model, {"x0": x}), {"x0": x}, integer_sums(x, weights, **attributes).astype(np.int32)


def extremes(channels, group=1, kernel=3):
    """An image of 255s and one of 0s and 255s, under filters of 127, of -127, of both, and with some -128s."""
    random = np.random.default_rng(0)
    x = np.stack([np.full((channels, 6, 7), 255), 255 * random.integers(2, size=(channels, 6, 7))]).astype(np.uint8)
    weights = random.choice(np.int8([-127, 127]), (max(9, group), channels // group, kernel, kernel))
    weights[0], weights[1] = 127, -127
    if group == 1:
        weights[2, 1::2] = -128
    return bare_sums(x, weights, pads=[kernel // 2] * 4, group=group)


def check_extremes(choice, cache, thread_pool):
    graph, feed, expected = extremes(114)  # one more channel than 115 would be too many for F(4, 3)
    assert graph.layers[0].dtype == INT8
    np.testing.assert_array_equal(*run_as(graph, feed, choice, cache, thread_pool), expected, strict=True)


@pytest.mark.parametrize("choice", CHOICES, ids=str)
@pytest.mark.parametrize("name", TARGETS)
def test_the_largest_products(name, choice):
    check_extremes(choice, CodeCache(TARGETS[name]), None)


@pytest.mark.parametrize("choice", CHOICES, ids=str)
def test_the_largest_products_under_emulation(choice, each_arm):
    check_extremes(choice, each_arm.cache, each_arm)


@pytest.mark.parametrize(
    ("channels", "group", "kernel"), [(19, 19, 3), (19, 19, 15), (19, 19, 25), (3, 1, 7), (4, 1, 1)]
)
@pytest.mark.parametrize("algorithm", ["direct", "im2col"])
def test_the_largest_products_in_depthwise_layers_and_stems(algorithm, channels, group, kernel):
    graph, feed, expected = extremes(channels, group, kernel)
    np.testing.assert_array_equal(*run_as(graph, feed, (algorithm, {})), expected, strict=True)


@pytest.mark.parametrize(("channels", "legal"), [(115, "4x4"), (116, "3x3"), (1841, "3x3"), (1842, None)])
def test_winograd_runs_up_to_its_bound_and_no_further(channels, legal):
    weights = np.full((2, channels, 3, 3), 127, np.int8) * np.int8([1, -1])[:, None, None, None]
    graph, feed, expected = bare_sums(np.full((1, channels, 14, 14), 255, np.uint8), weights)
    for m in "2x2", "3x3", "4x4":
        if legal and m <= legal:
            np.testing.assert_array_equal(*run_as(graph, feed, ("winograd", {"m": m})), expected, strict=True)
        else:
            with pytest.raises(AutotuneError, match=r"not legal|too large to come back exactly"):
                run_as(graph, feed, ("winograd", {"m": m}))


@pytest.mark.parametrize(
    ("kernel", "params"),
    [
        ((3, 3), {"m": "4x4", "phases": "planes"}),
        ((7, 7), {"m": "3x3", "phases": "channels"}),
        ((5, 5), {"m": "4x4", "phases": "planes"}),
    ],
)
def test_strided_winograd_on_the_values_that_its_transforms_enlarge_most(kernel, params):
    random = np.random.default_rng(0)
    x = (255 * random.integers(2, size=(9, 3, 25, 25))).astype(np.uint8)
    weights = random.choice(np.int8([-127, 127]), (64, 3, *kernel))
    weights[0], weights[1] = 127, -127
    graph, feed, expected = bare_sums(x, weights, strides=[2, 2])
    np.testing.assert_array_equal(*run_as(graph, feed, ("winograd", params)), expected, strict=True)


@pytest.mark.parametrize(("channels", "places"), [(8, [(0, 0), (1, 0)]), (3, [(2, 0), (0, 1)])])
def test_a_pair_of_the_least_weight_is_multiplied_in_int16(channels, places):
    weights = np.zeros((8, channels, 1, 2), np.int8)
    for channel, tap in places:
        weights[:, channel, 0, tap] = -128
    graph, feed, expected = bare_sums(np.full((1, channels, 4, 4), 255, np.uint8), weights)
    assert graph.layers[0].dtype == INT16
    np.testing.assert_array_equal(*run_as(graph, feed, ("im2col", {})), expected, strict=True)


def test_dot_products_leave_a_machine_as_it_was():
    with_them = replace(HOST, dot_products=DOT_PRODUCTS.get(HOST.isa, ""))
    assert this_machine(with_them).fingerprint == this_machine(replace(HOST, dot_products="")).fingerprint
