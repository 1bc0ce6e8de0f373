"""Race conv-autotune against the other engines that are installed, by the code behind `autotune bench --compare`."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from autotune.cli.output.tables import render
from autotune.core.accuracy import TOLERANCE
from autotune.graph.model import load_model
from autotune.jit.host import this_machine
from autotune.jit.target import host_target
from autotune.system import cores
from autotune.tools.benchmark.engines import OURS, PEERS
from autotune.tools.benchmark.race import Entrant, Length, installed_peers, race
from benchmarks.cases import cases, parser
from benchmarks.photos import quantised


def _in_int8(path: Path, folder: Path) -> Path:
    """Calibrated on noise, which is all that a model with random weights needs."""
    model = load_model(path)
    if any(node.op_type == "DequantizeLinear" for node in model.nodes):
        return path
    [port], random = model.inputs, np.random.default_rng(0)
    feeds = [{port.name: random.standard_normal(port.default_shape(1), np.float32)} for _ in range(4)]
    return quantised(path, "qdq", feeds, folder)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=15)
    arguments.add_argument("--peers", default=",".join(installed_peers()), help="ONNX Runtime always runs")
    arguments.add_argument("--int8", action="store_true", help="quantise each model first, unless it is already")
    options = arguments.parse_args()
    if options.int8:
        options.models = [str(_in_int8(Path(model), options.folder)) for model in options.models]
    peers = [peer for peer in PEERS if peer == "onnxruntime" or peer in options.peers.split(",")]
    engines = ["tuned", "untuned", *peers]
    rows: list[list[Any]] = []
    best_ratios, agrees = [], True
    for label, case in cases(options):
        plan = str(case.plan) if case.plan else None
        entrants = {"tuned": Entrant(OURS, plan), "untuned": Entrant(OURS)}
        entrants |= {peer: Entrant(peer) for peer in peers}
        where, length = cores.first_cpus(case.threads), Length(warmup=1, rounds=options.rounds)
        results = race(entrants, case.model, case.feed(), case.outputs, case.threads, where, length)
        ratios = {name: result.ratio_to(results["tuned"]) for name, result in results.items()}
        errors = {name: result.error_from(results["onnxruntime"]) for name, result in results.items()}
        best_ratios.append(min(ratios[peer] for peer in peers if peer in ratios))
        error = max(errors["tuned"], errors["untuned"])
        agrees &= error <= TOLERANCE or options.int8  # its sums may saturate
        for peer in peers:
            if not errors.get(peer, 0) <= TOLERANCE:
                print(f"{peer} is off by {errors[peer]:.1e} on {label}", file=sys.stderr)
        medians = [round(float(np.median(results[name].times_ms)), 2) if name in results else None for name in engines]
        untuned = results["onnxruntime"].ratio_to(results["untuned"])
        speedups = ratios["onnxruntime"], best_ratios[-1], untuned
        rows.append([label, case.shape[0], case.threads, *medians, *np.round(speedups, 2), f"{error:.0e}"])
        print(*rows[-1], file=sys.stderr)

    machine = this_machine(host_target())
    versions = ", ".join(f"{peer} {version}" for peer, version in installed_peers().items() if peer in peers)
    print(f"{machine.cpu} ({machine.microarchitecture}, {machine.isa}), {machine.cores} cores. {versions}")
    print(f"Median ms, and the median ratio of {options.rounds} alternating rounds\n")
    speeds = ["x onnxruntime", "x fastest peer", "untuned x onnxruntime"]
    print(render(["network", "batch", "threads", *engines, *speeds, "error"], rows, "table"))
    print(f"\nGeometric mean against the fastest peer: {np.exp(np.mean(np.log(best_ratios))):.2f}x")
    if not agrees:
        raise SystemExit(f"our outputs differ from ONNX Runtime's by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
