"""Networks and plans small enough to tune and run in a moment."""

from dataclasses import replace

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from autotune.kernels.registry import ALGORITHMS


def chain(shape=(1, 8, 12, 12), layers=((16, 3), (16, 3), (16, 3), (8, 1))):
    """Convolutions `conv0`, `conv1`, ... as (channels, kernel), each with a ReLU, from `x` to `y`."""
    random, nodes, weights, value, channels = np.random.default_rng(0), [], [], "x", shape[1]
    for index, (width, kernel) in enumerate(layers):
        filters = random.standard_normal((width, channels, kernel, kernel)) / (kernel * channels**0.5)
        weights.append(numpy_helper.from_array(filters.astype(np.float32), f"w{index}"))
        nodes.append(
            helper.make_node("Conv", [value, f"w{index}"], [f"c{index}"], f"conv{index}", pads=[kernel // 2] * 4)
        )
        value, channels = "y" if index == len(layers) - 1 else f"r{index}", width
        nodes.append(helper.make_node("Relu", [f"c{index}"], [value]))
    return model_of(nodes, shape, weights)


def model_of(nodes, shape, weights=()):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, dims) for name, dims in (("x", shape), ("y", None)))
    graph = helper.make_graph(nodes, "small", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def image(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def expected(model, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)[0]


def error(ours, theirs):
    """The largest error over the largest output."""
    assert ours.shape == theirs.shape
    return np.abs(ours - theirs).max() / np.abs(theirs).max()


def forced(plan, algorithm):
    """`plan` with `algorithm`, at its default blocking, wherever it applies."""
    layers = (
        replace(layer, params={}, group=None)
        if ALGORITHMS[algorithm].refusal(layer.problem)
        else replace(layer, algorithm=algorithm, params={}, group=None)
        for layer in plan.layers
    )
    return replace(plan, layers=tuple(layers))


def programs(session):
    """Those of its first lane, from the oldest."""
    workspace = session._server.lanes[0].workspace
    return list(workspace.programs.values()) if workspace else []


def configs_in_use(session):
    """Of each convolution, in the program that the Session used last."""
    program = programs(session)[-1]
    return [part.config for part in program.parts if part.unit and part.config]
