"""What labels files and truth files share, however a spreadsheet or a script wrote them."""

import csv
import re

SEPARATORS = "\t,;|"
LONGEST_LINE = 10_000

# pandas writes 3.0 in a column that has gaps, and numpy.savetxt writes 3.000e+00.
_NUMBER = re.compile(r"\d{1,9}(\.\d*)?([eE]\+?\d{1,2})?")


def split(line: str, separator: str) -> list[str]:
    reader = csv.reader([line[:LONGEST_LINE]], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(reader, [])]


def headings(line: str, separator: str) -> list[str]:
    """In lower case, with letters and digits only."""
    return [re.sub(r"[\W_]", "", cell.casefold()) for cell in split(line, separator)]


def index_in(text: str) -> int | None:
    return int(float(text)) if _NUMBER.fullmatch(text.strip()) and float(text).is_integer() else None
