"""A fair race of engines: the same cores, inputs and thread count, in short alternating turns."""

import itertools
import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from importlib import metadata
from operator import methodcaller
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from autotune.core.accuracy import Distance
from autotune.core.arrays import Array
from autotune.errors import AutotuneError, warn
from autotune.system.backends import SYSTEM
from autotune.tools.benchmark import engines
from autotune.tools.benchmark.engines import OURS, PEERS, Case
from autotune.tuning.measure.paired import Margin
from autotune.tuning.measure.race import Race

_TURN_SECONDS = 0.1
_PAUSE_SECONDS = 0.02
_LONGEST_FAILURE = 300  # characters of an engine's own error
_FEWEST_ROUNDS = 3
_ROUNDS_FOR_A_COUNT = 15
_MOST_COMPARED = 8  # feeds of a stream, whose outputs are compared


class Entrant(NamedTuple):
    engine: str
    plan: str | None = None
    package: str = str(Path(__file__).parents[3])
    model: Path | None = None  # in place of the race's, such as its quantised twin
    may_narrow: bool = False  # whether OpenVINO keeps its default precision, which is bfloat16 on a CPU that has it


@dataclass(frozen=True)
class Length:
    """How much each engine is timed: so many runs, or else so many seconds of them, or else so many turns."""

    warmup: int
    runs: int | None = None
    seconds: float | None = None
    rounds: int = _FEWEST_ROUNDS


@dataclass(frozen=True)
class RaceResult:
    settings: str
    outputs: list[Array]
    turns_ms: list[list[float]] = field(default_factory=list)

    @property
    def times_ms(self) -> list[float]:
        return [time_ms for turn in self.turns_ms for time_ms in turn]

    def ratio_to(self, other: "RaceResult") -> float:
        """The median ratio of the times, paired round by round, which takes out the machine's drift."""
        ours, theirs = (np.log([np.median(turn) for turn in each.turns_ms]) for each in (self, other))
        return 1 + Margin.of(ours, theirs).median

    def error_from(self, other: "RaceResult") -> float:
        """The error of the output that is furthest from the other engine's."""
        distances = [Distance() for _ in other.outputs]
        for distance, found, expected in zip(distances, self.outputs, other.outputs, strict=False):
            distance.add(found, expected)
        return max(each.error for each in distances) if len(self.outputs) == len(other.outputs) else math.inf


def installed_peers() -> dict[str, str]:
    """The version of each other engine that is installed, by name."""
    versions = {}
    for name in PEERS:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def race(
    entrants: Mapping[str, Entrant],
    model: Path,
    feed: Mapping[str, Array],
    outputs: Sequence[str],
    threads: int,
    cpus: Sequence[int],
    length: Length,
) -> dict[str, RaceResult]:
    """Time the entrants in turns, and give each label's result. A peer that fails is left out, with a warning."""
    with _loaded(entrants, model, [feed], outputs, threads, cpus) as running:
        _each(running, lambda contestant: contestant.keep_outputs([0]))
        _each(running, lambda contestant: contestant.ask({"repeat": [length.warmup, 0, 0]}))

        def questions() -> Iterator[object]:
            for done in itertools.count():
                if not (turn := _turn(length, [each.result for each in running.values()], done)):
                    return
                yield {"repeat": [1, *turn]}  # an untimed run comes first, to warm the caches after the others' turns

        _race(running, questions())
    return {label: contestant.result for label, contestant in running.items()}


def race_stream(
    entrants: Mapping[str, Entrant],
    model: Path,
    feeds: Sequence[Mapping[str, Array]],
    outputs: Sequence[str],
    threads: int,
    cpus: Sequence[int],
    length: Length,
) -> dict[str, RaceResult]:
    """Race on feeds of several sizes. Each engine runs the same ones in the same order, from a cold start."""
    with _loaded(entrants, model, feeds, outputs, threads, cpus) as running:

        def spent_ms() -> float:
            return min(sum(each.result.times_ms) for each in running.values())

        _each(running, methodcaller("ask", {"stream": stream_warmup(len(feeds), length)}))
        _race(running, ({"stream": turn} for turn in stream_turns(len(feeds), length, spent_ms)))
        compared = range(0, len(feeds), math.ceil(len(feeds) / _MOST_COMPARED))
        _each(running, lambda contestant: contestant.keep_outputs(compared))
    return {label: contestant.result for label, contestant in running.items()}


def stream_warmup(count: int, length: Length) -> list[int]:
    """The numbers of the feeds that run untimed."""
    return [number % count for number in range(length.warmup)]


def stream_turns(count: int, length: Length, spent_ms: Callable[[], float]) -> Iterator[list[int]]:
    """The numbers of the feeds in each timed turn. They follow the warm-up's, and start again after the last.

    Without a number of runs, the stream is run to its end, and then until the time is spent.
    """
    numbers = (number % count for number in itertools.count(length.warmup))
    runs = length.runs or max(count - length.warmup, 1)
    turn = math.ceil(runs / _ROUNDS_FOR_A_COUNT)
    for done in range(0, runs, turn):
        yield list(itertools.islice(numbers, min(turn, runs - done)))
    while spent_ms() < 1e3 * (length.seconds or 0):
        yield list(itertools.islice(numbers, count))


@contextmanager
def _loaded(
    entrants: Mapping[str, Entrant],
    model: Path,
    feeds: Sequence[Mapping[str, Array]],
    outputs: Sequence[str],
    threads: int,
    cpus: Sequence[int],
) -> Iterator[dict[str, "_Contestant"]]:
    """Start a process for each entrant, and have it load the model."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        try:
            for number, feed in enumerate(feeds):
                np.savez(Path(folder, f"feed{number}.npz"), *feed.values(), allow_pickle=False)
        except ValueError:
            raise AutotuneError("only models whose inputs are all tensors of numbers can be compared") from None
        running: dict[str, _Contestant] = {}
        for label, entrant in entrants.items():
            case = Case(
                engine=entrant.engine,
                model=str((entrant.model or model).absolute()),
                inputs=list(feeds[0]),
                outputs=list(outputs),
                threads=threads,
                cpus=list(cpus),
                folder=folder,
                plan=entrant.plan,
                package=entrant.package,
                feeds=len(feeds),
                may_narrow=entrant.may_narrow,
            )
            running[label] = _Contestant(label, case, stack)
        _each(running, _Contestant.start)
        yield running


def _race(running: dict[str, "_Contestant"], questions: Iterable[object]) -> None:
    """Take a round for each question."""
    rounds = Race[str, None](running, fewest=0).rounds()
    for question, order in zip(questions, rounds, strict=False):
        _each(running, methodcaller("turn", question), order)


def _each(
    running: dict[str, "_Contestant"], action: Callable[["_Contestant"], object], order: Sequence[str] = ()
) -> None:
    """Have each contestant act. A peer that fails is removed."""
    for label in [label for label in order or running if label in running]:
        try:
            action(running[label])
        except AutotuneError as error:
            if running[label].case.engine == OURS:
                raise
            warn(f"{error}, so it is left out")
            del running[label]


def _turn(length: Length, results: Sequence[RaceResult], done: int) -> tuple[int, float] | None:
    """The least runs and seconds of each engine's next turn, after `done` rounds. None if the race is over."""
    if length.runs is not None:
        rounds = min(length.runs, _ROUNDS_FOR_A_COUNT)
        if done >= rounds:
            return None
        runs, longer_rounds = divmod(length.runs, rounds)
        return (runs + 1 if done < longer_rounds else runs), 0
    seconds = length.seconds or 0
    if done >= length.rounds and min(sum(result.times_ms) for result in results) >= 1e3 * seconds:
        return None
    return 1, min(_TURN_SECONDS, seconds / length.rounds or math.inf)


class _Contestant:
    """An engine's process, which is stopped between its turns so that its idle threads cannot spin."""

    def __init__(self, label: str, case: Case, stack: ExitStack) -> None:
        """The process ends when `stack` closes."""
        self.case = case
        self._label = label
        self._log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        child = SYSTEM.child([sys.executable, "-P", engines.__file__], text=True, **streams)
        self._process = stack.enter_context(child).process
        self._stopped: list[psutil.Process] = []

    def start(self) -> None:
        self.result = RaceResult(self.ask(asdict(self.case))["settings"], [])

    def keep_outputs(self, feeds: Sequence[int]) -> None:
        self.ask({"outputs": list(feeds)})
        with np.load(Path(self.case.folder, "outputs.npz"), allow_pickle=False) as arrays:
            outputs = [arrays[f"arr_{number}"] for number in range(len(arrays.files))]
        self.result = replace(self.result, outputs=outputs)

    def turn(self, question: object) -> None:
        self.result.turns_ms.append(self.ask(question)["times_ms"])

    def ask(self, question: object) -> dict[str, Any]:
        process = self._process
        assert process.stdin and process.stdout
        with suppress(psutil.NoSuchProcess):
            while self._stopped:
                self._stopped.pop().resume()
        time.sleep(_PAUSE_SECONDS)
        with suppress(OSError):  # it has died
            print(json.dumps(question), file=process.stdin, flush=True)
        answer: dict[str, Any] = json.loads(process.stdout.readline() or "{}") or {"failure": self._death()}
        self._stop()
        if "failure" in answer:
            raise AutotuneError(f"{self._label} cannot run the model ({answer['failure'][:_LONGEST_FAILURE]})")
        return answer

    def _stop(self) -> None:
        """On Windows, a virtual environment's Python only launches the real one."""
        with suppress(psutil.NoSuchProcess):
            launched = psutil.Process(self._process.pid)
            for process in launched, *launched.children():
                process.suspend()
                self._stopped.append(process)

    def _death(self) -> str:
        """Why there is no answer, with the last line that the process printed."""
        self._log.seek(0)
        return ": ".join(["its process died", *self._log.read().decode(errors="replace").strip().splitlines()[-1:]])
