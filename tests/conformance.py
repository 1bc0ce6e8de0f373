"""The standard's conformance cases, as the `onnx` wheel carries them."""

import warnings
from functools import cache

import numpy as np
import onnx
from onnx import numpy_helper


@cache
def cases():
    """Each has a `name`, a `model`, `rtol`, `atol`, and `data_sets`: pairs of input and output lists."""
    from onnx.backend.test.case.node import collect_testcases

    np.random.seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some cases overflow on purpose.
        found = collect_testcases()
    for case in found:
        case.data_sets = [(_plain(inputs), _plain(outputs)) for inputs, outputs in case.data_sets]
    return list(found)


def _plain(value):
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)
