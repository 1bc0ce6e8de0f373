"""The code of one loaded model, for every input size. It is compiled as inputs call for it, and shared by all calls."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from autotune.compiler.executable import Executable
from autotune.errors import warn
from autotune.files import locations
from autotune.graph.ops import Graph
from autotune.jit.cache import CodeCache
from autotune.plan.plan import Plan
from autotune.runtime.first_region import FirstRegion
from autotune.runtime.memory import Arena
from autotune.runtime.outliers import has_nan, has_outliers
from autotune.runtime.program import Program
from autotune.runtime.regions import Runner, Toolchain, Variant, Workspace
from autotune.runtime.signatures import Signature
from autotune.runtime.thread_pool import ThreadPool
from autotune.runtime.weights import PackedWeights
from autotune.session.loaded_model import LoadedModel
from autotune.system import fork_safety

# Of an input's largest value, over that of the samples that calibrated a plan.
_LEAST_PEAK = 1 / 32
_MOST_PEAK = 4

# Taken after a lane's. A child that is forked in mid-build would inherit locks of Python's own, held for ever.
BUILDING = threading.RLock()
fork_safety.hold_across_forks(BUILDING)


class _PlanToolchain:
    """Compiles a model's regions as its plan says. With `is_local`, no layer mixes one window with another."""

    lock = BUILDING

    def __init__(self, loaded_model: LoadedModel, weights: PackedWeights, is_local: bool) -> None:
        self.mixes = False  # whether any layer so far does
        self._loaded_model = loaded_model
        self._weights = weights
        self._is_local = is_local
        self._cache_folder = locations.code_cache()

    def compile(self, graph: Graph, is_first: bool) -> Executable:
        loaded_model = self._loaded_model
        assignment = loaded_model.choices(graph, is_first)
        if self._is_local:
            assignment = loaded_model.matcher.localised(graph.problems, assignment)
        executable = loaded_model.executable(graph, assignment)
        self.mixes |= not executable.is_local
        return executable

    def load(self, executable: Executable, arena: Arena) -> Program:
        return Program(executable, self.cache(), self._weights, arena=arena)

    def cache(self) -> CodeCache:
        """A new one each time, since it keeps all the object code that has passed through it."""
        return CodeCache(self._loaded_model.host.target, self._cache_folder)


class ModelCode:
    """A size that the plan was tuned for gets code of its own. Other sizes share code whose sizes are free."""

    is_settled = True
    takes_one_call = False  # at a time

    def __init__(self, loaded_model: LoadedModel) -> None:
        self.loaded_model = loaded_model
        self.weights = PackedWeights()
        self._toolchain = _PlanToolchain(loaded_model, self.weights, is_local=False)
        self._usual = self._first_region(self._toolchain)
        self._local = self._first_region(_PlanToolchain(loaded_model, self.weights, is_local=True))
        exact_sizes = (size for size in loaded_model.tuned_sizes if not size.ranges)
        self._planned = list(filter(None, (self._usual.signature_of_shapes(size.inputs) for size in exact_sizes)))
        self._tuned = set(self._planned)  # which best-of adds to
        peaks = loaded_model.precision.input_peaks if loaded_model.precision else {}
        self._unchecked_peaks = {name: peak for name, peak in peaks.items() if peak}

    def plan(self) -> Plan | None:
        return self.loaded_model.plan

    def workspace(self) -> Workspace:
        """A new one, with its threads."""
        with BUILDING:
            return Workspace(ThreadPool(self._toolchain.cache()))

    def run(self, feed: Mapping[str, Any], workspace: Workspace) -> dict[str, Any]:
        """The outputs for a checked feed. If the usual algorithms would spread an outlier, local ones give them."""
        if self._unchecked_peaks:
            self._check_peaks(feed)
        signature = self._usual.signature(feed)
        variant, runner = self._runner(signature, workspace)
        is_checked = self._toolchain.mixes
        if not (is_checked and has_outliers(feed.values())):
            outputs = variant.run(runner, feed, workspace)
            if not self._toolchain.mixes:
                return outputs
            # The first layer that mixes may have been compiled in this very run, in a later region.
            if not has_nan(outputs.values()) and (is_checked or not has_outliers(feed.values())):
                return outputs
        return self._local.run(feed, workspace, is_exact=signature in self._tuned)

    def _check_peaks(self, feed: Mapping[str, Any]) -> None:
        """Warn if an input was prepared unlike the calibration's. Only its first values that are not all 0 count."""
        for name, calibrated in list(self._unchecked_peaks.items()):
            peak = float(np.abs(feed[name]).max(initial=0)) if isinstance(feed.get(name), np.ndarray) else calibrated
            if peak and self._unchecked_peaks.pop(name, 0) and not _LEAST_PEAK <= peak / calibrated <= _MOST_PEAK:
                warn(
                    f"input {name!r} reaches {peak:.3g}, but the plan was calibrated on values that reach "
                    f"{calibrated:.3g}, so its error bound may not hold: tune it on samples that are prepared alike"
                )

    def prepare(self, shapes: Mapping[str, Sequence[int]], workspace: Workspace) -> None:
        """Get the first region ready for inputs of these shapes, unless its sizes depend on their contents too."""
        if signature := self._usual.signature_of_shapes(shapes):
            self._runner(signature, workspace)

    def first_executable(self, shapes: Mapping[str, Sequence[int]]) -> Executable | None:
        """The one that `prepare` would load."""
        signature = self._usual.signature_of_shapes(shapes)
        return self._variant(signature)[0].executable if signature else None

    def _runner(self, signature: Signature, workspace: Workspace) -> tuple[Variant, Runner]:
        variant, axes = self._variant(signature)
        return variant, self._usual.program(variant, axes, workspace)

    def _variant(self, signature: Signature) -> tuple[Variant, tuple[int, ...]]:
        if not self._tuned or signature in self._tuned:
            return self._usual.variant(signature, is_exact=bool(self._tuned))
        planned = (each for each in self._planned if each.kinds == signature.kinds)
        return self._usual.variant(signature, near=min(planned, key=signature.distance_from, default=None))

    def _first_region(self, toolchain: Toolchain) -> FirstRegion:
        region = FirstRegion(self.loaded_model.model, toolchain)
        size = self.loaded_model.ranged_size
        if size and size.ranges:
            region.expect_range(size.inputs, size.ranges)
        return region
