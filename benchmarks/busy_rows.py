"""Race the default against plans made from rows that were stored beside three busy processes for each core."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import autotune
from autotune.cli.output.tables import render
from autotune.graph.model import load_model
from autotune.tuning.measure.paired import Margin
from benchmarks.crowding import busy
from benchmarks.tuning import race_sessions

BUSY_A_CORE = 3
_MOST_BEHIND = 0.02


def _tune(model: str, threads: int, budget: float, db: Path, plan: Path, checkout: Path | None = None) -> None:
    """Run the command, from another checkout's code if one is given."""
    options = {"--threads": threads, "--budget": budget, "--db": db, "-o": plan}
    command = [sys.executable, "-m", "autotune", "tune", model, *(str(word) for it in options.items() for word in it)]
    environment = os.environ | ({"PYTHONPATH": str(checkout)} if checkout else {})
    ended = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stderr)


def _plans(model: str, options: argparse.Namespace, folder: Path) -> dict[str, Path]:
    """Store the rows, unless they are given, and make each plan from a copy of them."""
    rows = options.db or folder / "busy.db"
    plans = {}
    if not options.db:
        plans["tuned while busy"] = folder / "busy.json"
        with busy(BUSY_A_CORE * len(os.sched_getaffinity(0))):
            _tune(model, options.threads, options.busy_budget, rows, folder / "busy.json", options.stored_by)
    for budget in options.budgets:
        copy = folder / f"{budget}.db"
        plan = folder / f"{budget}.json"
        shutil.copyfile(rows, copy)
        _tune(model, options.threads, budget, copy, plan)
        plans[f"--budget {budget:g} from those rows"] = plan
    return plans


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    arguments.add_argument("models", nargs="+", help="ONNX files or built-in networks")
    arguments.add_argument("--threads", type=int, default=2)
    arguments.add_argument("--rounds", type=int, default=300)
    arguments.add_argument("--busy-budget", type=float, default=45, help="seconds of tuning beside the busy processes")
    arguments.add_argument("--budgets", type=float, nargs="+", default=[0, 20], help="of the plans made afterwards")
    source = arguments.add_mutually_exclusive_group()
    source.add_argument("--db", type=Path, help="rows that were stored so already. The file is left as it is")
    source.add_argument("--stored-by", type=lambda text: Path(text).resolve(), help="another checkout, to store them")
    options = arguments.parse_args()
    table = []
    worst = 0.0
    for name in options.models:
        model = os.path.abspath(name) if os.path.exists(name) else name
        random = np.random.default_rng(0)
        feed = {p.name: random.standard_normal(p.default_shape() or (), np.float32) for p in load_model(model).inputs}
        with tempfile.TemporaryDirectory() as folder:
            plans = _plans(model, options, Path(folder))
            sessions = [autotune.Session(model, plan) for plan in plans.values()]
        default_ms, *times = race_sessions(
            [autotune.Session(model, threads=options.threads), *sessions], feed, options.rounds
        )
        for label, ours_ms in zip(plans, times, strict=True):
            margin = Margin.of(np.log(ours_ms), np.log(default_ms))
            worst = max(worst, margin.median)
            behind = (round(100 * figure, 1) for figure in margin[:3])
            table.append([Path(model).stem, label, round(float(np.median(ours_ms)), 2), *behind])
    print(f"Against the default: the median paired ratio of {options.rounds} rounds, and its 95% interval\n")
    print(render(["network", "plan", "ms", "% slower", "low", "high"], table, "table"))
    if worst > _MOST_BEHIND:
        sys.exit(f"\nA plan is more than {_MOST_BEHIND:.0%} behind the default")


if __name__ == "__main__":
    main()
