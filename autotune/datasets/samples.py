"""The files that INPUT names, and the samples in them."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from autotune.datasets.arrays import is_array, open_samples
from autotune.errors import AutotuneError
from autotune.files.access import describe
from autotune.graph.model import Model
from autotune.graph.ports import Port
from autotune.graph.recording import holds_recordings, recorded_files, recording_in

Skip = Callable[[AutotuneError], None]

# HEIC and JPEG XL cannot be decoded, but a photograph must not be passed over in silence.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif", ".jxl", ".npy"),
)


@dataclass(frozen=True, slots=True)
class InputSample:
    path: str
    root: str  # the folder that it was found under
    index: int | None = None  # in a file that holds several

    @property
    def subscript(self) -> str:
        return "" if self.index is None else f"[{self.index}]"

    @property
    def name(self) -> str:
        return self.path + self.subscript


def find_files(inputs: Sequence[str], aside: str | None, skip: Skip, model: Callable[[], Model]) -> list[InputSample]:
    """The input files in the order given, with each folder's sorted. `aside` is a file in a folder to pass over.

    `model` is asked for only if a folder holds recordings, to tell which of them is its own.
    """
    files: list[InputSample] = []
    aside = aside and os.path.abspath(aside)
    for path in inputs:
        name = describe(path, "input")
        if holds_recordings(Path(path)):
            files += (InputSample(str(file), path) for file in recorded_files(recording_in(Path(path), model())))
        elif os.path.isdir(path):
            found = [InputSample(file, path) for file in _walk(path, (), skip) if os.path.abspath(file) != aside]
            if not found:
                raise AutotuneError(f"{name} is a folder with no images or .npy files: check the path")
            files += found
        elif os.path.lexists(path):
            files.append(InputSample(path, str(PurePath(path).parent)))
        else:
            raise AutotuneError(f"{name} does not exist: check the path")
    return files


def split_arrays(files: Sequence[InputSample], port: Port, skip: Skip) -> Iterator[InputSample]:
    for file in files:
        try:
            count = len(open_samples(file.path, port)) if is_array(file.path) else 1
        except AutotuneError as error:
            skip(error)
        else:
            yield from [file] if count == 1 else (InputSample(file.path, file.root, index) for index in range(count))


def _walk(folder: str, above: tuple[str, ...], skip: Skip) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in above:
        return
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError as error:
        skip(AutotuneError(f"{describe(folder, 'folder')} cannot be read ({error.strerror}): check its permissions"))
        return
    for path in (os.path.join(folder, name) for name in names):
        if os.path.isdir(path):
            yield from _walk(path, (*above, real), skip)
        # A broken link is worth naming, but reading a pipe would never end.
        elif path.lower().endswith(SUFFIXES) and (os.path.isfile(path) or not os.path.exists(path)):
            yield path
