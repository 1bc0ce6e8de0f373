"""`autotune.tune`, and the run behind both it and the command."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from autotune.core.machine import Machine
from autotune.costmodel.space import SpaceLike
from autotune.datasets.feeds import Inputs
from autotune.datasets.presets import ImageOptions
from autotune.energy import meters
from autotune.errors import AutotuneError
from autotune.files import locations
from autotune.files.access import StrPath
from autotune.graph.from_pytorch import with_examples
from autotune.graph.model import ModelLike
from autotune.graph.sizes import InputSize
from autotune.jit.host import Host
from autotune.plan import folder
from autotune.plan.narrowed import in_float32
from autotune.plan.plan import Plan, plan_from
from autotune.plan.values import PlanContents
from autotune.store import find_machine
from autotune.system import cores, limits
from autotune.system.affinity import CpuList, pinned
from autotune.system.backends import SYSTEM
from autotune.tuning.budget import run_deadline
from autotune.tuning.destination import identity_of, with_late_pins
from autotune.tuning.long_lists import within_budget
from autotune.tuning.options import CheckedOptions, TuningOptions, listed_algorithms, listed_sizes, listed_spaces
from autotune.tuning.precision.bounds import Metric
from autotune.tuning.precision.tuner import PrecisionTuner
from autotune.tuning.progress import running
from autotune.tuning.result import TuningResult
from autotune.tuning.tuner import Tuner


def tune(
    model: ModelLike,
    *,
    threads: int | None = None,
    budget: float | None = None,
    db: StrPath | None = None,
    batch_size: int | None = None,
    input_shape: InputSize | Sequence[InputSize] | None = None,
    inputs: Inputs | None = None,
    weights: StrPath | None = None,
    algorithms: str | Sequence[str] | None = None,
    objective: str | None = None,
    max_latency: float | None = None,
    meter: meters.MeterLike = "auto",
    rails: str | Sequence[str] | None = None,
    static_watts: float | None = None,
    core_watts: float | None = None,
    cpus: CpuList | None = None,
    space: SpaceLike | Sequence[SpaceLike] | None = None,
    exhaustive: bool = False,
    seed: int = 0,
    cost_model: StrPath | None = None,
    existing: Plan | StrPath | None = None,
    progress: bool = False,
    max_error: float | None = None,
    max_drop: float | None = None,
    metric: Metric | None = None,
    truth: StrPath | None = None,
    labels: StrPath | None = None,
    preset: str | None = None,
    machine: str | None = None,
    example_inputs: Any = None,
) -> Plan:
    """Find the best way to run each of a model's convolutions and products on this machine, within `budget` seconds.

    The arguments are those of `tune-network`. `input_shape` is a shape, a dict of shapes by input name,
    or a list of either to tune several sizes into one plan. `inputs` is a list of feeds, a file or a folder of them
    or of images, or a recording, and gives one plan for all their sizes. `existing` is an earlier plan or its file,
    whose choices stand unless they are beaten.

    With `max_error` or `max_drop`, layers may run in int16 or int8. `metric(outputs, index)` scores the outputs for
    the feed at that index of `inputs`. Higher is better, and `max_drop` is in its units.

    `example_inputs` are for a model that is a `torch.nn.Module`.
    """
    started = time.perf_counter()
    request = TuningOptions(
        model=with_examples(model, example_inputs),
        machine=machine,
        threads=threads,
        budget=budget,
        db=db,
        batch_size=batch_size,
        input_shapes=listed_sizes(input_shape),
        inputs=inputs,
        algorithms=listed_algorithms(algorithms),
        objective=objective,
        max_latency=max_latency,
        meter=meter,
        rails=rails,
        static_watts=static_watts,
        core_watts=core_watts,
        cpus=cpus,
        spaces=listed_spaces(space),
        weights=weights,
        exhaustive=bool(exhaustive),
        seed=seed,
        cost_model=cost_model,
        existing=existing,
        progress=progress,
        max_error=max_error,
        max_drop=max_drop,
        metric=metric,
        truth=truth,
        labels=labels,
        images=ImageOptions(preset),
    )

    def earlier(checked: CheckedOptions, machine: Machine, most_threads: int) -> PlanContents | None:
        if isinstance(existing, str | os.PathLike) and folder.is_folder(existing):
            found = folder.earlier_in(existing, machine, identity_of(checked.workload), most_threads)
            return plan_from(found, "existing")
        return plan_from(existing, "existing")

    return run(request, started, earlier).plan


@limits.explaining_exhaustion("tuning")
def run(
    request: TuningOptions, started: float, earlier: Callable[[CheckedOptions, Machine, int], PlanContents | None]
) -> TuningResult:
    """Tune on this machine, or predict for another. The budget counts from `started`, by `time.perf_counter`.

    `earlier` reads the plan to beat, for a machine and its thread limit. It is asked again at the end, for new pins.
    """
    load = SYSTEM.load_average()
    checked = CheckedOptions(request)
    with ExitStack() as stack:
        stack.enter_context(pinned(checked.cpus))
        host, default_threads = _host_and_threads(request)
        machine = host.machine
        threads = checked.threads(machine, default_threads)
        existing = earlier(checked, machine, threads)
        space = checked.space(host.target, threads, existing)
        gauge = stack.enter_context(meters.gauge_for(request.meter, checked.rails)) if checked.budget else None
        store = stack.enter_context(checked.store())
        progress = stack.enter_context(running(started, checked.budget, request.progress))
        store.call_while_waiting(lambda: progress("waiting for the database"))
        context = checked.context(space, machine, store, gauge)
        deadline = run_deadline(started, checked.budget)
        plain = existing and in_float32(existing)
        if goal := checked.precision_goal:
            outcome = PrecisionTuner(checked.workload, goal, context, store, existing, progress).run(deadline)
        elif checked.budget:
            workload = within_budget(checked.workload, checked.budget, store, machine, existing)
            outcome = Tuner(workload, context, store, plain, progress).run(deadline, request.exhaustive)
        else:
            outcome = Tuner(checked.workload, context, store, plain, progress).predict()
        if checked.budget:
            store.add_tuning(machine, checked.record(outcome, started, load and round(load, 2)))
    with suppress(AutotuneError):  # a pipe reads only once, and a file may be gone by now
        latest = earlier(checked, machine, threads)
        outcome = replace(outcome, plan=with_late_pins(outcome.plan, checked.workload, existing, latest))
    return outcome


def _host_and_threads(request: TuningOptions) -> tuple[Host, int]:
    """Return the machine to plan for, and its usual thread count. Another's is the most that it has measured with."""
    if request.machine is None:
        return Host.detect(), cores.default_threads()
    machine, threads = find_machine(locations.database(request.db), request.machine)
    return Host.of(machine), threads or machine.cores
