"""`autotune.InferenceSession`, which stands in for ONNX Runtime's."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from autotune.adapter import options
from autotune.adapter.description import ModelDescription, ModelMetadata
from autotune.adapter.options import CPU_PROVIDER, Providers, SessionOptions
from autotune.errors import AutotuneError
from autotune.graph.model import ModelLike, load_model
from autotune.graph.ports import Port
from autotune.session.found_plans import own_plan
from autotune.session.session import NodeArg, Session

options.watch_onnxruntime()


class InferenceSession:
    """A Session behind ONNX Runtime's constructor and methods.

    `onnxruntime.InferenceSession = autotune.InferenceSession` switches the libraries that are imported after it.
    The threads are `sess_options.intra_op_num_threads`, and the plan is the model's own in the folder that
    `AUTOTUNE_PLANS` names, if it has one. The model runs on the CPU, whatever the providers are.
    """

    def __init__(
        self,
        path_or_bytes: ModelLike,
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        # Subclasses read these three by ONNX Runtime's names. The others are mangled, to keep clear of theirs.
        self._sess_options = SessionOptions() if sess_options is None else sess_options
        self._providers = [CPU_PROVIDER]
        self._provider_options: dict[str, dict[str, str]] = {CPU_PROVIDER: {}}
        threads = options.threads_of(self._sess_options)
        options.watch_onnxruntime()  # the program may have imported it after this module
        options.check_session_options(self._sess_options)
        options.check_providers(providers)
        model = load_model(path_or_bytes)
        self.__description = ModelDescription(model)
        self.__session = Session(model, own_plan(model, threads), threads)  # type: ignore[arg-type]

    def run(
        self, output_names: Iterable[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Any]:
        """The named outputs, or all of them for None. An input is an array, a list or an OrtValue."""
        if isinstance(input_feed, Mapping):
            input_feed = {name: _unwrapped(value) for name, value in input_feed.items()}
        if run_options is None:
            return self.__session.run(output_names, input_feed)
        options.check_run_options(run_options)
        outputs = self.__session.run(output_names, input_feed)
        options.check_run_options(run_options)  # another thread may have set `terminate` meanwhile
        return outputs

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: object = None,
    ) -> None:
        """Run in a new thread, which then calls `callback(outputs, user_data, error)`. `error` is empty on success."""
        feed = dict(input_feed)  # the caller may go on to refill its own

        def work() -> None:
            try:
                outputs = self.run(output_names, feed, run_options)
            except Exception as error:
                callback([], user_data, str(error) or repr(error))
            else:
                callback(outputs, user_data, "")

        threading.Thread(target=work, name="autotune-run-async").start()

    def get_inputs(self) -> list[NodeArg]:
        return self.__session.get_inputs()

    def get_outputs(self) -> list[NodeArg]:
        """Their shapes are inferred, on the first call."""
        return _node_args(self.__description.outputs())

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a constant to fall back on."""
        return _node_args(self.__description.overridable_initializers())

    def get_modelmeta(self) -> ModelMetadata:
        return self.__description.metadata()

    def get_session_options(self) -> Any:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[dict[Any, Any]] | None = None
    ) -> None:
        """Check the providers as the constructor does. The model stays on the CPU."""
        options.check_providers(providers)

    def io_binding(self) -> NoReturn:
        raise AutotuneError("io_binding is not supported: call run, which takes arrays and OrtValues")

    def run_with_ort_values(
        self, output_names: Iterable[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: object = None
    ) -> NoReturn:
        raise AutotuneError("run_with_ort_values is not supported: call run, which takes OrtValues and gives arrays")


def _unwrapped(value: Any) -> Any:
    """The array in an OrtValue. Any other value is left as it is."""
    return value.numpy() if hasattr(value, "is_tensor") and value.is_tensor() else value


def _node_args(ports: Iterable[Port]) -> list[NodeArg]:
    return [NodeArg(port.name, port.type, list(port.shape)) for port in ports]
