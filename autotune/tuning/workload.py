"""What there is to tune: a model at some input sizes, or a list of shapes."""

import functools
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path

from autotune.core.dtypes import FLOAT32
from autotune.core.precision import Narrowings
from autotune.core.problem import Assignment, FusedGroup, SizedProblem
from autotune.datasets.feeds import Dataset, FeedRequest, Inputs, read_dataset
from autotune.errors import AutotuneError
from autotune.files.access import StrPath
from autotune.graph import zoo
from autotune.graph.model import ModelLike, load_model
from autotune.graph.sizes import InputSize, check_batch_size, input_shapes
from autotune.graph.structure import digest_of
from autotune.plan.partial import may_be_product
from autotune.system import cores
from autotune.tuning.groups import LayerGroup, layer_groups
from autotune.tuning.network import TracedNetwork, network_at, network_for
from autotune.tuning.shape_lists import is_shape_list, read_shape_list

_MOST_REPEATS = 64  # a log may hold one call a million times, and each repeat is a layer of the plan


@dataclass(frozen=True)
class Section:
    """A model at one input size or over a range of them, or a list, which has no network."""

    layers: list[tuple[str, SizedProblem]]
    network: TracedNetwork | None = None
    pins: Assignment = field(default_factory=dict)
    digest: str = ""  # of the model or the list, so the same at every size

    @property
    def chains(self) -> list[FusedGroup]:
        return self.network.chains if self.network else []

    @functools.cached_property
    def layer_groups(self) -> list[LayerGroup]:
        return layer_groups([problem for _, problem in self.layers], self.chains, self.pins)

    def problem(self, unit: FusedGroup) -> SizedProblem:
        return SizedProblem.joining([self.layers[index][1] for index in unit])


@dataclass(frozen=True)
class Workload:
    label: str
    sections: list[Section]
    dataset: Dataset | None = None  # the samples that its one network is for

    @property
    def digest(self) -> str:
        return self.sections[0].digest

    @property
    def networks(self) -> list[TracedNetwork]:
        return [section.network for section in self.sections if section.network]

    @property
    def layers(self) -> list[tuple[str, SizedProblem]]:
        return [layer for section in self.sections for layer in section.layers]

    @property
    def cold_floats(self) -> int:
        """About what its weights come to once packed."""
        return sum(problem.weight_count * problem.dtype.bytes for _, problem in self.layers) * 3 // 2 // FLOAT32.bytes

    def narrowed(self, narrowings: Narrowings, threads: int) -> "Workload":
        """The same samples' network, with some layers in a narrow type."""
        assert self.dataset
        model = replace(self.networks[0].model, narrowings=narrowings)
        return replace(self, sections=[_section(network_for(model, self.dataset.samples, threads))])


def load_workload(
    source: ModelLike,
    batch_size: int | None,
    sizes: Sequence[InputSize],
    weights: StrPath | None = None,
    inputs: Inputs | None = None,
    threads: int | None = None,
    reading: FeedRequest | None = None,
) -> Workload:
    """Load a model or a shape list. `threads` is for a model that must be run to show its layers.

    `reading` says how to read the `inputs`, apart from their sizes.
    """
    check_batch_size(batch_size)
    if isinstance(source, str | os.PathLike) and is_shape_list(source):
        zoo.refuse_weights(weights)
        if sizes:
            raise AutotuneError("a shape list states its own sizes: leave out --input-shape")
        if inputs is not None:
            raise AutotuneError("a shape list has no network to feed: leave out --inputs")
        return _listed(Path(source), batch_size)
    model = load_model(source, weights)
    threads = threads or cores.default_threads()
    if inputs is None:
        networks = [network_at(model, shapes, threads) for shapes in input_shapes(model, batch_size, sizes)]
        return Workload(model.label, list(map(_section, networks)))
    dataset = read_dataset(inputs, model, replace(reading or FeedRequest(), batch_size=batch_size, sizes=sizes))
    return Workload(model.label, [_section(network_for(model, dataset.samples, threads))], dataset)


def load_batches(
    source: str, batch_sizes: Sequence[int] | None, sizes: Sequence[InputSize], weights: StrPath | None
) -> list[Workload]:
    """Load a workload for each batch size, which replaces the input size's first number."""
    if is_shape_list(source):
        raise AutotuneError("a shape list has no whole network to run: give an ONNX file or a built-in's name")
    if len(sizes) > 1:
        raise AutotuneError("samples of different sizes do not compare: sweep one --input-shape at a time")
    model = load_model(source, weights)
    found = {}
    for size, batch in itertools.product(sizes or [{}], batch_sizes or [0]):
        if batch and isinstance(size, Mapping):
            size = {name: (batch, *shape[1:]) for name, shape in size.items()}
        elif batch and not isinstance(size, Mapping):
            size = (batch, *size[1:])
        [shapes] = input_shapes(model, batch or None, [size])
        network = network_at(model, shapes, cores.default_threads())
        found[tuple(shapes.items())] = Workload(model.label, [_section(network)])
    return list(found.values())


def _section(network: TracedNetwork) -> Section:
    return Section(network.layers, network, digest=network.model.digest)


def _listed(path: Path, batch_size: int | None) -> Workload:
    listed = read_shape_list(path, None if batch_size is None else int(batch_size))
    most = max(_MOST_REPEATS, *(layer.count for layer in listed))
    layers = [
        (layer.name, layer.problem) for layer in listed for _ in range(math.ceil(layer.count * _MOST_REPEATS / most))
    ]
    # The batch is a list's size, which --batch-size changes. A product may have it on any axis.
    shapes = dict.fromkeys(
        astuple(layer.shape.window if may_be_product(layer.problem) else replace(layer.shape, batch=1))
        for layer in listed
    )
    return Workload(path.name, [Section(layers, digest=digest_of(list(shapes)))])
