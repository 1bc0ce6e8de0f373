"""A plan's entries as what runs: one layer, or a fused group whose figures count once."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from autotune.core.problem import SizedProblem
from autotune.errors import AutotuneError
from autotune.jit.target import ISAS, named_target
from autotune.kernels.registry import ALGORITHMS, schedule
from autotune.plan.plan import PlanLayer, grouped

UNKNOWN = "unknown"  # stands for every algorithm that this release lacks
NO_LAYERS = "The plan has no convolutions."
NO_TIMES = "The plan gives no layer a time: tune it again to get them."
NO_WAYS = "Only some layers of the plan's fused groups have stored times: tune for longer."

Ways = tuple[tuple[SizedProblem, ...], ...]  # to do a run's work: fused, and as its layers apart


@dataclass(frozen=True)
class LayerRun:
    numbers: tuple[int, ...]  # its layers' places, from 1
    layers: tuple[PlanLayer, ...]
    problem: SizedProblem

    @property
    def first(self) -> PlanLayer:
        return self.layers[0]

    @property
    def algorithm(self) -> str:
        return self.first.algorithm if self.first.algorithm in ALGORITHMS else UNKNOWN

    @property
    def time_ms(self) -> float:
        """0 if it is not known, as are the next two."""
        return plausible(self.first.time_ms)

    @property
    def energy_mj(self) -> float:
        """With no source it could be either a reading or an estimate, so it does not count."""
        return plausible(self.first.energy_mj) if self.first.energy_source else 0

    @property
    def gflops(self) -> float:
        return self.problem.flops / self.time_ms / 1e6 if self.time_ms else 0

    @property
    def is_predicted(self) -> bool:
        return self.first.time_source == "predicted"

    @property
    def members(self) -> tuple[SizedProblem, ...]:
        return tuple(layer.problem for layer in self.layers)

    def ways(self, measured: Container[SizedProblem]) -> Ways:
        both = dict.fromkeys([(self.problem,), self.members])
        return tuple(way for way in both if all(problem in measured for problem in way))


def runs_of(layers: Sequence[PlanLayer]) -> list[LayerRun]:
    return [
        LayerRun(tuple(place + 1 for place in unit), tuple(layers[place] for place in unit), problem)
        for problem, unit in grouped(layers)
    ]


def problems_of(runs: Iterable[LayerRun]) -> set[SizedProblem]:
    """A fused group's layers compete with it, so they count too."""
    return {problem for run in runs for problem in (run.problem, *run.members)}


def layer_count(runs: Iterable[LayerRun]) -> int:
    return sum(len(run.layers) for run in runs)


def faults(runs: Sequence[LayerRun], isa: str) -> list[tuple[LayerRun, str]]:
    """The runs whose settings this release refuses, and why."""
    if isa not in ISAS:
        return []
    found = []
    target = named_target(isa)
    for run in runs:
        try:
            schedule(run.problem, run.first.config, target)
        except AutotuneError as error:
            found.append((run, str(error)))
    return found


def plausible(figure: float | None) -> float:
    """0 in place of a figure that is missing, or so extreme that sums, ratios and axes would overflow."""
    return figure if figure and 1e-9 <= figure <= 1e12 else 0
