"""`autotune.profile`: where a model's time goes, beside what the machine's measured limits allow."""

import functools
import operator
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from autotune.compiler.op_info import OpInfo
from autotune.core.rows import Row, rounded
from autotune.errors import AutotuneError
from autotune.files import locations
from autotune.files.access import StrPath, check_writable, write_atomically
from autotune.graph.model import ModelLike
from autotune.graph.sample_inputs import Feed, asking_for_samples
from autotune.graph.size_mix import SizeMix
from autotune.graph.sizes import InputSize
from autotune.jit.cache import CodeCache
from autotune.plan.plan import Plan
from autotune.runtime import peak_rates
from autotune.runtime.first_region import FirstRegion, PlainToolchain
from autotune.runtime.program import Program
from autotune.runtime.regions import Workspace
from autotune.runtime.stopwatch import Stopwatch
from autotune.runtime.thread_pool import ThreadPool
from autotune.runtime.weights import PackedWeights
from autotune.session.loaded_model import LoadedModel
from autotune.system.affinity import CpuList, pinned
from autotune.tools.benchmark.bench import DEFAULT_WARMUP, checked_length
from autotune.tools.benchmark.race import Length
from autotune.tools.benchmark.trace import chrome_trace, traced_runs
from autotune.tuning.measure.race import Race, elapsed_ms

_TRACED_RUNS = 3
_SIZE_POWERS = 18, 27  # of the bytes that a bandwidth is measured on
COLUMNS = (
    *("layer", "op_type", "shape", "algorithm", "count", "threads", "time_ms", "share_percent", "mflop", "mb"),
    *("gflops", "peak_percent", "gb_per_s", "bound", "limit_percent"),
)


@dataclass(frozen=True)
class Profile:
    layers: list[Row]
    op_types: list[Row]
    runs: int
    total_ms: float
    unprofiled_ms: float  # in runs that alternated with the profiled ones
    threads: int
    peak_gflops: float  # on that many


@dataclass(frozen=True)
class _Cost:
    """One part's time, and the least that its arithmetic and its bytes would each take."""

    part: OpInfo
    time_ms: float
    flops: int | None
    size: int | None
    compute_ms: float
    memory_ms: float


def profile(
    model: ModelLike,
    plan: Plan | StrPath | None = None,
    threads: int | None = None,
    *,
    by: str = "layer",
    trace: StrPath | None = None,
    runs: int | None = None,
    duration: float | None = None,
    batch_size: int | None = None,
    input_shape: InputSize | None = None,
    inputs: StrPath | None = None,
    weights: StrPath | None = None,
    cpus: CpuList | None = None,
) -> list[Row]:
    """A row for each layer in the order of running, or with `by="op"` for each operator type.

    The arguments are those of `autotune profile`. `trace` is a file to write a Chrome trace to.
    """
    if by not in ("layer", "op"):
        raise AutotuneError(f"a profile is by 'layer' or by 'op', not by {by!r}")
    found = measure(model, plan, threads, trace, runs, duration, batch_size, input_shape, inputs, weights, cpus)
    return found.layers if by == "layer" else found.op_types


def measure(
    model: ModelLike,
    plan: Plan | StrPath | None,
    threads: int | None,
    trace: StrPath | None,
    runs: int | None,
    duration: float | None,
    batch_size: int | None,
    input_shape: InputSize | None,
    inputs: StrPath | None,
    weights: StrPath | None,
    cpus: CpuList | None,
) -> Profile:
    length = checked_length(DEFAULT_WARMUP, runs, duration)
    if trace is not None:
        check_writable(trace, "trace")
    loaded_model = LoadedModel(model, plan, threads, weights, cpus)
    samples = loaded_model.samples(inputs, batch_size, input_shape)
    feed = samples.feeds[0] if len(samples.calls) == 1 else SizeMix(loaded_model.model, samples).spread()[0]
    return _measure(loaded_model, feed, inputs is None, length, trace)


def _measure(loaded_model: LoadedModel, feed: Feed, is_made_up: bool, length: Length, trace: StrPath | None) -> Profile:
    cache = CodeCache(loaded_model.host.target, locations.code_cache())
    weights = PackedWeights()
    toolchain = PlainToolchain(
        lambda graph, is_first: loaded_model.executable(graph, loaded_model.choices(graph, is_first)),
        lambda executable, arena: Program(executable, cache, weights, arena=arena),
    )
    code = FirstRegion(loaded_model.model, toolchain)
    with pinned(loaded_model.cpus), closing(Workspace(ThreadPool(cache))) as workspace:
        thread_pool = workspace.thread_pool
        run = functools.partial(code.run, feed, workspace, is_exact=True)
        stopwatch = Stopwatch(functools.partial(code.run, is_exact=True), workspace)
        code.variant(code.signature(feed), is_exact=True)  # an error in compiling is no fault of the input's
        with asking_for_samples(is_made_up):
            for _ in range(length.warmup):
                stopwatch.learn(feed, lambda _, program, inputs: program.run(inputs, thread_pool))
        threads = min(max(each.threads for each in workspace.programs.values()), loaded_model.host.machine.cores)
        peak = peak_rates.peak_gflops(threads, thread_pool, cache)
        parts_ms, plain_ms = _alternate(functools.partial(stopwatch.times_ms, feed), run, length)
        if trace is not None:
            runs = traced_runs(run, workspace, stopwatch, _TRACED_RUNS)
            write_atomically(trace, chrome_trace(loaded_model.model.label, stopwatch.parts, runs).encode(), "trace")
        peak = max(peak, peak_rates.peak_gflops(threads, thread_pool, cache))
        read = functools.cache(lambda power: peak_rates.read_gb_per_s(2**power, threads, thread_pool, cache))

        def bandwidth(size: int) -> float:
            return read(int(np.clip(size.bit_length() - 1, *_SIZE_POWERS)))

        costs = _costs(stopwatch, _typical(parts_ms), loaded_model.host.target.lanes, peak, bandwidth)
    total, kinds = sum(cost.time_ms for cost in costs), dict[str, list[_Cost]]()
    for cost in costs:
        kinds.setdefault(cost.part.op_type, []).append(cost)
    by_time = sorted(kinds.values(), key=lambda each: -sum(cost.time_ms for cost in each))
    layers = [_without(_row([cost], total), "count") for cost in costs]
    op_types = [_without(_row(each, total), "layer", "shape") for each in by_time]
    return Profile(layers, op_types, len(plain_ms), total, float(_typical(plain_ms[:, None])[0]), threads, peak)


def _alternate(
    run_profiled: Callable[[], np.ndarray], run: Callable[[], object], length: Length
) -> tuple[np.ndarray, np.ndarray]:
    """Each part's time in each profiled run, and the times of the unprofiled runs between them."""
    for _ in range(length.warmup):
        run()
    race = Race[Callable[[], Any], Any](
        [run_profiled, functools.partial(elapsed_ms, run)], length.runs or length.rounds
    )
    race.run(operator.call, deadline=time.perf_counter() + (length.seconds or 0))
    profiled, plain = (np.array(race.results(entrant)) for entrant in race.running)
    return profiled, plain


def _typical(times: np.ndarray) -> np.ndarray:
    """The mean over the middle half of the runs. The parts' own medians would add up to less than any run takes."""
    order, cut = times.sum(axis=1).argsort(), (len(times) + 1) // 4
    return np.asarray(times[order[cut : len(times) - cut]].mean(axis=0))


def _costs(
    stopwatch: Stopwatch, times_ms: Iterable[float], lanes: int, peak: float, bandwidth: Callable[[int], float]
) -> list[_Cost]:
    """Weights come from wherever the whole network's fit. Tensors come from wherever the layer's own do."""
    parts = stopwatch.parts
    works = [part.schedule.work() if part.schedule else None for part in parts]
    all_weights, costs = sum(work.weight_bytes for work in works if work), []
    for place, (part, work, time_ms) in enumerate(zip(parts, works, times_ms, strict=True)):
        repeats = stopwatch.repeats[place] or 1  # the trips of a loop
        executed, weights = (2 * lanes * work.fmas, work.weight_bytes) if work else (part.flops or 0, 0)
        tensors = part.tensor_bytes or 0
        memory_ms = sum(size / bandwidth(home) for size, home in ((weights, all_weights), (tensors, tensors)) if size)
        size = None if part.tensor_bytes is None else repeats * (tensors + weights)
        flops = None if part.flops is None else repeats * part.flops
        compute_ms = repeats * executed / peak / 1e6
        costs.append(_Cost(part, max(float(time_ms), 1e-6), flops, size, compute_ms, repeats * memory_ms / 1e6))
    return costs


def _row(costs: Sequence[_Cost], total_ms: float) -> Row:
    parts, time_ms = [cost.part for cost in costs], sum(cost.time_ms for cost in costs)
    flops, size = _total(cost.flops for cost in costs), _total(cost.size for cost in costs)
    compute_ms, memory_ms = sum(cost.compute_ms for cost in costs), sum(cost.memory_ms for cost in costs)
    limit_ms = sum(max(cost.compute_ms, cost.memory_ms) for cost in costs) if flops is not None else 0
    figures = (
        *(parts[0].name, parts[0].op_type, parts[0].problem and parts[0].problem.shape_text),
        ", ".join(dict.fromkeys(part.config.algorithm if part.config else part.kind for part in parts)),
        *(len(parts), max(part.threads for part in parts), rounded(time_ms, 4), round(100 * time_ms / total_ms, 2)),
        *(None if count is None else rounded(count / 1e6, 4) for count in (flops, size)),
        None if flops is None else rounded(flops / time_ms / 1e6),
        None if flops is None else round(100 * compute_ms / time_ms, 1),
        None if size is None else rounded(size / time_ms / 1e6),
        ("compute" if compute_ms > memory_ms else "memory") if limit_ms else "python",
        round(100 * limit_ms / time_ms, 1) if limit_ms else None,
    )
    return dict(zip(COLUMNS, figures, strict=True))


def _total(counts: Iterable[int | None]) -> int | None:
    listed = list(counts)
    return None if None in listed else sum(filter(None, listed))


def _without(row: Row, *names: str) -> Row:
    return {name: value for name, value in row.items() if name not in names}
