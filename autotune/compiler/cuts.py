"""Which nodes are worth waiting for, when a shape depends on the data.

Such a shape is known only after part of the model has run. Work that follows it is put off to a later region if it
leads to a heavy operator. The rest, such as a detector's post-processing, is quicker in NumPy than in a region.
"""

from collections.abc import Sequence

import onnx

from autotune.compiler.folding import FOLDED
from autotune.compiler.rules import RULES
from autotune.operators.scopes import subgraphs

HEAVY = frozenset(
    {
        "Conv",
        "ConvTranspose",
        "Gemm",
        "MatMul",
        "AveragePool",
        "MaxPool",
        "GRU",
        "LSTM",
        "RNN",
        "GridSample",
        "RoiAlign",
        "ConvInteger",
        "MatMulInteger",
        "QLinearConv",
        "QLinearMatMul",
    }
)
# The inputs that hold sizes.
SIZE_INPUTS = {"Reshape": (1,), "Expand": (1,), "Slice": (1, 2), "Split": (1,), "Pad": (1,), "Resize": (3,)}


def has_heavy_body(node: onnx.NodeProto) -> bool:
    inner = (each for body in subgraphs(node) for each in body.node)
    return any(each.op_type in HEAVY or has_heavy_body(each) for each in inner)


def leading_to_heavy(nodes: Sequence[onnx.NodeProto]) -> set[int]:
    """The places of the heavy nodes, and of those that reach one through compiled operators alone."""
    places, wanted = set(), set[str]()
    for place, node in reversed(list(enumerate(nodes))):
        passes_on = node.op_type in RULES or node.op_type in ("Identity", "Shape")
        if node.op_type in HEAVY or (passes_on and not wanted.isdisjoint(node.output)):
            places.add(place)
            wanted.update(node.input)
    return places


def size_names(nodes: Sequence[onnx.NodeProto]) -> set[str]:
    """The values that sizes are worked out from, on the way to a heavy node."""
    names, places = set[str](), leading_to_heavy(nodes)
    for place, node in reversed(list(enumerate(nodes))):
        if place in places:
            names.update(node.input[number] for number in SIZE_INPUTS.get(node.op_type, ()) if number < len(node.input))
        if node.op_type in FOLDED and not names.isdisjoint(node.output):
            names.update(node.input)
    return names
