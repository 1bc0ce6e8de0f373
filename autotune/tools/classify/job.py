"""One `autotune run`, from its options to its answers and where the time went."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from autotune.datasets.arrays import is_array
from autotune.datasets.batches import Batch, batches
from autotune.datasets.declarations import Declarations
from autotune.datasets.images import ImageInput
from autotune.datasets.intake import Intake
from autotune.datasets.labels import Labels
from autotune.datasets.presets import ImageOptions
from autotune.datasets.samples import find_files, split_arrays
from autotune.datasets.truth import Truth, class_count
from autotune.errors import AutotuneError, warn
from autotune.graph.model import load_model
from autotune.graph.zoo import NAMES
from autotune.session.session import Session
from autotune.tools.classify.outputs import Outputs
from autotune.tools.classify.ranking import Ranking


@dataclass(frozen=True)
class RunOptions:
    model: str
    inputs: Sequence[str]
    plan: str | None
    threads: int | None
    weights: str | None
    cpus: str | None
    batch_size: int | None
    images: ImageOptions
    top: int
    scores: str
    labels: str | None
    truth: str | None
    truth_by: str | None
    output: str | None
    strict: bool = False

    @property
    def built_in(self) -> str | None:
        return self.model if self.model in NAMES and not os.path.isfile(self.model) else None

    @property
    def is_seeded(self) -> bool:
        return self.built_in is not None and self.weights is None


@dataclass
class RunResult:
    labels: Labels | None
    images: ImageInput | None = None
    ranking: Ranking | None = None  # None unless the model is a classifier
    outputs: list[tuple[str, str, str]] = field(default_factory=list)  # the first batch's: name, type, shape
    batch_size: int = 1
    samples: int = 0
    batches: int = 0
    padding: int = 0
    skipped: int = 0
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def skip(self, error: AutotuneError) -> None:
        self.skipped += 1
        warn(f"skipped: {error}")

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - start


def run(request: RunOptions) -> RunResult:
    outcome = RunResult(None if request.labels is None else Labels(request.labels))
    with outcome.timing("prepare"):
        files = find_files(
            request.inputs, request.truth, outcome.skip, lambda: load_model(request.model, request.weights)
        )
    with outcome.timing("load"):
        session = Session(
            request.model,
            request.plan,
            request.threads,
            weights=request.weights,
            cpus=request.cpus,
            strict=request.strict,
        )
        declared = Declarations() if request.built_in else Declarations.read(request.model)
    with session, Outputs() as kept:
        intake = Intake.of(session._inputs, (size.inputs for size in (session.plan.sizes if session.plan else ())))
        outcome.batch_size = intake.batch_size(request.batch_size)
        if not all(is_array(file.path) for file in files):
            outcome.images = intake.image_input(
                declared.preparation(request.images, request.built_in), request.images.size
            )
        elif request.images:
            warn("the options for images are ignored, since .npy files are fed as they are")
        with outcome.timing("prepare"):
            samples = list(split_arrays(files, intake.port, outcome.skip))
        truth = None
        if request.truth is not None and samples:
            truth = Truth(request.truth, samples, outcome.labels, request.truth_by)
        with tqdm(samples, unit="sample", leave=False, disable=None) as progress:
            stream = batches(progress, intake, outcome.images, outcome.batch_size, outcome.skip)
            for batch, outputs in _inferred(session, stream, outcome):
                if outcome.batches == 1:
                    outcome.outputs = [_described(name, output) for name, output in outputs.items()]
                    outcome.ranking = _ranking(request, declared, outputs, len(batch.values), outcome.labels, truth)
                if outcome.ranking:
                    _rank(outcome.ranking, batch, outputs)
                if request.output:
                    kept.add(batch, outputs)
        if request.output and outcome.samples:
            kept.save(request.output)
    if outcome.ranking:
        outcome.ranking.warn_of_bad_scores()
    if truth and request.is_seeded:
        warn(f"this accuracy is chance, since {request.model} has seeded weights: give trained ones with --weights")
    return outcome


def _inferred(session: Session, stream: Iterator[Batch], outcome: RunResult) -> Iterator[tuple[Batch, dict[str, Any]]]:
    [port] = session.get_inputs()
    names = [output.name for output in session.get_outputs()]
    last_shape = None
    while True:
        with outcome.timing("prepare"):
            batch = next(stream, None)
        if batch is None:
            return
        # A Session compiles inside its first run at a size, and forgets sizes that it has not met lately.
        if batch.values.shape != last_shape:
            with outcome.timing("compile"):
                session._compile({port.name: batch.values})
        with outcome.timing("infer"):
            outputs = session.run(None, {port.name: batch.values})
        last_shape = batch.values.shape
        outcome.batches += 1
        outcome.samples += len(batch.samples)
        outcome.padding += len(batch.values) - len(batch.samples)
        yield batch, dict(zip(names, outputs, strict=True))


def _described(name: str, output: Any) -> tuple[str, str, str]:
    if not hasattr(output, "dtype"):
        return name, type(output).__name__, ""
    return name, str(output.dtype), "x".join(map(str, output.shape))


def _ranking(
    request: RunOptions,
    declared: Declarations,
    outputs: Mapping[str, Any],
    batch: int,
    labels: Labels | None,
    truth: Truth | None,
) -> Ranking | None:
    for name, output in outputs.items():
        if (request.top or labels or truth) and (classes := class_count(output, batch)):
            if labels:
                labels.check(classes)
            true_classes = truth.classes(classes) if truth else {}
            return Ranking(name, classes, request.top, request.scores, declared.scores.get(name), true_classes)
    if labels or truth:
        raise AutotuneError(
            "--labels and --truth need a classifier, but no output is a row of scores for each sample: "
            "leave them out, and save the outputs with -o"
        )
    return None


def _rank(ranking: Ranking, batch: Batch, outputs: Mapping[str, Any]) -> None:
    if class_count(outputs[ranking.output], len(batch.values)) != ranking.classes:
        raise AutotuneError(
            f"output {ranking.output!r} changes its length at {batch.samples[0].name!r}, so it holds no classes: "
            "use --top 0, and save the outputs with -o"
        )
    ranking.add(batch.samples, outputs[ranking.output])
