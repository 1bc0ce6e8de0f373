"""A graph made ready to run: native stretches, and the NumPy stages between them."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from autotune.engine import memory
from autotune.engine.placement import Placement
from autotune.engine.steps import Recipe, conv_recipe, plain_recipe
from autotune.engine.team import Call, Stretch, Team, scratch_for
from autotune.engine.weights import PackedWeights
from autotune.errors import AutotuneError
from autotune.graph.ops import Conv, Feed, Fetch, Graph, Host, Op
from autotune.graph.values import Array, Constant, Ref, Slot
from autotune.jit.cache import CodeCache
from autotune.jit.library import Library
from autotune.kernels.layer import pack_constants
from autotune.kernels.layout import Floats
from autotune.problem import Config, Problem

_Values = dict[Slot, Any]


@dataclass(frozen=True)
class Part:
    """What a profile has a row for: one operation."""

    name: str
    op_type: str
    kind: Literal["native", "numpy", "copy"]
    tensor_bytes: int  # read and written, weights aside
    problem: Problem | None = None
    config: Config | None = None
    layer: int | None = None  # its place among the graph's planned layers


def recipes(
    graph: Graph, choose: Callable[[Conv], Config], threads: int, cache: CodeCache
) -> tuple[Placement, dict[Op, Recipe]]:
    placement, found = Placement(graph.ops), dict[Op, Recipe]()
    for op in placement.ops:
        if isinstance(op, Conv):
            found[op] = conv_recipe(op, choose(placement.original(op)), placement, cache.target)
        elif not isinstance(op, Feed | Fetch | Host):
            found[op] = plain_recipe(op, threads, placement, cache.target)
    return placement, found


class Program:
    """It owns its buffers, so it takes one run at a time. It keeps nothing of the graph's unpacked weights."""

    def __init__(
        self, graph: Graph, choose: Callable[[Conv], Config], threads: int, cache: CodeCache, weights: PackedWeights
    ) -> None:
        placement, native = recipes(graph, choose, threads, cache)
        steps = [step for recipe in native.values() for step in recipe.steps]
        library = Library([step.kernel for step in steps], cache)
        scratch = scratch_for(steps, max((recipe.threads for recipe in native.values()), default=1))
        self._arena = memory.zeros(placement.floats)
        self._workspace = memory.zeros(max((step.workspace for step in steps), default=0))
        self._held: list[Array] = []
        self._inputs = graph.inputs
        self._outputs = {name: v.load() if isinstance(v, Constant) else v for name, v in graph.outputs.items()}
        fetched = {op.slot for op in graph.ops if isinstance(op, Fetch)}
        self._fresh = {slot for slot in fetched if list(graph.outputs.values()).count(slot) == 1}
        self.parts: list[Part] = []
        # Each stage, with the part that each of its times belongs to.
        self._stages: list[tuple[Stretch | Callable[[_Values], None], list[int]]] = []

        packings = {op: recipe.packing for op, recipe in native.items() if isinstance(op, Conv) and recipe.packing}
        fixed = {op: (op.weights, op.shape, p) for op, p in packings.items() if isinstance(op.weights, Constant)}
        packed = dict(zip(fixed, weights.get(list(fixed.values())), strict=True))
        layers = {op: number for number, op in enumerate(graph.layers)}
        calls: list[tuple[Call, int]] = []

        def end_stretch() -> None:
            if calls:
                self._stages.append((Stretch([call for call, _ in calls], library, scratch), [p for _, p in calls]))
                calls.clear()

        for part, op in enumerate(placement.ops):
            size = 4 * sum(min(ref.size, ref.tensor.ghost.size) for ref in (*op.targets, *op.sources))
            if op not in native:
                end_stretch()
                self._stages.append((self._host_stage(op, placement), [part]))
                self.parts.append(Part(op.name, op.op_type, "numpy" if isinstance(op, Host) else "copy", size))
                continue
            operands = [self._address(ref, placement) for ref in (*op.targets, *op.sources)]
            if isinstance(op, Conv):
                if isinstance(op.weights, Slot):
                    end_stretch()
                    packed[op] = memory.zeros(packings[op].floats)
                    self._stages.append(
                        (_packer(op.weights, op.shape.weight_shape, packings[op].pack, packed[op]), [part])
                    )
                operands = self._conv_operands(op, operands, packed[op])
                original = placement.original(op)
                self.parts.append(
                    Part(op.name, op.op_type, "native", size, op.problem, choose(original), layers.get(original))
                )
            else:
                self.parts.append(Part(op.name, op.op_type, "native", size))
            calls += [(Call(step, tuple(operands), native[op].threads), part) for step in native[op].steps]
        end_stretch()
        self.threads = max((stage.threads for stage, _ in self._stages if isinstance(stage, Stretch)), default=1)
        self.native_calls = sum(isinstance(stage, Stretch) for stage, _ in self._stages)

    def run(self, feed: Mapping[str, Any], team: Team, times_ms: Array | None = None) -> dict[str, Any]:
        """The outputs, which are the caller's own. Each part's time is added to `times_ms`, if that is given."""
        values: _Values = {slot: feed[name] for name, slot in self._inputs.items()}
        for stage, parts in self._stages:
            start = time.perf_counter()
            if isinstance(stage, Stretch):
                stage.keep_time(times_ms is not None)
                team.run(stage)
            else:
                stage(values)
            if times_ms is not None:
                spent = stage.times_ms() if isinstance(stage, Stretch) else (time.perf_counter() - start) * 1e3
                np.add.at(times_ms, parts, spent)
        return {
            name: values[value]
            if isinstance(value, Slot) and value in self._fresh
            else _copied(values[value] if isinstance(value, Slot) else value)
            for name, value in self._outputs.items()
        }

    def _memory(self, ref: Ref) -> Array:
        if ref.tensor.data is None:
            return self._arena
        self._held.append(ref.tensor.data)
        return ref.tensor.data

    def _address(self, ref: Ref, placement: Placement) -> int:
        return memory.address(self._memory(ref)) + 4 * placement.locate(ref)[0]

    def _array(self, ref: Ref, placement: Placement) -> Floats:
        offset, strides = placement.locate(ref)
        return np.ndarray(ref.shape, np.float32, self._memory(ref), 4 * offset, [4 * stride for stride in strides])

    def _conv_operands(self, op: Conv, addresses: list[int], packed: Floats) -> list[int]:
        target, source, residual = [*addresses, 0][:3]
        self._held += [packed, constants := pack_constants([op.bias, *op.constants])]
        return [source, target, residual, *map(memory.address, (packed, constants, self._workspace))]

    def _host_stage(self, op: Op, placement: Placement) -> Callable[[_Values], None]:
        if isinstance(op, Host):
            return _node_stage(op)
        assert isinstance(op, Feed | Fetch)
        array, slot = self._array(op.target if isinstance(op, Feed) else op.sources[0], placement), op.slot
        if isinstance(op, Feed):
            return lambda values: np.copyto(array, values[slot])
        return lambda values: values.update({slot: array.copy()})


def _packer(
    slot: Slot, shape: tuple[int, ...], pack: Callable[[Floats, Floats], None], packed: Floats
) -> Callable[[_Values], None]:
    return lambda values: pack(values[slot].reshape(shape), packed)


def _node_stage(op: Host) -> Callable[[_Values], None]:
    inputs = [value.load() if isinstance(value, Constant) else value for value in op.inputs]
    operator, outputs, label = op.operator, op.outputs, f"node {op.name!r} ({op.op_type})"

    def run(values: _Values) -> None:
        results = operator([values[value] if isinstance(value, Slot) else value for value in inputs])
        for slot, result in zip(outputs, results, strict=True):
            # The rest of the graph was compiled on the strength of this shape.
            if slot.name and slot.shape is not None and result.shape != slot.shape:
                raise AutotuneError(f"{label} gave shape {result.shape}, where ONNX's rules give {slot.shape}")
            values[slot] = result

    return run


def _copied(value: Any) -> Any:
    if isinstance(value, list):
        return [_copied(item) for item in value]
    return None if value is None else np.array(value, order="C")
