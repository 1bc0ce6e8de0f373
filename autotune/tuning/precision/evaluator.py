"""Running a network on samples, with any of its layers narrowed, as a Session would."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from autotune.compiler.executable import Executable
from autotune.compiler.passes.narrowing import narrowable
from autotune.core.precision import InputScales, Narrowings
from autotune.graph.ops import Conv, Graph, Map, Op
from autotune.graph.sample_inputs import Feed
from autotune.graph.values import Ref
from autotune.kernels.expression import X
from autotune.plan.matching import PlanMatcher
from autotune.plan.values import PlanContents
from autotune.runtime.linking import Watches
from autotune.runtime.memory import Arena
from autotune.runtime.program import Program
from autotune.runtime.regions import Workspace
from autotune.runtime.weights import PackedWeights
from autotune.tuning.context import TuningContext
from autotune.tuning.measure.sandbox import Sandbox
from autotune.tuning.network import TracedNetwork
from autotune.tuning.precision.calibration import InputStatistics
from autotune.tuning.precision.scoring import NamedOutputs

_KEPT_VALUES = 2**25  # of all the layers' inputs together


class Evaluator:
    def __init__(self, network: TracedNetwork, context: TuningContext, sandbox: Sandbox) -> None:
        self._network = network
        self._context = context
        self._compile_pool = sandbox.compile_pool
        self._thread_pool = sandbox.local.thread_pool
        self._weights = PackedWeights()
        self._last_programs: list[Program] = []  # they keep their weights packed for the next

    def matcher(self, plan: PlanContents) -> PlanMatcher:
        context = self._context
        return PlanMatcher(plan, context.most_threads, context.space.target, context.hardware.machine)

    def outputs(self, plan: PlanContents, narrowings: Narrowings, feeds: Sequence[Feed]) -> Iterator[NamedOutputs]:
        """Layers that the plan lacks in their type take their defaults."""
        matcher, model = self.matcher(plan), replace(self._network.model, narrowings=narrowings)
        code = replace(self._network, model=model).code(
            lambda graph, _: self._executable(graph, matcher), lambda each, arena: self._load(each, arena, {})
        )
        workspace = Workspace(self._thread_pool)
        for feed in feeds:
            outputs = code.run(feed, workspace)
            self._last_programs = list(workspace.programs.values())
            yield {port.name: outputs[port.name] for port in model.outputs}

    def calibrations(self, plan: PlanContents, feeds: Sequence[Feed]) -> dict[str, InputScales]:
        """For each layer that can be narrowed, and that these feeds reach."""
        layers = narrowable([layer for graph in self._network.graphs for layer in graph.layers])
        # A branch that these feeds never take may have a node of the same name.
        repeated = self._network.model.repeated_names
        layers = [each for each in layers if repeated.isdisjoint((each.name, each.name.partition("[")[0]))]
        random = np.random.default_rng(self._context.seed)
        kept_values = _KEPT_VALUES // (max(len(layers), 1) * len(feeds))
        statistics = {layer.name: InputStatistics(layer, kept_values, random) for layer in layers}
        channels = {layer.name: layer.shape.in_channels for layer in layers}
        watches, matcher = {}, self.matcher(plan)

        def with_copies(graph: Graph, _: bool) -> Executable:
            """Each layer's input is copied to a tensor that can be watched, as it may be written in pieces."""
            ops: list[Op] = []
            for op in graph.ops:
                if isinstance(op, Conv) and channels.get(op.name) == op.shape.in_channels:
                    copy = Ref.new(op.sources[0].shape)
                    ops.append(Map(name=op.name, op_type="Copy", sources=op.sources[:1], target=copy, expr=X + 0))
                    watches[copy] = lambda _, values, own=statistics[op.name]: own.add(values)
                ops.append(op)
            return self._executable(replace(graph, ops=ops, chains=[]), matcher)

        code = self._network.code(with_copies, lambda executable, arena: self._load(executable, arena, watches))
        workspace = Workspace(self._thread_pool)
        for feed in feeds:
            code.run(feed, workspace)
        self._last_programs = list(workspace.programs.values())
        return {name: each.calibration() for name, each in statistics.items() if not each.is_empty}

    def _executable(self, graph: Graph, matcher: PlanMatcher) -> Executable:
        assignment = matcher.fitted(graph.problems, graph.chains)
        return Executable(graph, assignment, matcher.threads, self._context.space.target)

    def _load(self, executable: Executable, arena: Arena, watches: Watches) -> Program:
        self._compile_pool.compile(step.kernel for step in executable.steps)
        return Program(executable, self._compile_pool.cache, self._weights, watches, arena)
