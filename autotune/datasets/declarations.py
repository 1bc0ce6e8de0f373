"""What a model's file says about the images that it takes and the scores that it gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx

from autotune.datasets.presets import PRESETS, ImageOptions, Preset, default_preset
from autotune.errors import AutotuneError
from autotune.files.access import describe
from autotune.files.byte_sources import FileSource
from autotune.graph import weights_reader

# ONNX's metadata for images. Keys and values are blind to case.
_FORMAT = "Image.BitmapPixelFormat"
_RANGE = "Image.NominalPixelRange"
_GAMMA = "Image.ColorSpaceGamma"
_IS_BGR = {"gray8": False, "rgb8": False, "rgba8": False, "bgr8": True, "bgra8": True}
_PRESET_WITH_RANGE = {"nominalrange_0_255": "raw", "normalized_0_1": "unit", "normalized_1_1": "inception"}

_SCORES_AFTER = {
    **dict.fromkeys(("Softmax", "Sigmoid", "HardSigmoid"), "probabilities"),
    **dict.fromkeys(("Gemm", "MatMul", "Conv", "LogSoftmax"), "logits"),
}
# After these, probabilities are still probabilities, and logits are still logits.
_NEUTRAL = {
    *("Identity", "Cast", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Gather"),
    *("ReduceMean", "ReduceMax", "AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool"),
}


@dataclass(frozen=True)
class Declarations:
    metadata: Mapping[str, str] = field(default_factory=dict)  # by keys in lower case
    scores: Mapping[str, str | None] = field(default_factory=dict)  # by output: "probabilities", "logits" or unknown

    @classmethod
    def read(cls, path: str) -> "Declarations":
        """Read them from an ONNX file, whose weights are left unread."""
        return cls.of(weights_reader.parse(FileSource(Path(path), "model"), describe(path, "model")))

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "Declarations":
        producers = {output: node for node in model.graph.node for output in node.output}
        return cls(
            {str(entry.key).lower(): str(entry.value).strip() for entry in model.metadata_props},
            {output.name: _scores(output.name, producers) for output in model.graph.output},
        )

    def preparation(self, options: ImageOptions, built_in: str | None) -> Preset:
        """Options decide the values before the model's metadata does. A declared channel order always holds."""
        if options.preset and options.preset not in PRESETS:
            raise AutotuneError(f"there is no preset {options.preset!r}: choose from {', '.join(PRESETS)}")
        preset = PRESETS[options.preset] if options.preset else self.with_values(PRESETS[default_preset(built_in)])
        return replace(self.with_channel_order(preset), **options.changes).noting(*options.changes)

    def with_values(self, preset: Preset) -> Preset:
        """`preset`, with the range of values that the model declares."""
        values = self._value(_RANGE)
        gamma = self._value(_GAMMA)
        if gamma and gamma.lower() != "srgb":
            raise self._unsupported(_GAMMA, "prepare the samples as .npy files, or give a --preset to ignore it")
        if not values:
            return preset
        if values.lower() not in _PRESET_WITH_RANGE:
            raise self._unsupported(_RANGE, "give a --preset, with --mean and --std if they are needed")
        like = PRESETS[_PRESET_WITH_RANGE[values.lower()]]
        return replace(preset, mean=like.mean, std=like.std).noting(f"the model's {values}")

    def with_channel_order(self, preset: Preset) -> Preset:
        """`preset`, with the order of channels that the model declares."""
        pixels = self._value(_FORMAT)
        if pixels and pixels.lower() not in _IS_BGR:
            raise self._unsupported(_FORMAT, "prepare the samples as .npy files")
        is_bgr = _IS_BGR.get(pixels.lower(), preset.is_bgr)
        return preset if is_bgr == preset.is_bgr else replace(preset, is_bgr=is_bgr).noting(f"the model's {pixels}")

    def _value(self, key: str) -> str:
        return self.metadata.get(key.lower(), "")

    def _unsupported(self, key: str, way_out: str) -> AutotuneError:
        return AutotuneError(f"the model declares {key}={self._value(key)!r}, which is not supported: {way_out}")


def _scores(output: str, producers: Mapping[str, onnx.NodeProto]) -> str | None:
    """What an output holds, by the last operator that bears on it."""
    node = producers.get(output)
    for _ in producers:  # bounded, in case the graph has a cycle
        if node is None or not node.input:
            break
        if node.op_type == "Add":  # the bias of a dense layer
            terms = (producers[name].op_type for name in node.input if name in producers)
            return "logits" if "MatMul" in terms else None
        if node.op_type not in _NEUTRAL:
            return _SCORES_AFTER.get(node.op_type)
        node = producers.get(node.input[0])
    return None
