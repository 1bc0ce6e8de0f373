"""`torch.compile(model, backend="autotune")`: each captured graph runs as a Session, or else in PyTorch."""

import functools
import logging
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from autotune.core.arrays import Array
from autotune.core.problem import Problem
from autotune.errors import AutotuneError
from autotune.graph.model import Model
from autotune.graph.shapes import Shape
from autotune.graph.values import Constant
from autotune.pytorch.capture import CapturedGraph, Export, Unsuitable, inverse
from autotune.pytorch.weights import contents_of
from autotune.session.found_plans import own_plan
from autotune.session.loaded_model import LoadedModel
from autotune.session.model_code import ModelCode
from autotune.session.session import Session

_log = logging.getLogger(__name__)

_MOST_EXPORTS = 8  # of one graph, for sizes that the earlier ones do not take
_MOST_SIZES_REMEMBERED = 1024
_MOST_CHANGES = 2  # of the weights, in calls that follow each other. Compiling for each would cost more than it saves


def compile_graph(graph_module: Any, example_inputs: Sequence[Any], **_: object) -> Callable[..., Any]:
    """PyTorch calls this with each graph that it captures."""
    try:
        return _CompiledGraph(CapturedGraph(graph_module)).run
    except Unsuitable as reason:
        _log_reason(str(reason))
        return graph_module.forward  # type: ignore[no-any-return]


@dataclass
class _Weights:
    """One module's weights as they were at its last call, and the Sessions that were made of them."""

    contents: list[Hashable]
    buffers: list[Any]  # held, so that no other tensor takes one's identity
    changes: int = 0  # in a row
    # By the export's identity and the thread count. A text says why there is none.
    sessions: dict[tuple[int, int], Session | str] = field(default_factory=dict)


class _CompiledGraph:
    """PyTorch runs the same graph for every module of a class, so each module's weights have their own Sessions."""

    def __init__(self, captured: CapturedGraph) -> None:
        self._captured = captured
        self._lock = threading.RLock()
        self._exports: list[Export] = []
        self._export_for: dict[Hashable, Export] = {}  # by the numbers' values and the feeds' shapes
        self._by_tensors: dict[tuple[int, ...], _Weights] = {}
        self._failure = ""  # why an export failed, which is then not tried again
        self._log_once = functools.cache(_log_reason)

    def run(self, *arguments: Any) -> Sequence[Any]:
        feeds = self._captured.feeds(arguments)
        try:
            with self._lock:
                export = self._export(arguments, feeds)
                session = self._session(export, [arguments[place] for place in self._captured.weights], feeds)
            outputs = session.run(None, dict(zip(export.names, feeds, strict=False)))
        except AutotuneError as reason:
            self._log_once(str(reason))
            return self._captured.module.forward(*arguments)  # type: ignore[no-any-return]
        return [
            int(output) if order is None else torch.from_numpy(output).permute(inverse(order))
            for output, order in zip(outputs, self._captured.result_orders, strict=True)
        ]

    def _export(self, arguments: Sequence[Any], feeds: Sequence[Any]) -> Export:
        values = self._captured.values(arguments)
        key = values, *(feed.shape for feed in feeds)
        if key not in self._export_for:
            if len(self._export_for) == _MOST_SIZES_REMEMBERED:
                self._export_for.clear()
            fitting = (export for export in self._exports if export.values == values and export.takes(feeds))
            self._export_for[key] = next(fitting, None) or self._new_export(arguments)
        return self._export_for[key]

    def _new_export(self, arguments: Sequence[Any]) -> Export:
        if self._failure:
            raise Unsuitable(self._failure)
        if len(self._exports) == _MOST_EXPORTS:
            raise Unsuitable("it needs an export for each of its sizes or numbers, and too many have come")
        try:
            with torch.inference_mode(False), torch.no_grad():
                self._exports.append(self._captured.export(arguments))
        except AutotuneError as error:
            self._failure = str(error)
            raise
        _log.info(
            "exported a graph with inputs of shapes %s", [tuple(each.shape) for each in self._exports[-1].examples]
        )
        return self._exports[-1]

    def _session(self, export: Export, tensors: Sequence[Any], feeds: Sequence[Any]) -> Session:
        weights = self._current(tensors)
        if weights.changes > _MOST_CHANGES:
            raise Unsuitable("its weights change from each call to the next")
        threads = torch.get_num_threads()
        key = id(export), threads
        if key not in weights.sessions:
            model = _with_weights(export, tensors)
            shapes = {name: tuple(feed.shape) for name, feed in zip(export.names, feeds, strict=False)}
            try:
                plan = own_plan(model, threads, functools.partial(_problems, model, shapes))
                weights.sessions[key] = Session(model, plan, threads)  # type: ignore[arg-type]
            except AutotuneError as error:
                weights.sessions[key] = str(error)
        if isinstance(session := weights.sessions[key], str):
            raise Unsuitable(session)
        return session

    def _current(self, tensors: Sequence[Any]) -> _Weights:
        """The record of these tensors, which has no Sessions if their values have changed.

        A module is known by its parameters, since it may bind a buffer's name to a new tensor on every call.
        """
        parameters = [each for each in tensors if isinstance(each, torch.nn.Parameter)] or tensors
        identities = tuple(map(id, parameters))
        contents: list[Hashable] = [(id(each), contents_of(each)) for each in tensors]
        earlier = self._by_tensors.get(identities)
        if earlier and earlier.contents == contents:
            earlier.changes = 0
            return earlier
        if earlier is None:
            for parameter in parameters:
                weakref.finalize(parameter, self._by_tensors.pop, identities, None)
        buffers = [each for each in tensors if id(each) not in identities]
        weights = self._by_tensors[identities] = _Weights(contents, buffers, earlier.changes + 1 if earlier else 0)
        return weights


def _with_weights(export: Export, tensors: Sequence[Any]) -> Model:
    """The model with constants in place of its weights' inputs. They are read when needed, from the module's own."""
    model = export.model
    named = dict(zip(export.names[-len(tensors) :], tensors, strict=True))
    constants = {
        name: Constant(tuple(tensor.shape), dtype, functools.partial(_values, weakref.ref(tensor)), name)
        for name, tensor in named.items()
        if name in model.ports and (dtype := model.ports[name].dtype) is not None
    }
    return replace(
        model,
        constants=model.constants | constants,
        ports={name: port for name, port in model.ports.items() if name not in constants},
        stored_values=model.stored_values + sum(math.prod(each.shape) for each in constants.values()),
    )


def _problems(model: Model, shapes: dict[str, Shape]) -> set[Problem]:
    """Those of its first region. Exports of one module differ in their nodes, so its plan is known by these."""
    executable = ModelCode(LoadedModel(model, None, 1, None)).first_executable(shapes)
    return {problem.size_free.bare for _, problem in executable.graph.problems} if executable else set()


def _values(tensor: Callable[[], Any]) -> Array:
    """A copy, since sharing the tensor's memory would count as a write."""
    values: Array = tensor().detach().clone(memory_format=torch.contiguous_format).numpy()
    return values


def _log_reason(reason: str) -> None:
    _log.warning("a graph runs in PyTorch, as %s", reason)
