"""A model's inputs and outputs, and the checks on what users feed it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from autotune.core.arrays import Array
from autotune.errors import AutotuneError
from autotune.graph.shapes import Shape
from autotune.system import limits

_CHANNEL_TRANSPOSES = (0, 3, 1, 2), (0, 2, 3, 1)  # NHWC to NCHW, and back


@dataclass(frozen=True)
class Port:
    """An input or an output, as ONNX Runtime's `NodeArg` describes one. A free dimension is a name or None."""

    name: str
    type: str
    shape: list[int | str | None]
    dtype: np.dtype[Any] | None  # None for what is not a tensor
    ranked: bool
    _last_shape: list[Shape] = field(default_factory=list, init=False, repr=False, compare=False)  # that was checked

    @classmethod
    def of(cls, value: onnx.ValueInfoProto) -> "Port":
        tensor = value.type.tensor_type
        subject = f"the type of {value.name!r}"
        limits.check_count(len(tensor.shape.dim), limits.MAX_RANK, subject, "axes", "merge some of them")
        limits.check_count(_type_name(value.type).count("("), limits.MAX_NESTING, subject, "levels", "flatten it")
        shape = [_dimension(dimension) for dimension in tensor.shape.dim]
        return cls(value.name, _type_name(value.type), shape, static_shape(value.type)[0], tensor.HasField("shape"))

    @property
    def wanted(self) -> str:
        return "(" + ", ".join("?" if extent is None else str(extent) for extent in self.shape) + ")"

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether it takes `shape`. Dimensions that share a name may differ: exporters call every free one `?`."""
        fixed = zip(self.shape, shape, strict=False)
        same = len(shape) == len(self.shape) and all(ours == theirs for ours, theirs in fixed if isinstance(ours, int))
        return same or not self.ranked

    def check_shape(self, shape: Sequence[int]) -> None:
        if not self.fits(shape):
            hint = "resize or reshape it"
            if self.fits((1, *shape)):
                hint = "add a batch axis"
            elif len(shape) == 4 and any(self.fits([shape[i] for i in axes]) for axes in _CHANNEL_TRANSPOSES):
                hint = "transpose its channels"
            raise AutotuneError(
                f"input {self.name!r} has shape {tuple(shape)}, but the model takes {self.wanted}: {hint}"
            )

    def checked(self, value: object) -> Any:
        if self.dtype is None:
            return value
        if type(value) is np.ndarray and value.dtype is self.dtype and value.shape in self._last_shape:
            return value
        if not hasattr(value, "dtype") and isinstance(value, list | tuple):
            try:
                value = np.array(value, self.dtype)
            except (OverflowError, TypeError, ValueError) as error:
                raise AutotuneError(f"input {self.name!r} is not a list of {self.dtype} values: {error}") from None
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            value = self._shared(value)
        if not isinstance(value, np.ndarray | np.generic):
            raise AutotuneError(f"input {self.name!r} is a {type(value).__name__}: pass a NumPy array")
        if value.dtype.newbyteorder("=") != self.dtype and not (self.dtype == object and value.dtype.kind == "U"):
            raise AutotuneError(
                f"input {self.name!r} has type {value.dtype}, but the model takes {self.dtype}: "
                f"convert it with .astype({str(self.dtype)!r})"
            )
        self.check_shape(value.shape)
        self._last_shape[:] = [value.shape]
        return np.asarray(value, self.dtype)

    def _shared(self, tensor: Any) -> Array:
        """An array on the memory of another library's tensor, such as PyTorch's."""
        try:
            if hasattr(tensor, "resolve_neg"):
                tensor = tensor.detach().resolve_neg()
            return np.from_dlpack(tensor)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise AutotuneError(
                f"input {self.name!r} is a tensor that NumPy cannot read ({error}): give a dense one on the CPU"
            ) from None

    def default_shape(self, batch: int = 1) -> Shape | None:
        """The shape with `batch` for a free first dimension, or None if any other is free."""
        first = [batch] if self.shape and not isinstance(self.shape[0], int) else self.shape[:1]
        extents = [extent for extent in (*first, *self.shape[1:]) if isinstance(extent, int)]
        return tuple(extents) if self.ranked and len(extents) == len(self.shape) else None


def static_shape(kind: onnx.TypeProto) -> tuple[np.dtype[Any] | None, Shape | None]:
    """A tensor's element type and its shape, each if it is known in full."""
    tensor = kind.tensor_type
    if tensor.elem_type not in onnx.helper.get_all_tensor_dtypes():
        return None, None
    extents = [extent for extent in map(_dimension, tensor.shape.dim) if isinstance(extent, int)]
    complete = tensor.HasField("shape") and len(extents) == len(tensor.shape.dim)
    return onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), tuple(extents) if complete else None


def _dimension(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dimension.HasField("dim_value"):
        return dimension.dim_value if dimension.dim_value >= 0 else None
    return dimension.dim_param or None


def _type_name(kind: onnx.TypeProto) -> str:
    if kind.HasField("sequence_type"):
        return f"seq({_type_name(kind.sequence_type.elem_type)})"
    if kind.HasField("optional_type"):
        return f"optional({_type_name(kind.optional_type.elem_type)})"
    names = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}
    return f"tensor({names.get(kind.tensor_type.elem_type, 'undefined')})"
