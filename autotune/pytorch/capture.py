"""What `torch.compile` has captured, as an ONNX model whose inputs are the graph's tensors and its weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from autotune.errors import AutotuneError
from autotune.graph.from_pytorch import assumptions, exported
from autotune.graph.model import Model, load_model

_TYPES = {torch.float32, torch.float16, torch.float64, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool}


class Unsuitable(AutotuneError):
    """The graph must run in PyTorch. The message continues "as"."""


class CapturedGraph:
    """Sorts a graph's arguments, by their places, into `weights`, other `tensors`, `sizes` and `numbers`.

    The sizes follow from the tensors' shapes. The numbers are Python's floats, which PyTorch has wrapped in tensors.
    Each tensor passes with its axes in the order in which they lie in memory, so none has to be copied.
    """

    def __init__(self, graph_module: Any) -> None:
        self.module = graph_module
        nodes = graph_module.graph.find_nodes(op="placeholder")
        examples = [node.meta["example_value"] for node in nodes]
        [output] = graph_module.graph.find_nodes(op="output")
        results = [node.meta["example_value"] for node in output.args[0]]
        _check_suitable(examples, results)
        self.numbers = [place for place, node in enumerate(nodes) if _is_number(node)]
        tensors = [place for place, each in enumerate(examples) if torch.is_tensor(each) and place not in self.numbers]
        self.weights = [place for place in tensors if _is_weight(nodes[place])]
        self.tensors = [place for place in tensors if place not in self.weights]
        self.orders = {place: _memory_order(examples[place]) for place in self.tensors}
        self.result_orders = [_memory_order(each) if torch.is_tensor(each) else None for each in results]
        self.sizes = {
            place: self._axis_of(size, examples) for place, size in enumerate(examples) if not torch.is_tensor(size)
        }
        self._free = {
            place: [isinstance(examples[place].shape[axis], torch.SymInt) for axis in order]
            for place, order in self.orders.items()
        }
        if not self.tensors or not any(examples[place].dim() > 1 for place in self.weights):
            raise Unsuitable("it has no convolution or product of an input with weights")
        if any(node.target is torch._assert_async for node in graph_module.graph.nodes):
            raise Unsuitable("it asserts something of its values, which ONNX cannot")
        if sum(node.target is torch._C._set_grad_enabled for node in graph_module.graph.nodes) % 2:
            raise Unsuitable("it leaves gradients switched on or off")

    def feeds(self, arguments: Sequence[Any]) -> list[Any]:
        return [arguments[place].permute(order) for place, order in self.orders.items()]

    def values(self, arguments: Sequence[Any]) -> tuple[float, ...]:
        """Those of its numbers, which an export holds as constants."""
        return tuple(arguments[place].item() for place in self.numbers)

    def export(self, arguments: Sequence[Any]) -> "Export":
        feeds = [feed.detach().contiguous() for feed in self.feeds(arguments)]
        inputs = (*feeds, *(arguments[place].detach() for place in self.weights))
        free = [
            {axis: torch.export.Dim.AUTO for axis, is_free in enumerate(each) if is_free}
            for each in self._free.values()
        ]
        shapes = (*free, *[None] * len(self.weights))
        names = [f"input{number}" for number in range(len(inputs))]
        values = self.values(arguments)
        program = exported(_Positional(self, values).eval(), inputs, dynamic_shapes=(shapes,), input_names=names)
        _check_pure(program.exported_program)
        examples = [node.meta["val"] for node in program.exported_program.graph.find_nodes(op="placeholder")]
        return Export(load_model(program.model_proto), names, examples[-len(inputs) :][: len(feeds)], values)

    def _axis_of(self, size: Any, examples: Sequence[Any]) -> tuple[int, int]:
        """The place of a tensor that has this size, and its axis."""
        for place in self.tensors:
            for axis, extent in enumerate(examples[place].shape):
                if isinstance(size, torch.SymInt) and str(extent) == str(size):
                    return place, axis
        raise Unsuitable("it takes a changing number that is not the size of an input")


@dataclass(frozen=True)
class Export:
    """`names` are those of the model's inputs: the feeds, and then the weights."""

    model: Model
    names: Sequence[str]
    examples: Sequence[Any]  # the feeds as the exporter traced them
    values: tuple[float, ...]

    def takes(self, feeds: Sequence[Any]) -> bool:
        """Whether these sizes meet all that the exporter assumed of them, which the ONNX model does not check."""
        for example, feed in zip(self.examples, feeds, strict=True):
            if any(
                isinstance(ours, int) and ours != theirs for ours, theirs in zip(example.shape, feed.shape, strict=True)
            ):
                return False
        sizes = example.fake_mode.shape_env
        stand_ins = [torch.empty(feed.shape, dtype=feed.dtype, device="meta") for feed in feeds]
        values = sizes.bind_symbols(list(self.examples), stand_ins)
        assumed = (each.subs(values) for each in assumptions(sizes))
        return bool(sizes.evaluate_guards_for_args(list(self.examples), stand_ins)) and all(
            each.is_Boolean and bool(each) for each in assumed
        )


class _Positional(torch.nn.Module):  # type: ignore[misc]
    """The graph as a module that takes only tensors, and gives only tensors."""

    def __init__(self, captured: CapturedGraph, values: Sequence[float]) -> None:
        super().__init__()
        self.captured = captured
        self.numbers = {place: np.array(value) for place, value in zip(captured.numbers, values, strict=True)}

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        captured = self.captured
        given: dict[int, Any] = dict(zip([*captured.tensors, *captured.weights], inputs, strict=True))
        given |= self.numbers
        for place, order in captured.orders.items():
            given[place] = given[place].permute(inverse(order))
        given |= {place: given[owner].size(axis) for place, (owner, axis) in captured.sizes.items()}
        results = captured.module.forward(*(given[place] for place in sorted(given)))
        return tuple(
            torch.scalar_tensor(result, dtype=torch.int64) if order is None else result.permute(order)
            for result, order in zip(results, captured.result_orders, strict=True)
        )


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _memory_order(example: Any) -> list[int]:
    """A tensor's axes from the outermost, in their usual order unless it lies otherwise."""
    axes = list(range(example.dim()))
    strides, shape = ([optimization_hint(each) for each in sizes] for sizes in (example.stride(), example.shape))
    moving = [strides[axis] for axis in axes if shape[axis] != 1]
    return axes if moving == sorted(moving, reverse=True) else sorted(axes, key=lambda axis: -strides[axis])


def _is_number(node: Any) -> bool:
    return bool(node.users) and all(user.op == "call_method" and user.target == "item" for user in node.users)


def _is_weight(node: Any) -> bool:
    """Whether it is a module's parameter or buffer."""
    example = node.meta["example_value"]
    is_marked = "_dynamo_static_input_type" in node.meta.get("tensor_dict", {})
    is_held = is_marked or isinstance(example, torch.nn.Parameter)
    return is_held and not any(isinstance(extent, torch.SymInt) for extent in example.shape)


def _check_suitable(examples: Sequence[Any], results: Sequence[Any]) -> None:
    if torch.is_autocast_enabled("cpu"):
        raise Unsuitable("it runs under autocast")
    if not all(torch.is_tensor(each) or isinstance(each, torch.SymInt) for each in (*examples, *results)):
        raise Unsuitable("it takes or gives something that is neither a tensor nor a size")
    inputs, outputs = ([each for each in values if torch.is_tensor(each)] for values in (examples, results))
    if any(each.requires_grad for each in outputs):
        raise Unsuitable("its results need gradients: call it under torch.no_grad() or torch.inference_mode()")
    for each in *inputs, *outputs:
        if each.device.type != "cpu" or each.layout != torch.strided or each.dtype not in _TYPES:
            raise Unsuitable(f"it has a tensor of {each.dtype} on {each.device}")
    storages = [each.untyped_storage() for each in outputs]
    shared = {id(storage) for storage in storages}
    if len(shared) < len(storages) or not shared.isdisjoint(id(each.untyped_storage()) for each in inputs):
        raise Unsuitable("one of its results is a view of an input or of another result")


def _check_pure(program: Any) -> None:
    signature = program.graph_signature
    if signature.user_inputs_to_mutate or signature.buffers_to_mutate:
        raise Unsuitable("it changes an input or a buffer in place, as a module in training mode does")
    if any(torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in _operations(program)):
        raise Unsuitable("it draws random numbers")


def _operations(program: Any) -> list[Any]:
    """Without attention, which is marked as random because it can have dropout."""
    nodes = (node for node in program.graph.nodes if node.op == "call_function")
    return [node for node in nodes if "scaled_dot_product" not in str(node.target) or _has_dropout(node)]


def _has_dropout(attention: Any) -> bool:
    return any(isinstance(value, float) and value > 0 for value in (*attention.args, attention.kwargs.get("dropout_p")))
