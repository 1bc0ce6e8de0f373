"""Best-of against each algorithm alone, all from the same stored timings of layers run alone."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from autotune.core.problem import SizedProblem
from autotune.kernels.registry import ALGORITHMS, refusal
from autotune.tools.report.evidence import Evidence, timed
from autotune.tools.report.runs import NO_WAYS, LayerRun, Ways, layer_count

_Bests = Mapping[SizedProblem, Mapping[str, float]]  # each algorithm's least time


@dataclass(frozen=True)
class Alone:
    """Where the algorithm has no time of its own, best-of's stands in, so the gap between them is never overstated."""

    algorithm: str
    own_ms: float
    stand_in_ms: float
    own: int  # layers, as are the next two
    inapplicable: int
    unmeasured: int

    @property
    def total_ms(self) -> float:
        return self.own_ms + self.stand_in_ms


@dataclass(frozen=True)
class Comparison:
    winners_ms: dict[str, float]  # best-of's time, by the algorithm that won it
    alone: list[Alone]
    layers: int
    left_out: int  # layers with no stored time at all

    @property
    def best_ms(self) -> float:
        return sum(self.winners_ms.values())


def comparison(runs: Sequence[LayerRun], evidence: Evidence) -> Comparison | str:
    trials = evidence.of(runs)
    if isinstance(trials, str):
        return trials
    bests: dict[SizedProblem, dict[str, float]] = {}
    for trial in timed(trials):
        known = bests.setdefault(trial.problem, {})
        name = trial.config.algorithm
        known[name] = min(known.get(name, math.inf), trial.steady_time_ms)
    covered = [run for run in runs if run.ways(bests)]
    if not covered:
        return NO_WAYS
    winners_ms: dict[str, float] = defaultdict(float)
    for run in covered:
        for problem in _quickest(run.ways(bests), bests):
            name, time_ms = min(bests[problem].items(), key=lambda pair: pair[1])
            winners_ms[name] += time_ms
    layers = layer_count(covered)
    alone = [_alone(name, covered, bests) for name in ALGORITHMS]
    return Comparison(dict(winners_ms), alone, layers, layer_count(runs) - layers)


def _quickest(ways: Ways, bests: _Bests, name: str = "") -> tuple[SizedProblem, ...]:
    """Of the ways where the algorithm, if one is named, runs the most layers itself."""

    def rank(way: tuple[SizedProblem, ...]) -> tuple[int, float]:
        own = sum(len(problem.chain) for problem in way if name in bests[problem])
        return -own, sum(bests[problem].get(name, min(bests[problem].values())) for problem in way)

    return min(ways, key=rank)


def _alone(name: str, runs: Sequence[LayerRun], bests: _Bests) -> Alone:
    own_ms = 0.0
    stand_in_ms = 0.0
    own = 0
    refusals = list[bool]()
    for run in runs:
        for problem in _quickest(run.ways(bests), bests, name):
            if name in bests[problem]:
                own_ms = own_ms + bests[problem][name]
                own = own + len(problem.chain)
            else:
                stand_in_ms += min(bests[problem].values())
                layers = (layer for layer in run.layers if layer.shape in problem.chain)
                refusals += (refusal(name, layer.constrained_problem) is not None for layer in layers)
    return Alone(name, own_ms, stand_in_ms, own, refusals.count(True), refusals.count(False))
