"""Fitting a plan with several input sizes to a graph, and Optuna's proposals."""

import warnings
from dataclasses import replace

import pytest
from handmade import Net

import autotune
from autotune.session.loaded_model import LoadedModel
from autotune.session.model_code import ModelCode


@pytest.mark.parametrize("fused_size", [0, 1])
@pytest.mark.parametrize("strided_layer", [0, 1])
def test_each_tuned_size_gets_its_own_choices(strided_layer, fused_size):
    """After a stride, two sizes give some of a chain's layers the same shape, and only one of them may fuse it."""
    net, shapes = Net(), [(1, 8, 11, 11), (1, 8, 12, 12)]
    strides = [[1 + (layer == strided_layer)] * 2 for layer in range(2)]
    x = net.conv(net.input(*shapes[0], declared=[1, 8, "h", "w"]), 8, 16, strides=strides[0])
    model = net.model(net.conv(net.conv(x, 16, 16, group=16, strides=strides[1]), 16, 8, 1))
    with warnings.catch_warnings(action="ignore"):
        plan = autotune.tune(model, budget=0, threads=1, input_shape=shapes)
    groups = [0 if number // 3 == fused_size else None for number in range(6)]
    layers = (replace(e, algorithm="direct", params={}, group=g) for e, g in zip(plan.layers, groups, strict=True))
    loaded_model = LoadedModel(model, replace(plan, layers=tuple(layers)), None, None)
    for size, shape in enumerate(shapes):
        with warnings.catch_warnings(action="error"):
            assignment = ModelCode(loaded_model).first_executable({"x0": shape}).assignment
        assert list(assignment) == ([(0, 1, 2)] if size == fused_size else [(0,), (1,), (2,)])
