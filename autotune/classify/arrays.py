"""`.npy` files. They are mapped, so that a batch may be larger than memory, and never unpickled."""

import os
import tokenize
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotune.errors import AutotuneError
from autotune.files import describe
from autotune.graph.ports import Port


def is_array(path: str) -> bool:
    return path.lower().endswith(".npy")


def open_array(path: str, what: str) -> NDArray[Any]:
    if os.path.exists(path) and not os.path.isfile(path):
        raise AutotuneError(f"{describe(path, what)} is a folder, a device or a pipe: give the path of a file")
    try:
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except OSError as error:
        cause = f"cannot be read ({error.strerror}): check the path and its permissions"
    except (EOFError, OverflowError, SyntaxError, TypeError, ValueError, tokenize.TokenError) as error:
        cause = f"is truncated or no .npy file ({error}): save it again with numpy.save"
        if "Python objects" in str(error):
            cause = "holds pickled objects, which can run code and are never loaded: save a plain array of numbers"
    raise AutotuneError(f"{describe(path, what)} {cause}")


def open_samples(path: str, port: Port) -> NDArray[Any]:
    """With the samples on the first axis, whether the file holds one or many."""
    array, name = open_array(path, "array"), describe(path, "array")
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
