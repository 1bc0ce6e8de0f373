"""How much accuracy a user will give up."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from autotune.datasets.feeds import Dataset
from autotune.datasets.labels import Labels
from autotune.datasets.truth import Truth, class_count
from autotune.errors import AutotuneError
from autotune.plan.precision import Accuracy

# Given the model's outputs and the place of their feed among the inputs: a score, or one for each sample in the feed.
# Higher is better, and a NaN leaves its sample out.
Metric = Callable[[list[Any], int], float | Sequence[float]]

_MOST_HIGH = 1.1  # the top of an error's interval, over the bound
_POINTS = 100
_LEAST_SKILL = 0.1  # of the way from chance to a perfect score


@dataclass(frozen=True)
class Bounds:
    max_error: float | None = None
    max_drop: float | None = None

    def __post_init__(self) -> None:
        if self.max_error is not None and not (_is_number(self.max_error) and 0 < self.max_error < 1):
            raise AutotuneError(
                f"--max-error must be a share above 0 and below 1, such as 0.03 for 3%, not {self.max_error!r}"
            )
        if self.max_drop is not None and not (_is_number(self.max_drop) and 0 <= self.max_drop < math.inf):
            raise AutotuneError(f"--max-drop must be a number of points, at least 0, not {self.max_drop!r}")
        for name, bound in vars(self).items():  # a NumPy number could not be saved
            object.__setattr__(self, name, None if bound is None else float(bound))

    def __bool__(self) -> bool:
        return self.max_error is not None or self.max_drop is not None

    def strain(self, accuracy: Accuracy) -> float:
        """How much of `max_error` is used up, where above 1 is too much."""
        errors = (max(error.value, error.high / _MOST_HIGH) for error in accuracy.errors.values())
        return max(errors, default=0) / self.max_error if self.max_error else 0

    def allow(self, accuracy: Accuracy) -> bool:
        drops_too_far = self.max_drop is not None and accuracy.drop is not None and accuracy.drop.value > self.max_drop
        return self.strain(accuracy) <= 1 and not drops_too_far


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


class TopOne:
    """A `Metric`: 100 points for a sample whose highest score is its true class's."""

    def __init__(self, dataset: Dataset, truth: str, labels: str | None, meaning: str | None) -> None:
        self._dataset = dataset
        self._labels = None if labels is None else Labels(labels)
        self._truth = Truth(truth, dataset.found, self._labels, meaning)
        self._classes: dict[Any, int] | None = None
        self._chance = 0.0

    def check_baseline(self, score: float) -> None:
        """Refuse a float32 score near chance, from which no plan could drop."""
        if score < self._chance + _LEAST_SKILL * (_POINTS - self._chance):
            raise AutotuneError(
                f"top-1 is only {score:g}% even in float32, so no drop would show: check --preset, --truth and --labels"
            )

    def __call__(self, outputs: list[Any], place: int) -> Sequence[float]:
        [values] = self._dataset.samples.feeds[place].values()
        scores = next((output for output in outputs if class_count(output, len(values))), None)
        if scores is None:
            raise AutotuneError("--truth needs a classifier, but no output is a row of scores for each sample")
        scores = scores.reshape(len(values), -1)
        if self._classes is None:
            if self._labels:
                self._labels.check(scores.shape[1])
            self._classes = self._truth.classes(scores.shape[1])
            self._chance = _POINTS / scores.shape[1]
        return [
            _POINTS * float(self._classes[sample] == np.argmax(row)) if sample in self._classes else math.nan
            for sample, row in zip(self._dataset.sources[place], scores, strict=False)
        ]
