"""Tune PP-OCR's detector and recogniser within an error bound, and read pages of other sizes with them."""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rapidocr_onnxruntime import RapidOCR

import autotune
from autotune.cli.output.tables import render
from autotune.core.arrays import Array
from autotune.graph.sample_inputs import Feed
from benchmarks.workloads import WORKLOADS, pages

_CALIBRATION_PAGES = 32
_TEST_PAGES = 16


class _Tap:
    """Stands in for a session, and keeps what passes through it."""

    def __init__(self, session: Any) -> None:
        self.session = session
        self.feeds: list[Feed] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.session, name)

    def run(self, names: Sequence[str], feed: Feed) -> Any:
        self.feeds.append(feed)
        return self.session.run(names, feed)


def _read(reader: RapidOCR, taps: Sequence[_Tap], images: Sequence[Array]) -> list[list[str]]:
    """Each page's lines. The taps are left with just these pages' feeds."""
    for tap in taps:
        tap.feeds = []
    return [[words for _, words, _ in reader(image)[0]] for image in images]


def _figures(model: Path, plan: autotune.Plan, tap: _Tap) -> list[Any]:
    """The error against ONNX Runtime on the tap's feeds, and the speed against float32 in alternating runs."""
    sessions = autotune.Session(model, threads=plan.threads), autotune.Session(model, plan)
    noise = signal = 0.0
    for feed in tap.feeds:
        [expected], _, [found] = (session.run(None, feed) for session in (tap.session, *sessions))
        noise += np.square(found - expected, dtype=np.float64).sum()
        signal += np.square(expected, dtype=np.float64).sum()
    seconds = np.zeros(len(sessions))
    for feed in tap.feeds:
        for place, session in enumerate(sessions):
            start = time.perf_counter()
            session.run(None, feed)
            seconds[place] += time.perf_counter() - start
    counts = [sum(layer.dtype.name == name for layer in plan.layers) for name in ("float32", "int16", "int8")]
    return [*counts, round(float(np.sqrt(noise / signal)), 4), round(seconds[0] / seconds[1], 2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-error", type=float, default=0.01)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"), help="for the plans")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    images = pages(np.random.default_rng(0), _CALIBRATION_PAGES + _TEST_PAGES)
    reader, taps = RapidOCR(), {}
    for name, engine in ("detector", reader.text_det.infer), ("recogniser", reader.text_rec.session):
        taps[name] = engine.session = _Tap(engine.session)
    models = {name: WORKLOADS[name].model(options.folder) for name in taps}

    paths = {name: options.folder / f"{name}.{options.max_error}.{options.threads}.plan.json" for name in taps}
    if missing := [name for name, path in paths.items() if not path.exists()]:
        _read(reader, list(taps.values()), images[:_CALIBRATION_PAGES])
    for name in missing:
        settings = {"max_error": options.max_error, "threads": options.threads, "db": options.folder / "ocr.db"}
        autotune.tune(models[name], inputs=taps[name].feeds, progress=True, **settings).save(paths[name])

    expected = _read(reader, list(taps.values()), images[_CALIBRATION_PAGES:])
    rows = [[name, *_figures(models[name], autotune.Plan.load(paths[name]), tap)] for name, tap in taps.items()]
    print(render(["model", "float32", "int16", "int8", "error", "x untuned float32"], rows, "table"))
    for name, tap in taps.items():
        tap.session = autotune.Session(models[name], paths[name])
    found = _read(reader, [], images[_CALIBRATION_PAGES:])
    pairs = [pair for ours, theirs in zip(found, expected, strict=True) for pair in zip(ours, theirs, strict=False)]
    same_pages = sum(ours == theirs for ours, theirs in zip(found, expected, strict=True))
    same_lines = sum(ours == theirs for ours, theirs in pairs)
    print(
        f"\nThe same text on {same_pages} of {_TEST_PAGES} pages, and {same_lines} of {sum(map(len, expected))} lines"
    )
    for ours, theirs in pairs:
        if ours != theirs:
            print(f"  {theirs!r} became {ours!r}")


if __name__ == "__main__":
    main()
