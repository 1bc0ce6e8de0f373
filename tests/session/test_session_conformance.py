"""The standard's float32 and quantised conformance cases for the compiled operators, through Session."""

import re

import numpy as np
import onnx
import pytest
from conformance import CANNOT_PASS, cases, compare
from handmade import left_to_numpy
from onnx import numpy_helper

import autotune
from autotune.compiler.rules import RULES, quantisation

LEFT_TO_NUMPY = {
    "rare ways to sample": "gridsample_(reflection|bicubic|volumetric)|roialign_mode_max",
    "lengths and regions, which NumPy checks": "lstm_with_peepholes|roialign_aligned",
    "training": "training|dropout_.*mask",
    "results of another type": "_FLOAT_to_|with_argmax",
    "empty tensors": "empty|allowzero_reordered|slice_start_out_of_bounds|zero_size",
    "arbitrary exponents": "^test_pow(_example|_bcast_array|_types.*)?$",
    "rare quantised forms": "quantizelinear_(e[45]m|u?int[24]|float|blocked)|qlinearmatmul_(3D|.*float16)",
    "rare modes": "negative_pad|extrapolation_value",
}


def is_compiled_case(case):
    nodes, inputs = case.model.graph.node, case.data_sets[0][0]
    if len(nodes) > 1 or nodes[0].op_type not in RULES or nodes[0].domain:
        return False
    is_ordinary = getattr(inputs[0], "dtype", None) == np.float32 or nodes[0].op_type in quantisation.RULES
    return is_ordinary and not any(re.fullmatch(p, case.name) for p in CANNOT_PASS)


def with_constants(case, inputs, chosen):
    """The model, and its feed, once the `chosen` inputs have become initializers."""
    model, feed = onnx.ModelProto.FromString(case.model.SerializeToString()), {}
    del model.graph.input[:]
    for index, (port, value) in enumerate(zip(case.model.graph.input, inputs, strict=True)):
        if chosen(index, value):
            model.graph.initializer.append(numpy_helper.from_array(value, port.name))
        else:
            model.graph.input.append(port)
            feed[port.name] = value
    return model, feed


CONSTANTS = {
    "nothing": lambda index, value: False,
    "settings": lambda index, value: index and value.dtype != np.float32,
    "weights and settings": lambda index, value: index,
}


@pytest.mark.parametrize("constants", CONSTANTS)
def test_cases_pass(constants):
    failures, chosen = {}, list(filter(is_compiled_case, cases()))
    for case in chosen:
        for inputs, outputs in case.data_sets:
            model, feed = with_constants(case, inputs, CONSTANTS[constants])
            try:
                with autotune.Session(model, threads=1) as session:
                    compare(session.run(None, feed), outputs, case)
            except (AssertionError, autotune.AutotuneError) as error:
                failures[case.name] = " ".join(str(error).split())[:250]
    assert not failures, "\n".join(f"{name}: {cause}" for name, cause in failures.items())
    assert len(chosen) > 400


def test_ordinary_forms_are_compiled():
    left = []
    for case in filter(is_compiled_case, cases()):
        model, feed = with_constants(case, case.data_sets[0][0], CONSTANTS["weights and settings"])
        if left_to_numpy(model, {name: value.shape for name, value in feed.items()}):
            left.append(case.name)
    assert [name for name in left if not any(re.search(pattern, name) for pattern in LEFT_TO_NUMPY.values())] == []
