"""A matrix product as register tiles and panels of weights: the loops that all four algorithms share."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from autotune.core.arrays import Array
from autotune.core.conv_shape import ConvShape
from autotune.core.dtypes import FLOAT32, INT32, DType
from autotune.core.extents import typical
from autotune.jit.function import Function
from autotune.jit.target import Target
from autotune.jit.values import Index, Int, Pointer, choose, equal
from autotune.kernels.algorithm import Packing, Work
from autotune.kernels.gemm.dots import Dot, dot_for
from autotune.kernels.gemm.microkernel import Tile
from autotune.kernels.gemm.runs import Runs
from autotune.kernels.knobs import pair
from autotune.kernels.layer import Layer, Operands
from autotune.kernels.layout import Split, ceil_div, per_line
from autotune.kernels.offsets import PIXEL_COLUMNS

# Tiles that keep the FMA units busy without a spill, the usual winner first.
GOOD_TILES = {
    "avx512": ("7x2", "6x4", "8x3", "12x1"),
    "avx2": ("6x2", "4x3", "8x1"),
    "neon": ("6x4", "8x3", "10x2"),
    "generic": ("4x2", "3x3", "8x1"),
}
_MOST_PREFETCHES = 8
_STREAMS = 8


@dataclass(frozen=True)
class Tiling:
    """A result of `rows.total` × `channels`, cut into tiles of rows and panels of `width` channels."""

    rows: Split
    channels: int
    width: int
    lanes: int
    dot: Dot = Dot()
    slots: float = 1  # that one of its steps takes

    @classmethod
    def of(cls, rows: int, channels: int, tile: int | str, target: Target, dtype: DType = FLOAT32) -> Self | None:
        """None if the tile's sums, one row of weights and one input do not fit the registers.

        Where integers need more registers than that, the tile loses rows.
        """
        height, vectors = pair(tile)
        vectors = min(vectors, target.vectors(channels))
        if height * vectors + (vectors if height > 1 else 1) + 1 > target.registers:
            return None
        dot = dot_for(dtype, target, typical(rows))
        height = max(1, min(height, (target.registers - dot.registers(vectors, target)) // vectors))
        return cls(Split.by(rows, height), channels, vectors * target.lanes, target.lanes, dot, dot.slots(target))

    def runs_of(self, layer: Layer) -> Runs:
        """For a tile that reads the layer's source. Integers are packed tap by tap, wherever those may lie."""
        return Runs.of(layer, joins_taps=self.dot.sums == FLOAT32)

    def packing(self, shape: ConvShape, length: int, calls: int = 1) -> "PanelPacking":
        """For a reduction in runs of `length`, which takes so many calls of a tile."""
        if self.dot.sums == FLOAT32:  # they lie alike however they are cut, so more schedules can share them
            length, calls = shape.depth, 1
        return PanelPacking(shape.weight_shape, shape.groups, self.width, self.dot, length, calls)

    def input_vectors(self, count: int) -> int:
        """How many registers so many inputs fill."""
        return ceil_div(count * self.dot.source.bytes, self.lanes * FLOAT32.bytes)

    def most_rows(self, grid: "Grid") -> int:
        """In one of the grid's items."""
        return grid.blocks.most * self.rows.most

    @property
    def panels(self) -> int:
        return ceil_div(self.channels, self.width)

    @property
    def last_width(self) -> int:
        return self.channels - (self.panels - 1) * self.width

    def work(self, depth: int, repeats: int = 1) -> Work:
        """Of `repeats` such products."""
        vectors, steps = ceil_div(self.channels, self.lanes), ceil_div(depth, self.dot.group) * repeats
        block_bytes = self.dot.read_size(Runs(depth, group=self.dot.group), self.width) * self.dot.weights.bytes
        # A tile with few sums waits for each one's previous FMA: eight must be in flight.
        slots = sum(
            panels * max(self.rows.total * ceil_div(width, self.lanes) * self.slots, 8 * self.rows.parts)
            for panels, width in ((self.panels - 1, self.width), (1, self.last_width))
        )
        return Work(
            fmas=round(self.rows.total * vectors * steps * self.slots),
            fma_slots=round(slots * steps),
            loads=(self.rows.total * self.panels + self.rows.parts * vectors) * steps,
            calls=self.rows.parts * self.panels * repeats,
            stores=self.rows.total * vectors * repeats,
            weight_bytes=self.panels * block_bytes * repeats,
            tile_rows=self.rows.size,
            tile_vectors=self.width // self.lanes,
            inner_bytes=block_bytes,
        )


def default_tile(rows: int, channels: int, target: Target, dtype: DType = FLOAT32) -> str:
    """The good tile that wastes least on this product."""
    if rows <= 2:  # nothing to reuse, so read the weights in long lines
        return f"{rows}x{min(8 if rows == 1 and dtype == FLOAT32 else 4, 64 // target.lanes)}"

    def cost(tile: str) -> float:
        tiling = Tiling.of(rows, channels, tile, target, dtype)
        assert tiling
        work = tiling.work(1)
        return max(work.fma_slots, work.loads * 1.1) * (1 + 0.02 * GOOD_TILES[target.isa].index(tile))

    return min(GOOD_TILES[target.isa], key=cost)


@dataclass(frozen=True)
class PanelPacking(Packing):
    """Weights as `[group][panel][call]`, the last panel padded. Each is one of the `dot`'s blocks.

    The reduction goes by `[kernel row][kernel column][input channel]`, in runs of `length`.
    """

    shape: tuple[int, int, int, int]
    groups: int
    width: int
    dot: Dot
    length: int
    calls: int

    @property
    def element(self) -> DType:
        return self.dot.weights

    @property
    def _runs(self) -> Runs:
        count = math.prod(self.shape[1:]) // (self.length * self.calls)
        return Runs(self.length, ((count, 0),), group=self.dot.group)

    @property
    def _panels(self) -> int:
        return self.groups * ceil_div(self.shape[0] // self.groups, self.width)

    @property
    def count(self) -> int:
        return self._panels * self.calls * self.dot.block_size(self._runs, self.width)

    def pack(self, weights: Array, packed: Array) -> None:
        if self.dot.group == 1:
            self._transpose(weights, packed)
            return
        blocks = np.empty((self._panels * self.calls, self._runs.count, self.length, self.width), packed.dtype)
        self._transpose(weights, blocks)
        self.dot.pack(blocks, packed.reshape(len(blocks), -1))

    def _transpose(self, weights: Array, packed: Array) -> None:
        grouped = self.rounded(weights).reshape(self.groups, -1, *self.shape[1:])
        whole, rest = divmod(grouped.shape[1], self.width)
        panels = packed.reshape(self.groups, -1, *self.shape[2:], self.shape[1], self.width)
        full = grouped[:, : whole * self.width].reshape(self.groups, whole, self.width, *self.shape[1:])
        np.copyto(panels[:, :whole], full.transpose(0, 1, 4, 5, 3, 2))
        if rest:
            panels[:, whole, ..., rest:] = 0
            panels[:, whole, ..., :rest] = grouped[:, whole * self.width :].transpose(0, 3, 4, 2, 1)


class Carry(NamedTuple):
    """For a reduction that takes several calls: where row 0's sums wait, and which call this is."""

    sums: Pointer
    calls_before: Index
    calls_after: Index


@dataclass(frozen=True)
class Product:
    tiling: Tiling
    tile: Tile  # the tallest and widest
    sharers: int  # tiles that share the fetching of the next panel

    @classmethod
    def of(cls, tiling: Tiling, tile: Tile, sharers: int, weight_count: int) -> Self:
        """The tile takes the tiling's arithmetic.

        At small batches weights come from memory, so each tile fetches its share of the next panel.
        """
        dot = tiling.dot
        tile = replace(tile, dot=dot, runs=replace(tile.runs, group=dot.group))
        if tiling.rows.total == 1 and tile.runs.steps >= 16 * _STREAMS and not dot.has_correction:
            # Nothing is reused, and the hardware fetches several streams faster than it does one.
            return cls(tiling, replace(tile, runs=replace(tile.runs, streams=_STREAMS)), sharers)
        product = cls(tiling, tile, sharers)
        lines = ceil_div(product._fetched_a_turn, per_line(dot.weights))
        if lines > _MOST_PREFETCHES or weight_count <= 2048:
            return product
        step = product._fetched_a_turn if tile.rows > 10 and tile.source_pitch is None else 0
        return cls(tiling, replace(tile, prefetches=lines, fixed_step=step), sharers)

    @classmethod
    def into(
        cls, layer: Layer, tiling: Tiling, runs: Runs, source_pitch: int | None, sharers: int, partial_pitch: int = 0
    ) -> Self:
        """A product whose results are the layer's."""
        pitches = source_pitch, layer.pitch(layer.target), layer.pitch(layer.residual)
        tile = Tile(tiling.rows.most, tiling.width, tiling.width, runs, *pitches, layer.epilogue, 0, partial_pitch)
        return cls.of(tiling, tile, sharers, layer.shape.weight_count)

    @property
    def block_size(self) -> int:
        """Of the weights for one call of a tile."""
        return self.tile.dot.block_size(self.tile.runs, self.tiling.width)

    @property
    def _turns(self) -> int:
        """Of a tile's inner loop."""
        return self.tile.runs.count * self.tile.runs.steps // self.tile.dot.unroll(self.tile.runs)

    @property
    def _fetched_a_turn(self) -> int:
        """How far each turn moves on in the next block, so that the sharers cover it."""
        dot, runs = self.tile.dot, self.tile.runs
        if dot.has_correction:
            return ceil_div(dot.read_size(runs, self.tiling.width), self._turns * self.sharers)
        return ceil_div(runs.unroll * self.tiling.width * dot.group, self.sharers)

    @property
    def heights(self) -> Sequence[int]:
        return self.tiling.rows.sizes

    @functools.cached_property
    def _variants(self) -> dict[tuple[int, int], Tile]:
        widths = {self.tiling.last_width, min(self.tiling.width, self.tiling.channels)}
        return {(h, w): replace(self.tile, rows=h, width=w) for h in self.heights for w in widths}

    @property
    def tiles(self) -> tuple[Tile, ...]:
        return tuple(self._variants.values())

    def multiply(
        self,
        fn: Function,
        at: Operands,
        tiles: tuple[Index, Index],
        panel: Index,
        ahead: Pointer,
        carry: Carry | None = None,
    ) -> None:
        """One panel, at `at.weights`, times a range of tiles. The other operands are at row 0 and channel 0.

        If the tiles' taps are listed, the lists stand in for the workspace.
        """
        column = panel * self.tiling.width
        at = at._replace(target=at.target + column, residual=at.residual + column, constants=at.constants + column)
        last = self.tiling.panels - 1
        if last and self.tiling.last_width != self.tiling.width:
            with fn.when(panel < last):
                self._sweep(fn, at, tiles, self.tiling.width, ahead, carry)
            with fn.when(panel > last - 1):
                self._sweep(fn, at, tiles, self.tiling.last_width, ahead, carry)
        else:
            self._sweep(fn, at, tiles, self.tiling.last_width, ahead, carry)

    def _sweep(
        self, fn: Function, at: Operands, tiles: tuple[Index, Index], width: int, ahead: Pointer, carry: Carry | None
    ) -> None:
        (first, stop), rows, tile = tiles, self.tiling.rows, self.tile
        step = self._fetched_a_turn
        share = step * self._turns
        carry = carry or Carry(fn.null, 0, 0)
        with fn.loop(stop, first) as index:
            row = rows.start(index)
            arguments = (
                at.source + row * (tile.source_pitch or 0),
                at.weights,
                at.target + row * (tile.target_pitch or 0),
                at.residual + row * (tile.residual_pitch or 0),
                at.table + row * PIXEL_COLUMNS,
                at.constants,
                ahead + (index - first) * share,
                step,
                at.workspace.to(INT32) + index * tile.runs.list_pitch if tile.runs.listed else fn.null,
                carry.sums + row * tile.partial_pitch,
                carry.calls_before,
                carry.calls_after,
            )
            actual = choose(index < rows.long, rows.size, rows.size - 1)
            for height in self.heights:
                with fn.when(len(self.heights) == 1 or equal(actual, height)):
                    fn.call(self._variants[height, width], *arguments)


class Cell(NamedTuple):
    group: Index
    tiles: tuple[Index, Index]
    panels: tuple[Index, Index]


@dataclass(frozen=True)
class Grid:
    """A product's work items: blocks of tiles by sets of panels, for each group.

    Threads start on equal ranges of items, so the outer axis is the one that they divide.
    """

    blocks: Split
    sets: Split
    groups: int
    pixels_outer: bool

    @classmethod
    def of(cls, tiling: Tiling, groups: int, block: int, panels: int, split: int | str, threads: int) -> Self:
        """At most `block` tiles by `panels` panels an item (0 for all), and fewer where threads would go idle."""
        blocks, sets = Split.by(tiling.rows.parts, block), Split.by(tiling.panels, panels)
        if split == "pixels":
            blocks = Split.by(blocks.total, block, threads)
            sets = Split.by(sets.total, panels, ceil_div(threads, blocks.parts * groups))
        else:
            sets = Split.by(sets.total, panels, ceil_div(threads, groups))
            blocks = Split.by(blocks.total, block, ceil_div(threads, sets.parts * groups))
        return cls(blocks, sets, groups, split == "pixels" or blocks.parts == 1 or sets.parts * groups == 1)

    @property
    def items(self) -> int:
        return self.blocks.parts * self.sets.parts * self.groups

    @property
    def unevenness(self) -> float:
        return self.blocks.unevenness * self.sets.unevenness

    @property
    def sharers(self) -> int:
        """The tiles in a short block."""
        return max(1, typical(self.blocks.total) // max(1, typical(self.blocks.parts)))

    def cell(self, item: Int) -> Cell:
        columns = self.sets.parts * self.groups
        if self.pixels_outer:
            block, column = item // columns, item % columns
        else:
            block, column = item % self.blocks.parts, item // self.blocks.parts % columns
        group = column // self.sets.parts if self.groups > 1 else 0
        return Cell(group, self.blocks.bounds(block), self.sets.bounds(column % self.sets.parts))

    def first_panel(self, item: Int) -> Index:
        """Of an item, counted over all groups."""
        cell = self.cell(item)
        return cell.group * self.sets.total + cell.panels[0]

    def next_panel(self, cell: Cell, panel: Index, following: Index) -> Index:
        """The one that this thread will probably want after `panel`. `following` is the next item's first."""
        return choose(panel + 1 < cell.panels[1], cell.group * self.sets.total + panel + 1, following)


def in_group(at: Operands, shape: ConvShape, group: Index) -> Operands:
    """The operands moved to a group's first channel. The weights stay."""
    first = group * shape.group_outputs
    return at._replace(
        source=at.source + group * shape.group_inputs,
        target=at.target + first,
        residual=at.residual + first,
        constants=at.constants + first,
    )
