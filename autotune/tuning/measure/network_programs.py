"""A whole network with one assignment, built as a Session would build it, and tried out in a child process first."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import numpy as np

from autotune.compiler.executable import Executable
from autotune.compiler.op_info import OpInfo
from autotune.compiler.scheduling import Convolution
from autotune.core.arrays import Array
from autotune.core.problem import Assignment
from autotune.core.trial import DISTURBED, ESTIMATED, Trial
from autotune.errors import AutotuneError
from autotune.graph.ops import Graph
from autotune.kernels.registry import ALGORITHMS
from autotune.plan.entries import Figures, entries
from autotune.plan.index import PlanIndex
from autotune.plan.matching import PlanMatcher
from autotune.plan.values import PlanContents
from autotune.runtime.memory import Arena
from autotune.runtime.program import Program
from autotune.runtime.regions import Variant, Workspace
from autotune.runtime.stopwatch import Stopwatch
from autotune.runtime.thread_pool import ThreadPool
from autotune.runtime.weights import PackedWeights
from autotune.system.isolation import Beat, Died, isolated, patience_for
from autotune.tuning.context import BUSY_ADVICE, TuningContext
from autotune.tuning.measure.compile_pool import CompilePool
from autotune.tuning.measure.load_monitor import BusyError
from autotune.tuning.network import TracedNetwork

_NUMPY_SECONDS = 60  # of patience, for operators whose work is not known
_WARM_UP_PASSES = 2  # a region whose sizes change between runs is compiled again on the second
_UNTIMED = Figures(0, "predicted", 0, ESTIMATED)


class CandidateError(AutotuneError):
    """One layer's choice crashed or hung inside the network."""

    def __init__(self, op: Convolution, death: Died) -> None:
        config = op.config
        super().__init__(f"{config.algorithm} with {config.params} fails in layer {op.name!r}, as {death}")
        version = ALGORITHMS[config.algorithm].version
        self.trial = Trial(op.problem, config, version, death.status, f"inside a network, {death}")


@dataclass(frozen=True, eq=False)
class NetworkProgram:
    """A network that is ready to run on its feeds. One run is a call for each feed."""

    assignment: Assignment
    parts: Sequence[OpInfo]
    threads: int  # the most that a step uses
    calls: int  # of the model, in one run
    run: Callable[[], object]
    # It adds each part's time in a mean call to the array, and returns each part's time in the whole run.
    run_timed: Callable[[Array], Array]
    executables: Sequence[Executable] = ()


class ProgramBuilder:
    """Builds one network's programs, which share its packed weights."""

    def __init__(
        self, network: TracedNetwork, context: TuningContext, workers: CompilePool, thread_pool: ThreadPool
    ) -> None:
        self._network = network
        self._context = context
        self._workers = workers
        self._thread_pool = thread_pool
        self._weights = PackedWeights()
        self._rehearsed: WeakSet[Program] = WeakSet()
        self._is_child = False

    def build(self, assignment: Assignment) -> NetworkProgram:
        """Raises CandidateError if a layer's choice crashes or hangs."""
        return self._one_program(assignment) if self._network.is_one_program else self._regions(assignment)

    def _one_program(self, assignment: Assignment) -> NetworkProgram:
        [graph] = self._network.graphs
        [feed] = self._network.feeds
        executable = self._executable(graph, assignment)
        program = self._load(executable, Arena())
        self._rehearse(executable, program, feed)
        run = functools.partial(program.run, feed, self._thread_pool)
        run()

        def run_timed(times_ms: Array) -> Array:
            run(times_ms)
            return times_ms

        return NetworkProgram(assignment, program.parts, program.threads, 1, run, run_timed, [executable])

    def _regions(self, assignment: Assignment) -> NetworkProgram:
        """Each region takes its choices from a plan, by the rules that a Session has."""
        network = self._network
        machine = self._context.hardware.machine
        layers = tuple(entries(network.layers, assignment, lambda _: _UNTIMED, pins={}))
        plan = PlanContents(machine, layers, sizes=(network.untimed_size(),))
        matcher = PlanMatcher(plan, self._context.most_threads, self._workers.cache.target, machine)
        code = network.code(
            lambda graph, _: self._executable(graph, matcher.fitted(graph.problems, graph.chains)), self._load
        )
        workspace = Workspace(self._thread_pool)
        stopwatch = Stopwatch(code.run, workspace, functools.partial(_entry_places, plan))
        with _unwrapped():
            for _ in range(_WARM_UP_PASSES):
                for feed in network.feeds:
                    stopwatch.learn(feed, self._run_after_rehearsal)

        def run() -> None:
            for feed in network.feeds:
                code.run(feed, workspace)

        def run_timed(times_ms: Array) -> Array:
            by_feed = np.array([stopwatch.times_ms(feed) for feed in network.feeds])
            times_ms += np.array(network.weights) @ by_feed
            return np.asarray(by_feed.sum(axis=0))

        threads = max(program.threads for program in workspace.programs.values())
        executables = [variant.executable for variant in workspace.programs]
        return NetworkProgram(assignment, stopwatch.parts, threads, len(network.feeds), run, run_timed, executables)

    def _executable(self, graph: Graph, assignment: Assignment, borrows: bool = True) -> Executable:
        context = self._context
        target = self._workers.cache.target
        return Executable(graph, assignment, context.most_threads, target, context.saves_energy, borrows)

    def _load(self, executable: Executable, arena: Arena) -> Program:
        if not self._is_child:
            self._workers.compile(step.kernel for step in executable.steps)
        return Program(executable, self._workers.cache, self._weights, arena=arena)

    def _run_after_rehearsal(self, variant: Variant, program: Program, feed: Mapping[str, Any]) -> dict[str, Any]:
        if program.assignment and program not in self._rehearsed and not self._is_child:
            self._rehearse(variant.executable, program, feed, variant.last_axes)
            self._rehearsed.add(program)
        return program.run(feed, self._thread_pool)

    def _rehearse(
        self, executable: Executable, program: Program, feed: Mapping[str, Any], axes: Sequence[int] = ()
    ) -> None:
        """Run the program once in a child process, as code among its neighbours is not quite what was checked."""
        try:
            self._run_isolated(program, feed, [])
        except Died:
            self._find_the_fault(executable, feed, axes)

    def _run_isolated(self, program: Program, feed: Mapping[str, Any], beats: list[Beat]) -> None:
        def work(beat: Beat) -> None:
            beats.append(beat)
            self._is_child = True
            try:
                program.run(feed, self._thread_pool)
            finally:
                self._is_child = False  # a system that cannot fork does the work here

        sizes = (part.tensor_bytes or 0 for part in program.parts)
        patience_s = patience_for(sum(part.flops or 0 for part in program.parts), sum(sizes))
        if any(part.kind == "numpy" for part in program.parts):
            patience_s += _NUMPY_SECONDS
        isolated(work, patience_s)

    def _find_the_fault(self, faulty: Executable, feed: Mapping[str, Any], axes: Sequence[int]) -> None:
        """Raise for the operation that kills the child, found by counting those that finish. Return if all do."""
        executable = self._executable(faulty.graph, faulty.assignment, borrows=False)
        beats: list[Beat] = []
        writers = [op for op in executable.memory_plan.ops if op.targets]
        watches = {op.targets[0]: lambda *_: beats[0]() for op in writers}
        program = Program(executable, self._workers.cache, self._weights, watches)
        program.bind(axes)
        try:
            self._run_isolated(program, feed, beats)
        except Died as death:
            if death.status == DISTURBED:
                raise BusyError(f"the machine is too busy to run the network ({death}): {BUSY_ADVICE}") from None
            op = writers[death.beats] if death.beats < len(writers) else None
            if isinstance(op, Convolution) and death.status != "out_of_memory":
                raise CandidateError(op, death) from None
            raise AutotuneError(f"the network fails{f' at or before {op.name!r}' if op else ''}: {death}") from None


@contextmanager
def _unwrapped() -> Iterator[None]:
    """An If, a Loop or a Scan reports its body's errors as its own. Raise the tuner's as they were."""
    try:
        yield
    except AutotuneError as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, CandidateError | BusyError):
            cause = cause.__context__
        raise (cause or error) from None


def _entry_places(plan: PlanContents, graph: Graph) -> list[int]:
    """The place in the plan of the entry that each of a graph's layers runs by, or -1."""
    places = {id(entry): place for place, entry in enumerate(plan.layers)}
    return [places.get(id(entry), -1) for entry in PlanIndex(plan).entries_for(graph.problems)]
