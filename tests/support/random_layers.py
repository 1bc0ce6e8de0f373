"""Random convolutions and configurations, for the property tests."""

import contextlib
from dataclasses import replace
from random import Random

from autotune.core.conv_shape import ConvShape
from autotune.core.dtypes import FLOAT32, INT16
from autotune.core.problem import Config, SizedProblem
from autotune.errors import AutotuneError
from autotune.kernels import knobs
from autotune.kernels.registry import ALGORITHMS, refusal, schedule
from autotune.tuning.measure.verify import Fixture


def random_shape(random):
    groups = random.choice([1, 1, 1, 1, 2, 3, 5, 19, 32])
    if groups == 1:
        inputs, outputs = (random.choice([1, 3, 8, 16, 17, 24, 37, 64, 70]) for _ in range(2))
    else:
        inputs, outputs = random.choice([(1, 1), (1, 1), (1, 2), (2, 2), (4, 4), (8, 8), (1, 16), (3, 5), (9, 18)])
    kernel = random.choice([(1, 1), (3, 3), (3, 3), (5, 5), (1, 7), (7, 1), (2, 4), (7, 7), (1, 12)])
    strides = random.choice([(1, 1), (1, 1), (1, 1), (2, 2), (2, 1), (1, 3)])
    dilations = random.choice([(1, 1), (1, 1), (1, 1), (2, 2), (1, 3)])
    pads = random.choice([[0] * 4, [kernel[0] // 2, kernel[1] // 2] * 2, [random.randrange(6) for _ in range(4)]])
    sizes = random.randint(1, 3), inputs * groups, random.randint(1, 19), random.randint(1, 23), outputs * groups
    try:
        return ConvShape(*sizes, *kernel, *strides, *dilations, *pads, groups)
    except AutotuneError:
        return random_shape(random)


def random_chain(random):
    """A depthwise convolution with another before it, a 1×1 after it, or both."""
    channels, chain = random.choice([2, 8, 19, 48, 70]), []
    has_first, has_last = random.choice([(True, True), (True, False), (False, True)])
    try:
        if has_first:
            first = random_shape(random)
            chain.append(replace(first, out_channels=channels, groups=1))
        middle = replace(random_shape(random), in_channels=channels, out_channels=channels, groups=channels)
        if chain:
            middle = replace(middle, batch=chain[0].batch, in_height=chain[0].out_height, in_width=chain[0].out_width)
        last = ConvShape(middle.batch, channels, middle.out_height, middle.out_width, random.choice([3, 16, 41]))
    except AutotuneError:
        return random_chain(random)
    return (*chain, middle, *[last] * has_last)


def random_value(random, knob):
    if isinstance(knob, knobs.Choice):
        return random.choice(knob.options)
    if isinstance(knob, knobs.Pair):
        return f"{random.randint(1, min(knob.most[0], 14))}x{random.randint(1, knob.most[1])}"
    return max(knob.least, min(knob.most, random.choice([0, 1, 2, 3, 5, 8, 24, 100])))


def random_case(random, algorithm, target, chain=None, dtype=FLOAT32):
    """A problem that the algorithm takes, and a legal configuration for it."""
    while not chain:
        shape = random_shape(random)
        chain = None if algorithm.refusal(SizedProblem((shape,), dtype=dtype)) else (shape,)
    problem = SizedProblem(
        chain, random.random() < 0.5, random.choice(["clamp", "clamp", "transcendental"]), dtype=dtype
    )
    while True:
        params = {name: random_value(random, knob) for name, knob in algorithm.knobs.items()}
        config = Config.of(algorithm.name, params, random.choice([1, 2, 3, 7]))
        try:
            return problem, config, schedule(problem, config, target)
        except AutotuneError:
            continue


def random_faults(kind, target, link, thread_pool, count, dtype=FLOAT32):
    faults = []
    for seed in range(count):
        random = Random(f"{kind} {target.isa} {seed}")
        chain = random_chain(random) if kind == "fused" else None
        problem, config, settled = random_case(random, ALGORITHMS.get(kind, ALGORITHMS["direct"]), target, chain, dtype)
        if dtype == INT16 and kind != "winograd" and seed % 4 != 1:  # a quantised file's layer, which must be exact
            problem = replace(problem, numerics="local")
        fixture = Fixture(problem, seed, margin=seed % 2)
        steps = settled.steps(fixture.layers)
        if fault := fixture.fault(
            settled.packings, steps, config.threads, link([s.kernel for s in steps]), thread_pool
        ):
            faults.append((problem.shape_text, config, fault))
    return faults


def random_config(random, problem, threads, target):
    while True:
        algorithm = random.choice([each for each in ALGORITHMS.values() if not refusal(each.name, problem)])
        params = {name: random_value(random, knob) for name, knob in algorithm.knobs.items()}
        with contextlib.suppress(AutotuneError):
            schedule(problem, config := Config.of(algorithm.name, params, threads), target)
            return config
