"""A first guess at a candidate's time from its own count of work, before anything is measured.

The constants are rough figures for a current core. The guess picks the defaults and orders the first
trials, and the cost model learns how far off it is.
"""

from typing import NamedTuple

from autotune.kernels.algorithm import Work
from autotune.kernels.layout import ceil_div
from autotune.machine import Machine
from autotune.problem import Problem

_CYCLES_PER_MS = 3e6
_MEMORY_BYTES_PER_CYCLE, _L3_BYTES_PER_CYCLE = 5, 11


class Cycles(NamedTuple):
    """Summed over all threads."""

    products: float
    overhead: float  # entering tiles, epilogues, packing and transforms
    weights: float  # from memory
    traffic: float  # to and from L3


def cycles(problem: Problem, work: Work, machine: Machine) -> Cycles:
    l1, l2 = 1024 * (machine.l1_kb or 32), 1024 * (machine.l2_kb or 512)
    first, last = problem.chain[0], problem.chain[-1]
    source_bytes = 4 * first.batch * first.in_height * first.in_width * first.in_channels
    target_bytes = 4 * last.pixels * last.out_channels
    traffic = 0.0
    if source_bytes + target_bytes > l2 / 2:
        traffic += source_bytes * work.source_passes + target_bytes * (1 + problem.residual)
    if work.weight_bytes + work.block_bytes > l2:
        traffic += work.weight_bytes * (work.weight_passes - 1)
    if work.workspace_bytes > l2 / 2:
        traffic += 4 * work.workspace_bytes
    products = max(work.fma_slots, 1.15 * work.loads) / 2
    products *= 1.04 + 0.02 * (work.inner_bytes > l1) + 0.15 * min(1, max(0, work.block_bytes / l2 - 0.6))
    stores = work.stores * (1.5 if problem.activation == "clamp" else 8)
    overhead = 12 * work.calls + stores + work.moves / 2
    return Cycles(products, overhead, work.weight_bytes / _MEMORY_BYTES_PER_CYCLE, traffic / _L3_BYTES_PER_CYCLE)


def balance(items: int, threads: int) -> float:
    """The speed-up that the items allow."""
    return items / ceil_div(items, threads)


def estimate_ms(problem: Problem, work: Work, threads: int, machine: Machine) -> float:
    parts = cycles(problem, work, machine)
    compute, transfer = parts.products + parts.overhead, parts.weights + parts.traffic
    total = max(compute, transfer) + 0.25 * min(compute, transfer) + 60 * work.items
    return (total / balance(work.items, threads) + work.steps * (1500 + 20 * threads) * (threads > 1)) / _CYCLES_PER_MS
