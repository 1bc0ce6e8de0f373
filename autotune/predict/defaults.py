"""The choices for a layer that no plan covers."""

import functools
from collections.abc import Sequence

from autotune.errors import AutotuneError
from autotune.jit.target import Target
from autotune.kernels.registry import defaults, refusal, schedule
from autotune.machine import Machine
from autotune.predict.estimate import estimate_ms
from autotune.problem import Config, Problem

_FLOPS_PER_THREAD = 100_000  # less work than this does not repay a thread's coordination


def default_config(problem: Problem, threads: int, target: Target, machine: Machine) -> Config:
    """`direct` or `winograd` with its own defaults, whichever is estimated to be quicker."""
    return _best(problem, threads, target, machine)[1]


def product_config(problem: Problem, threads: int) -> Config:
    """For Gemm and MatMul. Their rows may be different images, which Winograd would let disturb each other."""
    return Config("direct", (), _useful_threads(problem, threads))


def _useful_threads(problem: Problem, threads: int) -> int:
    return max(1, min(threads, problem.flops // _FLOPS_PER_THREAD))


def fuses_by_default(members: Sequence[Problem], threads: int, target: Target, machine: Machine) -> bool:
    try:
        fused_ms, _ = _best(Problem.joining(members), threads, target, machine)
    except AutotuneError:  # its rows are too long for a thread's scratch
        return False
    return fused_ms < sum(_best(member, threads, target, machine)[0] for member in members)


@functools.lru_cache(maxsize=4096)
def _best(problem: Problem, threads: int, target: Target, machine: Machine) -> tuple[float, Config]:
    chain, threads = problem.chain, _useful_threads(problem, threads)
    names = [name for name in ("direct", "winograd") if not refusal(name, chain)]
    configs = [Config.of(name, defaults(name, chain, threads, target), threads) for name in names]
    estimates = [estimate_ms(problem, schedule(chain, config, target).work(), threads, machine) for config in configs]
    return min(zip(estimates, configs, strict=True), key=lambda pair: pair[0])
