"""What is tuned (a `Problem`, or a `SizedProblem` at one size), and one way to run it (a `Config`)."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Literal, Self

from autotune.core.dtypes import DTYPES, FLOAT32, DType
from autotune.core.kinds import ProblemShape, parse_shape
from autotune.errors import AutotuneError

MAX_THREADS = 1024
TIE = 0.03  # a race never drops a candidate that is this close to the best (docs/design/tuning.md)

Activation = Literal["clamp", "transcendental"]
# What a layer's result must keep. "local" is for one whose outputs must each be summed from their own window alone:
# exact zeros and whole numbers then stay exact, and a NaN or a huge value reaches no other output.
# "long_sums" is for an int8 layer whose weights allow sums too large for the larger of Winograd's exact tiles.
Numerics = Literal["any", "long_sums", "local"]
# The size that an int8 layer's weights keep each of its sums below.
SUM_LIMITS: Mapping[Numerics, int] = {"any": 2**25, "long_sums": 2**29, "local": 2**31}
Params = Mapping[str, int | str]


def checked_seed(seed: object) -> int:
    if isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= int(seed) < 2**32:
        raise AutotuneError(f"the seed must be a whole number from 0 to 2**32 - 1, not {seed!r}")
    return int(seed)


def checked_threads(threads: object) -> int:
    if isinstance(threads, bool) or not isinstance(threads, Integral) or not 1 <= int(threads) <= MAX_THREADS:
        raise AutotuneError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    return int(threads)


Chain = tuple[ProblemShape, ...]
_LINK = " | "  # between the shapes in a chain's text


def chain_text(chain: Chain) -> str:
    return _LINK.join(map(str, chain))


def parse_chain(text: str) -> Chain:
    return tuple(map(parse_shape, text.split(_LINK)))


@dataclass(frozen=True)
class Problem:
    """What a layer, or a chain of fused layers, computes at every input size.

    `residual` and `activation` are the epilogue: what follows the last layer in registers.
    No activation at all counts as a clamp, since both cost next to nothing.
    """

    kind: str  # a key of `KINDS`
    attributes: tuple[tuple[int, ...], ...]  # of each layer in the chain
    dtype: DType = FLOAT32  # of its weights. With int8 its inputs are unsigned bytes
    residual: bool = False
    activation: Activation = "clamp"
    numerics: Numerics = "any"

    @property
    def bare(self) -> "Problem":
        """The problem without its epilogue and numerics. Problems that agree in this can share a configuration."""
        return Problem(self.kind, self.attributes, self.dtype)


@dataclass(frozen=True)
class SizedProblem:
    """A `Problem` at one size, which is what can be timed: `size_free` plus `extents`.

    `chain` holds the layers that run as one, usually just one. They are all of one kind.
    """

    chain: Chain
    residual: bool = False
    activation: Activation = "clamp"
    numerics: Numerics = "any"
    dtype: DType = FLOAT32

    @classmethod
    def joining(cls, members: Sequence["SizedProblem"]) -> Self:
        """The problem of running these one after another, fused."""
        is_costly = any(member.activation == "transcendental" for member in members)
        return cls(
            chain=tuple(shape for member in members for shape in member.chain),
            residual=members[-1].residual,
            activation="transcendental" if is_costly else "clamp",
            numerics=max((member.numerics for member in members), key=SUM_LIMITS.__getitem__),
            dtype=members[0].dtype,
        )

    @classmethod
    def parse(cls, shape_text: str, residual: bool = False, activation: Activation = "clamp") -> Self:
        """The problem that has this `shape_text` and this epilogue."""
        shapes, _, last_word = shape_text.rpartition(" ")
        if last_word in DTYPES:
            return cls(parse_chain(shapes), residual, activation, dtype=DTYPES[last_word])
        return cls(parse_chain(shape_text), residual, activation)

    @property
    def size_free(self) -> Problem:
        attributes = tuple(shape.attributes for shape in self.chain)
        return Problem(self.kind, attributes, self.dtype, self.residual, self.activation, self.numerics)

    @property
    def extents(self) -> tuple[tuple[int, ...], ...]:
        """Those of each layer in the chain."""
        return tuple(shape.extents for shape in self.chain)

    @property
    def kind(self) -> str:
        return self.shape.kind

    @property
    def as_stored(self) -> "SizedProblem":
        """What its rows are kept under. `numerics` narrows the candidates, but changes no candidate's time."""
        return replace(self, numerics="any")

    @property
    def typical(self) -> "SizedProblem":
        """With each free size at an example. Only the compiler has problems with any."""
        if not any(shape.is_free for shape in self.chain):
            return self
        return replace(self, chain=tuple(shape.typical for shape in self.chain))

    @property
    def shape(self) -> ProblemShape:
        """That of its first layer."""
        return self.chain[0]

    @property
    def flops(self) -> int:
        return sum(shape.flops for shape in self.chain)

    @property
    def weight_count(self) -> int:
        return sum(shape.weight_count for shape in self.chain)

    @property
    def shape_text(self) -> str:
        """The chain's text, then the element type unless that is float32. With the epilogue, it is the rows' key."""
        text = chain_text(self.chain)
        return text if self.dtype == FLOAT32 else f"{text} {self.dtype.name}"


@dataclass(frozen=True)
class Config:
    """An algorithm, its knobs' values sorted by name, and a thread count."""

    algorithm: str
    knobs: tuple[tuple[str, int | str], ...]
    threads: int

    @classmethod
    def of(cls, algorithm: str, params: Params, threads: int) -> Self:
        return cls(algorithm, tuple(sorted(params.items())), threads)

    @property
    def params(self) -> dict[str, int | str]:
        return dict(self.knobs)


FusedGroup = tuple[int, ...]  # the layers of a network that run as one, by their places in it
Assignment = Mapping[FusedGroup, Config]  # every layer is in just one group


def units(count: int, fused: Iterable[FusedGroup]) -> list[FusedGroup]:
    """Split `count` layers into groups, in order: the `fused` ones, and each other layer alone."""
    chains = list(fused)
    inside = {index for chain in chains for index in chain}
    return sorted([*chains, *((index,) for index in range(count) if index not in inside)])
