"""From nodes and their inputs' shapes to a graph: fold what is constant, compile what has a rule, and leave the rest
to NumPy or to a later region."""

import contextlib
import functools
import logging
import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from autotune.compiler import cuts, folding, types
from autotune.compiler.builder import Builder, Unsupported
from autotune.compiler.inference import output_slots, stand_in
from autotune.compiler.passes import fusion, narrowing, numerics, ordering, requantising, rewrites
from autotune.compiler.passes.patterns import Neighbours
from autotune.compiler.rules import RULES
from autotune.core.extents import NotConstant, constant, free_sizes_in
from autotune.errors import AutotuneError
from autotune.graph.model import Model
from autotune.graph.ops import Graph, NodeOutcome, NumpyOp, Region
from autotune.graph.shapes import check_shape
from autotune.graph.values import Constant, SizeArray, Slot, Value
from autotune.operators import budget, captured, cost, is_random, prepare
from autotune.operators.attributes import array_of, dense
from autotune.operators.control import Body
from autotune.operators.dispatch import failure, name_of, parse
from autotune.operators.node import Node
from autotune.operators.signatures import check_types
from autotune.system import limits

# Given a subgraph and the outer constants that it may read: a body that compiles itself when it is first run.
CompileBody = Callable[[onnx.GraphProto, Mapping[str, Constant]], Body]
_Scope = MutableMapping[str, Value]

_INVALID = AutotuneError, ArithmeticError, LookupError, MemoryError, TypeError, ValueError
_log = logging.getLogger(__name__)


def region_of(model: Model) -> Region:
    outputs = [port.name for port in model.outputs]
    return Region(model.opset, model.nodes, model.constants, outputs, model.stored_values, model.narrowings)


@limits.explaining_exhaustion("the model")
def lower_region(
    region: Region, inputs: Mapping[str, Slot | Constant | SizeArray], compile_body: CompileBody | None = None
) -> Graph:
    """With `compile_body`, heavy subgraphs are compiled too, and heavy work on unknown shapes is left as the `rest`.

    Raises `NotConstant` if some free axis has to be fixed.
    """
    slots = {name: value for name, value in inputs.items() if isinstance(value, Slot)}
    for name, slot in slots.items():
        check_shape(slot.shape or (), f"input {name!r}")
    scope: dict[str, Value] = {**region.constants, **inputs}
    lowering = _Lowering(region.opset, set(slots.values()), compile_body)
    builder = lowering.builder
    with np.errstate(all="ignore"), budget.loading(region.stored_values):
        later = lowering.walk(region.nodes, scope, region.outputs, may_wait=compile_body is not None)
        needed = dict.fromkeys(name for node in later for name in (*node.input, *captured(node)) if name in scope)
        handed_on = {name: scope[name] for name in needed if not isinstance(scope[name], Constant)}
        outputs = {}
        for name in (*(name for name in region.outputs if name in scope), *handed_on):
            builder.name, builder.op_type, builder.node = name, "Output", -1
            outputs[name] = builder.host(scope[name])
        ops = rewrites.cheapened(fusion.fuse(ordering.needed(builder.ops, outputs.values())))
        requantising.simplify(ops)
        numerics.mark_local_layers(ops, [outputs[name] for name in (outputs if region.is_body else handed_on)])
        ops = narrowing.narrowed(ops, region.narrowings)
    shapes = {name: slot.shape for name, slot in slots.items() if slot.shape is not None}
    graph = Graph(shapes, ordering.grouped(ops), slots, outputs, [], lowering.outcomes)
    places = {layer: place for place, layer in enumerate(graph.layers)}
    graph = replace(graph, chains=[tuple(places[conv] for conv in chain) for chain in Neighbours(graph.ops).chains()])
    if not later:
        return graph
    constants = {name: value for name in needed if isinstance(value := scope[name], Constant)}
    rest = replace(region, nodes=later, constants=constants, outputs=[n for n in region.outputs if n not in scope])
    rest_inputs = {
        name: value if isinstance(value, SizeArray) else Slot(name, value.dtype, value.shape)
        for name, value in handed_on.items()
    }
    return replace(graph, rest=rest, rest_inputs=rest_inputs)


class _Lowering:
    def __init__(self, opset: int, inputs: set[Slot], compile_body: CompileBody | None) -> None:
        self.builder = Builder()
        self.outcomes: list[NodeOutcome] = []
        self._opset = opset
        self._inputs = inputs
        self._compile_body = compile_body

    def walk(
        self, nodes: Sequence[onnx.NodeProto], scope: _Scope, results: Iterable[str], may_wait: bool = False
    ) -> list[onnx.NodeProto]:
        """Add the nodes' outputs to `scope`. Gives the nodes that wait for a later region, whose outputs it lacks."""
        reads = [[*node.input, *captured(node)] for node in nodes]
        wanted = {*results, *(name for names in reads for name in names)} - {""}
        worth_waiting = cuts.leading_to_heavy(nodes) if may_wait else set()
        later: list[onnx.NodeProto] = []
        pending: set[str] = set()
        for place, (node, names) in enumerate(zip(nodes, reads, strict=True)):
            if not pending.isdisjoint(names) or (place in worth_waiting and self._lacks_a_size(node, scope)):
                self._note(node, "later", "it follows a shape that depends on the data")
                later.append(node)
                pending.update(filter(None, node.output))
                continue
            count = max((index + 1 for index, name in enumerate(node.output) if name in wanted), default=0)
            try:
                values = self._node(node, [scope[name] if name else None for name in names], count, scope)
                if len(values) < count:
                    raise ValueError(f"it names {count} outputs, but yields {len(values)}")
                for value in values:
                    check_shape(value.shape or (), "its output")
            except _INVALID as error:
                raise (error if str(error).startswith("node ") else failure(node, error)) from None
            scope.update((name, value) for name, value in zip(node.output, values, strict=False) if name)
        return later

    def _lacks_a_size(self, node: onnx.NodeProto, scope: _Scope) -> bool:
        """Whether this region computes a shape or a size that the node needs."""
        for number, name in enumerate(node.input):
            value = scope[name] if name else None
            is_size = number in cuts.SIZE_INPUTS.get(node.op_type, ())
            if isinstance(value, Slot) and value not in self._inputs and (value.shape is None or is_size):
                return True
        return False

    def _note(self, node: onnx.NodeProto, way: str, reason: str = "") -> None:
        self.outcomes.append(NodeOutcome(name_of(node), node.op_type, way, reason))  # type: ignore[arg-type]

    def _node(self, node: onnx.NodeProto, inputs: list[Value | None], count: int, scope: _Scope) -> Sequence[Value]:
        """At least the first `count` outputs."""
        builder, own = self.builder, inputs[: len(node.input)]
        builder.name, builder.op_type, builder.node = name_of(node), node.op_type, len(self.outcomes)
        check_types(node.op_type, self._opset, tuple(None if value is None else value.dtype for value in own))
        first = inputs[0] if inputs else None
        if first is not None and node.op_type == "Identity":
            self._note(node, "view")
            return [first]
        if isinstance(first, Constant) and node.op_type == "If":
            self._note(node, "constant")
            branch = "then_branch" if first.load().item() else "else_branch"
            return self._branch(parse(node, self._opset)[branch], scope)
        if node.op_type == "CastLike" and (like := inputs[-1]) is not None and like.dtype is not None:
            inputs = [*inputs[:-1], Constant.of(np.empty(0, like.dtype))]
        if results := self._folded(node, inputs, count):
            self._note(node, "sizes" if isinstance(results[0], SizeArray) else "constant")
            return results
        parsed, before = parse(node, self._opset), len(builder.ops)
        try:
            refs = self._compiled(parsed, inputs, count)
        except Unsupported as refusal:
            return self._in_numpy(node, parsed, inputs, str(refusal))
        self._note(node, "native" if len(builder.ops) > before else "view", builder.remarks.get(builder.node, ""))
        return refs

    def _folded(self, node: onnx.NodeProto, inputs: Sequence[Value | None], count: int) -> Sequence[Value] | None:
        """The outputs, if they follow from constants and shapes alone."""
        if node.op_type in ("Shape", "Size") and inputs and inputs[0] is not None and inputs[0].shape is not None:
            parsed, shape = parse(node, self._opset), inputs[0].shape
            items = shape[parsed.get("start") : parsed.get("end")] if node.op_type == "Shape" else math.prod(shape)
            return [folding.size_array(items, np.dtype(np.int64))]
        if any(isinstance(value, SizeArray) for value in inputs):
            return folding.folded(node, parse(node, self._opset), inputs)
        if all(value is None or isinstance(value, Constant) for value in inputs) and not is_random(node):
            lazily = folding.LAZY.get(node.op_type)
            if lazily and (result := lazily(parse(node, self._opset), inputs)):
                return [result]
            with contextlib.suppress(budget.Postponed):
                arrays = [value.load() if isinstance(value, Constant) else None for value in inputs]
                results = prepare(node, self._opset)(arrays)[: max(count, 1)]
                if all(isinstance(result, np.ndarray) for result in results):
                    return [Constant.of(result) for result in results]
        return None

    def _compiled(self, node: Node, inputs: Sequence[Value | None], count: int) -> Sequence[Value]:
        """Raises `Unsupported` if NumPy must run the node."""
        if node.op_type not in RULES:
            raise Unsupported("this operator is not compiled")
        if all(value is None or isinstance(value, Constant) for value in inputs):
            raise Unsupported("it is random, or gives no tensor")
        if node.op_type in cost.TABULATED:
            cost.admit_compiled(node, list(map(stand_in, inputs)))
        try:
            try:
                compiled = RULES[node.op_type](self.builder, node, *types.rule_inputs(self.builder, node, inputs))
            except (AutotuneError, TypeError, ValueError):
                # Either it is invalid, which a fixed size will show, or the rule misjudged a free size.
                for size in free_sizes_in(tuple(value.shape for value in inputs if value is not None)):
                    constant(size)
                raise
        except NotConstant as error:
            if node.op_type in cuts.HEAVY or error.is_certain or error.has_guesses:
                raise
            raise Unsupported("this form of it needs a fixed size") from None
        refs = compiled if isinstance(compiled, Sequence) else [compiled]
        if len(refs) < max(count, 1):
            raise Unsupported(f"only {len(refs)} of its outputs can be compiled")
        return [types.rule_output(node, inputs, ref) for ref in refs]

    def _in_numpy(self, node: onnx.NodeProto, parsed: Node, inputs: list[Value | None], reason: str) -> Sequence[Slot]:
        outputs, make_body = output_slots(node, parsed, inputs[: len(node.input)]), None
        if self._compile_body and cuts.has_heavy_body(node):
            outer = dict(zip(captured(node), inputs[len(node.input) :], strict=True))
            constants = {name: value for name, value in outer.items() if isinstance(value, Constant)}
            inputs = [*inputs[: len(node.input)], *(None if name in constants else outer[name] for name in outer)]
            make_body = functools.partial(_body, self._compile_body, constants)
        held = tuple(None if value is None else self.builder.host(value) for value in inputs)
        self._note(node, "bodies" if make_body else "numpy", "" if make_body else reason)
        _log.debug("node %r (%s) runs in NumPy: %s", name_of(node), node.op_type, reason)
        return self.builder.add(
            NumpyOp, operator=prepare(node, self._opset, make_body), inputs=held, outputs=outputs
        ).outputs

    def _branch(self, body: onnx.GraphProto, outer: _Scope) -> list[Value]:
        own: dict[str, Value] = {tensor.name: Constant.of(array_of(tensor)) for tensor in body.initializer}
        own |= {sparse.values.name: Constant.of(dense(sparse)) for sparse in body.sparse_initializer}
        scope, names = ChainMap(own, outer), [output.name for output in body.output]
        self.walk(body.node, scope, names)
        return [scope[name] for name in names]


def _body(compile_body: CompileBody, constants: Mapping[str, Constant], graph: onnx.GraphProto) -> Body:
    return compile_body(graph, constants)
