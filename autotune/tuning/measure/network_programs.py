"""A whole network with one assignment, built as a Session would build it. This runs in a worker."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from autotune.compiler.executable import Executable
from autotune.compiler.op_info import OpInfo, op_info
from autotune.core.accuracy import Distance
from autotune.core.arrays import Array
from autotune.core.machine import Machine
from autotune.core.problem import Assignment, SizedProblem
from autotune.core.trial import ESTIMATED
from autotune.errors import AutotuneError
from autotune.graph.ops import Graph
from autotune.graph.values import Ref
from autotune.jit.compiler import with_callees
from autotune.jit.function import Routine
from autotune.plan.entries import Figures, entries
from autotune.plan.index import PlanIndex
from autotune.plan.matching import PlanMatcher
from autotune.plan.values import PlanContents
from autotune.runtime.linking import Watches
from autotune.runtime.memory import Arena
from autotune.runtime.program import Program
from autotune.runtime.regions import Variant, Workspace
from autotune.runtime.stopwatch import Stopwatch
from autotune.runtime.weights import PackedWeights
from autotune.system import workers
from autotune.tuning.measure.load_monitor import LoadMonitor
from autotune.tuning.measure.sandbox import Runtime
from autotune.tuning.network import TracedNetwork, whole_graph

_WARM_UP_PASSES = 2  # a region whose sizes change between runs is compiled again on the second
_UNTIMED = Figures(0, "predicted", 0, ESTIMATED)


@dataclass(frozen=True)
class Blueprint:
    """All that a process needs to build a network's programs. The network comes without its graphs."""

    network: TracedNetwork
    layers: Sequence[tuple[str, SizedProblem]]
    machine: Machine
    threads: int
    saves_energy: bool


class Outline(NamedTuple):
    """What other processes know of a program."""

    parts: Sequence[OpInfo]
    threads: int  # the most that a step uses
    symbols: Sequence[str]  # of its code


class ProgramBuilder:
    """Builds one network's programs, which share its packed weights and the memory that they work in."""

    def __init__(self, runtime: Runtime, blueprint: Blueprint) -> None:
        self.runtime = runtime
        self.blueprint = blueprint
        self.arena = Arena()
        self._weights = PackedWeights()
        network = blueprint.network
        self._graph = whole_graph(network.model, network.shapes) if network.is_one_program else None

    def draft(self, assignment: Assignment, is_traced: bool = False) -> "NetworkProgram":
        """One that `is_traced` reports each operation before it runs."""
        if self._graph and not is_traced:
            return _OneProgram(self, self.executable(self._graph, assignment))
        return _Regions(self, assignment, is_traced)

    def executable(self, graph: Graph, assignment: Assignment, borrows: bool = True) -> Executable:
        threads, is_frugal = self.blueprint.threads, self.blueprint.saves_energy
        return Executable(graph, assignment, threads, self.runtime.cache.target, is_frugal, borrows)

    def program(self, executable: Executable, arena: Arena, watches: Watches | None = None) -> Program:
        kernels = _kernels(executable)
        self.runtime.require(kernels)
        if failure := self.runtime.failure(kernels):
            raise AutotuneError(f"the network cannot be built, as {failure}")
        return Program(executable, self.runtime.cache, self._weights, watches, arena)


class NetworkProgram(ABC):
    """A network on its feeds. One run is a call for each feed. Its life is `load`, `warm_up`, and then any runs."""

    outline: Outline
    outputs: list[Any]  # of the warm-up

    def __init__(self, builder: ProgramBuilder) -> None:
        self._builder = builder
        self._network = builder.blueprint.network
        self._thread_pool = builder.runtime.thread_pool

    @property
    def kernels(self) -> list[Routine]:
        """Those that are known before it runs."""
        return []

    @abstractmethod
    def load(self) -> None:
        """Do what can be done before any of its code runs."""

    @abstractmethod
    def warm_up(self) -> Outline:
        """Run for the first time, which puts its pages in place."""

    @abstractmethod
    def run(self) -> object: ...

    @abstractmethod
    def _run_timed(self) -> tuple[Array, Array]:
        """Return each part's time in a mean call, and in the whole run."""

    def timed_run(self) -> tuple[Array, LoadMonitor]:
        """Return each part's time in a mean call, and what shows whether other work had the cores."""
        parts, threads, _ = self.outline
        with LoadMonitor(threads) as monitor:
            times_ms, busy_ms = self._run_timed()
        monitor.busy_cores = 1 + float(busy_ms @ [part.threads - 1 for part in parts]) / monitor.wall_ms
        # The workers fall asleep during each part that is not native, and to save energy during any that omits them.
        naps = sum(self._builder.blueprint.saves_energy and part.threads < threads for part in parts)
        monitor.wakes *= len(self._network.feeds) * (1 + naps + sum(part.kind != "native" for part in parts))
        return times_ms, monitor


def load_together(runtime: Runtime, programs: Sequence[NetworkProgram]) -> None:
    """Ask for all their code at once, so that every worker has some to compile."""
    runtime.require(kernel for program in programs for kernel in program.kernels)
    for program in programs:
        program.load()


def timed_round(programs: Sequence[NetworkProgram], is_warmed: bool) -> list[tuple[Array, LoadMonitor]]:
    """Time each in turn. If it `is_warmed`, an untimed run comes first."""
    results = []
    for program in programs:
        if is_warmed:
            program.run()
        results.append(program.timed_run())
    return results


def largest_error(programs: Sequence[NetworkProgram], reference: NetworkProgram) -> float:
    """How far any one's outputs are from the reference's."""
    errors = [0.0]
    for program in programs:
        for found, expected in zip(program.outputs, reference.outputs, strict=True):
            distance = Distance()
            distance.add(found, expected)
            errors.append(distance.error)
    return max(errors)


class _OneProgram(NetworkProgram):
    def __init__(self, builder: ProgramBuilder, executable: Executable) -> None:
        super().__init__(builder)
        self._executable = executable
        [self._feed] = self._network.feeds

    @property
    def kernels(self) -> list[Routine]:
        return _kernels(self._executable)

    def load(self) -> None:
        self._program = self._builder.program(self._executable, self._builder.arena)

    def warm_up(self) -> Outline:
        self.outputs = list(self.run().values())
        self.outline = Outline(self._program.parts, self._program.threads, list(with_callees(self.kernels)))
        return self.outline

    def run(self) -> dict[str, Any]:
        return self._program.run(self._feed, self._thread_pool)

    def _run_timed(self) -> tuple[Array, Array]:
        times_ms = np.zeros(len(self._program.parts))
        self._program.run(self._feed, self._thread_pool, times_ms)
        return times_ms, times_ms


class _Regions(NetworkProgram):
    """Each region takes its choices from a plan, by the rules that a Session has. It is compiled when it is reached."""

    def __init__(self, builder: ProgramBuilder, assignment: Assignment, is_traced: bool) -> None:
        super().__init__(builder)
        blueprint = builder.blueprint
        layers = tuple(entries(blueprint.layers, assignment, lambda _: _UNTIMED, pins={}))
        plan = PlanContents(blueprint.machine, layers, sizes=(self._network.untimed_size(),))
        self._matcher = PlanMatcher(plan, blueprint.threads, builder.runtime.cache.target, blueprint.machine)
        self._is_traced = is_traced
        self._code = self._network.code(self._executable, self._program)
        self._workspace = Workspace(self._thread_pool)
        self._stopwatch = Stopwatch(self._code.run, self._workspace, functools.partial(_entry_places, plan))

    def load(self) -> None:
        self.outputs = []

    def warm_up(self) -> Outline:
        for _ in range(_WARM_UP_PASSES):
            for feed in self._network.feeds:
                self._stopwatch.learn(feed, self._run_region)
        programs = self._workspace.programs
        symbols = with_callees(kernel for variant in programs for kernel in _kernels(variant.executable))
        self.outline = Outline(self._stopwatch.parts, max(each.threads for each in programs.values()), list(symbols))
        return self.outline

    def run(self) -> None:
        for feed in self._network.feeds:
            self._code.run(feed, self._workspace)

    def _run_timed(self) -> tuple[Array, Array]:
        by_feed = np.array([self._stopwatch.times_ms(feed) for feed in self._network.feeds])
        return np.array(self._network.weights) @ by_feed, by_feed.sum(axis=0)

    def _executable(self, graph: Graph, _: bool) -> Executable:
        assignment = self._matcher.fitted(graph.problems, graph.chains)
        return self._builder.executable(graph, assignment, borrows=not self._is_traced)

    def _program(self, executable: Executable, arena: Arena) -> Program:
        return self._builder.program(executable, arena, _reporting_watches(executable) if self._is_traced else None)

    def _run_region(self, variant: Variant, program: Program, feed: Mapping[str, Any]) -> dict[str, Any]:
        if self._is_traced:
            workers.report(None)
        return program.run(feed, self._thread_pool)


def _kernels(executable: Executable) -> list[Routine]:
    return [step.kernel for step in executable.steps]


def _reporting_watches(executable: Executable) -> Watches:
    """Each operation's end reports the next one that writes a tensor."""

    def report(part: OpInfo | None, ref: Ref, values: Array) -> None:
        workers.report(part)

    writers = [op for op in executable.memory_plan.ops if op.targets]
    following = (op_info(op, executable) for op in writers[1:])
    return {op.targets[0]: functools.partial(report, part) for op, part in itertools.zip_longest(writers, following)}


def _entry_places(plan: PlanContents, graph: Graph) -> list[int]:
    """The place in the plan of the entry that each of a graph's layers runs by, or -1."""
    places = {id(entry): place for place, entry in enumerate(plan.layers)}
    return [places.get(id(entry), -1) for entry in PlanIndex(plan).entries_for(graph.problems)]
