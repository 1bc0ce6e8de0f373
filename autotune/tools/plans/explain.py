"""Why a layer runs as it does: each algorithm's best, timed alone, beside the chosen algorithm's."""

import json
import math
from collections.abc import Iterator, Sequence

from autotune.core.objective import OBJECTIVES
from autotune.core.problem import TIE, SizedProblem
from autotune.core.rows import Row
from autotune.core.trial import Trial, sound
from autotune.files.access import StrPath
from autotune.kernels.registry import ALGORITHMS, refusal
from autotune.plan.lookup import places_of
from autotune.plan.plan import Plan, PlanLayer, grouped
from autotune.tools.plans.trials import trials_for


def explain(plan: Plan, layer: str, db: StrPath | None) -> list[Row]:
    places = set(places_of(plan, layer))
    found = [(problem, unit) for problem, unit in grouped(plan.layers) if places.intersection(unit)]
    problems = {each for problem, unit in found for each in (problem, *(plan.layers[n].problem for n in unit))}
    evidence = _PlanTrials(plan, trials_for(plan, problems, db))
    rows = list[Row]()
    for problem, unit in found:
        members = [plan.layers[place] for place in unit]
        for entry in (plan.layers[place] for place in unit if place in places):
            if len(unit) > 1:
                rows += evidence.fusion(problem, entry, members)
            rows += evidence.algorithms(entry, is_alone=len(unit) == 1)
    return list({tuple(row.values()): row for row in rows}.values())


class _PlanTrials:
    def __init__(self, plan: Plan, trials: Sequence[Trial]) -> None:
        self._trials = [trial for trial in trials if trial.config.threads <= plan.threads]
        self._sound = [trial for trial in sound(trials) if trial.config.threads <= plan.threads]
        self._failures = [trial for trial in trials if trial.status != "ok"]
        self._objective = OBJECTIVES.get(plan.objective, OBJECTIVES["time"])

    def algorithms(self, entry: PlanLayer, is_alone: bool) -> Iterator[Row]:
        """For a layer that runs fused, the margins are against the best way to run it alone."""
        chosen = entry.algorithm if is_alone else None
        yardstick = self._best(entry.problem, entry, chosen) or self._best(entry.problem, entry)
        rows = []
        for name in dict.fromkeys([*ALGORITHMS, *filter(None, [chosen])]):
            tried = _of(self._trials, entry.problem, name)
            best = self._best(entry.problem, entry, name)
            margin = self._margin([best], yardstick) if best and yardstick else None
            if name not in ALGORITHMS:
                outcome = "chosen"
                reason = "this release has no such algorithm, so defaults run instead"
            elif refused := refusal(name, entry.constrained_problem):
                outcome = "not applicable"
                reason = refused
            elif name == chosen:
                outcome = "chosen"
                reason = _why_chosen(entry, bool(best))
            elif margin is not None:
                outcome, reason = _outcome(margin, entry) if is_alone else ("alone", "")
            elif tried and (failed := _of(self._failures, entry.problem, name)):
                outcome = "failed"
                reason = f"{failed[-1].status}: {failed[-1].detail}"
            else:
                outcome = "not measured"
                reason = "the database has no comparable row from the plan's machine"
            rows.append(_row(entry, entry.problem, name, outcome, [best] if best else [], margin, len(tried), reason))
        yield from sorted(rows, key=lambda row: (row["outcome"] != "chosen", row["time_ms"] or math.inf))

    def fusion(self, problem: SizedProblem, entry: PlanLayer, members: Sequence[PlanLayer]) -> Iterator[Row]:
        fused = self._best(problem, entry)
        count = sum(trial.problem == problem for trial in self._trials)
        reason = f"it runs fused as {' + '.join(member.name for member in members)}"
        yield _row(
            entry, problem, entry.algorithm, "chosen", [fused] if fused else [], 0 if fused else None, count, reason
        )
        apart = [best for member in members if (best := self._best(member.problem, entry))]
        count = sum(any(trial.problem == member.problem for member in members) for trial in self._trials)
        if fused and len(apart) == len(members):
            margin = self._margin(apart, fused)
            outcome, reason = _outcome(margin, entry)
            yield _row(entry, problem, "apart", outcome, apart, margin, count, reason or "the sum of each layer's best")

    def _best(self, problem: SizedProblem, entry: PlanLayer, algorithm: str | None = None) -> Trial | None:
        """Where energy counts, only rows with the layer's own source of it compare."""
        trials = [trial for trial in self._sound if trial.problem == problem]
        if self._objective.watts_power:
            trials = [t for t in trials if t.energy_source == entry.energy_source] or trials
        ours = (trial for trial in trials if algorithm in (None, trial.config.algorithm))
        return min(ours, key=lambda trial: self._log_cost([trial]), default=None)

    def _margin(self, trials: Sequence[Trial], yardstick: Trial) -> float:
        return math.expm1(self._log_cost(trials) - self._log_cost([yardstick]))

    def _log_cost(self, trials: Sequence[Trial]) -> float:
        time_ms, energy_mj = _figures(trials)
        return float(self._objective.log_cost(math.log(time_ms), energy_mj / time_ms))


def _of(trials: Sequence[Trial], problem: SizedProblem, algorithm: str) -> list[Trial]:
    return [trial for trial in trials if (trial.problem, trial.config.algorithm) == (problem, algorithm)]


def _figures(trials: Sequence[Trial]) -> tuple[float, float]:
    return sum(t.steady_time_ms for t in trials), sum(t.steady_energy_mj for t in trials)


def _why_chosen(entry: PlanLayer, is_measured: bool) -> str:
    if entry.pinned:
        return "it is pinned"
    if entry.time_source == "predicted":
        return "the cost model expected it to be best"
    return "" if is_measured else "the database has no row of it from the plan's machine"


def _outcome(margin: float, entry: PlanLayer) -> tuple[str, str]:
    if abs(margin) <= TIE:
        return "tied", ""
    if margin > 0:
        return "lost", ""
    if entry.pinned or entry.time_source != "measured":
        return "better alone", "the layer is pinned" if entry.pinned else "the plan is from predictions: tune again"
    return "better alone", "it was no clear gain in the whole network, was left out of that run, or was measured since"


def _row(
    entry: PlanLayer,
    problem: SizedProblem,
    algorithm: str,
    outcome: str,
    best: Sequence[Trial],
    margin: float | None,
    trials: int,
    reason: str,
) -> Row:
    time_ms, energy_mj = _figures(best) if best else (None, None)
    config = best[0].config if len(best) == 1 else None
    return {
        "layer": entry.name,
        "shape": problem.shape_text,
        "algorithm": algorithm,
        "outcome": outcome,
        "time_ms": time_ms,
        "margin_percent": None if margin is None else round(100 * margin, 1),
        "threads": config and config.threads,
        "trials": trials,
        "energy_mj": energy_mj,
        "energy_source": " + ".join(sorted({str(trial.energy_source) for trial in best})) or None,
        "params": config and json.dumps(config.params),
        "reason": reason or None,
    }
