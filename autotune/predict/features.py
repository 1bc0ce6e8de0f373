"""What the cost model knows of a candidate: its shape, its configuration's count of work, and the machine.

Most are ratios, so that what is learnt on one layer or machine carries over to others.
"""

import math

from autotune.kernels.algorithm import Work
from autotune.kernels.registry import ALGORITHMS
from autotune.machine import Machine
from autotune.predict.estimate import balance, cycles
from autotune.problem import Config, Problem

_VECTOR_BITS = {"avx512": 512, "avx2": 256}


def features(problem: Problem, config: Config, work: Work, machine: Machine) -> list[float]:
    shape, parts = problem.shape, cycles(problem, work, machine)
    l1, l2, total = 1024 * (machine.l1_kb or 32), 1024 * (machine.l2_kb or 512), sum(parts)
    sizes = (
        *(shape.pixels, shape.in_channels, shape.out_channels, shape.taps, shape.groups, shape.stride_width),
        *(problem.flops / work.fmas, work.fmas / work.calls, work.items / config.threads, total / work.items),
        *(work.inner_bytes / l1, work.block_bytes / l2, work.weight_bytes / l2, work.workspace_bytes / l2),
        *(work.weight_passes, work.source_passes, config.threads),
        *(machine.l1_kb, machine.l2_kb, machine.l3_kb, machine.cores, _VECTOR_BITS.get(machine.isa, 128)),
    )
    return [
        *(math.log2(size + 0.01) for size in sizes),
        *(config.algorithm == name for name in ALGORITHMS),
        *(part / total for part in parts),
        *(work.tile_rows, work.tile_vectors, work.loads / work.fmas, work.fma_slots / work.fmas),
        *(work.steps, work.pixels_outer, balance(work.items, config.threads) / config.threads),
        *(len(problem.chain), problem.residual, problem.activation == "clamp"),
    ]
