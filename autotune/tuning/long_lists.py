"""Cutting a long list of shapes down to what a budget has time for."""

from collections import Counter
from dataclasses import replace

from autotune.core.machine import Machine
from autotune.core.problem import SizedProblem
from autotune.errors import warn
from autotune.plan.values import PlanContents
from autotune.store import Store
from autotune.tuning.budget import affordable_shapes
from autotune.tuning.workload import Workload


def within_budget(
    workload: Workload, budget_seconds: float, store: Store, machine: Machine, existing: PlanContents | None
) -> Workload:
    """Keep the shapes that have rows or an entry already, and the costliest of the others.

    A shape that a plan lacks takes its default, which is all that a tuning with no time for it could have given.
    """
    flops = Counter[SizedProblem]()
    for _, problem in workload.layers:
        flops[problem.as_stored] += problem.flops
    most = affordable_shapes(budget_seconds)
    if workload.networks or len(flops) <= most:
        return workload
    known = {trial.problem for _, trial in store.trials(machine, flops)}
    known |= {entry.problem for entry in existing.layers} if existing else set()
    left_out = set([problem for problem, _ in flops.most_common() if problem not in known][int(most) :])
    if left_out:
        warn(
            f"the budget has no time for the {len(left_out)} cheapest of the {len(flops)} shapes, so the plan leaves "
            "them to their defaults: run again, or predict them all with --budget 0"
        )
    [section] = workload.sections
    kept = [(name, problem) for name, problem in section.layers if problem.as_stored not in left_out]
    return replace(workload, sections=[replace(section, layers=kept)])
