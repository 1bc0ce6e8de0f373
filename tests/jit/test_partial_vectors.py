"""A store of a vector's first lanes writes those, and nothing beside them."""

import ctypes
from dataclasses import dataclass

import numpy as np
import pytest

from autotune.core.dtypes import INT16, INT32, UINT8, DType
from autotune.jit import integers
from autotune.jit.cache import CodeCache
from autotune.jit.function import Function, Routine
from autotune.jit.library import Library
from autotune.jit.target import host_target
from autotune.jit.values import Pointer

PITCH = 80
UNTOUCHED = 201


@dataclass(frozen=True)
class NarrowRows(Routine):
    """Row n of the target gets the first n + 1 values of row n of the source."""

    narrow: DType
    lanes: int
    saturates: bool

    def emit(self, fn: Function, source: Pointer, target: Pointer) -> None:
        for row in range(self.lanes):
            wide = (source.to(INT32) + row * PITCH).load(self.lanes)
            value = integers.saturated(wide, self.narrow) if self.saturates else wide.converted(self.narrow)
            (target.to(self.narrow) + row * PITCH).store(value, row + 1)


@pytest.mark.parametrize("saturates", [False, True])
@pytest.mark.parametrize("lanes", [4, 8, 16, 32, 64])
@pytest.mark.parametrize("narrow", [UINT8, INT16], ids=str)
def test_narrowed_lanes_are_stored_alone(narrow, lanes, saturates):
    routine = NarrowRows(narrow, lanes, saturates)
    library = Library([routine], CodeCache(host_target()))
    source = np.random.default_rng(0).integers(UNTOUCHED, size=(lanes, PITCH), dtype=np.int32)
    target = np.full(source.shape, UNTOUCHED, str(narrow))
    call = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(library.address(routine))
    call(source.ctypes.data, target.ctypes.data)
    np.testing.assert_array_equal(target, np.where(np.tri(lanes, PITCH), source, UNTOUCHED))
