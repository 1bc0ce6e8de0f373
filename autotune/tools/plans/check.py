"""How far a plan's results are from a plain run's, in which every convolution is `direct` and none is fused."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from autotune.compiler.executable import Executable
from autotune.compiler.scheduling import Convolution
from autotune.core.accuracy import Distance
from autotune.core.arrays import Array
from autotune.core.problem import Assignment, Config
from autotune.core.rows import Row, rounded
from autotune.datasets.feeds import Dataset, FeedRequest, read_dataset
from autotune.datasets.presets import ImageOptions
from autotune.errors import AutotuneError
from autotune.files import locations
from autotune.files.access import StrPath
from autotune.graph.model import Model
from autotune.graph.ops import Graph, NamedProduct
from autotune.graph.recording import FeedSize
from autotune.graph.sample_inputs import Feed, asking_for_samples, size_of
from autotune.graph.values import Ref
from autotune.jit.cache import CodeCache
from autotune.plan.identity import ModelIdentity, filters
from autotune.plan.index import NamedProblem
from autotune.plan.plan import Plan
from autotune.runtime.first_region import FirstRegion
from autotune.runtime.memory import Arena
from autotune.runtime.program import Program
from autotune.runtime.regions import Variant, Workspace
from autotune.runtime.thread_pool import ThreadPool
from autotune.runtime.weights import PackedWeights
from autotune.session.loaded_model import LoadedModel


@dataclass(frozen=True)
class Check:
    size: str
    layers: list[Row]
    outputs: list[Row]


def check_each_size(
    loaded_model: LoadedModel, inputs: StrPath | None, images: ImageOptions | None = None
) -> list[Check]:
    """Check each size of the samples in `inputs`, or else each of the plan's on a made-up input."""
    if loaded_model.plan and (differences := loaded_model.host.machine.cpu_differences(loaded_model.plan.machine)):
        raise AutotuneError(f"the plan was made on another CPU ({'; '.join(differences)}): check it there")
    if inputs is None:
        feeds = [feed for size in loaded_model.sizes(None, []) for feed in loaded_model.feeds(None, size=size)]
    else:
        feeds = read_for(loaded_model, inputs, images or ImageOptions()).samples.feeds
    by_size: dict[FeedSize, list[Feed]] = defaultdict(list)
    for feed in feeds:
        by_size[size_of(loaded_model.model, feed)].append(feed)
    return [_check(loaded_model, alike, is_made_up=inputs is None) for alike in by_size.values()]


def read_for(loaded_model: LoadedModel, inputs: StrPath, images: ImageOptions) -> Dataset:
    return read_dataset(inputs, loaded_model.model, FeedRequest(expected=loaded_model.expected_shapes(), images=images))


def _check(loaded_model: LoadedModel, feeds: Sequence[Feed], is_made_up: bool) -> Check:
    """The feeds are all of one size."""
    model = loaded_model.model
    plan = loaded_model.plan
    if plan and plan.sizes and plan.digest:  # the layers have no say then, and need not be compiled first
        _check_owner(plan, model, [])
    comparison = _CheckingToolchain(loaded_model)
    code = FirstRegion(model, comparison, is_always_exact=True)
    outputs = {port.name: Distance() for port in model.outputs}
    with closing(Workspace(ThreadPool(comparison.cache))) as workspace:
        for feed in feeds:
            with asking_for_samples(is_made_up), workspace.intercepted(partial(comparison.run_plain, workspace)):
                comparison.forget()
                expected = code.run(feed, workspace)
            comparison.rewind(corrects=True)
            code.run(feed, workspace)
            comparison.rewind(corrects=False)
            found = code.run(feed, workspace)
            for name, distance in outputs.items():
                distance.add(found[name], expected[name])
    if plan:
        _check_owner(plan, model, comparison.problems)
    ends = [
        {"layer": name, "shape": None, "algorithm": "output", "own_error": None, "error": rounded(distance.error)}
        for name, distance in outputs.items()
    ]
    size = ", ".join("x".join(map(str, shape)) for shape in size_of(model, feeds[0]) if shape)
    return Check(size, comparison.rows(), ends)


def _check_owner(plan: Plan, model: Model, layers: Sequence[NamedProblem]) -> None:
    """Another network's plan leaves layers at their defaults, so its check would pass and prove nothing."""
    if plan.sizes:
        fits = ModelIdentity(model.label, model.digest, layers, is_list=False).owns(plan)
    else:  # a shape list's plan serves any model whose layers it has
        needed = [layer for layer in layers if not (plan.partial and isinstance(layer, NamedProduct))]
        fits = set(filters(problem.shape for _, problem in needed)) <= set(
            filters(layer.shape for layer in plan.layers)
        )
    if not fits:
        raise AutotuneError(
            f"the plan was made for another network ({plan.model!r}, whose structure is not that of {model.label!r}): "
            "give this model's plan, or run tune-network on it"
        )


@dataclass
class _WatchedLayer:
    op: Convolution
    own: Distance = field(default_factory=Distance)
    inherited: Distance = field(default_factory=Distance)
    plain: list[Array] = field(default_factory=list)  # its result each time that the plain run reached it
    compared: int = 0  # how many of those this run has used


class _CheckingToolchain:
    """A `Toolchain` whose programs compare each layer's result with that of the plain run before."""

    lock = nullcontext()

    def __init__(self, loaded_model: LoadedModel) -> None:
        self.cache = CodeCache(loaded_model.host.target, locations.code_cache())
        self.problems: list[NamedProblem] = []  # of every layer so far
        self._loaded_model = loaded_model
        self._weights = PackedWeights()
        self._layers: dict[Ref, _WatchedLayer] = {}
        self._plain_programs: dict[Executable, Program] = {}
        self._corrects = False

    def compile(self, graph: Graph, is_first: bool) -> Executable:
        self.problems += graph.problems
        return self._executable(graph, self._loaded_model.choices(graph, is_first))

    def load(self, executable: Executable, arena: Arena) -> Program:
        graph = executable.graph
        ops = {op.target: op for op in executable.memory_plan.ops if isinstance(op, Convolution)}
        self._layers |= {ref: _WatchedLayer(op) for ref, op in ops.items()}
        direct = Config("direct", (), self._loaded_model.threads)
        plain = self._executable(graph, {(index,): direct for index in range(len(graph.layers))})
        self._plain_programs[executable] = Program(
            plain, self.cache, self._weights, dict.fromkeys(ops, self._keep), arena
        )
        return Program(executable, self.cache, self._weights, dict.fromkeys(ops, self._compare), arena)

    def run_plain(self, workspace: Workspace, variant: Variant, _: Program, feed: Mapping[str, Any]) -> dict[str, Any]:
        return self._plain_programs[variant.executable].run(feed, workspace.thread_pool)

    def forget(self) -> None:
        """Drop the last plain run's results."""
        for layer in self._layers.values():
            layer.plain.clear()

    def rewind(self, corrects: bool) -> None:
        """Start a run. If it `corrects`, each layer's result gives way to the plain one, so no error is handed on."""
        self._corrects = corrects
        for layer in self._layers.values():
            layer.compared = 0

    def rows(self) -> list[Row]:
        return [
            {
                "layer": " + ".join(member.name for member in layer.op.members),
                "shape": layer.op.problem.shape_text,
                "algorithm": layer.op.config.algorithm,
                "own_error": rounded(layer.own.error),
                "error": rounded(layer.inherited.error),
            }
            for layer in self._layers.values()
        ]

    def _executable(self, graph: Graph, assignment: Assignment) -> Executable:
        return Executable(graph, assignment, self._loaded_model.threads, self.cache.target, borrows=False)

    def _keep(self, ref: Ref, array: Array) -> None:
        self._layers[ref].plain.append(array.copy())

    def _compare(self, ref: Ref, array: Array) -> None:
        """A layer that the plain run did not reach, or not at this size, has an infinite error."""
        layer = self._layers[ref]
        plain = layer.plain[layer.compared] if layer.compared < len(layer.plain) else None
        layer.compared += 1
        (layer.own if self._corrects else layer.inherited).add(array, plain)
        if self._corrects and plain is not None:
            np.copyto(array, plain)
