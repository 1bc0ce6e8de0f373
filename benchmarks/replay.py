"""Replay searches on exhaustively measured shapes: how many measurements does each need to come near the best?

Each candidate was timed once, and the best eighth four times more. A search sees only the first timing, noise and
all. It is scored by the median of all the timings of the best candidate that it has measured.
"""

import argparse
import contextlib
import functools
import math
import tempfile
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from autotune.cli.output.tables import render
from autotune.core.objective import OBJECTIVES
from autotune.core.problem import SizedProblem
from autotune.core.trial import Trial
from autotune.costmodel.candidates import Candidate
from autotune.costmodel.hardware import Hardware
from autotune.costmodel.model_file import shipped_model
from autotune.costmodel.samples import usual_drift
from autotune.costmodel.space import Space
from autotune.jit.target import named_target
from autotune.store import Store
from autotune.tuning.batches import CandidateBatch, Measured
from autotune.tuning.context import TuningContext
from autotune.tuning.groups import layer_groups
from autotune.tuning.search.task_scheduler import TaskScheduler
from benchmarks.exhaust import ARCHIVE
from benchmarks.tpe import Proposals
from models import archive

NEAR = 0.02


class Enough(Exception):
    pass


class Table:
    """One problem's stored timings. It stands in for the timer, and lists what a search asks for."""

    def __init__(self, problem: SizedProblem, trials: Sequence[Trial], context: TuningContext) -> None:
        self.problem = problem
        self.context = context
        self._trials: dict[Hashable, list[Trial]] = {}
        for trial in trials:
            if candidate := Candidate.settle(problem, trial.config, context.space.target):
                self._trials.setdefault(candidate.key, []).append(trial)
        drifts = {n: usual_drift(t for t in trials if t.config.threads == n) for n in context.space.thread_counts}
        times = {
            key: float(np.median([trial.steady_time_ms for trial in ours])) * drifts[ours[0].config.threads]
            for key, ours in self._trials.items()
        }
        best = min(times.values())
        self.gaps = {key: time_ms / best - 1 for key, time_ms in times.items()}
        self._asked: list[float] = []
        self._most = 0

    def batches_at_once(self, deadline: float) -> int:
        return 1

    def measure(
        self, batches: Sequence[CandidateBatch], deadline: float, finalists: bool = False
    ) -> Iterator[list[Measured]]:
        for batch in batches:
            yield [(candidate, self._ask(candidate)) for candidate in batch.candidates]

    def _ask(self, candidate: Candidate) -> Trial:
        self._asked.append(self.gaps[candidate.key])
        if len(self._asked) >= self._most:
            raise Enough
        return self._trials[candidate.key][0]

    def ours(self, seed: int) -> None:
        """From an empty database, and never stopping early."""
        with tempfile.TemporaryDirectory() as folder, Store(Path(folder) / "replay.db") as store:
            scheduler = TaskScheduler(layer_groups([self.problem], []), replace(self.context, seed=seed), store)
            scheduler.run(self, math.inf, lambda: None, "never")

    def tpe(self, seed: int) -> None:
        """A proposal that is illegal or was made before costs it no measurement."""
        space = self.context.space
        seen: set[Hashable] = set()
        proposals = Proposals(self.problem, space, space.algorithms_for(self.problem), seed)
        for _ in range(6 * self._most):
            if candidate := Candidate.settle(self.problem, proposals.ask(), space.target):
                trial = self._trials[candidate.key][0]
                if candidate.key not in seen:
                    seen.add(candidate.key)
                    self._ask(candidate)
                proposals.tell(candidate.config, trial.steady_time_ms)

    def random(self, seed: int) -> None:
        self._asked = np.random.default_rng(seed).permutation(list(self.gaps.values()))[: self._most].tolist()

    def curve(self, search: Callable[[int], None], seed: int, most: int) -> np.ndarray:
        """How far the best so far is from the best of all, after each of `most` measurements."""
        self._asked = []
        self._most = most
        with contextlib.suppress(Enough):
            search(seed)
        return np.pad(np.minimum.accumulate(self._asked), (0, most - len(self._asked)), "edge")

    @property
    def random_needs(self) -> float:
        """Exactly, on average."""
        return (len(self.gaps) + 1) / (sum(gap <= NEAR for gap in self.gaps.values()) + 1)


def tables() -> list[Table]:
    kept = archive.load(ARCHIVE)
    target = named_target(kept.machine.isa)
    space = Space.load(target, max(trial.config.threads for trial in kept.trials))
    context = TuningContext(
        space, Hardware.of(kept.machine, target, kept.limits), shipped_model(), OBJECTIVES["time"], 0
    )
    problems = dict.fromkeys(trial.problem for trial in kept.trials)
    return [Table(each, [trial for trial in kept.trials if trial.problem == each], context) for each in problems]


def needed(curves: np.ndarray) -> float:
    """The mean over the runs. One that never comes near counts as if it did at its end."""
    return float(np.minimum((curves > NEAR).sum(axis=-1) + 1, curves.shape[-1]).mean())


def _plot(curves: dict[str, np.ndarray], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 3.8), layout="constrained")
    for name, runs in curves.items():
        axes.plot(np.arange(runs.shape[-1]) + 1, 100 * np.expm1(np.log1p(runs).mean(axis=(0, 1))), label=name)
    axes.axhline(100 * NEAR, color="grey", linestyle=":", label="within 2%")
    axes.set(xscale="log", xlabel="Candidates measured", ylabel="Best so far, % slower than the best", ylim=(0, 30))
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    arguments.add_argument("--seeds", type=int, default=5)
    arguments.add_argument("--most", type=int, default=150, help="measurements in a run")
    arguments.add_argument("--plot", type=Path, help="a picture to write, which takes matplotlib")
    options = arguments.parse_args()
    found = tables()
    searches = {"conv-autotune": (Table.ours, 1), "TPE alone": (Table.tpe, 1), "random": (Table.random, 100)}
    with threadpool_limits(1):
        curves = {
            name: np.array(
                [
                    [
                        table.curve(functools.partial(search, table), seed, options.most)
                        for seed in range(options.seeds * more)
                    ]
                    for table in found
                ]
            )
            for name, (search, more) in searches.items()
        }
    counts = np.array(
        [[*map(needed, curves["conv-autotune"])], [*map(needed, curves["TPE alone"])], [t.random_needs for t in found]]
    ).T
    rows: list[list[object]] = [
        [t.problem.shape_text, len(t.gaps), *row] for t, row in zip(found, counts.round(1), strict=True)
    ]
    rows.append(["mean", round(np.mean([len(table.gaps) for table in found])), *counts.mean(axis=0).round(1)])
    print(f"Measurements to come within {NEAR:.0%} of the best, as a mean of {options.seeds} seeds\n")
    print(render(["shape", "candidates", *curves], rows, "table"))
    if options.plot:
        _plot(curves, options.plot)


if __name__ == "__main__":
    main()
