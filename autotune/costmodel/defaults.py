"""The choices for a layer that no plan covers.

They depend on no measurement of this machine, so that every start, and `autotune compile`, comes to the same code.
"""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from autotune.core.machine import Machine
from autotune.core.problem import Config, SizedProblem
from autotune.costmodel.candidate_set import CandidateSet
from autotune.costmodel.hardware import Hardware
from autotune.costmodel.model_file import shipped_model
from autotune.costmodel.space import STAND_IN, Space
from autotune.jit.target import Target
from autotune.kernels.registry import ALGORITHMS, refusal, useful_threads

Algorithms = tuple[str, ...] | None  # those that a plan was held to, or None for all


def default_config(
    problem: SizedProblem, threads: int, target: Target, machine: Machine, algorithms: Algorithms = None
) -> Config:
    """The shipped cost model's pick."""
    best = _best(problem, threads, Hardware.of(machine, target), algorithms)
    assert best, "a single layer always has a legal default"
    return best[1]


def fuses_by_default(
    members: Sequence[SizedProblem], threads: int, target: Target, machine: Machine, algorithms: Algorithms = None
) -> bool:
    fused, *apart = (
        _best(each, threads, Hardware.of(machine, target), algorithms)
        for each in (SizedProblem.joining(members), *members)
    )
    return fused is not None and fused[0] < sum(best[0] for best in apart if best)


def shortlist(problem: SizedProblem, threads: int, hardware: Hardware, algorithms: Algorithms = None) -> CandidateSet:
    """Promising candidates. There are none for a chain whose rows are too long for a thread's scratch."""
    pool = CandidateSet(problem, _space(hardware.target), hardware, shipped_model())
    threads = useful_threads(problem, threads)
    pool.climb([(name, threads) for name in _contenders(problem, algorithms)], functools.partial(_scores, pool))
    return pool


def _scores(pool: CandidateSet) -> NDArray[np.float64]:
    return pool.cautious() + pool.untuned_handicaps()


def _contenders(problem: SizedProblem, algorithms: Algorithms) -> list[str]:
    """The algorithms to weigh. The stand-in takes a single layer that none of them can."""
    usual = [name for name, algorithm in ALGORITHMS.items() if algorithm.is_default_candidate]
    able = [name for name in algorithms or usual if name in ALGORITHMS and not refusal(name, problem)]
    return able or ([STAND_IN] if len(problem.chain) == 1 else [])


@functools.lru_cache(maxsize=4096)
def _best(
    problem: SizedProblem, threads: int, hardware: Hardware, algorithms: Algorithms
) -> tuple[float, Config] | None:
    """The predicted time and the choice."""
    pool = shortlist(problem, threads, hardware, algorithms)
    if not pool.candidates:
        return None
    place = int(_scores(pool).argmin())
    return float(np.exp(pool.prediction.mean[place])), pool.candidates[place].config


@functools.cache
def _space(target: Target) -> Space:
    return Space.load(target, 1)
