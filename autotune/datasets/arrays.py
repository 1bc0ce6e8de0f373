"""Samples from `.npy` and `.npz` files, which are fed as they are."""

import numpy as np

from autotune.core.arrays import Array
from autotune.errors import AutotuneError
from autotune.files.access import describe
from autotune.graph.ports import Port
from autotune.graph.sample_inputs import read_inputs


def is_array(path: str) -> bool:
    return path.lower().endswith((".npy", ".npz"))


def open_samples(path: str, port: Port) -> Array:
    """The file's array with the samples on the first axis, whether the file holds one or many."""
    name = describe(path, "array")
    array = read_inputs(path, [port], "array", is_mapped=True).get(port.name)
    if array is None:
        raise AutotuneError(f"{name} has no array for input {port.name!r}: save one under that name")
    samples = array[None] if array.ndim == max(len(port.shape) - 1, 0) else array
    first = port.shape[0] if port.shape and isinstance(port.shape[0], int) else 1
    if not port.fits((first, *samples.shape[1:])) or not array.size:
        raise AutotuneError(
            f"{name} has shape {array.shape}, but the model takes {port.wanted}: "
            "save one sample of that shape, or any number along the first axis"
        )
    # Integers for a float model are most likely raw pixels, whose answers would be wrong in silence.
    wanted = np.dtype(port.dtype)
    if not (array.dtype.kind == "f" if wanted.kind == "f" else np.can_cast(array.dtype, wanted)):
        raise AutotuneError(
            f"{name} holds {array.dtype}, but the model takes {wanted}: "
            f"arrays are fed as they are, so prepare the values and save them as {wanted}"
        )
    return samples
