"""The parts of a network that are chosen for on their own: equal layers together, and chains that could be fused."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from autotune.predict.candidates import Candidate
from autotune.problem import Config, Lineup, Problem, Unit, units

Entry = tuple[tuple[Unit, Config], ...]  # the part of a line-up that falls to one contest


@dataclass(frozen=True)
class Contest:
    members: tuple[Problem, ...]
    spans: tuple[Unit, ...]  # each place where the network has them
    pin: Config | None = None  # a user's, which leaves no choice

    @property
    def joined(self) -> Problem:
        return Problem.joining(self.members)

    def each_span(self) -> list["Contest"]:
        """For when equal layers need not choose alike."""
        return [Contest(self.members, (span,), self.pin) for span in self.spans]

    def fused(self, config: Config) -> Entry:
        return tuple((span, config) for span in self.spans)

    def apart(self, configs: Sequence[Config]) -> Entry:
        return tuple(((index,), config) for span in self.spans for index, config in zip(span, configs, strict=True))

    def entry(self, lineup: Lineup) -> Entry:
        """Empty if the line-up fuses one of these layers with another contest's, as it may if it heeds no pins."""
        found = [unit for span in self.spans for unit in ([span] if span in lineup else [(index,) for index in span])]
        return tuple((unit, lineup[unit]) for unit in found) if all(unit in lineup for unit in found) else ()


def contests(problems: Sequence[Problem], chains: Sequence[Unit], pins: Lineup | None = None) -> list[Contest]:
    pins = pins or {}
    whole = [chain for chain in chains if not any((index,) in pins for index in chain)]
    found: dict[tuple[tuple[Problem, ...], Config | None], list[Unit]] = {}
    for span in units(len(problems), whole):
        found.setdefault((tuple(problems[index] for index in span), pins.get(span)), []).append(span)
    return [Contest(members, tuple(spans), pin) for (members, pin), spans in found.items()]


def lineup_of(entries: Sequence[Entry]) -> Lineup:
    return dict(sorted((pair for entry in entries for pair in entry), key=lambda pair: pair[0]))


def rivals(ranked: Sequence[Candidate]) -> list[Candidate]:
    """In their order, but a real rival comes before a candidate that only cuts the same work up differently."""
    kinds: dict[Hashable, Candidate] = {}
    for candidate in ranked:
        config, work = candidate.config, candidate.work
        kinds.setdefault((config.algorithm, config.threads, candidate.schedule.packings, work.pixels_outer), candidate)
    firsts = set(map(id, kinds.values()))
    return sorted(ranked, key=lambda candidate: id(candidate) not in firsts)
