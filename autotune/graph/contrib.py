"""The quantised operators of ONNX Runtime's own domain, rewritten as standard ones.

Most are a float operator between DequantizeLinear and QuantizeLinear, which the compiler fuses again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from autotune.errors import AutotuneError, printable
from autotune.operators.attributes import attributes
from autotune.operators.dispatch import name_of
from autotune.operators.scopes import subgraphs

DOMAIN = "com.microsoft"
_MOST_INPUTS = 12  # of an operator that takes a fixed number
_SOFTMAX_BY_AXIS = 13  # before this opset, Softmax took all the axes from its own on


class _Expansion:
    """The nodes that stand for one. Each method adds some, and gives the name of the result."""

    def __init__(self, node: onnx.NodeProto, opset: int) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.inputs = [*node.input, *[""] * (_MOST_INPUTS - len(node.input))]  # with "" for each that is absent
        self.attributes = attributes(node)
        self.original = node
        self.opset = opset

    def add(self, op_type: str, *inputs: str, **settings: Any) -> str:
        name = f"{name_of(self.original)}/{op_type}_{len(self.nodes)}"
        output = f"{next(filter(None, self.original.output), '')}/{DOMAIN}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [output], name, **settings))
        return output

    def main(self, op_type: str, *inputs: str) -> str:
        """The node that does the work. It takes the name and those of the attributes that are left."""
        output = self.add(op_type, *inputs, **self.attributes)
        self.nodes[-1].name = name_of(self.original)
        return output

    def constant(self, value: Any, dtype: type) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def dequantised(self, first: int, **settings: Any) -> str:
        """Of the tensor, scale and zero point from input number `first` on."""
        return self.add("DequantizeLinear", *self.inputs[first : first + 3], **settings)

    def quantised(self, value: str, first: int, like: int = 0) -> str:
        """By the scale and zero point from input number `first` on, in the type of input number `like`."""
        scale, zero = self.inputs[first : first + 2]
        zero = zero or self.add("CastLike", self.constant(0, np.uint8), self.inputs[like])
        return self.add("QuantizeLinear", value, scale, zero)


def _same(e: _Expansion) -> None:
    e.main(e.original.op_type, *e.original.input)


def _elementwise(op_type: str, count: int) -> Callable[[_Expansion], object]:
    return lambda e: e.quantised(e.main(op_type, *(e.dequantised(3 * n) for n in range(count))), 3 * count)


def _pool(e: _Expansion) -> None:
    op_type, x = e.original.op_type.removeprefix("QLinear"), e.dequantised(0)
    if not e.attributes.pop("channels_last", 0):
        e.quantised(e.main(op_type, x), 3)
        return
    sides = len(e.attributes.get("kernel_shape", (1, 1)))
    pooled = e.main(op_type, e.add("Transpose", x, perm=[0, sides + 1, *range(1, sides + 1)]))
    e.quantised(e.add("Transpose", pooled, perm=[0, *range(2, sides + 2), 1]), 3)


def _softmax(e: _Expansion) -> None:
    if (e.attributes.pop("opset", e.opset) < _SOFTMAX_BY_AXIS) != (e.opset < _SOFTMAX_BY_AXIS):
        raise ValueError(f"it is the Softmax of another opset than the model's {e.opset}")
    e.attributes.setdefault("axis", -1)
    _elementwise("Softmax", 1)(e)


def _concat(e: _Expansion) -> None:
    e.quantised(e.main("Concat", *map(e.dequantised, range(2, len(e.original.input), 3))), 0, like=2)


def _where(e: _Expansion) -> None:
    e.quantised(e.main("Where", e.inputs[0], e.dequantised(1), e.dequantised(4)), 7, like=1)


def _gemm(e: _Expansion) -> None:
    _, left_scale, _, _, right_scale, _, bias, result_scale, *_ = e.inputs
    operands = [e.dequantised(0), e.dequantised(3, axis=0 if e.attributes.get("transB") else 1)]
    if bias:
        operands.append(e.add("DequantizeLinear", bias, e.add("Mul", left_scale, right_scale), axis=-1))
        e.attributes["beta"] = e.attributes.get("alpha", 1.0)
    product = e.main("Gemm", *operands)
    if result_scale:
        e.quantised(product, 7)


def _lstm(e: _Expansion) -> None:
    """It runs in float, with its inputs as they are."""

    def weights(matrix: str, scale: str, zero: str) -> str:
        shape = e.constant([0, 1, -1], np.int64)
        floats = (e.add("Cast", each, to=onnx.TensorProto.FLOAT) for each in (matrix, e.add("Reshape", zero, shape)))
        return e.add("Transpose", e.add("Mul", e.add("Sub", *floats), e.add("Reshape", scale, shape)), perm=[0, 2, 1])

    x, w, r, *others = e.inputs[:8]
    e.main("LSTM", x, weights(w, *e.inputs[8:10]), weights(r, *e.inputs[10:12]), *others)


EXPANSIONS: dict[str, Callable[[_Expansion], object]] = {
    "DequantizeLinear": _same,
    "DynamicQuantizeLSTM": _lstm,
    "QGemm": _gemm,
    "QLinearAdd": _elementwise("Add", 2),
    "QLinearAveragePool": _pool,
    "QLinearConcat": _concat,
    "QLinearGlobalAveragePool": _pool,
    "QLinearLeakyRelu": _elementwise("LeakyRelu", 1),
    "QLinearMul": _elementwise("Mul", 2),
    "QLinearSigmoid": _elementwise("Sigmoid", 1),
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _where,
    "QuantizeLinear": _same,
}


def expand(graph: onnx.GraphProto, opset: int, name: str) -> None:
    """Rewrite a graph and its subgraphs in place. `name` is how errors speak of the model."""
    for node in graph.node:
        for body in subgraphs(node):
            expand(body, opset, name)
    if any(map(_is_expanded, graph.node)):
        nodes = [new for node in graph.node for new in _standard_nodes(node, opset, name)]
        del graph.node[:]
        graph.node.extend(nodes)


def _is_expanded(node: onnx.NodeProto) -> bool:
    return node.domain == DOMAIN and node.op_type in EXPANSIONS


def _standard_nodes(node: onnx.NodeProto, opset: int, name: str) -> Sequence[onnx.NodeProto]:
    if not _is_expanded(node):
        return [node]
    try:
        expansion = _Expansion(node, opset)
        EXPANSIONS[node.op_type](expansion)
    except (AutotuneError, LookupError, TypeError, ValueError) as error:
        raise AutotuneError(printable(f"{name} cannot run: node {name_of(node)!r} ({node.op_type}): {error}")) from None
    expansion.nodes[-1].output[:] = node.output
    return expansion.nodes
