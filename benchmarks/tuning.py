"""Race quick plans against one from a ten-minute search. Each is made from an empty database and code cache."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

import numpy as np

import autotune
from autotune.cli.output.tables import render
from autotune.graph.model import load_model
from autotune.tuning.measure.paired import Margin
from autotune.tuning.measure.race import Race, elapsed_ms

# The last is the yardstick. A plain budget would let it stop early.
_PLANS = {
    "budget0": "--budget 0",
    **{f"budget30-{seed}": f"--budget 30 --seed {seed}" for seed in range(3)},
    "budget600": "--exhaustive --budget 600",
}


def timed_tuning(model: str, threads: int, flags: str, plan: Path) -> float:
    """Seconds from the command's start to its exit, with an empty database and code cache."""
    plan.unlink(missing_ok=True)
    command = [sys.executable, "-m", "autotune", "tune", model, "--threads", str(threads), "-o", str(plan)]
    with tempfile.TemporaryDirectory() as home, plan.with_suffix(".log").open("w") as log:
        start = time.perf_counter()
        subprocess.check_call(command + flags.split(), env=os.environ | {"AUTOTUNE_HOME": home}, stdout=log, stderr=log)
        return time.perf_counter() - start


def _live(model: str, threads: int, feed: Mapping[str, np.ndarray]) -> tuple[autotune.Session, float, int]:
    """The settled Session, the seconds to its first answer, and its runs."""
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, AUTOTUNE_HOME=home):
        start = time.perf_counter()
        session = autotune.Session(model, threads=threads, best_of=True)
        session.run(None, feed)
        seconds = time.perf_counter() - start
        runs = 1
        while not session.settled:
            session.run(None, feed)
            runs += 1
    return session, seconds, runs


def race_sessions(sessions: list[autotune.Session], feed: Mapping[str, np.ndarray], rounds: int) -> np.ndarray:
    """`[session][round]`, in ms. An untimed run warms the caches again before each."""

    def turn(session: autotune.Session) -> float:
        session.run(None, feed)
        return elapsed_ms(lambda: session.run(None, feed))

    race = Race[autotune.Session, float](sessions, rounds)
    race.run(turn, most=rounds)
    return np.array([race.results(session) for session in sessions])


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    arguments.add_argument("models", nargs="+", help="ONNX files that the shipped model was not trained on")
    arguments.add_argument("--threads", type=int, default=2)
    arguments.add_argument("--rounds", type=int, default=300)
    arguments.add_argument("--folder", type=Path, default=Path("build/benchmarks"), help="keeps the ten-minute plans")
    options = arguments.parse_args()
    rows = []
    options.folder.mkdir(parents=True, exist_ok=True)
    for model in options.models:
        ports = load_model(model).inputs
        feed = {p.name: np.random.default_rng(0).standard_normal(p.default_shape() or (), np.float32) for p in ports}
        plans = {flags: options.folder / f"{Path(model).stem}-{name}.plan.json" for name, flags in _PLANS.items()}
        seconds = {
            flags: timed_tuning(model, options.threads, flags, plan)
            for flags, plan in plans.items()
            if "600" not in flags or not plan.exists()
        }
        live, first_answer, runs = _live(model, options.threads, feed)
        seconds[f"best_of, settled after {runs} runs"] = first_answer
        sessions = {flags: autotune.Session(model, plan) for flags, plan in plans.items()} | {list(seconds)[-1]: live}
        times = np.log(race_sessions(list(sessions.values()), feed, options.rounds))
        for name, ours in zip(sessions, times, strict=True):
            slower = [_percentages(Margin.of(ours, theirs)) for theirs in (times[-2], times[0])]
            took = round(seconds[name], 1) if name in seconds else None
            rows.append([Path(model).stem, name, took, round(float(np.exp(np.median(ours))), 2), *slower])
    print(f"The median paired ratio of {options.rounds} rounds, and its 95% interval\n")
    print(render(["network", "plan", "seconds", "ms", "% slower than 10 minutes", "than budget 0"], rows, "table"))


def _percentages(margin: Margin) -> str:
    return f"{100 * margin.median:+.1f} ({100 * margin.low:+.1f} to {100 * margin.high:+.1f})"


if __name__ == "__main__":
    main()
