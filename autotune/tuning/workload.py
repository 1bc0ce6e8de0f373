"""What there is to tune: a model at some input sizes, or a list of shapes."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import TypeAlias

from autotune.errors import AutotuneError
from autotune.files import StrPath
from autotune.graph import networks
from autotune.graph.lowering import lower
from autotune.graph.model import Model, ModelLike, load_model
from autotune.graph.ops import Graph
from autotune.graph.values import Shape
from autotune.problem import Problem, Unit
from autotune.shape_lists import is_shape_list, read_shape_list

# The shape of a model's only input, or shapes by input name.
InputSize: TypeAlias = Sequence[int] | Mapping[str, Sequence[int]]

_MOST_REPEATS = 64  # a log may hold one call a million times, and each repeat is a layer of the plan


@dataclass(frozen=True)
class Section:
    """A model at one input size, or a list, which has no graph."""

    layers: list[tuple[str, Problem]]
    graph: Graph | None = None

    @property
    def chains(self) -> list[Unit]:
        return self.graph.chains if self.graph else []

    def problem(self, unit: Unit) -> Problem:
        return Problem.joining([self.layers[index][1] for index in unit])


@dataclass(frozen=True)
class Workload:
    label: str
    sections: list[Section]

    @property
    def graphs(self) -> list[Graph]:
        return [section.graph for section in self.sections if section.graph]

    @property
    def layers(self) -> list[tuple[str, Problem]]:
        return [layer for section in self.sections for layer in section.layers]


def load_workload(
    source: ModelLike, batch_size: int | None, sizes: Sequence[InputSize], weights: StrPath | None = None
) -> Workload:
    if batch_size is not None and not _is_extent(batch_size):
        raise AutotuneError(f"the batch size must be a whole number of at least 1, not {batch_size!r}")
    if isinstance(source, str | os.PathLike) and is_shape_list(source):
        networks.refuse_weights(weights)
        if sizes:
            raise AutotuneError("a shape list states its own sizes: leave out --input-shape")
        return _listed(Path(source), batch_size)
    model = load_model(source, weights)
    distinct = {
        tuple(shapes.items()): shapes for shapes in (_shapes(model, batch_size, size) for size in sizes or [{}])
    }
    graphs = [lower(model, shapes) for shapes in distinct.values()]
    return Workload(model.label, [Section([(op.name, op.problem) for op in graph.layers], graph) for graph in graphs])


def _listed(path: Path, batch_size: int | None) -> Workload:
    listed = read_shape_list(path, None if batch_size is None else int(batch_size))
    most = max(_MOST_REPEATS, *(layer.count for layer in listed))
    layers = [
        (layer.name, Problem((layer.shape,)))
        for layer in listed
        for _ in range(math.ceil(layer.count * _MOST_REPEATS / most))
    ]
    return Workload(path.name, [Section(layers)])


def _is_extent(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1


def _shapes(model: Model, batch_size: int | None, size: InputSize) -> dict[str, Shape]:
    if not isinstance(size, Mapping):
        free = [port for port in model.inputs if port.default_shape() is None] or model.inputs
        if len(free) != 1:
            names = ", ".join(repr(port.name) for port in model.inputs)
            raise AutotuneError(f"the model has inputs {names}: say which one a shape is for, as NAME=1,3,224,224")
        size = {free[0].name: size}
    for name, given in size.items():
        if not isinstance(given, Sequence) or not all(map(_is_extent, given)):
            raise AutotuneError(f"the shape of input {name!r} must be whole numbers of at least 1, not {given!r}")
        model.port(name).check_shape(given)
        if batch_size and given and given[0] != batch_size:
            raise AutotuneError(f"the batch size is {batch_size}, but input {name!r} is given the shape {tuple(given)}")
    batch = batch_size or next((int(given[0]) for given in size.values() if given), 1)
    shapes = {}
    for port in model.inputs:
        shape = tuple(map(int, size[port.name])) if port.name in size else port.default_shape(batch)
        if shape is None:
            raise AutotuneError(
                f"input {port.name!r} has the free dimensions {port.wanted}: give its size with --input-shape"
            )
        shapes[port.name] = shape
    if batch_size and not any(shape[:1] == (batch_size,) for shape in shapes.values()):
        raise AutotuneError(f"the model's batch size is fixed, so it cannot be {batch_size}: export it with a free one")
    return shapes
