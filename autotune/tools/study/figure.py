"""A study as a picture of layer by algorithm, for time and for energy.

Layers go by their number and shape, so that no text from a model reaches matplotlib.
"""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from autotune.core.rows import Row
from autotune.core.trial import ESTIMATED
from autotune.errors import AutotuneError
from autotune.files.access import StrPath, check_writable, describe, write_atomically
from autotune.files.kinds import FIGURE_MARK

_WHAT = "figure"
_FORMATS = "svg", "pdf", "png"
_MOST_LAYERS = 300
_DARKEST = 4  # times the best
_DARK = 2.3  # from which text is white
_ROW_INCHES = 0.22


def check_drawable(path: StrPath, layers: int) -> None:
    if _format(path) not in _FORMATS:
        raise AutotuneError(f"{describe(path, _WHAT)} must end with .svg, .pdf or .png")
    if not 0 < layers <= _MOST_LAYERS:
        raise AutotuneError(f"a figure has room for 1 to {_MOST_LAYERS} layers, not {layers}: use --format csv instead")
    check_writable(path, _WHAT)


def draw(rows: Sequence[Row], path: StrPath, title: str) -> None:
    """`rows` are the layers'. A cell's shade is its figure over the best in its row."""
    algorithms = list(dict.fromkeys(str(row["algorithm"]) for row in rows))
    labels = {row["number"]: f"{row['number']}  {row['shape']}" for row in rows}
    source = next((row["energy_source"] for row in rows if row["energy_source"]), ESTIMATED)
    kind = ESTIMATED if source == ESTIMATED else "metered"
    data = io.BytesIO()
    with matplotlib.style.context(["default", {"font.size": 8, "svg.fonttype": "none", "pdf.fonttype": 42}]):
        figure = Figure((9.5, 1.3 + _ROW_INCHES * len(labels)), dpi=200, layout="constrained")
        panels: Any = figure.subplots(1, 2, sharey=True)
        _panel(panels[0], rows, algorithms, "time_ms", "Time, ms (bold: decided to be the fastest)")
        shades = _panel(panels[1], rows, algorithms, "energy_mj", f"Energy, mJ ({kind})")
        panels[0].set_yticks(range(len(labels)), list(labels.values()))
        bar = figure.colorbar(shades, ax=panels, aspect=40, extend="max", label="Times the best of its layer")
        bar.set_ticks([1, 1.5, 2, 3, _DARKEST], labels=["1", "1.5", "2", "3", str(_DARKEST)])
        bar.minorticks_off()
        figure.suptitle(title, parse_math=False)
        figure.savefig(data, format=_format(path), metadata={"Creator": FIGURE_MARK.decode()})
    write_atomically(path, data.getvalue(), _WHAT)


def _format(path: StrPath) -> str:
    describe(path, _WHAT)
    return Path(path).suffix.lower().removeprefix(".")


def _panel(axes: Any, rows: Sequence[Any], algorithms: Sequence[str], column: str, title: str) -> Any:
    places = [(row["number"] - 1, algorithms.index(row["algorithm"])) for row in rows]
    values = np.full((rows[-1]["number"], len(algorithms)), np.nan)
    for place, row in zip(places, rows, strict=True):
        values[place] = row[column] or np.nan
    ratios = values / np.fmin.reduce(values, axis=1, keepdims=True)
    shades = axes.pcolormesh(
        np.arange(len(algorithms) + 1) - 0.5,
        np.arange(len(values) + 1) - 0.5,
        ratios,
        cmap="Blues",
        norm=LogNorm(1, _DARKEST),
        edgecolors="white",
        linewidth=0.5,
    )
    for (y, x), row in zip(places, rows, strict=True):
        is_winner = column == "time_ms" and row["outcome"] == "won"
        look = {"weight": "bold" if is_winner else "normal", "color": "white" if ratios[y, x] > _DARK else "black"}
        axes.text(x, y, f"{row[column]:#.3g}".rstrip(".") if row[column] else "–", ha="center", va="center", **look)
    axes.set(title=title, ylim=(len(values) - 0.5, -0.5))
    axes.set_xticks(range(len(algorithms)), algorithms)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    return shades
