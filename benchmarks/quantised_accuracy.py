"""A trained classifier's accuracy in each quantised form, here and in ONNX Runtime's exact mode."""

import argparse
import sys
from pathlib import Path

import numpy as np
import onnxruntime

import autotune
from autotune.cli.output.tables import render
from benchmarks.photos import FORMS, Photos, logits, pixels, quantised, top1_percent


def exact_session(model: Path, threads: int) -> onnxruntime.InferenceSession:
    """Without this setting, its sums saturate on x86 CPUs that lack VNNI."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model, options)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("photos", type=Path, help=Photos.__doc__)
    arguments.add_argument("models", type=Path, nargs="+", help="float32 ONNX files")
    arguments.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    arguments.add_argument("--threads", type=int, default=2)
    arguments.add_argument("--folder", type=Path, default=Path("build/benchmarks"), help="for the quantised models")
    options = arguments.parse_args()
    photos, rows = Photos(options.photos), []
    paths = photos.evaluation
    for model in options.models:
        name = onnxruntime.InferenceSession(model).get_inputs()[0].name
        for form in options.forms:
            file = quantised(model, form, ({name: pixels(path)} for path in photos.calibration), options.folder)
            with autotune.Session(file, threads=options.threads) as session:
                ours = logits(session, paths)
            theirs = logits(exact_session(file, options.threads), paths)
            identical = round(100 * float(np.mean((ours == theirs).all(axis=1))), 1)
            rows.append([model.stem, form, top1_percent(ours, paths), top1_percent(theirs, paths), identical])
            print(*rows[-1], file=sys.stderr)
    print(render(["network", "form", "top-1", "onnxruntime's", "percent with the same bits"], rows, "table"))


if __name__ == "__main__":
    main()
