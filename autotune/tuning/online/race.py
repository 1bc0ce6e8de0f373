"""Best-of while serving: over the first runs at one input size, each layer takes turns among a few candidates."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from autotune.compiler.executable import Executable
from autotune.core.dtypes import INT16
from autotune.core.problem import Assignment, FusedGroup
from autotune.core.trial import ESTIMATED
from autotune.costmodel.defaults import Algorithms
from autotune.costmodel.hardware import Hardware
from autotune.energy.estimate import PowerEstimate
from autotune.graph.ops import Graph
from autotune.jit.cache import CodeCache
from autotune.plan.entries import Figures, entries
from autotune.plan.plan import PlanLayer, TunedSize
from autotune.runtime.program import Program
from autotune.runtime.thread_pool import ThreadPool
from autotune.runtime.weights import PackedWeights
from autotune.tuning.groups import GroupChoice, assignment_of, layer_groups
from autotune.tuning.measure.timing import Timing
from autotune.tuning.online.shortlists import Option, Shortlists

RUNS = 48
_ASSIGNMENTS = 4
_PREDICTION_STDDEV = 0.04  # at least, of a prediction's logarithm inside a network
_NOISE = 0.02  # at least, of one run's time
_HEAD_START = 0.02  # of the first option


class Leaders(NamedTuple):
    assignment: Assignment
    layers: list[PlanLayer]
    size: TunedSize


class LiveRace:
    """Each of a few programs has a different option for every group, and they serve the calls in turn."""

    def __init__(
        self,
        graph: Graph,
        start: Assignment,
        pins: Assignment,
        threads: int,
        hardware: Hardware,
        algorithms: Algorithms,
        cache: CodeCache,
        thread_pool: ThreadPool,
    ) -> None:
        """`start` is what would run otherwise. Every candidate is checked here, before it serves."""
        self._layers = graph.problems
        self._shapes = graph.shapes
        problems = [problem for _, problem in self._layers]
        # In int16, algorithms differ in their error, and only the plan's own was held to its bound.
        rounding = {place for place, each in enumerate(problems) if each.dtype == INT16 and each.numerics != "local"}
        held = {unit: config for unit, config in start.items() if unit[0] in rounding}
        parts = layer_groups(problems, graph.chains, {**held, **pins})
        self.assignment = start
        self._pins = pins
        self._options = Shortlists(self._layers, threads, hardware, algorithms, cache, thread_pool).options(
            parts, start, _ASSIGNMENTS
        )
        count = max(map(len, self._options), default=1)
        # Each program has its share of the first choices, so none is slow as a whole, and a run's own pace shows.
        self._picks = [
            [(turn + number) % len(options) for number, options in enumerate(self._options)] for turn in range(count)
        ]
        weights = PackedWeights()  # of their own, so that nothing of the losers' stays with the winner's
        self._programs = [
            Program(Executable(graph, self._assignment(picks), threads, cache.target), cache, weights)
            for picks in self._picks
        ]
        self.is_local = all(program.is_local for program in self._programs)
        self._runs: list[list[np.ndarray]] = [[] for _ in self._programs]

    @property
    def runs(self) -> int:
        return sum(map(len, self._runs))

    @property
    def is_over(self) -> bool:
        return self.runs >= RUNS

    def run(self, feed: Mapping[str, Any], thread_pool: ThreadPool) -> dict[str, Any]:
        turn = self.runs % len(self._programs)
        times = np.zeros(len(self._programs[turn].parts))
        outputs = self._programs[turn].run(feed, thread_pool, times)
        self._runs[turn].append(times)
        return outputs

    def standing(self) -> Leaders:
        """The leaders so far. Until every program has been timed, they are the first choices."""
        rounds = min(map(len, self._runs))
        # A program's first run pays for its page faults.
        timings = [
            Timing(program.assignment, program.parts, program.threads, np.array(runs[1:rounds]))
            for program, runs in zip(self._programs, self._runs, strict=True)
            if rounds > 1
        ]
        picks = self._leaders(timings) if timings and self._options else [0] * len(self._options)
        figures: dict[FusedGroup, Figures] = {}
        for number, (options, pick) in enumerate(zip(self._options, picks, strict=True)):
            ours = [timing for timing, tried in zip(timings, self._picks, strict=False) if tried[number] == pick]
            for (unit, config), time_ms in zip(options[pick].choice, options[pick].times_ms, strict=True):
                measured = float(np.median([timing.of([unit]) for timing in ours])) if ours else None
                figures[unit] = Figures(
                    measured or time_ms,
                    "measured" if ours else "predicted",
                    PowerEstimate().watts(config.threads),
                    ESTIMATED,
                )
        assignment = self._assignment(picks)
        size = TunedSize(self._shapes, None, None, None, None)
        return Leaders(assignment, entries(self._layers, assignment, figures.__getitem__, self._pins), size)

    def _assignment(self, picks: Sequence[int]) -> Assignment:
        return assignment_of([options[pick].choice for options, pick in zip(self._options, picks, strict=True)])

    def _leaders(self, timings: Sequence[Timing]) -> list[int]:
        def logs(timing: Timing, choice: GroupChoice) -> np.ndarray:
            return np.log(timing.of({unit for unit, _ in choice}))

        times = np.array(
            [  # [group][program][round]
                [
                    logs(timing, options[picks[number]].choice)
                    for timing, picks in zip(timings, self._picks, strict=True)
                ]
                for number, options in enumerate(self._options)
            ]
        )
        times -= _paces(times)
        return [
            _leader(
                options,
                [times[number, np.array(self._picks)[:, number] == pick].ravel() for pick in range(len(options))],
            )
            for number, options in enumerate(self._options)
        ]


def _paces(times: np.ndarray) -> np.ndarray:
    """`[program][round]`: how slow the machine was for each run, as most groups saw it."""
    by_program = np.median(times, axis=2, keepdims=True)
    runs = np.median(times - by_program, axis=0)
    # A program that was slow throughout had bad luck or poor options: the latter, the less its runs vary.
    programs = np.median(by_program - np.median(by_program, axis=1, keepdims=True), axis=0)
    luck, options = runs.var() / runs.shape[1], _PREDICTION_STDDEV**2 / len(times)
    paces = programs * luck / (luck + options)
    if len(times) > 2:  # with fewer groups, a median cannot tell a slow run from a slow layer
        paces = paces + runs
    return np.asarray(paces)


def _leader(options: Sequence[Option], samples: Sequence[np.ndarray]) -> int:
    """Few or scattered timings leave more of the say with the order that the options came in."""
    medians = np.array([np.median(each) for each in samples])
    scatter = 1.5 * np.median(np.concatenate([np.abs(each - np.median(each)) for each in samples]))
    errors = 1.25 * max(scatter, _NOISE) / np.sqrt([len(each) for each in samples])
    predicted = np.log([sum(option.times_ms) for option in options])
    prior = np.maximum(predicted - predicted[0], 0) + _HEAD_START * (np.arange(len(options)) > 0)
    prior += np.mean(medians - prior)
    return int(np.argmin(prior + (medians - prior) * _PREDICTION_STDDEV**2 / (_PREDICTION_STDDEV**2 + errors**2)))
