"""A graph made ready to run: native stretches, and the NumPy stages between them."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from autotune.compiler.executable import Executable
from autotune.compiler.op_info import op_info
from autotune.core.arrays import Array
from autotune.graph.ops import CopyOut
from autotune.graph.values import Constant, Slot
from autotune.jit.cache import CodeCache
from autotune.runtime import memory, numpy_stages
from autotune.runtime.bindings import Bindings
from autotune.runtime.linking import Watches, link
from autotune.runtime.thread_pool import StepTable, ThreadPool
from autotune.runtime.weights import PackedWeights
from autotune.system.backends import SYSTEM


class Activity(NamedTuple):
    part: int
    thread: int
    start_ns: int
    end_ns: int


class Program:
    """An executable with its code loaded and its weights packed. It takes one run at a time.

    It works in `arena`, which other programs may use between its runs. With free sizes, `bind` comes before a run.
    """

    def __init__(
        self,
        executable: Executable,
        cache: CodeCache,
        weights: PackedWeights,
        watches: Watches | None = None,
        arena: memory.Arena | None = None,
    ) -> None:
        graph = executable.graph
        self.assignment = executable.assignment
        self.is_local = executable.is_local
        self.parts = [op_info(op, executable) for op in executable.memory_plan.ops]
        self._inputs = graph.inputs
        self._outputs = {name: v.load() if isinstance(v, Constant) else v for name, v in graph.outputs.items()}
        copied_out = {op.slot for op in graph.ops if isinstance(op, CopyOut)}
        uses = Counter(graph.outputs.values())
        self._fresh = {slot for slot in copied_out if uses[slot] == 1}
        self._bindings = Bindings(executable.memory_plan, arena or memory.Arena())
        self._stages, self._item_indices = link(executable, self._bindings, cache, weights, watches or {})
        self._scratch = executable.scratch_start, executable.scratch_pitch
        self._bindings.track(self._scratch)
        self._bindings.finish(executable.arena_bytes)
        self._axes: Sequence[int] = ()
        self._bound_to: object = None  # the arena's generation, for as long as every word is right
        if not self._bindings.is_free:
            self._set_words()

    @property
    def threads(self) -> int:
        """The most that a step uses."""
        return max((step_table.threads for step_table in self._item_indices), default=1)

    def bind(self, axes: Sequence[int]) -> None:
        """Set the values of the free axes for the next runs. They must meet the executable's requirements."""
        if axes != self._axes:
            self._bound_to = None
            self._axes = axes

    def _set_words(self) -> None:
        bindings = self._bindings
        arena = bindings.bind(self._axes)
        start, pitch = bindings.shape_of(self._scratch)
        for step_table, indices in self._item_indices.items():
            step_table.bind(bindings.values[indices], arena + start, pitch)
        self._bound_to = bindings.arena.generation

    def _begin(self, feed: Mapping[str, Any]) -> numpy_stages.RunValues:
        if self._bound_to is not self._bindings.arena.generation:
            self._set_words()
        return {slot: feed[name] for name, slot in self._inputs.items()}

    def run(self, feed: Mapping[str, Any], thread_pool: ThreadPool, times_ms: Array | None = None) -> dict[str, Any]:
        """The outputs, which are the caller's own. Each part's time is added to `times_ms`, if that is given.

        If it has a place after the parts', that gets the time of entering native code and waiting for threads to leave.
        """
        values = self._begin(feed)
        for stage, parts in self._stages:
            if times_ms is not None:
                self._run_timed(stage, parts, values, thread_pool, times_ms)
            elif isinstance(stage, StepTable):
                thread_pool.run(stage)
            else:
                stage(values)
        return {name: self._result(value, values) for name, value in self._outputs.items()}

    def _run_timed(
        self,
        stage: StepTable | numpy_stages.Stage,
        parts: list[int],
        values: numpy_stages.RunValues,
        thread_pool: ThreadPool,
        times_ms: Array,
    ) -> None:
        start = time.perf_counter()
        if isinstance(stage, StepTable):
            stage.keep_time(True)
            thread_pool.run(stage)
            stage.keep_time(False)
        else:
            stage(values)
        whole = (time.perf_counter() - start) * 1e3
        spent = stage.times_ms() if isinstance(stage, StepTable) else whole
        np.add.at(times_ms, parts, spent)
        times_ms[len(self.parts) :] += whole - np.sum(spent)

    def trace(self, feed: Mapping[str, Any], thread_pool: ThreadPool) -> list[Activity]:
        """One run, as what each thread did and when."""
        values = self._begin(feed)
        step_tables = [(stage, parts) for stage, parts in self._stages if isinstance(stage, StepTable)]
        found: list[Activity] = []
        for step_table, _ in step_tables:
            step_table.keep_spans(True)
        try:
            for stage, parts in self._stages:
                if isinstance(stage, StepTable):
                    thread_pool.run(stage)
                else:
                    start = SYSTEM.clock_ns()
                    stage(values)
                    found.append(Activity(parts[0], 0, start, SYSTEM.clock_ns()))
        finally:
            for step_table, _ in step_tables:
                step_table.keep_spans(False)
        found += (
            Activity(parts[call], *span) for step_table, parts in step_tables for call, *span in step_table.spans()
        )
        return sorted(found, key=lambda activity: activity.start_ns)

    def _result(self, output: Slot | Array, values: numpy_stages.RunValues) -> Any:
        if not isinstance(output, Slot):
            return _copied(output)
        return values[output] if output in self._fresh else _copied(values[output])


def _copied(value: Any) -> Any:
    if isinstance(value, list):
        return [_copied(item) for item in value]
    return None if value is None else np.array(value, order="C")
