"""Race this checkout against another, such as the last release, with that checkout's plans and with none."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from autotune.cli.output.tables import render
from autotune.system import cores
from autotune.tools.benchmark.engines import OURS
from autotune.tools.benchmark.race import Entrant, Length, race
from benchmarks.cases import Case, cases, parser


def _plan_by(checkout: Path, case: Case, budget: float, folder: Path) -> Path:
    """The other checkout's plan, which it tunes now unless `folder` has it. Both can read that."""
    plan = folder / f"{case.model.stem}-batch{case.shape[0]}-threads{case.threads}.plan.json"
    if not plan.exists():
        folder.mkdir(parents=True, exist_ok=True)
        options = {"threads": case.threads, "batch-size": case.shape[0], "budget": budget, "db": folder / "tuning.db"}
        command = ["autotune", "tune", case.model, "-o", plan, *(f"--{key}={value}" for key, value in options.items())]
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        subprocess.run([sys.executable, "-m", *map(str, command)], cwd=checkout, env=environment, check=True)
    return plan


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--checkout", type=lambda text: Path(text).resolve(), required=True)
    arguments.add_argument("--rounds", type=int, default=30)
    options = arguments.parse_args()
    budget, options.budget = options.budget, 0
    folder = options.folder.resolve() / "checkout"
    planned = [(label, case, _plan_by(options.checkout, case, budget, folder)) for label, case in cases(options)]
    rows = []
    for label, case, plan in planned:
        entrants = {
            "ours, plan": Entrant(OURS, str(plan)),
            "theirs, plan": Entrant(OURS, str(plan), str(options.checkout)),
            "ours, none": Entrant(OURS),
            "theirs, none": Entrant(OURS, None, str(options.checkout)),
        }
        cpus, length = cores.first_cpus(case.threads), Length(warmup=1, rounds=options.rounds)
        results = race(entrants, case.model, case.feed(), case.outputs, case.threads, cpus, length)
        row: list[object] = [label, case.threads]
        for mode in "plan", "none":
            ours, theirs = results[f"ours, {mode}"], results[f"theirs, {mode}"]
            row += round(float(np.median(ours.times_ms)), 2), round(100 * (ours.ratio_to(theirs) - 1), 1)
        rows.append(row)
        print(*row, file=sys.stderr)
    print(f"Our median ms, and the median paired ratio to the other checkout over {options.rounds} rounds\n")
    print(render(["network", "threads", "with its plan", "% slower", "with none", "% slower"], rows, "table"))


if __name__ == "__main__":
    main()
