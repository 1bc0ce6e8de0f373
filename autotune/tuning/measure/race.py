"""The one way to time rivals: in rounds, in which each takes a turn, so that all meet the same drift of the machine."""

import math
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Generic, TypeVar

import numpy as np

_Entrant = TypeVar("_Entrant", bound=Hashable)
_Result = TypeVar("_Result")

# If an undisturbed round takes more tries, even those that seem so share the caches and the memory with other work.
_TRIES_A_ROUND = 3


class Race(Generic[_Entrant, _Result]):
    """The caller takes each round's turns in the order that `rounds` gives, and then has their results recorded.

    It lasts for `fewest` undisturbed rounds, however long they take. An entrant drops out by leaving `running`.
    """

    def __init__(self, entrants: Iterable[_Entrant], fewest: int, random: np.random.Generator | None = None) -> None:
        self.running = list(entrants)
        self._fewest = fewest
        self._random = random or np.random.default_rng(0)
        self._rounds: list[Mapping[_Entrant, _Result]] = []
        self._quiet: list[Mapping[_Entrant, _Result]] = []

    @property
    def done(self) -> int:
        """The number of undisturbed rounds."""
        return len(self._quiet)

    @property
    def is_disturbed(self) -> bool:
        """Whether other work had the cores in so many rounds that the results prove nothing."""
        return self.done < max(self._fewest, len(self._rounds) // _TRIES_A_ROUND)

    def rounds(self, most: float = math.inf, deadline: float = math.inf) -> Iterator[list[_Entrant]]:
        """Yield a new random order for each round, until there are `most` or the next would end after `deadline`."""
        start = time.perf_counter()
        while self.done < most and len(self._rounds) < _TRIES_A_ROUND * most:
            # More tries are worth their time only if the machine has been quiet for some.
            most_tries = _TRIES_A_ROUND * (self._fewest if self._quiet else 1)
            if self.done >= self._fewest or len(self._rounds) >= most_tries:
                now = time.perf_counter()
                if now + (now - start) / max(len(self._rounds), 1) > deadline:
                    return
            yield [self.running[index] for index in self._random.permutation(len(self.running))]

    def record(self, results: Mapping[_Entrant, _Result], was_disturbed: bool = False) -> None:
        self._rounds.append(results)
        if not was_disturbed:
            self._quiet.append(results)

    def run(self, turn: Callable[[_Entrant], _Result], most: float = math.inf, deadline: float = math.inf) -> None:
        """Take all the rounds, with no watch for other work."""
        for order in self.rounds(most, deadline):
            self.record({entrant: turn(entrant) for entrant in order})

    def results(self, entrant: _Entrant) -> list[_Result]:
        """In the undisturbed rounds that it ran in. If the race `is_disturbed`, in all of them."""
        return [each[entrant] for each in (self._rounds if self.is_disturbed else self._quiet) if entrant in each]

    def quiet_results(self, entrant: _Entrant) -> list[_Result]:
        return [each[entrant] for each in self._quiet if entrant in each]


def elapsed_ms(run: Callable[[], object]) -> float:
    """What one call takes."""
    start = time.perf_counter()
    run()
    return 1e3 * (time.perf_counter() - start)
