"""An element type is a value: the one text of a kernel compiles for any."""

import ctypes

import numpy as np
import pytest

from autotune.core.dtypes import FLOAT64, INT32
from autotune.jit.cache import CodeCache
from autotune.jit.library import Library
from autotune.jit.target import host_target
from autotune.kernels.expression import X, operand
from autotune.kernels.gemm.dots import Dot
from autotune.kernels.gemm.microkernel import Tile
from autotune.kernels.gemm.runs import Runs
from autotune.kernels.ops.elementwise import map_step

UNTOUCHED = 77


def native(routine):
    """A function of arrays and integers, each of which is passed as one word."""
    library = Library([routine], CodeCache(host_target()))

    def call(*arguments):
        words = [each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments]
        ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(words))(library.address(routine))(*words)

    return call


def wide_values(shape, element, seed):
    """They have more digits than float32 holds. The integers' products wrap."""
    return np.random.default_rng(seed).uniform(-(2**30), 2**30, shape).astype(element.numpy)


@pytest.mark.parametrize("element", [INT32, FLOAT64], ids=str)
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (5, 37), (19, 3)])
@pytest.mark.parametrize("order", "CF")
def test_a_map(element, rows, columns, order):
    first = np.asarray(wide_values((rows, columns), element, 0), order=order)
    second = np.broadcast_to(wide_values(columns, element, 1), first.shape)
    memory = np.full(first.size + 1, UNTOUCHED, element.numpy)
    operands = memory[:-1].reshape(first.shape), first, second
    strides = [[stride // element.bytes for stride in array.strides] for array in operands]
    step = map_step(((X - 3) * operand(1)).clamp(-5), first.shape, strides, host_target(), element)

    kernel, addresses = native(step.kernel), np.array([array.ctypes.data for array in operands])
    for item in range(step.items):
        kernel(addresses, item, 0)

    np.testing.assert_array_equal(operands[0], np.maximum((first - 3) * second, -5), strict=True)
    assert memory[-1] == UNTOUCHED


@pytest.mark.parametrize(("rows", "width", "depth"), [(1, 1, 1), (3, 16, 12), (4, 13, 23)])
def test_a_tile_of_integers(rows, width, depth):
    pixels, weights = wide_values((rows, depth), INT32, 0), wide_values((depth, width), INT32, 1)
    result = np.full((rows, width + 1), UNTOUCHED, np.int32)
    tile = Tile(
        rows,
        width,
        weight_pitch=width,
        runs=Runs(depth),
        source_pitch=depth,
        target_pitch=width + 1,
        padded_weights=False,
        dot=Dot(INT32, INT32, INT32),
    )
    unused = [0] * 9  # a bare product has no residual, tables, constants, prefetches or partial sums

    native(tile)(pixels, weights, result, *unused)

    np.testing.assert_array_equal(result[:, :width], pixels @ weights, strict=True)
    assert (result[:, width] == UNTOUCHED).all()
