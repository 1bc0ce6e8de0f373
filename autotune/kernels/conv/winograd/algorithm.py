"""Winograd's knobs and their defaults."""

import math
from dataclasses import replace

from autotune.core.dtypes import INT8
from autotune.core.extents import typical
from autotune.core.problem import Params, SizedProblem
from autotune.jit.target import Target
from autotune.kernels import knobs
from autotune.kernels.algorithm import MAX_SCRATCH_BYTES, Algorithm, Schedule
from autotune.kernels.conv.winograd import filtering, strassen
from autotune.kernels.conv.winograd.method import Method
from autotune.kernels.conv.winograd.schedule import WinogradSchedule
from autotune.kernels.gemm.blocking import Grid, Tiling, default_tile
from autotune.kernels.layout import Split, ceil_div

_MOST_SIGNAL_POINTS = 6
_LEAST_UNTUNED_FLOPS = 1e6  # a smaller layer saves less than it costs to check each run's inputs for outliers
_TILES_PER_READ = 14  # reading a weight from memory takes about as long as multiplying it into this many tiles


def _method(problem: SizedProblem, params: Params) -> Method:
    shape, m = problem.shape, knobs.pair(params["m"])
    if shape.taps == 1:
        return strassen.method(shape, m)
    return filtering.method(shape, problem.dtype, m, params.get("phases"))


class Winograd(Algorithm):
    name = "winograd"
    version = 1
    is_local = False
    knobs = {
        "m": knobs.Pair((7, 7)),
        "tile": knobs.TILE,
        "block": knobs.SIZE,
        "panels": knobs.WholeRange(1, 256),
        "schedule": knobs.Choice(("blocked", "shared")),
        "phases": knobs.Choice(("planes", "channels")),
    }

    def refusal(self, problem: SizedProblem) -> str | None:
        shape = problem.shape
        if shape.groups > 1:
            return "it has groups"
        if shape.in_channels > 8192:
            return "it has too many input channels"
        return strassen.refusal(problem) if shape.taps == 1 else filtering.refusal(problem)

    def defaults(self, problem: SizedProblem, threads: int, target: Target) -> dict[str, int | str]:
        shape = problem.shape
        params: dict[str, int | str] = {}
        if filtering.phases(shape) != (1, 1):
            merges = shape.in_channels <= 16 and filtering.fits(problem, (2, 2), "channels")
            params["phases"] = "channels" if merges else "planes"

        def cost(m: str) -> float:
            method = _method(problem, {**params, "m": m})
            if not filtering.fits(problem, knobs.pair(m), params.get("phases")):
                return math.inf
            return method.planes * (max(method.tiles, _TILES_PER_READ) + 2)

        if shape.taps > 1:
            params["m"] = min((f"{m}x{m}" for m in range(2, 5 if params.get("phases") == "planes" else 7)), key=cost)
        else:  # a second level triples the weights, and leaves short products unless the channels are many
            params["m"] = "2x2" if shape.pixels >= 144 and shape.weight_count >= 2**17 else "1x2"
        method = _method(problem, params)
        most = 36 if shape.taps > 1 else 54
        shared = (
            method.tiles <= most * threads and method.tiles * method.planes * method.depth <= MAX_SCRATCH_BYTES // 16
        )
        return params | {
            "tile": default_tile(max(3, min(method.tiles, 24)), method.channels, target, method.plane_type),
            "block": most if shared or method.planes <= 7 else 24,
            "panels": 1 if shared else 2,
            "schedule": "shared" if shared else "blocked",
        }

    def suits_untuned(self, problem: SizedProblem, params: Params) -> bool:
        """Networks that make audio magnify rounding errors into shifts of phase, so a signal gets small tiles."""
        if problem.flops < _LEAST_UNTUNED_FLOPS:
            return False
        shape = problem.shape
        is_signal = shape.in_height == shape.kernel_height == 1 and problem.dtype != INT8
        outputs = knobs.pair(params["m"])[1]
        return not is_signal or outputs <= max(2, _MOST_SIGNAL_POINTS + 1 - shape.kernel_width)

    def schedule(self, problem: SizedProblem, params: Params, threads: int, target: Target) -> Schedule | None:
        method = _method(problem, params)
        tiling = Tiling.of(method.tiles, method.channels, params["tile"], target, method.plane_type)
        if tiling is None or not filtering.fits(problem, knobs.pair(params["m"]), params.get("phases")):
            return None
        panels = min(int(params["panels"]), tiling.panels)
        bundles, block = replace(tiling, width=panels * tiling.width), ceil_div(int(params["block"]), tiling.rows.most)
        if params["schedule"] == "shared":
            grid = replace(Grid.of(bundles, 1, block, 1, "channels", threads), pixels_outer=True)
            bands = Split.by(method.tiles, 4, threads)
        else:
            grid, bands = Grid.of(bundles, 1, block, 0, "pixels", threads), None
        schedule = WinogradSchedule(method, tiling, grid, panels, bands)
        return schedule if typical(schedule.plane_bytes) <= MAX_SCRATCH_BYTES else None
