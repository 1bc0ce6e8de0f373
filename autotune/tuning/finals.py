"""Timing choices inside the running network, where caches and neighbours are real."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from autotune.engine.program import Program, recipes
from autotune.engine.team import Team
from autotune.engine.weights import PackedWeights
from autotune.graph.ops import Conv, Graph
from autotune.predict.choices import Chooser
from autotune.problem import Config, Problem
from autotune.tuning.workers import Workers

Choices = Mapping[Problem, Config]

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

    def of(self, problem: Problem) -> NDArray[np.float64]:
        """For each round, the time of all the layers with this problem."""
        ours = [part.problem == problem and part.layer is not None for part in self.program.parts]
        return np.asarray(self.parts_ms[:, ours].sum(axis=1))

    def layers_ms(self) -> dict[int, float]:
        medians = np.median(self.parts_ms, axis=0)
        return {
            part.layer: float(ms)
            for part, ms in zip(self.program.parts, medians, strict=True)
            if part.layer is not None
        }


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

    def build(self, choices: Choices) -> Program:
        def choose(op: Conv) -> Config:
            return (choices.get(op.problem) if op.planned else None) or self._chooser.default(op.problem)

        cache, threads = self._workers.cache, self._chooser.threads
        _, native = recipes(self.graph, choose, threads, cache)
        self._workers.compile(step.kernel for recipe in native.values() for step in recipe.steps)
        return Program(self.graph, choose, threads, cache, self._weights)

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
