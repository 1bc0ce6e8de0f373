"""`autotune.study`: its options, its steps, and how long those will take."""

import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from numbers import Integral

from autotune.core.problem import Assignment, Config, SizedProblem
from autotune.core.rows import Row
from autotune.costmodel.defaults import default_config
from autotune.costmodel.space import STAND_IN, SpaceLike
from autotune.energy import meters
from autotune.energy.estimate import MOST_ROWS
from autotune.errors import AutotuneError, warn
from autotune.files.access import StrPath
from autotune.graph.model import ModelLike
from autotune.graph.sizes import InputSize
from autotune.jit.host import Host
from autotune.system import cores, limits
from autotune.system.affinity import CpuList, pinned
from autotune.tools.study.cells import StudyCell, fastest
from autotune.tools.study.figure import check_drawable, draw
from autotune.tools.study.layers import LayerStudy, contenders
from autotune.tools.study.rows import BEST_OF, layer_rows, network_rows
from autotune.tuning.context import BUSY_ADVICE, TuningContext
from autotune.tuning.measure.layer_runner import LayerRunner
from autotune.tuning.measure.load_monitor import BusyError
from autotune.tuning.measure.network_runner import NetworkRunner
from autotune.tuning.measure.sandbox import Sandbox
from autotune.tuning.options import CheckedOptions, TuningOptions, listed_algorithms, listed_sizes, listed_spaces
from autotune.tuning.progress import running
from autotune.tuning.workload import Section

_Cells = Mapping[SizedProblem, Mapping[str, StudyCell]]

_FEWEST_REPEATS = 3
_NETWORK_SECONDS = 60  # for the race of whole networks, unless that has all its rounds sooner
_NETWORK_RUNS = 100
# For the estimate of the time: what a candidate takes to compile and check, and a race of the algorithms to set up.
_CANDIDATE_SECONDS = 0.06
_RACE_SECONDS = 0.1
_LAYER_RUNS = 12  # in one timing
_USUAL_FLOPS = 5e10  # a second, on one core


@limits.explaining_exhaustion("the study")
def study(
    model: ModelLike,
    *,
    threads: int | None = None,
    candidates: int = 48,
    repeats: int = 21,
    figure: StrPath | None = None,
    db: StrPath | None = None,
    batch_size: int | None = None,
    input_shape: InputSize | None = None,
    inputs: StrPath | None = None,
    weights: StrPath | None = None,
    algorithms: str | Sequence[str] | None = None,
    space: SpaceLike | Sequence[SpaceLike] | None = None,
    meter: meters.MeterLike = "auto",
    rails: str | Sequence[str] | None = None,
    static_watts: float | None = None,
    core_watts: float | None = None,
    cpus: CpuList | None = None,
    seed: int = 0,
    progress: bool = False,
) -> list[Row]:
    """Give every algorithm equal effort on every layer, and then time the network under each alone and under best-of.

    The arguments are those of `autotune study`. There is a row for each layer and algorithm, and then the network's.
    """
    started = time.perf_counter()
    for name, count, least in ("candidates", candidates, 1), ("repeats", repeats, _FEWEST_REPEATS):
        if isinstance(count, bool) or not isinstance(count, Integral) or count < least:
            raise AutotuneError(f"the number of {name} must be a whole number, at least {least}, not {count!r}")
    request = TuningOptions(
        model=model,
        threads=threads,
        db=db,
        batch_size=batch_size,
        input_shapes=listed_sizes(input_shape),
        inputs=inputs,
        weights=weights,
        algorithms=listed_algorithms(algorithms),
        spaces=listed_spaces(space),
        meter=meter,
        rails=rails,
        static_watts=static_watts,
        core_watts=core_watts,
        cpus=cpus,
        seed=seed,
    )
    checked = CheckedOptions(request)
    if len(checked.workload.sections) > 1:
        raise AutotuneError("a study is of one input size: give each input's shape once")
    [section] = checked.workload.sections
    if not section.layers:
        raise AutotuneError("the model has no convolution or product with constant weights to study")
    if not section.network:  # a list repeats each entry by its count
        section = replace(section, layers=list(dict.fromkeys(section.layers)))
    if figure is not None:
        check_drawable(figure, len(section.layers))

    with ExitStack() as stack:
        stack.enter_context(pinned(checked.cpus))
        host = Host.detect()
        most_threads = checked.threads(host.machine, cores.default_threads())
        gauge = stack.enter_context(meters.gauge_for(meter, checked.rails))
        store = stack.enter_context(checked.store())
        context = checked.context(checked.space(host.target, most_threads, None), host.machine, store, gauge)
        context.energy.learn(store.metered(host.machine, MOST_ROWS))
        if progress:
            print(_forecast(section, context, candidates, repeats), file=sys.stderr)
        tick = stack.enter_context(running(started, math.inf, progress, "studying"))
        sandbox = stack.enter_context(Sandbox(host))
        timer = LayerRunner(sandbox, checked.workload.cold_floats, context.seed, context.energy)
        layers = LayerStudy((problem for _, problem in section.layers), context, timer, store, tick)
        layers.search(candidates)
        layers.repeat(repeats)
        timer.release()
        rows = list(layer_rows(section.layers, layers.cells, context.space.algorithms, context.energy.estimate))
        if figure is not None:
            draw(rows, figure, f"{host.machine.cpu} ({host.machine.isa}), threads: {most_threads}")
        if section.network:
            try:
                runner = NetworkRunner(section.network, context, sandbox)
                rows += _whole_network(runner, _assignments(section, layers.cells, context), tick)
            except AutotuneError as error:
                warn(f"the whole network is left out, as it could not be timed: {error}")
    return rows


def _forecast(section: Section, context: TuningContext, candidates: int, repeats: int) -> str:
    seconds, energy = 0.0, context.energy
    run_seconds = {problem: problem.flops / _USUAL_FLOPS / context.most_threads for _, problem in section.layers}
    for problem, each in run_seconds.items():
        cells = len(contenders(problem, context))
        readings = repeats + (candidates if energy.reads_every_candidate else 0)
        seconds += cells * (candidates * _CANDIDATE_SECONDS + (candidates + repeats) * _LAYER_RUNS * each)
        seconds += repeats * _RACE_SECONDS + cells * readings * energy.reading_seconds
    if section.network:
        networks = len(context.space.algorithms) + 1
        network_seconds = sum(run_seconds[problem] for _, problem in section.layers)
        seconds += min(networks * _NETWORK_RUNS * network_seconds, _NETWORK_SECONDS)
        seconds += networks * repeats * energy.reading_seconds
    return (
        f"The study will take an estimated {math.ceil(seconds / 60)} min: {candidates} candidates and {repeats} "
        f"repeats for each algorithm, on each of {len(run_seconds)} shapes"
    )


def _assignments(section: Section, cells: _Cells, context: TuningContext) -> dict[str, Assignment]:
    """No layers are fused, since only one algorithm could do that. The stand-in takes a layer that another cannot.

    An algorithm that takes no layer at all is left out.
    """

    def best(problem: SizedProblem, *names: str) -> Config:
        leader = fastest(cells[problem][name] for name in names if name in cells[problem])
        if leader and leader.best:
            return leader.best
        if STAND_IN not in names:
            return best(problem, STAND_IN)
        hardware = context.hardware
        return default_config(problem, context.most_threads, hardware.target, hardware.machine, (STAND_IN,))

    choices: dict[str, Sequence[str]] = {name: [name] for name in context.space.algorithms}
    choices[BEST_OF] = [*context.space.algorithms, STAND_IN]
    assignments: dict[str, Assignment] = {
        label: {(place,): best(problem, *names) for place, (_, problem) in enumerate(section.layers)}
        for label, names in choices.items()
    }
    return {
        label: assignment
        for label, assignment in assignments.items()
        if label == BEST_OF or any(config.algorithm == label for config in assignment.values())
    }


def _whole_network(
    runner: NetworkRunner, assignments: Mapping[str, Assignment], progress: Callable[[str], None]
) -> list[Row]:
    def tick() -> None:
        progress("timing the network")

    for assignment in assignments.values():
        tick()
        runner.build(assignment)
    timings = runner.race(list(assignments.values()), time.perf_counter() + _NETWORK_SECONDS, tick)
    if any(timing.is_disturbed for timing in timings):
        raise BusyError(f"the machine is too busy: {BUSY_ADVICE}")
    timings = runner.meter(timings, math.inf, tick)
    by_label = {
        label: next(timing for timing in timings if timing.assignment == assignment)
        for label, assignment in assignments.items()
    }
    return list(network_rows(by_label))
