"""What all the parts of one tuning run share."""

from dataclasses import dataclass, field

from autotune.predict.hardware import Hardware
from autotune.predict.model import CostModel
from autotune.predict.space import Space
from autotune.tuning.objective import Objective
from autotune.tuning.power import Power


@dataclass(frozen=True)
class Setting:
    space: Space
    hardware: Hardware
    model: CostModel
    objective: Objective
    seed: int
    power: Power = field(default_factory=Power)
    max_latency_ms: float | None = None
    cpus: tuple[int, ...] | None = None
