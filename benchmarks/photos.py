"""Labelled photos, and the quantised forms that ONNX Runtime's tools make of a model from them."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization
from PIL import Image

from autotune.core.arrays import Array, Floats
from autotune.graph.sample_inputs import Feed

FORMS = "qdq", "qoperator", "dynamic", "weights"
_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_STD = np.array([0.229, 0.224, 0.225], np.float32)
_SIDE = 224
_CALIBRATION_STEP = 10


@dataclass(frozen=True)
class Photos:
    """A folder of JPEG files that are named by their class, such as `207.jpg`. Every tenth is for calibration."""

    folder: Path

    @property
    def calibration(self) -> list[Path]:
        return sorted(self.folder.glob("*.jpg"))[::_CALIBRATION_STEP]

    @property
    def evaluation(self) -> list[Path]:
        return sorted({*self.folder.glob("*.jpg")} - {*self.calibration})


def pixels(path: Path) -> Floats:
    """The photo's centre, normalised as for ImageNet, in a batch of one."""
    with Image.open(path) as image:
        left, top = ((side - _SIDE) // 2 for side in image.size)
        centre = np.asarray(image.convert("RGB").crop((left, top, left + _SIDE, top + _SIDE)), np.float32)
    return np.ascontiguousarray(((centre / 255 - _MEAN) / _STD).transpose(2, 0, 1)[None], np.float32)


def logits(session: Any, paths: Sequence[Path]) -> Floats:
    name = session.get_inputs()[0].name
    return np.concatenate([session.run(None, {name: pixels(path)})[0] for path in paths])


def top1_percent(scores: Floats, paths: Sequence[Path]) -> float:
    return round(100 * float(np.mean(scores.argmax(axis=1) == [int(path.stem) for path in paths])), 2)


class _Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, feeds: Iterable[Feed]) -> None:
        self._feeds: Iterator[Feed] = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def quantised(model: Path, form: str, feeds: Iterable[Feed], folder: Path) -> Path:
    """With u8 activations and per-channel s8 weights, as ONNX Runtime advises for x86. It is made only once."""
    target = folder / f"{model.stem}.{form}.onnx"
    if target.exists():
        return target
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as spare:
        folded = Path(spare, "folded.onnx")
        quantization.quant_pre_process(model, folded, skip_symbolic_shape=True)
        if form == "dynamic":
            quantization.quantize_dynamic(folded, target, weight_type=quantization.QuantType.QUInt8)
        elif form == "weights":
            onnx.save(_with_quantised_weights(onnx.load(folded)), target)
        else:
            layout = quantization.QuantFormat.QDQ if form == "qdq" else quantization.QuantFormat.QOperator
            options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
            quantization.quantize_static(folded, target, _Reader(feeds), layout, **options)
    return target


def _with_quantised_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    graph = model.graph
    for tensor in [tensor for tensor in graph.initializer if len(tensor.dims) > 1]:
        name, weights = tensor.name, onnx.numpy_helper.to_array(tensor)
        largest = np.abs(weights).max(axis=tuple(range(1, weights.ndim)), keepdims=True)
        scales = np.where(largest > 1e-30, largest / 127, 1).astype(np.float32)
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.rint(weights / scales).astype(np.int8), f"{name}.int8"))
        parameters: dict[str, Array] = {
            f"{name}.scale": scales.ravel(),
            f"{name}.zero": np.zeros(len(weights), np.int8),
        }
        graph.initializer.extend(onnx.numpy_helper.from_array(values, key) for key, values in parameters.items())
        graph.node.insert(0, onnx.helper.make_node("DequantizeLinear", [tensor.name, *parameters], [name], axis=0))
    return model
