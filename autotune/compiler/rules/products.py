"""Gemm and MatMul."""

import math

import numpy as np

from autotune.compiler.builder import Builder, Rule, Unsupported, shape_of
from autotune.compiler.rules.convolution import convolved, over
from autotune.core.extents import (
    is_equal,
    now,
)
from autotune.graph.ops import Matmul
from autotune.graph.shapes import are_same, broadcast_shape, shape_now
from autotune.graph.values import Constant, Ref, Value
from autotune.operators.node import Node


def linear(b: Builder, x: Ref, weights: Constant, transposed: bool, bias: Value | None = None) -> Ref:
    """`x @ weights + bias` as a 1×1 convolution. `transposed` weights are (outputs, inputs)."""
    outputs, inputs = weights.shape if transposed else weights.shape[::-1]
    if not is_equal(x.shape[-1], inputs):
        raise ValueError(f"a matrix of {now(x.shape[-1])} columns cannot be multiplied by one of {inputs} rows")
    if not transposed:
        weights = weights.derived("transposed", (outputs, inputs), np.transpose)
    pixels = (math.prod(x.shape[:-3]), *(1, 1, *x.shape)[-3:-1])
    image = b.dense_last(b.reshape(x, (*pixels, inputs)))
    result = convolved(b, image, weights, over(image, outputs), bias, is_product=True)
    return b.reshape(result, (*x.shape[:-1], outputs))


def _product(b: Builder, left: Ref, right: Ref) -> Ref:
    if not is_equal(left.shape[-1], right.shape[-2]):
        raise ValueError(f"shapes {shape_now(left.shape)} and {shape_now(right.shape)} cannot be multiplied")
    batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
    sources = tuple(b.dense_last(factor).broadcast((*batch, *factor.shape[-2:])) for factor in (left, right))
    return b.add(Matmul, sources=sources, target=Ref.new((*batch, left.shape[-2], right.shape[-1]))).target


def _multiply(b: Builder, left: Ref, y: Value, transposed: bool = False) -> Ref:
    """As NumPy's `matmul`. Only a matrix may be `transposed`."""
    rank = len(shape_of(y))
    if not left.shape or not rank:
        raise Unsupported("one of its factors is a scalar")
    if isinstance(y, Constant) and rank == 2:
        return linear(b, left, y, transposed)
    right = b.native(y).rearranged([1, 0]) if transposed else b.native(y)
    rows = left if len(left.shape) > 1 else left.rearranged([None, 0])
    result = _product(b, rows, right if rank > 1 else right.rearranged([0, None]))
    return b.reshape(result, (*result.shape[:-2], *left.shape[-2:-1], *right.shape[1:][-1:]))


def matmul(b: Builder, node: Node, x: Value, y: Value) -> Ref:
    return _multiply(b, b.native(x), y)


def _gemm(b: Builder, node: Node, x: Value, y: Value, addend: Value | None = None) -> Ref:
    rank = len(shape_of(x))
    if (rank != 2 and node.opset < 29) or len(shape_of(y)) != 2:
        raise ValueError(f"it multiplies matrices, but got shapes {x.shape} and {y.shape}")
    left = b.native(x)
    if node["transA"] and rank > 1:
        left = left.rearranged([*range(rank - 2), rank - 1, rank - 2])
    outputs = shape_of(y)[0 if node["transB"] else 1]
    is_bias = isinstance(addend, Constant) and addend.quantised and addend.shape == (outputs,)
    if is_bias and isinstance(y, Constant) and node["alpha"] == node["beta"] == 1:
        return linear(b, left, y, bool(node["transB"]), addend)  # where it can join the sums of integers
    result = _multiply(b, left, y, bool(node["transB"]))
    if node["alpha"] != 1:
        result = b.map(lambda product: product * node["alpha"], result)
    if addend is None or node["beta"] == 0:
        return result
    if not are_same(broadcast_shape(shape_of(addend), result.shape), result.shape):
        raise ValueError(f"its addend of shape {addend.shape} does not fit the product's {result.shape}")
    return b.map(lambda product, c: product + (c if node["beta"] == 1 else c * node["beta"]), result, addend)


RULES: dict[str, Rule] = {"Gemm": _gemm, "MatMul": matmul}
