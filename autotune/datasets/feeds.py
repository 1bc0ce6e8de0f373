"""What `--inputs` names, as feeds: arrays, a recording, or images."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx

from autotune.core.arrays import Array
from autotune.datasets.arrays import is_array
from autotune.datasets.batches import batches
from autotune.datasets.declarations import Declarations
from autotune.datasets.images import ImageInput
from autotune.datasets.intake import Intake
from autotune.datasets.presets import ImageOptions
from autotune.datasets.samples import SUFFIXES, InputSample, find_files, split_arrays
from autotune.errors import AutotuneError, warn
from autotune.files.access import StrPath, describe
from autotune.graph.model import Model
from autotune.graph.recording import holds_recordings
from autotune.graph.sample_inputs import SampleFeeds, array_files, read_samples
from autotune.graph.shapes import Shape
from autotune.graph.sizes import InputSize, input_shapes

# A path, or feeds. For a model with one input, an array stands for a feed.
Inputs: TypeAlias = StrPath | Sequence[Mapping[str, Any] | Array]

_MOST_IMAGE_BYTES = 2**29  # once they are prepared


@dataclass(frozen=True)
class Dataset:
    """The last three are known only if the files were read sample by sample."""

    samples: SampleFeeds
    images: ImageInput | None = None  # how they were prepared
    found: Sequence[InputSample] = ()  # with those that no feed holds
    sources: Sequence[Sequence[InputSample]] = ()  # of each feed


@dataclass(frozen=True)
class FeedRequest:
    batch_size: int | None = None
    sizes: Sequence[InputSize] = ()
    expected: Sequence[Mapping[str, Shape]] = ()  # the sizes to prefer, if none is asked for
    images: ImageOptions = field(default_factory=ImageOptions)
    most_images: float = math.inf  # of more, an even spread is read
    truth: StrPath | None = None  # with one, arrays too are read sample by sample


def read_dataset(inputs: Inputs, model: Model, request: FeedRequest) -> Dataset:
    if not isinstance(inputs, str | os.PathLike):
        return Dataset(_given(inputs, model))
    describe(inputs, "inputs")
    if request.truth is not None or _holds_images(Path(inputs)):
        return _read_each(os.fspath(inputs), model, request)
    if request.images:
        warn("the options for images are ignored, since arrays are fed as they are")
    return Dataset(read_samples(inputs, model, request.batch_size, request.sizes, request.expected))


def _given(feeds: object, model: Model) -> SampleFeeds:
    if not isinstance(feeds, Sequence) or not feeds:
        raise AutotuneError("inputs must be a path, or a list with a dict of arrays by input name for each sample")
    names = [port.name for port in model.inputs]
    named = ({names[0]: each} if len(names) == 1 and hasattr(each, "__dlpack__") else each for each in feeds)
    return SampleFeeds.of(model, list(map(model.checked, named)))


def _holds_images(path: Path) -> bool:
    """A folder that also has arrays counts as one of arrays."""
    if path.is_dir() and (holds_recordings(path) or array_files(path)):
        return False
    files = path.rglob("*") if path.is_dir() else [path]
    return any(file.suffix.lower() in SUFFIXES and not is_array(file.name) for file in files)


def _read_each(path: str, model: Model, request: FeedRequest) -> Dataset:
    asked = input_shapes(model, request.batch_size, request.sizes) if request.sizes else []
    if len(asked) > 1:
        raise AutotuneError("these samples are prepared at one size: give --input-shape once")
    intake = Intake.of(model.inputs, asked or request.expected)
    truth = None if request.truth is None else os.fspath(request.truth)
    files = find_files([path], truth, _skip, lambda: model)
    found = chosen = list(split_arrays(files, intake.port, _skip))
    batch_size, images = intake.batch_size(request.batch_size), None
    if not all(is_array(file.path) for file in files):
        preset = Declarations.of(onnx.ModelProto.FromString(model.header)).preparation(request.images, model.label)
        images = intake.image_input(preset, request.images.size)
        image_bytes = images.height * images.width * images.channels * images.dtype.itemsize
        most = max(batch_size, min(request.most_images, _MOST_IMAGE_BYTES // image_bytes))
        chosen = [found[place] for place in np.linspace(0, len(found), min(len(found), int(most)), False, dtype=int)]
    read = list(batches(chosen, intake, images, batch_size, _skip))
    if not read:
        raise AutotuneError(f"{describe(path, 'inputs')} has no sample that can be read: check the files")
    # A last short batch is filled up with its own samples, so that there is one size to tune.
    filled = (np.resize(batch.values, (batch_size, *batch.values.shape[1:])) for batch in read)
    feeds = [model.checked({intake.port.name: values}) for values in filled]
    return Dataset(SampleFeeds.of(model, feeds), images, found, [batch.samples for batch in read])


def _skip(error: AutotuneError) -> None:
    warn(f"skipped: {error}")
