"""Checking a user's samples, and dividing them between calibration and the test of what it leads to."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from autotune.core.arrays import Array
from autotune.errors import AutotuneError
from autotune.graph.sample_inputs import Feed, batch_of

FEWEST_SAMPLES = 16
_FEWEST_FEEDS = 4
_MOST_CALIBRATING = 128  # feeds. More would tell little, and are of more use in the test


class SampleSplit(NamedTuple):
    """Places among the feeds."""

    calibrating: list[int]
    testing: list[int]

    def cut_to(self, feeds: int) -> "SampleSplit":
        """With no more than so many of each, unless that is too few."""
        most = max(feeds, FEWEST_SAMPLES // 2)
        return SampleSplit(self.calibrating[:most], self.testing[:most])


def split(feeds: Sequence[Feed], seed: int) -> SampleSplit:
    """Divide them at random, since folders are often sorted by class. A feed that repeats a sample is left out."""
    for place, feed in enumerate(feeds, 1):
        for name, values in _floats(feed):
            if not np.isfinite(values).all():
                raise AutotuneError(
                    f"input {name!r} of sample {place} has NaN or infinity, which no integer can hold: leave it out"
                )
    seen: set[Hashable] = set()
    distinct = []
    for place, feed in enumerate(feeds):
        rows = set(map(_fingerprint, _rows(feed)))
        if not _is_blank(feed) and seen.isdisjoint(rows):
            seen |= rows
            distinct.append(place)
    samples = len(seen)
    if samples < FEWEST_SAMPLES:
        rest = ", once blank and repeated ones are left out" if len(distinct) < len(feeds) else ""
        raise AutotuneError(
            f"tuning precision takes at least {FEWEST_SAMPLES} different samples, but --inputs has {samples}{rest}: "
            "give about 100 real ones"
        )
    if len(distinct) < _FEWEST_FEEDS:
        raise AutotuneError(
            f"tuning precision takes at least {_FEWEST_FEEDS} batches, but --inputs fills {len(distinct)}: "
            "give more samples, or a smaller --batch-size"
        )
    shuffled = np.random.default_rng(seed).permutation(distinct).tolist()
    count = min(len(shuffled) // 2, _MOST_CALIBRATING)
    return SampleSplit(shuffled[:count], shuffled[count:])


def input_peaks(feeds: Sequence[Feed]) -> dict[str, float]:
    """The largest value in size of each float input."""
    peaks: dict[str, float] = {}
    for feed in feeds:
        for name, values in _floats(feed):
            peaks[name] = max(peaks.get(name, 0), float(np.abs(values).max(initial=0)))
    return peaks


def _floats(feed: Feed) -> Iterator[tuple[str, Array]]:
    return ((name, each) for name, each in feed.items() if isinstance(each, np.ndarray) and each.dtype.kind == "f")


def _is_blank(feed: Feed) -> bool:
    return all(isinstance(each, np.ndarray) and (each == each.flat[:1]).all() for each in feed.values())


def _rows(feed: Feed) -> list[Feed]:
    """Each sample of a batch."""
    shapes = {name: value.shape for name, value in feed.items() if isinstance(value, np.ndarray)}
    batch = batch_of(shapes.values())
    batched = [name for name, shape in shapes.items() if shape[:1] == (batch,)]
    return [feed | {name: feed[name][row] for name in batched} for row in range(batch)]


def _fingerprint(feed: Feed) -> tuple[object, ...]:
    arrays = (np.asarray(each) for value in feed.values() for each in (value if isinstance(value, list) else [value]))
    return tuple((array.shape, xxhash.xxh3_128_digest(array.tobytes())) for array in arrays)
