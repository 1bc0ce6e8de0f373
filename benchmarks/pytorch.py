"""Race `torch.compile(backend="autotune")`, with no plan, against PyTorch's own ways to run a module."""

import argparse
import copy
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from autotune.cli.output.tables import render
from autotune.core.accuracy import TOLERANCE
from autotune.tuning.measure.race import Race, elapsed_ms
from benchmarks.cases import numbers
from benchmarks.torch_models import MODULES, built

_PAUSE = 0.05  # seconds, in which the last entrant's threads stop spinning
_RUNS = 3  # timed in each turn


def _entrants(module: Any, image: Any) -> dict[str, Callable[[], Any]]:
    """Ours, and then eager PyTorch."""
    ours = torch.compile(copy.deepcopy(module), backend="autotune")
    inductor = torch.compile(copy.deepcopy(module), options={"freezing": True})
    last = copy.deepcopy(module).to(memory_format=torch.channels_last)
    last_image = image.contiguous(memory_format=torch.channels_last)
    return {
        "autotune": lambda: ours(image),
        "eager": lambda: module(image),
        "channels_last": lambda: last(last_image),
        "inductor": lambda: inductor(image),
    }


def _turn(run: Callable[[], Any]) -> float:
    time.sleep(_PAUSE)
    run()
    return float(np.median([elapsed_ms(run) for _ in range(_RUNS)]))


def _row(name: str, threads: int, rounds: int) -> dict[str, Any]:
    torch.compiler.reset()
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    entrants = _entrants(built(name, torch.randn(2, 3, 224, 224)), torch.randn(1, 3, 224, 224))
    found, expected, *_ = [run() for run in entrants.values()]
    race = Race[Callable[[], Any], float](entrants.values(), rounds)
    race.run(_turn, most=rounds)
    times = np.array([race.results(run) for run in entrants.values()])
    return {
        "network": name,
        "threads": threads,
        **dict(zip(entrants, np.median(times, axis=1).round(2), strict=True)),
        "x fastest": np.median(times[1:] / times[0], axis=1).min().round(2),
        "error": float((found - expected).abs().max() / expected.abs().max()),
    }


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    arguments.add_argument("models", nargs="*", default=list(MODULES))
    arguments.add_argument("--threads", type=numbers, default="1,2")
    arguments.add_argument("--rounds", type=int, default=9)
    options = arguments.parse_args()
    rows = []
    for name in options.models:
        for threads in options.threads:
            with torch.no_grad():
                rows.append(_row(name, threads, options.rounds))
            print(*rows[-1].values(), file=sys.stderr)
    print(f"PyTorch {torch.__version__}. Median ms, and the median ratio of {options.rounds} alternating rounds\n")
    print(render(list(rows[0]), [list(row.values()) for row in rows], "table"))
    if not all(row["error"] <= TOLERANCE for row in rows):
        raise SystemExit(f"our outputs differ from eager PyTorch's by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
