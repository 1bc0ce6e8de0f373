"""Search spaces: the values that each algorithm's knobs may take, read from TOML."""

import contextlib
import itertools
import math
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from autotune.core.problem import Config, SizedProblem
from autotune.errors import AutotuneError
from autotune.files import locations
from autotune.files.access import StrPath, describe
from autotune.files.text import read_text
from autotune.jit.target import ISAS, Target
from autotune.kernels.conv.direct import Direct
from autotune.kernels.registry import ALGORITHMS, algorithm_named, defaults, refusal, schedule
from autotune.system import limits

STAND_IN = Direct.name  # it takes every single layer
_MOST_DOTS = 200  # in a line: tomllib takes quadratic time and memory over a dotted key

KnobValues = dict[str, tuple[int | str, ...]]
SpaceLike: TypeAlias = StrPath | Mapping[str, Any]  # a TOML file, or what it would hold


@dataclass(frozen=True)
class Space:
    values: dict[str, KnobValues]  # by algorithm, for all of them
    algorithms: tuple[str, ...]  # those to search
    overridden: frozenset[str]  # those whose values a user's file changed
    thread_counts: tuple[int, ...]
    target: Target
    stand_in: str = STAND_IN  # for a layer that none of `algorithms` can take

    @classmethod
    def load(
        cls, target: Target, threads: int, algorithms: Sequence[str] | None = None, files: Sequence[SpaceLike] = ()
    ) -> "Space":
        shipped = {name: locations.shipped("search_spaces") / f"{name}.toml" for name in ALGORITHMS}
        values = {name: _parse(path.read_text("utf-8"), path, target)[name] for name, path in shipped.items()}
        overridden = set()
        for file in files:
            if isinstance(file, Mapping):
                place, given = "the search space", _checked(file, "the search space", target)
            else:
                place, given = describe(file, "search space"), _parse(read_text(file, "search space"), file, target)
            for name, knobs in given.items():
                values[name] |= knobs
                overridden.add(name)
                _check_size(knobs, name, place)
        names = tuple(
            dict.fromkeys(algorithm_named(name).name for name in (ALGORITHMS if algorithms is None else algorithms))
        )
        if not names:
            raise AutotuneError(f"no algorithm is given: choose from {', '.join(ALGORITHMS)}")
        return cls(values, names, frozenset(overridden), thread_counts(threads), target)

    def algorithms_for(self, problem: SizedProblem) -> list[str]:
        return [name for name in self.algorithms if not refusal(name, problem)] or [self.stand_in]

    def takes_chain(self, problem: SizedProblem) -> bool:
        """Whether fusing these layers is among the choices. Layers can always run apart instead."""
        fusing = [name for name in self.algorithms if ALGORITHMS[name].fuses_chains]
        for name in fusing:
            for config in self.configs(problem, name, self.thread_counts[-1]):
                with contextlib.suppress(AutotuneError):
                    return bool(schedule(problem, config, self.target))
        return False

    def knobs(self, problem: SizedProblem, name: str) -> KnobValues:
        """Only those that matter to this problem."""
        return {knob: self.values[name][knob] for knob in defaults(name, problem, 1, self.target)}

    def configs(self, problem: SizedProblem, name: str, threads: int) -> Iterator[Config]:
        """The algorithm's own default, unless a user's file has the say, then every combination. Some are not legal."""
        if name not in self.overridden:
            yield own_config(problem, name, threads, self.target)
        _check_size(self.knobs(problem, name), name, "the search space")
        choices = ([(knob, value) for value in values] for knob, values in sorted(self.knobs(problem, name).items()))
        yield from (Config(name, knobs, threads) for knobs in itertools.product(*choices))


def thread_counts(most: int) -> tuple[int, ...]:
    return tuple(sorted({*(2**power for power in range(most.bit_length())), most}))


def own_config(problem: SizedProblem, name: str, threads: int, target: Target) -> Config:
    """By the algorithm's own rule of thumb."""
    return Config.of(name, defaults(name, problem, threads, target), threads)


def _check_size(knobs: KnobValues, name: str, place: str) -> None:
    if math.prod(map(len, knobs.values())) > limits.MAX_COMBINATIONS:
        raise AutotuneError(f"{place} gives {name} over {limits.MAX_COMBINATIONS:,} combinations: list fewer")


def _parse(text: str, path: StrPath, target: Target) -> dict[str, KnobValues]:
    place = describe(path, "search space")
    way_out = "check that it is the right file"
    limits.check_count(len(text), limits.MAX_SPACE_CHARACTERS, place, "characters", way_out)
    limits.check_count(max(line.count(".") for line in text.split("\n")), _MOST_DOTS, place, "dots in a line", way_out)
    try:
        document = tomllib.loads(text)
    except (RecursionError, ValueError) as error:
        raise AutotuneError(f"{place} is not valid TOML: {error}") from None
    return _checked(document, place, target)


def _checked(document: Mapping[str, Any], place: str, target: Target) -> dict[str, KnobValues]:
    if not document:
        raise AutotuneError(f"{place} is empty: give a section such as [direct] with some of its knobs")
    found: dict[str, KnobValues] = {}
    for name, knobs in document.items():
        if name not in ALGORITHMS or not isinstance(knobs, Mapping):
            sections = ", ".join(f"[{known}]" for known in ALGORITHMS)
            raise AutotuneError(f"{place} has {name!r} at the top level, where only {sections} belong")
        found[name] = {}
        for knob, given in knobs.items():
            for isa, listed in given.items() if isinstance(given, Mapping) else [(target.isa, given)]:
                values = listed if isinstance(listed, list | tuple | range) else [listed]
                faults = []
                if not values:
                    faults.append(f"{name}'s {knob} has no values")
                if isa not in ISAS:
                    faults.append(f"{isa!r} is no instruction set: use {', '.join(ISAS)}")
                faults += filter(None, (ALGORITHMS[name].fault(knob, value) for value in values))
                if faults:
                    raise AutotuneError(f"{place}: {faults[0]}")
                if isa == target.isa:
                    found[name][knob] = tuple(dict.fromkeys(values))
    return found
