"""The front door for inference."""

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, Self

from autotune.core.listing import listed
from autotune.errors import AutotuneError
from autotune.files.access import StrPath
from autotune.graph.from_pytorch import with_examples
from autotune.graph.model import ModelLike
from autotune.graph.recording import Recorder
from autotune.plan.plan import Plan
from autotune.session.lanes import Server, closed
from autotune.session.loaded_model import LoadedModel
from autotune.session.model_code import ModelCode
from autotune.system.affinity import CpuList

_MOST_OUTPUTS_LISTED = 20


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
    those processors, by default the plan's. With `strict`, a plan that is missing or does not fit is an error.

    `model` may also be PyTorch's: an exported program, what `torch.onnx.export` returns, or a module with its
    `example_inputs`.

    Any number of threads may call it. As many calls run at once as there are cores for, and the rest wait.
    """

    _server: Server | None
    _last_plan: Plan | None
    _was_settled: bool
    _recorder: Recorder | None = None

    def __init__(
        self,
        model: ModelLike,
        plan: Plan | StrPath | None = None,
        threads: int | None = None,
        *,
        weights: StrPath | None = None,
        best_of: bool = False,
        cpus: CpuList | None = None,
        strict: bool = False,
        example_inputs: Any = None,
    ) -> None:
        loaded_model = LoadedModel(with_examples(model, example_inputs), plan, threads, weights, cpus, strict)
        if best_of:
            from autotune.session.best_of import BestOf  # it loads the tuner, which serving has no need of

            self._open(BestOf(loaded_model))
        else:
            self._open(ModelCode(loaded_model))
        self._prepare()
        self._recorder = Recorder.from_environment(loaded_model.model)
        if self._recorder:
            weakref.finalize(self, self._recorder.finish)

    @property
    def plan(self) -> Plan | None:
        """With `best_of`, the leading choices for each input size so far. Otherwise the plan that it was given."""
        return server.plan if (server := self._server) else self._last_plan

    @property
    def settled(self) -> bool:
        """False while `best_of` has layers that still take turns, at the input size that was run last."""
        return server.code.is_settled if (server := self._server) else self._was_settled

    def run(
        self, output_names: Iterable[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Any]:
        """The named outputs, or all of them for None. The first few runs may compile, and later ones take any size."""
        wanted = self._output_names if output_names is None else self._checked_names(output_names)
        if (server := self._server) is None:
            raise closed()
        feed = server.code.loaded_model.model.checked(input_feed)
        outputs = server.call(server.code.run, feed)
        if self._recorder:
            self._recorder.note(feed)
        return [outputs[name] for name in wanted]

    def get_inputs(self) -> list[NodeArg]:
        """Each has a `name`, a `type` such as "tensor(float)", and a `shape`."""
        return [NodeArg(port.name, port.type, list(port.shape)) for port in self._inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg(port.name, port.type, list(port.shape)) for port in self._outputs]

    def close(self) -> None:
        """Free the threads, the code, the weights and the model's file, once the runs in flight have ended.

        Dropping the last reference does the same.
        """
        if server := self._server:
            server.close()
            if self._recorder:
                self._recorder.finish()
            self._last_plan, self._was_settled, self._server = server.plan, server.code.is_settled, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise AutotuneError("a Session cannot be copied or sent to another process: make one there, or fork")

    def _checked_names(self, output_names: Iterable[str]) -> list[str]:
        if isinstance(output_names, str) or not isinstance(output_names, Iterable):
            raise AutotuneError(f"output_names must be a list of names or None, not a {type(output_names).__name__}")
        wanted = list(output_names)
        for name in wanted:
            if name not in self._output_names:
                known = listed(map(repr, self._output_names), _MOST_OUTPUTS_LISTED)
                raise AutotuneError(f"the model has no output {name!r}: it gives {known}")
        return wanted or self._output_names

    @classmethod
    def _of(cls, loaded_model: LoadedModel) -> Self:
        session = cls.__new__(cls)
        session._open(ModelCode(loaded_model))
        return session

    def _open(self, code: ModelCode) -> None:
        self._server = Server(code)
        self._inputs = code.loaded_model.model.inputs
        self._outputs = code.loaded_model.model.outputs
        self._output_names = [port.name for port in self._outputs]
        self._last_plan = code.loaded_model.plan
        self._was_settled = True

    def _prepare(self) -> None:
        """Compile for the size that the plan or the model tells of."""
        if server := self._server:
            for shapes in server.code.loaded_model.expected_shapes()[:1]:
                server.call(server.code.prepare, shapes)

    def _compile(self, input_feed: Mapping[str, Any]) -> None:
        """For the package's own timings, which leave compiling out."""
        if server := self._server:
            shapes = server.code.loaded_model.model.shapes_of(server.code.loaded_model.model.checked(input_feed))
            server.call(server.code.prepare, {name: shape for name, shape in shapes.items() if shape is not None})
