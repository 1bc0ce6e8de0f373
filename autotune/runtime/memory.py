"""Aligned arrays for generated code."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotune.core.arrays import Array
from autotune.core.dtypes import FLOAT32, INT64, UINT8, DType
from autotune.kernels.layout import LINE_BYTES
from autotune.system import limits
from autotune.system.pages import zeroed_pages

_MAPPED_BYTES = 2**16  # a larger buffer gets pages of its own
_GROWTH = 1.125  # at least, so that slowly rising sizes do not each pay for new pages


def address(array: NDArray[Any]) -> int:
    """It reads the first field of NumPy's C struct, since `array.ctypes` costs as much as a small layer."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def zeros(count: int, element: DType = FLOAT32) -> Array:
    """So many elements, starting on a cache line."""
    size = count * element.bytes
    limits.check_memory(size, "a buffer")
    if size < _MAPPED_BYTES:
        block = np.zeros(size + LINE_BYTES, np.uint8)
        return block[-address(block) % LINE_BYTES :][:size].view(element.numpy)
    pages, offset = zeroed_pages(size)
    return np.frombuffer(pages, element.numpy, count, offset)


def placed(array: Array) -> Array:
    """A dense copy that starts on a cache line."""
    copy = zeros(array.nbytes, UINT8).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def words(count: int) -> NDArray[np.int64]:
    return zeros(count, INT64)


class Arena:
    """The memory that one call works in. It grows to the largest need so far, and holds nothing between runs."""

    def __init__(self) -> None:
        self.bytes = zeros(0, UINT8)
        self.generation = object()  # another one whenever the memory moves

    def reserve(self, size: int) -> int:
        """Gives the address of at least `size` bytes. If that has changed, so have the contents."""
        if size > (old := len(self.bytes)):
            self.generation = object()
            self.bytes = zeros(0, UINT8)  # the old pages go before the new ones come
            self.bytes = zeros(max(size, int(old * _GROWTH)), UINT8)
        return address(self.bytes)
