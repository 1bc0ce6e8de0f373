"""Each layer's time inside its network, beside the least that the machine's measured limits allow."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import autotune
from autotune.engine import limits
from autotune.engine.program import Part
from autotune.engine.team import Team
from autotune.jit.cache import CodeCache
from autotune.jit.target import host_target
from autotune.kernels.algorithm import Work
from autotune.kernels.registry import schedule
from autotune.report.tables import render
from benchmarks.cases import cases, parser
from benchmarks.engines import Case

_COLUMNS = "layer", "shape", "runs as", "ms", "GFLOP/s", "% of peak", "limit ms", "bound by", "% of limit"


def _work(part: Part) -> Work:
    return schedule(part.problem.chain, part.config, host_target()).work() if part.problem and part.config else Work()


def _row(part: Part, time_ms: float, peak: float, bandwidth: Callable[[int], float], weight_bytes: int) -> list[Any]:
    """Weights come from wherever the whole network's fit. Tensors come from wherever the layer's own do."""
    work = _work(part)
    compute_ms = 2 * host_target().lanes * work.fmas / peak / 1e6
    memory_ms = (work.weight_bytes / bandwidth(weight_bytes) + part.tensor_bytes / bandwidth(part.tensor_bytes)) / 1e6
    limit_ms = max(compute_ms, memory_ms)
    how = f"{part.config.algorithm} {' '.join(map(str, part.config.params.values()))}" if part.config else part.op_type
    return [
        part.name[-32:],
        part.problem.shape_text if part.problem else None,
        how,
        round(time_ms, 3),
        round(part.problem.flops / time_ms / 1e6) if part.problem else None,
        round(100 * compute_ms / time_ms) if part.problem else None,
        round(limit_ms, 3),
        "compute" if compute_ms > memory_ms else "memory",
        round(100 * limit_ms / time_ms),
    ]


def report(label: str, case: Case, runs: int) -> None:
    cache, feed = CodeCache(host_target()), {case.input_name: case.input()}
    team = Team(cache)
    program = autotune.Session(case.model, case.plan, case.threads)._program({case.input_name: case.shape})
    peak = limits.peak_gflops(case.threads, team, cache)
    times = np.zeros((runs, len(program.parts)))
    for row in times:
        program.run(feed, team, row)
    peak = max(peak, limits.peak_gflops(case.threads, team, cache))
    measure = functools.cache(lambda power: limits.read_gb_per_s(2**power, case.threads, team, cache))

    def bandwidth(size: int) -> float:
        return measure(min(28, max(18, size.bit_length() - 1)))

    weight_bytes = sum(_work(part).weight_bytes for part in program.parts)
    medians = np.median(times, axis=0)
    rows = [_row(part, ms, peak, bandwidth, weight_bytes) for part, ms in zip(program.parts, medians, strict=True)]
    print(f"{label}, batch {case.shape[0]}, threads {case.threads}: FMA peak {peak:.0f} GFLOP/s, ", end="")
    print(f"{weight_bytes / 1e6:.0f} MB of weights at {bandwidth(weight_bytes):.0f} GB/s")
    print(render(_COLUMNS, rows, "table"))
    print(f"Total {medians.sum():.2f} ms, limit {sum(row[6] for row in rows):.2f} ms\n")


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--runs", type=int, default=31)
    options = arguments.parse_args()
    for label, case in cases(options):
        report(label, case, options.runs)


if __name__ == "__main__":
    main()
