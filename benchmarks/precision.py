"""Tune trained classifiers within error bounds, and compare them with float32 and the peers' narrow types."""

import argparse
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import autotune
from autotune.cli.output.tables import render
from autotune.core.arrays import Floats
from autotune.graph.model import load_model
from autotune.system import cores
from autotune.tools.benchmark.engines import OURS, Case, load
from autotune.tools.benchmark.race import Entrant, Length, installed_peers, race
from benchmarks.photos import Photos, pixels, quantised, top1_percent

_COLUMNS = "network", "plan", "tuning_s", "error", "top-1", "time_ms", "x float32 plan"


def _plan(model: Path, bound: float | None, photos: Photos, folder: Path, threads: int) -> tuple[Path, int | None]:
    """Its file, and the seconds that it took if it was missing. Each tuning starts with an empty database."""
    path = folder / f"{model.stem}.{bound or 'float32'}.{threads}.plan.json"
    if path.exists():
        return path, None
    samples, database = folder / "calibration", path.with_suffix(".db")
    samples.mkdir(parents=True, exist_ok=True)
    for photo in photos.calibration:
        shutil.copy(photo, samples)
    database.unlink(missing_ok=True)
    start = time.perf_counter()
    autotune.tune(model, inputs=samples, max_error=bound, threads=threads, db=database, progress=True).save(path)
    return path, round(time.perf_counter() - start)


def _error(found: Floats, expected: Floats) -> float:
    return round(float(np.linalg.norm(found - expected) / np.linalg.norm(expected)), 4)


def _rows(model: Path, options: argparse.Namespace) -> list[list[Any]]:
    photos, threads, loaded = Photos(options.photos), options.threads, load_model(model)
    name = loaded.inputs[0].name
    int8_file = quantised(model, "qdq", ({name: pixels(path)} for path in photos.calibration), options.folder)
    plans = {bound: _plan(model, bound, photos, options.folder, threads) for bound in (None, *options.bounds)}
    entrants = {str(bound or "float32"): Entrant(OURS, str(path)) for bound, (path, _) in plans.items()}
    entrants["int8 file"] = Entrant(OURS, model=int8_file)
    entrants["int8 file, onnxruntime"] = Entrant("onnxruntime", model=int8_file)
    if "openvino" in installed_peers():
        entrants["openvino's default"] = Entrant("openvino", may_narrow=True)
    feed, outputs = {name: pixels(photos.evaluation[0])}, [port.name for port in loaded.outputs]
    length = Length(warmup=1, rounds=options.rounds)
    results = race(entrants, model, feed, outputs, threads, cores.first_cpus(threads), length)

    def logits(entrant: Entrant) -> Floats:
        file = str(entrant.model or model)
        case = Case(
            entrant.engine,
            file,
            [name],
            outputs,
            cores.usable_cores(),
            cpus=[],
            folder="",
        )
        run, _ = load(replace(case, plan=entrant.plan, may_narrow=entrant.may_narrow), feed)
        return np.concatenate([run({name: pixels(path)})[0] for path in photos.evaluation])

    seconds = {str(bound or "float32"): spent for bound, (_, spent) in plans.items()}
    expected, rows = logits(Entrant("onnxruntime")), []
    for label, entrant in entrants.items():
        found = logits(entrant)
        accuracy = _error(found, expected), top1_percent(found, photos.evaluation)
        speed = np.median(results[label].times_ms), results["float32"].ratio_to(results[label])
        rows.append([model.stem, label, seconds.get(label), *accuracy, *np.round(speed, 2)])
        print(*rows[-1], file=sys.stderr)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEG files that are named by their class")
    parser.add_argument("models", type=Path, nargs="+", help="trained ImageNet classifiers, in float32")
    parser.add_argument("--bounds", type=lambda text: [*map(float, text.split(","))], default=[0.005, 0.05])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"), help="for plans and quantised models")
    options = parser.parse_args()
    print(render(_COLUMNS, [row for model in options.models for row in _rows(model, options)], "table"))


if __name__ == "__main__":
    main()
