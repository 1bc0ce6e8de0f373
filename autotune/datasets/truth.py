"""Each sample's true class, from a file or from the sub-folder that it lies in."""

import os
from collections.abc import Mapping, Sequence
from pathlib import PurePath

import numpy as np

from autotune.datasets.class_numbers import index_in
from autotune.datasets.labels import Labels
from autotune.datasets.samples import InputSample
from autotune.datasets.truth_file import Claim, read_claims
from autotune.errors import AutotuneError, warn
from autotune.files.access import describe

# What a number in the truth may stand for, by the word that `--truth-by` has for it.
_MEANINGS = {
    "index": "an index from 0",
    "number": "a class's number in the labels file",
    "name": "a class's name in the labels file",
    "sorted": "a name that is sorted as text, as by ImageFolder",
}

_Numbering = dict[str, int]  # from a label as it is written to its class


class Truth:
    """The samples' true labels, as `--truth` gives them.

    `meaning` is a key of `_MEANINGS`. Without one, all the meanings that fit the numbers must agree.
    """

    def __init__(self, path: str, samples: Sequence[InputSample], labels: Labels | None, meaning: str | None) -> None:
        self._labels = labels
        self._meaning = meaning
        self._folders = _class_folders(path) if os.path.isdir(path) else []
        self._claims = _folder_claims(path, samples) if os.path.isdir(path) else read_claims(path, samples)
        self._texts = {claim.label for claim in self._claims}
        self._numbers = {text: number for text in self._texts if (number := index_in(text)) is not None}
        labelled = {claim.sample for claim in self._claims}
        self._unlabelled = [sample.name for sample in samples if sample not in labelled]

    def classes(self, count: int) -> dict[InputSample, int]:
        """Each labelled sample's class, for a model with `count` classes."""
        known = self._words(count) | self._settled(self._readings(count))
        found: dict[InputSample, int] = {}
        for claim in self._claims:
            if claim.label not in known:
                raise AutotuneError(f"{claim.place}: {claim.label!r} {self._fault(claim.label, count)}")
            if found.setdefault(claim.sample, known[claim.label]) != known[claim.label]:
                raise AutotuneError(f"{claim.place}: {claim.sample.name!r} already has another class, so keep one")
        if self._unlabelled:
            warn(
                f"accuracy leaves out the samples that --truth gives no class: {len(self._unlabelled)}, "
                f"such as {self._unlabelled[0]!r}"
            )
        return found

    def _words(self, count: int) -> _Numbering:
        """The classes of the labels that are no numbers."""
        known = self._named() if self._labels else self._sorted(count)
        return {text: index for text, index in known.items() if text not in self._numbers}

    def _named(self) -> _Numbering:
        matches = {text: self._labels.find(text) for text in self._texts} if self._labels else {}
        return {text: found[0] for text, found in matches.items() if len(found) == 1}

    def _sorted(self, count: int) -> _Numbering:
        """ImageFolder's classes. Where some folders are absent, only those named 0, 1, 2 and so on can be placed."""
        names = self._folders if len(self._folders) == count else sorted(map(str, range(count)))
        return {name: index for index, name in enumerate(names)}

    def _readings(self, count: int) -> dict[str, _Numbering]:
        """The classes of the numbers, under each meaning that they may have."""
        indices = {text: number for text, number in self._numbers.items() if number < count}
        own = self._labels.numbers if self._labels else {}
        readings = {
            "index": indices,
            "number": {text: own[number] for text, number in self._numbers.items() if number in own},
            "name": self._named(),
            "sorted": self._sorted(count),
        }
        if self._meaning:
            return {self._meaning: readings[self._meaning]}
        has_words = len(self._numbers) < len(self._texts)
        if self._labels and (has_words or (self._folders and self._fits(readings["name"]))):
            # A folder is named after its class, and so is a line among other names.
            return {"name": indices | readings["name"]} | ({"number": readings["number"]} if has_words else {})
        if self._folders and has_words:
            return {"sorted": readings["sorted"]}
        # Folders 1 to 12 fit only the order of text, which does not show that the model was trained in that order.
        if not self._folders or not self._fits(indices):
            del readings["sorted"]
        return readings

    def _fits(self, reading: _Numbering) -> bool:
        return self._numbers.keys() <= reading.keys()

    def _settled(self, readings: Mapping[str, _Numbering]) -> _Numbering:
        """The one way to read the numbers. If none fits them all, the first, whose gaps are then reported."""
        fitting = {meaning: reading for meaning, reading in readings.items() if self._fits(reading)}
        for claim in self._claims:
            if claim.label in self._numbers and len({reading[claim.label] for reading in fitting.values()}) > 1:
                ways = (
                    f"--truth-by {meaning} if it is {_MEANINGS[meaning]} (class {reading[claim.label]})"
                    for meaning, reading in fitting.items()
                )
                raise AutotuneError(f"{claim.place}: {claim.label!r} is ambiguous: give {', or '.join(ways)}")
        reading = next(iter((fitting or readings).values()))
        return {text: index for text, index in reading.items() if text in self._numbers}

    def _fault(self, label: str, count: int) -> str:
        """Why a label has no class, and the way out."""
        if label in self._numbers and self._meaning not in (None, "index"):
            return f"is not {_MEANINGS[self._meaning]}: check --truth-by and --labels"
        if label in self._numbers:
            hint = ", or give --labels or --truth-by sorted" if self._folders else ""
            return f"is not a class of this model: count them from 0 to {count - 1}{hint}"
        if self._labels and (found := self._labels.find(label)):
            return f"names classes {found[0]} and {found[1]}: write the index or the synset instead"
        if self._labels:
            return f"is not in {self._labels.file}: write one of its names, or a class's index"
        hint = f", or have a sub-folder for each of the {count} classes" if self._folders else ""
        return f"is no class index: give the classes' names with --labels{hint}"


def _class_folders(root: str) -> list[str]:
    try:
        return sorted(entry.name for entry in os.scandir(root) if entry.is_dir() and not entry.name.startswith("."))
    except OSError as error:
        raise AutotuneError(
            f"{describe(root, 'truth folder')} cannot be read ({error.strerror}): check its permissions"
        ) from None


def _folder_claims(root: str, samples: Sequence[InputSample]) -> list[Claim]:
    place = describe(root, "truth folder")
    parts = ((sample, PurePath(os.path.relpath(sample.path, root)).parts) for sample in samples)
    claims = [Claim(sample, path[0], place) for sample, path in parts if len(path) > 1 and path[0] != ".."]
    if not claims:
        raise AutotuneError(f"{place} has none of the inputs in a sub-folder: give the folder above the classes' own")
    return claims


def class_count(output: object, batch: int) -> int | None:
    """The length of each sample's row of scores, or None if there is none. Spare axes are fine: (8, 1000, 1, 1)."""
    if not isinstance(output, np.ndarray) or output.dtype.kind != "f":
        return None
    extents = [extent for extent in output.shape[1:] if extent != 1]
    return extents[0] if output.shape[:1] == (batch,) and len(extents) == 1 else None
