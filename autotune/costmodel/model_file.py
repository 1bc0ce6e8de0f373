"""A cost model as a NumPy `.npz` of plain arrays (models/README.md). Nothing in one is ever unpickled."""

import functools
import io
import json
import os
from dataclasses import asdict
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from autotune.costmodel.features import CONV2D_FLOAT32, feature_names
from autotune.costmodel.model import Card, CostModel, Matrix
from autotune.errors import AutotuneError, NewerFormatError
from autotune.files import locations
from autotune.files.access import StrPath, check_writable, describe, names_descriptor, read_bytes, write_atomically
from autotune.files.arrays import read_archive
from autotune.files.json_fields import (
    LARGEST_NUMBER,
    Count,
    Names,
    Positive,
    Text,
    checked,
    checked_version,
    parse_object,
)
from autotune.system import limits

_FORMAT_VERSION = 1
_WHAT = "cost model"
_MOST_NETWORKS = 16
_MOST_LAYERS = 8
_MOST_WIDTH = 512
_MOST_STDDEV = 1  # of a logarithm, so a factor of e
_LARGEST = 1e3  # far beyond what training gives
_WAY_OUT = "check the path, or make a new one with 'autotune model train'"

_Stddev = Annotated[float, Meta(ge=1e-3, le=LARGEST_NUMBER, description="a finite number of at least 0.001")]


class _ModelHeader(Struct):
    """The JSON object in the array named `header`."""

    features: Names
    cpus: Names
    shapes: Names
    most_threads: Positive
    rows: Count
    signature: Text
    least_doubt: _Stddev
    level_doubt: _Stddev
    domains: Names = (CONV2D_FLOAT32,)


@functools.cache
def shipped_model() -> CostModel:
    return load_cost_model(locations.shipped("models") / "cost-model.npz")


def chosen_model(path: StrPath | None) -> CostModel:
    return shipped_model() if path is None else load_cost_model(path)


def check_replaceable(path: StrPath) -> None:
    """Raise if a cost model cannot be saved at `path`, or if a later release's lies there."""
    check_writable(path, _WHAT)
    if os.path.isfile(path) and not names_descriptor(path):
        try:
            load_cost_model(path)
        except NewerFormatError as error:
            raise NewerFormatError(f"{error}, or write to another path") from None
        except AutotuneError:
            return


def save_cost_model(model: CostModel, path: StrPath) -> None:
    check_replaceable(path)
    header = {"format_version": _FORMAT_VERSION, **asdict(model.card), "features": model.features}
    header |= {"least_doubt": model.least_stddev, "level_doubt": model.level_stddev}
    arrays: dict[str, Any] = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8), "ranges": model.ranges}
    for layer, (weights, biases) in enumerate(zip(model.weights, model.biases, strict=True)):
        arrays |= {f"weights_{layer}": weights, f"biases_{layer}": biases}
    data = io.BytesIO()
    np.savez_compressed(data, **arrays)
    write_atomically(path, data.getvalue(), _WHAT)


def load_cost_model(path: StrPath) -> CostModel:
    name = describe(path, _WHAT)
    arrays = read_archive(io.BytesIO(read_bytes(path, _WHAT)), name, limits.MAX_FILE_BYTES, _WAY_OUT)
    if "header" not in arrays or arrays["header"].dtype != np.uint8:
        raise AutotuneError(f"{name} holds other arrays than a cost model's: {_WAY_OUT}")
    values = parse_object(arrays["header"].tobytes().decode(errors="replace"), name)
    checked_version(values, _FORMAT_VERSION, name)
    header = checked(values, _ModelHeader, name)
    unknown = set(header.features) - set(feature_names())
    if unknown:
        raise AutotuneError(
            f"{name} reads the feature {min(unknown)!r}, which this release lacks: upgrade conv-autotune"
        )
    ranges, weights, biases = _networks(arrays, len(header.features), name)
    return CostModel(
        card=Card(header.cpus, header.most_threads, header.rows, header.shapes, header.signature, header.domains),
        features=header.features,
        ranges=ranges,
        weights=weights,
        biases=biases,
        least_stddev=min(header.least_doubt, _MOST_STDDEV),
        level_stddev=min(header.level_doubt, _MOST_STDDEV),
    )


def _networks(arrays: dict[str, NDArray[Any]], inputs: int, name: str) -> tuple[Matrix, list[Matrix], list[Matrix]]:
    def array_of(key: str, *shape: int | range) -> Matrix:
        array = arrays.get(key, np.zeros(0))
        fits = array.ndim == len(shape) and all(
            length in wanted if isinstance(wanted, range) else length == wanted
            for length, wanted in zip(array.shape, shape, strict=True)
        )
        if not fits or array.dtype != np.float32 or not (np.abs(array) <= _LARGEST).all():
            raise AutotuneError(f"{name} is damaged, as {key!r} is missing, misshapen or out of range: {_WAY_OUT}")
        return array

    ranges = array_of("ranges", 4, inputs)
    if not (ranges[3] >= 1 / _LARGEST).all():
        raise AutotuneError(f"{name} is damaged, as a feature's scale is out of range: {_WAY_OUT}")
    layers = min(max(2, sum(key.startswith("weights_") for key in arrays)), _MOST_LAYERS)
    weights: list[Matrix] = []
    for layer in range(layers):
        networks = len(weights[0]) if weights else range(1, _MOST_NETWORKS + 1)
        outputs = 1 if layer == layers - 1 else range(1, _MOST_WIDTH + 1)
        weights.append(array_of(f"weights_{layer}", networks, weights[-1].shape[2] if weights else inputs, outputs))
    biases = [array_of(f"biases_{layer}", len(each), 1, each.shape[2]) for layer, each in enumerate(weights)]
    return ranges, weights, biases
