"""From a node to the function that evaluates it."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import onnx

from autotune.errors import AutotuneError, TooLargeError, printable
from autotune.operators import control, cost, fallback
from autotune.operators.attributes import attributes
from autotune.operators.budget import Postponed
from autotune.operators.library import (
    convolution,
    detection,
    elementwise,
    indexing,
    normalization,
    quantisation,
    random,
    recurrent,
    reductions,
    sampling,
    sequences,
    shapes,
    spectra,
    text,
)
from autotune.operators.node import Node, NumpyFunction, Operator
from autotune.operators.scopes import captured, subgraphs
from autotune.operators.signatures import check_settings, schema_opset
from autotune.system import limits

_KERNELS: dict[str, NumpyFunction] = {
    **convolution.KERNELS,
    **detection.KERNELS,
    **elementwise.KERNELS,
    **indexing.KERNELS,
    **normalization.KERNELS,
    **quantisation.KERNELS,
    **random.KERNELS,
    **recurrent.KERNELS,
    **reductions.KERNELS,
    **sampling.KERNELS,
    **sequences.KERNELS,
    **shapes.KERNELS,
    **spectra.KERNELS,
    **text.KERNELS,
}

OWN = frozenset(_KERNELS) | frozenset(control.KERNELS)


def is_supported(op_type: str, opset: int) -> bool:
    """Whether `prepare` takes this operator of the standard domain."""
    if not 1 <= opset <= onnx.defs.onnx_opset_version() or not onnx.defs.has(op_type, schema_opset(op_type, opset), ""):
        return False
    return op_type in OWN or fallback.implements(op_type, opset)


def is_random(node: onnx.NodeProto) -> bool:
    """Whether two runs on the same inputs may differ. A Dropout counts if it has a `training_mode` input at all."""
    if node.op_type == "Dropout":
        return len(node.input) > 2 and bool(node.input[2])
    return node.op_type in random.KERNELS or any(is_random(inner) for body in subgraphs(node) for inner in body.node)


def prepare(node: onnx.NodeProto, opset: int, make_body: control.MakeBody | None = None) -> Operator:
    """A function from the values of `node.input` and then `captured(node)` to those of `node.output`.

    It never writes to its inputs, but its outputs may be views of them, or read-only. Subgraphs run in NumPy, unless
    `make_body` is given.
    """
    outputs = len(node.output)
    try:
        parsed = parse(node, opset)
        kernel = _kernel(node, parsed, make_body)
    except Exception as error:
        raise failure(node, error) from error
    named = max((i + 1 for i, output in enumerate(node.output) if output), default=0)

    @np.errstate(all="ignore")
    def run(inputs: Sequence[Any]) -> Sequence[Any]:
        try:
            cost.admit(parsed, inputs)
            result = kernel(*inputs)
            values = result[:outputs] if isinstance(result, tuple) else (result,)
            if len(values) < named:
                raise ValueError(f"it names {named} outputs, but yields {len(values)}")
            for value in values:
                if isinstance(value, np.ndarray) and (value.ndim > limits.MAX_RANK or not value.size):
                    limits.check_shape(value.shape, "its output")
        except Postponed:
            raise
        except Exception as error:
            raise failure(node, error) from error
        return [np.asarray(v) if isinstance(v, np.generic) else v for v in values] + [None] * (outputs - len(values))

    return run


def parse(node: onnx.NodeProto, opset: int) -> Node:
    """The node checked against its schema, with its opset's defaults. Raises ValueError."""
    if node.domain not in ("", "ai.onnx"):
        raise ValueError(f"the domain {node.domain!r} is not supported: export with standard operators only")
    if not is_supported(node.op_type, opset):
        raise ValueError(f"this operator is not supported at opset {opset}")
    schema = _schema(node.op_type, opset)
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise ValueError(f"it cannot have {len(node.input)} inputs at opset {opset}")
    if len(node.output) > schema.max_output:
        raise ValueError(f"it cannot have {len(node.output)} outputs at opset {opset}")
    ports = schema.inputs
    for index, name in enumerate(node.input):
        formal = ports[min(index, len(ports) - 1)]
        if not name and formal.option != onnx.defs.OpSchema.FormalParameterOption.Optional:
            raise ValueError(f"its input {formal.name} is required")
    # To skip an attribute from another opset, or to misread one, would change the answer in silence.
    formals: dict[str, Any] = schema.attributes
    for attribute in node.attribute:
        if attribute.name not in formals:
            if not str(attribute.name).startswith("__"):  # ONNX reserves these for tools' own notes.
                raise ValueError(f"it has no attribute {attribute.name} at opset {opset}")
        elif attribute.type != int(kind := formals[attribute.name].type):
            raise ValueError(f"its attribute {attribute.name} must be of type {kind.name}")
    given = attributes(node)
    if missing := [name for name, formal in formals.items() if formal.required and name not in given]:
        raise ValueError(f"its attribute {missing[0]} is required")
    check_settings(node, opset, given)
    return Node(
        node.op_type, schema_opset(node.op_type, opset), _defaults(node.op_type, opset) | given, len(node.output)
    )


def evaluate(node: Node, *inputs: Any) -> Any:
    """The bare result of an operator that is implemented here and has no subgraph."""
    return _KERNELS[node.op_type](node, *inputs)


def _kernel(node: onnx.NodeProto, parsed: Node, make_body: control.MakeBody | None) -> Callable[..., Any]:
    opset = parsed.opset
    if node.op_type in _KERNELS:
        return partial(_KERNELS[node.op_type], parsed)
    if node.op_type not in control.KERNELS:
        return fallback.kernel(node, opset)
    in_numpy = partial(control.NumpyBody, prepare=partial(prepare, opset=opset))
    return control.kernel(parsed, len(node.input), captured(node), make_body or in_numpy)


@cache
def _schema(op_type: str, opset: int) -> onnx.defs.OpSchema:
    return onnx.defs.get_schema(op_type, schema_opset(op_type, opset), "")


@cache
def _defaults(op_type: str, opset: int) -> dict[str, Any]:
    values = (formal.default_value for formal in _schema(op_type, opset).attributes.values())
    return attributes(onnx.NodeProto(attribute=[value for value in values if value.name]))


def name_of(node: onnx.NodeProto) -> str:
    """A nameless node goes by its first output."""
    return str(node.name or next(filter(None, node.output), ""))


def failure(node: onnx.NodeProto, error: Exception) -> AutotuneError:
    label = f"node {name_of(node)!r} ({node.op_type})"
    if isinstance(error, MemoryError):
        cause = error if isinstance(error, AutotuneError) else limits.out_of_memory("it")
        return TooLargeError(printable(f"{label}: {cause}"))
    plain = isinstance(error, AutotuneError | ValueError | IndexError) and str(error)
    return AutotuneError(printable(f"{label}: {plain or f'{type(error).__name__}: {error}'}"))
