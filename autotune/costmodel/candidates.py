"""A configuration, checked and settled for one problem."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, replace

from autotune.core.problem import Config, SizedProblem
from autotune.errors import AutotuneError
from autotune.jit.target import Target
from autotune.kernels.algorithm import Schedule, Work
from autotune.kernels.registry import ALGORITHMS, schedule


@dataclass(frozen=True)
class Candidate:
    problem: SizedProblem
    config: Config
    schedule: Schedule

    @classmethod
    def settle(cls, problem: SizedProblem, config: Config, target: Target) -> "Candidate | None":
        try:
            return cls(problem, config, schedule(problem, config, target))
        except AutotuneError:
            return None

    @property
    def key(self) -> Hashable:
        """Equal for configurations that come to the same code, as when two block sizes both exceed the layer."""
        return self.schedule, self.config.threads

    @functools.cached_property
    def work(self) -> Work:
        return self.schedule.work()


def legal_part(problem: SizedProblem, config: Config, target: Target) -> Config | None:
    """The same algorithm and threads, with those of the knobs that can still run. None if the algorithm cannot."""
    algorithm = ALGORITHMS.get(config.algorithm)
    if algorithm is None:
        return None
    valid = tuple(knob for knob in config.knobs if not algorithm.fault(*knob))
    whole = replace(config, knobs=valid)
    if Candidate.settle(problem, whole, target):
        return whole
    kept = replace(config, knobs=())
    for knob in valid:
        more = replace(kept, knobs=(*kept.knobs, knob))
        if Candidate.settle(problem, more, target):
            kept = more
    return kept if Candidate.settle(problem, kept, target) else None
