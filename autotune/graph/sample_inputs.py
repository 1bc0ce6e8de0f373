"""Inputs for a model: made up, or from a user's file, folder or recording."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from autotune.core.arrays import Array
from autotune.errors import AutotuneError
from autotune.files.access import StrPath, describe
from autotune.files.arrays import map_array, read_arrays
from autotune.graph.model import Model
from autotune.graph.ports import Port
from autotune.graph.recording import FeedSize, holds_recordings, read_recording, recording_in
from autotune.graph.shapes import Shape
from autotune.graph.sizes import InputSize, input_shapes
from autotune.system import limits

Feed = dict[str, Any]


_SUFFIXES = ".npy", ".npz"
_MADE_UP_BYTES = 12  # for each value, which is drawn as a float64 and then converted


@dataclass(frozen=True)
class SampleFeeds:
    """Checked feeds, and how many calls come at each size. A recording counts more sizes than it has feeds of."""

    feeds: list[Feed]
    calls: Counter[FeedSize]

    @classmethod
    def of(cls, model: Model, feeds: list[Feed]) -> Self:
        return cls(feeds, Counter(size_of(model, feed) for feed in feeds))


def size_of(model: Model, feed: Mapping[str, Any]) -> FeedSize:
    return tuple(np.shape(feed[port.name]) for port in model.inputs)


def made_up_feed(model: Model, shapes: Mapping[str, Shape], random: np.random.Generator) -> Feed:
    """Normal noise for floats. Anything else may be an index or a size, and gets ones."""
    limits.check_memory(_MADE_UP_BYTES * sum(map(math.prod, shapes.values())), "a made-up input")
    feed = {}
    for name, shape in shapes.items():
        dtype = model.ports[name].dtype
        is_float = dtype is not None and dtype.kind == "f"
        feed[name] = random.standard_normal(shape).astype(dtype) if is_float else np.ones(shape, dtype)
    return feed


@contextmanager
def asking_for_samples(is_made_up: bool = True) -> Iterator[None]:
    """Around a run: if it fails on a made-up input, the error says how to give a real one."""
    try:
        yield
    except AutotuneError as error:
        if not is_made_up:
            raise
        raise AutotuneError(f"the model fails on a made-up input ({error}): give real ones with --inputs") from None


def batch_of(shapes: Iterable[Shape]) -> int:
    """The samples in one run: the first input's first dimension."""
    return next((shape[0] for shape in shapes if len(shape) > 1), 1)


def read_samples(
    path: StrPath,
    model: Model,
    batch_size: int | None = None,
    sizes: Sequence[InputSize] = (),
    expected: Sequence[Mapping[str, Shape]] = (),
) -> SampleFeeds:
    """Read the feeds of a file, of a folder of files, or of the model's recording.

    A file's samples are cut into batches of the size that is asked for, or else of an `expected` size or the model's
    own. If none of those suits them, they are one feed.
    """
    name = describe(path, "inputs")
    asked = input_shapes(model, batch_size, sizes) if sizes or batch_size is not None else []
    own = {port.name: shape for port in model.inputs if (shape := port.default_shape()) is not None}
    if holds_recordings(Path(path)):
        feeds, calls = read_recording(recording_in(Path(path), model), model)
        samples = SampleFeeds(feeds, calls | SampleFeeds.of(model, feeds).calls)
    else:
        feeds = [feed for file in _files(path) for feed in _read_feeds(file, model, asked or [*expected, own])]
        samples = SampleFeeds.of(model, feeds)
    if asked and any(model.shapes_of(feed) not in asked for feed in feeds):
        raise AutotuneError(f"{name} does not have the size {asked[0]}: leave the size out")
    return samples


def read_inputs(path: StrPath, ports: Sequence[Port], what: str, is_mapped: bool = False) -> dict[str, Array]:
    """One file's arrays, by the name of the input that each is for. With `is_mapped`, an .npy stays on the disk."""
    is_npy = os.fspath(path).lower().endswith(".npy")
    arrays = {"": map_array(path, what)} if is_mapped and is_npy else read_arrays(path, what)
    if len(arrays) == len(ports) == 1:
        return {ports[0].name: next(iter(arrays.values()))}
    if "" in arrays:
        raise AutotuneError(
            f"{describe(path, what)} has one array, but the model has {len(ports)} inputs: name each in an .npz"
        )
    return arrays


def array_files(folder: StrPath) -> list[StrPath]:
    """Those at any depth, in sorted order and without the hidden ones."""
    return [
        file
        for file in sorted(Path(folder).rglob("*"))
        if file.suffix.lower() in _SUFFIXES and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    ]


def _files(path: StrPath) -> list[StrPath]:
    """The path itself, or a folder's arrays."""
    found = array_files(path) if os.path.isdir(path) else [path]
    if not found:
        raise AutotuneError(
            f"{describe(path, 'folder')} has no .npy or .npz file, no image and no recording that can be read: "
            "check the path"
        )
    return found


def _read_feeds(path: StrPath, model: Model, wanted: Sequence[Mapping[str, Shape]]) -> list[Feed]:
    """The file's samples in batches of one of the `wanted` sizes, or else as they are.

    A last short batch is filled up from the first samples.
    """
    name = describe(path, "inputs file")
    arrays = read_inputs(path, model.inputs, "inputs file")
    if any(array.ndim and not len(array) for array in arrays.values()):
        raise AutotuneError(f"{name} holds no samples: check that it is the right file")
    try:
        arrays = {key: _converted(array, model.port(key).dtype) for key, array in arrays.items()}
        if all(any(shapes.get(key) != array.shape for key, array in arrays.items()) for shapes in wanted):
            for shapes in wanted:
                if batches := _batches(arrays, shapes):
                    return list(map(model.checked, batches))
        return [model.checked({key: _with_batch_axis(array, model.port(key)) for key, array in arrays.items()})]
    except AutotuneError as error:
        raise AutotuneError(f"in {name}, {error}") from None


def _with_batch_axis(array: Array, port: Port) -> Array:
    return array[None] if not port.fits(array.shape) and port.fits((1, *array.shape)) else array


def _converted(array: Array, dtype: np.dtype[Any] | None) -> Array:
    """NumPy makes float64 unless it is told otherwise."""
    return array.astype(dtype, copy=False) if dtype is not None and array.dtype.kind == dtype.kind == "f" else array


def _batches(arrays: Mapping[str, Array], shapes: Mapping[str, Shape]) -> list[Feed]:
    if arrays.keys() != shapes.keys():
        return []
    whole = {key: array for key, array in arrays.items() if array.shape == shapes[key]}  # for every batch alike
    stacks = {key: a[None] if a.shape == shapes[key][1:] else a for key, a in arrays.items() if key not in whole}
    lengths = {(len(stack), shapes[key][0]) for key, stack in stacks.items() if stack.ndim}
    if len(lengths) != 1 or any(stack.shape[1:] != shapes[key][1:] or not stack.ndim for key, stack in stacks.items()):
        return []
    [(count, batch)] = lengths
    places = (np.arange(n * batch, (n + 1) * batch) % count for n in range(math.ceil(count / batch)))
    return [whole | {key: stack[each] for key, stack in stacks.items()} for each in places]
