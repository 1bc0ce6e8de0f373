"""The few options that each group of a live race gets: the cost model's favourites, once they pass the check."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from autotune.core.problem import Assignment, Config, FusedGroup, SizedProblem
from autotune.costmodel.defaults import Algorithms, shortlist
from autotune.costmodel.hardware import Hardware
from autotune.errors import AutotuneError, warn
from autotune.jit.cache import CodeCache
from autotune.jit.library import Library
from autotune.kernels.registry import schedule
from autotune.plan.partial import may_be_product
from autotune.runtime.thread_pool import ThreadPool
from autotune.tuning.groups import GroupChoice, LayerGroup, diverse_first
from autotune.tuning.measure.verify import Fixture

_CLOSE = 0.2  # a rival is predicted within this of the favourite, as a logarithm
_MOST_FAVOURITES = 8
_SHARE_RACED = 0.95  # of the time. The groups that make up the rest are not worth their rivals' compiling
# A larger product is not raced: its test data and each rival's copy of its weights would take a server's memory.
_MOST_PRODUCT_WEIGHTS = 2**23


class Option(NamedTuple):
    choice: GroupChoice
    times_ms: list[float]  # predicted, for each of the choice's units


class Shortlists:
    def __init__(
        self,
        layers: Sequence[tuple[str, SizedProblem]],
        threads: int,
        hardware: Hardware,
        algorithms: Algorithms,
        cache: CodeCache,
        thread_pool: ThreadPool,
    ) -> None:
        self._problems = [problem for _, problem in layers]
        self._cache = cache
        self._thread_pool = thread_pool
        self._pool = functools.cache(lambda problem: shortlist(problem, threads, hardware, algorithms))
        self._checked: dict[tuple[SizedProblem, Config], bool] = {}

    def options(self, layer_groups: Sequence[LayerGroup], start: Assignment, most: int) -> list[list[Option]]:
        """Return up to `most` options for each group, beginning with its part of `start`."""
        firsts = [self._option(layer_group.choice_in(start)) for layer_group in layer_groups]
        times = np.array([sum(option.times_ms) for option in firsts])
        found = []
        for layer_group, first, time_ms in zip(layer_groups, firsts, times, strict=True):
            if may_be_product(layer_group.joined) and layer_group.joined.weight_count > _MOST_PRODUCT_WEIGHTS:
                found.append([first])
                continue
            count = most if times[times > time_ms].sum() < _SHARE_RACED * times.sum() and not layer_group.pin else 1
            fixtures: dict[SizedProblem, Fixture] = {}
            sound: dict[GroupChoice, Option] = {}
            for choice in (first.choice, *self._rivals(layer_group, time_ms)):
                if len(sound) < count and all(self._passes(unit, config, fixtures) for unit, config in choice):
                    sound[choice] = self._option(choice)
            plain = layer_group.apart([Config("direct", (), 1)] * len(layer_group.members))
            if not sound and all(self._passes(unit, config, fixtures) for unit, config in plain):
                sound[plain] = self._option(plain)
            if not sound:
                raise AutotuneError(f"no candidate for {layer_group.joined.shape_text} gives right results on this CPU")
            found.append(list(sound.values()))
        return found

    def _rivals(self, layer_group: LayerGroup, first_ms: float) -> Iterator[GroupChoice]:
        """A chain's two ways to run alternate."""
        members = [self._favourites(member) for member in layer_group.members]
        apart = [
            layer_group.apart([each[place % len(each)] for each in members]) for place in range(max(map(len, members)))
        ]
        fused = (
            [layer_group.fused(config) for config in self._favourites(layer_group.joined)] if len(members) > 1 else []
        )
        for pair in itertools.zip_longest(fused, apart):
            yield from (e for e in pair if e and sum(self._option(e).times_ms) < first_ms * np.exp(2 * _CLOSE))

    def _favourites(self, problem: SizedProblem) -> list[Config]:
        pool = self._pool(problem)
        if not pool.candidates:
            return []
        scores = pool.prediction.mean
        close = [pool.candidates[place] for place in scores.argsort() if scores[place] < scores.min() + _CLOSE]
        return [candidate.config for candidate in diverse_first(close)[:_MOST_FAVOURITES]]

    def _option(self, choice: GroupChoice) -> Option:
        times = []
        for unit, config in choice:
            pool = self._pool(self._problem(unit))
            place = pool.add(config)
            times.append(float(np.exp(pool.prediction.mean[place])))
        return Option(choice, times)

    def _problem(self, unit: FusedGroup) -> SizedProblem:
        return SizedProblem.joining([self._problems[index] for index in unit])

    def _passes(self, unit: FusedGroup, config: Config, fixtures: dict[SizedProblem, Fixture]) -> bool:
        """The same check as the tuner's, against the float64 reference."""
        problem = self._problem(unit)
        if (problem, config) not in self._checked:
            fixture = fixtures[problem] = fixtures.get(problem) or Fixture(problem)
            settled = schedule(problem, config, self._cache.target)
            steps = settled.steps(fixture.layers)
            library = Library([step.kernel for step in steps], self._cache)
            if fault := fixture.fault(settled.packings, steps, config.threads, library, self._thread_pool):
                warn(f"{config.algorithm} with {config.params} is left out for {problem.shape_text}, as {fault}")
            self._checked[problem, config] = not fault
        return self._checked[problem, config]
