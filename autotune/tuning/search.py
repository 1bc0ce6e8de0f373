"""The search over one problem's algorithms, blockings and thread counts."""

import functools
import statistics
from collections import defaultdict
from collections.abc import Hashable

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution

from autotune.errors import AutotuneError
from autotune.kernels.algorithm import Schedule
from autotune.machine import Machine
from autotune.predict.space import Space
from autotune.problem import Config, Problem, Trial
from autotune.tuning.candidates import Candidate
from autotune.tuning.cost_model import TREES, CostModel, Described
from autotune.tuning.objective import Objective, steady

_ASKS_PER_PICK = 3  # of Optuna's proposals, the cost model lets one in this many through


class Search:
    def __init__(self, problem: Problem, space: Space, machine: Machine, objective: Objective, seed: int) -> None:
        self.problem, self._space, self._machine, self.objective = problem, space, machine, objective
        self.algorithms = space.algorithms_for(problem)
        self._random = np.random.default_rng(seed)
        self._tried: dict[Hashable, tuple[Candidate, Trial]] = {}
        self._faulty: set[Schedule] = set()
        self._drifts: dict[int, list[float]] = defaultdict(list)
        self._asked: dict[Hashable, optuna.Trial] = {}
        self._untold: list[tuple[Config, Trial]] = []

    def record(self, candidate: Candidate, trial: Trial) -> None:
        """Also for rows of earlier runs. Those outside this run's space are ignored."""
        config = candidate.config
        if trial.status != "ok":
            self._faulty.add(candidate.schedule)
        if config.algorithm not in self.algorithms or config.threads > self._space.thread_counts[-1]:
            return
        if config.algorithm in self._space.overridden:
            if candidate.key not in self._pool:
                return
            candidate = self._pool[candidate.key]
        self._tried[candidate.key] = candidate, trial
        if trial.status == "ok":
            self._drifts[config.threads].append(trial.drift)
        if asked := self._asked.pop(candidate.key, None):
            self._tell(asked, trial)
        elif trial.status == "ok":
            self._untold.append((candidate.config, trial))

    def ranking(self) -> list[tuple[Candidate, Trial]]:
        """What ran right, best first."""
        return sorted((row for row in self._tried.values() if row[1].status == "ok"), key=lambda row: self.cost(row[1]))

    def cost(self, trial: Trial) -> float:
        return float(self.objective(*self.figures(trial)))

    def figures(self, trial: Trial) -> tuple[float, float]:
        """Trials at one thread count compare through their references. Across counts, their usual drift decides."""
        drift, (time_ms, energy_mj) = statistics.median(self._drifts[trial.config.threads] or [1.0]), steady(trial)
        return time_ms * drift, energy_mj * drift

    def leader(self, threads: int) -> tuple[Candidate, Trial] | None:
        return next((row for row in self.ranking() if row[0].config.threads == threads), None)

    def has_failed(self, config: Config) -> bool:
        """Whether its code is on record as faulty, at any thread count."""
        candidate = self._settle(config)
        return candidate is None or candidate.schedule in self._faulty

    def guess(self, threads: int) -> Candidate:
        """For when nothing has been timed: the best by estimate that is not known to fail."""
        sound = [c for c in self.openers(threads) if c.schedule not in self._faulty]
        sound = sound or [c for c in self._pool.values() if c.schedule not in self._faulty]
        if not sound:
            raise AutotuneError(
                f"every candidate for {self.problem.shape_text} failed, as the database's status and detail show: "
                "allow more algorithms or a wider search space"
            )
        return min(sound, key=lambda candidate: candidate.estimate_ms)

    def openers(self, threads: int) -> list[Candidate]:
        """A sound first candidate for each algorithm."""
        found = []
        for name in self.algorithms:
            if name in self._space.overridden:
                pool = (c for c in self._pool.values() if (c.config.algorithm, c.config.threads) == (name, threads))
                found.append(min(pool, key=lambda candidate: candidate.estimate_ms, default=None))
            else:
                found.append(self._settle(next(self._space.configs(self.problem, name, threads))))
        if not any(found):
            raise AutotuneError(
                f"no combination in the search space is legal for {self.problem.shape_text}: add smaller tiles"
            )
        return [candidate for candidate in found if candidate]

    def untried_openers(self, threads: int) -> list[Candidate]:
        return [candidate for candidate in self.openers(threads) if candidate.key not in self._tried]

    def propose(self, count: int, model: CostModel) -> list[Candidate]:
        """Up to `count` candidates that have not been tried. None at all means that the space is exhausted."""
        pool = list(self._pool.values())
        predicted = model.predict(self._described)
        costs = np.log(self.objective(predicted[..., 0], predicted[..., 1]))
        untried = np.array([candidate.key not in self._tried for candidate in pool])
        picks: list[Candidate] = []

        def pick(among: np.ndarray, scores: np.ndarray) -> None:
            if (options := np.flatnonzero(untried & among)).size:
                index = options[scores[options].argmin()]
                untried[index] = False
                picks.append(pool[index])

        hopeful = costs.mean(axis=0) - costs.std(axis=0)
        if untried.any():
            asked = dict(filter(None, (self._ask() for _ in range(count // 3 * _ASKS_PER_PICK))))
            proposed = np.array([candidate.key in asked for candidate in pool])
            for _ in range(count // 3):
                pick(proposed, hopeful)
            self._asked = {candidate.key: asked.pop(candidate.key) for candidate in picks}
            for unwanted in asked.values():
                self._tell(unwanted, None)
        # One turn goes to another algorithm, so that a poor first candidate does not rule it out for good.
        if count > 3:
            name = self.algorithms[self._random.integers(len(self.algorithms))]
            pick(np.array([candidate.config.algorithm == name for candidate in pool]), hopeful)
        # Each of the rest is the favourite of a few trees, which spreads them over what may be best.
        for _ in range(count - len(picks)):
            opinion = costs[self._random.choice(TREES, 3, replace=False)].mean(axis=0)
            pick(untried, opinion + self._random.normal(0, 0.01, len(pool)))
        return picks

    def _settle(self, config: Config) -> Candidate | None:
        return Candidate.settle(self.problem, config, self._space.target, self._machine)

    @functools.cached_property
    def _pool(self) -> dict[Hashable, Candidate]:
        """The whole legal space."""
        pool: dict[Hashable, Candidate] = {}
        for name in self.algorithms:
            for threads in self._space.thread_counts:
                for candidate in filter(None, map(self._settle, self._space.configs(self.problem, name, threads))):
                    pool.setdefault(candidate.key, candidate)
        return pool

    @functools.cached_property
    def _described(self) -> Described:
        return Described.of(list(self._pool.values()))

    @functools.cached_property
    def _study(self) -> optuna.Study:
        seed = int(self._random.integers(2**31))
        return optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=4, seed=seed))

    def _choices(self, algorithm: str) -> dict[str, tuple[int | str, ...]]:
        knobs = {f"{algorithm}.{knob}": values for knob, values in self._space.knobs(self.problem, algorithm).items()}
        return {"algorithm": tuple(self.algorithms), "threads": self._space.thread_counts, **knobs}

    def _ask(self) -> tuple[Hashable, optuna.Trial] | None:
        while self._untold:
            self._add(*self._untold.pop())
        trial = self._study.ask()
        algorithm = str(trial.suggest_categorical("algorithm", self.algorithms))
        params = {name: trial.suggest_categorical(name, values) for name, values in self._choices(algorithm).items()}
        knobs = {name.partition(".")[2]: value for name, value in params.items() if "." in name}
        if candidate := self._settle(Config.of(algorithm, knobs, int(params["threads"]))):  # type: ignore[arg-type]
            return candidate.key, trial
        self._tell(trial, None)
        return None

    def _tell(self, asked: optuna.Trial, trial: Trial | None) -> None:
        if trial and trial.status == "ok":
            self._study.tell(asked, self.cost(trial))
        else:
            self._study.tell(asked, state=optuna.trial.TrialState.FAIL)

    def _add(self, config: Config, trial: Trial) -> None:
        """Tell Optuna of a trial that it did not ask for, as far as its values are in the space."""
        given = {f"{config.algorithm}.{knob}": value for knob, value in config.knobs}
        given |= {"algorithm": config.algorithm, "threads": config.threads}
        choices = {
            name: values for name, values in self._choices(config.algorithm).items() if given.get(name) in values
        }
        spread: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(values) for name, values in choices.items()
        }
        params = {name: given[name] for name in choices}
        self._study.add_trial(optuna.trial.create_trial(params=params, distributions=spread, value=self.cost(trial)))
