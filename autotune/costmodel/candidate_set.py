"""One problem's candidates with their predictions. A space has thousands, so they are listed only as needed."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from autotune.core.problem import Config, SizedProblem
from autotune.costmodel.analytic import Column
from autotune.costmodel.candidates import Candidate
from autotune.costmodel.features import domain_of, features
from autotune.costmodel.hardware import Hardware
from autotune.costmodel.model import CostModel, Prediction
from autotune.costmodel.space import Space, own_config
from autotune.kernels.registry import ALGORITHMS

_MOST_SWEEPS = 4
_UNBLOCKED = 512  # the size that a knob's 0 counts as, in the distance between two values
# Where the model has not been trained, an algorithm's own blocking stands unless another seems this much quicker.
_BENEFIT_OF_THE_RULE = 0.06
_UNTUNED_HANDICAP = 100.0  # more than any two candidates differ by


class CandidateSet:
    """A candidate is known by its place, which never changes."""

    def __init__(self, problem: SizedProblem, space: Space, hardware: Hardware, model: CostModel) -> None:
        self.problem = problem
        self.space = space
        self._hardware = hardware
        self._model = model
        self.candidates: list[Candidate] = []
        self._by_key: dict[Hashable, int] = {}
        self._by_config: dict[Config, int | None] = {}
        self._families: dict[tuple[str, int], list[int]] = {}
        self._own: list[int] = []
        self._prediction: Prediction | None = None

    def add(self, config: Config) -> int | None:
        """Its place, which it may share with others that come to the same code. None if it is not legal."""
        if config not in self._by_config:
            candidate = Candidate.settle(self.problem, config, self.space.target)
            place = self._by_key.setdefault(candidate.key, len(self.candidates)) if candidate else None
            if candidate and place == len(self.candidates):
                self.candidates.append(candidate)
            self._by_config[config] = place
        return self._by_config[config]

    def add_all(self, configs: Iterable[Config]) -> list[int]:
        return list(dict.fromkeys(place for place in map(self.add, configs) if place is not None))

    def family(self, algorithm: str, threads: int) -> list[int]:
        """All that the space has."""
        if (algorithm, threads) not in self._families:
            self._families[algorithm, threads] = self.add_all(self.space.configs(self.problem, algorithm, threads))
        return self._families[algorithm, threads]

    def add_neighbours(self, place: int) -> None:
        """List the candidates of the space that differ from this one in one knob."""
        self.add_all(self._around(self._on_grid(self.candidates[place].config)))

    def find(self, config: Config) -> int | None:
        """The place of what comes to the same code, if that is listed."""
        candidate = Candidate.settle(self.problem, config, self.space.target)
        return self._by_key.get(candidate.key) if candidate else None

    @property
    def prediction(self) -> Prediction:
        """For all the candidates so far, of which there must be one."""
        old = self._prediction
        new = self.candidates[len(old.mean) if old else 0 :]
        if new:
            parts = self._model.predict(features(new, self._hardware))
            self._prediction = old.followed_by(parts) if old else parts
        assert self._prediction
        return self._prediction

    def untuned_handicaps(self) -> Column:
        """What to add to the logarithms of time, so that a candidate that needs a tuning comes last."""
        configs = (candidate.config for candidate in self.candidates)
        suits = [ALGORITHMS[each.algorithm].suits_untuned(self.problem, each.params) for each in configs]
        return np.where(suits, 0.0, _UNTUNED_HANDICAP)

    def cautious(self) -> Column:
        """Each time as it may well turn out. The best of many bare predictions would be the most mistaken."""
        times = self.prediction.mean + self.prediction.stddev
        times[[place for place in self._own if not self._is_learnt(place)]] -= _BENEFIT_OF_THE_RULE
        return times

    def _is_learnt(self, place: int) -> bool:
        """Whether the model was trained on this candidate's domain, CPU and thread count."""
        threads = self.candidates[place].config.threads
        is_in_domain = domain_of(self.problem, self.space.target) in self._model.card.domains
        return is_in_domain and self._model.knows(self._hardware, threads)

    def climb(self, families: Sequence[tuple[str, int]], scores: Callable[[], Column]) -> None:
        """List a low-scoring candidate of each algorithm and thread count, by changing one knob at a time.

        That takes some dozens of predictions, where the whole family would take hundreds.
        """
        current = {}
        for algorithm, threads in families:
            if algorithm in self.space.overridden:
                self.family(algorithm, threads)
            else:
                default = own_config(self.problem, algorithm, threads, self.space.target)
                self._own += self.add_all([default])
                current[algorithm, threads] = self._on_grid(default)
        for _ in range(_MOST_SWEEPS):
            options = {
                family: [(place, near) for near in self._around(config) if (place := self.add(near)) is not None]
                for family, config in current.items()
            }
            if not any(options.values()):
                return
            known = scores()
            best = {
                family: min(found, key=lambda pair: known[pair[0]])[1] for family, found in options.items() if found
            }
            current = {family: config for family, config in best.items() if config != current[family]}

    def _around(self, config: Config) -> Iterator[Config]:
        """Itself first, so that it wins a tie."""
        yield config
        values = self.space.values[config.algorithm]
        for index, (knob, now) in enumerate(config.knobs):
            before = config.knobs[:index]
            after = config.knobs[index + 1 :]
            for value in values[knob]:
                if value != now:
                    yield Config(config.algorithm, (*before, (knob, value), *after), config.threads)

    def _on_grid(self, config: Config) -> Config:
        """A default's sizes are worked out from the shape, and need not be among the space's values."""

        def distance(value: int | str, wanted: int | str) -> float:
            if isinstance(value, str) or isinstance(wanted, str):
                return value != wanted
            return abs(math.log((value or _UNBLOCKED) / (wanted or _UNBLOCKED)))

        values = self.space.values[config.algorithm]
        knobs = ((knob, min(values[knob], key=lambda value: distance(value, wanted))) for knob, wanted in config.knobs)
        return replace(config, knobs=tuple(knobs))
