"""PyTorch's modules and programs as ONNX. PyTorch is imported only by a program that has given one of them."""

import re
import sys
import warnings
from collections.abc import Mapping
from typing import Any, Protocol

import onnx

from autotune.errors import AutotuneError, printable

_LONGEST_CAUSE = 300  # characters


class _Module(Protocol):
    training: bool


class _ExportedProgram(Protocol):
    @property
    def graph_signature(self) -> Any: ...


class _OnnxProgram(Protocol):
    @property
    def model_proto(self) -> onnx.ModelProto: ...


PyTorchModel = _Module | _ExportedProgram | _OnnxProgram  # as type checkers can tell them without PyTorch


def is_pytorch_model(model: object) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or isinstance(model, str | bytes | onnx.ModelProto):
        return False
    return isinstance(model, torch.nn.Module | torch.export.ExportedProgram | torch.onnx.ONNXProgram)


def with_examples(model: Any, example_inputs: Any) -> Any:
    """Return a module as ONNX, at the sizes of its example inputs. Any other model has none, and stays as it is."""
    if example_inputs is None:
        return model
    if not (is_pytorch_model(model) and hasattr(model, "forward")):
        raise AutotuneError("example_inputs are for a torch.nn.Module: leave them out")
    if any(part.training for part in model.modules()):
        raise AutotuneError("the module is in training mode, in which it gives other answers: call .eval() first")
    if isinstance(example_inputs, Mapping):
        proto = proto_of(exported(model, (), dict(example_inputs)))
    else:
        arguments = example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs]
        proto = proto_of(exported(model, tuple(arguments)))
    proto.graph.name = type(model).__name__
    return proto


def proto_of(program: Any) -> onnx.ModelProto:
    """Of an exported program, or of what `torch.onnx.export` returns."""
    import torch

    if isinstance(program, torch.nn.Module):
        raise AutotuneError("a torch.nn.Module needs example_inputs: give what its forward takes, as a tuple")
    if isinstance(program, torch.export.ExportedProgram):
        program = exported(program, ())
    if program.exported_program:
        _check_sizes_are_free(program.exported_program)
    proto: onnx.ModelProto = program.model_proto
    return proto


def assumptions(sizes: Any) -> list[Any]:
    """What PyTorch's record of symbolic sizes assumes of the inputs' sizes. An ONNX model checks none of it."""
    return [each.expr for each in (*sizes.guards, *sizes.deferred_runtime_asserts.get(None, ()))]


def _check_sizes_are_free(program: Any) -> None:
    """The exporter may turn a part of a free size into a constant, as the window of an adaptive pool."""
    examples = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    records = {example.fake_mode.shape_env for example in examples if hasattr(example, "fake_mode")} - {None}
    for assumed in (each for sizes in records for each in assumptions(sizes)):
        if assumed.is_Equality and not assumed.lhs.is_Symbol and assumed.rhs.is_Integer and assumed.rhs > 0:
            raise AutotuneError(
                f"the program has free sizes, but its ONNX form is right only where {assumed.lhs} is {assumed.rhs}: "
                "export it with fixed sizes, or use torch.compile"
            )


def exported(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any] | None = None, **options: Any) -> Any:
    """Call PyTorch's ONNX exporter, and raise its failures as ours."""
    import torch

    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of its own use of its own parts
            return torch.onnx.export(model, arguments, kwargs=keywords, dynamo=True, verbose=False, **options)
    except ModuleNotFoundError as error:
        raise AutotuneError(f"PyTorch needs {error.name} to export a model: install the extra named torch") from None
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        text = re.sub(r"\x1b\[[0-9;]*m", "", str(cause)).strip().partition("\n")[0][:_LONGEST_CAUSE]
        raise AutotuneError(f"PyTorch cannot export the model to ONNX: {printable(text)}") from error
