"""The layers that a plan runs in a narrower type than the model has them in."""

from dataclasses import replace
from typing import TypeVar

from autotune.core.precision import NARROW_TYPES, Narrowing, Narrowings
from autotune.plan.values import PlanContents

_Plan = TypeVar("_Plan", bound=PlanContents)


def narrowings_of(plan: PlanContents) -> Narrowings:
    """A quantised file's own integer layers have no calibration, and are not among them."""
    calibrations = plan.precision.layers if plan.precision else {}
    return {
        entry.name: Narrowing(entry.dtype, calibrations[entry.name])
        for entry in plan.layers
        if entry.dtype in NARROW_TYPES and entry.name in calibrations
    }


def in_float32(plan: _Plan) -> _Plan:
    """The plan without its precision. The layers that it narrowed are left to their defaults."""
    narrowed = narrowings_of(plan)
    layers = tuple(entry for entry in plan.layers if entry.name not in narrowed)
    return replace(plan, layers=layers, partial=plan.partial or bool(narrowed), precision=None)
