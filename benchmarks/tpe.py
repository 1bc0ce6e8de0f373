"""Optuna's TPE over one problem's knobs. It is the baseline that the tuner's search is replayed against."""

from collections.abc import Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution

from autotune.core.problem import Config, SizedProblem
from autotune.costmodel.space import KnobValues, Space
from autotune.tuning.precision.choices import quiet_study


class Proposals:
    def __init__(self, problem: SizedProblem, space: Space, algorithms: Sequence[str], seed: int) -> None:
        shared: KnobValues = {"algorithm": tuple(algorithms), "threads": space.thread_counts}
        self._algorithms = tuple(algorithms)
        self._choices: dict[str, KnobValues] = {
            name: {**shared, **{f"{name}.{knob}": values for knob, values in space.knobs(problem, name).items()}}
            for name in algorithms
        }
        self._study = quiet_study(optuna.samplers.TPESampler(seed=seed))

    def ask(self) -> Config:
        """Propose a configuration, which may be illegal or measured already."""
        trial = self._study.ask()
        algorithm = str(trial.suggest_categorical("algorithm", self._algorithms))
        params = {name: trial.suggest_categorical(name, values) for name, values in self._choices[algorithm].items()}
        self._study.tell(trial, state=optuna.trial.TrialState.FAIL)  # which the sampler ignores
        knobs = {name.partition(".")[2]: value for name, value in params.items() if "." in name}
        return Config.of(algorithm, knobs, int(params["threads"]))  # type: ignore[arg-type]

    def tell(self, config: Config, cost: float) -> None:
        """Report a measured cost, for those of the configuration's values that are in the space."""
        if config.algorithm not in self._choices:
            return
        given = {f"{config.algorithm}.{knob}": value for knob, value in config.knobs}
        given |= {"algorithm": config.algorithm, "threads": config.threads}
        spread: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(values)
            for name, values in self._choices[config.algorithm].items()
            if given.get(name) in values
        }
        params = {name: given[name] for name in spread}
        self._study.add_trial(optuna.trial.create_trial(params=params, distributions=spread, value=cost))
