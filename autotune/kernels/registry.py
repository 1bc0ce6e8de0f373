"""The convolution algorithms, and the one gate between a configuration and generated code."""

import functools

from autotune.errors import AutotuneError
from autotune.jit.target import Target
from autotune.kernels.algorithm import Algorithm, Schedule
from autotune.kernels.direct import Direct
from autotune.kernels.gemm import Gemm
from autotune.kernels.im2col import Im2col
from autotune.kernels.winograd.algorithm import Winograd
from autotune.problem import Config, ConvShape, checked_threads

ALGORITHMS: dict[str, Algorithm] = {algorithm.name: algorithm for algorithm in (Im2col(), Gemm(), Direct(), Winograd())}


def algorithm_named(name: str) -> Algorithm:
    if name not in ALGORITHMS:
        raise AutotuneError(f"there is no algorithm {name!r}: choose from {', '.join(ALGORITHMS)}")
    return ALGORITHMS[name]


@functools.lru_cache(maxsize=256)
def _defaults(algorithm: Algorithm, shape: ConvShape, threads: int, target: Target) -> dict[str, int | str]:
    return algorithm.defaults(shape, threads, target)


def schedule(shape: ConvShape, config: Config, target: Target) -> Schedule:
    """Check `config` and settle it for `shape`. Knobs that it leaves out take their defaults."""
    algorithm = algorithm_named(config.algorithm)
    checked_threads(config.threads)
    for knob, value in config.knobs:
        if fault := algorithm.fault(knob, value):
            raise AutotuneError(fault)
    if reason := algorithm.refusal(shape):
        raise AutotuneError(f"{algorithm.name} cannot take {shape}: {reason}")
    params = _defaults(algorithm, shape, config.threads, target) | config.params
    settled = algorithm.schedule(shape, params, config.threads, target)
    if settled is None:
        raise AutotuneError(f"{algorithm.name} with {config.params} is not legal for {shape} on {target.isa}")
    return settled
