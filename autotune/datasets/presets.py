"""The named ways to prepare an image. This imports nothing heavy, so that `--help` can list them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Preset:
    """A value is `(pixel / 255 - mean) / std`. Both are in RGB order, whichever order the model gets."""

    name: str
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    crop: float = 224 / 256  # the share of the resized image's tighter side that the model sees
    interpolation: str = "bilinear"
    is_bgr: bool = False
    pixel_range: tuple[float, float] | None = None  # black and white in a deep grey image; by default its format's
    background: str | None = None  # behind transparent pixels; by default white, unless that hides everything
    changes: tuple[str, ...] = ()  # how it differs from the preset of this name

    @property
    def label(self) -> str:
        return f"{self.name} with {', '.join(self.changes)}" if self.changes else self.name

    def noting(self, *changes: str) -> "Preset":
        return replace(self, changes=self.changes + changes)


PRESETS = {
    preset.name: preset
    for preset in (
        Preset("torchvision", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        Preset("caffe", (123.68 / 255, 116.779 / 255, 103.939 / 255), (1 / 255,), is_bgr=True),
        Preset("inception", (0.5,), (0.5,)),
        Preset("unit", crop=1.0),
        Preset("raw", std=(1 / 255,), crop=1.0),
    )
}


@dataclass(frozen=True)
class ImageOptions:
    """What a user says of how to prepare images."""

    preset: str | None = None
    changes: Mapping[str, Any] = field(default_factory=dict)  # to the preset's fields
    size: tuple[int, int] | None = None

    def __bool__(self) -> bool:
        return bool(self.preset or self.changes or self.size)


def default_preset(built_in: str | None) -> str:
    return "caffe" if built_in == "resnet50v15_imagenet" else "torchvision"
