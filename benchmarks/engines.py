"""Each engine behind one interface: given an ONNX file, an input and a thread count, a function that runs it.

All are held to float32.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Run = Callable[[], Array]


@dataclass(frozen=True)
class Case:
    model: Path
    input_name: str
    shape: tuple[int, ...]
    threads: int
    plan: Path | None
    folder: Path  # for converted models

    def input(self) -> Array:
        return np.random.default_rng(0).standard_normal(self.shape, np.float32)


def _ours(case: Case, plan: Path | None) -> Run:
    import autotune

    session, feed = autotune.Session(case.model, plan, case.threads), {case.input_name: case.input()}
    return lambda: session.run(None, feed)[0]


def _onnxruntime(case: Case) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = case.threads
    session, feed = onnxruntime.InferenceSession(str(case.model), options), {case.input_name: case.input()}
    return lambda: session.run(None, feed)[0]


def _openvino(case: Case) -> Run:
    import openvino

    core = openvino.Core()
    model = core.read_model(str(case.model))
    model.reshape(list(case.shape))
    settings = {"INFERENCE_NUM_THREADS": case.threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request, image = core.compile_model(model, "CPU", settings).create_infer_request(), case.input()
    return lambda: request.infer([image], share_inputs=True)[0]


def _convert(target: Path, *command: str) -> None:
    if not target.exists():
        subprocess.run(command, cwd=target.parent, capture_output=True, check=False)
    if not target.exists():
        raise RuntimeError("its converter failed")


def _mnn(case: Case) -> Run:
    import MNN

    converted = case.folder / "model.mnn"
    # The converter's own script would upload a usage log.
    arguments = ["mnnconvert", "-f", "ONNX", "--modelFile", str(case.model), "--MNNModel", str(converted)]
    _convert(converted, sys.executable, "-c", "import sys, _tools; _tools.mnnconvert(sys.argv[1:])", *arguments)
    interpreter = MNN.Interpreter(str(converted))
    session = interpreter.createSession({"numThread": case.threads, "precision": "high"})
    source = interpreter.getSessionInput(session)
    interpreter.resizeTensor(source, case.shape)
    interpreter.resizeSession(session)
    result, layout = interpreter.getSessionOutput(session), (MNN.Halide_Type_Float, MNN.Tensor_DimensionType_Caffe)
    image = MNN.Tensor(case.shape, layout[0], case.input(), layout[1])
    output = MNN.Tensor(result.getShape(), layout[0], np.zeros(result.getShape(), np.float32), layout[1])

    def run() -> Array:
        source.copyFrom(image)
        interpreter.runSession(session)
        result.copyToHostTensor(output)
        return np.array(output.getNumpyData())

    return run


def _ncnn(case: Case) -> Run:
    import ncnn

    link = case.folder / "model.onnx"
    if not link.exists():
        link.symlink_to(case.model)
    converter = metadata.distribution("pnnx").locate_file("pnnx/pnnx")
    single = ",".join(map(str, (1, *case.shape[1:])))
    _convert(case.folder / "model.ncnn.bin", str(converter), link.name, f"inputshape=[{single}]", "fp16=0")
    net, images = ncnn.Net(), case.input()
    for option in "fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage", "vulkan_compute":
        setattr(net.opt, f"use_{option}", False)
    net.opt.num_threads = case.threads
    if net.load_param(str(case.folder / "model.ncnn.param")) or net.load_model(str(case.folder / "model.ncnn.bin")):
        raise RuntimeError("it cannot load the converted model")

    def run_one(image: Array) -> Array:
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image))
            return np.array(extractor.extract("out0")[1])

    return lambda: np.stack([run_one(image) for image in images])  # it has no batch axis


ENGINES: dict[str, Callable[[Case], Run]] = {
    "tuned": lambda case: _ours(case, case.plan),
    "untuned": lambda case: _ours(case, None),
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
    "mnn": _mnn,
    "ncnn": _ncnn,
}
PEERS = "onnxruntime", "openvino", "mnn", "ncnn"


def installed_peers() -> dict[str, str]:
    """With their versions."""
    versions = {distribution.name.lower(): distribution.version for distribution in metadata.distributions()}
    return {name: versions[name] for name in PEERS if name in versions}
