"""The kinds and types that a cost model has learnt, and the others."""

from dataclasses import replace

import numpy as np
import pytest
from made_up_timings import HARDWARE, MACHINE

from autotune.core.problem import SizedProblem
from autotune.costmodel import defaults
from autotune.costmodel.analytic import estimate
from autotune.costmodel.model_file import shipped_model
from autotune.jit.target import target_of


def is_the_estimate(dtype, dot_products):
    hardware = replace(HARDWARE, target=replace(HARDWARE.target, dot_products=dot_products))
    found = defaults.shortlist(SizedProblem.parse(f"1x32x28x28->32 k3x3 p1 {dtype}"), 1, hardware)
    times_ms = estimate(found.candidates, hardware).cycles / hardware.cycles_per_ms
    return np.allclose(np.exp(found.prediction.mean), times_ms)


@pytest.mark.parametrize("dot_products", ["", "avxvnni"])
@pytest.mark.parametrize("dtype", ["float32", "int8", "int16"])
def test_the_shipped_model_has_learnt_every_type(dtype, dot_products):
    assert not is_the_estimate(dtype, dot_products)


def test_a_domain_that_was_not_learnt_gets_the_analytic_estimate(monkeypatch):
    model = shipped_model()
    domains = tuple(domain for domain in model.card.domains if "dot products" not in domain)
    monkeypatch.setattr(defaults, "shipped_model", lambda: replace(model, card=replace(model.card, domains=domains)))
    assert is_the_estimate("int8", "avxvnni")
    assert not is_the_estimate("int8", "")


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
