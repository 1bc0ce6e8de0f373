"""Code for the instruction sets that this machine does not use by default, held to the same references."""

from dataclasses import replace

import numpy as np
import pytest
import random_nodes
from handmade import Net, assert_close, oracle
from poison import run_guarded
from random_layers import random_faults
from random_nodes import RandomNode
from whole_graph import lower

import autotune
from autotune.compiler.executable import Executable
from autotune.graph.model import load_model
from autotune.jit.cache import CodeCache
from autotune.jit.host import this_machine
from autotune.jit.library import Library
from autotune.jit.target import host_target, named_target
from autotune.kernels.registry import ALGORITHMS
from autotune.plan.matching import PlanMatcher
from autotune.runtime import program
from autotune.runtime.thread_pool import ThreadPool
from autotune.runtime.weights import PackedWeights

HOST = host_target()
KINDS = [*ALGORITHMS, "fused"]
needs_x86 = pytest.mark.skipif(not HOST.is_x86, reason="needs an x86-64 host")


def every_kernel():
    net = Net()
    x = net.MaxPool(net.Relu(net.conv(net.input(2, 3, 22, 26), 3, 19, 7)), kernel_shape=[3, 3], pads=[1] * 4)
    wide = net.Gelu(net.conv(x, 19, 42, 1))
    x = net.Add(net.conv(net.Tanh(net.conv(wide, 42, 42, group=42)), 42, 19, 1), x)
    x = net.Resize(net.AveragePool(net.conv(x, 19, 32), kernel_shape=[2, 2]), "", [1.0, 1, 0.5, 1.5], mode="linear")
    rows = net.Reshape(net.Softplus(x), [2, 32, -1])
    return net, net.model(net.Softmax(net.MatMul(rows, net.Transpose(net.Mul(rows, 0.01), perm=[0, 2, 1]))), x)


def run_on(target, model, feed, cache, thread_pool):
    graph = lower(load_model(model), {name: array.shape for name, array in feed.items()})
    matcher = PlanMatcher(None, 3, target, this_machine(target))
    assignment = matcher.choose([(layer.name, layer.problem) for layer in graph.layers], graph.chains)
    compiled = program.Program(Executable(graph, assignment, 3, target), cache, PackedWeights())
    return list(compiled.run(feed, thread_pool).values())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("isa", ["avx512", "avx2", "generic"])
@needs_x86
def test_each_vector_width(isa, kind):
    """LLVM splits vectors that are too wide for this machine, so each generator's logic runs anywhere."""
    if (isa, HOST.isa) == ("avx2", "generic"):
        pytest.skip("AVX2 kernels name 256-bit registers, which LLVM cannot split")
    features = ("sse2",) if isa == "generic" else tuple(set(HOST.features) & set(named_target(isa).features))
    cache = CodeCache(replace(HOST, isa=isa, features=tuple(sorted(features))))
    assert random_faults(kind, cache.target, lambda kernels: Library(kernels, cache), ThreadPool(cache), 6) == []


@needs_x86
def test_every_kernel_with_sixteen_lanes():
    (net, model), cache = every_kernel(), CodeCache(replace(HOST, isa="avx512"))
    feed = net.feed()
    assert_close(run_on(cache.target, model, feed, cache, ThreadPool(cache)), oracle(model).run(None, feed))


@pytest.mark.parametrize("isa", ["avx2", "generic"])
@needs_x86
def test_the_setting_limits_the_instruction_set(isa, monkeypatch):
    if not set(named_target(isa).features) <= set(HOST.features):
        pytest.skip(f"this machine has no {isa}")
    monkeypatch.setenv("AUTOTUNE_ISA", isa)
    assert host_target().features == named_target(isa).features
    net, model = every_kernel()
    assert_close(autotune.Session(model).run(None, feed := net.feed()), oracle(model).run(None, feed))


def test_a_setting_that_this_machine_cannot_meet(monkeypatch):
    monkeypatch.setenv("AUTOTUNE_ISA", "neon" if HOST.is_x86 else "avx2")
    with pytest.raises(autotune.AutotuneError, match="runs only"):
        host_target()


@pytest.mark.parametrize("kind", KINDS)
def test_neon_under_emulation(kind, arm):
    assert random_faults(kind, arm.cache.target, arm.link, arm, 6) == []


def test_every_kernel_under_emulation(arm, monkeypatch):
    monkeypatch.setattr(
        "autotune.compiler.memory_plan.MemoryPlan._find_borrowed", lambda _: set()
    )  # not in shared memory
    net, model = every_kernel()
    feed = net.feed()
    feed["x0"][0, 0, 0, 0] = np.float32(1e-40)
    assert_close(run_on(arm.cache.target, model, feed, arm.cache, arm), oracle(model).run(None, feed))


def check_random_nodes(kind, cache, thread_pool):
    for seed in range(2):
        node = RandomNode(kind, seed)
        feed = node.feed()
        assert_close(run_guarded(node.model, feed, cache, thread_pool), oracle(node.model).run(None, feed), floor=1.0)


@pytest.mark.parametrize("kind", random_nodes.KINDS)
def test_random_nodes_under_emulation(kind, arm):
    check_random_nodes(kind, arm.cache, arm)


@pytest.mark.parametrize("kind", random_nodes.KINDS)
@pytest.mark.parametrize("isa", ["avx512", "generic"])
@needs_x86
def test_random_nodes_at_other_widths(isa, kind):
    cache = CodeCache(replace(HOST, isa=isa, features=("sse2",) if isa == "generic" else HOST.features))
    check_random_nodes(kind, cache, ThreadPool(cache))
