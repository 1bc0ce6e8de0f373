"""What Winograd's schedules need of a way to save multiplications.

A method turns each tile of the input into `planes` vectors of `depth` values, multiplies each plane by
its own transformed weights into `channels` values, and combines those into the tile's outputs.
"""

from collections.abc import Hashable
from typing import NamedTuple, Protocol

from autotune.core.dtypes import DType
from autotune.jit.function import Routine
from autotune.kernels.algorithm import Packing
from autotune.kernels.gemm.blocking import Tiling
from autotune.kernels.layer import Layer
from autotune.kernels.offsets import Offsets


class Phase(NamedTuple):
    """One call of the input transform for each tile: on all of its input, or on every other row or column."""

    corner: int
    channel: int = 0  # where in a plane its values go
    rows_short: int = 0  # an odd kernel has one tap fewer in its second phase, and so needs one input fewer
    columns_short: int = 0


class Method(Hashable, Protocol):
    @property
    def planes(self) -> int: ...

    @property
    def tiles(self) -> int: ...

    @property
    def depth(self) -> int: ...

    @property
    def channels(self) -> int: ...

    @property
    def plane_type(self) -> DType:
        """Of the transformed inputs and weights."""

    def packing(self, tiling: Tiling) -> Packing:
        """A block for each `[panel][plane]`, then any scales that the transforms need for each channel."""

    @property
    def takes_pool(self) -> bool:
        """Whether each window of a 2×2 pool with stride 2 lies within one tile."""

    def offsets(self, layer: Layer) -> Offsets: ...

    def scatter(self, layer: Layer, plane_pitch: int) -> tuple[Routine, tuple[Phase, ...]]:
        """The input transform, which takes (source, planes, scales, rows, columns) and writes whole vectors."""

    def gather(self, layer: Layer, channels: int, plane_pitch: int) -> Routine:
        """The output transform, which takes (planes, target, residual, constants, scales, rows, columns)."""

    def moves(self, lanes: int) -> tuple[int, int]:
        """About how many instructions each transform takes for one tile."""
