"""Each instruction set's tiles, read from their assembly: full-width FMAs, and no spill in an inner loop."""

import re
from dataclasses import replace

import pytest

from autotune.core.problem import Config, SizedProblem
from autotune.costmodel.space import Space
from autotune.jit.compiler import assembly, with_callees
from autotune.jit.target import named_target
from autotune.kernels.conv.depthwise import LanewiseRow
from autotune.kernels.gemm.blocking import GOOD_TILES
from autotune.kernels.gemm.microkernel import Tile
from autotune.kernels.registry import schedule
from autotune.tuning.measure.verify import Fixture

FMA = {"avx512": r"vfmadd\w+ps\s.*zmm", "avx2": r"vfmadd\w+ps\s.*ymm", "neon": r"fmla\s+v\d+\.4s"}


def inner_loops(text):
    """The lines from each innermost loop's header to its last jump back."""
    for header in re.finditer(r"^(\.LBB\w+):(?:.*\n\s+(?:#|//))*?.*Inner Loop Header", text, re.MULTILINE):
        if jumps := list(re.finditer(rf"[ \t]{re.escape(header[1])}$", text[header.end() :], re.MULTILINE)):
            yield text[header.end() : header.end() + jumps[-1].end()]


def spills(routine, isa, target=None, product=None):
    text = assembly(routine, target or named_target(isa))
    loops = [loop for loop in inner_loops(text) if re.search(product or FMA[isa], loop)]
    assert loops, "no inner loop has the full-width product"
    return [line for loop in loops for line in loop.splitlines() if re.search("Spill|Reload", line)]


def routines(kind, shape, algorithm, params, isa, target=None):
    fixture = Fixture(SizedProblem.parse(shape, residual=True))
    steps = schedule(fixture.problem, Config.of(algorithm, params, 1), target or named_target(isa)).steps(
        fixture.layers
    )
    return [routine for routine in with_callees(step.kernel for step in steps).values() if isinstance(routine, kind)]


def searched_tiles():
    for isa in FMA:
        values = Space.load(named_target(isa), 1).values
        yield from ((isa, name, tile) for name, knobs in values.items() for tile in knobs["tile"])
        yield from ((isa, "direct", tile) for tile in GOOD_TILES[isa] if tile not in values["direct"]["tile"])


@pytest.mark.parametrize(("isa", "algorithm", "tile"), list(searched_tiles()))
def test_tiles_do_not_spill(isa, algorithm, tile):
    tiles = routines(Tile, "1x64x24x28->192 k3x3 p1", algorithm, {"tile": tile}, isa)
    assert spills(max(tiles, key=lambda tile: (tile.rows, tile.width)), isa) == []


@pytest.mark.parametrize("isa", FMA)
@pytest.mark.parametrize("rest", ["k3x3 p1 g64", "k3x3 s2 p1 g64", "k5x5 p2 g64", "k7x7 p3 g64", "k3x3 p1 g32"])
def test_lanewise_rows_do_not_spill(isa, rest):
    [row] = routines(LanewiseRow, f"1x64x32x32->64 {rest}", "direct", {"channels": 0}, isa)
    assert spills(row, isa) == []


def test_a_tile_that_is_too_large_is_seen_to_spill():
    [tile, *_] = routines(Tile, "1x64x24x28->192 k3x3 p1", "direct", {"tile": "6x2"}, "avx2")
    assert spills(replace(tile, rows=9), "avx2")


@pytest.mark.parametrize(
    ("isa", "dot_products", "dtype", "product"),
    [
        ("avx2", "", "int8", r"vpmaddubsw\s.*ymm"),
        ("avx2", "", "int16", r"vpmaddwd\s.*ymm"),
        ("avx2", "avxvnni", "int8", r"vpdpbusd\s.*ymm"),
        ("avx2", "avxvnni", "int16", r"vpdpwssd\s.*ymm"),
        ("avx512", "", "int8", r"vpmaddubsw\s.*zmm"),
        ("avx512", "", "int16", r"vpmaddwd\s.*zmm"),
        ("avx512", "avx512vnni", "int8", r"vpdpbusd\s.*zmm"),
        ("avx512", "avx512vnni", "int16", r"vpdpwssd\s.*zmm"),
        ("neon", "dotprod", "int8", r"sdot\s"),
        ("neon", "", "int8", r"smlal\s"),
        ("neon", "", "int16", r"smlal\s"),
    ],
)
def test_integer_tiles_use_their_instruction_and_do_not_spill(isa, dot_products, dtype, product):
    target = replace(named_target(isa), dot_products=dot_products)
    for tile in GOOD_TILES[isa][:2]:
        tiles = routines(Tile, f"1x64x24x28->192 k1x1 {dtype}", "direct", {"tile": tile}, isa, target)
        largest = max(tiles, key=lambda tile: (tile.rows, tile.width))
        assert spills(largest, isa, target, product) == []
        assert not (dot_products and "vpmaddwd" in assembly(largest, target))
