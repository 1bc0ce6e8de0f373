"""Timing line-ups inside the running network, where caches and neighbours are real."""

import time
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from autotune.engine.blueprint import Blueprint
from autotune.engine.program import Program
from autotune.engine.team import Team
from autotune.engine.weights import PackedWeights
from autotune.graph.ops import Graph
from autotune.problem import Lineup
from autotune.tuning.timing import Timing
from autotune.tuning.workers import Workers

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 100
_QUICK_SECONDS = 0.015  # a quicker network's data would have stayed in cache, so each timed run follows an untimed one


class Track:
    """One graph, on which programs with different choices run in turn."""

    def __init__(self, graph: Graph, threads: int, workers: Workers, team: Team, seed: int) -> None:
        self._graph, self._threads, self._workers, self._team = graph, threads, workers, team
        self._weights, self._programs, self._random = PackedWeights(), list[Program](), np.random.default_rng(seed)
        self._feed = {
            name: self._random.standard_normal(slot.shape).astype(slot.dtype)
            if slot.dtype is not None and slot.dtype.kind == "f"
            else np.ones(slot.shape or (), slot.dtype)
            for name, slot in graph.inputs.items()
        }

    def build(self, lineup: Lineup) -> Program:
        """It has run once, so its pages are in place."""
        for program in self._programs:
            if program.lineup == lineup:
                return program
        blueprint = Blueprint(self._graph, lineup, self._threads, self._workers.cache.target)
        self._workers.compile(step.kernel for step in blueprint.steps)
        self._programs.append(program := Program(blueprint, self._workers.cache, self._weights))
        program.run(self._feed, self._team)
        return program

    def keep(self, lineups: Sequence[Lineup]) -> None:
        """Free all the other programs."""
        self._programs = [program for program in self._programs if program.lineup in lineups]

    def turn_seconds(self, run_seconds: float) -> float:
        return run_seconds * (1 + (run_seconds < _QUICK_SECONDS))

    def race(self, lineups: Sequence[Lineup], deadline: float, tick: Callable[[], None]) -> list[Timing]:
        """Equal line-ups run as one: between them, any gain would be noise."""
        programs = list(dict.fromkeys(map(self.build, lineups)))
        rounds: list[list[NDArray[np.float64]]] = []
        start, warm = time.perf_counter(), False
        while len(rounds) < _MOST_ROUNDS:
            times = [np.zeros(len(program.parts)) for program in programs]
            for index in self._random.permutation(len(programs)):
                if warm:
                    programs[index].run(self._feed, self._team)
                programs[index].run(self._feed, self._team, times[index])
            rounds.append(times)
            warm = len(programs) > 1 and times[0].sum() < 1e3 * _QUICK_SECONDS
            tick()
            now = time.perf_counter()
            if len(rounds) >= _FEWEST_ROUNDS and now + (now - start) / len(rounds) > deadline:
                break
        return [
            Timing(program.lineup, program.parts, program.threads, np.array(times))
            for program, *times in zip(programs, *rounds, strict=True)
        ]
