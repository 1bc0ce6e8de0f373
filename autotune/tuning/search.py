"""The search over one problem's algorithms, blockings and thread counts."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from autotune.errors import AutotuneError
from autotune.predict.candidates import Candidate
from autotune.predict.estimate import Column
from autotune.predict.hardware import Hardware
from autotune.predict.model import CostModel
from autotune.predict.pool import Pool
from autotune.predict.space import Space
from autotune.problem import Config, Problem, Trial
from autotune.tuning.belief import Belief, Places, Prior
from autotune.tuning.objective import Objective
from autotune.tuning.record import Record
from autotune.tuning.refinement import Evidence, Refinement

if TYPE_CHECKING:
    from autotune.tuning.proposals import Proposals

_MOST_OBSERVED = 160  # the best so many trials shape the belief
_HOPEFUL = 0.08  # a family is listed whole if its best so far may be within this of the leader
_TRIALS_BEFORE_TPE, _ASKS = 16, 4


@dataclass(frozen=True)
class Setting:
    """What all of a run's searches share."""

    space: Space
    hardware: Hardware
    model: CostModel
    objective: Objective
    seed: int


class Ranked(NamedTuple):
    candidate: Candidate
    log_cost: float
    time_ms: float
    watts: float
    is_measured: bool


class Search:
    def __init__(self, problem: Problem, setting: Setting) -> None:
        self.problem, self._setting, self._space = problem, setting, setting.space
        self.algorithms = setting.space.algorithms_for(problem)
        self.record, self.refinement = Record(), Refinement()
        self._pool = Pool(problem, setting.space, setting.hardware, setting.model)
        self._trials: dict[int, Trial] = {}  # by place in the pool
        self._climbed: set[int] = set()
        self._is_surveyed = False
        self._untold: list[int] = []
        self._believed: tuple[object, Belief] | None = None

    def add(self, candidate: Candidate, trial: Trial) -> None:
        """Also for rows of earlier runs. Those outside this run's space can only serve as references."""
        self.record.add(candidate, trial)
        if (place := self._place(candidate.config)) is not None:
            self._untold += [place] * (trial.status == "ok" and place not in self._trials)
            self._trials[place], self._believed = trial, None

    @property
    def trials(self) -> int:
        return len(self._trials)

    @property
    def is_measured(self) -> bool:
        return bool(self._timed.size)

    def allows(self, config: Config) -> bool:
        """Whether it is within the space, and its code is not on record as faulty."""
        place, values = self._place(config), self._space.values.get(config.algorithm, {})
        if config.algorithm in self._space.overridden and any(
            value not in values[knob] for knob, value in config.knobs
        ):
            return False
        return place is not None and self._pool.candidates[place].schedule not in self.record.faulty

    def ranking(self) -> list[Ranked]:
        """What ran right, best first. If nothing has been timed, only the model's pick."""
        if self.is_measured:
            places, log_times = self._timed, self._settled_times()
            scores = self._log_costs(places, log_times)
        else:
            places = self._untried_sound()
            log_times, scores = self._prior_mean()[places], self._log_costs(places, self._cautious()[places])
        order = np.argsort(scores, kind="stable")[: None if self.is_measured else 1]
        places, log_times = places[order], log_times[order]
        figures = self._log_costs(places, log_times), np.exp(log_times), self._watts(places)
        rows = zip(places, *map(np.ndarray.tolist, figures), strict=True)
        return [Ranked(self._pool.candidates[place], *row, self.is_measured) for place, *row in rows]  # type: ignore[call-arg]

    def appraise(self, config: Config) -> Ranked:
        """Of any legal configuration: measured if it has been, and otherwise predicted."""
        candidate = Candidate.settle(self.problem, config, self._space.target)
        assert candidate
        if found := [row for row in self.ranking() if row.candidate.key == candidate.key]:
            return found[0]
        pool = Pool(self.problem, self._space, self._setting.hardware, self._setting.model)
        pool.add(config)
        log_time = float((pool.prediction.mean + self.refinement.correction(pool.prediction.basis))[0])
        watts = self.record.watts(config.threads)
        return Ranked(candidate, self._setting.objective.log_cost(log_time, watts), math.exp(log_time), watts, False)

    def openers(self, threads: int) -> list[Candidate]:
        """The model's favourite of each algorithm that has had no sound trial at this thread count."""
        done = {self._family(place) for place in self._timed}
        if not (missing := [name for name in self.algorithms if (name, threads) not in done]):
            return []
        self._climb(threads)
        untried = self._untried()
        order = untried[np.argsort(self._cautious()[untried], kind="stable")] if untried.size else untried
        firsts = (next((p for p in order if self._family(p) == (name, threads)), None) for name in missing)
        return [self._pool.candidates[place] for place in firsts if place is not None]

    def lacks(self, algorithm: str) -> bool:
        """Whether the space has no legal combination of its knobs."""
        return not self._pool.family(algorithm, self._space.thread_counts[-1])

    def outlook(self, count: int) -> float:
        """The share of its cost that measuring `count` more candidates is expected to save."""
        self._survey()
        return self._turn(count)[1]

    def propose(self, count: int, everything: bool) -> list[Candidate]:
        """Up to `count` untried candidates. With `everything`, none at all means that the space is exhausted."""
        self._survey()
        for family in self._families(everything or not self.is_measured):
            self._pool.family(*family)
        wants_tpe = count > 1 and len(self._trials) >= _TRIALS_BEFORE_TPE and self.is_measured and not everything
        outsider = self._outsider() if wants_tpe else []
        places = [*dict.fromkeys([*self._turn(count - len(outsider))[0], *outsider])]
        return [self._pool.candidates[place] for place in places]

    def evidence(self) -> Iterator[Evidence]:
        if self.is_measured:
            places, prior = self._timed, self._prior()
            log_times, threads = self._observed(places), prior.threads[places]
            for count in np.unique(threads):
                ours, times = places[threads == count], log_times[threads == count]
                yield Evidence.of(self._pool.prediction, ours, times, prior.doubts, prior.level_doubt)

    def _place(self, config: Config) -> int | None:
        if config.algorithm not in self.algorithms or config.threads > self._space.thread_counts[-1]:
            return None
        if config.algorithm not in self._space.overridden:
            return self._pool.add(config)
        self._pool.family(config.algorithm, config.threads)
        return self._pool.find(config)

    def _family(self, place: int) -> tuple[str, int]:
        config = self._pool.candidates[place].config
        return config.algorithm, config.threads

    @property
    def _timed(self) -> Places:
        candidates, faulty = self._pool.candidates, self.record.faulty
        places = (p for p, trial in self._trials.items() if trial.status == "ok")
        return np.fromiter((p for p in places if not faulty or candidates[p].schedule not in faulty), np.intp)

    def _untried(self) -> Places:
        candidates, faulty = self._pool.candidates, self.record.faulty
        places = (place for place in range(len(candidates)) if place not in self._trials)
        return np.fromiter((p for p in places if not faulty or candidates[p].schedule not in faulty), np.intp)

    def _untried_sound(self) -> Places:
        self._survey()
        if not self._untried().size:
            for family in self._families(everything=True):
                self._pool.family(*family)
        if not self._pool.candidates:
            raise AutotuneError(
                f"no combination in the search space is legal for {self.problem.shape_text}: add smaller tiles"
            )
        if not self._untried().size:
            raise AutotuneError(
                f"every candidate for {self.problem.shape_text} failed, as the database's status and detail show: "
                "allow more algorithms or a wider search space"
            )
        return self._untried()

    def _climb(self, threads: int) -> None:
        if threads not in self._climbed:
            self._climbed.add(threads)
            self._pool.climb([(name, threads) for name in self.algorithms], self._cautious)

    def _survey(self) -> None:
        """List promising candidates at the most threads, and the best of them at each other count."""
        *fewer, most = self._space.thread_counts
        self._climb(most)
        if fewer and self._pool.candidates and not self._is_surveyed:
            self._is_surveyed, best = True, self._pool.candidates[int(self._cautious().argmin())].config
            places = np.array([p for n in (most, *fewer) if (p := self._place(replace(best, threads=n))) is not None])
            self._climb(self._family(places[self._log_costs(places, self._cautious()[places]).argmin()])[1])

    def _families(self, everything: bool) -> list[tuple[str, int]]:
        if everything:
            return [(name, threads) for name in self.algorithms for threads in self._space.thread_counts]
        best, leads = self._leads()
        hopeful = np.flatnonzero(leads + 2 * self._belief().doubts_beside(best) > -_HOPEFUL)
        return list(dict.fromkeys(map(self._family, hopeful.tolist())))

    def _turn(self, count: int) -> tuple[list[int], float]:
        if not (untried := self._untried()).size:
            return [], 0
        if not self.is_measured:
            return untried[np.argsort(self._cautious()[untried], kind="stable")[:count]].tolist(), 1
        picks, gain = self._belief().turn(*self._leads(), untried, count, self._setting.seed)
        return picks, gain * self._setting.objective.time_power

    def _outsider(self) -> list[int]:
        """The most hopeful of a few of TPE's proposals."""
        for place in self._untold:
            if (trial := self._trials[place]).status == "ok":
                cost = self._setting.objective.log_cost(math.log(self.record.time_ms(trial)), trial.watts)
                self._proposals.tell(self._pool.candidates[place].config, cost)
        self._untold = []
        asked = [self._place(self._proposals.ask()) for _ in range(_ASKS)]
        if not (places := np.intersect1d([place for place in asked if place is not None], self._untried())).size:
            return []
        return self._belief().turn(*self._leads(), places.astype(np.intp), 1, self._setting.seed)[0]

    @functools.cached_property
    def _proposals(self) -> "Proposals":
        from autotune.tuning.proposals import Proposals  # Optuna takes longer to load than a short budget can spare

        return Proposals(self.problem, self._space, self.algorithms, self._setting.seed)

    def _leads(self) -> tuple[int, Column]:
        """The best of what was measured, and how far each candidate is ahead of it, as a logarithm of time."""
        timed, costs = self._timed, self._log_costs(np.arange(len(self._pool.candidates)), self._belief().mean)
        best = int(timed[costs[timed].argmin()])
        return best, (costs[best] - costs) / self._setting.objective.time_power

    def _settled_times(self) -> Column:
        """The belief takes the luck out of a measurement, but never overrules one."""
        places = self._timed
        observed, noise = self._observed(places), self._noise(places)
        return np.asarray(np.clip(self._belief().mean[places], observed - noise, observed + noise))

    def _belief(self) -> Belief:
        state = self.refinement, len(self._pool.candidates)
        if not self._believed or self._believed[0] != state:
            places = self._timed
            if len(places) > _MOST_OBSERVED:
                order = np.argsort(self._log_costs(places, self._observed(places)), kind="stable")
                places = places[
                    np.append(order[: _MOST_OBSERVED - 32], order[_MOST_OBSERVED - 32 :][:: len(order) // 32])
                ]
            self._believed = state, Belief(self._prior(), places, self._observed(places), self._noise(places))
        return self._believed[1]

    def _prior(self) -> Prior:
        prediction, model, configs = self._pool.prediction, self._setting.model, self._configs()
        doubts, level = model.doubts(prediction, self._setting.hardware, self._space.thread_counts[-1])
        algorithms = np.array([self.algorithms.index(config.algorithm) for config in configs])
        features, threads = prediction.basis[:, : len(model.features)], np.array([c.threads for c in configs])
        return Prior(self._prior_mean(), doubts, level, features, algorithms, threads)

    def _configs(self) -> Sequence[Config]:
        return [candidate.config for candidate in self._pool.candidates]

    def _prior_mean(self) -> Column:
        return self._pool.prediction.mean + self.refinement.correction(self._pool.prediction.basis)

    def _cautious(self) -> Column:
        return self._pool.cautious() + self.refinement.correction(self._pool.prediction.basis)

    def _observed(self, places: Places) -> Column:
        return np.log([self.record.time_ms(self._trials[place]) for place in places])

    def _noise(self, places: Places) -> Column:
        return np.asarray(0.008 + 0.03 / np.sqrt([max(1, self._trials[place].samples) for place in places]))

    def _watts(self, places: Places) -> Column:
        trials, candidates, usual = self._trials, self._pool.candidates, functools.cache(self.record.watts)
        return np.array(
            [
                trials[p].watts if p in trials and trials[p].status == "ok" else usual(candidates[p].config.threads)
                for p in places
            ]
        )

    def _log_costs(self, places: Places, log_times: Column) -> Column:
        objective = self._setting.objective
        return np.asarray(objective.log_cost(log_times, self._watts(places) if objective.watts_power else 1))
