"""Code for systems that the tests do not run on."""

import re
import struct
import sys
from dataclasses import replace

import numpy as np
import pytest
from plain_models import SIZES, float_model, int8_model
from whole_graph import lower

from autotune.compiler.executable import Executable
from autotune.graph.model import load_model
from autotune.jit.cache import CodeCache
from autotune.jit.compiler import assembly, object_code, with_callees
from autotune.jit.host import this_machine
from autotune.jit.target import host_target, named_target
from autotune.plan.matching import PlanMatcher
from autotune.runtime.program import Program
from autotune.runtime.thread_pool import ThreadPool, runner_routines
from autotune.runtime.weights import PackedWeights

APPLE = replace(named_target("neon"), triple="arm64-apple-darwin", cpu="apple-m1")
WINDOWS_ON_ARM = replace(named_target("neon"), triple="aarch64-pc-windows-msvc")
SYMBOL_TABLE, EXTERNAL, SECTION_BITS = 2, 0x01, 0x0E  # in Mach-O


def executable(model, target):
    graph = lower(load_model(model), {"x": SIZES[1]})
    assignment = PlanMatcher(None, 2, target, this_machine(target)).choose(graph.problems, graph.chains)
    return Executable(graph, assignment, 2, target)


def routines(target):
    steps = (step for make in (float_model, int8_model) for step in executable(make(), target).steps)
    return with_callees([*runner_routines(), *(step.kernel for step in steps)])


def external_symbols(code):
    """Those that a Mach-O object defines, and those that it leaves to others."""
    magic, commands = struct.unpack_from("<I12xI", code)
    assert magic == 0xFEEDFACF
    start, defined, undefined = 32, set(), set()
    for _ in range(commands):
        kind, size, table, count, names = struct.unpack_from("<5I", code, start)
        start += size
        for name, flags in (
            struct.iter_unpack("<IB11x", code[table : table + 16 * count]) if kind == SYMBOL_TABLE else ()
        ):
            if flags & EXTERNAL:
                (defined if flags & SECTION_BITS else undefined).add(code[names + name :].partition(b"\0")[0].decode())
    return defined, undefined


def test_mach_o_objects_need_only_each_other():
    for symbol, routine in routines(APPLE).items():
        defined, undefined = external_symbols(object_code(routine, APPLE))
        assert defined == {f"_{symbol}"}
        assert undefined <= {f"_{callee.symbol}" for callee in routine.callees}


@pytest.mark.parametrize("target", [APPLE, WINDOWS_ON_ARM], ids=["macOS", "Windows"])
def test_arm_code_leaves_the_system_s_register_alone(target):
    text = "".join(assembly(routine, target) for routine in routines(target).values())
    assert re.search(r"\b[xw]17\b", text)
    assert not re.search(r"\b[xw]18\b", text)


@pytest.mark.parametrize("isa", ["generic", "avx2", "avx512", "neon"])
def test_generated_code_names_no_system_function(isa):
    target = named_target(isa)
    everything = routines(target)
    named = {
        name for routine in everything.values() for name in re.findall(r"declare .* @(\S+)\(", routine.write(target))
    }
    assert {name for name in named if not name.startswith("llvm.")} <= everything.keys()


@pytest.mark.skipif(sys.platform != "linux" or not host_target().is_x86, reason="needs Intel Macs' calling convention")
def test_mach_o_objects_load_and_run():
    feed, outputs = {"x": np.random.default_rng(0).standard_normal(SIZES[1], np.float32)}, []
    for target in host_target(), replace(host_target(), triple="x86_64-apple-darwin"):
        cache = CodeCache(target)
        outputs += (
            Program(executable(float_model(), target), cache, PackedWeights()).run(feed, ThreadPool(cache)).values()
        )
    assert all(code.startswith(b"\xcf\xfa\xed\xfe") for code in cache.objects.values())
    np.testing.assert_array_equal(*outputs)
