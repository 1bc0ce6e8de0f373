"""A labels file that is a CSV with a heading."""

import re
from collections.abc import Sequence

from autotune.classify.cells import SEPARATORS, headings, index_in, split

_MOST_TITLE_LINES = 20
_NAME = re.compile(r"(class|label|category|display)?name|label|class|category")
_KEY = re.compile(r"(class|label|category)?(index|idx|id|number)|synset|wnid")


def table_rows(lines: Sequence[str]) -> list[tuple[int | None, tuple[str, ...]]] | None:
    """Each row's index if it has one, and its identifiers and name. None unless a line is such a heading."""
    for number, line in enumerate(lines[:_MOST_TITLE_LINES], 1):
        for separator in SEPARATORS:
            words = headings(line, separator)
            names = [column for column, word in enumerate(words) if _NAME.fullmatch(word)]
            keys = [column for column, word in enumerate(words) if _KEY.fullmatch(word)]
            if names and len(names + keys) > 1:
                # Beside `name`, a column headed `label` or `class` holds the index.
                name = max(names, key=lambda column: words[column].endswith("name"))
                columns = [*keys, *(column for column in names if column != name), name]
                rows = (split(row, separator) + [""] * len(words) for row in lines[number:] if row != line)
                return [_row([cells[column] for column in columns]) for cells in rows if cells[name].strip("-:=")]
    return None


def _row(cells: list[str]) -> tuple[int | None, tuple[str, ...]]:
    *keys, name = cells
    index = next((index for index in map(index_in, keys) if index is not None), None)
    return index, (*(key for key in keys if key and index_in(key) is None), name)
