"""The arithmetic of a register tile: how each type of layer multiplies, on each kind of CPU.

A `Dot` says what types the operands have, how many inputs one step takes, how the weights lie, and which instructions
add a step to the sums. The integer ones are all exact, so they all give the same sums.

A *block* is the weights that one call of a tile reads: a header, and then `[run][step][output channel][group]`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from autotune.core.arrays import Array
from autotune.core.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, DType
from autotune.jit import integers
from autotune.jit.function import Function
from autotune.jit.target import Target
from autotune.jit.values import Index, Pointer, Vector
from autotune.kernels.gemm.runs import Runs
from autotune.kernels.layout import LINE_BYTES, round_up

# The type of a layer's inputs, by that of the layer, which is its weights'.
SOURCES = {FLOAT32: FLOAT32, INT8: UINT8, INT16: INT16}
_LARGEST_WORD_WEIGHT = 2**15 - 1
_USABLE_SUM = 0.999 * 2**31  # the rest is for the rounding of float32 in working out the steps
_SIGN_BIT = 0x80
_ALL_BITS = 0xFF
_SAFE_PAIR = 128  # times the largest byte, it just fits int16
_FEWEST_SORTED_STEPS = 12  # in a shorter run, nearly all steps need a mask, and two loops cost more than they save
_FEW_ROWS = 2  # with no more than these, reading the weights is what takes the time


class Turn(NamedTuple):
    """One pass of a tile's inner loop."""

    offset: Index  # of its first input
    first: Index  # the number of its first step's weights in the block
    steps: int
    masks: Pointer | None = None  # laid out like the weights


@dataclass(frozen=True)
class Dot:
    """One input at a time, with a multiplication and an addition in the type of the sums."""

    source: DType = FLOAT32
    weights: DType = FLOAT32
    sums: DType = FLOAT32

    group: ClassVar[int] = 1
    has_correction: ClassVar[bool] = False  # whether a block starts with an int32 to add to each channel's sum

    def slots(self, target: Target) -> float:
        """The time of one step for one vector of sums, where an FMA takes 1."""
        return 1

    def registers(self, vectors: int, target: Target) -> int:
        """Those that a tile of this width needs besides its sums."""
        return vectors + 1

    def header_size(self, runs: Runs, width: int) -> int:
        return round_up(width * INT32.bytes, LINE_BYTES) if self.has_correction else 0

    def weights_size(self, runs: Runs, width: int) -> int:
        return runs.count * runs.steps * width * self.group

    def block_size(self, runs: Runs, width: int) -> int:
        """In elements of the weights' type, as are the other sizes."""
        return self.header_size(runs, width) + self.weights_size(runs, width)

    def read_size(self, runs: Runs, width: int) -> int:
        """How much of a block is typically read, from its start."""
        return self.block_size(runs, width)

    def unroll(self, runs: Runs) -> int:
        """The steps in a turn."""
        return runs.unroll

    def pack(self, weights: Array, blocks: Array) -> None:
        """Fill `blocks`, one to a row, from weights as `[block][run][input][output channel]`."""
        blocks[:] = self._grouped(weights).reshape(blocks.shape)

    def _grouped(self, weights: Array) -> Array:
        """As `[block][run][step][output channel][group]`."""
        blocks, runs, length, width = weights.shape
        if length % self.group:
            weights = np.pad(weights, ((0, 0), (0, 0), (0, -length % self.group), (0, 0)))
        return weights.reshape(blocks, runs, -1, self.group, width).swapaxes(3, 4)

    def turns(self, fn: Function, runs: Runs, block: Pointer, width: int, taps: Pointer) -> Iterator[Turn]:
        """Loop over the reduction."""
        for offset, first, steps in runs.chunks(fn, taps):
            yield Turn(offset, first, steps)

    def inputs(self, at: Pointer) -> Vector:
        """One step's, for every lane."""
        return at.broadcast(at.fn.lanes).converted(self.sums)

    def factors(self, at: Pointer, used: int | None) -> Vector:
        """One step's weights for a vector of channels, of which `used` exist."""
        return at.load(at.fn.lanes, used).converted(self.sums)

    def added(self, total: Vector, inputs: Vector, factors: Vector) -> Vector:
        return inputs.times_plus(factors, total)


def _in_every_lane(group: Vector) -> Vector:
    """Values that fill 32 bits, repeated."""
    return group.reinterpreted(INT32).shuffle([0] * group.fn.lanes).reinterpreted(group.element)


@dataclass(frozen=True)
class WordPairs(Dot):
    """Two inputs at a time, in int16: `vpmaddwd`, or with VNNI `vpdpwssd`. Bytes are widened as they are loaded."""

    group = 2

    def slots(self, target: Target) -> float:
        if target.dot_products:
            return 1
        return 2 if target.isa == "avx512" else 1.3

    def registers(self, vectors: int, target: Target) -> int:
        if target.dot_products:
            return vectors + 1
        return vectors + (5 if target.isa == "avx512" else 2)  # LLVM keeps several of AVX-512's products in flight

    def inputs(self, at: Pointer) -> Vector:
        if self.source == INT16:
            return _in_every_lane(at.load(self.group))
        return at.load(self.group).shuffle([0, 1] * at.fn.lanes).converted(INT16)

    def factors(self, at: Pointer, used: int | None) -> Vector:
        return at.load(at.fn.lanes * self.group).converted(INT16)

    def added(self, total: Vector, inputs: Vector, factors: Vector) -> Vector:
        return integers.add_pairs(total, inputs, factors)


@dataclass(frozen=True)
class ByteQuads(Dot):
    """Four inputs at a time, with `vpdpbusd`."""

    source: DType = UINT8
    weights: DType = INT8
    sums: DType = INT32

    group = 4

    def inputs(self, at: Pointer) -> Vector:
        return _in_every_lane(at.load(self.group))

    def factors(self, at: Pointer, used: int | None) -> Vector:
        return at.load(at.fn.lanes * self.group)

    def added(self, total: Vector, inputs: Vector, factors: Vector) -> Vector:
        return integers.add_quads(total, inputs, factors)


@dataclass(frozen=True)
class SignedQuads(ByteQuads):
    """With Arm's `sdot`, which takes signed inputs. So 128 is taken from each, and the correction puts that back."""

    has_correction = True

    def slots(self, target: Target) -> float:
        return 1.3

    def registers(self, vectors: int, target: Target) -> int:
        return vectors + 2

    def pack(self, weights: Array, blocks: Array) -> None:
        steps = self._grouped(weights).reshape(len(blocks), -1)
        _write_words(blocks, 0, _SIGN_BIT * weights.sum(axis=(1, 2), dtype=np.int32))
        blocks[:, -steps.shape[1] :] = steps

    def inputs(self, at: Pointer) -> Vector:
        return super().inputs(at).bits("xor", _SIGN_BIT).converted(INT8)


@dataclass(frozen=True)
class SplitPairs(ByteQuads):
    """With `vpmaddubsw`, which clamps the sum of each two products to int16, and yet exactly.

    A pair can saturate only if its weights have one sign and come to more than 128. Such a pair multiplies the
    complement of one input by minus its weight instead, since `w * x = -w * (255 - x) + 255 * w`. Its weights then have
    opposite signs, and the correction adds the rest. A mask says which inputs to complement, at the cost of one
    instruction. So the steps that have such a pair are split off into a loop of their own, and the others go without.

    The header lists, for each run, how many steps have a mask, and then each step's offset, with those first. The
    masks follow all the weights. No pair may be -128 twice, since neither weight could be negated.
    """

    has_correction = True

    def slots(self, target: Target) -> float:
        return 3.3 if target.isa == "avx512" else 2.25

    def registers(self, vectors: int, target: Target) -> int:
        return vectors + 3

    def _is_sorted(self, steps: int) -> bool:
        return steps >= _FEWEST_SORTED_STEPS

    def header_size(self, runs: Runs, width: int) -> int:
        lists = runs.count * (1 + runs.steps) if self._is_sorted(runs.steps) else 0
        return round_up((width + lists) * INT32.bytes, LINE_BYTES)

    def block_size(self, runs: Runs, width: int) -> int:
        return self.header_size(runs, width) + 2 * self.weights_size(runs, width)

    def read_size(self, runs: Runs, width: int) -> int:
        unread = self.weights_size(runs, width) // 2 if self._is_sorted(runs.steps) else 0
        return self.block_size(runs, width) - unread

    def unroll(self, runs: Runs) -> int:
        return 1 if self._is_sorted(runs.steps) else runs.unroll

    def pack(self, weights: Array, blocks: Array) -> None:
        grouped = np.ascontiguousarray(self._grouped(weights))
        count, runs, steps, width, _ = grouped.shape
        flipped = _to_complement(grouped)
        corrections = np.zeros((count, width), np.int32)
        block, _, _, channel, _ = np.unravel_index(flipped, grouped.shape)
        np.add.at(corrections, (block, channel), _ALL_BITS * grouped.flat[flipped].astype(np.int32))
        _write_words(blocks, 0, corrections)
        grouped.flat[flipped] = -grouped.flat[flipped]
        masks = np.zeros_like(grouped)
        masks.flat[flipped] = -1
        is_masked = np.full((count, runs, steps), not self._is_sorted(steps))
        is_masked.flat[flipped // (width * self.group)] = True

        order = np.argsort(~is_masked, axis=2, kind="stable")
        if self._is_sorted(steps):
            lists = np.concatenate([is_masked.sum(axis=2, keepdims=True), order * self.group], axis=2)
            _write_words(blocks, width, lists.reshape(count, -1))
        size = grouped[0].size
        blocks[:, -2 * size : -size] = grouped[(*np.ogrid[:count, :runs, :1][:2], order)].reshape(count, size)
        for row, own, wanted in zip(blocks, masks, is_masked, strict=True):
            kept = own[wanted].ravel()
            row[-size:][: len(kept)] = kept

    def turns(self, fn: Function, runs: Runs, block: Pointer, width: int, taps: Pointer) -> Iterator[Turn]:
        pitch = width * self.group
        all_masks = block + self.header_size(runs, width) + self.weights_size(runs, width)
        if not self._is_sorted(runs.steps):
            for turn in super().turns(fn, runs, block, width, taps):
                yield turn._replace(masks=all_masks + turn.first * pitch)
            return
        masks_used = fn.counter(0)
        for offset, run in runs.starts(fn, taps):
            entries = block.to(INT32) + width + run * (1 + runs.steps)
            masked, first = entries.int32(), run * runs.steps
            masks = all_masks + masks_used.word() * pitch
            masks_used.set_word(masks_used.word() + masked)
            with fn.loop(masked) as step:
                yield Turn(offset + entries.int32(step + 1), first + step, 1, masks + step * pitch)
            with fn.loop(runs.steps, masked) as step:
                yield Turn(offset + entries.int32(step + 1), first + step, 1)

    def added(self, total: Vector, inputs: Vector, factors: Vector) -> Vector:
        pairs = integers.saturated_pairs(inputs, factors)
        return integers.add_pairs(total, pairs, total.fn.splat(1, pairs.lanes, INT16))


def _to_complement(grouped: Array) -> Array:
    """The flat index of one weight in each pair that could saturate: the smaller in size, which is never -128."""
    pairs = grouped.reshape(-1, 2)
    unsafe = np.flatnonzero(np.abs(np.add(pairs[:, 0], pairs[:, 1], dtype=np.int16)) > _SAFE_PAIR)
    return np.asarray(2 * unsafe + np.abs(pairs[unsafe].astype(np.int16)).argmin(axis=1))


def _write_words(blocks: Array, first: int, values: Array) -> None:
    """Put a row of int32s into each block of bytes, from word number `first` on."""
    data = values.astype(np.int32).view(blocks.dtype)
    blocks[:, first * INT32.bytes :][:, : data.shape[1]] = data


def word_steps(peaks: Array, sizes: Array, depth: int, largest_input: int) -> Array:
    """The finest step to round each filter's weights to, so that they fit int16 and no sum of theirs can wrap.

    `peaks` has each filter's largest weight in size, and `sizes` its largest sum for inputs no larger than 1.
    """
    return np.asarray(np.maximum(peaks / _LARGEST_WORD_WEIGHT, sizes / (_USABLE_SUM / largest_input - depth / 2)))


def dot_for(dtype: DType, target: Target, rows: int) -> Dot:
    """For a product of so many rows, whose weights are of `dtype`."""
    if dtype == FLOAT32:
        return Dot()
    types = SOURCES[dtype], dtype, INT32
    if dtype == INT8 and target.dot_products:
        return SignedQuads() if target.dot_products == "dotprod" else ByteQuads()
    if target.isa == "neon":
        return Dot(*types)
    if dtype == INT8 and rows > _FEW_ROWS and "ssse3" in target.features:
        return SplitPairs()
    return WordPairs(*types)
