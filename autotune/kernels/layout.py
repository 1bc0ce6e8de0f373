"""Where data lies, and how work is cut into parts. All sizes count floats."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from autotune.jit.function import Routine
from autotune.jit.values import Index, minimum

Floats: TypeAlias = NDArray[np.float32]
Table: TypeAlias = NDArray[np.int32]

LINE = 16  # floats in a cache line


def ceil_div(total: int, size: int) -> int:
    return -(-total // size)


def round_up(total: int, size: int) -> int:
    return ceil_div(total, size) * size


def staggered(floats: int) -> int:
    """A pitch of an odd number of cache lines, so that rows at that pitch spread over all cache sets."""
    return (ceil_div(floats, LINE) | 1) * LINE


class View(NamedTuple):
    """The pitches of a channels-last tensor. Channels are always adjacent."""

    image: int
    row: int
    pixel: int

    def offsets(self, batch: int, rows: Sequence[int], columns: Sequence[int]) -> NDArray[np.int64]:
        """Of each listed pixel in each image, in row-major order."""
        image, row, column = np.ix_(np.arange(batch), np.asarray(rows), np.asarray(columns))
        return np.ravel(image * self.image + row * self.row + column * self.pixel)

    def pitch(self, batch: int, height: int, width: int) -> int | None:
        """The distance from each pixel to the next, if it is the same at the ends of rows and images."""
        axes = [axis for axis in ((width, self.pixel), (height, self.row), (batch, self.image)) if axis[0] > 1]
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

    total: int
    parts: int

    @classmethod
    def by(cls, total: int, size: int, multiple: int = 1) -> Self:
        """Into runs of at most `size` (0 for no limit), and into a `multiple` of runs if there are enough things."""
        return cls(total, min(total, round_up(ceil_div(total, size or total), multiple)))

    @property
    def size(self) -> int:
        return ceil_div(self.total, self.parts)

    @property
    def long(self) -> int:
        return self.total - self.parts * (self.size - 1)

    @property
    def unevenness(self) -> float:
        """The longest run over the mean."""
        return self.size * self.parts / self.total

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.size,) if self.long == self.parts else (self.size, self.size - 1)

    def start(self, part: Index) -> Index:
        if self.long == self.parts:
            return part * self.size
        return part * (self.size - 1) + minimum(part, self.long)

    def bounds(self, part: Index) -> tuple[Index, Index]:
        return (0, self.total) if self.parts == 1 else (self.start(part), self.start(part + 1))


@dataclass(frozen=True, eq=False)
class Step:
    """A kernel, to be called as `kernel(arguments, item, scratch)` once for each item, by any thread, in any order.

    A kernel may take a fourth parameter, the item that its thread ran just before in this step, or -2.

    The arguments are the addresses of its operation's operands, followed by those of `tables`.
    """

    kernel: Routine
    items: int
    tables: tuple[NDArray[Any], ...] = ()
    scratch: int = 0  # for each thread; holds anything, or what the item before left
    workspace: int = 0  # shared by the steps of one operation
