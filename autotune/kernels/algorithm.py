"""The interface that each convolution algorithm implements."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from autotune.core.arrays import Array
from autotune.core.dtypes import FLOAT32, DType
from autotune.core.problem import Params, SizedProblem
from autotune.jit.target import Target
from autotune.kernels.knobs import Knob
from autotune.kernels.layer import Layer
from autotune.kernels.layout import Step

MAX_SCRATCH_BYTES = 2**28


class Work(NamedTuple):
    """An algorithm's own count of what it does, for the cost model. Instructions count whole vectors."""

    fmas: int = 0  # for integers, as many as would take the same time
    fma_slots: int = 0  # the FMAs, plus the slots lost to tiles too small to hide their latency
    loads: int = 0  # in the inner loop
    stores: int = 0
    calls: int = 0  # entries to the inner loop
    moves: int = 0  # instructions spent on packing and transforms
    weight_bytes: int = 0  # as packed
    weight_passes: int = 1
    source_passes: int = 1
    workspace_bytes: int = 0  # written by one step and read by the next
    inner_bytes: int = 0  # reused from tile to tile, and best in L1
    block_bytes: int = 0  # reused within an item, and best in L2
    tile_rows: int = 1
    tile_vectors: int = 1
    last_tile_vectors: int = 0  # of a second product, fused after the first
    lane_pixels: int = 0  # held in registers by a convolution whose groups run one to a lane
    tiles_per_panel: int = 1  # that use a panel of weights before the next is read
    panels_per_pass: int = 1  # that use a block of the input before the next is read
    planes: int = 1  # products that make up one result
    items: int = 1  # of the main step
    largest_item: float = 1  # over the mean
    steps: int = 1
    pixels_outer: bool = True


class Packing(ABC):
    """A layout of weights. Subclasses are frozen dataclasses: equal ones give equal bytes, which schedules share."""

    @property
    def element(self) -> DType:
        return FLOAT32

    @property
    @abstractmethod
    def count(self) -> int:
        """Of its elements, with any padding."""

    @property
    def bytes(self) -> int:
        return self.count * self.element.bytes

    @abstractmethod
    def pack(self, weights: Array, packed: Array) -> None:
        """Fill all of the flat array `packed` from weights in ONNX's order."""

    def rounded(self, weights: Array) -> Array:
        """Whole numbers, if this holds those."""
        is_rounded = weights.dtype.kind == "f" and self.element.kind != "float"
        return np.rint(weights).astype(self.element.numpy) if is_rounded else weights


class Schedule(ABC):
    """An algorithm with its blocking settled for a convolution or a fused chain.

    Subclasses are frozen dataclasses, and equal ones do the same thing. Each declares what it can absorb.
    """

    @property
    @abstractmethod
    def packings(self) -> tuple[Packing, ...]:
        """One for each convolution."""

    @abstractmethod
    def steps(self, layers: Sequence[Layer]) -> list[Step]: ...

    @abstractmethod
    def work(self) -> Work:
        """At a fixed size."""

    def with_prologue(self) -> "Schedule | None":
        """For a 1×1 convolution: a schedule with this blocking that applies a `Prologue`, if that saves a pass."""
        return None

    @property
    def takes_pool(self) -> bool:
        """Whether it can store the maximum of each 2×2 block of its outputs, in place of the outputs."""
        return False


class Algorithm(ABC):
    name: str
    version: int  # raise it when a change alters the kernels' speed: that outdates their measurements
    knobs: Mapping[str, Knob]
    is_local: bool = True  # whether each output is summed from its own window alone
    is_default_candidate: bool = True  # whether it wins often enough to be weighed for a layer that no plan covers
    fuses_chains: bool = False  # whether it takes a depthwise convolution together with its neighbours

    def refusal(self, problem: SizedProblem) -> str | None:
        """Why the algorithm cannot take this layer, if it cannot."""
        return None

    @abstractmethod
    def defaults(self, problem: SizedProblem, threads: int, target: Target) -> dict[str, int | str]:
        """Sound, legal values for exactly the knobs that matter to this problem."""

    @abstractmethod
    def schedule(self, problem: SizedProblem, params: Params, threads: int, target: Target) -> Schedule | None:
        """None if the values, each valid alone, do not go together. Sizes beyond the shape's are cut down.

        Only here may the shape's sizes be free. `refusal` and `defaults` see a typical size.
        """

    def suits_untuned(self, problem: SizedProblem, params: Params) -> bool:
        """Whether these values may be chosen by a prediction alone, with no timing and no check of the outputs."""
        return True

    def fault(self, knob: str, value: object) -> str | None:
        if knob not in self.knobs:
            return f"{self.name} has no knob {knob!r}: it has {', '.join(self.knobs)}"
        if not self.knobs[knob].accepts(value):
            return f"{self.name}'s {knob} must be {self.knobs[knob]}, not {value!r}"
        return None
