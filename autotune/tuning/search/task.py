"""A task: all that is known of one problem's candidates, from predictions and from measurements."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from autotune.core.objective import Objective
from autotune.core.problem import MAX_THREADS, Config, SizedProblem
from autotune.core.trial import Reading, Trial
from autotune.costmodel.analytic import Column
from autotune.costmodel.calibration import Residuals
from autotune.costmodel.candidate_set import CandidateSet
from autotune.costmodel.candidates import Candidate
from autotune.energy.observer import counts_energy
from autotune.errors import AutotuneError
from autotune.kernels.registry import product_config
from autotune.plan.partial import may_be_product
from autotune.tuning.context import TuningContext
from autotune.tuning.search.calibrator import Calibrator
from autotune.tuning.search.gaussian_process import Indices, Posterior, Prior
from autotune.tuning.search.history import History

# A Gaussian process costs the cube of its observations, so it sees only the best trials and a sample of the rest.
_BEST_OBSERVED = 128
_OTHERS_OBSERVED = 32
# The standard deviation of a timing's logarithm: the part that repeats never average out, and one sample's.
_LASTING_NOISE = 0.008
_SAMPLE_NOISE = 0.03
# In a network, a layer on fewer threads finds its input in other cores' caches. A prediction does not know that.
_FEWER_THREADS_COST = 0.25


class Ranked(NamedTuple):
    """A candidate with its measured or predicted figures."""

    candidate: Candidate
    log_cost: float
    time_ms: float
    is_measured: bool
    estimated_watts: float
    reading: Reading | None

    def watts(self, by_readings: bool) -> float:
        return self.reading.watts if by_readings and self.reading else self.estimated_watts


class Task:
    """One problem's candidates and trials. A candidate is known by its index in `candidates`.

    Candidates are listed only as they are needed. A family is those of one algorithm and one thread count.
    """

    def __init__(self, problem: SizedProblem, context: TuningContext, calibrator: Calibrator) -> None:
        self.problem = problem
        self.context = context
        self.algorithms = context.space.algorithms_for(problem)
        self.history = History()
        self.candidate_set = CandidateSet(problem, context.space, context.hardware, context.model)
        self.trials: dict[int, Trial] = {}
        self._space = context.space
        self._calibrator = calibrator
        self._climbed: set[int] = set()  # thread counts
        self._has_listed_fewer_threads = False
        self._posterior: tuple[object, Posterior] | None = None  # with what it was computed from

    @property
    def candidates(self) -> Sequence[Candidate]:
        return self.candidate_set.candidates

    @property
    def is_measured(self) -> bool:
        return bool(self.timed().size)

    def add(self, candidate: Candidate, trial: Trial) -> None:
        """Record a trial of this run or an earlier one. One outside this run's space only serves as a reference."""
        self.history.add(candidate, trial)
        index = self.index_of(candidate.config)
        if index is not None:
            self.trials[index] = trial
            self._posterior = None

    def index_of(self, config: Config) -> int | None:
        """List a configuration and return its index, or None if it is illegal or outside the space."""
        if config.algorithm not in self.algorithms or config.threads > self.context.most_threads:
            return None
        if config.algorithm not in self._space.overridden:
            return self.candidate_set.add(config)
        self.candidate_set.family(config.algorithm, config.threads)
        return self.candidate_set.find(config)

    def family(self, index: int) -> tuple[str, int]:
        config = self.candidates[index].config
        return config.algorithm, config.threads

    def timed(self) -> Indices:
        """Return the candidates that ran right."""
        candidates = self.candidates
        counts = self.history.counts
        return np.fromiter((index for index, trial in self.trials.items() if counts(candidates[index], trial)), np.intp)

    def untried(self) -> Indices:
        """Return the listed candidates that have no trial, and whose code is not known to be faulty."""
        fresh = ((index, each) for index, each in enumerate(self.candidates) if index not in self.trials)
        return np.fromiter((index for index, each in fresh if not self.history.is_faulty(each)), np.intp)

    def allows(self, config: Config) -> bool:
        """Return whether a configuration is within the space, and its code is not known to be faulty."""
        index = self.index_of(config)
        if config.algorithm in self._space.overridden:
            values = self._space.values.get(config.algorithm, {})
            if any(value not in values[knob] for knob, value in config.knobs):
                return False
        return index is not None and not self.history.is_faulty(self.candidates[index])

    def lacks(self, algorithm: str) -> bool:
        """Return whether the space has no legal combination of an algorithm's knobs."""
        return not self.candidate_set.family(algorithm, self.context.most_threads)

    def has_candidates(self) -> bool:
        """Return whether any candidate is legal and has not failed."""
        if self.is_measured:
            return True
        self.list_promising()
        if not self.untried().size:
            self.list_everything()
        return bool(self.untried().size)

    def list_everything(self) -> None:
        for name in self.algorithms:
            for threads in self._space.thread_counts:
                self.candidate_set.family(name, threads)

    def list_promising(self) -> None:
        """List promising candidates at the most threads, and at the other counts that may be wanted."""
        *fewer, most = self._space.thread_counts
        self._climb(most)
        if may_be_product(self.problem):
            self.index_of(product_config(self.problem, most, self._space.target))
        if not fewer or not self.candidates or self._has_listed_fewer_threads:
            return
        self._has_listed_fewer_threads = True
        best = self.candidates[int(self._cautious_log_times().argmin())].config
        variants = [self.index_of(replace(best, threads=threads)) for threads in (most, *fewer)]
        legal = np.array([index for index in variants if index is not None])
        _, fastest_threads = self.family(self.by_prediction(legal)[0])
        for threads in fewer if self.context.saves_energy else [fastest_threads]:
            self._climb(threads)

    def by_prediction(self, indices: Indices) -> list[int]:
        """Sort candidates by the cost model's cautious prediction, fastest first."""
        if not indices.size:
            return []
        order = np.argsort(self._cautious_log_times()[indices], kind="stable")
        return [int(index) for index in indices[order]]

    def favourites(self, threads: int) -> list[int]:
        """Return the cost model's favourite of each algorithm that has no timing at this thread count."""
        timed = set(map(self.family, self.timed().tolist()))
        missing = [(name, threads) for name in self.algorithms if (name, threads) not in timed]
        if not missing:
            return []
        self._climb(threads)
        order = self.by_prediction(self.untried())
        firsts = (next((index for index in order if self.family(index) == family), None) for family in missing)
        return [index for index in firsts if index is not None]

    def ranking(
        self,
        objective: Objective,
        by_readings: bool = False,
        takes_guesses: bool = False,
        most_threads: int = MAX_THREADS,
    ) -> list[Ranked]:
        """Return what ran right, best first. If nothing has been timed, return only the cost model's pick.

        With `by_readings`, only candidates with a reading count, and energy is by that. Otherwise it is estimated.
        An algorithm that is untried at the most threads competes if it is clearly expected to be better.
        With `takes_guesses`, so does one that is untried at one thread, or whose trials so far have failed.
        """
        self._check_there_are_candidates()
        scored: list[tuple[float, Ranked]] = []
        for index, log_time, cautious_log_time in self._contenders(by_readings, takes_guesses):
            row = self._ranked(self.candidates[index], log_time, index in self.trials, objective, by_readings)
            threads = row.candidate.config.threads
            if threads > most_threads or (by_readings and not row.reading):
                continue
            if threads < self.context.most_threads and not row.is_measured and not counts_energy(objective):
                cautious_log_time += _FEWER_THREADS_COST
            scored.append((row.log_cost + objective.time_power * (cautious_log_time - log_time), row))
        rows = [row for _, row in sorted(scored, key=lambda pair: pair[0])]
        return rows if self.is_measured else rows[:1]

    def evaluate(self, config: Config) -> Ranked:
        """Return the figures of any legal configuration: measured if it has been, and otherwise predicted."""
        context = self.context
        index = self.index_of(config)
        if index is None or not self.is_measured:
            alone = CandidateSet(self.problem, self._space, context.hardware, context.model)
            alone.add(config)
            log_time = self._predicted_log_times(alone)[0]
            return self._ranked(alone.candidates[0], float(log_time), False, context.objective)
        matches = self.timed() == index
        is_measured = bool(matches.any())
        log_time = self._denoised_log_times()[matches][0] if is_measured else self.posterior().mean[index]
        return self._ranked(self.candidates[index], float(log_time), is_measured, context.objective)

    def residuals(self) -> Iterator[Residuals]:
        """Yield the cost model's errors on the timed candidates, for each thread count."""
        if not self.is_measured:
            return
        timed = self.timed()
        prior = self._prior()
        for threads in np.unique(prior.threads[timed]):
            ours = timed[prior.threads[timed] == threads]
            prediction = self.candidate_set.prediction
            yield Residuals.of(prediction, ours, self.observed(ours), prior.stddevs, prior.level_stddev)

    def posterior(self) -> Posterior:
        """Return what the predictions and the timings together say of every listed candidate."""
        state = self._calibrator.calibration, len(self.candidates)
        if not self._posterior or self._posterior[0] != state:
            seen = self._observations()
            self._posterior = state, Posterior(self._prior(), seen, self.observed(seen), self._noise(seen))
        return self._posterior[1]

    def observed(self, indices: Indices) -> Column:
        """Return the logarithms of timed candidates' times."""
        return np.log([self.history.time_ms(self.trials[index]) for index in indices])

    def log_costs(self, indices: Indices, log_times: Column, objective: Objective) -> Column:
        """Return candidates' costs at the given times. Power is by the estimate, which every candidate has."""
        if not counts_energy(objective):  # spares a loop over all candidates
            return np.asarray(objective.log_cost(log_times, 1))
        estimate = self.context.energy.estimate
        watts = [estimate.watts(self.candidates[index].config.threads) for index in indices]
        return np.asarray(objective.log_cost(log_times, watts))

    def _contenders(self, by_readings: bool, takes_guesses: bool) -> Iterator[tuple[int, float, float]]:
        """Return what a ranking considers: each one's index, and its expected and its cautious logarithm of time."""
        if not self.is_measured:
            indices = self.untried()
            log_times = self._predicted_log_times(self.candidate_set)[indices]
            cautious = (self._cautious_log_times() + self.candidate_set.untuned_handicaps())[indices]
        else:
            indices = self.timed()
            log_times = self._denoised_log_times()
            cautious = log_times
            guesses = [] if by_readings else self._guesses(takes_guesses)
            if guesses:
                expected = self.posterior().mean[guesses]
                stddevs = self.posterior().stddevs_from(indices[log_times.argmin()])[guesses]
                indices = np.append(indices, guesses)
                log_times = np.append(log_times, expected)
                cautious = np.append(cautious, expected + stddevs)
        return zip(indices.tolist(), log_times.tolist(), cautious.tolist(), strict=True)

    def _ranked(
        self, candidate: Candidate, log_time: float, is_measured: bool, objective: Objective, by_readings: bool = False
    ) -> Ranked:
        energy = self.context.energy
        estimated_watts = energy.estimate.watts(candidate.config.threads)
        reading = self.history.reading(candidate, energy.meter)
        log_cost = objective.log_cost(log_time, reading.watts if by_readings and reading else estimated_watts)
        return Ranked(candidate, float(log_cost), math.exp(log_time), is_measured, estimated_watts, reading)

    def _guesses(self, takes_guesses: bool) -> list[int]:
        """Return the untried candidates that compete with the measured ones."""
        most = self.context.most_threads
        if takes_guesses:
            return [index for threads in sorted({most, 1}) for index in self.favourites(threads)]
        # Rows may be left of only a poor algorithm or of one thread, if the others' were disturbed.
        tried = set(map(self.family, self.trials))
        return [index for index in self.favourites(most) if self.family(index) not in tried]

    def _check_there_are_candidates(self) -> None:
        if self.has_candidates():
            return
        if not self.candidates:
            raise AutotuneError(
                f"no combination in the search space is legal for {self.problem.shape_text}: add smaller tiles"
            )
        raise AutotuneError(
            f"every candidate for {self.problem.shape_text} failed, as the database's status and detail show: "
            "allow more algorithms or a wider search space"
        )

    def _climb(self, threads: int) -> None:
        """List candidates by hill-climbing on the predictions, once for each thread count."""
        if threads not in self._climbed:
            self._climbed.add(threads)
            self.candidate_set.climb([(name, threads) for name in self.algorithms], self._cautious_log_times)

    def _observations(self) -> Indices:
        """Return the timed candidates that the posterior is fitted to."""
        timed = self.timed()
        if len(timed) <= _BEST_OBSERVED + _OTHERS_OBSERVED:
            return timed
        costs = self.log_costs(timed, self.observed(timed), self.context.objective)
        best, others = np.split(timed[np.argsort(costs, kind="stable")], [_BEST_OBSERVED])
        return np.append(best, others[:: len(others) // _OTHERS_OBSERVED])

    def _denoised_log_times(self) -> Column:
        """Return the timed candidates' posterior means, each kept within the noise of what was measured."""
        timed = self.timed()
        observed = self.observed(timed)
        noise = self._noise(timed)
        return np.asarray(np.clip(self.posterior().mean[timed], observed - noise, observed + noise))

    def _prior(self) -> Prior:
        prediction = self.candidate_set.prediction
        model = self.context.model
        stddevs, level_stddev = model.doubts(prediction, self.context.hardware, self.context.most_threads)
        configs = [candidate.config for candidate in self.candidates]
        return Prior(
            mean=self._predicted_log_times(self.candidate_set),
            stddevs=stddevs,
            level_stddev=level_stddev,
            features=prediction.basis[:, : len(model.features)],
            algorithms=np.array([self.algorithms.index(config.algorithm) for config in configs]),
            threads=np.array([config.threads for config in configs]),
        )

    def _predicted_log_times(self, candidate_set: CandidateSet) -> Column:
        return candidate_set.prediction.mean + self._correction(candidate_set)

    def _cautious_log_times(self) -> Column:
        return self.candidate_set.cautious() + self._correction(self.candidate_set)

    def _correction(self, candidate_set: CandidateSet) -> Column:
        return self._calibrator.calibration.correction(candidate_set.prediction.basis)

    def _noise(self, indices: Indices) -> Column:
        samples = [max(1, self.trials[index].samples) for index in indices]
        return np.asarray(_LASTING_NOISE + _SAMPLE_NOISE / np.sqrt(samples))
