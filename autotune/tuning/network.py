"""A model at one input size or over a range of them, as the graphs that a Session would run."""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from autotune.compiler import cuts
from autotune.compiler.executable import Executable
from autotune.compiler.lowering import lower_region, region_of
from autotune.core.problem import FusedGroup, SizedProblem
from autotune.errors import warn
from autotune.files import locations
from autotune.graph.model import Model
from autotune.graph.ops import Graph, Op
from autotune.graph.sample_inputs import Feed, SampleFeeds, asking_for_samples, made_up_feed
from autotune.graph.shapes import Shape
from autotune.graph.size_mix import SizeMix
from autotune.graph.values import Slot
from autotune.jit.cache import CodeCache
from autotune.jit.host import Host
from autotune.operators.control import Body
from autotune.plan.index import at_any_size
from autotune.plan.matching import PlanMatcher
from autotune.plan.values import ShapeRange, TunedSize
from autotune.runtime.first_region import Compile, FirstRegion, Load, PlainToolchain, is_whole_model
from autotune.runtime.program import Program
from autotune.runtime.regions import Variant, Workspace
from autotune.runtime.thread_pool import ThreadPool
from autotune.runtime.weights import PackedWeights

_MOST_TRACED = 64  # feeds that are run to find the branches that they take


@dataclass(frozen=True, eq=False)
class TracedNetwork:
    """`graphs` are in the order in which they first ran. `shapes` is the typical size, if there are `ranges`."""

    model: Model
    shapes: dict[str, Shape]
    ranges: Mapping[str, ShapeRange] = field(default_factory=dict)
    graphs: Sequence[Graph] = ()
    feeds: Sequence[Feed] = ()  # to time it on, the typical one first. With none, one is made up
    weights: Sequence[float] = (1.0,)  # of each feed's time, in the mean time of a call
    is_one_program: bool = False  # whether the only graph, with its fixed sizes, is all that ever runs

    @property
    def layers(self) -> list[tuple[str, SizedProblem]]:
        return [layer for graph in self.graphs for layer in graph.problems]

    @property
    def ops(self) -> list[Op]:
        return [op for graph in self.graphs for op in graph.ops]

    @functools.cached_property
    def chains(self) -> list[FusedGroup]:
        """The layers that could run fused, by their places in `layers`."""
        chains: list[FusedGroup] = []
        start = 0
        for graph in self.graphs:
            chains += (tuple(start + place for place in chain) for chain in graph.chains)
            start += len(graph.layers)
        return chains

    def untimed_size(self) -> TunedSize:
        return TunedSize(self.shapes, ranges=self.ranges or None)

    def is_tuned_as(self, size: TunedSize) -> bool:
        return size.inputs == self.shapes and (size.ranges or {}) == self.ranges

    def code(self, compile: Compile, load: Load) -> "NetworkCode":
        return NetworkCode(self, FirstRegion(self.model, PlainToolchain(compile, load)))


class NetworkCode:
    """A network's regions, whose sizes are fixed or free as they are in a Session that has the network's plan."""

    def __init__(self, network: TracedNetwork, first_region: FirstRegion) -> None:
        self._first_region = first_region
        self._is_exact = not network.ranges and first_region.signature_of_shapes(network.shapes) is not None
        if network.ranges:
            first_region.expect_range(network.shapes, network.ranges)

    def first_graph(self, feed: Mapping[str, Any]) -> Graph:
        variant, _ = self._first_region.variant(self._first_region.signature(feed), self._is_exact)
        return variant.executable.graph

    def run(self, feed: Mapping[str, Any], workspace: Workspace) -> dict[str, Any]:
        return self._first_region.run(feed, workspace, self._is_exact)


def network_at(model: Model, shapes: dict[str, Shape], threads: int) -> TracedNetwork:
    """The model at one size. It is run, on a made-up input, only if its shapes alone do not show all its layers."""
    network = TracedNetwork(model, shapes)
    if graph := whole_graph(model, shapes):
        return replace(network, graphs=[graph], is_one_program=True)
    with asking_for_samples():
        feed = made_up_feed(model, shapes, np.random.default_rng(0))
        network = _traced(replace(network, feeds=[feed]), [], threads)
    warn("this model's layers depend on its inputs' values, and made-up ones are used: give real ones with --inputs")
    return network


def network_for(model: Model, samples: SampleFeeds, threads: int) -> TracedNetwork:
    """The model over all the sizes of some samples."""
    mix = SizeMix(model, samples)
    feeds = mix.spread()
    shapes = {port.name: feeds[0][port.name].shape for port in model.inputs}
    network = TracedNetwork(model, shapes, mix.ranges, feeds=feeds)
    has_defaults = len(feeds[0]) == len(shapes)  # for the inputs that have a constant to fall back on
    if not mix.ranges and has_defaults and (graph := whole_graph(model, shapes)):
        return replace(network, graphs=[graph], is_one_program=True)
    step = math.ceil(len(mix.feeds) / _MOST_TRACED)
    others = [feed for feed in mix.feeds[::step] if not any(feed is chosen for chosen in feeds)]
    network = _traced(network, others, threads)
    return replace(network, weights=mix.weights(network.feeds))


def whole_graph(model: Model, shapes: Mapping[str, Shape]) -> Graph | None:
    """The model's graph, if it has but one, and that follows from its inputs' shapes."""
    region = region_of(model)
    sized_by = cuts.size_names(region.nodes)
    inputs = {name: Slot(name, model.ports[name].dtype, shape) for name, shape in shapes.items()}
    if any(name in sized_by and np.dtype(slot.dtype).kind == "i" for name, slot in inputs.items()):
        return None
    graph = lower_region(region, inputs, lambda body, _: _UnrunBody(body))
    return graph if is_whole_model(graph) else None


class _UnrunBody(Body):
    """Stands for a subgraph, in a graph that is only looked at."""

    def evaluate(self, scope: Mapping[str, Any], inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        raise AssertionError("a graph with bodies is traced, and this one is dropped")


def _traced(network: TracedNetwork, others: Sequence[Feed], threads: int) -> TracedNetwork:
    """Find the graphs that the network's feeds run. Those of the `others` that reach new layers join its feeds."""
    host = Host.detect()
    defaults = PlanMatcher(None, min(threads, host.machine.cores), host.target, host.machine)
    cache = CodeCache(host.target, locations.code_cache())
    weights = PackedWeights()
    code = network.code(
        lambda graph, _: Executable(
            graph, defaults.choose(graph.problems, graph.chains), defaults.threads, host.target
        ),
        lambda executable, arena: Program(executable, cache, weights, arena=arena),
    )
    first = code.first_graph(network.feeds[0])
    if is_whole_model(first):
        return replace(network, graphs=[first])
    graphs = [first]
    known: set[Hashable] = {at_any_size(name, problem) for name, problem in first.problems}

    def watch(variant: Variant, _: Mapping[str, Any]) -> None:
        layers = {at_any_size(name, problem) for name, problem in variant.executable.graph.problems}
        if not layers <= known:
            known.update(layers)
            graphs.append(variant.executable.graph)

    feeds = list(network.feeds)
    with closing(Workspace(ThreadPool(cache))) as workspace:
        workspace.watch = watch
        for feed in network.feeds:
            code.run(feed, workspace)
        for feed in others:
            count = len(graphs)
            code.run(feed, workspace)
            if len(graphs) > count:
                feeds.append(feed)
    return replace(network, graphs=graphs, feeds=feeds)
