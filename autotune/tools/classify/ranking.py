"""A classifier's scores, cut down to what is printed: the top classes, and the rank of the true one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.core.arrays import Array
from autotune.datasets.samples import InputSample
from autotune.errors import warn

_SUM_TOLERANCE = 5e-3  # enough for float16


@dataclass(frozen=True, slots=True)
class Answer:
    sample: InputSample
    classes: list[int]
    scores: list[float]  # as the model gave them
    softmax: list[float]
    true_class: int | None
    true_rank: float  # from 1, and infinite without one


class Ranking:
    """Each sample's top classes, from one output of the model.

    `given` is `--scores`, and `declared` is what the model's last operator shows the scores to be, if anything.
    """

    def __init__(
        self, output: str, classes: int, top: int, given: str, declared: str | None, truth: Mapping[InputSample, int]
    ) -> None:
        self.output = output
        self.classes = classes
        self.answers: list[Answer] = []
        self._top = top
        self._given = given
        self._declared = declared
        self._truth = truth
        self._are_fractions = True
        self._sum_to_one = True
        self._not_numbers: list[str] = []

    def add(self, samples: Sequence[InputSample], output: Array) -> None:
        for sample, row in zip(samples, output.reshape(-1, self.classes).astype(np.float64), strict=False):
            order = np.argsort(-row, kind="stable")
            true = self._truth.get(sample)
            top = order[: self._top]
            rank = math.inf
            if math.isfinite(row.max()):
                self._are_fractions &= bool(row.min() >= 0 and row.max() <= 1 + _SUM_TOLERANCE)
                self._sum_to_one &= bool(abs(row.sum() - 1) <= _SUM_TOLERANCE)
                powers = np.exp(row - row.max())
                softmax = powers[top] / powers.sum()
                rank = rank if true is None else int(np.argmax(order == true)) + 1
            else:
                self._not_numbers.append(sample.name)
                softmax = np.full(len(top), np.nan)
            self.answers.append(Answer(sample, top.tolist(), row[top].tolist(), softmax.tolist(), true, rank))

    @property
    def kind(self) -> str | None:
        """Either "logits" or "probabilities", or None if the scores may be both. All samples' scores count."""
        if self._given != "auto":
            return self._given
        if self._declared == "probabilities" or (self._are_fractions and self._sum_to_one):
            return "probabilities"
        return self._declared if self._are_fractions else "logits"

    def probabilities(self, answer: Answer) -> Sequence[float | None]:
        """The probabilities of the answer's top classes, which are unknown unless `kind` is known."""
        if self.kind is None:
            return [None] * len(answer.classes)
        return answer.softmax if self.kind == "logits" else answer.scores

    @property
    def labelled(self) -> int:
        return sum(answer.true_class is not None for answer in self.answers)

    def right(self, within: int) -> int:
        return sum(answer.true_rank <= within for answer in self.answers)

    def warn_of_bad_scores(self) -> None:
        if self._not_numbers:
            warn(
                f"some samples have scores that are not finite, so their classes mean nothing and count as wrong: "
                f"{len(self._not_numbers)}, such as {self._not_numbers[0]!r}"
            )
