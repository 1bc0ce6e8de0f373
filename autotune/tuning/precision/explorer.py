"""Finding the fastest types whose error is within the bounds: measure, search, and verify the whole network."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.core.dtypes import FLOAT32, DType
from autotune.core.precision import NARROW_TYPES, InputScales, Narrowing, Narrowings
from autotune.core.rows import rounded
from autotune.graph.sample_inputs import Feed
from autotune.plan.precision import Accuracy, TradeOff
from autotune.plan.values import PlanContents
from autotune.tuning import budget
from autotune.tuning.precision.bounds import Bounds
from autotune.tuning.precision.choices import Types, TypeSearch
from autotune.tuning.precision.evaluator import Evaluator
from autotune.tuning.precision.scoring import Float32Outputs

_log = logging.getLogger(__name__)

_NOTABLE_ERROR = 0.7  # of the bound. Below it, a type is as good as free, and its layers are not measured one by one
_AIM = 0.97  # of the bound, for the next try
_RETREAT = 0.6  # for each failure in a row, since an error that comes from a few feeds does not shrink smoothly
_FEWEST_TRIES = 3  # however late it is, while none has passed
_MOST_TRIES = 7
_LEAST_GAIN = 0.005  # that another try must promise
_MOST_POINTS = 30  # of the curve that a plan keeps


@dataclass(frozen=True)
class Judge:
    """Some feeds, and their outputs in float32."""

    evaluator: Evaluator
    feeds: Sequence[Feed]
    reference: Float32Outputs

    def accuracy(self, plan: PlanContents, narrowings: Narrowings) -> Accuracy:
        return self.reference.accuracy(self.evaluator.outputs(plan, narrowings, self.feeds))


@dataclass
class Explorer:
    """`probe` has a few of the calibration's feeds, and `test` those that it never saw. `plan` is the float32 one."""

    search: TypeSearch
    plan: PlanContents
    calibrations: Mapping[str, InputScales]
    pinned: Mapping[str, DType]
    probe: Judge
    test: Judge
    bounds: Bounds
    progress: Callable[[str], None]

    def __post_init__(self) -> None:
        self.verified: dict[Types, Accuracy] = {}

    def narrowings(self, types: Types) -> Narrowings:
        chosen = {name: dtype for group, dtype in zip(self.search.groups, types, strict=True) for name in group.names}
        return self._narrowings({**chosen, **self.pinned})

    def _narrowings(self, types: Mapping[str, DType]) -> Narrowings:
        return {name: Narrowing(dtype, self.calibrations[name]) for name, dtype in types.items() if dtype != FLOAT32}

    def run(self, deadline: float) -> Types:
        """The fastest types that passed, or else float32 for all."""
        errors = {dtype: self._measure_type(dtype) for dtype in NARROW_TYPES}
        fastest = self.search.fastest
        if self._passes(fastest):
            return fastest
        bound = self.bounds.max_error or self.verified[fastest].worst.value / 2
        measuring_deadline = budget.layer_errors_deadline(deadline)
        for dtype in NARROW_TYPES:
            if errors[dtype] > _NOTABLE_ERROR * bound:
                self._measure_groups(dtype, measuring_deadline)
        return self._close_in(fastest, deadline)

    def trade_offs(self) -> tuple[TradeOff, ...]:
        search, path = self.search, self.search.greedy_path(self.search.plain)
        spread = dict.fromkeys(path[place] for place in np.linspace(0, len(path) - 1, _MOST_POINTS, dtype=int))
        points = [(types, math.sqrt(search.variance(types)), False) for types in spread]
        points += [(types, accuracy.worst.value, True) for types, accuracy in self.verified.items()]
        return tuple(
            TradeOff(rounded(search.time_ms(types)) or 0, rounded(error) or 0, is_verified)
            for types, error, is_verified in points
        )

    def _measure_type(self, dtype: DType) -> float:
        """The error with all the groups that gain from a type in it. Each is taken to have an equal share for now."""
        self.progress(f"measuring the error of {dtype.name}")
        groups = [group for group in self.search.groups if dtype in group.times_ms]
        error = self._probed([name for group in groups for name in group.names], dtype) if groups else 0
        for group in groups:
            group.variances[dtype] = error**2 / len(groups)
        return error

    def _measure_groups(self, dtype: DType, deadline: float) -> None:
        """Narrow each group alone, those that save the most first."""
        groups = [group for group in self.search.groups if dtype in group.times_ms]
        groups.sort(key=lambda group: group.times_ms[dtype] - group.times_ms[FLOAT32])
        for done, group in enumerate(groups):
            if budget.is_past(deadline):
                break
            self.progress(f"measuring the error of {dtype.name}, {done} of {len(groups)}")
            group.variances[dtype] = self._probed(group.names, dtype) ** 2

    def _probed(self, names: Sequence[str], dtype: DType) -> float:
        error = self.probe.accuracy(self.plan, self._narrowings(dict.fromkeys(names, dtype))).worst.value
        _log.info("%d layers from %r on have an error of %.2g in %s", len(names), names[0], error, dtype)
        return error

    def _passes(self, types: Types) -> bool:
        if types not in self.verified:
            self.progress("verifying the error")
            accuracy = self.verified[types] = self.test.accuracy(self.plan, self.narrowings(types))
            predicted = math.sqrt(self.search.variance(types))
            _log.info(
                "%.4g ms and an error of %.3g were predicted: %s", self.search.time_ms(types), predicted, accuracy
            )
        return self.bounds.allow(self.verified[types])

    def _close_in(self, failed: Types, deadline: float) -> Types:
        """Search within an allowance of predicted variance, verify, and move the allowance by what that showed."""
        search = self.search
        best = search.plain
        low, high = 0.0, search.variance(failed)
        allowance = (_AIM * self.bounds.max_error) ** 2 if self.bounds.max_error else high
        for tries in range(_MOST_TRIES):
            if budget.is_past(deadline) and (low or tries >= _FEWEST_TRIES):
                break
            if allowance >= high:
                allowance = math.sqrt(low * high) if low else high / 4
            types = search.fastest_within(allowance)
            if search.time_ms(types) > (1 - _LEAST_GAIN) * search.time_ms(best):
                break
            if self._passes(types):
                best, low = types, search.variance(types)
            else:
                high = search.variance(types)
            strain = self.bounds.strain(self.verified[types])
            aim = _AIM if low else _AIM * _RETREAT**tries
            allowance = search.variance(types) * (aim / strain) ** 2 if strain else high
        return best
