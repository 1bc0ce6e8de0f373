"""Best-of while serving: over the first runs at one input size, each layer takes turns among a few candidates."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from autotune.compiler.executable import Executable
from autotune.core.arrays import Array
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
from autotune.tuning.groups import assignment_of, layer_groups
from autotune.tuning.measure.heat import Heat
from autotune.tuning.measure.paired import surely_cheapest
from autotune.tuning.measure.race import Race
from autotune.tuning.measure.timing import Timing
from autotune.tuning.online.shortlists import Shortlists

RUNS = 48
_ASSIGNMENTS = 4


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
        self._heat = Heat([[option.choice for option in options] for options in self._options])
        weights = PackedWeights()  # of their own, so that nothing of the losers' stays with the winner's
        self._programs = [
            Program(Executable(graph, assignment_of(choices), threads, cache.target), cache, weights)
            for choices in self._heat.choices
        ]
        self.is_local = all(program.is_local for program in self._programs)
        self.runs = 0
        self._race = Race[Program, Array](self._programs, fewest=0)
        self._rounds = self._race.rounds()
        self._waiting: list[Program] = []  # for their turns in this round
        self._times_ms: dict[Program, Array] = {}  # in this round

    @property
    def is_over(self) -> bool:
        return self.runs >= RUNS

    def run(self, feed: Mapping[str, Any], thread_pool: ThreadPool) -> dict[str, Any]:
        """Serve a call as the next turn."""
        if not self._waiting:
            self._waiting, self._times_ms = next(self._rounds), {}
        program = self._waiting[-1]
        self._times_ms[program] = np.zeros(len(program.parts))
        outputs = program.run(feed, thread_pool, self._times_ms[program])
        self._waiting.pop()
        self.runs += 1
        if not self._waiting and self.runs > len(self._programs):  # the first round pays for the page faults
            self._race.record(self._times_ms)
        return outputs

    def standing(self) -> Leaders:
        """The leaders so far. Each group keeps its first option unless another clearly beats that."""
        timings = [
            Timing(program.assignment, program.parts, program.threads, np.array(self._race.results(program)))
            for program in self._programs
            if self._race.done
        ]
        picks = [0] * len(self._options)
        if timings and self._options:
            picks = [surely_cheapest(log_times, 0) for log_times in self._heat.log_times(timings)]
        figures: dict[FusedGroup, Figures] = {}
        for site, (options, pick) in enumerate(zip(self._options, picks, strict=True)):
            ours = [timings[program] for program in self._heat.programs_with(site, pick)] if timings else []
            for (unit, config), time_ms in zip(options[pick].choice, options[pick].times_ms, strict=True):
                measured = float(np.median([timing.of([unit]) for timing in ours])) if ours else None
                figures[unit] = Figures(
                    measured or time_ms,
                    "measured" if ours else "predicted",
                    PowerEstimate().watts(config.threads),
                    ESTIMATED,
                )
        assignment = assignment_of([options[pick].choice for options, pick in zip(self._options, picks, strict=True)])
        size = TunedSize(self._shapes, None, None, None, None)
        return Leaders(assignment, entries(self._layers, assignment, figures.__getitem__, self._pins), size)
