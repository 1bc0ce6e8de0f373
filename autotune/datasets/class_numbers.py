"""The numbers that labels files and truth files give to classes."""

import re
from collections.abc import Iterable

# pandas writes 3.0 in a column that has gaps, and numpy.savetxt writes 3.000e+00.
NUMBER = r"\d{1,9}(?:\.\d*)?(?:[eE]\+?\d{1,2})?"


def index_in(text: str) -> int | None:
    return int(float(text)) if re.fullmatch(NUMBER, text.strip()) and float(text).is_integer() else None


def is_numbering(numbers: Iterable[int]) -> bool:
    """Whether these count from 0 or from 1 with no gap or repeat, in any order."""
    ordered = sorted(numbers)
    return ordered in (list(range(len(ordered))), list(range(1, len(ordered) + 1)))
