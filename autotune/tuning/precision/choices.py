"""Each group of layers' time and error in each type, and the search for the fastest assignment within an error.

The errors of different layers are nearly independent, so their squares add up, as their times do.
"""

import math
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution

from autotune.core.dtypes import DTYPES, FLOAT32, DType
from autotune.graph.ops import Conv
from autotune.graph.values import Tensor
from autotune.tuning.network import TracedNetwork

_LEAST_GAIN = 0.02  # of a narrower type over the wider ones. Less may be noise, and is not worth any error
_TRIALS = 100
_MOST_SECONDS = 2


@dataclass
class TypeGroup:
    """Layers that take one type: they read one tensor, or could run fused. `times_ms` has the types worth having."""

    names: tuple[str, ...]
    times_ms: dict[DType, float] = field(default_factory=dict)  # the most precise first
    variances: dict[DType, float] = field(default_factory=lambda: {FLOAT32: 0.0})  # the square of the error it adds

    def offer(self, dtype: DType, time_ms: float) -> None:
        if time_ms < (1 - _LEAST_GAIN) * min(self.times_ms.values(), default=math.inf):
            self.times_ms[dtype] = time_ms


Types = tuple[DType, ...]  # one for each group


class _Move(NamedTuple):
    """Giving one group another type."""

    place: int
    dtype: DType
    saved_ms: float
    variance: float  # that it adds

    def made(self, types: Types) -> Types:
        return *types[: self.place], self.dtype, *types[self.place + 1 :]


def type_groups(network: TracedNetwork, names: Collection[str]) -> list[TypeGroup]:
    """Of the layers with these names."""
    layers = [layer for graph in network.graphs for layer in graph.layers]
    readers: dict[Tensor, list[Conv]] = {}
    for layer in layers:
        readers.setdefault(layer.sources[0].tensor, []).append(layer)
    groups: dict[Conv, tuple[Conv, ...]] = {layer: (layer,) for layer in layers}
    for linked in *readers.values(), *([layers[place] for place in chain] for chain in network.chains):
        merged = tuple(dict.fromkeys(member for layer in linked for member in groups[layer]))
        groups |= dict.fromkeys(merged, merged)
    named = (tuple(layer.name for layer in group if layer.name in names) for group in dict.fromkeys(groups.values()))
    return [TypeGroup(group) for group in named if group]


class TypeSearch:
    """`other_ms` is the time that no type changes."""

    def __init__(self, groups: Sequence[TypeGroup], other_ms: float, seed: int) -> None:
        self.groups = groups
        self._other_ms = other_ms
        self._seed = seed

    def time_ms(self, types: Types) -> float:
        return self._other_ms + sum(group.times_ms[dtype] for group, dtype in zip(self.groups, types, strict=True))

    def variance(self, types: Types) -> float:
        return sum(group.variances[dtype] for group, dtype in zip(self.groups, types, strict=True))

    @property
    def fastest(self) -> Types:
        return tuple(list(group.times_ms)[-1] for group in self.groups)

    @property
    def plain(self) -> Types:
        return (FLOAT32,) * len(self.groups)

    def greedy_path(self, start: Types, allowance: float = math.inf) -> list[Types]:
        """Each next one has the change that saves the most time for its variance, within an allowance."""
        path = [start]
        while True:
            room = allowance - self.variance(path[-1])
            moves = [move for move in self._moves(path[-1]) if move.saved_ms > 0 and move.variance <= room]
            if not moves:
                return path
            path.append(min(moves, key=lambda move: move.variance / move.saved_ms).made(path[-1]))

    def _moves(self, types: Types) -> Iterator[_Move]:
        for place, (group, now) in enumerate(zip(self.groups, types, strict=True)):
            for dtype, time_ms in group.times_ms.items():
                yield _Move(place, dtype, group.times_ms[now] - time_ms, group.variances[dtype] - group.variances[now])

    def _fitted(self, types: Types, allowance: float) -> Types:
        """Widen the groups that cost the least to, until the allowance holds. Then use up what is left of it."""
        while self.variance(types) > allowance:
            moves = (move for move in self._moves(types) if move.variance < 0)
            types = min(moves, key=lambda move: move.saved_ms / move.variance).made(types)
        return self.greedy_path(types, allowance)[-1]

    def fastest_within(self, allowance: float) -> Types:
        """Optuna's TPE starts from the greedy answer. Each of its proposals is fitted to the allowance."""
        spaces: dict[str, BaseDistribution] = {
            str(place): CategoricalDistribution([dtype.name for dtype in group.times_ms])
            for place, group in enumerate(self.groups)
        }
        study = quiet_study(optuna.samplers.TPESampler(seed=self._seed))
        study.enqueue_trial(
            {key: each.name for key, each in zip(spaces, self._fitted(self.plain, allowance), strict=True)}
        )
        found: list[Types] = []
        stop = time.perf_counter() + _MOST_SECONDS
        while len(found) < _TRIALS and not (found and time.perf_counter() > stop):
            trial = study.ask(spaces)
            found.append(self._fitted(tuple(DTYPES[trial.params[key]] for key in spaces), allowance))
            study.tell(trial, self.time_ms(found[-1]))
        return min(found, key=self.time_ms)


def quiet_study(sampler: optuna.samplers.BaseSampler) -> optuna.Study:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)  # it would log each study
    try:
        return optuna.create_study(sampler=sampler)
    finally:
        optuna.logging.set_verbosity(verbosity)
