"""The convolution algorithms, and the one gate between a configuration and generated code."""

import functools

from autotune.core.dtypes import FLOAT32, INT8
from autotune.core.machine import Machine
from autotune.core.problem import Config, Params, SizedProblem, checked_threads
from autotune.core.trial import Trial
from autotune.errors import AutotuneError
from autotune.jit.target import ISAS, Target
from autotune.kernels.algorithm import Algorithm, Schedule
from autotune.kernels.conv import fused
from autotune.kernels.conv.direct import Direct
from autotune.kernels.conv.gemm import Gemm
from autotune.kernels.conv.im2col import Im2col
from autotune.kernels.conv.winograd.algorithm import Winograd

_FLOPS_PER_THREAD = 100_000  # less work than this does not repay a thread's coordination

ALGORITHMS: dict[str, Algorithm] = {algorithm.name: algorithm for algorithm in (Im2col(), Gemm(), Direct(), Winograd())}


def algorithm_named(name: str) -> Algorithm:
    if name not in ALGORITHMS:
        raise AutotuneError(f"there is no algorithm {name!r}: choose from {', '.join(ALGORITHMS)}")
    return ALGORITHMS[name]


def refusal(name: str, problem: SizedProblem) -> str | None:
    """Why the algorithm cannot take the problem's shapes and type, or cannot keep what its result must."""
    algorithm = ALGORITHMS[name]
    if problem.numerics == "local" and not algorithm.is_local:
        if problem.dtype == INT8:
            return "this layer is a product, or its sums may be too large to come back exactly"
        return "this layer must keep its rows apart, or its zeros and signs exact"
    if len(problem.chain) == 1:
        return algorithm.refusal(problem)
    if not fused.roles(problem.chain):
        return "these convolutions cannot be fused"
    if algorithm.fuses_chains:
        return None
    return f"only {' or '.join(each.name for each in ALGORITHMS.values() if each.fuses_chains)} runs fused convolutions"


def mixes_windows(problem: SizedProblem, config: Config) -> bool:
    """Whether an output may feel an input outside its window by much. Integers saturate, so among them none is huge."""
    return not ALGORITHMS[config.algorithm].is_local and problem.dtype == FLOAT32


@functools.lru_cache(maxsize=256)
def defaults(name: str, problem: SizedProblem, threads: int, target: Target) -> Params:
    """For exactly the knobs that matter. The algorithm must apply."""
    return ALGORITHMS[name].defaults(problem, threads, target)


def schedule(problem: SizedProblem, config: Config, target: Target) -> Schedule:
    """Check `config` and settle it for `problem`. Knobs that it leaves out take their defaults, at a typical size."""
    algorithm = algorithm_named(config.algorithm)
    checked_threads(config.threads)
    for knob, value in config.knobs:
        if fault := algorithm.fault(knob, value):
            raise AutotuneError(fault)
    example = problem.typical
    if reason := refusal(algorithm.name, example):
        raise AutotuneError(f"{algorithm.name} cannot take {example.shape_text}: {reason}")
    params = {**defaults(algorithm.name, example, config.threads, target), **config.params}
    settled = algorithm.schedule(problem, params, config.threads, target)
    if settled is None:
        raise AutotuneError(
            f"{algorithm.name} with {config.params} is not legal for {example.shape_text} on {target.isa}"
        )
    return settled


def is_current(machine: Machine, trial: Trial) -> bool:
    """Whether today's kernels would give this row."""
    algorithm = ALGORITHMS.get(trial.config.algorithm)
    complete = trial.status != "ok" or bool(trial.energy_mj)
    return algorithm is not None and trial.generator == algorithm.version and machine.isa in ISAS and complete


def product_config(problem: SizedProblem, threads: int, target: Target) -> Config:
    """The default for a matrix product. It needs no cost model, so a model with many products opens quickly."""
    threads = useful_threads(problem, threads)
    return Config.of(Direct.name, defaults(Direct.name, problem, threads, target), threads)


def useful_threads(problem: SizedProblem, threads: int) -> int:
    return max(1, min(threads, problem.flops // _FLOPS_PER_THREAD))
