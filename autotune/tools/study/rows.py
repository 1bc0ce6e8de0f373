"""A study's results as rows: one for each layer and algorithm, and then those of the whole network."""

import json
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from autotune.core.problem import SizedProblem
from autotune.core.rows import Row, rounded
from autotune.core.trial import ESTIMATED
from autotune.costmodel.space import STAND_IN
from autotune.energy.estimate import PowerEstimate
from autotune.kernels.registry import refusal
from autotune.tools.study.cells import Estimate, StudyCell, fastest, lead, outcomes
from autotune.tuning.measure.paired import Margin
from autotune.tuning.measure.timing import Timing

BEST_OF = "best-of"
_COLUMNS = (
    *("number", "layer", "algorithm", "outcome", "time_ms", "time_low", "time_high"),
    *("slower_percent", "slower_low", "slower_high", "energy_mj", "energy_source", "energy_low", "energy_high"),
    *("shape", "candidates", "repeats", "params", "reason"),
)
_DIGITS = 4


def layer_rows(
    layers: Sequence[tuple[str, SizedProblem]],
    cells: Mapping[SizedProblem, Mapping[str, StudyCell]],
    algorithms: Sequence[str],
    estimate: PowerEstimate,
) -> Iterator[Row]:
    """Energy is by the meter only if that read every repeat, since a reading does not compare with an estimate."""
    is_metered = all(cell.is_metered for each in cells.values() for cell in each.values())
    for number, (name, problem) in enumerate(layers, 1):
        own, judged = cells[problem], outcomes(cells[problem])
        leader = fastest(own.values())
        for algorithm in dict.fromkeys([*algorithms, *own]):
            row: Row = dict.fromkeys(_COLUMNS)
            row |= {"number": number, "layer": name, "algorithm": algorithm, "shape": problem.shape_text}
            if algorithm not in own:
                yield row | {"outcome": "not applicable", "reason": refusal(algorithm, problem)}
            elif algorithm not in judged or leader is None:
                yield row | {"outcome": "not measured", "reason": own[algorithm].failure}
            else:
                figures = _figures(own[algorithm], leader, None if is_metered else estimate)
                yield row | {"outcome": judged[algorithm], **figures}


def _figures(cell: StudyCell, leader: StudyCell, estimate: PowerEstimate | None) -> Row:
    assert cell.best
    watts = [
        estimate.watts(cell.best.threads) if estimate else (trial.energy_mj or 0) / (trial.time_ms or 1)
        for trial in cell.repeats
    ]
    return {
        **_times(Estimate.of(cell.times_ms)),
        **_slower([ratio - 1 for ratio in lead(leader, cell)]),
        **_energy(Estimate.of(np.multiply(watts, cell.times_ms).tolist())),
        "energy_source": ESTIMATED if estimate else cell.repeats[0].energy_source,
        "candidates": cell.candidates,
        "repeats": len(cell.repeats),
        "params": json.dumps(cell.best.params),
    }


def network_rows(timings: Mapping[str, Timing]) -> Iterator[Row]:
    """Each is compared with best-of, round by round."""
    for name, timing in timings.items():
        margin = Margin.of(np.log(timing.totals_ms), np.log(timings[BEST_OF].totals_ms))
        times, watts = timing.paired()
        others = sum(config.algorithm != name for config in timing.assignment.values()) if name != BEST_OF else 0
        yield dict.fromkeys(_COLUMNS) | {
            "layer": "whole network",
            "algorithm": name,
            "outcome": None if name == BEST_OF else "lost" if margin.is_win else "won" if margin.is_loss else "tied",
            **_times(Estimate.of(timing.totals_ms.tolist())),
            **_slower(margin[:3]),
            **_energy(Estimate.of((times * watts).tolist())),
            "energy_source": timing.energy_source,
            "repeats": margin.rounds,
            "reason": f"{STAND_IN} ran {others} of the {len(timing.assignment)} layers" if others else None,
        }


def _times(estimate: Estimate) -> Row:
    return _named(("time_ms", "time_low", "time_high"), estimate)


def _energy(estimate: Estimate) -> Row:
    return _named(("energy_mj", "energy_low", "energy_high"), estimate)


def _slower(shares: Sequence[float]) -> Row:
    names = "slower_percent", "slower_low", "slower_high"
    return {name: round(100 * share, 1) for name, share in zip(names, shares, strict=True)}


def _named(names: Sequence[str], estimate: Estimate) -> Row:
    return {
        name: rounded(value, _DIGITS) if value < np.inf else None for name, value in zip(names, estimate, strict=True)
    }
