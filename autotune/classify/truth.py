"""Each sample's true class, from a file or from the sub-folder that it lies in."""

import os
from collections.abc import Sequence
from pathlib import PurePath

from autotune.classify.cells import index_in
from autotune.classify.labels import Labels
from autotune.classify.samples import Sample
from autotune.classify.truth_file import Claim, read_claims
from autotune.errors import AutotuneError, warn
from autotune.files import describe


class Truth:
    def __init__(self, path: str, samples: Sequence[Sample], labels: Labels | None) -> None:
        self._labels, self._folders = labels, _class_folders(path) if os.path.isdir(path) else []
        self._claims = _folder_claims(path, samples) if os.path.isdir(path) else read_claims(path, samples)
        labelled = {claim.sample for claim in self._claims}
        self._unlabelled = [sample.name for sample in samples if sample not in labelled]

    def classes(self, count: int) -> dict[Sample, int]:
        """For a model with `count` classes."""
        known, found = self._known(count), dict[Sample, int]()
        for claim in self._claims:
            index = known[claim.label] if claim.label in known else self._index(claim, count)
            if found.setdefault(claim.sample, index) != index:
                raise AutotuneError(f"{claim.place}: {claim.sample.name!r} already has another class, so keep one")
        if self._unlabelled:
            warn(
                f"accuracy leaves out the samples that --truth gives no class: {len(self._unlabelled)}, "
                f"such as {self._unlabelled[0]!r}"
            )
        return found

    def _known(self, count: int) -> dict[str, int]:
        """The labels that are not read as indices."""
        texts = {claim.label for claim in self._claims}
        are_numbers = None not in map(index_in, texts)
        if self._labels:
            named = {text: found[0] for text in texts if len(found := self._labels.find(text)) == 1}
            # One class called "747" must not capture that index.
            return {} if are_numbers and len(named) < len(texts) else named
        in_order = {name: index for index, name in enumerate(self._folders)} if len(self._folders) == count else {}
        if are_numbers and any(in_order[text] != index_in(text) for text in texts & in_order.keys()):
            warn("the sub-folders' numbers are taken as indices, though ImageFolder sorts them otherwise: see --labels")
        return {} if are_numbers else in_order

    def _index(self, claim: Claim, count: int) -> int:
        if (index := index_in(claim.label)) is not None and index < count:
            return index
        if index is not None:
            cause = f"is not a class of this model: count them from 0 to {count - 1}"
        elif self._labels and (found := self._labels.find(claim.label)):
            cause = f"names classes {found[0]} and {found[1]}: write the index or the synset instead"
        elif self._labels:
            cause = f"is not in {self._labels.file}: write one of its names, or a class's index"
        else:
            cause = "is no class index: give the classes' names with --labels"
            if self._folders:
                cause += f", or have a sub-folder for each of the {count} classes"
        raise AutotuneError(f"{claim.place}: {claim.label!r} {cause}")


def _class_folders(root: str) -> list[str]:
    try:
        return sorted(entry.name for entry in os.scandir(root) if entry.is_dir() and not entry.name.startswith("."))
    except OSError as error:
        raise AutotuneError(
            f"{describe(root, 'truth folder')} cannot be read ({error.strerror}): check its permissions"
        ) from None


def _folder_claims(root: str, samples: Sequence[Sample]) -> list[Claim]:
    place = describe(root, "truth folder")
    parts = ((sample, PurePath(os.path.relpath(sample.path, root)).parts) for sample in samples)
    claims = [Claim(sample, path[0], place) for sample, path in parts if len(path) > 1 and path[0] != ".."]
    if not claims:
        raise AutotuneError(f"{place} has none of the inputs in a sub-folder: give the folder above the classes' own")
    return claims
