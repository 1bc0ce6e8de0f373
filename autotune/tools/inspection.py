"""`autotune inspect`: how a Session runs each node of a model, and why."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import onnx

from autotune.compiler.executable import Executable
from autotune.compiler.op_info import op_info
from autotune.compiler.rules import movement
from autotune.compiler.scheduling import Convolution
from autotune.core.extents import is_fixed
from autotune.core.rows import Row
from autotune.graph.ops import CopyIn, CopyOut, NodeOutcome, Op, ReadSizes
from autotune.graph.sample_inputs import Feed
from autotune.jit.function import Routine
from autotune.operators.control import KERNELS as CONTROL_OPERATORS
from autotune.operators.dispatch import name_of
from autotune.runtime.regions import Variant
from autotune.session.loaded_model import LoadedModel
from autotune.session.model_code import ModelCode
from autotune.system.affinity import pinned

COLUMNS = "region", "node", "op_type", "runs_as", "layer", "algorithm", "dtype", "reason"
Treatment = Literal["compiled", "fused", "constant", "view", "removed", "control", "numpy"]

_MAKES_VIEWS = movement.RULES.keys() - {"Pad"}
# The outcomes of lowering that leave no operation which the later passes could change.
_SETTLED: dict[str, tuple[Treatment, str]] = {
    "constant": ("constant", "it follows from constants and fixed sizes"),
    "sizes": ("constant", "it follows from the input's size, and is worked out once for each size"),
    "view": ("view", "it reads the same memory in another way"),
}


@dataclass(frozen=True)
class InspectedNode:
    region: int
    name: str
    op_type: str
    treatment: Treatment
    reason: str = ""
    layer: str | None = None  # whose kernels do its work, as a profile names it
    algorithm: str | None = None
    dtype: str | None = None  # of the layer's weights
    kernels: tuple[Routine, ...] = ()

    @property
    def row(self) -> Row:
        cells = self.region, self.name, self.op_type, self.treatment, self.layer, self.algorithm, self.dtype
        return dict(zip(COLUMNS, (*cells, self.reason or None), strict=True))


class InspectedRegion(NamedTuple):
    number: int
    origin: str  # which part of the model it is
    inputs: dict[str, str]  # the shapes that its code takes, with "?" for a free axis


@dataclass(frozen=True)
class Inspection:
    nodes: list[InspectedNode]
    regions: list[InspectedRegion]
    idle_bodies: list[str]  # the subgraphs that these inputs never reached, and that are compiled once some do


class _Subgraph(NamedTuple):
    owner: str
    label: str
    nodes: frozenset[tuple[str, str]]  # each one's name and operator


def inspect(loaded_model: LoadedModel, feed: Feed) -> Inspection:
    """Run a checked feed as a new Session would, and describe the code that gave the outputs."""
    variants = _variants_run(loaded_model, feed)
    outcomes = [outcome for variant in variants for outcome in variant.executable.graph.outcomes]
    owners = {outcome.name for outcome in outcomes if outcome.way == "bodies"}
    bodies = [body for body in _subgraphs(loaded_model.model.nodes) if body.owner in owners]
    nodes: list[InspectedNode] = []
    regions = []
    for number, variant in enumerate(variants, 1):
        nodes += _nodes(number, variant.executable)
        shapes = {name: _shape_text(shape) for name, shape in variant.executable.graph.shapes.items()}
        regions.append(InspectedRegion(number, _origin(variant, variants, bodies), shapes))
    idle = [body.label for body in bodies if body.nodes and not any(_is_of(each, body) for each in variants)]
    return Inspection(nodes, regions, idle)


def _variants_run(loaded_model: LoadedModel, feed: Feed) -> list[Variant]:
    """Each once, in the order in which they first began."""
    variants: dict[Variant, None] = {}

    def watch(variant: Variant, inputs: Mapping[str, Any]) -> None:
        if inputs is feed:  # a run that gives a NaN starts again, with other algorithms
            variants.clear()
        variants[variant] = None

    code = ModelCode(loaded_model)
    with pinned(loaded_model.cpus), closing(code.workspace()) as workspace:
        for shapes in loaded_model.expected_shapes()[:1]:
            code.prepare(shapes, workspace)
        workspace.watch = watch
        code.run(feed, workspace)
    return list(variants)


def _subgraphs(nodes: Sequence[onnx.NodeProto]) -> Iterator[_Subgraph]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                inner = frozenset((name_of(each), each.op_type) for each in attribute.g.node)
                yield _Subgraph(name_of(node), f"the {attribute.name} of {name_of(node)!r}", inner)
                yield from _subgraphs(attribute.g.node)


def _is_of(variant: Variant, body: _Subgraph) -> bool:
    """Whether the variant has all of the body's nodes. It may have more, from a branch that was inlined."""
    return body.nodes <= {(outcome.name, outcome.op_type) for outcome in variant.executable.graph.outcomes}


def _origin(variant: Variant, variants: Sequence[Variant], bodies: Sequence[_Subgraph]) -> str:
    if variant is variants[0]:
        return "the model"
    for number, earlier in enumerate(variants, 1):
        if earlier.rest and variant in earlier.rest.variants:
            return f"what waits for shapes that region {number} computes"
    return " or ".join(body.label for body in bodies if body.nodes and _is_of(variant, body)) or "a subgraph"


def _shape_text(shape: Sequence[int]) -> str:
    return "x".join(str(extent) if is_fixed(extent) else "?" for extent in shape) or "scalar"


def _nodes(region: int, executable: Executable) -> Iterator[InspectedNode]:
    """Those that wait for a later region are listed with that one."""
    lowered = _by_node(executable.graph.ops)
    running = _by_node(executable.memory_plan.ops)
    # Lowering counts a view of a NumPy array as native, since it has to bring that array in.
    importing = {node for op in executable.graph.ops if isinstance(op, CopyIn) for node in op.nodes}
    for place, outcome in enumerate(executable.graph.outcomes):
        if outcome.way == "later":
            continue
        if outcome.way == "native" and place in running:
            yield _compiled(region, outcome, place, running[place], executable)
            continue
        is_needed = place in lowered or (place in importing and outcome.op_type in _MAKES_VIEWS)
        yield InspectedNode(region, outcome.name, outcome.op_type, *_without_kernel(outcome, is_needed))


def _by_node(ops: Sequence[Op]) -> dict[int, list[Op]]:
    """The operations that do each node's work. Passing values to and from NumPy is no node's work."""
    found = defaultdict(list)
    for op in ops:
        if not isinstance(op, CopyIn | CopyOut | ReadSizes):
            for node in dict.fromkeys(op.nodes):
                found[node].append(op)
    return dict(found)


def _without_kernel(outcome: NodeOutcome, is_needed: bool) -> tuple[Treatment, str]:
    if outcome.way == "constant" and outcome.op_type == "If":
        return "constant", "its condition is constant, so one branch takes its place"
    if outcome.way in _SETTLED:
        return _SETTLED[outcome.way]
    if not is_needed and outcome.op_type == "Pad":
        return "removed", "no operation reads its result, since a convolution pads its own input"
    if not is_needed and outcome.op_type in ("QuantizeLinear", "DequantizeLinear"):
        return "removed", "the operations after it read the integers that are already there"
    if not is_needed:
        return "removed", "the operations after it do without its result"
    if outcome.way == "native":
        return "view", "its inputs already lie where its result belongs"
    if outcome.way == "bodies":
        return "control", "Python steers it, and each body that runs is compiled as a region"
    if outcome.op_type in CONTROL_OPERATORS:
        return "numpy", "its bodies have no convolution, matrix product or pool, so NumPy runs them too"
    return "numpy", outcome.reason


def _compiled(
    region: int, outcome: NodeOutcome, place: int, ops: Sequence[Op], executable: Executable
) -> InspectedNode:
    """An operation is named after its first node, and the others are fused into it."""
    work = [op for op in ops if op.op_type != "Reorder"] or ops
    own = [op for op in work if op.nodes[0] == place]
    layer = (own or work)[0]
    convolutions = [op for op in own or work if isinstance(op, Convolution)]
    return InspectedNode(
        region,
        outcome.name,
        outcome.op_type,
        "compiled" if own else "fused",
        outcome.reason or ("" if own else _why_fused(layer, place)),
        op_info(layer, executable).name,
        ", ".join(dict.fromkeys(op.config.algorithm for op in convolutions)) or None,
        ", ".join(dict.fromkeys(op.problem.dtype.name for op in convolutions)) or None,
        tuple(step.kernel for op in ops for step in executable.native[op]),
    )


def _why_fused(layer: Op, place: int) -> str:
    if not isinstance(layer, Convolution):
        return "elementwise operators become one expression"
    if any(member.nodes[0] == place for member in layer.members):
        return "a depthwise convolution runs with its neighbours"
    if any(place in member.nodes for member in layer.members):
        return "it is applied before the layer stores its results"
    return "the layer applies it to each block that it reads or writes"
