"""What a model takes: its one input, in batches of what size, and in what layout if that is an image."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.core.listing import listed
from autotune.datasets.images import ImageInput
from autotune.datasets.presets import Preset
from autotune.errors import AutotuneError
from autotune.graph.ports import Port
from autotune.graph.sizes import check_batch_size


@dataclass(frozen=True)
class Intake:
    port: Port
    planned: Sequence[int]  # the plan's first shape for it, or nothing

    @classmethod
    def of(cls, inputs: Sequence[Port], expected: Iterable[Mapping[str, Sequence[int]]]) -> "Intake":
        """`expected` has the input shapes of each size that is planned or asked for."""
        if len(inputs) != 1 or not inputs[0].type.startswith("tensor("):
            names = listed(f"{each.name!r} as {each.type}" for each in inputs) or "nothing"
            raise AutotuneError(f"the model takes {names}, but this command feeds one tensor: use autotune.Session")
        [port] = inputs
        shapes = (size.get(port.name) for size in expected)
        return cls(port, next((shape for shape in shapes if shape and port.fits(shape)), ()))

    @property
    def fixed_batch(self) -> int | None:
        return self.port.shape[0] if self.port.shape and isinstance(self.port.shape[0], int) else None

    def batch_size(self, wanted: int | None) -> int:
        check_batch_size(wanted)
        if self.fixed_batch and wanted not in (None, self.fixed_batch):
            raise AutotuneError(
                f"the model's batch size is fixed at {self.fixed_batch}, so it cannot be {wanted}: "
                "leave --batch-size out, or export the model with a free one"
            )
        return wanted or self.fixed_batch or (self.planned[0] if self.planned else 1)

    def image_input(self, preset: Preset, size: tuple[int, int] | None) -> ImageInput:
        shape = self.port.shape
        dtype = np.dtype(self.port.dtype or np.float32)
        takes = f"input {self.port.name!r} takes {self.port.wanted} of {dtype}"
        axis = next((axis for axis in (1, 3) if len(shape) == 4 and shape[axis] in (1, 3)), None)
        if axis is None or not (dtype.kind == "f" or dtype == np.uint8):
            raise AutotuneError(
                f"{takes}, but images need four axes of floats or bytes, with 1 or 3 channels second or last: "
                "prepare the samples yourself and give them as .npy files"
            )
        channels = 3 if shape[axis] == 3 else 1
        sides = slice(2, 4) if axis == 1 else slice(1, 3)
        height, width = size or self.planned[sides] or shape[sides]
        if not isinstance(height, int) or not isinstance(width, int):
            raise AutotuneError(
                f"{takes}, which leaves the image's size free: give it with --image-size or --input-shape"
            )
        if any(isinstance(own, int) and own != given for own, given in zip(shape[sides], (height, width), strict=True)):
            raise AutotuneError(f"{takes}, so images cannot be {height}x{width}: change or leave out --image-size")
        return ImageInput(preset, height, width, channels, axis == 3, dtype)
