"""Where data lies, and how work is cut into parts. Pitches count elements, and amounts of memory count bytes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from autotune.core.dtypes import FLOAT32, DType
from autotune.core.extents import Size, free_sizes_in, is_fixed, minimum, replaced, typical
from autotune.jit.function import Kernel
from autotune.jit.values import Index

Table: TypeAlias = NDArray[np.int32]

LINE_BYTES = 64
LINE = LINE_BYTES // FLOAT32.bytes  # floats in a cache line


def ceil_div(total: int, size: int) -> int:
    return (total + size - 1) // size


def round_up(total: int, size: int) -> int:
    return ceil_div(total, size) * size


def per_line(element: DType) -> int:
    return LINE_BYTES // element.bytes


def staggered(count: int, element: DType = FLOAT32) -> int:
    """A pitch of an odd number of cache lines, so that rows at that pitch spread over all cache sets."""
    return (ceil_div(count, per_line(element)) // 2 * 2 + 1) * per_line(element)


class View(NamedTuple):
    """The pitches of a channels-last tensor. Channels are always adjacent."""

    image: int
    row: int
    pixel: int

    def offset(self, image: Any, row: Any, column: Any) -> Any:
        return image * self.image + row * self.row + column * self.pixel

    def pitch(self, batch: int, height: int, width: int) -> int | None:
        """The distance from each pixel to the next, if it is the same at the ends of rows and images."""
        axes = [axis for axis in ((width, self.pixel), (height, self.row), (batch, self.image)) if axis[0] != 1]
        pitch = expected = axes[0][1] if axes else self.pixel
        for extent, step in axes:
            if step != expected:
                return None
            expected *= extent
        return pitch

    def strided(self, rows: int, columns: int) -> "View":
        return View(self.image, self.row * rows, self.pixel * columns)


@dataclass(frozen=True)
class Split:
    """`total` things in `parts` runs. The first `long` runs have `size` things and the others one fewer."""

    total: Size
    parts: Size
    size: Size
    long: Size
    most: int  # `size`, or its bound if that is free

    @classmethod
    def by(cls, total: Size, size: int, multiple: Size = 1) -> Self:
        """Into runs of at most `size` (0 for no limit), and into a `multiple` of runs if there are enough things.

        With a free total, no limit means the total of a typical input.
        """
        limit = size or max(typical(total), 1)
        parts = ceil_div(total, limit)
        if multiple != 1:
            parts = minimum(total, round_up(parts, multiple))
        longest = ceil_div(total, parts)
        most = longest if is_fixed(longest) else min(limit, total) if is_fixed(total) else limit
        return cls(total, parts, longest, total - parts * (longest - 1), most)

    @property
    def unevenness(self) -> float:
        """The longest run over the mean."""
        return self.size * self.parts / self.total

    @property
    def sizes(self) -> Sequence[int]:
        """Those that a run may have, from the largest."""
        if not is_fixed(self.size, self.long, self.parts):
            return range(self.most, 0, -1)
        return (self.size,) if self.long == self.parts else (self.size, self.size - 1)

    def start(self, part: Index) -> Index:
        if self.long == self.parts:
            return part * self.size
        start: Index = part * (self.size - 1) + minimum(part, self.long)
        return start

    def bounds(self, part: Index) -> tuple[Index, Index]:
        return (0, self.total) if self.parts == 1 else (self.start(part), self.start(part + 1))


@dataclass(frozen=True, eq=False)
class LateTable:
    """A small table that depends on free sizes, so that it is made again for each new input size."""

    make: Callable[..., NDArray[Any]]
    arguments: tuple[Any, ...]

    def at(self, value_of: Callable[[Size], int]) -> NDArray[Any]:
        return self.make(*replaced(self.arguments, value_of))


AnyTable: TypeAlias = NDArray[Any] | LateTable


def table_of(make: Callable[..., NDArray[Any]], *arguments: Any) -> AnyTable:
    """`make(*arguments)`: at once, or later if any of them holds an extent."""
    return LateTable(make, arguments) if free_sizes_in(arguments) else make(*arguments)


@dataclass(frozen=True, eq=False)
class Step:
    """A kernel, to be called as `kernel(arguments, item, scratch)` once for each item, by any thread, in any order.

    A kernel may take a fourth parameter, the item that its thread ran just before in this step, or -2.
    The arguments are the addresses of its operation's operands, followed by those of `tables`.
    """

    kernel: Kernel
    items: Size
    tables: tuple[AnyTable, ...] = ()
    scratch_bytes: Size = 0  # for each thread; holds anything, or what the item before left
    workspace_bytes: Size = 0  # shared by the steps of one operation
