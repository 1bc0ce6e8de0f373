"""What it takes to run a float32 layer in a narrow type."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from autotune.core.dtypes import INT8, INT16, DType

NARROW_TYPES = INT16, INT8  # the more precise first
# Of an int16 activation. The bits that it leaves of an int32 sum are the weights'.
LARGEST_WORD = 2**14 - 1
LARGEST_SCALE = 1e20

_Scales = tuple[Annotated[float, Meta(ge=1 / LARGEST_SCALE, le=LARGEST_SCALE)], ...]


@dataclass(frozen=True)
class InputScales:
    """What samples showed of a layer's input. Each tuple has a number for each channel."""

    zero_point: Annotated[int, Meta(ge=0, le=255)]  # the byte that stands for zero. It is 0 if no value is negative
    int8_scales: _Scales  # what one step of the integer stands for
    int16_scales: _Scales
    means: tuple[Annotated[float, Meta(ge=-LARGEST_SCALE, le=LARGEST_SCALE)], ...]

    def __post_init__(self) -> None:
        if not len(self.int8_scales) == len(self.int16_scales) == len(self.means):
            raise ValueError("its scales and its means differ in number")


@dataclass(frozen=True)
class Narrowing:
    dtype: DType  # one of `NARROW_TYPES`
    calibration: InputScales


Narrowings = Mapping[str, Narrowing]  # by the layer's name
