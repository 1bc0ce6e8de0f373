"""What a plan holds: a choice for each layer of a network, at each tuned size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from autotune.core.dtypes import FLOAT32, DType
from autotune.core.kinds import ProblemShape
from autotune.core.machine import Machine
from autotune.core.problem import Activation, Config, FusedGroup, Numerics, Params, SizedProblem
from autotune.plan.precision import Precision

TimeSource = Literal["measured", "predicted"]
Unknown = Mapping[str, Any]  # keys that a user or a later release added to the file, which saving keeps
ShapeRange = tuple[tuple[int, ...], tuple[int, ...]]  # an input's least shape and its greatest


@dataclass(frozen=True, kw_only=True)
class PlanLayer:
    """How one layer runs. Whether the algorithm and its parameters suit the shape is for the kernels to say."""

    name: str  # need not be unique
    shape: ProblemShape
    residual: bool = False
    activation: Activation = "clamp"
    dtype: DType = FLOAT32
    numerics: Numerics = "any"
    algorithm: str
    params: Params = field(default_factory=dict, hash=False)
    threads: int
    time_ms: float | None = None
    time_source: TimeSource | None = None
    energy_mj: float | None = None
    energy_source: str | None = None
    runner_up: str | None = None  # the next best algorithm
    margin: float | None = None  # how much more the runner-up costs: 0.25 is 25%
    group: int | None = None  # entries that run fused share it; each carries the group's time, which counts once
    pinned: bool = False  # by a user, so that retuning keeps it
    size: int = field(default=0, compare=False)  # the index of its size in `Plan.sizes`
    unknown: Unknown = field(default_factory=dict, compare=False, repr=False)

    @property
    def problem(self) -> SizedProblem:
        """The problem that its trials are stored under, which has no numerics."""
        return SizedProblem((self.shape,), self.residual, self.activation, dtype=self.dtype)

    @property
    def constrained_problem(self) -> SizedProblem:
        """The problem with its numerics, which decides what choices are legal."""
        return replace(self.problem, numerics=self.numerics)

    @property
    def config(self) -> Config:
        return Config.of(self.algorithm, self.params, self.threads)


@dataclass(frozen=True)
class TunedSize:
    """One tuned set of input shapes, with the whole network's figures."""

    inputs: Mapping[str, tuple[int, ...]] = field(hash=False)
    time_ms: float | None = None
    default_time_ms: float | None = None  # with no plan
    energy_mj: float | None = None
    energy_source: str | None = None
    margin: float | None = None  # how much more of the objective the default costs, then its 95% interval
    margin_low: float | None = None
    margin_high: float | None = None
    ranges: Mapping[str, ShapeRange] | None = field(default=None, hash=False)  # what its entries were tuned to serve
    unknown: Unknown = field(default_factory=dict, compare=False, repr=False)


@dataclass(frozen=True)
class PlanContents:
    """A plan's fields. The public `Plan` adds saving and loading, whose code needs only these."""

    machine: Machine
    layers: tuple[PlanLayer, ...]
    model: str = ""  # a label
    objective: str = "time"
    threads: int = 1  # the most that a layer was allowed
    sizes: tuple[TunedSize, ...] = ()
    max_latency_ms: float | None = None  # the deadline that it was tuned to meet
    cpus: tuple[int, ...] | None = None  # the processors that it was pinned to
    digest: str | None = None  # of the model's structure
    algorithms: tuple[str, ...] | None = None  # those that tuning was held to, or None for all
    partial: bool = False  # whether it may lack the layers that format 1 does not list
    precision: Precision | None = field(default=None, hash=False)  # if it was tuned within an error
    unknown: Unknown = field(default_factory=dict, compare=False, repr=False)
    machine_unknown: Unknown = field(default_factory=dict, compare=False, repr=False)


def sections(plan: PlanContents) -> list[tuple[TunedSize | None, tuple[PlanLayer, ...]]]:
    """The entries of each tuned size. A shape list's plan has no sizes, and is one section."""
    if not plan.sizes:
        return [(None, plan.layers)]
    return [
        (size, tuple(layer for layer in plan.layers if layer.size == number)) for number, size in enumerate(plan.sizes)
    ]


def joined(sections: Sequence[Sequence[PlanLayer]]) -> tuple[PlanLayer, ...]:
    """The entries of several sizes as one list. Each is given its size, and groups are numbered anew by place."""
    layers: list[PlanLayer] = []
    for size, section in enumerate(sections):
        firsts: dict[int, int] = {}
        for entry in section:
            group = None if entry.group is None else firsts.setdefault(entry.group, len(layers))
            layers.append(replace(entry, group=group, size=size))
    return tuple(layers)


def is_measured(layers: Sequence[PlanLayer]) -> bool:
    """Whether measurements chose any of these. A pin was chosen by a user."""
    return any(layer.time_source == "measured" and not layer.pinned for layer in layers)


def grouped(layers: Sequence[PlanLayer]) -> list[tuple[SizedProblem, FusedGroup]]:
    """Each problem that runs as one, with the places of its entries, in order."""
    places: dict[tuple[int | None, ...], list[int]] = {}
    for place, layer in enumerate(layers):
        places.setdefault((None, place) if layer.group is None else (layer.group,), []).append(place)
    return [(SizedProblem.joining([layers[place].problem for place in unit]), tuple(unit)) for unit in places.values()]
