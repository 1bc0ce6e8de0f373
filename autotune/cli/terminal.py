"""Fitting a table to the terminal. A file or a pipe gets all of it, and so does `--wide`."""

import re
import shutil
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import click

WIDE = "autotune.wide"  # the key of that option in the context's `meta`

_GAP = 2  # between columns, and beside a heading
_TEXT_SHARE = 0.3  # of the width, for one cell
_FEWEST_ALIKE = 3  # rows, for what they share to be worth a note
# The columns that are left out first, and those that are left out last.
_BACKGROUND = "position", "residual", "activation"
_ANSWERS = "layer", "threads", "algorithm", "outcome", "time_ms", "time_source", "steady_time_ms", "within_tolerance"
_ENERGY = "energy_mj", "energy_source"  # it may be what decided an outcome
# Figures that must not be shown without the column that says where they come from.
_SOURCED = {"energy_source": re.compile("energy|joules|watt"), "time_source": re.compile("time_ms|gflops")}


def table_width() -> int | None:
    """The most characters in a line, if there is a limit."""
    context = click.get_current_context(silent=True)
    if context is None or context.meta.get(WIDE) or not sys.stdout.isatty():
        return None
    return shutil.get_terminal_size().columns


@dataclass(frozen=True)
class TableFit:
    places: list[int]  # of the columns to show
    notes: list[str]
    longest_text: int = sys.maxsize

    def shortened(self, text: str) -> str:
        """Names differ at either end, so it loses its middle."""
        if len(text) <= self.longest_text:
            return text
        start = self.longest_text // 3
        return f"{text[:start]}~{text[start + 1 - self.longest_text :]}"


def fitted(names: Sequence[str], columns: Sequence[Sequence[str]], width: int) -> TableFit:
    """Move what all rows share to a note, then shorten long text, then leave out columns, mostly from the right."""
    longest = [max(map(len, cells)) for cells in columns]

    def fits(places: Sequence[int], longest_text: int = sys.maxsize) -> bool:
        widths = (max(len(names[place]) + _GAP, min(longest[place], longest_text)) for place in places)
        return sum(widths) + _GAP * (len(places) - 1) <= width

    places = list(range(len(names)))
    if fits(places):
        return TableFit(places, [])
    notes = []
    if len(columns[0]) >= _FEWEST_ALIKE:
        alike = [place for place in places if len(set(columns[place])) == 1]
        alike = alike if len(alike) < len(places) else []
        places = [place for place in places if place not in alike]
        if shared := [f"{names[place]} is {columns[place][0]}" for place in alike if columns[place][0]]:
            notes.append(f"In every row, {', '.join(shared)}.")
    if fits(places):
        return TableFit(places, _wrapped(notes, width))
    longest_text, wanted = max(int(_TEXT_SHARE * width), 8), places
    answers = (*_ANSWERS, *_ENERGY) if "outcome" in names else _ANSWERS
    while len(places) > 1 and not fits(places, longest_text):
        last = max(places, key=lambda place: (names[place] in _BACKGROUND, names[place] not in answers, place))
        figures = _SOURCED.get(names[last])
        kept = [place for place in places if place != last]
        places = [place for place in kept if not (figures and figures.search(names[place]))] or kept[:1]
    hidden = ", ".join(names[place] for place in wanted if place not in places)
    notes.append(f"--wide shows {hidden or 'the whole of each cell'}.")
    return TableFit(places, _wrapped(notes, width), longest_text)


def _wrapped(notes: Sequence[str], width: int) -> list[str]:
    return textwrap.wrap(" ".join(notes), width)
