"""Packed weights, shared by all the programs of one model."""

import weakref
from collections.abc import Hashable, Sequence

from autotune.core.arrays import Array
from autotune.core.conv_shape import ConvShape
from autotune.core.dtypes import UINT8
from autotune.graph.values import Constant
from autotune.kernels.algorithm import Packing
from autotune.kernels.layout import LINE_BYTES, round_up
from autotune.runtime import memory
from autotune.system import limits


class PackedWeights:
    """An entry lasts as long as some program holds it. The originals are read only to pack what is missing."""

    def __init__(self) -> None:
        self._packed: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()

    @limits.explaining_exhaustion("the model's weights")
    def get(self, wanted: Sequence[tuple[Constant, ConvShape, Packing]]) -> list[Array]:
        keys = [(weights.key, packing) for weights, _, packing in wanted]
        found = {key: packed for key in keys if (packed := self._packed.get(key)) is not None}
        missing = {key: request for key, request in zip(keys, wanted, strict=True) if key not in found}
        # One block, in the order of use: a layer's last prefetches then fetch the start of the next layer's.
        block = memory.zeros(sum(round_up(packing.bytes, LINE_BYTES) for _, _, packing in missing.values()), UINT8)
        for key, (weights, shape, packing) in missing.items():
            found[key] = block[: packing.bytes].view(packing.element.numpy)
            block = block[round_up(packing.bytes, LINE_BYTES) :]
            packing.pack(weights.load().reshape(shape.weight_shape), found[key])
            self._packed[key] = found[key]
        return [found[key] for key in keys]
