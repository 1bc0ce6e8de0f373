"""The cost model's predictions for a workload on this machine, as `autotune model predict` shows them."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autotune.core.kinds import parse_shape
from autotune.core.problem import Config, SizedProblem, checked_threads
from autotune.costmodel.calibration import MOST_ROWS, Calibration, residuals_of
from autotune.costmodel.candidate_set import CandidateSet
from autotune.costmodel.hardware import Hardware
from autotune.costmodel.model import CostModel
from autotune.costmodel.model_file import chosen_model
from autotune.costmodel.samples import samples
from autotune.costmodel.space import Space
from autotune.energy.estimate import Given, fitted
from autotune.errors import AutotuneError
from autotune.files.access import StrPath
from autotune.graph.sizes import InputSize
from autotune.jit.host import Host
from autotune.store import read_if_any
from autotune.system import cores
from autotune.tuning.workload import load_workload


@dataclass(frozen=True)
class Forecast:
    layer: str  # the first that has this problem
    problem: SizedProblem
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
    host = Host.detect()
    predictor = chosen_model(cost_model)
    space = Space.load(host.target, cores.default_threads() if threads is None else checked_threads(threads))
    contents = read_if_any(db, host.machine, MOST_ROWS)
    hardware = Hardware.of(host.machine, host.target, contents.limits.get(host.machine))
    estimate = fitted((trial for _, trial in contents.trials), given)
    calibration = Calibration(residuals_of(samples(contents.trials, lambda _: hardware), predictor), predictor.features)
    layers = _layers(model, batch_size, sizes)
    names = {problem: name for name, problem in reversed(layers)}
    return [
        Forecast(names[problem], problem, config, times_ms, estimate.watts(config.threads))
        for problem in dict.fromkeys(problem for _, problem in layers)
        for config, times_ms in _quickest(problem, space, hardware, predictor, calibration, top)
    ]


def _layers(model: str, batch_size: int | None, sizes: Sequence[InputSize]) -> list[tuple[str, SizedProblem]]:
    if not re.match(r"\s*[0-9]+x[0-9].*->", model) or os.path.lexists(model):
        return load_workload(model, batch_size, sizes).layers
    if sizes or batch_size is not None:
        raise AutotuneError("a shape states its own sizes: leave out --batch-size and --input-shape")
    return [("", SizedProblem((parse_shape(" ".join(model.split())),)))]


def _quickest(
    problem: SizedProblem, space: Space, hardware: Hardware, model: CostModel, calibration: Calibration, top: int
) -> Iterator[tuple[Config, tuple[float, float, float]]]:
    pool = CandidateSet(problem, space, hardware, model)
    families = [
        [place for threads in space.thread_counts for place in pool.family(name, threads)]
        for name in space.algorithms_for(problem)
    ]
    mean = pool.prediction.mean + calibration.correction(pool.prediction.basis)
    intervals = {threads: model.interval(pool.prediction, hardware, threads) for threads in space.thread_counts}
    best = [place for places in families for place in sorted(places, key=mean.__getitem__)[:top]]
    for place in sorted(best, key=mean.__getitem__):
        config = pool.candidates[place].config
        time_ms = math.exp(mean[place])
        factor = math.exp(intervals[config.threads][place])
        yield config, (time_ms, time_ms / factor, time_ms * factor)
