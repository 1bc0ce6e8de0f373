"""Running a region at any input size: finding code that is right for the inputs, or compiling some.

A region has a few variants. Each was compiled with some numbers of its signature fixed and the others free, and under
some requirements. Most models need one. A variant whose graph leaves a `rest` leads on to that region.
"""

import functools
import logging
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Protocol

import onnx

from autotune.compiler import cuts
from autotune.compiler.executable import Executable
from autotune.compiler.lowering import lower_region
from autotune.core.evaluation import requirements_check
from autotune.core.extents import FreeAxes, NotConstant
from autotune.graph.ops import Graph, Region
from autotune.graph.values import Constant, SizeArray
from autotune.operators import captured
from autotune.operators.control import Body
from autotune.runtime.memory import Arena
from autotune.runtime.program import Program
from autotune.runtime.signatures import (
    AxisHistory,
    Expectations,
    FreeGroup,
    InputKind,
    Signature,
    described_inputs,
    signature_of,
    with_free_axes,
)
from autotune.runtime.thread_pool import ThreadPool

_MOST_VARIANTS = 8
_log = logging.getLogger(__name__)


class Toolchain(Protocol):
    """How graphs become programs. Both methods are called with `lock` held."""

    @property
    def lock(self) -> AbstractContextManager[Any]: ...

    def compile(self, graph: Graph, is_first: bool) -> Executable:
        """`is_first` says whether the graph is of the model's first region."""

    def load(self, executable: Executable, arena: Arena) -> Program: ...


class Runner(Protocol):
    """A variant's program, or something that stands in for it."""

    def run(self, feed: Mapping[str, Any], thread_pool: ThreadPool) -> dict[str, Any]: ...


# Given a variant, its program and its feed, it runs the program or does what stands for that, and gives the outputs.
Interceptor = Callable[["Variant", Program, Mapping[str, Any]], dict[str, Any]]


class Workspace:
    """What one call in flight has to itself: threads, memory, and a program for each variant that it has run."""

    def __init__(self, thread_pool: ThreadPool) -> None:
        self.thread_pool = thread_pool
        self.programs: weakref.WeakKeyDictionary[Variant, Program] = weakref.WeakKeyDictionary()
        self.arenas: dict[int, Arena] = {}  # a subgraph runs while its parent's tensors are live, so each depth has one
        self.watch: Callable[[Variant, Mapping[str, Any]], None] | None = None  # told of each variant that is run
        self.interceptor: Interceptor | None = None

    @contextmanager
    def intercepted(self, interceptor: Interceptor) -> Iterator[None]:
        """Have `interceptor` run every region's program."""
        self.interceptor = interceptor
        try:
            yield
        finally:
            self.interceptor = None

    def close(self) -> None:
        self.programs.clear()
        self.arenas.clear()
        self.thread_pool.close()


_WORKSPACE: ContextVar[Workspace] = ContextVar("workspace")  # for the subgraphs that NumPy's operators run


class Variant:
    def __init__(
        self, executable: Executable, signature: Signature, groups: Sequence[FreeGroup], free: FreeAxes
    ) -> None:
        self.executable = executable
        self.rest: RegionCode | None = None
        self.is_exact = not groups
        self.is_kept = False  # however many others there are
        self.near: Signature | None = None  # if it is only for inputs that are nearest to these
        self._kinds = signature.kinds
        self._groups = [group.places for group in groups]
        self._signs = [1 if signature.numbers[places[0]] > 0 else -1 for places in self._groups]
        free_places = {place for group in groups for place in group.places}
        self._fixed = [(place, number) for place, number in enumerate(signature.numbers) if place not in free_places]
        self._meets_requirements = requirements_check(free)
        self._last: tuple[Signature | None, tuple[int, ...]] = None, ()

    @property
    def last_axes(self) -> tuple[int, ...]:
        """The values of its free axes, for the last inputs that it took."""
        return self._last[1]

    def axes_for(self, signature: Signature) -> tuple[int, ...] | None:
        """The values of its free axes, if it is right for these inputs."""
        last_signature, axes = self._last
        if signature == last_signature:
            return axes
        kinds, numbers = signature
        if kinds != self._kinds or any(numbers[place] != number for place, number in self._fixed):
            return None
        if any(numbers[place] != numbers[places[0]] for places in self._groups for place in places):
            return None
        axes = tuple(numbers[places[0]] * sign for places, sign in zip(self._groups, self._signs, strict=True))
        if not self._meets_requirements(axes):
            return None
        self._last = signature, axes
        return axes

    def run(self, runner: Runner, feed: Mapping[str, Any], workspace: Workspace) -> dict[str, Any]:
        """Run this variant's program, and then the regions that follow it."""
        token = _WORKSPACE.set(workspace)
        try:
            variant = self
            outputs: dict[str, Any] = {}
            while True:
                if workspace.watch:
                    workspace.watch(variant, feed)
                if workspace.interceptor:
                    results = workspace.interceptor(variant, workspace.programs[variant], feed)
                else:
                    results = runner.run(feed, workspace.thread_pool)
                outputs |= results
                if (rest := variant.rest) is None:
                    return outputs
                feed = {name: results[name] for name in variant.executable.graph.rest_inputs}
                variant, axes = rest.variant(rest.signature(feed))
                runner = rest.program(variant, axes, workspace)
        finally:
            _WORKSPACE.reset(token)

    def replaces(self, old: "Variant") -> bool:
        """Whether it takes the inputs that an older variant last ran."""
        last_signature = old._last[0]
        is_rival = not self.is_exact and self.near == old.near
        return is_rival and last_signature is not None and self.axes_for(last_signature) is not None


class RegionCode:
    """A region and its variants. Any number of threads may run it, each with a workspace of its own."""

    def __init__(
        self,
        region: Region,
        toolchain: Toolchain,
        expectations: Expectations,
        parent: "RegionCode | None" = None,
        *,
        is_body: bool = False,
        guesses: bool = False,
        size_names: Collection[str] = (),
        opaque: Collection[str] = (),
        is_always_exact: bool = False,
    ) -> None:
        """With `guesses`, the axes of unexpected inputs start free. The inputs in `opaque` count as no tensors."""
        self.variants: list[Variant] = []  # the newest first
        self._region = region
        self._toolchain = toolchain
        self._expectations = expectations
        self._is_first = parent is None
        self._depth: int = (parent._depth if parent else 0) + is_body
        self._guesses = guesses
        self._is_always_exact: bool = parent._is_always_exact if parent else is_always_exact
        self._size_names = cuts.size_names(region.nodes) | set(size_names)
        self._opaque = opaque
        self._histories: dict[tuple[InputKind, ...], AxisHistory] = {}

    def signature(self, feed: Mapping[str, Any]) -> Signature:
        return signature_of(feed, self._size_names, self._opaque)

    def history(self, signature: Signature) -> AxisHistory:
        if signature.kinds not in self._histories:
            self._histories[signature.kinds] = AxisHistory(signature.kinds, self._expectations, self._guesses)
        return self._histories[signature.kinds]

    def run(self, feed: Mapping[str, Any], workspace: Workspace, is_exact: bool = False) -> dict[str, Any]:
        variant, axes = self.variant(self.signature(feed), is_exact)
        return variant.run(self.program(variant, axes, workspace), feed, workspace)

    def program(self, variant: Variant, axes: tuple[int, ...], workspace: Workspace) -> Program:
        """The workspace's own, bound to `axes`."""
        if (program := workspace.programs.get(variant)) is None:
            with self._toolchain.lock:
                arena = workspace.arenas.setdefault(self._depth, Arena())
                program = workspace.programs[variant] = self._toolchain.load(variant.executable, arena)
        program.bind(axes)
        return program

    def variant(
        self, signature: Signature, is_exact: bool = False, near: Signature | None = None
    ) -> tuple[Variant, tuple[int, ...]]:
        """One that is right for the inputs, with the values of its free axes. An exact one has none.

        Inputs share a variant only if they are `near` the same tuned size. The first of them chooses its algorithms.
        """
        is_exact = is_exact or self._is_always_exact
        if found := self._find(signature, is_exact, near):
            return found
        with self._toolchain.lock:
            if not (found := self._find(signature, is_exact, near)):
                self._add(self._compile(signature, is_exact, near), signature)
                found = self._find(signature, is_exact, near)
            assert found, "a variant is right for the inputs that it was compiled for"
            return found

    def forget(self, variant: Variant) -> None:
        self.variants = [each for each in self.variants if each is not variant]

    def _find(
        self, signature: Signature, is_exact: bool, near: Signature | None
    ) -> tuple[Variant, tuple[int, ...]] | None:
        for variant in self.variants:
            is_eligible = variant.is_exact or (not is_exact and variant.near == near)
            if is_eligible and (axes := variant.axes_for(signature)) is not None:
                return variant, axes
        return None

    def _add(self, variant: Variant, signature: Signature) -> None:
        """The variants that it replaces go, and so do the oldest if there are too many."""
        self.history(signature).note(signature.numbers)
        kept = [old for old in self.variants if old.is_kept]
        others = [old for old in self.variants if not old.is_kept and not variant.replaces(old)]
        self.variants = [variant, *others[: _MOST_VARIANTS - 1], *kept]

    def _compile(self, signature: Signature, is_exact: bool, near: Signature | None) -> Variant:
        """With as many free axes as the region's operators allow."""
        groups = [] if is_exact else self.history(signature).free_axes(signature.numbers)
        if near:
            groups = [group._replace(typical=abs(signature.numbers[group.places[0]])) for group in groups]
        while True:
            free, sizes = with_free_axes(signature.numbers, groups)
            inputs = described_inputs(signature.kinds, sizes)
            # Calibration saw the model's own constants, and says nothing of a feed that replaces one.
            is_calibrated = self._region.constants.keys().isdisjoint(inputs)
            region = self._region if is_calibrated else replace(self._region, narrowings={})
            try:
                graph = lower_region(region, inputs, functools.partial(_CompiledBody, parent=self, around=region))
                executable = self._toolchain.compile(graph, self._is_first)
                break
            except NotConstant as error:
                fixed = error.axes & free.guesses or error.axes - free.varying or error.axes
                _log.debug("fixing %d of %d free axes, since %s", len(fixed), len(groups), error)
                groups = [group for number, group in enumerate(groups) if number not in fixed]
        _log.info("compiled %d nodes for %s", len(graph.outcomes), {name: _text(each) for name, each in inputs.items()})
        variant = Variant(executable, signature, groups, free)
        variant.is_kept = is_exact
        variant.near = near
        if graph.rest:
            sizes_passed = {name: value for name, value in graph.rest_inputs.items() if isinstance(value, SizeArray)}
            expected = {name: value.shape for name, value in graph.rest_inputs.items() if value.shape is not None}
            expected |= {name: tuple(value.items.flat) for name, value in sizes_passed.items()}
            variant.rest = RegionCode(
                graph.rest, self._toolchain, expected, self, guesses=bool(groups), size_names=sizes_passed
            )
        return variant


class _CompiledBody(Body):
    """The body of an If, a Loop or a Scan, as a region."""

    def __init__(
        self, graph: onnx.GraphProto, outer: Mapping[str, Constant], parent: RegionCode, around: Region
    ) -> None:
        super().__init__(graph)
        constants = {**outer, **{name: Constant.of(array) for name, array in self.constants.items()}}
        region = replace(around, nodes=list(graph.node), constants=constants, outputs=self.outputs, is_body=True)
        self._code = RegionCode(region, parent._toolchain, {}, parent, is_body=True)
        self._reads = {name for node in graph.node for name in (*node.input, *captured(node))} | {*self.outputs}
        self._variables = self._reads - constants.keys()

    def evaluate(self, scope: Mapping[str, Any], inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        feed = {name: value for name, value in scope.items() if name in self._variables}
        if inputs:
            feed |= {name: value for name, value in inputs.items() if name in self._reads}
        return self._code.run(feed, _WORKSPACE.get())


def _text(value: Any) -> str:
    numbers = value.items.flat if isinstance(value, SizeArray) else value.shape or ()
    return "x".join(map(str, numbers))
