"""What `autotune run` prints."""

from collections.abc import Iterator

from autotune.cli.output.tables import render
from autotune.core.rows import rounded
from autotune.core.wording import counted
from autotune.errors import AutotuneError
from autotune.tools.classify.job import RunOptions, RunResult

_STAGES = "load", "compile", "prepare", "infer"
_UNDECIDED = (
    "lies in 0 to 1 but does not add up to 1, so it may hold logits or probabilities: "
    "give --scores logits or --scores probabilities"
)


def class_table(request: RunOptions, outcome: RunResult, format: str) -> str:
    """A row for each of a sample's top classes. For other models, a row for each output."""
    ranking = outcome.ranking
    names = outcome.labels.names if outcome.labels else None
    if outcome.outputs and not ranking:
        return render(("output", "type", "first_batch_shape"), outcome.outputs, format)
    # With -o, the raw outputs are the result, and they are right either way.
    if ranking and ranking.kind is None and request.top and not request.output:
        raise AutotuneError(f"output {ranking.output!r} {_UNDECIDED}")
    columns = ["sample", "rank", "class"]
    if names:
        columns.append("label")
    columns.append("probability")
    if request.truth is not None:
        columns.append("true_class")
    rows = []
    for answer in ranking.answers if ranking else ():
        scores = ranking.probabilities(answer) if ranking else []
        for rank, (index, score) in enumerate(zip(answer.classes, scores, strict=True), 1):
            cells = {"sample": answer.sample.name, "rank": rank, "class": index, "label": names and names[index]}
            cells |= {"probability": score and rounded(score, 6), "true_class": answer.true_class}
            rows.append([cells[column] for column in columns])
    return render(columns, rows, format)


def summary_table(request: RunOptions, outcome: RunResult, format: str) -> str:
    figures = _figures(request, outcome)
    if format == "table":
        return render(("figure", "value"), figures.items(), format)
    return render(list(figures), [list(figures.values())], format)


def _figures(request: RunOptions, outcome: RunResult) -> dict[str, object]:
    ranking = outcome.ranking
    labelled = ranking.labelled if ranking else 0
    return {
        "samples": outcome.samples,
        "skipped": outcome.skipped,
        "batch_size": outcome.batch_size,
        "batches": outcome.batches,
        "padding": outcome.padding,
        "preset": outcome.images.preset.label if outcome.images else None,
        "labelled": labelled,
        **{f"top{k}_accuracy": ranking.right(k) / labelled if ranking and labelled else None for k in (1, 5)},
        "weights": "seeded" if request.is_seeded else "given",
        **{f"{stage}_s": outcome.seconds[stage] for stage in _STAGES},
        "samples_per_s": _rate(outcome, "infer"),
        "samples_per_s_with_prepare": _rate(outcome, "prepare", "infer"),
    }


def _rate(outcome: RunResult, *stages: str) -> float | None:
    return outcome.samples / sum(outcome.seconds[stage] for stage in stages) if outcome.samples else None


def summary(request: RunOptions, outcome: RunResult) -> Iterator[str]:
    skipped = f" Skipped {counted(outcome.skipped, 'input')} that could not be read." if outcome.skipped else ""
    if not outcome.samples:
        yield f"Ran nothing.{skipped}"
        return
    padding = f", with {outcome.padding} of padding that is not counted" if outcome.padding else ""
    batches = counted(outcome.batches, "batch", "es")
    yield f"Ran {counted(outcome.samples, 'sample')} in {batches} of up to {outcome.batch_size}{padding}.{skipped}"
    if images := outcome.images:
        as_bytes = ", left as bytes" if images.dtype == "uint8" else ""
        yield f"Images: {images.label}{as_bytes}"
    if ranking := outcome.ranking:
        output = f"output {ranking.output!r}"
        sources = {"logits": f"the softmax of {output}", "probabilities": f"{output} as it is"}
        yield f"Probabilities: {sources[ranking.kind] if ranking.kind else f'unknown, since {output} {_UNDECIDED}'}"
        if labelled := ranking.labelled:
            shares = (f"top-{k} {ranking.right(k) / labelled:.2%} ({ranking.right(k)} of {labelled})" for k in (1, 5))
            heading = "Accuracy with seeded weights" if request.is_seeded else "Accuracy"
            yield f"{heading}: {', '.join(shares)}"
    load, compile, prepare, infer = (f"{outcome.seconds[stage]:.3f} s" for stage in _STAGES)
    yield f"Time: loading the model {load}, compiling {compile}, preparing {prepare}, inferring {infer}"
    yield (
        f"Speed: {_rate(outcome, 'infer'):.1f} samples/s inferring, "
        f"{_rate(outcome, 'prepare', 'infer'):.1f} with preparing"
    )
    if request.output:
        yield f"The outputs are in {request.output}"
    elif not ranking:
        yield "No output was read as class scores. Save the outputs with -o FILE.npz"
