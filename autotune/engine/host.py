"""The stages of a program that Python runs. Each takes the run's values, and adds to them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from autotune.errors import AutotuneError
from autotune.graph.ops import Host
from autotune.graph.values import Array, Constant, Shape, Slot
from autotune.kernels.algorithm import Packing
from autotune.kernels.layout import Floats

Values = dict[object, Any]  # by Slot, mostly
Stage = Callable[[Values], None]


def copy_in(slot: Slot, array: Floats) -> Stage:
    return lambda values: np.copyto(array, values[slot])


def copy_out(slot: Slot, array: Floats) -> Stage:
    return lambda values: values.update({slot: array.copy()})


def lend_input(slot: Slot, lend: Callable[[Array], None]) -> Stage:
    def run(values: Values) -> None:
        array = values[slot]
        if not (array.flags.c_contiguous and array.flags.aligned):
            array = values[run] = np.array(array, order="C")
        lend(array)

    return run


def lend_output(slot: Slot, shape: Shape, lend: Callable[[Array], None]) -> Stage:
    return lambda values: lend(values.setdefault(slot, np.empty(shape, np.float32)))


def watch(look: Callable[[Array], None], array: Floats) -> Stage:
    return lambda _: look(array)


def pack(slot: Slot, shape: Shape, packing: Packing, packed: Floats) -> Stage:
    return lambda values: packing.pack(values[slot].reshape(shape), packed)


def evaluate(op: Host) -> Stage:
    inputs = [value.load() if isinstance(value, Constant) else value for value in op.inputs]
    operator, outputs, label = op.operator, op.outputs, f"node {op.name!r} ({op.op_type})"

    def run(values: Values) -> None:
        results = operator([values[value] if isinstance(value, Slot) else value for value in inputs])
        for slot, result in zip(outputs, results, strict=True):
            # The rest of the graph was compiled on the strength of this shape and type.
            if slot.name and slot.shape is not None and (result.shape, result.dtype) != (slot.shape, slot.dtype):
                found, wanted = f"{result.dtype} {result.shape}", f"{slot.dtype} {slot.shape}"
                raise AutotuneError(f"{label} gave {found}, where ONNX's rules give {wanted}")
            values[slot] = result

    return run
