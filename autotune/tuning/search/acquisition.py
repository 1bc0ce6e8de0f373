"""The search policy: which of one task's candidates to measure next."""

import numpy as np

from autotune.core.objective import Objective
from autotune.costmodel.analytic import Column
from autotune.costmodel.candidates import Candidate
from autotune.tuning.search.task import Task

# A family is promising if, given so many standard deviations, one of its candidates may be this near the best.
_PROMISING_STDDEVS = 2
_PROMISING_GAP = 0.08
# Listing a whole family takes as long as measuring a batch. So until a task has so many trials, only the candidates
# that differ from a promising family's best in one knob are listed.
_TRIALS_TO_LIST_FAMILIES = 16


class SearchPolicy:
    """Chooses batches by expected improvement under the task's posterior."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._has_skipped_some = False  # of a promising family

    def first_batch(self, threads: int) -> list[Candidate]:
        """Return the cost model's favourite of each algorithm that has no timing at this thread count."""
        return [self._task.candidates[index] for index in self._task.favourites(threads)]

    def expected_gain(self, count: int, objective: Objective) -> float:
        """Return the share of the task's cost that measuring `count` more candidates is expected to save."""
        self._task.list_promising()
        _, gain = self._best_batch(count, objective)
        return gain

    def propose(self, count: int, objective: Objective, everything: bool) -> list[Candidate]:
        """Return up to `count` untried candidates. With `everything`, none at all means that the space is exhausted."""
        task = self._task
        task.list_promising()
        if everything or not task.untried().size:
            task.list_everything()
        elif task.is_measured:
            self._list_promising_families(objective, len(task.trials) >= _TRIALS_TO_LIST_FAMILIES)
        batch, _ = self._best_batch(count, objective)
        return [task.candidates[index] for index in batch]

    def widen(self, objective: Objective) -> bool:
        """List whole the families that `propose` listed in part. Return whether there were any."""
        if not self._has_skipped_some:
            return False
        self._list_promising_families(objective, is_whole=True)
        return True

    def _list_promising_families(self, objective: Objective, is_whole: bool) -> None:
        self._has_skipped_some = not is_whole
        best, leads = self._leads(objective)
        optimistic = leads + _PROMISING_STDDEVS * self._task.posterior().stddevs_from(best)
        promising = np.flatnonzero(optimistic > -_PROMISING_GAP)
        by_lead = promising[np.argsort(leads[promising])].tolist()
        for (algorithm, threads), leader in {self._task.family(index): index for index in by_lead}.items():
            if is_whole:
                self._task.candidate_set.family(algorithm, threads)
            else:
                self._task.candidate_set.add_neighbours(leader)

    def _best_batch(self, count: int, objective: Objective) -> tuple[list[int], float]:
        """Return the best untried candidates to measure together, and their expected gain."""
        task = self._task
        untried = task.untried()
        if not untried.size:
            return [], 0
        if not task.is_measured:
            return task.by_prediction(untried)[:count], 1
        best, leads = self._leads(objective)
        batch, gain = task.posterior().best_batch(best, leads, untried, count, task.context.seed)
        return batch, gain * objective.time_power

    def _leads(self, objective: Objective) -> tuple[int, Column]:
        """Return the best measured candidate, and how far each candidate is ahead of it, as a logarithm of time."""
        task = self._task
        timed = task.timed()
        costs = task.log_costs(np.arange(len(task.candidates)), task.posterior().mean, objective)
        best = int(timed[costs[timed].argmin()])
        return best, (costs[best] - costs) / objective.time_power
