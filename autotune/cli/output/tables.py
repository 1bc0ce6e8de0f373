"""Rows as a table for people, CSV for spreadsheets, or JSON for programs. Text stays text in all three."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Sequence
from numbers import Integral, Real

from tabulate import tabulate

from autotune.cli import terminal
from autotune.core.rows import Row, as_dicts
from autotune.errors import AutotuneError, printable

_TableCell = str | int | float | None

_FORMULA = re.compile(r"\s*[=+\-@]|\t")
# CSV quotes tabs and line feeds. The other controls could only drive a terminal, and surrogates cannot be encoded.
_UNSAFE_IN_CSV = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def render(columns: Sequence[str], rows: Iterable[Sequence[object]], format: str) -> str:
    """The text to print, with no final line end. None is an empty cell, and a blob shows in hexadecimal."""
    writers = {"table": _table_that_fits, "csv": _csv, "json": _json}
    if format not in writers:
        raise AutotuneError(f"format {format!r} is unknown: choose from {', '.join(writers)}")
    return writers[format](columns, [[_plain(value) for value in row] for row in rows])


def render_rows(rows: Sequence[Row], format: str) -> str:
    """Render one or more rows in the form that the Python API gives them."""
    return render(list(rows[0]), [list(row.values()) for row in rows], format)


def _plain(value: object) -> _TableCell:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return value.hex() if isinstance(value, bytes) else str(value)


def _table_that_fits(columns: Sequence[str], rows: list[list[_TableCell]]) -> str:
    width = terminal.table_width()
    if width is None or not rows:
        return _table(columns, rows)
    texts = zip(*([_table_cell(value) for value in row] for row in rows), strict=True)
    fit = terminal.fitted(list(map(printable, columns)), list(texts), width)
    kept = [
        [fit.shortened(_table_cell(row[place])) if isinstance(row[place], str) else row[place] for place in fit.places]
        for row in rows
    ]
    return "\n".join([_table([columns[place] for place in fit.places], kept), *fit.notes])


def _table(columns: Sequence[str], rows: list[list[_TableCell]]) -> str:
    cells = [[_table_cell(value) for value in row] for row in rows]
    sides = ["left" if any(isinstance(v, str) for v in column) else "right" for column in zip(*rows, strict=True)]
    # Left to itself, tabulate would print a layer named "1e3" as 1000.
    return tabulate(cells, [printable(name) for name in columns], disable_numparse=True, colalign=sides or None)


def _table_cell(value: _TableCell) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return "" if value is None else printable(value)


def _csv(columns: Sequence[str], rows: list[list[_TableCell]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_csv_cell, columns))
    writer.writerows(map(_csv_cell, row) for row in rows)
    return text.getvalue().removesuffix("\n")


def _csv_cell(value: _TableCell) -> _TableCell:
    if not isinstance(value, str):
        return value
    text = _UNSAFE_IN_CSV.sub(lambda match: printable(match[0]), value)
    return f"'{text}" if _FORMULA.match(text) else text


def _json(columns: Sequence[str], rows: list[list[_TableCell]]) -> str:
    return json.dumps(as_dicts(columns, (map(_json_cell, row) for row in rows)), indent=2)


def _json_cell(value: _TableCell) -> _TableCell:
    return None if isinstance(value, float) and not math.isfinite(value) else value
