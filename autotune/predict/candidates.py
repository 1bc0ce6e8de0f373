"""A configuration, checked and settled for one problem."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass

from autotune.errors import AutotuneError
from autotune.jit.target import Target
from autotune.kernels.algorithm import Schedule, Work
from autotune.kernels.registry import schedule
from autotune.problem import Config, Problem


@dataclass(frozen=True)
class Candidate:
    problem: Problem
    config: Config
    schedule: Schedule

    @classmethod
    def settle(cls, problem: Problem, config: Config, target: Target) -> "Candidate | None":
        try:
            return cls(problem, config, schedule(problem.chain, config, target))
        except AutotuneError:
            return None

    @property
    def key(self) -> Hashable:
        """Equal for configurations that come to the same code, as when two block sizes both exceed the layer."""
        return self.schedule, self.config.threads

    @functools.cached_property
    def work(self) -> Work:
        return self.schedule.work()
