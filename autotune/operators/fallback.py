"""The long tail of operators, left to `onnx.reference`.

That package takes long to import, so it is loaded on first use. It applies the newest meaning of several operators at
every opset; each operator whose meaning has changed is implemented in this package instead.
"""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import helper

from autotune import bounds


@cache
def implements(op_type: str, opset: int) -> bool:
    from onnx.reference.op_run import RuntimeContextError
    from onnx.reference.ops import load_op

    try:
        load_op("", op_type, opset, evaluator_cls=_evaluator())
    except RuntimeContextError:  # A function whose body is built once the input types are known.
        return True
    except (NotImplementedError, RuntimeError, ValueError):
        return False
    return True


def kernel(node: onnx.NodeProto, opset: int) -> Callable[..., tuple[Any, ...]]:
    for attribute in node.attribute:
        # The reference lists the axes from this one on before it checks it.
        if attribute.name == "axis" and abs(attribute.i) > bounds.MAX_RANK:
            raise ValueError(f"axis {attribute.i} is out of range: the limit is {bounds.MAX_RANK} axes")
    inputs = [name and f"input{i}" for i, name in enumerate(node.input)]
    outputs = [name and f"output{i}" for i, name in enumerate(node.output)]
    alone = onnx.NodeProto(op_type=node.op_type, input=inputs, output=outputs, attribute=node.attribute)
    graph = helper.make_graph([alone], "node", _untyped(inputs), _untyped(outputs))
    evaluator = _evaluator()(graph, opsets={"": opset})
    schema = onnx.defs.get_schema(node.op_type, opset, "")

    def run(*values: Any) -> tuple[Any, ...]:
        # The reference makes no promise to leave its inputs alone, and lets NumPy promote some results.
        feeds = {name: copy.deepcopy(value) for name, value in zip(inputs, values, strict=True) if name}
        results = dict(zip(filter(None, outputs), evaluator.run(None, feeds), strict=True))
        types = {
            formal.type_str: value.dtype
            for formal, value in zip(schema.inputs, values, strict=False)
            if isinstance(value, np.ndarray)
        }
        for formal, name in zip(schema.outputs, outputs, strict=False):
            if name:
                results[name] = np.asarray(results[name], types.get(formal.type_str))
        return tuple(results.get(name) for name in outputs)

    return run


def _untyped(names: list[str]) -> list[onnx.ValueInfoProto]:
    return [helper.make_empty_tensor_value_info(name) for name in names if name]


def _evaluator() -> Any:
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator
