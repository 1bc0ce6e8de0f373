"""oneDNN's shape lists under every algorithm. A seeded sample runs, or all of them with AUTOTUNE_ALL_SHAPES=1."""

import os
import warnings
from random import Random

import pytest
from paths import SHARED

from autotune.core.problem import Config, SizedProblem
from autotune.errors import AutotuneWarning
from autotune.jit.cache import CodeCache
from autotune.jit.library import Library
from autotune.jit.target import host_target
from autotune.kernels.registry import ALGORITHMS, schedule
from autotune.runtime.thread_pool import ThreadPool
from autotune.tuning.measure.verify import Fixture
from autotune.tuning.shape_lists import read_shape_list

HOST = host_target()
LISTS = sorted((SHARED / "shapes").glob("shapes_*"))
SAMPLE_PER_LIST = 6
SAMPLE_MOST_FLOPS = 5e8
THREADS = 2

pytestmark = pytest.mark.skipif(not LISTS, reason="the shared shape lists are absent")


def shapes():
    chosen = []
    for path in LISTS:
        with warnings.catch_warnings(action="ignore", category=AutotuneWarning):
            listed = sorted({layer.shape for layer in read_shape_list(path, batch_size=1)})
        if os.environ.get("AUTOTUNE_ALL_SHAPES") != "1":
            small = [shape for shape in listed if shape.flops <= SAMPLE_MOST_FLOPS]
            listed = Random(path.name).sample(small, min(SAMPLE_PER_LIST, len(small)))
        chosen += listed
    return list(dict.fromkeys(chosen))


@pytest.fixture(scope="module")
def thread_pool():
    thread_pool = ThreadPool(CodeCache(HOST))
    yield thread_pool
    thread_pool.close()


@pytest.mark.parametrize("path", LISTS, ids=lambda path: path.name)
def test_no_entry_is_skipped(path):
    descriptors = [line for line in path.read_text().splitlines() if line.strip() and not line.startswith("#")]
    with warnings.catch_warnings(action="error", category=AutotuneWarning):
        layers = read_shape_list(path, batch_size=1)
    # A 3-D convolution with groups has a layer for each depth tap, and each but the first adds to the last.
    assert sum(not layer.problem.residual for layer in layers) == len(descriptors)


@pytest.mark.parametrize("shape", shapes(), ids=str)
def test_every_algorithm_that_applies_is_right(shape, thread_pool):
    fixture, faults = Fixture(SizedProblem((shape,))), {}
    for name, algorithm in ALGORITHMS.items():
        if not algorithm.refusal(fixture.problem):
            settled = schedule(fixture.problem, Config(name, (), THREADS), HOST)
            steps = settled.steps(fixture.layers)
            library = Library([step.kernel for step in steps], CodeCache(HOST))
            faults[name] = fixture.fault(settled.packings, steps, THREADS, library, thread_pool)
    assert faults
    assert faults == dict.fromkeys(faults)
