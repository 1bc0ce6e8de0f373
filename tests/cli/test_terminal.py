"""Tables fit a terminal, and nothing is left out in silence."""

import click
import pytest

from autotune.cli import options
from autotune.cli.output.tables import render

COLUMNS = "layer", "shape", "threads", "time_ms", "energy_mj", "energy_source", "group", "params"
ROWS = [
    [f"/backbone/layer{n}/block/downsample/Conv", f"1x64x{n}x56->64 k3x3 p1", 2, n / 7, n / 3, source, None, "x" * n]
    for n, source in ((9, "rapl"), (20, "estimated"), (50, "rapl"))
]


@click.command()
@options.format
def table(format):
    return render(COLUMNS, ROWS, format)


def shown(monkeypatch, width, *arguments):
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    return table.main(arguments, standalone_mode=False)


@pytest.mark.parametrize("width", range(40, 200, 7))
def test_it_fits_and_accounts_for_every_column(width, monkeypatch):
    text = shown(monkeypatch, width)
    headings = text.splitlines()[0].split()
    assert max(map(len, text.splitlines())) <= width
    assert all(name in text for name in COLUMNS if name != "group")
    assert "energy_mj" not in headings or "energy_source" in headings


def test_wide_and_a_pipe_get_everything(monkeypatch):
    whole = table.main([], standalone_mode=False)
    assert whole.splitlines()[0].split() == list(COLUMNS)
    assert shown(monkeypatch, 40, "--wide") == whole
