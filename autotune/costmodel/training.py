"""Fitting a cost model with scikit-learn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import joblib
import numpy as np
from numpy.typing import NDArray
from sklearn.neural_network import MLPRegressor
from threadpoolctl import threadpool_limits

from autotune.costmodel.analytic import Column
from autotune.costmodel.model import Card, CostModel, Matrix, cpu_label
from autotune.costmodel.samples import Sample
from autotune.costmodel.signature import signature
from autotune.errors import AutotuneError
from autotune.system import cores

NETWORKS = 6
FEWEST_ROWS = 50
FEWEST_SHAPES = 2
_LAYERS = 96, 48
_EPOCHS = 60
_BATCH = 128
_MOST_ROWS = 200_000
_PENALTY = 0.02
_GAIN = 5  # targets are scaled up to the size that the networks' starting weights suit
_LEVEL_KEPT = 0.25  # of an error that a whole sample shares. Most of that is the machine's mood at the time
_OUTLIER = 0.12
_LEAST_STDDEV = 0.02


@dataclass(frozen=True)
class _TrainingData:
    inputs: Matrix
    log_estimates: Column
    targets: Column  # measured over estimated, as a logarithm
    groups: NDArray[np.intp]  # each row's sample, in order

    def rows(self, wanted: NDArray[np.bool_]) -> "_TrainingData":
        groups = np.unique(self.groups[wanted], return_inverse=True)[1]
        return _TrainingData(self.inputs[wanted], self.log_estimates[wanted], self.targets[wanted], groups)

    def interest(self, ratios: Column) -> Column:
        """What matters is the order among those that are near the best, or that `ratios` takes to be."""
        starts = np.flatnonzero(np.diff(self.groups, prepend=-1))
        times = self.log_estimates + self.targets, self.log_estimates + ratios
        gaps = np.minimum(*(each - np.minimum.reduceat(each, starts)[self.groups] for each in times))
        return np.asarray(0.1 + np.exp(-gaps / 0.15))

    def split(self, ratios: Column) -> tuple[Column, Column]:
        """The error of `ratios`: the part that each row's sample shares, and the rest."""
        errors = self.targets - ratios
        weights = self.interest(ratios)
        levels = (np.bincount(self.groups, errors * weights) / np.bincount(self.groups, weights))[self.groups]
        return levels, errors - levels


def can_train(samples: Sequence[Sample]) -> bool:
    rows = sum(len(sample.candidates) for sample in samples)
    shapes = {sample.problem.chain for sample in samples}
    return rows >= FEWEST_ROWS and len(shapes) >= FEWEST_SHAPES


def train(samples: Sequence[Sample], seed: int = 0) -> CostModel:
    """Fit a model to samples.

    Each network is kept from a different share of the shapes, and its error on those sets the standard deviations.
    """
    if not can_train(samples):
        raise AutotuneError(
            f"a cost model needs at least {FEWEST_ROWS} current measurements of {FEWEST_SHAPES} shapes: "
            "run tune-network on this database first"
        )
    random = np.random.default_rng(seed)
    samples = [samples[index] for index in random.permutation(len(samples))]
    samples = samples[: np.searchsorted(np.cumsum([len(sample.candidates) for sample in samples]), _MOST_ROWS) + 1]
    values = np.concatenate([sample.features.values for sample in samples])
    ranges = np.stack([values.min(axis=0), values.max(axis=0), values.mean(axis=0), values.std(axis=0) + 0.05])
    blank = CostModel(
        _card(samples),
        samples[0].features.names,
        ranges,
        weights=(),
        biases=(),
        least_stddev=0,
        level_stddev=0,
    )

    estimates = np.concatenate([sample.features.log_estimates for sample in samples])
    sizes = [len(sample.candidates) for sample in samples]
    table = _TrainingData(
        np.concatenate([blank.scaled(sample.features) for sample in samples]),
        estimates,
        np.concatenate([sample.log_times for sample in samples]) - estimates,
        np.repeat(np.arange(len(samples)), sizes),
    )
    shapes = {chain: index for index, chain in enumerate(dict.fromkeys(sample.problem.chain for sample in samples))}
    folds = np.repeat([shapes[sample.problem.chain] % NETWORKS for sample in samples], sizes)
    jobs = (joblib.delayed(_fit)(table.rows(folds != fold), int(random.integers(2**31))) for fold in range(NETWORKS))
    networks = joblib.Parallel(min(NETWORKS, cores.usable_cores()) if len(folds) > 5000 else 1)(jobs)
    arrays = [np.stack(parts).astype(np.float32) for parts in zip(*networks, strict=True)]
    model = replace(blank, weights=arrays[: len(_LAYERS) + 1], biases=[b[:, None] for b in arrays[len(_LAYERS) + 1 :]])

    opinions = model.opinions(table.inputs)[0]
    unseen = opinions[folds, np.arange(len(folds))]
    levels, errors = table.split(unseen)
    near = table.interest(unseen) > 0.5
    least = np.sqrt(max(float(np.mean(np.minimum(errors[near] ** 2, _OUTLIER**2))), _LEAST_STDDEV**2))
    return replace(
        model, least_stddev=float(least), level_stddev=max(float(np.sqrt(np.mean(levels**2))), _LEAST_STDDEV)
    )


def _fit(table: _TrainingData, seed: int) -> list[NDArray[np.floating]]:
    """One network's weights and then its biases, averaged over the last epochs, which evens out their jitter."""
    batch = min(_BATCH, max(1, len(table.targets) // 16))
    network = MLPRegressor(
        hidden_layer_sizes=_LAYERS, alpha=_PENALTY, batch_size=batch, learning_rate_init=2e-3, random_state=seed
    )
    middle = float(np.median(table.targets))
    targets = table.targets
    ratios = np.zeros(len(table.targets))
    kept = []
    with threadpool_limits(1):
        for epoch in range(_EPOCHS):
            if epoch >= _EPOCHS // 6:
                ratios = middle + network.predict(table.inputs) / _GAIN
                levels, errors = table.split(ratios)
                targets = ratios + _LEVEL_KEPT * levels + np.clip(errors, -_OUTLIER, _OUTLIER)
            weights = table.interest(ratios).astype(np.float32)
            network.partial_fit(table.inputs, (_GAIN * (targets - middle)).astype(np.float32), sample_weight=weights)
            if epoch >= _EPOCHS * 2 // 3:
                kept.append([array.copy() for array in (*network.coefs_, *network.intercepts_)])
    arrays = [np.mean(parts, axis=0) for parts in zip(*kept, strict=True)]
    for last in len(_LAYERS), -1:
        arrays[last] /= _GAIN
    arrays[-1] += middle
    return arrays


def _card(samples: Sequence[Sample]) -> Card:
    return Card(
        cpus=tuple(sorted({cpu_label(sample.hardware) for sample in samples})),
        most_threads=max(sample.threads for sample in samples),
        rows=sum(len(sample.candidates) for sample in samples),
        shapes=tuple(sorted({sample.problem.shape_text for sample in samples})),
        signature=signature(),
        domains=tuple(sorted({sample.features.domain for sample in samples})),
    )
