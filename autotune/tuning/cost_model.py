"""Predicts a candidate's time and energy from the rows in the database."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from autotune.energy import estimate as energy
from autotune.problem import Trial
from autotune.tuning.candidates import Candidate
from autotune.tuning.objective import steady

TREES = 32
MOST_ROWS = 6000  # the newest, so that training stays a small part of any budget
_FEWEST_ROWS = 16


@dataclass(frozen=True)
class Described:
    """Candidates as the model sees them."""

    features: NDArray[np.float32]
    estimates: NDArray[np.float64]  # [candidate][time, energy]

    @classmethod
    def of(cls, candidates: Sequence[Candidate]) -> Self:
        estimates = [(c.estimate_ms, energy.energy_mj(c.estimate_ms, c.config.threads)) for c in candidates]
        return cls(np.array([c.features for c in candidates], np.float32), np.array(estimates))


class CostModel:
    """A forest learns the logarithm of each measurement over its analytic estimate.

    With few rows it therefore falls back on the estimate, and the trees' disagreement says how unsure it is.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._features: list[NDArray[np.float32]] = []
        self._targets: list[NDArray[np.float64]] = []
        self._trees: list[Any] = []

    def add(self, candidate: Candidate, trial: Trial) -> None:
        if trial.status == "ok":
            described = Described.of([candidate])
            self._features.append(described.features[0])
            self._targets.append(np.log(steady(trial) / described.estimates[0]))

    def train(self) -> None:
        if len(self._targets) >= _FEWEST_ROWS:
            from sklearn.ensemble import ExtraTreesRegressor  # a second that a short budget cannot spare

            forest = ExtraTreesRegressor(TREES, min_samples_leaf=2, max_features=0.5, random_state=self._seed)
            self._trees = forest.fit(self._features[-MOST_ROWS:], self._targets[-MOST_ROWS:]).estimators_

    def predict(self, candidates: Described) -> NDArray[np.float64]:
        """`[tree][candidate][time in ms, energy in mJ]`."""
        if not self._trees:
            return np.tile(candidates.estimates, (TREES, 1, 1))
        ratios = [tree.predict(candidates.features, check_input=False) for tree in self._trees]
        return np.asarray(np.exp(ratios) * candidates.estimates)
