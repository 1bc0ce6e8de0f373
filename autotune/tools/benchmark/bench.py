"""`autotune.bench`: a model's latency and throughput, alone or against the other engines that are installed."""

import functools
import math
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path

import numpy as np
import onnx

from autotune import __version__
from autotune.core.accuracy import TOLERANCE
from autotune.core.rows import Row, rounded
from autotune.errors import AutotuneError, warn
from autotune.files.access import StrPath
from autotune.graph import zoo
from autotune.graph.from_pytorch import proto_of
from autotune.graph.model import ModelLike
from autotune.graph.sample_inputs import Feed, asking_for_samples, batch_of, size_of
from autotune.graph.sizes import InputSize
from autotune.plan.plan import Plan
from autotune.session.loaded_model import LoadedModel
from autotune.session.model_code import ModelCode
from autotune.session.session import Session
from autotune.system import cores
from autotune.system.affinity import CpuList, pinned
from autotune.tools.benchmark.engines import OURS, PEERS
from autotune.tools.benchmark.race import (
    Entrant,
    Length,
    installed_peers,
    race,
    race_stream,
    stream_turns,
    stream_warmup,
)
from autotune.tuning.measure.race import Race, elapsed_ms

DEFAULT_SECONDS = 3
DEFAULT_WARMUP = 3
_WORST_OVER_MEAN = 10


def bench(
    model: ModelLike,
    plan: Plan | StrPath | None = None,
    threads: int | None = None,
    *,
    runs: int | None = None,
    duration: float | None = None,
    warmup: int | None = None,
    compare: bool | str | Sequence[str] = False,
    batch_size: int | None = None,
    input_shape: InputSize | None = None,
    inputs: StrPath | None = None,
    weights: StrPath | None = None,
    cpus: CpuList | None = None,
    strict: bool = False,
) -> list[Row]:
    """Time `Session.run`, for so many `runs` or else for `duration` seconds, after `warmup` runs that are left out.

    The arguments are those of `autotune bench`. `compare` is True for every installed peer, or a list of them.
    There is a row for each engine, ours first.

    `inputs` of several sizes are a stream: by default each feed runs once, with no warm-up, and compiling counts.
    """
    length = checked_length(DEFAULT_WARMUP if warmup is None else warmup, runs, duration)
    peers = _peers(compare)
    loaded_model = LoadedModel(model, plan, threads, weights, cpus, strict)
    samples = loaded_model.samples(inputs, batch_size, input_shape)
    feeds = samples.feeds[:1]
    if len({size_of(loaded_model.model, feed) for feed in samples.feeds}) > 1:
        feeds = samples.feeds
        length = replace(length, warmup=warmup or 0, seconds=duration)
    if peers:
        return _compared(loaded_model, model, weights, feeds, peers, length)
    with Session._of(loaded_model) as session:
        if len(feeds) > 1:
            times_ms = _time_stream(session, feeds, length)
        else:
            session._compile(feeds[0])
            run = functools.partial(session.run, None, feeds[0])
            with asking_for_samples(inputs is None):
                times_ms = _time_alone(run, length)
    return [_row(OURS, __version__, loaded_model.threads, _batches(feeds, length, len(times_ms)), times_ms)]


def _time_alone(run: Callable[[], object], length: Length) -> list[float]:
    for _ in range(length.warmup):
        run()
    alone = Race[Callable[[], object], float]([run], fewest=1)
    left_ms = 1e3 * (length.seconds or math.inf)
    for _ in alone.rounds(most=length.runs or math.inf):
        time_ms = elapsed_ms(run)
        alone.record({run: time_ms})
        if (left_ms := left_ms - time_ms) <= 0:
            break
    return alone.results(run)


def _time_stream(session: Session, feeds: Sequence[Feed], length: Length) -> list[float]:
    runs = [functools.partial(session.run, None, feed) for feed in feeds]
    session._prepare()
    for number in stream_warmup(len(feeds), length):
        runs[number]()
    times_ms: list[float] = []
    for turn in stream_turns(len(feeds), length, lambda: sum(times_ms)):
        times_ms.extend(elapsed_ms(runs[number]) for number in turn)
    return times_ms


def _batches(feeds: Sequence[Feed], length: Length, runs: int) -> list[int]:
    """The batch size of each timed run."""
    sizes = [batch_of(array.shape for array in feed.values() if isinstance(array, np.ndarray)) for feed in feeds]
    return [sizes[(length.warmup + number) % len(sizes)] for number in range(runs)]


def checked_length(warmup: object, runs: object, duration: object) -> Length:
    if runs is not None and duration is not None:
        raise AutotuneError("give either a number of runs or a duration, not both")
    for name, count, least in ("warm-up runs", warmup, 0), ("runs", 1 if runs is None else runs, 1):
        if isinstance(count, bool) or not isinstance(count, Integral) or not least <= int(count) <= 10**9:
            raise AutotuneError(f"the number of {name} must be a whole number from {least} to 10**9, not {count!r}")
    seconds = DEFAULT_SECONDS if duration is None else duration
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < float(seconds) < math.inf:
        raise AutotuneError(f"the duration must be a number of seconds above 0, not {duration!r}")
    assert isinstance(warmup, Integral)
    return Length(int(warmup), int(runs)) if isinstance(runs, Integral) else Length(int(warmup), None, float(seconds))


def _peers(compare: bool | str | Sequence[str]) -> dict[str, str]:
    if not compare:
        return {}
    installed = installed_peers()
    if compare is True:
        if not installed:
            raise AutotuneError(f"none of {', '.join(PEERS)} is installed to compare with: pip install onnxruntime")
        return installed
    if not isinstance(compare, Sequence):
        raise AutotuneError(f"compare must be True or a list of engines' names, not {compare!r}")
    names = [str(name).strip().lower() for name in (compare.split(",") if isinstance(compare, str) else compare)]
    for name in names:
        if name not in installed:
            cause = f"{name} is not installed: install it with pip" if name in PEERS else f"there is no peer {name!r}"
            raise AutotuneError(f"{cause}. The peers are {', '.join(PEERS)}")
    return {name: installed[name] for name in names}


def _compared(
    loaded_model: LoadedModel,
    model: ModelLike,
    weights: StrPath | None,
    feeds: Sequence[Feed],
    peers: dict[str, str],
    length: Length,
) -> list[Row]:
    threads, outputs = loaded_model.threads, [port.name for port in loaded_model.model.outputs]
    code = ModelCode(loaded_model)
    for shapes in dict.fromkeys(tuple((name, np.shape(value)) for name, value in feed.items()) for feed in feeds):
        code.first_executable(dict(shapes))  # what does not fit is reported here, not in a child's log
    with tempfile.TemporaryDirectory() as folder, pinned(loaded_model.cpus):
        is_ours = loaded_model.plan and not loaded_model.host.machine.cpu_differences(loaded_model.plan.machine)
        plan = os.path.join(folder, "plan.json") if is_ours else None
        if plan and loaded_model.plan:
            loaded_model.plan.save(plan)
        entrants = {OURS: Entrant(OURS, plan)} | {name: Entrant(name) for name in peers}
        path = _as_file(model, weights, Path(folder, "model.onnx"))
        cpus = cores.first_cpus(threads)
        if len(feeds) > 1:
            results = race_stream(entrants, path, feeds, outputs, threads, cpus, length)
        else:
            results = race(entrants, path, feeds[0], outputs, threads, cpus, length)
    rows, versions = [], {OURS: __version__} | peers
    tolerance, types = _tolerance(loaded_model), _narrow_types(loaded_model)
    for name, result in results.items():
        if not (error := result.error_from(results[OURS])) <= tolerance:
            warn(f"{name}'s outputs differ from ours by {error:.1e} of the largest, which is over {tolerance:g}")
        # A median would hide what a stream's new sizes cost.
        speedup = (
            sum(result.times_ms) / sum(results[OURS].times_ms) if len(feeds) > 1 else result.ratio_to(results[OURS])
        )
        against = {"our_speedup": round(speedup, 3), "error": rounded(error)}
        row = _row(name, versions[name], threads, _batches(feeds, length, len(result.times_ms)), result.times_ms)
        rows.append(row | against | {"agrees": error <= tolerance, "settings": result.settings})
    if types:
        rows[0]["settings"] = f"{results[OURS].settings}, with layers narrowed to {types}"
    return rows


def _narrow_types(loaded_model: LoadedModel) -> str:
    return " and ".join(sorted({each.dtype.name for each in loaded_model.model.narrowings.values()}))


def _tolerance(loaded_model: LoadedModel) -> float:
    """With narrowed layers, one feed's largest error may be several times the plan's mean one."""
    precision = loaded_model.precision
    if precision is None:
        return TOLERANCE
    mean_error = precision.max_error or (precision.accuracy.worst.high if precision.accuracy else math.inf)
    return _WORST_OVER_MEAN * mean_error


def _as_file(model: ModelLike, weights: StrPath | None, spare: Path) -> Path:
    if isinstance(model, str | os.PathLike) and os.path.isfile(model):
        return Path(model)
    if isinstance(model, str):
        model = zoo.build(model) if weights is None else zoo.load(model, weights)
    elif not isinstance(model, bytes | bytearray | memoryview | onnx.ModelProto):
        model = proto_of(model)
    spare.write_bytes(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)
    return spare


def _row(engine: str, version: str, threads: int, batches: Sequence[int], times_ms: Sequence[float]) -> Row:
    median, p90, p99 = np.percentile(times_ms, [50, 90, 99])
    figures = {"median_ms": median, "p90_ms": p90, "p99_ms": p99, "mean_ms": np.mean(times_ms)}
    figures["samples_per_s"] = 1e3 * sum(batches) / sum(times_ms)
    what = {"engine": engine, "version": version, "threads": threads, "batch": max(batches), "runs": len(times_ms)}
    return what | {name: rounded(figure, 5) for name, figure in figures.items()}
