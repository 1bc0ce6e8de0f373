"""How far some outputs are from float32's, with intervals, since samples are few."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from autotune.core.arrays import Array
from autotune.core.rows import rounded
from autotune.errors import AutotuneError
from autotune.plan.precision import Accuracy, Interval
from autotune.tuning.measure.intervals import half_width
from autotune.tuning.precision.bounds import Metric

NamedOutputs = Mapping[str, Any]

_WORST = 1e9  # stands for the error of outputs that cannot be compared, as when their shapes differ


class Float32Outputs:
    """The float32 outputs for the feeds at some `places`, to judge others by."""

    def __init__(self, outputs: Iterable[NamedOutputs], places: Sequence[int], metric: Metric | None = None) -> None:
        self._outputs = list(outputs)
        self._places = places
        self._metric = metric
        self._signal: dict[str, list[float]] = {name: [] for name in self._outputs[0]}
        for place, each in zip(places, self._outputs, strict=True):
            for name, values in each.items():
                self._signal[name].append(energy := _energy(values))
                if not math.isfinite(energy):
                    raise AutotuneError(
                        f"output {name!r} is not finite for sample {place + 1} even in float32, so it has no error: "
                        "leave that sample out"
                    )
        self._scores = np.concatenate(list(map(self._score, self._outputs, places)))
        scored = self._scores[np.isfinite(self._scores)]
        if metric and (len(scored) < 2 or not scored.any()):
            fault = "score 0 even in float32" if len(scored) > 1 else "have too few scores"
            raise AutotuneError(
                f"the held-out samples {fault}, so no drop would show: check how they are prepared and labelled"
            )
        self.mean_score = rounded(float(scored.mean()), 4) if metric else None

    def accuracy(self, outputs: Iterable[NamedOutputs]) -> Accuracy:
        """Of the outputs for the same feeds."""
        noise: dict[str, list[float]] = {name: [] for name in self._outputs[0]}
        scores = []
        for place, found, expected in zip(self._places, outputs, self._outputs, strict=True):
            for name, values in expected.items():
                noise[name].append(_squared_distance(found[name], values))
            scores.append(self._score(found, place))
        errors = {name: _relative_rms(np.array(noise[name]), np.array(self._signal[name])) for name in noise}
        drop = _drop(self._scores, np.concatenate(scores)) if self._metric else None
        return Accuracy(len(self._places), errors, drop, self.mean_score)

    def _score(self, outputs: NamedOutputs, place: int) -> Array:
        if self._metric is None:
            return np.empty(0)
        score = self._metric(copy.deepcopy(list(outputs.values())), place)
        if np.asarray(score).dtype.kind not in "biuf":
            raise AutotuneError(
                f"the metric must return a number, or one for each sample, not a {type(score).__name__}"
            )
        return np.ravel(score).astype(np.float64)


def _is_numeric(values: object) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind not in "OSU"


def _energy(values: Any) -> float:
    if isinstance(values, list):
        return sum(map(_energy, values))
    return float(np.square(values.astype(np.float64)).sum()) if _is_numeric(values) else 0


def _squared_distance(found: Any, expected: Any) -> float:
    if isinstance(expected, list):
        return sum(map(_squared_distance, found, expected)) if len(found) == len(expected) else math.inf
    if _is_numeric(expected) and found.shape == expected.shape:
        return _energy(found.astype(np.float64) - expected.astype(np.float64))
    return 0 if np.array_equal(found, expected) else math.inf


def _relative_rms(noise: Array, signal: Array) -> Interval:
    """From each feed's sums of squares. The interval is that of a ratio of means, by the delta method."""
    if not noise.any():
        return Interval(0, 0, 0)
    if not np.isfinite(noise).all() or not signal.any():
        return Interval(_WORST, _WORST, _WORST)
    ratio = noise.sum() / signal.sum()
    reach = half_width((noise - ratio * signal) / signal.mean()) if len(noise) > 1 else 0
    return _interval(*(min(math.sqrt(max(square, 0)), _WORST) for square in (ratio, ratio - reach, ratio + reach)))


def _drop(expected: Array, found: Array) -> Interval:
    """The mean loss of score, sample by sample.

    Samples that all agree would give an interval of no width. So, as Agresti and Min do for paired proportions, it is
    worked out as if half a sample more had lost everything, and half a sample had gained as much.
    """
    is_scored = np.isfinite(expected)
    if found.shape != expected.shape or not np.isfinite(found[is_scored]).all():
        return Interval(_WORST, _WORST, _WORST)
    losses = (expected - found)[is_scored]
    doubt = np.abs(expected[is_scored]).max() / math.sqrt(2)
    reach = half_width(np.append(losses, [doubt, -doubt]))
    return _interval(losses.mean(), losses.mean() - reach, losses.mean() + reach)


def _interval(*figures: float) -> Interval:
    return Interval(*(rounded(float(figure), 4) or 0 for figure in figures))
