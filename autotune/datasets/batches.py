"""Samples read from their files, one batch at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from autotune.core.arrays import Array
from autotune.datasets.arrays import is_array, open_samples
from autotune.datasets.images import ImageInput
from autotune.datasets.intake import Intake
from autotune.datasets.samples import InputSample, Skip
from autotune.errors import AutotuneError

_Read = tuple[InputSample, Array]


@dataclass(frozen=True)
class Batch:
    samples: list[InputSample]
    values: Array  # longer than `samples` where a fixed batch is padded


def batches(
    samples: Iterable[InputSample], intake: Intake, images: ImageInput | None, size: int, skip: Skip
) -> Iterator[Batch]:
    """Read the samples in batches of `size`. A batch ends early where arrays change shape."""
    waiting: list[_Read] = []
    for sample, values in _read(samples, intake, images, skip):
        if waiting and values.shape != waiting[0][1].shape:
            yield _drain(waiting, intake)
        waiting.append((sample, values))
        if len(waiting) == size:
            yield _drain(waiting, intake)
    if waiting:
        yield _drain(waiting, intake)


def _read(samples: Iterable[InputSample], intake: Intake, images: ImageInput | None, skip: Skip) -> Iterator[_Read]:
    mapped = lru_cache(1)(lambda path: open_samples(path, intake.port))
    for sample in samples:
        try:
            if images and not is_array(sample.path):
                yield sample, images.prepare(sample.path)
            else:
                # A copy, since a view would hold its file open until the batch is full.
                yield sample, np.array(mapped(sample.path)[sample.index or 0], intake.port.dtype)
        except AutotuneError as error:
            skip(error)


def _drain(waiting: list[_Read], intake: Intake) -> Batch:
    samples = [sample for sample, _ in waiting]
    values = [values for _, values in waiting]
    waiting.clear()
    # Padding repeats a real sample, which the model is sure to accept.
    return Batch(samples, np.stack(values + values[-1:] * ((intake.fixed_batch or 0) - len(values))))
