"""Giving every algorithm the same number of candidates on a problem, and then racing their best ones."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from autotune.core.objective import OBJECTIVES
from autotune.core.problem import SizedProblem
from autotune.core.trial import DISTURBED, Trial
from autotune.costmodel.candidates import Candidate
from autotune.costmodel.space import STAND_IN
from autotune.kernels.registry import refusal
from autotune.tools.study.cells import StudyCell
from autotune.tuning.batches import CandidateBatch, Measured, Timer
from autotune.tuning.context import BUSY_ADVICE, TuningContext
from autotune.tuning.measure.load_monitor import BusyError
from autotune.tuning.search.acquisition import SearchPolicy
from autotune.tuning.search.calibrator import Calibrator
from autotune.tuning.search.task import Task
from autotune.tuning.search.task_scheduler import TrialStore

_TIME = OBJECTIVES["time"]
_BATCH_SIZE = 4
_MOST_DISTURBED = 12  # races in a row


class LayerStudy:
    """`cells` has each problem's, for the algorithms that can take it. No stored row is reused."""

    def __init__(
        self,
        problems: Iterable[SizedProblem],
        context: TuningContext,
        timer: Timer,
        store: TrialStore,
        progress: Callable[[str], None],
    ) -> None:
        self._context = context
        self._timer = timer
        self._store = store
        self._progress = progress
        self._disturbed = 0
        self.cells = {problem: {name: StudyCell() for name in contenders(problem, context)} for problem in problems}

    def search(self, candidates: int) -> None:
        """Time so many for each cell, or all that it has. Each algorithm's own search chooses them."""
        calibrator = Calibrator(self._context.model, [])
        for number, (problem, cells) in enumerate(self.cells.items(), 1):
            policies = {}
            for name in cells:
                space = replace(self._context.space, algorithms=(name,), thread_counts=(self._context.most_threads,))
                task = Task(problem, replace(self._context, space=space), calibrator)
                policies[task] = SearchPolicy(task)
            while batches := self._next_batches(policies, candidates):
                self._progress(f"searching shape {number} of {len(self.cells)}")
                tasks = {candidate: task for task, batch in batches.items() for candidate in batch.everyone}
                for candidate, trial in self._measure(list(batches.values())):
                    tasks[candidate].add(candidate, trial)
            for cell, task in zip(cells.values(), policies, strict=True):
                cell.candidates = len(task.timed())
                ranking = task.ranking(_TIME) if task.is_measured else []
                cell.best = next((row.candidate.config for row in ranking if row.is_measured), None)

    def repeat(self, repeats: int) -> None:
        """Race each problem's cells so many times. The problems take turns, so that its races lie far apart in time."""
        for number in range(1, repeats + 1):
            for problem, cells in self.cells.items():
                self._progress(f"repeat {number} of {repeats}")
                self._race(problem, [cell for cell in cells.values() if cell.best])

    def _next_batches(self, policies: dict[Task, SearchPolicy], candidates: int) -> dict[Task, CandidateBatch]:
        counts = {task: min(_BATCH_SIZE, candidates - len(task.trials)) for task in policies}
        batches = {
            task: policies[task].propose(count, _TIME, everything=True) for task, count in counts.items() if count > 0
        }
        threads = self._context.most_threads
        return {
            task: CandidateBatch(batch, task.history.reference(threads)) for task, batch in batches.items() if batch
        }

    def _race(self, problem: SizedProblem, cells: Sequence[StudyCell]) -> None:
        target = self._context.space.target
        entrants = {
            each: cell for cell in cells if cell.best and (each := Candidate.settle(problem, cell.best, target))
        }
        trials: dict[Candidate, Trial] = {}
        while len(trials) < len(entrants):
            trials = dict(self._measure([CandidateBatch(list(entrants))], are_finalists=True))
        for candidate, trial in trials.items():
            cell = entrants[candidate]
            if trial.status == "ok":
                cell.repeats.append(trial)
            else:
                cell.best, cell.repeats = None, []
                cell.failure = f"its best candidate failed in a repeat ({trial.status})"

    def _measure(self, batches: Sequence[CandidateBatch], are_finalists: bool = False) -> list[Measured]:
        """Without those that were disturbed."""
        results = [pair for measured in self._timer.measure(batches, math.inf, are_finalists) for pair in measured]
        sound = [(candidate, trial) for candidate, trial in results if trial.status != DISTURBED]
        self._disturbed = self._disturbed + 1 if len(sound) < len(results) else 0
        if self._disturbed == _MOST_DISTURBED:
            raise BusyError(f"the machine is too busy for a study: {BUSY_ADVICE}")
        self._store.add(self._context.hardware.machine, *(trial for _, trial in sound))
        return sound


def contenders(problem: SizedProblem, context: TuningContext) -> list[str]:
    """The space's algorithms that can take it. If some cannot, their stand-in gets the same effort."""
    able = [name for name in context.space.algorithms if not refusal(name, problem)]
    return able if len(able) == len(context.space.algorithms) else list(dict.fromkeys([*able, STAND_IN]))
