"""What the standard asks of a node beyond its attributes' types. NumPy would give an answer all the same."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
from onnx import helper

from autotune.core.arrays import Array
from autotune.system import limits

# Each version of these only adds to the last. Operators of `com.microsoft` stand for their newer forms at any opset.
_AT_ANY_OPSET = "QuantizeLinear", "DequantizeLinear", "CastLike"
_FLAGS = dict.fromkeys(("ceil_mode", "center_point_box", "fmod", "keepdims", "layout", "storage_order"), (0, 1))
_CHOICES: dict[str, dict[str, tuple[Any, ...]]] = {
    "DepthToSpace": {"mode": ("DCR", "CRD")},
    "Gelu": {"approximate": ("none", "tanh")},
    "RoiAlign": {"mode": ("avg", "max"), "coordinate_transformation_mode": ("half_pixel", "output_half_pixel")},
    "SpaceToDepth": {"mode": ("DCR", "CRD")},
    "StringNormalizer": {"case_change_action": ("NONE", "LOWER", "UPPER")},
    "TfIdfVectorizer": {"mode": ("TF", "IDF", "TFIDF")},
    **{name: {"direction": ("forward", "reverse", "bidirectional")} for name in ("GRU", "LSTM", "RNN")},
}


def schema_opset(op_type: str, opset: int) -> int:
    """The opset whose definition of an operator applies in a model of this one."""
    return onnx.defs.onnx_opset_version() if op_type in _AT_ANY_OPSET else opset


def check_settings(node: onnx.NodeProto, opset: int, attributes: Mapping[str, Any]) -> None:
    for name, choices in (_FLAGS | _CHOICES.get(node.op_type, {})).items():
        if attributes.get(name, choices[0]) not in choices:
            raise ValueError(f"its attribute {name} is {attributes[name]!r}, but must be one of {choices}")
    # `onnx.reference` may list the axes from this one on before it checks it.
    if abs(axis := attributes.get("axis", 0)) > limits.MAX_RANK:
        raise ValueError(f"axis {axis} is out of range: the limit is {limits.MAX_RANK} axes")
    if node.op_type == "BatchNormalization" and opset < 14 and any(node.output[1:]):
        raise ValueError("its extra outputs ask for training mode: export the model for inference")


@lru_cache(1024)
def check_types(op_type: str, opset: int, dtypes: tuple[np.dtype[Any] | None, ...]) -> None:
    """`dtypes` are those of a node's inputs, with None for one that is absent, unknown or no tensor."""
    formals = onnx.defs.get_schema(op_type, schema_opset(op_type, opset), "").inputs
    bound: dict[str, np.dtype[Any]] = {}
    for index, dtype in enumerate(dtypes if formals else ()):
        if dtype is None:
            continue
        formal = formals[min(index, len(formals) - 1)]
        kind = onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()
        if not {f"tensor({kind})", f"optional(tensor({kind}))"} & formal.types:
            raise ValueError(f"its input {formal.name} cannot be {dtype} at opset {opset}: add a Cast before it")
        if formal.is_homogeneous and (first := bound.setdefault(formal.type_str, dtype)) != dtype:
            raise ValueError(f"its inputs mix {first} and {dtype}, but must be of one type: add a Cast before it")


def check_shapes(shape: tuple[int, ...], /, **arrays: Array | None) -> None:
    """Check the shapes of inputs that NumPy would otherwise broadcast or reshape into place."""
    for name, array in arrays.items():
        if array is not None and array.shape != shape:
            raise ValueError(f"its {name} has shape {array.shape}, but its other inputs and attributes need {shape}")
