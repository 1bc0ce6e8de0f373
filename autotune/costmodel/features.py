"""What the cost model knows of a candidate: its problem, its own count of work, and how those meet the machine.

Apart from its vector width, the machine enters only through ratios, such as bytes over a cache's size or the share of
time spent on transfers, so that what is learnt on one layer or CPU carries over to others.

A stored model reads its features by name. So a name is never removed or given another meaning: add a new one.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotune.core.conv_shape import ConvShape
from autotune.core.dtypes import FLOAT32, INT8, INT16
from autotune.core.machine import Machine
from autotune.core.problem import Config, SizedProblem
from autotune.costmodel.analytic import Column, TimeEstimate, balance, estimate, tensor_bytes
from autotune.costmodel.candidates import Candidate
from autotune.costmodel.hardware import Hardware
from autotune.costmodel.space import STAND_IN
from autotune.jit.target import Target, named_target
from autotune.kernels.conv import depthwise, fused
from autotune.kernels.registry import ALGORITHMS

# A cost model predicts only in the domains that it was trained in. This is the one that every model has had.
CONV2D_FLOAT32 = f"{ConvShape.kind} {FLOAT32.name}"


@dataclass(frozen=True)
class Features:
    """The inputs of a prediction, for the candidates of one problem."""

    names: tuple[str, ...]
    values: NDArray[np.float32]  # [candidate][feature]
    log_estimates: Column  # of the time in ms
    domain: str = CONV2D_FLOAT32


def domain_of(problem: SizedProblem, target: Target) -> str:
    """Its kind and element type. Instructions for dot products make integer kernels a domain of their own."""
    domain = f"{problem.kind} {problem.dtype.name}"
    return f"{domain} with dot products" if _has_dot_products(problem, target) else domain


def _has_dot_products(problem: SizedProblem, target: Target) -> bool:
    return problem.dtype != FLOAT32 and bool(target.dot_products)


def features(candidates: Sequence[Candidate], hardware: Hardware) -> Features:
    """Describe one problem's candidates."""
    problem = candidates[0].problem
    guess = estimate(candidates, hardware)
    log_estimates = np.log(guess.cycles / hardware.cycles_per_ms)
    algorithms = np.array([candidate.config.algorithm for candidate in candidates])
    sizes = _problem_sizes(problem, hardware) | _work_sizes(problem, guess, hardware)
    plain = _problem_kinds(problem, hardware) | _work_shares(guess, hardware)
    plain |= {f"is_{name}": algorithms == name for name in ALGORITHMS}
    values = np.empty((len(sizes) + len(plain), len(candidates)), np.float32)
    for row, value in zip(values, (*sizes.values(), *plain.values()), strict=True):
        row[:] = value
    values[: len(sizes)] = np.log2(values[: len(sizes)])
    names = *(f"log_{name}" for name in sizes), *plain
    return Features(names, values.T, log_estimates, domain_of(problem, hardware.target))


def _problem_sizes(problem: SizedProblem, hardware: Hardware) -> dict[str, Any]:
    first = problem.chain[0]
    last = problem.chain[-1]
    source, target = tensor_bytes(problem)
    main = max(problem.chain, key=lambda shape: shape.groups)
    return {
        "pixels": main.pixels,
        "width": main.out_width,
        "batch": main.batch,
        "inputs": first.group_inputs,
        "output_vectors": hardware.target.vectors(last.out_channels),
        "groups": main.groups,
        "taps": main.taps,
        "kernel_width": main.kernel_width,
        "stride": main.stride_height * main.stride_width,
        "dilation": main.dilation_height * main.dilation_width,
        # A pitch that is a large power of two crowds a few cache sets.
        "input_alignment": first.in_channels & -first.in_channels,
        "output_alignment": last.out_channels & -last.out_channels,
        # Without this, a model tells CPUs apart by their caches, and learns that a larger one is slower.
        "lanes": hardware.target.lanes,
        "source_over_l2": source / hardware.l2_bytes,
        "target_over_l2": target / hardware.l2_bytes,
    }


def _problem_kinds(problem: SizedProblem, hardware: Hardware) -> dict[str, Any]:
    roles = fused.roles(problem.chain)
    return {
        "fuses_before": bool(roles and roles.first),
        "fuses_after": bool(roles and roles.last),
        "narrow_groups": not roles and depthwise.applies(problem.shape, hardware.target),
        "is_pointwise": not roles and problem.shape.taps == 1,
        "has_tail": bool(problem.chain[-1].out_channels % hardware.target.lanes),
        "has_residual": problem.residual,
        "is_transcendental": problem.activation != "clamp",
        "is_int8": problem.dtype == INT8,
        "is_int16": problem.dtype == INT16,
        "has_dot_products": _has_dot_products(problem, hardware.target),
    }


def _work_sizes(problem: SizedProblem, guess: TimeEstimate, hardware: Hardware) -> dict[str, Any]:
    work = guess.work
    l1 = hardware.l1_bytes
    l2 = hardware.l2_bytes
    # The small terms keep a logarithm finite, and make all negligible values alike.
    return {
        "cycles": guess.cycles,
        "threads": guess.threads,
        "useful_share": problem.flops / (2 * hardware.target.lanes * work.fmas),
        "tile_waste": work.fma_slots / work.fmas,
        "loads_per_fma": work.loads / work.fmas,
        "moves_per_fma": work.moves / work.fmas + 0.01,
        "stores_per_fma": work.stores / work.fmas,
        "fmas_per_call": work.fmas / work.calls,
        "items_per_thread": work.items / guess.threads,
        "cycles_per_item": (guess.products + guess.overhead) / work.items,
        "inner_over_l1": work.inner_bytes / l1 + 0.02,
        "block_over_l2": work.block_bytes / l2 + 0.005,
        "weights_over_l2": work.weight_bytes / l2 + 0.005,
        "workspace_over_l2": work.workspace_bytes / l2 + 0.03,
        "weight_passes": work.weight_passes,
        "source_passes": work.source_passes,
        "tiles_per_panel": work.tiles_per_panel,
        "panels_per_pass": work.panels_per_pass,
        "planes": work.planes,
        "channels_per_panel": max(problem.chain, key=lambda shape: shape.groups).out_channels / work.panels_per_pass,
    }


def _work_shares(guess: TimeEstimate, hardware: Hardware) -> dict[str, Any]:
    work = guess.work
    total = guess.products + guess.overhead + guess.weights + guess.traffic
    is_threaded = guess.threads > 1
    last_item_share = np.where(is_threaded, np.minimum(1, guess.threads / work.items), 0)
    return {
        "products_share": guess.products / total,
        "overhead_share": guess.overhead / total,
        "weights_share": guess.weights / total,
        "traffic_share": guess.traffic / total,
        "register_share": work.tile_rows * work.tile_vectors / hardware.target.registers,
        "tile_vectors": work.tile_vectors,
        "last_tile_vectors": work.last_tile_vectors,
        "lane_pixels": work.lane_pixels,
        "steps": work.steps,
        "pixels_outer": work.pixels_outer,
        "divides_channels": np.where(is_threaded, 1 - work.pixels_outer, 0),
        "balance": balance(work.items, guess.threads) / guess.threads,
        "unevenness": (work.largest_item - 1) * last_item_share,
        "last_item_share": last_item_share,
    }


@functools.cache
def feature_names() -> tuple[str, ...]:
    target = named_target("generic")
    problem = SizedProblem((ConvShape(1, 1, 1, 1, 1),))
    candidate = Candidate.settle(problem, Config(STAND_IN, (), 1), target)
    assert candidate
    return features([candidate], Hardware.of(Machine("", "", target.isa, (), 0, 0, 0, 1), target)).names
