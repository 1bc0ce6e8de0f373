"""Random operands for one layer of each type, with an epilogue like a real network's, and the result that they give."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from autotune.core.arrays import Array
from autotune.core.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, DType
from autotune.core.precision import LARGEST_WORD
from autotune.core.problem import SizedProblem
from autotune.kernels.expression import LARGEST_BYTE, Expr, X, operand
from autotune.kernels.gemm.dots import word_steps
from autotune.kernels.layer import Epilogue, constants_pitch

_WEIGHT_SPREAD = 28  # the standard deviation of trained weights that were scaled to reach 127
_BYTE_SPREAD = 74  # that of uniform bytes
_RESULT_SPREAD = 40
_MIDDLE = 128
_WORD_RANGE = LARGEST_WORD // 4  # calibration leaves the rest as headroom
_TABLE = bytes((37 * byte + 11) % 256 for byte in range(256))  # it hides no wrong byte


@dataclass
class LayerOperands(ABC):
    """`weights`, and the `constants` that `epilogue` reads, from the bias on."""

    weights: Array
    constants: list[Array]
    has_residual: bool
    is_costly: bool

    element: ClassVar[DType]  # of its input, its residual and its result
    tolerance: ClassVar[float]  # the largest error over the largest output

    @classmethod
    @abstractmethod
    def values(cls, random: np.random.Generator, shape: Sequence[int]) -> Array:
        """Of an input."""

    @classmethod
    @abstractmethod
    def parameters(cls, random: np.random.Generator, shape: Sequence[int], fan_in: int) -> tuple[Array, list[Array]]:
        """Weights of this shape and constants that give outputs of about the size of the inputs."""

    @property
    @abstractmethod
    def epilogue(self) -> Epilogue: ...

    @abstractmethod
    def finished(self, sums: Array, residual: Array | None) -> Array:
        """What the epilogue should make of these sums, which are in float64 and lack the bias."""


class FloatOperands(LayerOperands):
    element = FLOAT32
    tolerance = 5e-5

    @classmethod
    def values(cls, random: np.random.Generator, shape: Sequence[int]) -> Array:
        return (random.random(shape, np.float32) - np.float32(0.5)) * np.float32(2)

    @classmethod
    def parameters(cls, random: np.random.Generator, shape: Sequence[int], fan_in: int) -> tuple[Array, list[Array]]:
        return cls.values(random, shape) * np.float32(3 / np.sqrt(fan_in)), [cls.values(random, shape[:1])]

    @property
    def epilogue(self) -> Epilogue:
        total = X + operand(1) if self.has_residual else X
        # This clamp costs what any does, and hides no wrong value.
        expr = total * total.apply("sigmoid") if self.is_costly else total.clamp(-1e30)
        return Epilogue(expr, FLOAT32 if self.has_residual else None)

    def finished(self, sums: Array, residual: Array | None) -> Array:
        total = sums + self.constants[0] + (0 if residual is None else residual)
        return np.asarray(total / (1 + np.exp(-total)) if self.is_costly else total)


class ByteOperands(LayerOperands):
    """The constants are the bias and the scale. With a residual, the sum's bounds and the two terms' scales follow."""

    element = UINT8
    tolerance = 0

    @classmethod
    def values(cls, random: np.random.Generator, shape: Sequence[int]) -> Array:
        return random.integers(LARGEST_BYTE + 1, size=shape, dtype=np.uint8).astype(cls.element.numpy)

    @classmethod
    def parameters(cls, random: np.random.Generator, shape: Sequence[int], fan_in: int) -> tuple[Array, list[Array]]:
        weights = (_WEIGHT_SPREAD * random.standard_normal(shape, np.float32)).clip(-127, 127).astype(np.int8)
        scales = random.uniform(0.5, 1, shape[0]) * _RESULT_SPREAD / (_BYTE_SPREAD * _WEIGHT_SPREAD * np.sqrt(fan_in))
        bias = _MIDDLE / scales - _MIDDLE * weights.reshape(shape[0], -1).sum(axis=1)
        others = (np.full(shape[0], value, np.float32) for value in (-1, LARGEST_BYTE - 1, 0.6, 0.4))
        return weights, [bias.astype(np.int32), scales.astype(np.float32), *others]

    @property
    def epilogue(self) -> Epilogue:
        total = X.apply("scale", operand(2))
        if self.has_residual:
            rounded = total.apply("whole", operand(3), operand(4))
            total = rounded.apply("scale", operand(5)) + operand(1).apply("scale", operand(6))
        expr = Expr("lookup", (total.quantised(0),), table=_TABLE) if self.is_costly else self._rounded(total)
        residual = self.element if self.has_residual else None
        return Epilogue(expr, residual, constants_pitch(len(self.weights)), self.element, INT32)

    def _rounded(self, total: Expr) -> Expr:
        return total.quantised(0)

    def finished(self, sums: Array, residual: Array | None) -> Array:
        bias, scale, low, high, own_scale, residual_scale = self.constants
        total = (sums + bias).astype(np.float32) * scale
        if residual is not None:
            total = np.rint(total).clip(low, high) * own_scale + residual.astype(np.float32) * residual_scale
        result = np.rint(total).clip(0, LARGEST_BYTE).astype(np.uint8)
        return np.frombuffer(_TABLE, np.uint8)[result] if self.is_costly else result


class WordOperands(ByteOperands):
    """Of a layer that multiplies a quantised file's bytes in int16, exactly."""

    element = INT16

    def _rounded(self, total: Expr) -> Expr:
        return total.apply("whole", 0, LARGEST_BYTE)


class NarrowOperands(LayerOperands):
    """Of a float32 layer that runs in int16, where Winograd's method rounds. The constants are a scale and a shift."""

    element = INT16
    tolerance = 0.01

    @classmethod
    def values(cls, random: np.random.Generator, shape: Sequence[int]) -> Array:
        return random.integers(_WORD_RANGE, size=shape, dtype=np.int16)

    @classmethod
    def parameters(cls, random: np.random.Generator, shape: Sequence[int], fan_in: int) -> tuple[Array, list[Array]]:
        filters = random.standard_normal((shape[0], fan_in), np.float32)
        steps = word_steps(np.abs(filters).max(axis=1), np.abs(filters).sum(axis=1), fan_in, LARGEST_WORD)
        weights = np.rint(filters / steps[:, None])
        scales = 1 / (2 * np.linalg.norm(weights, axis=1) + 1)
        shifts = _WORD_RANGE / 2 * (1 - scales * weights.sum(axis=1))
        return weights.reshape(shape), [
            np.zeros(shape[0], np.int32),
            scales.astype(np.float32),
            shifts.astype(np.float32),
        ]

    @property
    def epilogue(self) -> Epilogue:
        total = X * operand(2) + operand(3)
        if self.has_residual:
            total = operand(1) * 0.5 + total
        if self.is_costly:
            total = total * (total * (1 / _WORD_RANGE)).apply("sigmoid")
        residual = self.element if self.has_residual else None
        pitch = constants_pitch(len(self.weights))
        return Epilogue(total.apply("whole", 0, LARGEST_WORD), residual, pitch, self.element, INT32)

    def finished(self, sums: Array, residual: Array | None) -> Array:
        _, scales, shifts = self.constants
        total = sums * scales + shifts + (0 if residual is None else residual / 2)
        if self.is_costly:
            total = total / (1 + np.exp(-total / _WORD_RANGE))
        return np.asarray(np.rint(total).clip(0, LARGEST_WORD))


def operands_for(problem: SizedProblem) -> type[LayerOperands]:
    if problem.dtype == INT16:
        return WordOperands if problem.numerics == "local" else NarrowOperands
    return ByteOperands if problem.dtype == INT8 else FloatOperands
