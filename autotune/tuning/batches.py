"""What the search asks to have measured, and what measures it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from autotune.core.problem import SizedProblem
from autotune.core.trial import Trial
from autotune.costmodel.candidates import Candidate

Measured = tuple[Candidate, Trial]


class CandidateBatch(NamedTuple):
    """Candidates of one problem and thread count, and one that is known already, to time them beside."""

    candidates: Sequence[Candidate]
    reference: Measured | None = None

    @property
    def problem(self) -> SizedProblem:
        return self.candidates[0].problem

    @property
    def everyone(self) -> list[Candidate]:
        """The reference comes first."""
        return [self.reference[0], *self.candidates] if self.reference else list(self.candidates)


class Timer(Protocol):
    """It times layers alone or inside a network. A replay of stored timings can stand in for it."""

    def batches_at_once(self, deadline: float) -> int:
        """How many it should be given together."""

    def measure(
        self, batches: Sequence[CandidateBatch], deadline: float, finalists: bool = False
    ) -> Iterator[list[Measured]]:
        """Yield each batch's trials, in any order. None begins after `deadline`. A slow meter reads only finalists."""
