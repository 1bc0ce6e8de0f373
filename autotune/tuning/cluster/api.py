"""One tuning run on a cluster, from a request to a plan for each kind of machine."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from autotune.core.machine import Machine
from autotune.costmodel.hardware import Hardware
from autotune.errors import AutotuneError
from autotune.plan.values import PlanContents
from autotune.store import Store
from autotune.tuning import budget
from autotune.tuning.cluster.client import Cluster, Worker
from autotune.tuning.cluster.dispatch import Dispatch, MachineWork, side_by_side
from autotune.tuning.cluster.shards import Shard, shards_of
from autotune.tuning.cluster.worker import ShardJob
from autotune.tuning.context import TuningContext
from autotune.tuning.options import CheckedOptions, TuningOptions
from autotune.tuning.progress import running
from autotune.tuning.result import TuningResult
from autotune.tuning.tuner import Tuner

_OTHER_ROWS = 1000  # of other shapes, which refine the cost model on a worker


def run_on_cluster(
    request: TuningOptions,
    address: str,
    started: float,
    existing: Callable[[CheckedOptions, Mapping[Machine, int]], Sequence[PlanContents | None]],
) -> list[TuningResult]:
    """Tune on a cluster's workers.

    `existing` gives each kind of machine's earlier plan, from its thread count, before anything is measured.
    """
    if request.cpus is not None:
        raise AutotuneError("--cpus does not go with --cluster: start each worker on its processors, with taskset")
    if request.max_error is not None or request.max_drop is not None:
        raise AutotuneError("an error bound does not go with --cluster, whose workers lack the model: tune on each")
    if request.machine is not None:
        raise AutotuneError("--cluster plans for each of its own machines: leave out --machine")
    checked = CheckedOptions(request)
    meter = str(request.meter) if checked.budget else "none"
    rails = checked.rails if checked.budget else []
    with closing(Cluster(address, meter, rails)) as cluster:
        workers = cluster.first_workers(budget.worker_wait_seconds(checked.budget))
        samples = {worker.machine: worker for worker in sorted(workers, key=lambda s: s.machine.fingerprint)}
        threads = {machine: checked.threads(machine, each.threads) for machine, each in samples.items()}
        plans = dict(zip(samples, existing(checked, threads), strict=True))
        spaces = {kind: checked.space(each.target, threads[kind], plans[kind]) for kind, each in samples.items()}
        with checked.store() as store, running(started, checked.budget, request.progress) as progress:
            store.call_while_waiting(lambda: progress("waiting for the database"))

            def tuner(machine: Machine) -> Tuner:
                context = checked.context(spaces[machine], machine, store)
                return Tuner(checked.workload, context, store, plans[machine], progress)

            tuners = {machine: tuner(machine) for machine in samples}
            if not checked.budget:
                return [each.predict() for each in tuners.values()]
            problems = len({problem for _, problem in checked.workload.layers})
            deadline = budget.cluster_deadline(started, checked.budget, len(samples), problems)
            kinds = []
            for machine, each in tuners.items():
                count = len(side_by_side(worker for worker in workers if worker.machine == machine))
                shards = shards_of(each.layer_groups, count, deadline - time.perf_counter())
                context = checked.context(spaces[machine], machine, store)
                kinds.append(MachineWork(machine, shards, functools.partial(_job, checked, context, store)))
            Dispatch(cluster, kinds, store, deadline).run(progress)
            _check_workers(kinds)
            outcomes = [_concluded(tuners[kind.machine], kind, request.exhaustive) for kind in kinds]
            for outcome in outcomes:
                store.add_tuning(outcome.plan.machine, checked.record(outcome, started, load=None))
            return outcomes


def _check_workers(kinds: Sequence[MachineWork]) -> None:
    """Refuse to make plans if every worker was lost, or if a kind's were before they had measured anything."""
    is_deserted = all(kind.is_abandoned for kind in kinds)
    for kind in kinds:
        if is_deserted or (kind.trouble and kind.is_unfinished and not kind.measured):
            raise AutotuneError(
                f"tuning on the cluster was cut short, as {kind.trouble}, so no plan is written. "
                f"The {sum(each.measured for each in kinds)} trials so far are stored: start workers, and run again"
            )


def _job(
    checked: CheckedOptions,
    context: TuningContext,
    store: Store,
    shard: Shard,
    worker: Worker,
    seconds: float,
    most_seconds: float,
) -> ShardJob:
    machine = worker.machine
    problems = shard.problems
    limits = store.limits(machine)
    others = [trial for _, trial in store.trials(machine, newest=_OTHER_ROWS) if trial.problem not in problems]
    return ShardJob(
        layer_groups=shard.layer_groups,
        context=replace(context, hardware=Hardware.of(machine, worker.target, limits)),
        limits=limits,
        earlier=[*others, *(trial for _, trial in store.trials(machine, problems))],
        cold_floats=checked.workload.cold_floats,
        meter=str(checked.request.meter),
        rails=checked.rails,
        claims=worker.claims,
        seconds=seconds,
        most_seconds=most_seconds,
        stop="exhausted" if checked.request.exhaustive else "early",
    )


def _concluded(tuner: Tuner, kind: MachineWork, exhaustive: bool) -> TuningResult:
    outcome = tuner.conclude(not kind.is_unfinished, exhaustive, kind.trouble is not None)
    return replace(outcome, measured=kind.measured, failed=kind.failed, reused=max(0, outcome.reused - kind.measured))
