"""The kinds and types that a cost model has learnt, and the others."""

from dataclasses import replace

import numpy as np
import pytest
from made_up_timings import HARDWARE, MACHINE

from autotune.core.problem import SizedProblem
from autotune.costmodel.analytic import estimate
from autotune.costmodel.defaults import shortlist
from autotune.jit.target import target_of


@pytest.mark.parametrize(
    ("dtype", "dot_products", "is_learnt"),
    [
        ("float32", "", True),
        ("float32", "avxvnni", True),
        ("int8", "", True),
        ("int16", "", True),
        ("int8", "avxvnni", False),
    ],
)
def test_a_domain_that_was_not_learnt_gets_the_analytic_estimate(dtype, dot_products, is_learnt):
    hardware = replace(HARDWARE, target=replace(HARDWARE.target, dot_products=dot_products))
    found = shortlist(SizedProblem.parse(f"1x32x28x28->32 k3x3 p1 {dtype}"), 1, hardware)
    times_ms = estimate(found.candidates, hardware).cycles / hardware.cycles_per_ms
    assert np.allclose(np.exp(found.prediction.mean), times_ms) != is_learnt


@pytest.mark.parametrize(
    ("cpu", "isa", "dot_products"),
    [
        ("znver3", "avx2", ""),
        ("alderlake", "avx2", "avxvnni"),
        ("skylake-avx512", "avx512", ""),
        ("icelake-server", "avx512", "avx512vnni"),
        ("icelake-server", "generic", ""),
        ("cortex-a72", "neon", ""),
        ("neoverse-n1", "neon", "dotprod"),
    ],
)
def test_a_recorded_machine_s_dot_products_follow_from_its_cpu(cpu, isa, dot_products):
    assert target_of(replace(MACHINE, microarchitecture=cpu, isa=isa)).dot_products == dot_products
