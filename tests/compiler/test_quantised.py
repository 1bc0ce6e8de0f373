"""Quantised graphs: every form that quantisers write, held to NumPy's integers and to ONNX Runtime."""

from random import Random

import numpy as np
import onnx
import pytest
from handmade import Net, assert_close, operations, oracle
from onnx import TensorProto, helper
from onnxruntime import quantization
from quantised import HOST, TARGETS, QuantisedNet, graph_of, integer_sums, run_as
from random_layers import random_config
from small_models import programs

import autotune
from autotune.core.dtypes import FLOAT32, INT8, INT16, UINT8
from autotune.core.problem import SizedProblem, units
from autotune.errors import AutotuneError
from autotune.graph.ops import NumpyOp
from autotune.jit.cache import CodeCache


def network(size=(21, 26), signed=False, **input_options):
    """A stem, a pool, a residual block, an inverted one, a table and a join."""
    net = Net()
    q, x = QuantisedNet(net, signed), np.random.default_rng(1).standard_normal((2, 3, *size), np.float32)
    y = q.max_pool(q.conv(q.input(x, **input_options), 24, 7, relu=True, strides=[2, 2]))
    y = q.add(q.conv(q.conv(y, 50), 24), y)
    y = q.add(q.conv(q.conv(q.conv(y, 56, 1), 56, group=56), 24, 1), y)
    y = q.concat(q.function(q.conv(y, 19, 1), "Sigmoid", lambda x: 1 / (1 + np.exp(-x))), y)
    y = q.conv(y, 10)
    return net.model(y.name), {"x0": x}, y.values


def run(model, feed):
    with autotune.Session(model, threads=2) as session:
        return session.run(None, feed)


def random_assignment(graph, random, target):
    fused = [chain for chain in graph.chains if random.random() < 0.5]
    problems = {
        unit: SizedProblem.joining([graph.layers[n].problem for n in unit]) for unit in units(len(graph.layers), fused)
    }
    return {unit: random_config(random, problem, 2, target) for unit, problem in problems.items()}


@pytest.mark.parametrize("signed", [False, True])
def test_a_network_equals_the_oracle_and_stays_in_bytes(signed):
    model, feed, expected = network(signed=signed)
    np.testing.assert_array_equal(*run(model, feed), expected, strict=True)
    *inner, last = operations(model, {"x0": feed["x0"].shape})
    assert {op.target.tensor.element for op in inner[:-1]} == {UINT8}
    assert last.target.is_float32
    assert len(inner) <= 12  # the input's rounding, eight layers, the pool and one join's input


@pytest.mark.parametrize(("name", "seed"), [*((name, 0) for name in TARGETS), ("host", 1), ("host", 2)])
def test_every_plan_on_every_cpu_gives_the_same_bits(name, seed):
    model, feed, expected = network()
    graph, cache = graph_of(model, feed), CodeCache(TARGETS[name])
    assignment = random_assignment(graph, Random(f"{name} {seed}"), cache.target)
    np.testing.assert_array_equal(*run_as(graph, feed, assignment, cache), expected, strict=True)


def test_sizes_stay_free():
    model, feed, expected = network(declared=["n", 3, "h", "w"])
    with autotune.Session(model, threads=2) as session:
        np.testing.assert_array_equal(*session.run(None, feed), expected)
        for size in (17, 40), (33, 19):
            other = {"x0": np.random.default_rng(2).standard_normal((2, 3, *size), np.float32)}
            graph = graph_of(model, other)
            fixed = run_as(graph, other, random_assignment(graph, Random(0), HOST))
            np.testing.assert_array_equal(session.run(None, other), fixed)
        assert len(programs(session)) == 1


@pytest.mark.parametrize("group", [1, 8])
@pytest.mark.parametrize("algorithm", ["direct", "gemm"])
def test_a_bias_near_the_end_of_int32_does_not_wrap(algorithm, group):
    net = Net()
    q, x = QuantisedNet(net), net.normal(1, 8, 9, 9)
    bias = np.int32([2**31 - 1, -(2**31), 2**31 - 999, 7, 2**24 + 1, 0, -(2**31) + 5, 2**30])
    y = q.conv(q.input(x), 8, bias=bias, group=group)
    before_rounding = net.nodes[-3].output[0]
    for name, expected in (y.name, y.values), (before_rounding, None):
        [found] = run_as(graph_of(net.model(name), {"x0": x}), {"x0": x}, (algorithm, {}))
        assert (np.sign(found[0, :2]) == [[[1]], [[-1]]]).all()
        if expected is not None:
            np.testing.assert_array_equal(found, expected)


def float_model():
    net = Net(opset=17)
    x = net.Relu(net.conv(net.input(1, 3, 20, 20), 3, 16))
    y = net.conv(net.LeakyRelu(net.conv(x, 16, 16, group=16)), 16, 16, 1)
    y = net.Add(net.Mul(y, net.Sigmoid(y)), x)
    pools = net.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2]), net.AveragePool(y, kernel_shape=[2, 2], strides=[2, 2])
    y = net.conv(net.Resize(net.Concat(*pools, axis=1), "", [1.0, 1, 2, 2]), 32, 24)
    y = net.Gemm(net.Flatten(net.GlobalAveragePool(y)), net.weights(12, 24), net.normal(12), transB=1)
    y = net.Softmax(net.MatMul(y, net.weights(12, 12)))
    model = net.model(y)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(y, TensorProto.FLOAT, [1, 12]))
    return net, model


class Feeds(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


U8, S8 = quantization.QuantType.QUInt8, quantization.QuantType.QInt8
OPERATORS = quantization.QuantFormat.QOperator
STATIC_FORMS = {
    "the defaults": ({}, {INT8}),
    "u8, per channel": ({"activation_type": U8, "per_channel": True}, {INT8}),
    "symmetric": ({"extra_options": {"ActivationSymmetric": True}}, {INT8}),
    "u8 weights": ({"activation_type": U8, "weight_type": U8}, {INT8, INT16}),
    "float bias": ({"extra_options": {"QuantizeBias": False}}, {INT8}),
    "Q on the weights": ({"extra_options": {"AddQDQPairToWeight": True, "DedicatedQDQPair": True}}, {INT8}),
    "Microsoft's Q and DQ": ({"extra_options": {"UseQDQContribOps": True}}, {INT8}),
    "convolutions alone": ({"op_types_to_quantize": ["Conv"]}, {INT8, FLOAT32}),
    "16 bits": ({"activation_type": quantization.QuantType.QUInt16}, {FLOAT32}),
    "4-bit weights": ({"weight_type": quantization.QuantType.QInt4}, {INT8}),
    "operators, u8": ({"quant_format": OPERATORS, "activation_type": U8, "per_channel": True}, {INT8}),
    "operators, s8": ({"quant_format": OPERATORS}, {INT8}),
}


def check_form(path, feeds, types, tolerance):
    graph = graph_of(path, feeds[0])
    assert {layer.dtype for layer in graph.layers} <= types
    assert [op.op_type for op in graph.ops if isinstance(op, NumpyOp)] == []
    with autotune.Session(path) as session:
        for feed in feeds:
            np.testing.assert_allclose(session.run(None, feed), oracle(path).run(None, feed), 0, tolerance)


@pytest.mark.parametrize("form", STATIC_FORMS)
def test_what_the_static_quantiser_writes(form, tmp_path):
    (net, model), (options, types) = float_model(), STATIC_FORMS[form]
    feeds = [net.feed() for _ in range(3)]
    # Halved weights keep ONNX Runtime's own integer kernels from saturating.
    quantization.quantize_static(model, tmp_path / "q.onnx", Feeds(feeds), reduce_range="operators" in form, **options)
    check_form(tmp_path / "q.onnx", feeds, types, 2.5 / 255)


@pytest.mark.parametrize("weights", [U8, S8])
def test_what_the_dynamic_quantiser_writes(weights, tmp_path):
    net, model = float_model()
    quantization.quantize_dynamic(model, tmp_path / "q.onnx", weight_type=weights, reduce_range=True)
    check_form(tmp_path / "q.onnx", [net.feed(), {"x0": np.zeros((1, 3, 20, 20), np.float32)}], {INT16}, 2e-3)


def test_a_dynamically_quantised_lstm(tmp_path):
    net = Net(opset=17)
    y = net.LSTM(
        net.input(5, 2, 8), net.weights(2, 24, 8), net.weights(2, 24, 6), hidden_size=6, direction="bidirectional"
    )
    model = net.model(y)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(y, TensorProto.FLOAT, [5, 2, 2, 6]))
    quantization.quantize_dynamic(model, tmp_path / "q.onnx", per_channel=True, reduce_range=True)
    assert onnx.load(tmp_path / "q.onnx").graph.node[0].op_type == "DynamicQuantizeLSTM"
    check_form(tmp_path / "q.onnx", [net.feed()], {FLOAT32}, 0.01)


@pytest.mark.parametrize("block", [0, 16])
def test_weights_alone(block):
    net = Net()
    integers, shape = net.rng.integers(256, size=(8, 54), dtype=np.uint8), (8, 4) if block else (8,)
    parameters = net.positive(*shape) / 999, net.rng.integers(256, size=shape, dtype=np.uint8)
    flat = net.DequantizeLinear(integers, *parameters, axis=1 if block else 0, block_size=block)
    model = net.model(net.Conv(net.input(1, 6, 9, 9), net.Reshape(flat, [8, 6, 3, 3])))
    assert_close(run(model, feed := net.feed()), oracle(model).run(None, feed))


def test_casts_and_transposes_around_the_pairs_still_fuse():
    """As PyTorch and tf2onnx write them."""
    net = Net()
    x, weights = net.normal(2, 5, 6, 8), net.rng.integers(-127, 128, (3, 3, 8, 4), np.int8)
    stored = net.Cast(net.QuantizeLinear(net.input(*x.shape), 0.03, np.int8(-3)), to=TensorProto.INT8)
    image = net.DequantizeLinear(net.Transpose(stored, perm=[0, 3, 1, 2]), 0.03, np.int8(-3))
    scales = net.positive(4)
    filters = net.Transpose(net.DequantizeLinear(weights, scales, axis=3), perm=[3, 2, 0, 1])
    model = net.model(net.Conv(image, filters, pads=[1] * 4))
    steps = (np.rint(x / np.float32(0.03)) - 3).clip(-128, 127) + 3
    sums = integer_sums(steps.transpose(0, 3, 1, 2), weights.transpose(3, 2, 0, 1), pads=[1] * 4)
    expected = sums.astype(np.float32) * (np.float32(0.03) * scales)[:, None, None]
    np.testing.assert_array_equal(*run(model, {"x0": x}), expected, strict=True)


def unfusable(cause):
    net = Net()
    x, weights = net.input(1, 4, 6, 6), net.rng.integers(-127, 128, (5, 4, 3, 3), np.int8)
    if cause != "float input":
        parameters = (net.positive(4) / 50, np.full(4, 128, np.uint8)) if cause == "channels" else (0.02, np.uint8(128))
        x = net.DequantizeLinear(net.QuantizeLinear(x, *parameters), *parameters)
    filters = {
        "float weights": lambda: net.weights(5, 4, 3, 3),
        "scales by input": lambda: net.DequantizeLinear(weights, net.positive(4), axis=1),
        "wide weights": lambda: net.DequantizeLinear(weights.astype(np.int16) * 99, 1e-4),
    }.get(cause, lambda: net.DequantizeLinear(weights, 0.01))
    return net, net.model(net.Conv(x, filters()))


@pytest.mark.parametrize(
    ("cause", "reason"),
    [
        ("float input", "its input is not 8-bit"),
        ("channels", "one constant scale"),
        ("float weights", "not quantised constants"),
        ("scales by input", "vary within an output channel"),
        ("wide weights", "more than 8 bits"),
    ],
)
def test_a_layer_that_cannot_multiply_integers_runs_in_float_and_says_why(cause, reason):
    net, model = unfusable(cause)
    assert_close(run(model, feed := net.feed()), oracle(model).run(None, feed))
    assert reason in graph_of(model, feed).outcomes[-1].reason


def test_sums_that_could_pass_32_bits_are_made_in_float():
    net = Net()
    x = net.DequantizeLinear(net.input(1, 70_000, dtype=np.uint8), 1.0)
    model = net.model(net.MatMul(x, net.DequantizeLinear(np.full((70_000, 2), 127, np.int8), 1.0)))
    feed = {"x0": np.full((1, 70_000), 255, np.uint8)}
    np.testing.assert_allclose(*run(model, feed), [[70_000 * 127 * 255] * 2], 1e-3)
    assert "32 bits" in graph_of(model, feed).outcomes[-1].reason


@pytest.mark.parametrize("name", TARGETS)
def test_rounding_ties_go_to_even_and_wild_values_saturate(name):
    net = Net()
    x = np.float32([0.5, 1.5, 2.5, -0.5, -1.5, 251.5, 252.5, 3e9, -3e9, np.inf, -np.inf, np.nan] * 3)
    graph = graph_of(net.model(net.QuantizeLinear(net.input(36), 1.0, np.uint8(3))), {"x0": x})
    expected = np.uint8([3, 5, 5, 3, 1, 255, 255, 255, 0, 255, 0, 0] * 3)
    np.testing.assert_array_equal(*run_as(graph, {"x0": x}, {}, CodeCache(TARGETS[name])), expected, strict=True)


@pytest.mark.parametrize("name", TARGETS)
def test_a_table_has_every_byte(name):
    net = Net()
    y = net.QuantizeLinear(
        net.Tanh(net.DequantizeLinear(net.input(259, dtype=np.uint8), 0.01, np.uint8(99))), 1 / 150, np.uint8(120)
    )
    feed = {"x0": (np.arange(259) * 7).astype(np.uint8)}
    graph = graph_of(net.model(y), feed)
    assert "lookup" in {op.expr.op for op in graph.ops if hasattr(op, "expr")}
    np.testing.assert_array_equal(
        run_as(graph, feed, {}, CodeCache(TARGETS[name])), oracle(net.model(y)).run(None, feed)
    )


def test_two_layers_read_one_tensor_with_different_zero_points():
    net = Net()
    stored, weights = net.QuantizeLinear(net.input(1, 4, 5, 5), 0.02, np.uint8(99)), np.ones((2, 4, 3, 3), np.int8)
    layers = [
        net.ConvInteger(stored, weights * sign, np.uint8(zero), pads=[1] * 4)
        for sign, zero in ((1, 9), (2, 200), (3, 9))
    ]
    model = net.model(*layers)
    assert_close(run(model, feed := net.feed()), oracle(model).run(None, feed))


MICROSOFT = {
    "channels last": lambda net, x: net.QLinearGlobalAveragePool(
        x, 0.05, np.int8(3), 0.02, np.int8(1), channels_last=1, domain="com.microsoft"
    ),
    "Where": lambda net, x: net.QLinearWhere(
        net.normal(2, 3, 4, 5) > 0, x, 0.05, np.int8(3), x, 0.01, np.int8(0), 0.04, np.int8(9), domain="com.microsoft"
    ),
    "a Gemm that gives floats": lambda net, x: net.QGemm(
        *(net.Reshape(x, [24, 5]), 0.05, np.int8(3)),
        *(net.rng.integers(-60, 60, (5, 7), np.int8), net.positive(7), np.zeros(7, np.int8)),
        np.arange(7, dtype=np.int32) * 99,
        alpha=0.5,
        domain="com.microsoft",
    ),
}


@pytest.mark.parametrize("case", MICROSOFT)
def test_rare_forms_of_microsofts_operators(case):
    net = Net(opset=12)
    model = net.model(MICROSOFT[case](net, net.input(2, 3, 4, 5, dtype=np.int8)))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    feed = {"x0": net.rng.integers(-128, 128, (2, 3, 4, 5), np.int8)}
    [ours], [theirs] = run(model, feed), oracle(model).run(None, feed)
    assert ours.dtype == theirs.dtype
    np.testing.assert_allclose(ours.astype(float), theirs.astype(float), 1e-5, 1 if ours.dtype == np.int8 else 1e-4)


def test_an_absent_zero_point_has_the_inputs_type():
    net = Net(opset=12)
    model = net.model(
        net.QLinearLeakyRelu(net.input(3, dtype=np.int8), 1.0, "", 0.5, alpha=0.25, domain="com.microsoft")
    )
    np.testing.assert_array_equal(*run(model, {"x0": np.int8([-8, 3, 99])}), np.int8([-4, 6, 127]), strict=True)


INVALID = {
    "must have shape": lambda net, x: net.QuantizeLinear(x, net.positive(5), np.zeros(5, np.uint8)),
    "must have shape .3,.": lambda net, x: net.Conv(
        x, net.DequantizeLinear(np.ones((3, 4, 1, 1), np.int8), net.positive(2), axis=0)
    ),
    "mix uint8 and int8": lambda net, x: net.DequantizeLinear(net.QuantizeLinear(x, 1.0), 1.0, np.int8(0)),
    "output_dtype": lambda net, x: net.QuantizeLinear(x, 1.0, np.uint8(0), output_dtype=TensorProto.INT8),
    "is required": lambda net, x: net.QLinearAdd(net.QuantizeLinear(x, 1.0), domain="com.microsoft"),
    "another opset": lambda net, x: net.QLinearSoftmax(
        net.QuantizeLinear(x, 1.0), 1.0, "", 1.0, opset=11, domain="com.microsoft"
    ),
}


@pytest.mark.parametrize("cause", INVALID)
def test_an_invalid_node_is_named(cause):
    net = Net()
    with pytest.raises(AutotuneError, match=f"node .*{cause}"):
        run(net.model(INVALID[cause](net, net.input(1, 4, 6, 6))), net.feed())
