"""The front door for inference."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from autotune import folders
from autotune.engine import system
from autotune.engine.blueprint import Blueprint
from autotune.engine.program import Program
from autotune.engine.team import Team
from autotune.engine.weights import PackedWeights
from autotune.errors import AutotuneError, warn
from autotune.files import StrPath
from autotune.graph.lowering import lower
from autotune.graph.model import ModelLike, load_model
from autotune.graph.values import Shape
from autotune.jit.cache import CodeCache
from autotune.jit.target import host_target
from autotune.plan import Plan
from autotune.predict.choices import Chooser
from autotune.problem import checked_threads

_MOST_PROGRAMS = 8
_SESSIONS: "weakref.WeakSet[Session]" = weakref.WeakSet()


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, as ONNX Runtime describes one. A free dimension is a name or None."""

    name: str
    type: str
    shape: list[int | str | None]


class Session:
    """A model, compiled for this CPU. `run`, `get_inputs` and `get_outputs` behave as ONNX Runtime's do.

    `model` is an ONNX file's path, its bytes, a ModelProto or a built-in network's name. `plan` is a Plan or
    its file; without one, each layer gets sound defaults. `threads` is the most that a layer may use: by
    default the plan's count, or one for each usable core. `weights` is a file of trained weights for a
    built-in network. Calls from several threads take turns.
    """

    def __init__(
        self,
        model: ModelLike,
        plan: Plan | StrPath | None = None,
        threads: int | None = None,
        *,
        weights: StrPath | None = None,
    ) -> None:
        if isinstance(plan, str | os.PathLike):
            plan = Plan.load(plan)
        elif plan is not None and not isinstance(plan, Plan):
            raise AutotuneError(f"plan must be a Plan or the path of one, not a {type(plan).__name__}")
        target = host_target()
        machine = system.this_machine(target)
        if plan and machine.cpu_differences(plan.machine):
            threads = _thread_limit(None, threads, machine.cores)
        else:
            threads = _thread_limit(plan, threads, machine.cores)
        self._model = load_model(model, weights)
        self._chooser = Chooser(plan, threads, target, machine)
        self._weights = PackedWeights()
        self._programs: OrderedDict[tuple[tuple[str, Shape | None], ...], Program] = OrderedDict()
        self._target, self._cache_folder = target, folders.code_cache()
        self._team: Team | None = Team(CodeCache(target, self._cache_folder))
        self._lock = threading.Lock()
        _SESSIONS.add(self)
        if (shapes := self._expected_shapes(plan)) is not None:
            self._program(shapes)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Any]:
        """The named outputs, or all of them for None. The first run at a new input size compiles for it."""
        known = [port.name for port in self._model.outputs]
        if isinstance(output_names, str) or not isinstance(output_names, Sequence | None):
            raise AutotuneError(f"output_names must be a list of names or None, not a {type(output_names).__name__}")
        for name in output_names or ():
            if name not in known:
                raise AutotuneError(f"the model has no output {name!r}: it gives {', '.join(map(repr, known))}")
        feed = self._model.checked(input_feed)
        shapes = {name: None if self._model.ports[name].dtype is None else value.shape for name, value in feed.items()}
        with self._lock:
            if self._team is None:
                raise AutotuneError("this Session is closed: make a new one")
            outputs = self._program(shapes).run(feed, self._team)
        return [outputs[name] for name in output_names or known]

    def get_inputs(self) -> list[NodeArg]:
        """Each has a `name`, a `type` such as "tensor(float)", and a `shape`."""
        return [NodeArg(port.name, port.type, list(port.shape)) for port in self._model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg(port.name, port.type, list(port.shape)) for port in self._model.outputs]

    def close(self) -> None:
        """Free the threads, the code and the packed weights now. Dropping the last reference does the same."""
        with self._lock:
            if self._team:
                self._team.close()
            self._team = None
            self._programs.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _expected_shapes(self, plan: Plan | None) -> dict[str, Shape] | None:
        """The size to compile for straight away, if the model or its plan tells."""
        ports = self._model.inputs
        for size in plan.sizes if plan else ():
            if all(port.name in size.inputs and port.fits(size.inputs[port.name]) for port in ports):
                return {port.name: size.inputs[port.name] for port in ports}
        shapes = {port.name: shape for port in ports if (shape := port.default_shape()) is not None}
        is_fixed = all(isinstance(extent, int) for port in ports for extent in port.shape)
        return shapes if len(shapes) == len(ports) and (is_fixed or plan) else None

    def _program(self, shapes: Mapping[str, Shape | None]) -> Program:
        key = tuple(shapes.items())
        if key not in self._programs:
            graph, chooser = lower(self._model, shapes), self._chooser
            lineup = chooser.choose([(layer.name, layer.problem) for layer in graph.layers], graph.chains)
            blueprint = Blueprint(graph, lineup, chooser.default, chooser.threads, self._target)
            self._programs[key] = Program(blueprint, CodeCache(self._target, self._cache_folder), self._weights)
            if len(self._programs) > _MOST_PROGRAMS:
                self._programs.popitem(last=False)
        self._programs.move_to_end(key)
        return self._programs[key]


def _thread_limit(plan: Plan | None, threads: int | None, cores: int) -> int:
    if plan is None:
        return system.default_threads() if threads is None else checked_threads(threads)
    most = max([plan.threads, *(layer.threads for layer in plan.layers)])
    wanted = most if threads is None else checked_threads(threads)
    if min(wanted, most) > cores:
        warn(f"the plan has {most} threads, but only {cores} of the cores can be used: capping its threads")
    return min(wanted, cores)


def _after_fork() -> None:
    """A lock that another thread held at the fork would never be released."""
    for session in _SESSIONS:
        session._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
