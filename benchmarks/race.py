"""Race conv-autotune against the other engines that are installed, and check their outputs in the same run."""

import multiprocessing
import os
import signal
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks.engines import ENGINES, PEERS, Array, Case, installed_peers

_TURN_SECONDS = 0.1
_PAUSE_SECONDS = 0.02
_TOLERANCE = 1e-4


def _serve(engine: str, case: Case, pipe: Connection) -> None:
    """Give the engine's output, then its median time over a short turn whenever asked."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # some engines chatter
    # The same cores for all: on a shared host, one can be a good deal slower than another for minutes.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: case.threads])
    name, _, checkout = engine.partition("@")
    sys.path[:0] = [checkout] * bool(checkout)
    try:
        run = ENGINES[name](case)
        pipe.send(run())
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}")
        return
    while pipe.recv():
        times, start = list[float](), time.perf_counter()
        run()  # warms the caches again after the others' turns
        while not times or time.perf_counter() - start < _TURN_SECONDS:
            before = time.perf_counter()
            run()
            times.append(time.perf_counter() - before)
        pipe.send(1e3 * float(np.median(times)))


class Contestant:
    """An engine in a process of its own, which is stopped between turns so that its idle threads cannot spin."""

    def __init__(self, engine: str, case: Case) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(engine, case, theirs), daemon=True)
        self._process.start()
        theirs.close()
        try:
            self.output: Array | str = self._pipe.recv()
        except EOFError:
            self.output = "its process died"
        self._signal(signal.SIGSTOP)

    def turn(self) -> float:
        self._signal(signal.SIGCONT)
        time.sleep(_PAUSE_SECONDS)
        self._pipe.send(True)
        time_ms = float(self._pipe.recv())
        self._signal(signal.SIGSTOP)
        return time_ms

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _signal(self, number: int) -> None:
        if self._process.pid and self._process.is_alive():
            os.kill(self._process.pid, number)


def race(case: Case, engines: list[str], rounds: int) -> tuple[dict[str, Array], dict[str, float]]:
    """Each engine's time in every round, and its largest error over ONNX Runtime's largest output."""
    started: dict[str, Contestant] = {}
    try:
        for engine in engines:
            started[engine] = Contestant(engine, case)
        outputs = {}
        for engine, contestant in started.items():
            if isinstance(contestant.output, str):
                print(f"{engine} cannot run {case.model.name}: {contestant.output}", file=sys.stderr)
            else:
                outputs[engine] = contestant.output.ravel()
        expected, names = outputs["onnxruntime"], list(outputs)
        errors = {
            name: float(np.abs(output - expected).max() / np.abs(expected).max()) for name, output in outputs.items()
        }
        times: dict[str, list[float]] = {name: [] for name in names}
        for number in range(rounds):
            for name in np.roll(names, number):
                times[name].append(started[name].turn())
        return {name: np.array(samples) for name, samples in times.items()}, errors
    finally:
        for contestant in started.values():
            contestant.close()


def main() -> None:
    # Not at the top: a contestant's process imports this module, and may want another checkout's package.
    from autotune.engine.system import this_machine
    from autotune.jit.target import host_target
    from autotune.report.tables import render
    from benchmarks.cases import cases, parser

    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=15)
    arguments.add_argument("--peers", default=",".join(installed_peers()), help="ONNX Runtime always runs")
    arguments.add_argument("--checkout", help="another checkout of this project, to race as well")
    options = arguments.parse_args()
    peers = [peer for peer in PEERS if peer == "onnxruntime" or peer in options.peers.split(",")]
    engines = ["tuned", "untuned", *([f"tuned@{options.checkout}"] if options.checkout else []), *peers]
    rows: list[list[Any]] = []
    best_ratios, agrees = [], True
    for label, case in cases(options):
        times, errors = race(case, engines, options.rounds)
        if "tuned" not in times or "untuned" not in times:
            raise SystemExit(1)
        ratios = {name: float(np.median(samples / times["tuned"])) for name, samples in times.items()}
        best_ratios.append(min(ratios[peer] for peer in peers if peer in ratios))
        error = max(errors["tuned"], errors["untuned"])
        agrees &= error <= _TOLERANCE
        for peer in peers:
            if not errors.get(peer, 0) <= _TOLERANCE:
                print(f"{peer} is off by {errors[peer]:.1e} on {label}", file=sys.stderr)
        medians = [round(float(np.median(times[name])), 2) if name in times else None for name in engines]
        untuned = float(np.median(times["onnxruntime"] / times["untuned"]))
        speedups = ratios["onnxruntime"], best_ratios[-1], untuned, *(ratios[name] for name in engines if "@" in name)
        rows.append([label, case.shape[0], case.threads, *medians, *np.round(speedups, 2), f"{error:.0e}"])
        print(*rows[-1], file=sys.stderr)

    machine = this_machine(host_target())
    versions = ", ".join(f"{peer} {version}" for peer, version in installed_peers().items() if peer in peers)
    print(f"{machine.cpu} ({machine.microarchitecture}, {machine.isa}), {machine.cores} cores. {versions}")
    print(f"Median ms, and the median ratio of {options.rounds} alternating rounds\n")
    speeds = ["x onnxruntime", "x fastest peer", "untuned x onnxruntime", *["x checkout"] * bool(options.checkout)]
    print(render(["network", "batch", "threads", *engines, *speeds, "error"], rows, "table"))
    print(f"\nGeometric mean against the fastest peer: {np.exp(np.mean(np.log(best_ratios))):.2f}x")
    if not agrees:
        raise SystemExit(f"our outputs differ from ONNX Runtime's by more than {_TOLERANCE}")


if __name__ == "__main__":
    main()
