"""Float32 layers in int16 and int8, against ONNX Runtime's float32. For a longer run, set RANDOM_BLOCKS."""

import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from handmade import Net, oracle
from random_blocks import RandomBlocks
from random_layers import random_config
from whole_graph import lower

import autotune
from autotune.core.conv_shape import ConvShape
from autotune.core.dtypes import FLOAT32, INT8, INT16, UINT8
from autotune.core.precision import LARGEST_WORD, Narrowing
from autotune.core.problem import Config, SizedProblem
from autotune.graph.model import load_model
from autotune.graph.sample_inputs import SampleFeeds
from autotune.jit.host import Host
from autotune.kernels.registry import schedule
from autotune.plan.matching import PlanMatcher
from autotune.tuning.measure.sandbox import Sandbox
from autotune.tuning.network import network_for
from autotune.tuning.precision.evaluator import Evaluator

HOST = Host.detect()
MOST_ERROR = {INT16: 0.01, INT8: 0.06}


def calibrated(proto, feeds):
    model = load_model(proto)
    context = SimpleNamespace(most_threads=1, space=HOST, hardware=HOST, seed=0)
    network = network_for(model, SampleFeeds.of(model, feeds), 1)
    with Sandbox(HOST) as sandbox:
        return Evaluator(network, context, sandbox).calibrations(None, feeds)


def narrowed(proto, feeds, types):
    """`types` is one for all layers, a list, or a function that gives the next layer's."""
    calibrations = calibrated(proto, feeds)
    if not isinstance(types, list):
        types = [types() if callable(types) else types for _ in calibrations]
    chosen = zip(calibrations.items(), types, strict=True)
    narrowings = {name: Narrowing(dtype, each) for (name, each), dtype in chosen if dtype != FLOAT32}
    return replace(load_model(proto), narrowings=narrowings)


def rms_error(found, expected, floor=0):
    return np.sqrt(np.mean((found - expected) ** 2)) / max(np.sqrt(np.mean(expected**2.0)), floor)


def with_config(monkeypatch, algorithm, params):
    monkeypatch.setattr(PlanMatcher, "default", lambda *_: Config.of(algorithm, params, 1))


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("RANDOM_BLOCKS", "0:16").split(":"))))
def test_random_blocks_in_random_types_stay_close(seed, monkeypatch):
    graph = RandomBlocks(seed)
    feeds, kinds = [graph.net.feed() for _ in range(3)], [FLOAT32, INT16, INT16, *[INT8] * (seed % 2 * 3)]
    model = narrowed(graph.model, feeds, lambda: graph.pick(kinds))
    monkeypatch.setattr(PlanMatcher, "default", lambda _, each, *__: random_config(graph.random, each, 2, HOST.target))
    monkeypatch.setattr(PlanMatcher, "fuses", lambda *_: graph.chance(0.75))
    with autotune.Session(model, threads=2) as session:
        session.run(None, {name: np.full_like(array, np.nan) for name, array in feeds[0].items()})
        outputs = session.run(None, feeds[0])
    for found, expected in zip(outputs, oracle(graph.model).run(None, feeds[0]), strict=True):
        assert rms_error(found, expected, floor=0.1) < MOST_ERROR[kinds[-1]]


def inception():
    net = Net()
    stem = net.MaxPool(net.Relu(net.conv(net.input(1, 3, 20, 20), 3, 24)), kernel_shape=[2, 2], strides=[2, 2])
    pooled = net.MaxPool(stem, kernel_shape=[3, 3], pads=[1] * 4)
    branches = (
        net.Relu(net.conv(stem, 24, 8, 1)),
        net.Relu(net.conv(stem, 24, 20)),
        net.Relu(net.conv(pooled, 24, 4, 1)),
    )
    both = net.Concat(*branches, axis=1)
    return net, net.model(net.conv(net.Relu(net.Add(net.conv(both, 32, 32), both)), 32, 10, 1))


@pytest.mark.parametrize(("dtype", "element"), [(INT8, UINT8), (INT16, INT16)], ids=str)
def test_tensors_stay_narrow_through_pools_concatenations_and_residuals(dtype, element):
    net, proto = inception()
    feeds = [net.feed() for _ in range(8)]
    model = narrowed(proto, feeds, dtype)
    graph = lower(model, {"x0": (1, 3, 20, 20)})
    assert [op.name for op in graph.ops if op.op_type == "Convert"] == []
    assert {source.tensor.element for layer in graph.layers for source in layer.sources} == {element}
    [found], [expected] = (each.run(None, feeds[0]) for each in (autotune.Session(model), oracle(proto)))
    assert 1e-5 < rms_error(found, expected) < MOST_ERROR[dtype] / 3


def test_a_float32_layer_reads_its_input_unrounded():
    net = Net()
    shared = net.Relu(net.conv(net.input(1, 8, 9, 9), 8, 16))
    proto, feed = net.model(net.conv(shared, 16, 8), net.conv(shared, 16, 12)), net.feed()
    found = autotune.Session(narrowed(proto, [feed], [FLOAT32, FLOAT32, INT8])).run(None, feed)
    exact, rounded = map(rms_error, found, oracle(proto).run(None, feed))
    assert exact < 1e-5 < rounded < 0.02


@pytest.mark.parametrize("dtype", [INT8, INT16], ids=str)
@pytest.mark.parametrize("algorithm", ["direct", "gemm", "im2col", "winograd"])
def test_inputs_beyond_the_range_saturate_and_no_sum_wraps(algorithm, dtype, monkeypatch):
    net = Net()
    weights = net.positive(8, 96, 3, 3) * np.float32([1, -1] * 4)[:, None, None, None]
    proto = net.model(net.Conv(net.input(1, 96, 8, 8), weights))
    model = narrowed(proto, [net.feed()], dtype)
    [(_, calibration)] = [(name, each.calibration) for name, each in model.narrowings.items()]
    scales = np.float32(calibration.int8_scales if dtype == INT8 else calibration.int16_scales)[:, None, None]
    ends = (-calibration.zero_point, 255 - calibration.zero_point) if dtype == INT8 else (-LARGEST_WORD, LARGEST_WORD)
    with_config(monkeypatch, algorithm, {})
    with autotune.Session(model) as session:
        for value, end in zip((-1e30, 1e6, np.inf), (ends[0], ends[1], ends[1]), strict=True):
            [found] = session.run(None, {"x0": np.full((1, 96, 8, 8), value, np.float32)})
            [expected] = oracle(proto).run(None, {"x0": np.ones((1, 96, 8, 8), np.float32) * scales * end})
            assert rms_error(found, expected) < 0.01


@pytest.mark.parametrize("channels", [3, 64, 700])
def test_no_sum_of_winograds_rounded_planes_can_wrap(channels):
    problem = SizedProblem((ConvShape.parse(f"1x{channels}x12x12->16 k3x3 p1"),), dtype=INT16)
    [packing] = schedule(problem, Config.of("winograd", {"m": "4x4"}, 1), HOST.target).packings
    packed, group = np.zeros(packing.count, np.int16), packing.dot.group
    packing.pack(np.random.default_rng(0).normal(5, 100, (16, channels, 3, 3)).astype(np.float32), packed)
    steps = -(-channels // group)
    weights = packed[: 36 * steps * packing.width * group].reshape(36, steps, packing.width, group)
    largest_sums = np.abs(weights[:, :, :16].astype(np.int64)).sum(axis=(1, 3)) * (packing.limit + 1)
    assert 2**29 < largest_sums.min() <= largest_sums.max() < 2**31


def test_channels_of_very_different_sizes_each_keep_their_precision():
    net, sizes = Net(), np.geomspace(1e-3, 1e3, 16, dtype=np.float32)[:, None, None]
    proto = net.model(net.Conv(net.input(1, 16, 10, 10), net.weights(16, 16, 3, 3) / sizes))
    feeds = [{"x0": net.normal(1, 16, 10, 10) * sizes} for _ in range(8)]
    [found] = autotune.Session(narrowed(proto, feeds[1:], INT8)).run(None, feeds[0])
    assert rms_error(found, oracle(proto).run(None, feeds[0])[0]) < 0.02


def test_a_rare_huge_value_is_clipped_and_does_not_coarsen_the_rest():
    net = Net()
    proto, feeds = net.model(net.conv(net.input(1, 4, 256, 256), 4, 16, 1)), [net.feed() for _ in range(4)]
    feeds[0]["x0"][0, 0, 0, 0] = 25
    [calibration] = calibrated(proto, feeds).values()
    assert 3 < calibration.int8_scales[0] * (255 - calibration.zero_point) < 20


def test_the_bias_makes_up_for_the_mean_error_of_rounded_weights():
    net, weights = Net(), np.full((8, 64, 1, 1), 0.4 / 127, np.float32)
    weights[np.arange(64) % 8, np.arange(64)] = 1  # beside these, the others round to 0
    proto = net.model(net.Conv(net.input(1, 64, 16, 16), weights))
    feeds = [{"x0": net.positive(1, 64, 16, 16)} for _ in range(3)]
    [found] = autotune.Session(narrowed(proto, feeds[1:], INT8)).run(None, feeds[0])
    assert abs((found - oracle(proto).run(None, feeds[0])[0]).mean()) < 0.01  # and 0.18 without it


def test_a_mask_that_a_narrow_layer_reads_stays_exact():
    net = Net()
    mask = net.Greater(net.input(1, 1, 9, 9), 0.0)
    proto, feed = net.model(net.conv(net.Cast(mask, to=1), 1, 16), mask), net.feed()
    assert (autotune.Session(narrowed(proto, [feed], INT16)).run(None, feed)[1] == (feed["x0"] > 0)).all()


@pytest.mark.parametrize("through", ["a pool", "a crop"])
def test_a_reader_of_some_values_does_not_set_the_range_for_all(through):
    net = Net()
    values = net.conv(net.input(1, 8, 12, 12), 8, 8)
    if through == "a pool":
        some, channels = net.MaxPool(net.Concat(values, net.Relu(values), axis=1), kernel_shape=[9, 9]), 16
    else:
        some, channels = net.Slice(values, [0, 0], [1, 1], [2, 3]), 8
    proto, feed = net.model(net.conv(some, channels, 8, 1), net.conv(values, 8, 8)), net.feed()
    found = autotune.Session(narrowed(proto, [feed], INT8)).run(None, feed)
    assert max(map(rms_error, found, oracle(proto).run(None, feed))) < 0.03
