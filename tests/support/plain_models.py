"""Small networks with free sizes, and their outputs by ONNX's reference in NumPy. They need no other engine."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

SIZES = (1, 8, 12, 12), (1, 8, 9, 17), (2, 8, 5, 6)


def _model(nodes, constants, kind):
    x, y = (
        helper.make_tensor_value_info(name, kind, shape) for name, shape in (("x", ["n", 8, "h", "w"]), ("y", None))
    )
    weights = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "plain", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def float_model():
    random = np.random.default_rng(0)
    shapes = {"w0": (16, 8, 3, 3), "w1": (16, 1, 3, 3), "w2": (10, 16, 1, 1)}
    nodes = [
        helper.make_node("Conv", ["x", "w0"], ["a"], "dense", pads=[1] * 4),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("Conv", ["b", "w1"], ["c"], "depthwise", pads=[1] * 4, group=16),
        helper.make_node("Sigmoid", ["c"], ["d"]),
        helper.make_node("Conv", ["d", "w2"], ["y"], "pointwise"),
    ]
    weights = {name: random.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}
    return _model(nodes, weights, TensorProto.FLOAT)


def int8_model():
    """Its scales are powers of two, so any right engine gives the same bits."""
    random = np.random.default_rng(0)
    constants = {"one": np.float32(1), "fine": np.float32(2**-10), "middle": np.uint8(128), "zero": np.int8(0)}
    constants = {name: np.array(value) for name, value in constants.items()}
    constants["w0"] = random.integers(-127, 128, (16, 8, 3, 3), np.int8)
    constants["w1"] = random.integers(-127, 128, (10, 16, 1, 1), np.int8)

    def layer(source, weights, target, pad):
        inputs = [source, "one", "middle", weights, "fine", "zero", "one", "middle"]
        return helper.make_node("QLinearConv", inputs, [target], f"to {target}", pads=[pad] * 4)

    return _model([layer("x", "w0", "a", 1), layer("a", "w1", "y", 0)], constants, TensorProto.UINT8)


def assert_right(session, model, sizes=SIZES):
    random = np.random.default_rng(1)
    for size in sizes:
        is_float = session.get_inputs()[0].type == "tensor(float)"
        x = random.standard_normal(size, np.float32) if is_float else random.integers(256, size=size, dtype=np.uint8)
        [found], [expected] = session.run(None, {"x": x}), ReferenceEvaluator(model).run(None, {"x": x})
        assert expected.std() > 0.1
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 if is_float else 0)
