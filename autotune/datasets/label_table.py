"""A labels file that is a CSV with a heading."""

import re
from collections.abc import Sequence

from autotune.datasets.class_numbers import index_in, is_numbering
from autotune.errors import AutotuneError
from autotune.files.delimited import Header, possible_headers

_NAME = re.compile(r"(class|label|category|display)?name|label|class|category")
_KEY = re.compile(r"(class|label|category)?(index|idx|id|number)|synset|wnid")

TableRow = tuple[int | None, tuple[str, ...]]  # the class's number if it has one, then its identifiers and name


def table_rows(lines: Sequence[str], file: str) -> list[TableRow] | None:
    """The table's classes, each with its number if it has one. None unless a line is the heading of such a table."""
    for header in possible_headers(lines):
        words = header.words
        names = [column for column, word in enumerate(words) if _NAME.fullmatch(word)]
        keys = [column for column, word in enumerate(words) if _KEY.fullmatch(word)]
        if names and len(names + keys) > 1:
            # Beside `name`, a column headed `label` or `class` holds the index.
            name = max(names, key=lambda column: words[column].endswith("name"))
            keys += [column for column in names if column != name]
            padded = (cells + [""] * len(words) for _, cells in header.rows(lines, file))
            rows = [cells for cells in padded if cells[name]]
            numbers = _numbers(rows, keys, header, file)
            return [(numbers.get(place), _entry(cells, keys, name)) for place, cells in enumerate(rows)]
    return None


def _entry(cells: Sequence[str], keys: Sequence[int], name: int) -> tuple[str, ...]:
    return *(cells[key] for key in keys if cells[key] and index_in(cells[key]) is None), cells[name]


def _numbers(rows: Sequence[Sequence[str]], keys: Sequence[int], header: Header, file: str) -> dict[int, int]:
    """Each class's number, by the place of its row, from the column that counts the classes."""
    columns = {}
    for key in keys:
        numbers = {place: number for place, cells in enumerate(rows) if (number := index_in(cells[key])) is not None}
        if numbers:
            columns[header.headings[key]] = numbers
    counting = {heading: numbers for heading, numbers in columns.items() if is_numbering(numbers.values())}
    orders = {tuple(sorted(numbers, key=numbers.__getitem__)) for numbers in counting.values()}
    if len(orders) > 1:
        raise AutotuneError(
            f"{file} numbers the classes in different orders under {' and '.join(map(repr, counting))}: "
            "keep only the column that has the model's order"
        )
    # Numbers from 0 only repeat the indices, so those from 1 are the ones that a truth file may need.
    return max(counting.values(), key=lambda numbers: min(numbers.values()), default=next(iter(columns.values()), {}))
