"""Every algorithm against the float64 reference, between guard zones."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from random_layers import random_case, random_chain, random_shape

from autotune.core.conv_shape import ConvShape
from autotune.core.dtypes import FLOAT32, INT8, INT16
from autotune.core.problem import Config, SizedProblem
from autotune.errors import AutotuneError
from autotune.jit.cache import CodeCache
from autotune.jit.library import Library
from autotune.jit.target import host_target
from autotune.kernels.conv.winograd.matrices import Transform1d
from autotune.kernels.registry import ALGORITHMS, schedule
from autotune.runtime.thread_pool import ThreadPool
from autotune.tuning.measure.reference import convolve
from autotune.tuning.measure.verify import Fixture

HOST = host_target()


@pytest.fixture(scope="module")
def thread_pool():
    return ThreadPool(CodeCache(HOST))


def fault(fixture, settled, threads, target, thread_pool, steps=None):
    steps = steps or settled.steps(fixture.layers)
    library = Library([step.kernel for step in steps], CodeCache(target))
    return fixture.fault(settled.packings, steps, threads, library, thread_pool)


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize("seed", range(40))
def test_random_shapes_and_configurations(name, seed, thread_pool):
    random = Random(f"{name} {seed}")
    problem, config, settled = random_case(random, ALGORITHMS[name], HOST)
    fixture = Fixture(problem, seed, margin=random.choice([0, 0, 1, 3]))
    assert fault(fixture, settled, config.threads, HOST, thread_pool) is None, (str(problem.shape), config)


@pytest.mark.parametrize("seed", range(50))
def test_random_fused_chains(seed, thread_pool):
    random = Random(seed)
    problem, config, settled = random_case(random, ALGORITHMS["direct"], HOST, random_chain(random))
    fixture = Fixture(problem, seed, margin=random.choice([0, 0, 1, 3]))
    assert fault(fixture, settled, config.threads, HOST, thread_pool) is None, (problem.shape_text, config)


@pytest.mark.parametrize("margin", [0, 1])
@pytest.mark.parametrize(
    ("shape", "algorithm", "params"),
    [
        ("2x3x22x26->20 k7x7 s2 p3", "winograd", {"phases": "channels"}),
        ("1x3x21x25->20 k7x7 s2 p3", "winograd", {"phases": "channels"}),
        ("1x9x12x12->8 k3x4 s2x1 p0,1,1,2", "winograd", {"phases": "channels", "schedule": "shared"}),
        ("2x17x9x8->20 k3x3 d6 p6", "direct", {"padding": "skip"}),
        ("1x32x4x4->40 k3x3 p5 g2", "direct", {"padding": "skip"}),
        ("2x68x5x7->132 k1x1", "winograd", {"m": "1x2"}),
        ("2x68x9x13->132 k1x1 s2", "winograd", {"m": "2x2", "schedule": "blocked", "block": 6}),
        ("1x128x6x6->64 k1x1 p1", "winograd", {"m": "2x2", "schedule": "shared", "panels": 1}),
        ("1x301x1x1->70 k1x1", "direct", {}),
    ],
)
def test_forms_that_random_shapes_seldom_reach(shape, algorithm, params, margin, thread_pool):
    fixture = Fixture(SizedProblem((ConvShape.parse(shape),), residual=True), margin=margin)
    settled = schedule(fixture.problem, Config.of(algorithm, params, 2), HOST)
    assert fault(fixture, settled, 2, HOST, thread_pool) is None


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize("dtype", [FLOAT32, INT8, INT16], ids=str)
def test_defaults_are_legal_wherever_the_algorithm_applies(name, dtype):
    random = Random(name)
    shapes = [random_shape(random) for _ in range(200)]
    shapes += map(ConvShape.parse, ["64x64x224x224->64 k3x3 p1", "1x25088x1x1->4096 k1x1", "1x7919x9x9->8 k3x3"])
    for shape in shapes:
        if not ALGORITHMS[name].refusal(problem := SizedProblem((shape,), dtype=dtype)):
            assert schedule(problem, Config(name, (), 2), HOST).work().items >= 1


def test_reference_is_the_definition():
    shape = ConvShape.parse("2x4x5x6->6 k2x3 s2x1 d1x2 p1,0,2,3 g2")
    random = np.random.default_rng(0)
    image, weights = random.normal(size=(2, 5, 6, 4)), random.normal(size=shape.weight_shape)
    expected = np.zeros((2, shape.out_height, shape.out_width, 6))
    for n, y, x, out, channel, i, j in np.ndindex(*expected.shape, *shape.weight_shape[1:]):
        row, column = 2 * y + i - 1, x + 2 * j
        if 0 <= row < 5 and column < 6:
            expected[n, y, x, out] += image[n, row, column, out // 3 * 2 + channel] * weights[out, channel, i, j]
    np.testing.assert_allclose(convolve(shape, image, weights), expected, atol=1e-12)


def test_the_check_sees_missing_work_and_stray_writes(thread_pool):
    fixture = Fixture(SizedProblem((ConvShape.parse("1x8x9x9->8 k3x3"),)))
    settled = schedule(fixture.problem, Config.of("im2col", {"rows": 12}, 1), HOST)
    [step] = settled.steps(fixture.layers)
    assert "off by nan" in fault(fixture, settled, 1, HOST, thread_pool, [replace(step, items=step.items - 1)])
    assert "outside" in fault(
        fixture, settled, 1, HOST, thread_pool, [replace(step, scratch_bytes=step.scratch_bytes - 128)]
    )


@pytest.mark.parametrize(("taps", "stride"), [(1, 1), (2, 1), (3, 1), (5, 1), (7, 1), (3, 2), (4, 2), (7, 2)])
def test_winograd_matrices_compute_a_correlation(taps, stride):
    random = np.random.default_rng(taps)
    for outputs in range(1, 10 - -(-taps // stride)):
        axis = Transform1d(outputs, taps, stride)
        signal, kernel = random.normal(size=axis.span), random.normal(size=taps)
        found = axis.results @ ((axis.weights @ kernel) * (axis.inputs @ signal))
        np.testing.assert_allclose(found, np.correlate(signal, kernel)[::stride], atol=1e-9)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (Config.of("fft", {}, 1), "no algorithm 'fft'"),
        (Config.of("direct", {"tile": "6x2; call"}, 1), "tile must be a pair"),
        (Config.of("direct", {"tile": "30x8"}, 1), "not legal"),
        (Config.of("direct", {"block": -1}, 1), "block must be a whole number"),
        (Config.of("direct", {"mc": 4}, 1), "no knob 'mc'"),
        (Config.of("direct", {}, 0), "threads must be"),
        (Config.of("winograd", {}, 1), "too small to gain"),
    ],
)
def test_bad_configurations_never_reach_the_generator(config, cause):
    with pytest.raises(AutotuneError, match=cause):
        schedule(SizedProblem.parse("1x48x14x14->256 k1x1"), config, HOST)


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize("text", ["256x16x512x512->24 k1x1", "1x8x8000x8000->24 k3x3 p1"])
def test_the_defaults_of_a_huge_layer_are_legal_values(name, text):
    algorithm = ALGORITHMS[name]
    values = algorithm.defaults(SizedProblem.parse(text), 2, HOST)
    assert [algorithm.fault(knob, value) for knob, value in values.items()] == [None] * len(values)
