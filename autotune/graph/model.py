"""An ONNX model, read and checked, before any input shape is known."""

import functools
import heapq
import logging
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import onnx
import xxhash
from google.protobuf.message import DecodeError, EncodeError

from autotune.core.listing import listed
from autotune.core.precision import Narrowings
from autotune.errors import AutotuneError, NewerFormatError, printable
from autotune.files import byte_sources
from autotune.files.access import StrPath, describe
from autotune.graph import contrib, weights_reader, zoo
from autotune.graph.from_pytorch import PyTorchModel, is_pytorch_model, proto_of
from autotune.graph.ports import Port
from autotune.graph.shapes import Shape
from autotune.graph.size_check import check_extent
from autotune.graph.structure import structure_digest
from autotune.graph.values import Constant
from autotune.operators import budget, captured, is_supported
from autotune.operators.attributes import dense
from autotune.operators.dispatch import name_of
from autotune.operators.scopes import subgraphs, tensors_in
from autotune.system import limits

_log = logging.getLogger(__name__)

ModelLike: TypeAlias = StrPath | bytes | onnx.ModelProto | PyTorchModel

_STANDARD = "", "ai.onnx"
_OLDEST_OPSET = 7
_FLOAT_BYTES = 4
_MOST_INPUTS_LISTED = 20
_MOST_OP_TYPES_LISTED = 10
_NODES_LISTED_PER_OP_TYPE = 2
_ONNX_ERRORS = onnx.checker.ValidationError, onnx.shape_inference.InferenceError, onnx.version_converter.ConvertError


@dataclass(frozen=True)
class Model:
    label: str
    opset: int
    nodes: list[onnx.NodeProto]  # those that the outputs need, each after its inputs
    constants: dict[str, Constant]
    ports: dict[str, Port]  # every input, including those that have a constant to fall back on
    outputs: list[Port]
    stored_values: int  # in its initializers and Constant nodes
    header: bytes  # the serialised model without its nodes and weights: its metadata, and the types that it declares
    narrowings: Narrowings = field(default_factory=dict)  # the float32 layers that are to run in a narrow type

    @functools.cached_property
    def digest(self) -> str:
        """Tells this model from others by its structure, whatever its weights' values and its names are."""
        inputs = [port.name for port in self.inputs]
        return structure_digest(self.nodes, self.constants, inputs, [port.name for port in self.outputs])

    @functools.cached_property
    def weights_digest(self) -> str:
        """Tells this model from others of its structure by the values of its constants."""
        hasher = xxhash.xxh3_128()
        for name in dict.fromkeys(name for node in self.nodes for name in (*node.input, *captured(node))):
            if name in self.constants:
                values = self.constants[name].load()
                hasher.update(str(values.tolist()).encode() if values.dtype.hasobject else values.tobytes())
        for node in _nested(self.nodes):
            for tensor in tensors_in(node):
                hasher.update(tensor.SerializeToString())
        return hasher.hexdigest()

    @functools.cached_property
    def repeated_names(self) -> set[str]:
        """Those that several nodes have, in any of its subgraphs."""
        return {name for name, count in Counter(map(name_of, _nested(self.nodes))).items() if count > 1}

    @functools.cached_property
    def inputs(self) -> list[Port]:
        return [port for name, port in self.ports.items() if name not in self.constants]

    def checked(self, feed: Mapping[str, object]) -> dict[str, Any]:
        if not isinstance(feed, Mapping):
            raise AutotuneError(f"the inputs must be a dict from names to arrays, not a {type(feed).__name__}")
        if feed.keys() == self.ports.keys():
            return {name: port.checked(feed[name]) for name, port in self.ports.items()}
        for name in feed:
            self.port(name)
        for port in self.inputs:
            if port.name not in feed and not port.type.startswith("optional"):
                raise AutotuneError(f"input {port.name!r} is missing: the model takes {self._input_names}")
        given = dict.fromkeys(port.name for port in self.inputs) | dict(feed)
        return {name: port.checked(given[name]) for name, port in self.ports.items() if name in given}

    def shapes_of(self, feed: Mapping[str, Any]) -> dict[str, Shape | None]:
        """The shape of each value in a checked feed, or None for one that is no tensor."""
        return {name: None if self.ports[name].dtype is None else value.shape for name, value in feed.items()}

    def port(self, name: str) -> Port:
        if name not in self.ports:
            raise AutotuneError(f"the model has no input {name!r}: it takes {self._input_names}")
        return self.ports[name]

    @property
    def _input_names(self) -> str:
        return listed((repr(port.name) for port in self.inputs), _MOST_INPUTS_LISTED) or "none"


@limits.explaining_exhaustion("the model")
def load_model(model: ModelLike | Model, weights: StrPath | None = None) -> Model:
    """Read a file, a built-in network, bytes, a ModelProto or PyTorch's program. A file wins over a built-in."""
    if isinstance(model, str) and model in zoo.NAMES and not os.path.isfile(model):
        return _read(zoo.load(model, weights), weights_reader.Tensors(None, None), model, model)
    zoo.refuse_weights(weights)
    if isinstance(model, Model):
        return model
    if isinstance(model, str | os.PathLike):
        path = Path(model)
        if not path.suffix and not os.path.lexists(path):
            raise AutotuneError(f"{describe(path, 'model')} is no file, and not one of {', '.join(zoo.NAMES)}")
        file = byte_sources.FileSource(path, "model")
        name = describe(path, "model")
        return _read(weights_reader.parse(file, name), weights_reader.Tensors(file, path.absolute()), path.name, name)
    if is_pytorch_model(model):
        model = proto_of(model)
    if isinstance(model, onnx.ModelProto):
        try:
            model = model.SerializeToString()  # the caller may go on to change it
        except (EncodeError, ValueError):
            raise AutotuneError(
                "the model is over 2 GB or too deep for protobuf: save it with external data, and give its path"
            ) from None
    if not isinstance(model, bytes | bytearray | memoryview):
        raise AutotuneError(
            f"a model is a path, a built-in's name, bytes or a ModelProto, not a {type(model).__name__}"
        )
    memory = byte_sources.MemorySource(bytes(model))
    proto = weights_reader.parse(memory, "the model")
    return _read(proto, weights_reader.Tensors(memory, None), str(proto.graph.name), "the model")


def _checked_opset(proto: onnx.ModelProto, name: str) -> int:
    """The model's standard opset, or the newest if it imports none. Raises if its versions cannot be read."""
    opset = next((entry.version for entry in proto.opset_import if entry.domain in _STANDARD), None)
    if not proto.graph.output or not proto.opset_import:
        raise AutotuneError(f"{name} is empty, truncated or not an ONNX file: export or download it again")
    if proto.ir_version > onnx.IR_VERSION:
        raise NewerFormatError(
            f"{name} has IR version {proto.ir_version}, but onnx {onnx.__version__} reads up to {onnx.IR_VERSION}: "
            "upgrade the onnx package"
        )
    newest = onnx.defs.onnx_opset_version()
    if opset is None:
        return newest
    unsupported = f"{name} has opset {opset}, but {_OLDEST_OPSET} to {newest} are supported"
    if opset < _OLDEST_OPSET:
        raise AutotuneError(f"{unsupported}: convert it with onnx.version_converter")
    if opset > newest:
        raise NewerFormatError(f"{unsupported}: upgrade the onnx package")
    return opset


def _read(proto: onnx.ModelProto, tensors: weights_reader.Tensors, label: str, name: str) -> Model:
    """Check a parsed model and build its `Model`. `name` is how errors speak of it."""
    opset = _checked_opset(proto, name)
    check_extent(proto, name)
    if proto.functions:
        proto = _inlined(proto, name)
    graph = proto.graph
    contrib.expand(graph, opset, name)
    constants = {tensor.name: tensors.constant(tensor) for tensor in graph.initializer}
    stored = sum(math.prod(constant.shape) for constant in constants.values())
    with budget.loading(stored):
        for sparse in graph.sparse_initializer:
            tensors.embed(sparse.values)
            tensors.embed(sparse.indices)
            constants[sparse.values.name] = Constant.of(dense(sparse))
    ports = {value.name: Port.of(value) for value in graph.input}
    outputs = [Port.of(value) for value in graph.output]
    nodes = _sorted(graph.node, {*constants, *ports}, [port.name for port in outputs], name)
    _refuse_unsupported(nodes, opset, name)
    for node in _nested(nodes):
        for tensor in tensors_in(node):
            tensors.embed(tensor)
            stored += len(tensor.raw_data) // _FLOAT_BYTES + len(tensor.float_data)
    # Copies, because one live node would keep the whole parsed file in memory.
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    _log.info("read %s: opset %d, %d nodes, of which the outputs need %d", name, opset, len(graph.node), len(nodes))
    return Model(label, opset, nodes, constants, ports, outputs, stored, _header(proto))


def _header(proto: onnx.ModelProto) -> bytes:
    """Strip the model of all that is large, in place, and serialise the rest."""
    for part in "node", "initializer", "sparse_initializer":
        proto.graph.ClearField(part)
    proto.ClearField("functions")
    proto.ClearField("training_info")
    return proto.SerializeToString()


def _inlined(proto: onnx.ModelProto, name: str) -> onnx.ModelProto:
    from onnx import inliner

    try:
        return inliner.inline_local_functions(proto, convert_version=True)
    except (DecodeError, LookupError, RuntimeError, ValueError, *_ONNX_ERRORS) as error:
        raise AutotuneError(f"{name} has functions that cannot be inlined: {printable(error)}") from None


def _nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for body in subgraphs(node):
            yield from _nested(body.node)


def _sorted(nodes: Sequence[onnx.NodeProto], given: set[str], outputs: list[str], name: str) -> list[onnx.NodeProto]:
    """The nodes that `outputs` need, in the file's order as far as that is a valid one."""
    makers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for output in filter(None, node.output):
            if output in given or makers.setdefault(output, index) != index:
                raise AutotuneError(f"{name} is invalid: the value {output!r} is defined twice")
    waits: dict[int, set[int]] = {}
    followers: dict[int, list[int]] = {}
    pending = list(outputs)
    while pending:
        if (value := pending.pop()) in given:
            continue
        if value not in makers:
            raise AutotuneError(f"{name} is invalid: nothing defines the value {value!r}")
        if (index := makers[value]) not in waits:
            reads = list(filter(None, (*nodes[index].input, *captured(nodes[index]))))
            waits[index] = {makers[read] for read in reads if read in makers}
            for earlier in waits[index]:
                followers.setdefault(earlier, []).append(index)
            pending += reads
    ready = sorted(index for index, earlier in waits.items() if not earlier)
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for follower in followers.get(order[-1], ()):
            waits[follower].remove(order[-1])
            if not waits[follower]:
                heapq.heappush(ready, follower)
    if len(order) < len(waits):
        raise AutotuneError(f"{name} is invalid: its graph has a cycle")
    return [nodes[index] for index in order]


def _refuse_unsupported(nodes: Sequence[onnx.NodeProto], opset: int, name: str) -> None:
    """Raise if any node cannot run. The error names a few nodes of each operator, and the log names them all."""
    causes: dict[str, dict[str, list[str]]] = {}  # the nodes' names, by cause and then by operator
    for node in _nested(nodes):
        op_type = printable(node.op_type)
        if node.domain not in _STANDARD:
            cause = "custom domains are not supported, so export with standard operators"
            op_type = f"{printable(node.domain)}.{op_type}"
        elif not is_supported(op_type, opset):
            cause = f"these operators are not supported at opset {opset}"
        else:
            continue
        _log.debug("node %r (%s) cannot run", name_of(node), op_type)
        causes.setdefault(cause, {}).setdefault(op_type, []).append(repr(name_of(node)))
    if causes:
        summary = "; ".join(f"{cause}: {_summary(op_types)}" for cause, op_types in causes.items())
        raise AutotuneError(f"{name} cannot run: {summary}")


def _summary(op_types: Mapping[str, Sequence[str]]) -> str:
    """Nodes' names by operator, as in "'a', 'b' and 98 more (com.example.Wobble), 'c' (Scaler)"."""
    groups = (f"{listed(names, _NODES_LISTED_PER_OP_TYPE)} ({op_type})" for op_type, names in op_types.items())
    return listed(groups, _MOST_OP_TYPES_LISTED)
