"""The cost model's predictions for a workload on this machine, as `autotune model predict` shows them."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autotune.energy.estimate import Given, fitted
from autotune.engine import system
from autotune.errors import AutotuneError
from autotune.files import StrPath
from autotune.graph.sizes import InputSize
from autotune.jit.target import host_target
from autotune.learning.samples import samples
from autotune.predict.hardware import Hardware
from autotune.predict.model import CostModel
from autotune.predict.model_file import chosen_model
from autotune.predict.pool import Pool
from autotune.predict.space import Space
from autotune.problem import Config, ConvShape, Problem, checked_threads
from autotune.store import read_if_any
from autotune.tuning.refinement import MOST_ROWS, Refinement, evidence_of
from autotune.tuning.workload import load_workload


@dataclass(frozen=True)
class Forecast:
    layer: str  # the first that has this problem
    problem: Problem
    config: Config
    times_ms: tuple[float, float, float]  # the prediction, then its 95% interval
    watts: float  # estimated


def forecasts(
    model: str,
    batch_size: int | None,
    sizes: Sequence[InputSize],
    threads: int | None,
    top: int,
    db: StrPath | None,
    cost_model: StrPath | None,
    given: Given,
) -> list[Forecast]:
    """For each distinct problem, the `top` quickest candidates of each algorithm that applies."""
    target, predictor = host_target(), chosen_model(cost_model)
    space = Space.load(target, system.default_threads() if threads is None else checked_threads(threads))
    contents = read_if_any(db, machine := system.this_machine(target), MOST_ROWS)
    hardware = Hardware.of(machine, target, contents.limits.get(machine))
    estimate = fitted((trial for _, trial in contents.trials), given)
    refinement = Refinement(evidence_of(samples(contents.trials, lambda _: hardware), predictor), predictor.features)
    layers = _layers(model, batch_size, sizes)
    names = {problem: name for name, problem in reversed(layers)}
    return [
        Forecast(names[problem], problem, config, times_ms, estimate.watts(config.threads))
        for problem in dict.fromkeys(problem for _, problem in layers)
        for config, times_ms in _quickest(problem, space, hardware, predictor, refinement, top)
    ]


def _layers(model: str, batch_size: int | None, sizes: Sequence[InputSize]) -> list[tuple[str, Problem]]:
    if not re.match(r"\s*[0-9]+x[0-9].*->", model) or os.path.lexists(model):
        return load_workload(model, batch_size, sizes).layers
    if sizes or batch_size is not None:
        raise AutotuneError("a shape states its own sizes: leave out --batch-size and --input-shape")
    return [("", Problem((ConvShape.parse(" ".join(model.split())),)))]


def _quickest(
    problem: Problem, space: Space, hardware: Hardware, model: CostModel, refinement: Refinement, top: int
) -> Iterator[tuple[Config, tuple[float, float, float]]]:
    pool = Pool(problem, space, hardware, model)
    families = [
        [place for threads in space.thread_counts for place in pool.family(name, threads)]
        for name in space.algorithms_for(problem)
    ]
    mean = pool.prediction.mean + refinement.correction(pool.prediction.basis)
    intervals = {threads: model.interval(pool.prediction, hardware, threads) for threads in space.thread_counts}
    best = [place for places in families for place in sorted(places, key=mean.__getitem__)[:top]]
    for place in sorted(best, key=mean.__getitem__):
        config = pool.candidates[place].config
        time_ms, factor = math.exp(mean[place]), math.exp(intervals[config.threads][place])
        yield config, (time_ms, time_ms / factor, time_ms * factor)
