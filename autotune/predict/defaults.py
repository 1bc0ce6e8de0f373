"""The choices for a layer that no plan covers."""

import functools

from autotune.jit.target import Target
from autotune.kernels.registry import ALGORITHMS, schedule
from autotune.machine import Machine
from autotune.predict.estimate import estimate_ms
from autotune.problem import Config, Problem

_FLOPS_PER_THREAD = 100_000  # less work than this does not repay a thread's coordination


@functools.lru_cache(maxsize=4096)
def default_config(problem: Problem, threads: int, target: Target, machine: Machine) -> Config:
    """`direct` or `winograd` with its own defaults, whichever is estimated to be quicker."""
    shape, threads = problem.shape, max(1, min(threads, problem.flops // _FLOPS_PER_THREAD))
    algorithms = [ALGORITHMS[name] for name in ("direct", "winograd") if not ALGORITHMS[name].refusal(shape)]
    configs = [
        Config.of(algorithm.name, algorithm.defaults(shape, threads, target), threads) for algorithm in algorithms
    ]
    return min(
        configs, key=lambda config: estimate_ms(problem, schedule(shape, config, target).work(), threads, machine)
    )
