"""Which label a truth file gives each sample. A line is split wherever that leaves the name of an input."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autotune.datasets.arrays import is_array
from autotune.datasets.class_numbers import index_in
from autotune.datasets.samples import SUFFIXES, InputSample
from autotune.errors import AutotuneError
from autotune.files.access import describe
from autotune.files.arrays import map_array
from autotune.files.delimited import LONGEST_LINE, SEPARATORS, Header, possible_headers, split
from autotune.files.text import read_text

_NAME_HEADING = re.compile(r"(file|image|img|input|sample|photo)?(name|path|id|file)?")
_LABEL_HEADING = re.compile(r"(true|ground)?(label|class|category|target|truth|synset|wnid)(id|idx|index|name)?")
_TAB_FIRST = sorted(SEPARATORS)  # A name may hold a comma, but hardly a tab.


class Claim(NamedTuple):
    """A sample's true class as it is written, and where."""

    sample: InputSample
    label: str
    place: str


@dataclass(frozen=True)
class _TruthTable:
    """A truth file with a header, and the columns that may hold a sample's name and its label."""

    header: Header
    names: list[int]
    labels: list[int]


def read_claims(path: str, samples: Sequence[InputSample]) -> list[Claim]:
    file = describe(path, "truth file")
    if is_array(path):
        array = map_array(path, "truth file")
        if array.dtype.kind not in "iuf" or array.shape[1:] not in ((), (1,)):
            raise AutotuneError(f"{file} holds {array.shape} of {array.dtype}: save one class index for each sample")
        return _in_order([(str(index), file) for index in array.ravel().tolist()], samples, file)
    lines = read_text(path, "truth file").split("\n")
    filled = [(line[:LONGEST_LINE], f"{file}, line {number}") for number, line in enumerate(lines, 1) if line.strip()]
    if filled and all(index_in(line) is not None for line, _ in filled):
        return _in_order(filled, samples, file)
    finder = _Finder(samples, os.path.dirname(path))
    table = next(filter(None, map(_table, possible_headers(lines))), None)
    rows = _table_rows(table, lines, file) if table else ((_readings(line), place) for line, place in filled)
    claims = []
    for readings, place in rows:
        for name, label in readings:
            if found := finder.find(name, place):
                claims += [Claim(sample, label, place) for sample in found if label]
                break
    if not claims:
        raise AutotuneError(f"{file} labels none of the inputs: write lines such as '{samples[0].name} 3'")
    return claims


def _in_order(labels: list[tuple[str, str]], samples: Sequence[InputSample], file: str) -> list[Claim]:
    if len(labels) != len(samples):
        raise AutotuneError(
            f"{file} has {len(labels)} labels, but there are {len(samples)} samples: "
            "give one for each, or put the sample's name before each label"
        )
    return [Claim(sample, label.strip(), place) for sample, (label, place) in zip(samples, labels, strict=True)]


def _table(header: Header) -> _TruthTable | None:
    words = header.words
    names = [index for index, word in enumerate(words) if word and _NAME_HEADING.fullmatch(word)]
    labels = [index for index, word in enumerate(words) if _LABEL_HEADING.fullmatch(word)]
    if not names or not labels:
        return None
    # An `id` beside a file's name is a row number, which a file called 7.jpg would match.
    return _TruthTable(header, [index for index in names if words[index] != "id"] or names, labels)


def _table_rows(table: _TruthTable, lines: Sequence[str], file: str) -> Iterator[tuple[Iterable[tuple[str, str]], str]]:
    """For each row, every (name, label) that it could mean, and its place."""
    headings = table.header.headings
    for number, cells in table.header.rows(lines, file):
        place = f"{file}, line {number}"
        if len(cells) <= max(table.labels[0], *table.names):
            yield _readings(lines[number - 1][:LONGEST_LINE]), place
            continue
        numbers = {headings[column]: index_in(cells[column]) for column in table.labels if column < len(cells)}
        if len(set(numbers.values()) - {None}) > 1:
            raise AutotuneError(
                f"{place}: the columns {' and '.join(map(repr, numbers))} give different classes: keep only one"
            )
        yield [(cells[column], cells[table.labels[0]]) for column in table.names], place


def _readings(line: str) -> Iterator[tuple[str, str]]:
    """Each (name, label) that a line under no header could mean, the likeliest first."""
    rows = [(separator, list(filter(None, split(line, separator)))) for separator in _TAB_FIRST if separator in line]
    yield from ((cells[0], separator.join(cells[1:])) for separator, cells in rows if cells)
    line = line.strip()
    for gap in reversed(list(re.finditer(r"\s+", line))):
        name = line[: gap.start()].strip('"')
        label = line[gap.end() :].strip('"')
        yield name, label
        if name.lower().endswith(SUFFIXES):
            break  # or a line about "cat (1).jpg" would be read as one about cat.jpg
    yield from ((cells[1], cells[0]) for _, cells in rows if len(cells) == 2 and not cells[1].isdecimal())


class _Finder:
    """A name is a path from the input folder, from the truth file or from here, or failing those a file's own name."""

    def __init__(self, samples: Sequence[InputSample], folder: str) -> None:
        self._tiers: list[dict[str, list[InputSample]]] = [defaultdict(list) for _ in range(5)]
        for sample in samples:
            path = os.path.abspath(sample.path)
            relative = [os.path.relpath(path, start) for start in (sample.root, folder or ".", ".")]
            for tier, name in zip(self._tiers, [*relative, path, os.path.basename(path)], strict=True):
                for key in {_key(form + sample.subscript) for form in (name, os.path.splitext(name)[0])}:
                    tier[key].append(sample)

    def find(self, name: str, place: str) -> list[InputSample]:
        key = _key(name)
        found = [tier[key] for tier in self._tiers if key in tier]
        for samples in found:
            if len({os.path.abspath(sample.name) for sample in samples}) == 1:
                return samples
        if found:
            first, *_, last = (sample.name for sample in found[0])
            raise AutotuneError(f"{place}: {name!r} could be {first!r} or {last!r}, so write more of its path")
        return []


def _key(name: str) -> str:
    """A name to compare by, blind to Windows' separators, macOS's accents, no-break spaces and an ASCII locale."""
    text = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
    return os.path.normpath(unicodedata.normalize("NFKC", text).replace("\\", "/"))
