"""Neighbours that run as part of a convolution, and rewrites that save work: same answers, fewer steps."""

from dataclasses import replace

import numpy as np
import pytest
from handmade import Net, assert_close, check, operations, oracle, steps
from small_models import programs

import autotune

# A join needs threads that do not divide the channels, and with narrow vectors direct's own rule has them do so.
UNDIVIDED = {"direct": {"panels": 0, "split": "pixels"}}


def planned(net, outputs, algorithm, params=None, threads=2):
    """Compares a run under one algorithm with ONNX Runtime's, and gives the parts that ran natively."""
    model = net.model(*outputs)
    plan = autotune.tune(model, budget=0, threads=1)
    settings = {"algorithm": algorithm, "params": params or {}, "threads": threads, "group": None}
    plan = replace(plan, layers=tuple(replace(layer, **settings) for layer in plan.layers))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("autotune.system.cores.usable_cores", lambda: threads)
        session = autotune.Session(model, replace(plan, threads=threads))
    for feed in net.feed(), net.feed():
        assert_close(session.run(None, feed), oracle(model).run(None, feed))
    [program] = programs(session)
    return [part for part in program.parts if part.kind == "native"]


def image(net, batch, height, width, channels):
    return net.Transpose(net.input(batch, height, width, channels), perm=[0, 3, 1, 2])


def last(net, x):
    return net.Transpose(x, perm=[0, 2, 3, 1])


@pytest.mark.parametrize("algorithm", ["direct", "gemm", "im2col"])
@pytest.mark.parametrize("channels", [5, 40, 67])
def test_norm_and_relu_join_the_pointwise_convolution_after_them(algorithm, channels):
    net = Net()
    x = image(net, 2, 11, 13, channels)
    y = net.conv(net.Relu(net.batch_norm(x, channels)), channels, 24, 1)
    assert len(planned(net, [last(net, y)], algorithm, UNDIVIDED.get(algorithm))) == 1


@pytest.mark.parametrize("algorithm", ["direct", "gemm", "im2col"])
@pytest.mark.parametrize("shape", [(3, 9, 10), (1, 9, 10), (2, 1, 1)])
def test_a_gate_joins_the_projection(algorithm, shape):
    net = Net()
    x, gate, skip = image(net, *shape, 24), image(net, shape[0], 1, 1, 24), image(net, *shape, 24)
    y = net.Add(net.conv(net.Mul(gate, x), 24, 24, 1), skip)
    parts = planned(net, [last(net, y)], algorithm, UNDIVIDED.get(algorithm))
    assert len(parts) == 1 or shape[1] == 1


@pytest.mark.parametrize(("m", "size", "count"), [("2x2", 12, 1), ("6x4", 23, 1), ("4x4", 8, 1), ("3x3", 12, 2)])
def test_a_small_max_pool_joins_winograd_where_its_windows_lie_in_one_tile(m, size, count):
    net = Net()
    y = net.Relu(net.conv(image(net, 2, size, size + 3, 9), 9, 21))
    y = net.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2])
    assert len(planned(net, [last(net, y)], "winograd", {"m": m})) == count


def test_a_pool_stays_after_an_activation_that_does_not_keep_order():
    net = Net()
    y = net.MaxPool(net.Abs(net.conv(image(net, 1, 12, 12, 8), 8, 8)), kernel_shape=[2, 2], strides=[2, 2])
    assert len(planned(net, [last(net, y)], "winograd", {"m": "2x2"})) == 2


@pytest.mark.parametrize(("activation", "kinds"), [("Identity", ["Pool", "Conv"]), ("Relu", ["Conv", "Pool"])])
def test_an_average_moves_before_a_linear_pointwise_convolution(activation, kinds):
    net = Net()
    y = net.node(activation, net.conv(image(net, 2, 9, 12, 20), 20, 7, 1))
    y = last(net, net.AveragePool(y, kernel_shape=[2, 2], strides=[2, 2]))
    check(net, y)
    assert steps(net, y) == kinds


@pytest.mark.parametrize(
    ("size", "attributes", "kernel"),
    [
        ((5, 5), {"dilations": [6, 6], "pads": [6] * 4}, (1, 1)),
        ((5, 9), {"dilations": [6, 6], "pads": [6] * 4}, (1, 3)),
        ((1, 2), {"pads": [1] * 4}, (1, 3)),
        ((2, 2), {"pads": [1] * 4, "strides": [2, 2]}, (2, 2)),
        ((3, 3), {"dilations": [5, 5], "pads": [8, 1, 1, 8]}, (3, 2)),
    ],
)
def test_taps_that_see_only_padding_are_dropped(size, attributes, kernel):
    net = Net()
    y = last(net, net.conv(image(net, 2, *size, 17), 17, 9, **attributes))
    check(net, y)
    [conv] = operations(net.model(y), net.shapes)
    assert conv.members[0].shape.weight_shape[2:] <= kernel


def test_the_layout_changes_before_a_final_upsampling():
    net = Net()
    y = net.Resize(net.conv(image(net, 2, 5, 6, 4), 4, 21, 1), "", [1.0, 1, 4, 4], mode="linear")
    check(net, y)
    assert steps(net, y) == ["Conv", "Map", "Resample", "Resample"]


def inverted_residual(extra_output=False):
    net = Net()
    x = image(net, 2, 30, 33, 12)
    wide = net.Clip(net.conv(x, 12, 70, 1), 0.0, 6.0)
    y = net.Add(net.conv(net.PRelu(net.conv(wide, 70, 70, group=70), net.normal(70, 1, 1)), 70, 12, 1), x)
    return net, [last(net, y), *[wide] * extra_output]


@pytest.mark.parametrize(("extra_output", "lengths"), [(False, [3]), (True, [1, 2])])
def test_a_chain_fuses_as_far_as_nothing_else_reads_it(extra_output, lengths, monkeypatch):
    monkeypatch.setattr("autotune.plan.matching.PlanMatcher.fuses", lambda *_: True)
    net, outputs = inverted_residual(extra_output)
    check(net, *outputs)
    plan = autotune.tune(net.model(*outputs), budget=0)
    monkeypatch.setattr("autotune.plan.matching.PlanMatcher.fuses", lambda *_: False)
    assert [layer.group is not None for layer in plan.layers] == [not extra_output, True, True]
    [program] = programs(autotune.Session(net.model(*outputs), plan))
    assert [len(unit) for unit in program.assignment] == lengths


def test_a_group_whose_entries_disagree_is_reported(monkeypatch):
    monkeypatch.setattr("autotune.plan.matching.PlanMatcher.fuses", lambda *_: True)
    net, outputs = inverted_residual()
    plan = autotune.tune(model := net.model(*outputs), budget=0)
    edited = replace(plan, layers=(replace(plan.layers[0], algorithm="gemm", params={}), *plan.layers[1:]))
    with pytest.warns(autotune.AutotuneWarning, match="cannot run fused"):
        session = autotune.Session(model, edited)
    assert_close(session.run(None, feed := net.feed()), oracle(model).run(None, feed))


def test_inputs_and_outputs_are_borrowed_but_never_changed_or_shared():
    net = Net()
    session = autotune.Session(net.model(net.Relu(net.input(3, 50))))
    x = net.normal(3, 50)
    kept, [first], [second] = x.copy(), session.run(None, {"x0": x}), session.run(None, {"x0": -x.T.copy().T})
    np.testing.assert_array_equal(x, kept)
    np.testing.assert_array_equal(first - second, x)


@pytest.mark.parametrize("m", ["1x2", "2x2"])
def test_strassen_is_as_exact_whatever_the_scales_of_the_channels(m):
    net = Net()
    inputs, outputs = (10 ** net.rng.uniform(-6, 6, (128, 1, 1)).astype(np.float32) for _ in range(2))
    weights = net.weights(128, 128, 1, 1) / inputs * outputs[:, None]
    weights[5], weights[:, 9] = 0, 0
    x = net.Mul(net.input(1, 128, 6, 7), inputs)
    planned(net, [net.Div(net.Conv(x, weights), outputs)], "winograd", {"m": m})
    y = net.Conv(x, weights)  # also read as it is, so that the division does not move into the weights
    planned(net, [net.Div(y, outputs), y], "winograd", {"m": m})


def test_one_row_of_a_matrix_product_never_disturbs_another():
    net = Net()
    session = autotune.Session(net.model(net.MatMul(net.input(400, 512), net.weights(512, 512))))
    x = net.normal(400, 512)
    x[7] = np.nan
    assert np.flatnonzero(np.isnan(session.run(None, {"x0": x})[0]).any(axis=1)).tolist() == [7]


@pytest.mark.parametrize(("groups", "channels"), [(2, 116), (3, 51), (4, 8), (5, 20)])
def test_a_channel_shuffle(groups, channels):
    net = Net()
    x = net.Reshape(image(net, 2, 5, 7, channels), [2, groups, -1, 5, 7])
    check(net, last(net, net.Relu(net.Reshape(net.Transpose(x, perm=[0, 2, 1, 3, 4]), [2, channels, 5, 7]))))
