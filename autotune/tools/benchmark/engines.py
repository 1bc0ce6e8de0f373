"""Each engine behind one interface, in a process of its own. All are held to float32.

This file runs as a script, and imports nothing of the package at the top: a race may be against another checkout.
It takes a case as JSON, then turns as JSON lines, and answers each with one.
"""

import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

_NamedArrays = dict[str, NDArray[Any]]
Inference = Callable[[_NamedArrays], list[Any]]

OURS = "conv-autotune"


@dataclass(frozen=True)
class Case:
    engine: str
    model: str
    inputs: list[str]
    outputs: list[str]
    threads: int
    cpus: list[int]
    folder: str  # has the feeds, and takes converted models
    plan: str | None = None
    package: str = ""  # the folder to import ours from
    feeds: int = 1  # several are a stream, whose sizes differ
    may_narrow: bool = False


def _ours(case: Case, feed: _NamedArrays) -> tuple[Inference, str]:
    sys.path.insert(0, case.package)
    os.environ.pop("AUTOTUNE_RECORD", None)  # these are no program's real calls
    import autotune

    session = autotune.Session(case.model, case.plan, case.threads)
    return lambda feed: session.run(None, feed), "with a plan" if case.plan else "with no plan"


def _onnxruntime(case: Case, feed: _NamedArrays) -> tuple[Inference, str]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = case.threads
    session = onnxruntime.InferenceSession(case.model, options, providers=["CPUExecutionProvider"])
    settings = f"CPUExecutionProvider, intra_op_num_threads={case.threads}, {options.graph_optimization_level.name}"
    return lambda feed: session.run(None, feed), settings


def _openvino(case: Case, feed: _NamedArrays) -> tuple[Inference, str]:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    model = core.read_model(case.model)
    if case.feeds == 1:
        model.reshape({name: list(array.shape) for name, array in feed.items()})
    precision = {} if case.may_narrow else {"INFERENCE_PRECISION_HINT": "f32"}
    settings = {"INFERENCE_NUM_THREADS": case.threads, **precision, "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    shapes = "static shapes" if case.feeds == 1 else "dynamic shapes"
    return lambda feed: list(request.infer(feed, share_inputs=True).to_tuple()), f"{_listed(settings)}, {shapes}"


def _mnn(case: Case, feed: _NamedArrays) -> tuple[Inference, str]:
    import MNN

    converted = Path(case.folder, "model.mnn")
    image = _only_image(feed)
    # The converter's own script would upload a usage log.
    arguments = ["mnnconvert", "-f", "ONNX", "--modelFile", case.model, "--MNNModel", str(converted)]
    _convert(converted, sys.executable, "-c", "import sys, _tools; _tools.mnnconvert(sys.argv[1:])", *arguments)
    interpreter = MNN.Interpreter(str(converted))
    settings = {"numThread": case.threads, "precision": "high"}
    session = interpreter.createSession(settings)
    source = interpreter.getSessionInput(session)

    def tensor(array: NDArray[Any]) -> Any:
        return MNN.Tensor(array.shape, MNN.Halide_Type_Float, array, MNN.Tensor_DimensionType_Caffe)

    @functools.lru_cache(1)
    def resized(shape: tuple[int, ...]) -> tuple[list[Any], list[Any]]:
        interpreter.resizeTensor(source, shape)
        interpreter.resizeSession(session)
        results = [interpreter.getSessionOutput(session, name) for name in case.outputs]
        return results, [tensor(np.zeros(result.getShape(), np.float32)) for result in results]

    first = tensor(image)

    def run(feed: _NamedArrays) -> list[Any]:
        given = _only_image(feed)
        results, outputs = resized(given.shape)
        source.copyFrom(first if given is image else tensor(given))
        interpreter.runSession(session)
        for result, output in zip(results, outputs, strict=True):
            result.copyToHostTensor(output)
        return [np.array(output.getNumpyData()) for output in outputs]

    return run, _listed(settings)


def _ncnn(case: Case, feed: _NamedArrays) -> tuple[Inference, str]:
    import ncnn

    folder = Path(case.folder)
    images = _only_image(feed)
    (folder / "linked.onnx").symlink_to(case.model)
    converter = metadata.distribution("pnnx").locate_file("pnnx/pnnx")
    single = ",".join(map(str, (1, *images.shape[1:])))
    _convert(folder / "linked.ncnn.bin", str(converter), "linked.onnx", f"inputshape=[{single}]", "fp16=0")
    net = ncnn.Net()
    for option in "fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage", "vulkan_compute":
        setattr(net.opt, f"use_{option}", False)
    net.opt.num_threads = case.threads
    if net.load_param(str(folder / "linked.ncnn.param")) or net.load_model(str(folder / "linked.ncnn.bin")):
        raise RuntimeError("it cannot load the converted model")

    def run_one(image: NDArray[Any]) -> list[Any]:
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image))
            return [np.array(extractor.extract(f"out{number}")[1]) for number in range(len(case.outputs))]

    def run(feed: _NamedArrays) -> list[Any]:
        return [np.stack(each) for each in zip(*map(run_one, _only_image(feed)), strict=True)]

    return run, f"num_threads={case.threads}, fp16 and bf16 off, one sample at a time"


def _only_image(feed: _NamedArrays) -> NDArray[Any]:
    [image, *others] = feed.values()
    if others or image.dtype != np.float32:
        raise RuntimeError("it is raced only on models with one float32 input")
    return image


def _convert(target: Path, *command: str) -> None:
    subprocess.run(command, cwd=target.parent, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if not target.exists():
        raise RuntimeError("its converter failed")


def _listed(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


_ENGINES = {OURS: _ours, "onnxruntime": _onnxruntime, "openvino": _openvino, "mnn": _mnn, "ncnn": _ncnn}
PEERS = tuple(name for name in _ENGINES if name != OURS)


def timed(run: Callable[[], object], warmup: int, runs: int, seconds: float) -> list[float]:
    """Each run's time in ms, until there are `runs` and they have taken `seconds`. Warm-up runs are left out."""
    for _ in range(warmup):
        run()
    times: list[float] = []
    spent = 0.0
    while len(times) < runs or spent < seconds:
        start = time.perf_counter()
        run()
        times.append(1e3 * (time.perf_counter() - start))
        spent += times[-1] / 1e3
    return times


def timed_stream(run: Callable[[_NamedArrays], object], feeds: Iterable[_NamedArrays]) -> list[float]:
    """The time in ms of one run of each feed."""
    return [timed(functools.partial(run, feed), 0, 1, 0)[0] for feed in feeds]


def _read_feed(case: Case, number: int) -> _NamedArrays:
    with np.load(Path(case.folder, f"feed{number}.npz"), allow_pickle=False) as arrays:
        return {name: arrays[f"arr_{place}"] for place, name in enumerate(case.inputs)}


def _answer(case: Case, run: Inference, feeds: list[_NamedArrays], question: dict[str, Any]) -> dict[str, Any]:
    """Save the outputs for some feeds, or time one run of each of some, or time many runs of the first."""
    if "outputs" in question:
        outputs = [np.array(output) for number in question["outputs"] for output in run(feeds[number])]
        np.savez(Path(case.folder, "outputs.npz"), *outputs, allow_pickle=False)
        return {"saved": True}
    if "stream" in question:
        return {"times_ms": timed_stream(run, [feeds[number] for number in question["stream"]])}
    return {"times_ms": timed(functools.partial(run, feeds[0]), *question["repeat"])}


def load(case: Case, feed: _NamedArrays) -> tuple[Inference, str]:
    """The case's engine, ready to run feeds like this one, and its settings in words."""
    return _ENGINES[case.engine](case, feed)


def _serve(case: Case) -> None:
    """Load the engine, then answer each question on standard input."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # some engines chatter
    if hasattr(psutil.Process, "cpu_affinity"):  # macOS lets no process be pinned
        psutil.Process().cpu_affinity(case.cpus)
    feeds = [_read_feed(case, number) for number in range(case.feeds)]
    try:
        run, settings = load(case, feeds[0])
        print(json.dumps({"settings": settings}), file=answers)
        for line in sys.stdin:
            print(json.dumps(_answer(case, run, feeds, json.loads(line))), file=answers)
    except Exception as error:
        print(json.dumps({"failure": f"{type(error).__name__}: {error}"}), file=answers)


if __name__ == "__main__":
    _serve(Case(**json.loads(sys.stdin.readline())))
