"""The parts' numbers, drawn. `key` names the input size, and starts the anchors of its layers' rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib.collections import PolyCollection
from matplotlib.ticker import MaxNLocator

from autotune.core.trial import ESTIMATED
from autotune.plan.precision import Precision
from autotune.tools.report.alone import Comparison
from autotune.tools.report.canvas import Canvas, canvas
from autotune.tools.report.energy import Energy
from autotune.tools.report.evidence import steady_energy_mj
from autotune.tools.report.fit import Fit
from autotune.tools.report.looks import FAINT, INK, LOOKS, figure, label, places
from autotune.tools.report.progress import Curve
from autotune.tools.report.roofline import Roofline
from autotune.tools.report.runs import LayerRun, plausible
from autotune.tools.report.times import Times

_CROWD = 300  # marks of one algorithm
_CELLS = 80  # each way


def times_chart(key: str, times: Times, width: int) -> Markup:
    with canvas(f"{key} times {width}", width, 250) as drawn:
        boxes = []
        colours = []
        links = []
        for bar in times.bars:
            first, last = bar.span
            gap = 0.1 * (last - first + 1) if len(bar.runs) > 1 else 0.1
            left = first - 0.5 + gap
            right = last + 0.5 - gap
            bottom = 0.0
            for name in filter(bar.times_ms.__contains__, LOOKS):
                top = bottom + bar.times_ms[name]
                boxes.append([(left, bottom), (left, top), (right, top), (right, bottom)])
                colours.append(LOOKS[name].colour)
                tip = f"{first}–{last}: {figure(top - bottom)} ms, {name}" if len(bar.runs) > 1 else _tip(bar.runs[0])
                links.append(drawn.link(f"{key}-{first}", tip))
                bottom = top
        drawn.axes.add_collection(PolyCollection(boxes, facecolors=colours, linewidths=0, urls=links))
        end = max(box[2][0] for box in boxes)
        tallest = max(box[2][1] for box in boxes)
        drawn.axes.set(xlim=(0.3, end + 0.3), ylim=(0, 1.05 * tallest), xlabel="layer", ylabel="time, ms")
        drawn.axes.xaxis.set_major_locator(MaxNLocator(width // 70, integer=True, steps=[1, 2, 5], min_n_ticks=1))
        drawn.axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5]))
        drawn.axes.grid(False, axis="x")
        return drawn.svg("Bars of each layer's time, coloured by algorithm")


def comparison_chart(key: str, comparison: Comparison) -> Markup:
    with canvas(f"{key} comparison", height=230, left=76) as drawn:
        axes = drawn.axes
        start = 0.0
        for name in filter(comparison.winners_ms.__contains__, LOOKS):
            axes.barh(0, comparison.winners_ms[name], 0.66, start, color=LOOKS[name].colour)
            start += comparison.winners_ms[name]
        for row, alone in enumerate(comparison.alone, 1):
            axes.barh(row, alone.own_ms, 0.66, color=LOOKS[alone.algorithm].colour)
            axes.barh(row, alone.stand_in_ms, 0.66, alone.own_ms, color="#eef0f4", hatch="////", linewidth=0)
        totals = [comparison.best_ms, *(alone.total_ms for alone in comparison.alone)]
        texts = [figure(totals[0]), *(figure(each.total_ms) if each.own else "no data" for each in comparison.alone)]
        for row, (total, text) in enumerate(zip(totals, texts, strict=True)):
            axes.annotate(text, (total, row), (5, 0), textcoords="offset points", va="center")
        axes.axvline(comparison.best_ms, color=INK, linewidth=1, linestyle=":")
        axes.set_yticks(range(len(totals)), ["best-of", *(alone.algorithm for alone in comparison.alone)], color=INK)
        axes.set(xlim=(0, 1.18 * max(totals)), ylim=(len(totals) - 0.5, -0.5), xlabel="sum of layers timed alone, ms")
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5]))
        axes.grid(False, axis="y")
        return drawn.svg("Bars of best-of's time and of each algorithm's alone")


def roofline_chart(key: str, roofline: Roofline) -> Markup:
    with canvas(f"{key} roofline") as drawn:
        axes = drawn.axes
        peak = roofline.peak_gflops
        ridges = peak / roofline.cache_gb_per_s, peak / roofline.memory_gb_per_s
        left, right = drawn.logarithmic("x", [min(ridges) / 2, *ridges, *(ratio for _, ratio in roofline.points)])
        drawn.logarithmic("y", [peak, peak / 3, *(run.gflops for run, _ in roofline.points)])
        for ridge, style in zip(ridges, ("--", "-"), strict=True):
            axes.plot([left, ridge, right], [peak * left / ridge, peak, peak], style, color=INK, linewidth=1.2)
        _runs(drawn, key, [(run, ratio, run.gflops) for run, ratio in roofline.points])
        axes.set(xlabel="direct-equivalent FLOP per byte", ylabel="direct-equivalent GFLOP/s")
        return drawn.svg("Each layer's speed against its operations for a byte, with the machine's limits")


def energy_chart(key: str, energy: Energy, number: int) -> Markup:
    with canvas(f"{key} energy {number}") as drawn:
        stored = [(trial.config.algorithm, trial.steady_time_ms, steady_energy_mj(trial)) for trial in energy.trials]
        planned = [(run, run.time_ms, run.energy_mj) for run in energy.runs]
        drawn.logarithmic("x", (point[1] for point in (*stored, *planned)))
        drawn.logarithmic("y", (point[2] for point in (*stored, *planned)))
        _dots(drawn, stored, s=12, alpha=0.4)
        _runs(drawn, key, planned)
        kind = ESTIMATED if energy.source == ESTIMATED else "metered"
        drawn.axes.set(xlabel="time, ms", ylabel=f"{kind} energy, mJ")
        return drawn.svg(f"Each layer's {kind} energy against its time")


def progress_chart(key: str, curve: Curve, trials: int) -> Markup:
    with canvas(f"{key} progress {curve.energy_source is None}") as drawn:
        axes = drawn.axes
        middle = (curve.all_tried, curve.cost_at(curve.all_tried))
        early = [*(step for step in curve.steps if step[0] < curve.all_tried), middle]
        late = [middle, *(step for step in curve.steps if step[0] > curve.all_tried), (trials, curve.steps[-1][1])]
        axes.step(*zip(*early, strict=True), where="post", color="#a9b1bd", linewidth=2)
        axes.step(*zip(*late, strict=True), where="post", color=INK, linewidth=2, marker="o", markevery=[-1], ms=5)
        kind = ESTIMATED if curve.energy_source == ESTIMATED else "metered"
        cost = "time so far, ms" if curve.energy_source is None else f"{kind} energy so far, mJ"
        axes.set(xlim=(0, 1.03 * trials), ylim=(0, 1.08 * curve.steps[0][1]), xlabel="trials", ylabel=f"best {cost}")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5]))
        return drawn.svg(f"The best {cost}, against the trials")


def fit_chart(key: str, fit: Fit) -> Markup:
    with canvas(f"{key} fit") as drawn:
        values = [time_ms for point in fit.points for time_ms in (point.measured_ms, point.predicted_ms)]
        ends = drawn.logarithmic("x", values)
        drawn.logarithmic("y", values)
        drawn.axes.plot(ends, ends, color=FAINT, linewidth=1)
        _dots(
            drawn, [(point.algorithm, point.measured_ms, point.predicted_ms) for point in fit.points], s=18, alpha=0.7
        )
        drawn.axes.set(xlabel="measured time, ms", ylabel="predicted time, ms")
        return drawn.svg("Each candidate's predicted time against its measured time")


def precision_chart(precision: Precision) -> Markup:
    with canvas("precision") as drawn:
        axes = drawn.axes
        points = [point for point in precision.trade_offs if plausible(point.error) and plausible(point.time_ms)]
        bounds = [bound] if (bound := plausible(precision.max_error)) else []
        drawn.logarithmic("x", [*bounds, *(point.error for point in points)])
        predicted = [(point.error, point.time_ms) for point in points if not point.is_verified]
        verified = [(point.error, point.time_ms) for point in points if point.is_verified]
        axes.plot(*zip(*predicted, strict=True), color="#a9b1bd", linewidth=2)
        axes.plot(*zip(*verified, strict=True), "o", color=INK, markersize=6)
        slowest = max(plausible(point.time_ms) for point in precision.trade_offs)
        axes.axhline(slowest, color=INK, linewidth=1, linestyle=":")
        for bound in bounds:
            axes.axvline(bound, color=INK, linewidth=1, linestyle="--")
        axes.set(ylim=(0, 1.08 * slowest), xlabel="relative RMS error", ylabel="time, ms")
        return drawn.svg("The network's time against its error, for the types that the search weighed")


def has_trade_offs(precision: Precision) -> bool:
    return any(plausible(point.error) and plausible(point.time_ms) for point in precision.trade_offs)


def _runs(drawn: Canvas, key: str, points: Sequence[tuple[LayerRun, float, float]]) -> None:
    """Hollow where the time is a prediction."""
    for name, look in LOOKS.items():
        some = _thinned([point for point in points if point[0].algorithm == name])
        if some:
            runs, xs, ys = zip(*some, strict=True)
            faces = ["white" if run.is_predicted else look.colour for run in runs]
            edges = [look.colour if run.is_predicted else "white" for run in runs]
            widths = [1.2 if run.is_predicted else 0.5 for run in runs]
            marks = drawn.axes.scatter(xs, ys, 48, faces, marker=look.marker, edgecolors=edges, linewidths=widths)
            marks.set(urls=[drawn.link(f"{key}-{run.numbers[0]}", _tip(run)) for run in runs], zorder=3)


def _dots(drawn: Canvas, points: Sequence[tuple[str, float, float]], **style: Any) -> None:
    for name, look in LOOKS.items():
        some = _thinned([point[1:] for point in points if point[0] == name])
        if some:
            drawn.axes.scatter(*zip(*some, strict=True), color=look.colour, marker=look.marker, linewidths=0, **style)


def _thinned(points: list[Any]) -> list[Any]:
    """Of a crowd, one in each cell of a grid, so that outliers stay. A point ends with its x and y."""
    if len(points) <= _CROWD:
        return points
    logs = np.log([point[-2:] for point in points])
    cells = np.round(_CELLS * (logs - logs.min(axis=0)) / (np.ptp(logs, axis=0) + 1e-9))
    return [points[index] for index in np.unique(cells, axis=0, return_index=True)[1]]


def _tip(run: LayerRun) -> str:
    source = " (predicted)" if run.is_predicted else ""
    return f"{places(run)} {label(run.first.name, 80)}: {figure(run.time_ms)} ms{source}, {run.algorithm}"
