"""A configuration settled for one problem, with what can be said of it before it runs."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass

from autotune.errors import AutotuneError
from autotune.jit.target import Target
from autotune.kernels.algorithm import Schedule, Work
from autotune.kernels.registry import schedule
from autotune.machine import Machine
from autotune.predict.estimate import estimate_ms
from autotune.predict.features import features
from autotune.problem import Config, Problem


@dataclass(frozen=True)
class Candidate:
    problem: Problem
    config: Config
    schedule: Schedule
    machine: Machine

    @classmethod
    def settle(cls, problem: Problem, config: Config, target: Target, machine: Machine) -> "Candidate | None":
        try:
            return cls(problem, config, schedule(problem.chain, config, target), machine)
        except AutotuneError:
            return None

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for configurations that come to the same code, as when two block sizes both exceed the layer."""
        return self.schedule, self.config.threads

    @functools.cached_property
    def work(self) -> Work:
        return self.schedule.work()

    @functools.cached_property
    def estimate_ms(self) -> float:
        return estimate_ms(self.problem, self.work, self.config.threads, self.machine)

    @property
    def features(self) -> list[float]:
        return features(self.problem, self.config, self.work, self.machine)
