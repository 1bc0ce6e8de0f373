"""The standard's conformance cases, node by node through `prepare`."""

import re

import numpy as np
import pytest
from conformance import CANNOT_PASS, cases, compare
from onnx import numpy_helper

from autotune.errors import AutotuneError
from autotune.operators import captured, prepare

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def evaluate(model, inputs):
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    values.update(zip((value.name for value in model.graph.input), inputs, strict=False))
    for node in model.graph.node:
        arguments = [frozen(values[name]) if name else None for name in [*node.input, *captured(node)]]
        values.update(zip(node.output, prepare(node, opset)(arguments), strict=True))
    return [values[value.name] for value in model.graph.output]


def frozen(value):
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def test_conformance_cases_pass():
    failures, passed = {}, 0
    for case in cases():
        if any(node.domain for node in case.model.graph.node):
            continue
        if any(re.fullmatch(pattern, case.name) for pattern in CANNOT_PASS):
            continue
        try:
            for inputs, outputs in case.data_sets:
                compare(evaluate(case.model, inputs), outputs, case)
            passed += 1
        except (AssertionError, AutotuneError) as error:
            failures[case.name] = " ".join(str(error).split())[:250]
    assert not failures, "\n".join(f"{name}: {cause}" for name, cause in failures.items())
    assert passed > 1900
