"""The classes' names, from the files that are published beside models."""

import ast
import json
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from autotune.datasets.class_numbers import NUMBER, index_in, is_numbering
from autotune.datasets.label_table import table_rows
from autotune.errors import AutotuneError
from autotune.files.access import describe
from autotune.files.delimited import split
from autotune.files.text import read_text

_SYNSET = re.compile(r"(n[0-9]{8})[\s,;:|]+(.+)")
_NUMBERED = re.compile(rf"[\"']?(?P<number>{NUMBER})[\"']?\s*[,;:|\t]\s*(?P<name>.+)")
# A number that may count the classes, as in `0 cat`, or belong to a name, as in `3 stars`.
_NUMBER_FIRST = re.compile(r"(?P<number>[0-9]{1,9})[.)]?\s+(?P<name>.+)")
_NUMBER_LAST = re.compile(r"(?P<name>.+)[,;:|\t] ?(?P<number>[0-9]{1,9})")
_STRUCTURED = re.compile(r"\s*(\{\s*[\"'0-9}]|\[\s*[\"'\[\]{])")
_REMARK = re.compile(r"^ *((#|//) +\S.*|```\w*)$", re.MULTILINE)
_EMPTY_ROW = re.compile(r"[,;\s]{2,}")

_LabelCells = tuple[str, ...]  # what a class is called: any identifier, then the name to print


class Labels:
    """The classes in a labels file.

    `names` are in the model's order. `numbers` gives the index for each number that the file has for a class.
    """

    def __init__(self, path: str) -> None:
        self.file = describe(path, "labels file")
        self.numbers: dict[int, int] = {}
        self._headings: list[str] = []
        text = _REMARK.sub("", read_text(path, "labels file"))
        entries = self._structured(text) if _STRUCTURED.match(text) else self._lines(text)
        self.names = [entry[-1] for entry in entries]
        self._whole: dict[str, set[int]] = defaultdict(set)
        self._synonyms: dict[str, set[int]] = defaultdict(set)
        for index, entry in enumerate(entries):
            for name in (*entry, " ".join(entry)):
                self._whole[name].add(index)
            for name in (*entry, *",".join(entry).split(",")):
                self._synonyms[_folded(name)].add(index)

    def find(self, name: str) -> list[int]:
        """The classes of exactly this name or identifier, or else those that list it in any spelling."""
        return sorted(self._whole.get(name) or self._synonyms.get(_folded(name)) or ())

    def check(self, classes: int) -> None:
        if (count := len(self.names)) != classes:
            way = "give one name for each class, in the model's order"
            if self._headings and count < classes:
                way += f". {self._headings[-1]!r} has no number, so it was taken for a heading"
            elif abs(count - classes) == 1:
                way += ". A heading or a 'background' class at the top may be the difference"
            raise AutotuneError(f"{self.file} has {count} names, but the model has {classes} classes: {way}")

    def _lines(self, text: str) -> list[_LabelCells]:
        lines = text.split("\n")
        if table := table_rows(lines, self.file):
            indexed = [(index, entry) for index, entry in table if index is not None]
            return self._ordered(indexed) if indexed else [entry for _, entry in table]
        lines = [line.strip() for line in lines if line.strip() and not _EMPTY_ROW.fullmatch(line)]
        # A lone comma is an empty row among numbered lines, but a class in an alphabet.
        filled = [line for line in lines if line not in (",", ";")]
        rows = [_numbered(line) for line in filled]
        headings = next((index for index, row in enumerate(rows) if row), 0)
        numbered = list(filter(None, rows))
        # A few names may start with a number. Only a whole column of them, under any headings, is an index.
        if len(numbered) == len(filled) - headings > max(headings, 1) and min(numbered)[0] <= 1:
            self._headings = filled[:headings]
            return [_entry(line) for line in self._ordered(numbered)]
        return self._whole_lines([_entry(line) for line in lines])

    def _whole_lines(self, entries: list[_LabelCells]) -> list[_LabelCells]:
        """Each line is a name. If all hold a number, a class is also known by that and by the rest of its line."""
        for pattern in _NUMBER_FIRST, _NUMBER_LAST:
            matches = [match for entry in entries if (match := pattern.fullmatch(entry[-1]))]
            numbers = [int(match["number"]) for match in matches]
            if len(set(numbers)) < len(entries):
                continue
            if is_numbering(numbers) and numbers != sorted(numbers):
                first = matches[0]
                raise AutotuneError(
                    f"{self.file} has numbers that may order the classes or be part of their names: write lines such "
                    f"as '{first['number']},{first['name']}', or a JSON list such as [\"{first[0]}\", ...]"
                )
            self.numbers = {number: index for index, number in enumerate(numbers)}
            return [(*_entry(match["name"]), *entry) for match, entry in zip(matches, entries, strict=True)]
        return entries

    def _structured(self, text: str) -> list[_LabelCells]:
        data = self._parsed(text)
        if isinstance(data, dict):
            data = data.get("id2label", data)
        if isinstance(data, dict) and all(type(value) is int for value in data.values()):
            data = self._ordered([(index, name) for name, index in data.items()])
        elif isinstance(data, dict) and all(re.fullmatch(r"[0-9]{1,9}", str(key).strip()) for key in data):
            data = self._ordered([(int(key), value) for key, value in data.items()])
        if isinstance(data, list):
            entries = [tuple(item) if isinstance(item, list) else (item,) for item in data]
            if all(entry and all(isinstance(name, str) for name in entry) for entry in entries):
                return [_split(entry[0]) if len(entry) == 1 else entry for entry in entries]
        raise AutotuneError(f'{self.file} holds no class names: write ["cat", "dog"] or {{"0": "cat", "1": "dog"}}')

    def _parsed(self, text: str) -> object:
        try:
            return json.loads(text, object_pairs_hook=self._without_repeats)
        except (RecursionError, ValueError) as error:
            try:
                # A much-copied list of ImageNet's classes is a printed Python dict.
                with warnings.catch_warnings(action="ignore"):
                    return ast.literal_eval(text.strip())
            except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
                raise AutotuneError(f"{self.file} is not valid JSON ({error}): mend it or download it again") from None

    def _without_repeats(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key, value) != value:
                raise AutotuneError(f"{self.file} gives {key!r} two values: keep one")
        return found

    def _ordered(self, numbered: Sequence[tuple[int, Any]]) -> list[Any]:
        by_index = dict(numbered)
        first = 0 if 0 in by_index else 1
        for index in range(first, first + len(numbered)):
            if index not in by_index:
                raise AutotuneError(
                    f"{self.file} has {len(numbered)} numbered names, but no number {index}: number each class once"
                )
        self.numbers = {number: number - first for number in by_index}
        return [by_index[index] for index in sorted(by_index)]


def _numbered(line: str) -> tuple[int, str] | None:
    match = _NUMBERED.fullmatch(line)
    if not match:
        return None
    number = index_in(match["number"])
    return None if number is None else (number, match["name"])


def _entry(line: str) -> _LabelCells:
    *identifier, name = _split(line)
    # Spreadsheets quote a name that holds a comma, and pad rows with empty cells.
    name = name.rstrip(",;\t ") or name
    if re.fullmatch(r'"([^"]|""){1,10000}"', name):
        return *identifier, *_split(split(name, ",")[0])
    return *identifier, name


def _split(name: str) -> _LabelCells:
    match = _SYNSET.fullmatch(name)
    return match.groups() if match else (name,)


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
