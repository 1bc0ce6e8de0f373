"""The standard's conformance cases, node by node through `prepare`."""

import re

import numpy as np
import pytest
from conformance import cases
from onnx import numpy_helper

from autotune.errors import AutotuneError
from autotune.operators import captured, prepare

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

QUANTISED = re.compile("uantize|QLinear|Integer")

CANNOT_PASS = {
    r"test_training_dropout(_default)?(_mask)?": "expects one generator's random stream",
    r"test_bernoulli.*": "expects one generator's random stream",
    r"test_image_decoder.*": "needs Pillow, and depends on its codecs' versions",
    r"test_averagepool_3d_dilations_large_.*_is_1_ceil_mode_is_True": "ONNX Runtime divides by other counts",
    r"test_scan_sum": "Scan as it was before opset 9",
    r"test_maxunpool_export_with_output_shape": "ONNX Runtime takes the indices to refer to output_shape",
}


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


def compare(actual, expected, case):
    if expected is None:
        assert actual is None
    elif isinstance(expected, list):
        assert isinstance(actual, list) and len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            compare(*pair, case)
    elif expected.dtype.kind in "OU":
        assert actual.tolist() == expected.tolist()
    else:
        assert isinstance(actual, np.ndarray)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, expected)
        else:
            # The expected values of 16-bit cases were rounded at every step.
            rounding = {"float16": 2**-9, "bfloat16": 2**-6}.get(expected.dtype.name, 0)
            rtol, atol = max(case.rtol, rounding), max(case.atol, 1e-6, rounding / 4)
            np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol, atol)


def test_conformance_cases_pass():
    failures, passed = {}, 0
    for case in cases():
        if any(node.domain or QUANTISED.search(node.op_type) for node in case.model.graph.node):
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
