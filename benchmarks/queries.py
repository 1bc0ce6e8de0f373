"""Time `autotune db` on a database of made-up trials: python -m benchmarks.queries [--trials N] [--db FILE]"""

import argparse
import itertools
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from tabulate import tabulate

from autotune.core.conv_shape import ConvShape
from autotune.core.machine import Machine
from autotune.core.problem import Config, SizedProblem
from autotune.core.trial import Trial
from autotune.kernels.registry import ALGORITHMS, refusal
from autotune.store import Store

_LIMIT_S = 2
_RUNS = 3
_LAYERS = 120
_MACHINES = [Machine(f"Made-up CPU {n}", "znver3", "avx2", ("avx2", "fma"), 32, 512, 32768, 2 << n) for n in range(4)]
_SIZES, _CHANNELS = (7, 14, 28, 56, 112), range(32, 513, 32)
_PROBLEMS = [
    SizedProblem((ConvShape.parse(f"1x{inputs}x{size}x{size}->{outputs} {kernel}"),))
    for inputs, outputs, size, kernel in itertools.product(_CHANNELS, _CHANNELS, _SIZES, ("k1x1", "k3x3 p1", "k3x3 s3"))
]


def build(path: Path, count: int) -> None:
    rng = random.Random(0)
    with Store(path) as store:
        for name in "resnet18", *(f"network{n}" for n in range(49)):
            store.add_network(name, [(f"conv{n}", each) for n, each in enumerate(rng.sample(_PROBLEMS, _LAYERS))])
        share = -(-count // (len(_MACHINES) * len(_PROBLEMS)))
        for machine in _MACHINES:
            store.add(machine, *(trial for each in _PROBLEMS for trial in itertools.islice(_trials(each, rng), share)))


def _trials(problem: SizedProblem, rng: random.Random) -> Iterator[Trial]:
    names = [name for name in ALGORITHMS if not refusal(name, problem)]
    while True:
        name = rng.choice(names)
        params = {"tile": rng.choice(("6x2", "4x3")), "block": rng.randrange(200), "split": "pixels", "panels": 1}
        config = Config.of(name, params, rng.choice((1, 2)))
        generator = ALGORITHMS[name].version - (rng.random() < 0.1)
        if rng.random() < 0.01:
            yield Trial(problem, config, generator, "timed_out", "made up")
        else:
            ms = problem.flops / 1e8 * rng.uniform(1, 2) * (0.7 if name == "winograd" else 1)
            yield Trial(problem, config, generator, "ok", "", ms, 0.02, 9, rng.uniform(1, 1.1), 1, 15 * ms, "estimated")


def commands() -> list[list[str]]:
    documented = re.findall(
        r"```sql\n(.*?)```", (Path(__file__).parents[1] / "docs/reference/database.md").read_text(), re.S
    )
    named = [["machines"], ["networks"], ["best", _PROBLEMS[1].shape_text], ["winners", "resnet18"]]
    return [*named, *(["sql", sql] for sql in documented if "winners" in sql)]


def seconds(arguments: Sequence[str], path: Path) -> float:
    program = [sys.executable, "-c", "from autotune.cli.main import main; main()"]
    start = time.perf_counter()
    subprocess.run([*program, "db", *arguments, "--db", path], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1_000_000, help="at least this many")
    parser.add_argument("--db", type=Path, help="keep the database here, or use the one that an earlier run kept")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = options.db or Path(folder, "queries.db")
        if not path.exists():
            build(path, options.trials)
        print(f"{len(_MACHINES)} machines, {len(_PROBLEMS)} shapes, {path.stat().st_size / 1e6:.0f} MB")
        times = {" ".join(" ".join(each).split()): [seconds(each, path) for _ in range(_RUNS)] for each in commands()}
    rows = [(text[:80], statistics.median(runs), max(runs)) for text, runs in times.items()]
    print(tabulate(rows, ["autotune db", "median s", "worst s"], floatfmt=".2f"))
    if any(median > _LIMIT_S for _, median, _ in rows):
        sys.exit(f"a command took over {_LIMIT_S} s")


if __name__ == "__main__":
    main()
