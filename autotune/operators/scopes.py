"""The graphs nested in a node, and the names that they read from outside."""

import onnx


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def captured(node: onnx.NodeProto) -> list[str]:
    """The outer names that the node's subgraphs read, at any depth: each once, in the order of first use."""
    names: list[str] = []
    for graph in subgraphs(node):
        local = {"", *(value.name for value in graph.input), *(tensor.name for tensor in graph.initializer)}
        local.update(sparse.values.name for sparse in graph.sparse_initializer)
        for inner in graph.node:
            names += [name for name in (*inner.input, *captured(inner)) if name not in local]
            local.update(inner.output)
        names += [value.name for value in graph.output if value.name not in local]
    return list(dict.fromkeys(names))
