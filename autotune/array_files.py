"""NumPy's .npy and .npz files. Nothing is ever unpickled, and no header is believed before it is checked."""

import lzma
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from autotune import bounds
from autotune.errors import AutotuneError
from autotune.files import StrPath, describe
from autotune.graph.storage import FileSource
from autotune.graph.values import Array, Shape

_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, tokenize.TokenError),
    *(EOFError, OSError, OverflowError, RuntimeError, SyntaxError, TypeError, ValueError),
)


def read_arrays(path: StrPath, what: str) -> dict[str, Array]:
    """By name. The one array of an .npy has an empty name."""
    label, start = describe(path, what), FileSource(Path(path), what).read(0, 6).tobytes()
    with explaining_damage(label):
        if start == b"\x93NUMPY":
            with open(path, "rb") as file:
                return {"": read_array(file, os.path.getsize(path), label)}
        if start.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                if sum(info.file_size for info in archive.infolist()) > bounds.MAX_ARRAY_FILE_BYTES:
                    raise AutotuneError(
                        f"{label} unpacks to over {bounds.MAX_ARRAY_FILE_BYTES >> 30} GB: give fewer samples"
                    )
                return {name.removesuffix(".npy"): read_member(archive, name, label) for name in archive.namelist()}
    raise AutotuneError(f"{label} is neither an .npy nor an .npz file: save it with numpy.save or numpy.savez")


def read_member(archive: zipfile.ZipFile, name: str, label: str) -> Array:
    with archive.open(name) as file:
        return read_array(file, archive.getinfo(name).file_size, label)


def read_array(file: IO[bytes], size: int, label: str) -> Array:
    shape, dtype = header(file)
    if dtype.hasobject:
        raise AutotuneError(f"{label} holds pickled objects, which can run code and are never loaded: save numbers")
    if math.prod(shape) * dtype.itemsize > min(size, bounds.MAX_ARRAY_FILE_BYTES):
        raise ValueError(f"it is too short for an array of shape {shape}")
    bounds.check_shape(shape, f"an array in {label}")
    bounds.check_memory(math.prod(shape) * dtype.itemsize, label)
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def header(file: IO[bytes]) -> tuple[Shape, np.dtype[Any]]:
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(file)
    return shape, dtype


@contextmanager
def explaining_damage(label: str, *damage: type[Exception]) -> Iterator[None]:
    caught: tuple[type[Exception], ...] = *_DAMAGE, *damage
    try:
        with bounds.explaining_exhaustion(label):
            yield
    except caught as error:
        raise AutotuneError(f"{label} is truncated or damaged ({error}): save or download it again") from None
