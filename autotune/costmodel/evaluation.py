"""How well a cost model does on shapes, networks and machines that it was not trained on."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata

from autotune.core.problem import SizedProblem
from autotune.costmodel.analytic import Column
from autotune.costmodel.model import CostModel
from autotune.costmodel.samples import Sample
from autotune.costmodel.space import own_config
from autotune.costmodel.training import FEWEST_ROWS, can_train, train
from autotune.errors import AutotuneError
from autotune.kernels.registry import refusal

_FOLDS = 5
_FEWEST_CANDIDATES = 4  # for a sample's order to say anything
_FIRST = 1, 5


@dataclass(frozen=True)
class Score:
    held_out: str
    predictor: str
    samples: int
    error_percent: float | None  # the median, of the time
    within_interval_percent: float | None  # of the times, inside the predicted 95% interval
    rank_correlation: float | None  # Spearman's, averaged over the samples
    first_pick_slower_percent: float  # than the sample's best, as a geometric mean
    best_of_five_slower_percent: float


def evaluate(
    samples: Sequence[Sample],
    networks: Mapping[str, Sequence[SizedProblem]],
    given: tuple[str, CostModel],
    seed: int,
    tick: Callable[[str], None] = lambda _: None,
) -> list[Score]:
    """Fresh models are trained without each part in turn. The `given` one is judged on shapes that are new to it."""
    scores: list[Score] = []
    for kind, folds in _hold_outs(samples, networks, seed).items():
        judged: dict[Sample, CostModel] = {}
        for number, fold in enumerate(folds, 1):
            tick(f"holding out {kind}, {number} of {len(folds)}")
            held = dict.fromkeys(fold)
            rest = [sample for sample in samples if sample not in held]
            if can_train(rest) and (ranked := list(filter(_has_order, held))):
                judged |= dict.fromkeys(ranked, train(rest, seed))
        scores += _scores(kind, "cost model", judged)
    name, model = given
    known = set(model.card.shapes)
    new = [sample for sample in samples if sample.problem.shape_text not in known and _has_order(sample)]
    scores += _scores(f"shapes new to the {name}", name, dict.fromkeys(new, model))
    if not scores:
        raise AutotuneError(
            f"there is too little to evaluate: it takes a shape with {_FEWEST_CANDIDATES} measured candidates, and "
            f"{FEWEST_ROWS} rows of others to train on. Run tune-network on this database first"
        )
    return scores


def _has_order(sample: Sample) -> bool:
    return len(sample.candidates) >= _FEWEST_CANDIDATES


def _hold_outs(
    samples: Sequence[Sample], networks: Mapping[str, Sequence[SizedProblem]], seed: int
) -> dict[str, list[list[Sample]]]:
    """A held-out shape leaves training on every machine, with any epilogue, and in every chain."""

    def holding(problems: Sequence[SizedProblem]) -> list[Sample]:
        shapes = {shape for problem in problems for shape in problem.chain}
        return [sample for sample in samples if shapes.intersection(sample.problem.chain)]

    problems = list(dict.fromkeys(sample.problem for sample in samples))
    problems = [problems[index] for index in np.random.default_rng(seed).permutation(len(problems))]
    layers = list(networks.values())
    machines = list(dict.fromkeys(sample.hardware.machine for sample in samples))
    found = {
        "shapes": [holding(problems[fold::_FOLDS]) for fold in range(_FOLDS)],
        "networks": [holding([p for each in layers[fold::_FOLDS] for p in each]) for fold in range(_FOLDS)],
        "machines": [[s for s in samples if s.hardware.machine in machines[fold::_FOLDS]] for fold in range(_FOLDS)],
    }
    return {kind: list(filter(None, folds)) for kind, folds in found.items()}


def _scores(kind: str, name: str, judged: Mapping[Sample, CostModel]) -> Iterator[Score]:
    if not judged:
        return
    truths = [sample.log_times for sample in judged]
    predictions = [model.predict(sample.features) for sample, model in judged.items()]
    inside = [
        np.abs(each.mean - sample.log_times) <= model.interval(each, sample.hardware, sample.threads)
        for each, (sample, model) in zip(predictions, judged.items(), strict=True)
    ]
    estimates = [sample.features.log_estimates for sample in judged]
    for predictor, times, share in (
        (name, [each.mean for each in predictions], 100 * float(np.concatenate(inside).mean())),
        ("estimate", estimates, None),
    ):
        error = 100 * float(np.median(np.abs(np.expm1(np.concatenate(times) - np.concatenate(truths)))))
        correlation = float(np.mean(list(map(_rank_correlation, times, truths))))
        yield Score(kind, predictor, len(judged), error, share, correlation, *_slower(times, truths))
    yield Score(kind, "fixed rule", len(judged), None, None, None, *_slower(list(map(_by_rule, judged)), truths))
    first, five = (100 * math.expm1(np.mean([_random_gap(truth, count) for truth in truths])) for count in _FIRST)
    yield Score(kind, "random pick", len(judged), None, None, None, first, five)


def _rank_correlation(times: Column, truth: Column) -> float:
    if not np.ptp(times) or not np.ptp(truth):
        return 0.0
    return float(np.corrcoef(rankdata(times), rankdata(truth))[0, 1])


def _slower(orders: Sequence[Column], truths: Sequence[Column]) -> tuple[float, float]:
    pairs = [(truth - truth.min())[order.argsort(kind="stable")] for order, truth in zip(orders, truths, strict=True)]
    first, five = (100 * math.expm1(np.mean([gaps[:count].min() for gaps in pairs])) for count in _FIRST)
    return first, five


def _random_gap(truth: Column, count: int) -> float:
    """What the best of `count` draws without replacement is expected to lose."""
    total = len(truth)
    count = min(count, len(truth))
    chances = [math.comb(total - 1 - place, count - 1) / math.comb(total, count) for place in range(total)]
    return float(np.dot(chances, np.sort(truth) - truth.min()))


def _by_rule(sample: Sample) -> Column:
    """Winograd for 3×3 at stride 1 and otherwise direct, with its own blocking, then what is nearest to that."""
    shape = sample.problem.shape
    is_plain = (shape.kernel_height, shape.kernel_width, shape.stride_height, shape.stride_width) == (3, 3, 1, 1)
    name = "winograd" if is_plain and shape.in_channels >= 16 and not refusal("winograd", sample.problem) else "direct"
    rule = own_config(sample.problem, name, sample.threads, sample.hardware.target)
    configs = (candidate.config for candidate in sample.candidates)
    return np.array([len(set(c.knobs) - set(rule.knobs)) + 100.0 * (c.algorithm != name) for c in configs])
