"""How long a tuning really takes: beside three busy processes for each core, and on a very long list of shapes."""

import argparse
import tempfile
from pathlib import Path
from random import Random

from autotune.cli.output.tables import render
from autotune.system import cores
from benchmarks.busy_rows import BUSY_A_CORE
from benchmarks.crowding import busy
from benchmarks.tuning import timed_tuning


def _shape_list(count: int) -> str:
    """Distinct, seeded layers, as CSV."""
    random, rows = Random(0), set[str]()
    while len(rows) < count:
        inputs, outputs = (8 * random.randint(1, 64) for _ in range(2))
        kernel = random.choice((1, 3, 5))
        rows.add(f"{inputs},{outputs},{random.randint(7, 56)},{kernel},{random.choice((1, 2))},{kernel // 2}")
    return "\n".join(["in_channels,out_channels,in_size,kernel,stride,pad", *sorted(rows)])


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    arguments.add_argument("models", nargs="*", help="ONNX files or built-in networks, to tune on a busy machine")
    arguments.add_argument("--busy-budget", type=float, default=20)
    arguments.add_argument("--shapes", type=int, default=3000)
    arguments.add_argument("--list-budget", type=float, default=5)
    options = arguments.parse_args()
    threads, rows = cores.usable_cores(), list[list[object]]()
    with tempfile.TemporaryDirectory() as folder:
        plan, shapes = Path(folder, "plan.json"), Path(folder, "shapes.csv")
        for model in options.models:
            with busy(BUSY_A_CORE * threads):
                seconds = timed_tuning(model, threads, f"--budget {options.busy_budget}", plan)
            rows.append([f"{Path(model).stem}, busy", options.busy_budget, round(seconds, 1)])
        shapes.write_text(_shape_list(options.shapes))
        seconds = timed_tuning(str(shapes), threads, f"--budget {options.list_budget}", plan)
        rows.append([f"{options.shapes} shapes, idle", options.list_budget, round(seconds, 1)])
    print(render(["tuning", "budget", "seconds"], rows, "table"))


if __name__ == "__main__":
    main()
