"""From a file in any of the formats to the layers that can be tuned."""

import os
from dataclasses import dataclass
from pathlib import Path

from autotune.core.kinds import ProblemShape
from autotune.core.problem import SizedProblem
from autotune.errors import AutotuneError, warn
from autotune.files.access import StrPath, describe
from autotune.files.text import is_text, read_text
from autotune.system import limits
from autotune.tuning.shape_lists import benchdnn, miopen, spreadsheet
from autotune.tuning.shape_lists.layers import layers_of

# A spreadsheet comes first, since it may quote the other two in a column of notes.
_FORMATS = spreadsheet, miopen, benchdnn
_MODEL_STARTS = b"\x08", b"\x80\x02"  # the tag of ONNX's IR version, and the protocol of PyTorch's pickles
_MOST_LISTED = 50


@dataclass(frozen=True)
class ListedLayer:
    name: str
    problem: SizedProblem
    count: int

    @property
    def shape(self) -> ProblemShape:
        return self.problem.shape


def is_shape_list(path: StrPath) -> bool:
    """Whether this is a text file that is not a failed download of a model, for which there are better messages."""
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            start = file.read(256)
    except OSError:
        return False
    if start.startswith(_MODEL_STARTS) or not is_text(start):
        return False
    if Path(path).suffix.lower() != ".onnx":
        return not start.startswith(b"version https://git-lfs")
    try:
        text = read_text(path, "shape list")
    except AutotuneError:
        return False
    return any(format.recognises(text) for format in _FORMATS)


@limits.explaining_exhaustion("the shape list")
def read_shape_list(path: StrPath, batch_size: int | None = None) -> list[ListedLayer]:
    """Read the layers, with `batch_size` in place of their own. Those that cannot be tuned are listed in a warning."""
    file = describe(Path(path), "shape list")
    text = read_text(path, "shape list")
    format = next((format for format in _FORMATS if format.recognises(text)), None)
    if format is None:
        raise AutotuneError(
            f"{describe(path, 'model')} is neither an ONNX file nor a shape list: a list has benchdnn descriptors, "
            "MIOpenDriver conv commands, or a CSV header such as in_channels,out_channels,in_size,kernel"
        )
    layers: list[ListedLayer] = []
    skipped: dict[str, list[str]] = {}
    accepted = 0
    for count, entry in enumerate(format.parse(text, Path(path)), 1):
        limits.check_count(count, limits.MAX_LIST_ENTRIES, file, "entries", "split it")
        place = f"line {entry.line.number}" + ("" if entry.line.file == file else f" of {entry.line.file}")
        try:
            found = layers_of(entry, entry.name or f"conv{accepted + 1}", batch_size)
        except AutotuneError as error:
            skipped.setdefault(str(error), []).append(f"{entry.name!r} ({place})" if entry.name else place)
            continue
        accepted += 1
        layers += (ListedLayer(name, problem, entry.count) for name, problem in found)
        limits.check_count(len(layers), limits.MAX_LIST_ENTRIES, file, "layers", "split it")
    notes = [f"skipped {_listing(places)}: {reason}" for reason, places in skipped.items()]
    if not layers:
        raise AutotuneError(f"{file} has no convolution to tune: {'; '.join(notes) or 'add one'}")
    for note in notes:
        warn(f"{file}: {note}")
    return layers


def _listing(places: list[str]) -> str:
    more = len(places) - _MOST_LISTED
    return ", ".join(places[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
