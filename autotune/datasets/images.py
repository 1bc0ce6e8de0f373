"""From an image file to one sample of a model's input."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from autotune.core.arrays import Array, Floats
from autotune.datasets.decoding import decode
from autotune.datasets.presets import Preset

_MOST_RESIZED_PIXELS = 16_000_000


@dataclass(frozen=True)
class ImageInput:
    """How a model wants an image. One that takes bytes normalises them itself."""

    preset: Preset
    height: int
    width: int
    channels: int = 3
    channels_last: bool = False
    dtype: np.dtype[Any] = np.dtype(np.float32)

    @property
    def label(self) -> str:
        return f"preset {self.preset.label}, at {self.height}x{self.width}"

    def prepare(self, path: str) -> Array:
        mode = "RGB" if self.channels == 3 else "L"
        image = self._fitted(decode(path, mode, self.preset.pixel_range, self.preset.background))
        values = np.atleast_3d(np.asarray(image))
        if self.dtype != np.uint8:
            values = (values / np.float32(255) - self._each(self.preset.mean)) / self._each(self.preset.std)
        if self.preset.is_bgr:
            values = values[..., ::-1]
        return np.ascontiguousarray(values if self.channels_last else values.transpose(2, 0, 1), self.dtype)

    def _each(self, numbers: tuple[float, ...]) -> Floats:
        return np.array(numbers if self.channels == 3 else np.mean(numbers), np.float32)

    def _fitted(self, image: Image.Image) -> Image.Image:
        """The middle of the resized image, with every rounding as in torchvision's Resize and CenterCrop."""
        width, height = (math.floor(side / self.preset.crop + 1e-6) for side in (self.width, self.height))
        if width * image.height >= height * image.width:
            height = width * image.height // image.width
        else:
            width = height * image.width // image.height
        left = round((width - self.width) / 2)
        top = round((height - self.height) / 2)
        right = left + self.width
        bottom = top + self.height
        resample = Image.Resampling[self.preset.interpolation.upper()]
        if width * height <= _MOST_RESIZED_PIXELS:
            return image.resize((width, height), resample).crop((left, top, right, bottom))
        # A thin strip would grow to gigabytes, so only the part that is kept is resized.
        x = image.width / width
        y = image.height / height
        box = left * x, top * y, min(right * x, image.width), min(bottom * y, image.height)
        return image.resize((self.width, self.height), resample, box)
