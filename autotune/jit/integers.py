"""The integer instructions that quantised kernels are made of.

Each function gives the target's own instruction if it has one for these lanes, and otherwise plain IR with the very
same result. So a kernel that is laid out for one CPU can be tested on any other.
"""

from collections.abc import Sequence

import numpy as np

from autotune.core.dtypes import INT8, INT16, INT32, UINT8, DType
from autotune.jit.values import Vector, intrinsic_suffix, joined, llvm_type

# By the bits in a vector: each instruction's feature and intrinsic.
_Instructions = dict[int, tuple[str, str]]
_PMADDWD: _Instructions = {
    128: ("sse2", "x86.sse2.pmadd.wd"),
    256: ("avx2", "x86.avx2.pmadd.wd"),
    512: ("avx512bw", "x86.avx512.pmaddw.d.512"),
}
_PMADDUBSW: _Instructions = {
    128: ("ssse3", "x86.ssse3.pmadd.ub.sw.128"),
    256: ("avx2", "x86.avx2.pmadd.ub.sw"),
    512: ("avx512bw", "x86.avx512.pmaddubs.w.512"),
}
_PSHUFB: _Instructions = {
    128: ("ssse3", "x86.ssse3.pshuf.b.128"),
    256: ("avx2", "x86.avx2.pshuf.b"),
    512: ("avx512bw", "x86.avx512.pshuf.b.512"),
}
_VPDPBUSD: _Instructions = {
    256: ("avxvnni", "x86.avx512.vpdpbusd.256"),
    512: ("avx512vnni", "x86.avx512.vpdpbusd.512"),
}
_VPDPWSSD: _Instructions = {
    256: ("avxvnni", "x86.avx512.vpdpwssd.256"),
    512: ("avx512vnni", "x86.avx512.vpdpwssd.512"),
}
_PACKSSDW: _Instructions = {512: ("avx512bw", "x86.avx512.packssdw.512")}  # LLVM finds narrower packs by itself
_PACKUSWB: _Instructions = {512: ("avx512bw", "x86.avx512.packuswb.512")}
_SDOT: _Instructions = {128: ("dotprod", "aarch64.neon.sdot.v4i32.v16i8")}
_TBX: _Instructions = {128: ("neon", "aarch64.neon.tbx4.v16i8")}

ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in the low bits
_ROW = 16  # bytes of a table that one shuffle can choose from
_TABLE_BYTES = 256
_PACKED_TOGETHER = 4  # the int32 lanes in 128 bits


def _intrinsic(instructions: _Instructions, operand: Vector) -> str | None:
    target = operand.fn.target
    feature, name = instructions.get(8 * operand.lanes * operand.element.bytes, (None, None))
    return name if feature in target.instructions and not target.is_plain else None


def _call(name: str, element: DType, *operands: Vector) -> Vector:
    """The result has as many bits as the first operand."""
    fn, lanes = operands[0].fn, operands[0].lanes * operands[0].element.bytes // element.bytes
    arguments = ((operand.kind, operand.name) for operand in operands)
    return Vector(fn, fn.external(f"llvm.{name}", f"<{lanes} x {llvm_type(element)}>", *arguments), lanes, element)


def _plain_sums(a: Vector, b: Vector, group: int) -> Vector:
    """The products, added up in groups of adjacent lanes, in int32."""
    products = a.converted(INT32) * b.converted(INT32)
    first, *others = (products.shuffle(range(start, a.lanes, group)) for start in range(group))
    return sum(others, first)


def add_pairs(total: Vector, a: Vector, b: Vector) -> Vector:
    """Add to each int32 lane the two products of its int16 values. It wraps."""
    if name := _intrinsic(_VPDPWSSD, a):
        return _call(name, INT32, total, a, b)
    name = _intrinsic(_PMADDWD, a)
    return total + (_call(name, INT32, a, b) if name else _plain_sums(a, b, 2))


def add_quads(total: Vector, a: Vector, b: Vector) -> Vector:
    """Add to each int32 lane the four products of its bytes. Those of `b` are signed. It wraps."""
    name = _intrinsic(_VPDPBUSD if a.element == UINT8 else _SDOT, a)
    return _call(name, INT32, total, a, b) if name else total + _plain_sums(a, b, 4)


def saturated_pairs(unsigned: Vector, signed: Vector) -> Vector:
    """The sum of each two adjacent products of bytes, clamped to int16."""
    if name := _intrinsic(_PMADDUBSW, unsigned):
        return _call(name, INT16, unsigned, signed)
    return saturated(_plain_sums(unsigned, signed, 2), INT16)


def saturated(value: Vector, element: DType) -> Vector:
    """Int32 lanes, clamped to the range of a narrower type, in that type."""
    lanes = value.fn.lanes
    if element in (INT16, UINT8) and value.lanes * element.bytes == lanes * INT32.bytes:
        parts = value.parts(lanes)
        if _intrinsic(_PACKSSDW, parts[0]):
            return _packed(parts)
    count = 2 ** (8 * element.bytes)
    least = -count // 2 if element.kind == "signed" else 0
    return value.at_least(least).at_most(least + count - 1).converted(element)


def _packed(parts: Sequence[Vector]) -> Vector:
    """Two registers of int32 as one of int16, or four as one of uint8. The shuffle undoes the packs' interleaving."""
    words = [_call(_PACKSSDW[512][1], INT16, a, b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    mixed = words[0] if len(words) == 1 else _call(_PACKUSWB[512][1], UINT8, *words)
    places = np.arange(mixed.lanes).reshape(-1, len(parts), _PACKED_TOGETHER)
    return mixed.shuffle(places.swapaxes(0, 1).ravel().tolist())


def nearest(value: Vector) -> Vector:
    """Floats below 2**22, rounded to whole ones, with ties to even."""
    target = value.fn.target
    if target.is_x86 and "sse4.1" not in target.features:  # LLVM would call a library
        return value + ROUNDER - ROUNDER
    return _call(f"roundeven.{intrinsic_suffix(value.lanes, value.element)}", value.element, value)


def nearest_integers(value: Vector) -> Vector:
    """The same in int32. On x86, a NaN and any float below int32's range give its least value."""
    if not value.fn.target.is_x86:
        return nearest(value).converted(INT32)
    suffixes = (intrinsic_suffix(value.lanes, element) for element in (INT32, value.element))
    return _call(f"lrint.{'.'.join(suffixes)}", INT32, value)


def looked_up(indices: Vector, table: bytes) -> Vector:
    """The entry of a 256-byte table for each byte."""
    register = 4 * indices.fn.lanes
    if indices.lanes > register:
        return joined([looked_up(part, table) for part in indices.parts(register)])
    if indices.lanes < register:
        filled = indices.shuffle([lane % indices.lanes for lane in range(register)])
        return looked_up(filled, table).shuffle(range(indices.lanes))
    if name := _intrinsic(_PSHUFB, indices):
        return _by_shuffles(name, indices, table)
    if name := _intrinsic(_TBX, indices):
        return _by_quarters(name, indices, table)
    return _one_by_one(indices, table)


def _by_shuffles(name: str, indices: Vector, table: bytes) -> Vector:
    """A shuffle picks from one row by an index's low bits, and gives zero for a negative index.

    So the indices go down by a row at a time. Each meets its own row and all those before it in its half of the
    table, and those hold their differences, which cancel.
    """
    fn, lanes = indices.fn, indices.lanes
    result = fn.splat(0, lanes, UINT8)
    for half in range(0, _TABLE_BYTES, _TABLE_BYTES // 2):
        index, before = indices.bits("xor", half).converted(INT8), bytes(_ROW)
        for start in range(half, half + _TABLE_BYTES // 2, _ROW):
            row = table[start : start + _ROW]
            difference = bytes(a ^ b for a, b in zip(row, before, strict=True))
            choices = fn.constant_bytes(difference * (lanes // _ROW)).load(lanes)
            result = result.bits("xor", _call(name, UINT8, choices, index).name)
            index = _call(f"ssub.sat.{intrinsic_suffix(lanes, INT8)}", INT8, index, fn.splat(_ROW, lanes, INT8))
            before = row
    return result


def _by_quarters(name: str, indices: Vector, table: bytes) -> Vector:
    """Arm picks from four rows at once, and keeps a lane whose index lies beyond them."""
    fn = indices.fn
    entries, result = fn.constant_bytes(table), fn.splat(0, _ROW, UINT8)
    for start in range(0, _TABLE_BYTES, 4 * _ROW):
        rows = ((entries + start + row * _ROW).load(_ROW) for row in range(4))
        result = _call(name, UINT8, result, *rows, indices - start)
    return result


def _one_by_one(indices: Vector, table: bytes) -> Vector:
    places = [indices.shuffle([lane]).as_index() for lane in range(indices.lanes)]
    return indices.fn.constant_bytes(table).gather(places, indices.lanes)
