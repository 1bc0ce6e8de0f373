"""The front door for inference."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self

from autotune import folders
from autotune.deployment import Deployment
from autotune.engine.affinity import CpuList, pinned
from autotune.engine.program import Program
from autotune.engine.team import Team
from autotune.engine.weights import PackedWeights
from autotune.errors import AutotuneError
from autotune.files import StrPath
from autotune.graph.model import ModelLike
from autotune.graph.values import Shape
from autotune.jit.cache import CodeCache
from autotune.plan import Plan

if TYPE_CHECKING:
    from autotune.best_of import BestOf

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

    `model` is an ONNX file's path, its bytes, a ModelProto or a built-in network's name. `plan` is a Plan, its
    file, or a folder with one for each CPU; without one, each layer gets sound defaults. `threads` is the most that
    a layer may use: by default the plan's count, or one for each usable core. `weights` is a file of trained weights
    for a built-in network. With `best_of`, it tunes while it serves: see `plan` and `settled`. `cpus` pins each run to
    those processors, by default the plan's. Calls from several threads take turns.
    """

    def __init__(
        self,
        model: ModelLike,
        plan: Plan | StrPath | None = None,
        threads: int | None = None,
        *,
        weights: StrPath | None = None,
        best_of: bool = False,
        cpus: CpuList | None = None,
    ) -> None:
        self._open(Deployment(model, plan, threads, weights, cpus), best_of)
        with pinned(self._deployment.cpus):
            for shapes in self._deployment.expected_shapes()[:1]:
                if not (self._best_of and self._team and self._best_of.race(shapes, self._team)):
                    self._program(shapes)

    @classmethod
    def _of(cls, deployment: Deployment) -> Self:
        (session := cls.__new__(cls))._open(deployment, best_of=False)
        return session

    def _open(self, deployment: Deployment, best_of: bool) -> None:
        self._deployment = deployment
        self._model, self._target = self._deployment.model, self._deployment.target
        self._weights = PackedWeights()
        self._programs: OrderedDict[tuple[tuple[str, Shape | None], ...], Program] = OrderedDict()
        self._cache_folder = folders.code_cache()
        self._team: Team | None = Team(CodeCache(self._target, self._cache_folder))
        self._lock = threading.Lock()
        self._best_of: BestOf | None = None
        if best_of:
            self._best_of = import_module("autotune.best_of").BestOf(self._deployment, self._cache_folder)
        _SESSIONS.add(self)

    @property
    def plan(self) -> Plan | None:
        """With `best_of`, the leading choices for each input size so far. Otherwise the plan that it was given."""
        with self._lock:
            return self._best_of.plan() if self._best_of else self._deployment.plan

    @property
    def settled(self) -> bool:
        """False while `best_of` has layers that still take turns, at the input size that was run last."""
        with self._lock:
            return not self._best_of or self._best_of.is_settled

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
        shapes = self._model.shapes_of(feed)
        with self._lock, pinned(self._deployment.cpus):
            if self._team is None:
                raise AutotuneError("this Session is closed: make a new one")
            race = self._best_of.race(shapes, self._team) if self._best_of else None
            outputs = (race or self._program(shapes)).run(feed, self._team)
            if self._best_of and race and race.is_over:
                self._best_of.settle(shapes)
                self._programs.pop(tuple(shapes.items()), None)  # from before there was room for its race
                del race  # the losers' weights go before the winners' are packed
                self._program(shapes)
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
            if self._best_of:
                self._best_of.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _compile(self, input_feed: Mapping[str, Any]) -> None:
        """For the package's own timings, which leave compiling out."""
        with self._lock, pinned(self._deployment.cpus):
            self._program(self._model.shapes_of(self._model.checked(input_feed)))

    def _program(self, shapes: Mapping[str, Shape | None]) -> Program:
        key = tuple(shapes.items())
        if key not in self._programs:
            blueprint = self._deployment.blueprint(shapes, self._best_of.winners(shapes) if self._best_of else None)
            self._programs[key] = Program(blueprint, CodeCache(self._target, self._cache_folder), self._weights)
            if len(self._programs) > _MOST_PROGRAMS:
                self._programs.popitem(last=False)
        self._programs.move_to_end(key)
        return self._programs[key]


def _after_fork() -> None:
    """A lock that another thread held at the fork would never be released."""
    for session in _SESSIONS:
        session._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
