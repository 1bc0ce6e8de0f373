"""The cost model: a few small neural networks that each learn how far off the estimate is.

Their mean is the prediction, and their disagreement is part of its standard deviation.
All times are natural logarithms of ms.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from autotune.costmodel.analytic import Column
from autotune.costmodel.features import Features
from autotune.costmodel.hardware import Hardware

Matrix: TypeAlias = NDArray[np.float32]

_STRANGENESS = 2  # times the standard deviation, on a CPU or at a thread count that training did not have
# No trained model comes near these two, and with them no file can overflow a figure.
_MOST_ACTIVATION = 1e3
_MOST_RATIO = 5
_ANALYTIC_STDDEV = 0.3  # assumed for the bare estimate: wide, so that the tuner trusts measurements over it
_STDDEVS_IN_95_PERCENT = 1.96


@dataclass(frozen=True)
class Card:
    """What a model was trained on."""

    cpus: tuple[str, ...]  # each as `cpu_label` gives it
    most_threads: int
    rows: int
    shapes: tuple[str, ...]
    signature: str  # of the features, search spaces and generators at the time
    domains: tuple[str, ...]  # each as `domain_of` gives it


class Prediction(NamedTuple):
    mean: Column
    stddev: Column  # beside the other candidates of the same problem
    basis: Matrix  # [candidate][...]: the scaled features, then what one network's last layer sees

    def followed_by(self, more: "Prediction") -> "Prediction":
        basis = np.concatenate([self.basis, more.basis])
        return Prediction(np.append(self.mean, more.mean), np.append(self.stddev, more.stddev), basis)


@dataclass(frozen=True, eq=False)
class CostModel:
    card: Card
    features: tuple[str, ...]
    ranges: Matrix  # [least, most, centre, scale][feature]. Beyond its range in training, a feature counts as the end
    weights: Sequence[Matrix]  # for each layer, [network][input][output]
    biases: Sequence[Matrix]  # for each layer, [network][1][output]
    least_stddev: float  # what is left where the networks agree
    level_stddev: float  # of the error that all of a problem's candidates share

    def predict(self, features: Features) -> Prediction:
        """Predict each candidate's time. Outside the model's domains, that is the analytic estimate."""
        if features.domain not in self.card.domains:
            count = len(features.log_estimates)
            basis = np.zeros((count, len(self.features) + self.weights[-1].shape[1]), np.float32)
            return Prediction(features.log_estimates, np.full(count, _ANALYTIC_STDDEV), basis)
        inputs = self.scaled(features)
        ratios, hidden = self.opinions(inputs)
        stddev = np.sqrt(ratios.var(axis=0) + self.least_stddev**2)
        return Prediction(features.log_estimates + ratios.mean(axis=0), stddev, np.hstack([inputs, hidden[0]]))

    def opinions(self, inputs: Matrix) -> tuple[NDArray[np.float64], Matrix]:
        """`[network][candidate]`: the time over the estimate, and what the last layer saw."""
        values = inputs
        for weights, biases in zip(self.weights[:-1], self.biases, strict=False):
            values = np.clip(values @ weights + biases, 0, _MOST_ACTIVATION)
        ratios = (values @ self.weights[-1] + self.biases[-1])[..., 0].astype(np.float64)
        return np.clip(ratios, -_MOST_RATIO, _MOST_RATIO), values

    def doubts(self, prediction: Prediction, hardware: Hardware, threads: int) -> tuple[Column, float]:
        """The standard deviations: each candidate's own, and the one that they share, on this machine."""
        factor = 1 if self.knows(hardware, threads) else _STRANGENESS
        return factor * prediction.stddev, factor * self.level_stddev

    def interval(self, prediction: Prediction, hardware: Hardware, threads: int) -> Column:
        """Half the width of each time's 95% interval."""
        return np.asarray(_STDDEVS_IN_95_PERCENT * np.hypot(*self.doubts(prediction, hardware, threads)))

    def scaled(self, features: Features) -> Matrix:
        """The networks' inputs: the features that the model reads, clipped and standardised."""
        values = features.values
        least, most, centre, scale = self.ranges
        if features.names != self.features:
            values = values[:, [features.names.index(name) for name in self.features]]
        return np.asarray((np.clip(values, least, most) - centre) / scale)

    def knows(self, hardware: Hardware, threads: int) -> bool:
        """Whether it was trained on this kind of CPU, and on as many threads."""
        return cpu_label(hardware) in self.card.cpus and threads <= self.card.most_threads


def cpu_label(hardware: Hardware) -> str:
    return f"{hardware.machine.microarchitecture} {hardware.machine.isa}"
