"""Timing choices inside the running network, where caches and neighbours are real."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from autotune.engine.blueprint import Blueprint
from autotune.engine.program import Program
from autotune.engine.team import Team
from autotune.engine.weights import PackedWeights
from autotune.graph.ops import Graph
from autotune.predict.choices import Chooser
from autotune.problem import Lineup, Unit
from autotune.tuning.workers import Workers

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 60
_QUICK_MS = 60  # a quicker network's buffers would have stayed in cache, so each timed run follows an untimed one


@dataclass(frozen=True)
class Timing:
    program: Program
    parts_ms: NDArray[np.float64]  # [round][part]

    @property
    def totals_ms(self) -> NDArray[np.float64]:
        return np.asarray(self.parts_ms.sum(axis=1))

    @property
    def total_ms(self) -> float:
        return float(np.median(self.totals_ms))

    def of(self, unit: Unit) -> NDArray[np.float64]:
        """Its time in each round."""
        return np.asarray(self.parts_ms[:, [part.unit == unit for part in self.program.parts]].sum(axis=1))


class Track:
    """One graph, on which programs with different choices run in turn."""

    def __init__(self, graph: Graph, chooser: Chooser, workers: Workers, team: Team, weights: PackedWeights) -> None:
        self.graph, self._chooser, self._workers, self._team, self._weights = graph, chooser, workers, team, weights
        random = np.random.default_rng(0)
        self._feed = {
            name: random.standard_normal(slot.shape).astype(slot.dtype)
            if slot.dtype is not None and slot.dtype.kind == "f"
            else np.ones(slot.shape or (), slot.dtype)
            for name, slot in graph.inputs.items()
        }

    def build(self, lineup: Lineup) -> Program:
        chooser, cache = self._chooser, self._workers.cache
        blueprint = Blueprint(self.graph, lineup, chooser.threads, cache.target)
        self._workers.compile(step.kernel for step in blueprint.steps)
        return Program(blueprint, cache, self._weights)

    def race(self, programs: Sequence[Program], deadline: float, tick: Callable[[], None]) -> list[Timing]:
        rounds: list[list[NDArray[np.float64]]] = []
        start, warm = time.perf_counter(), True
        while len(rounds) < _MOST_ROUNDS:
            times = [np.zeros(len(program.parts)) for program in programs]
            for index in np.roll(range(len(programs)), len(rounds)):
                if warm:
                    programs[index].run(self._feed, self._team)
                programs[index].run(self._feed, self._team, times[index])
            rounds.append(times)
            warm = times[0].sum() < _QUICK_MS
            tick()
            now = time.perf_counter()
            if len(rounds) >= _FEWEST_ROUNDS and now + (now - start) / len(rounds) > deadline:
                break
        return [Timing(program, np.array(times)) for program, *times in zip(programs, *rounds, strict=True)]
