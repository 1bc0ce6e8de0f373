"""`autotune run`: a model's answers for images and arrays, with their accuracy and the time spent."""

from typing import Any

import click

from autotune.cli import image_options, options
from autotune.errors import AutotuneError
from autotune.files.access import check_writable


@click.command()
@click.argument("model")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option(
    "--top", type=click.IntRange(min=0), metavar="N", default=5, show_default=True, help="Classes for each sample."
)
@image_options.truth
@click.option(
    "--scores",
    type=click.Choice(["auto", "logits", "probabilities"]),
    default="auto",
    show_default=True,
    help="What the model gives. Only logits go through a softmax.",
)
@click.option("-o", "--output", metavar="FILE.npz", help="Save the model's raw outputs.")
@click.option("--summary", "only_summary", is_flag=True, help="Print the counts, accuracy and times as the table.")
@options.format
@image_options.images
@click.option("--batch-size", type=int, help="For a free batch dimension.  [default: the plan's, or 1]")
@options.weights
@options.plan
@options.strict
@options.threads
@options.cpus
def run(only_summary: bool, format: str, **given: Any) -> None:
    """Run MODEL on images, .npy or .npz files, folders or a recording, and print the top classes and the time spent.

    MODEL is an ONNX file or a built-in network. Images are resized, cropped and normalised. A .npy file holds one
    sample or a batch, ready to feed. An input that cannot be read is named and skipped, and the exit status is then 1.

    \b
    Examples:
      autotune run model.onnx cat.jpg --labels classes.txt
      autotune run resnet50 val --weights model.safetensors --truth val --batch-size 64
      autotune run model.onnx photos --truth truth.csv --summary --format json
      autotune run segmenter.onnx batch.npy -o outputs.npz
    """
    if (output := given["output"]) is not None:
        if not output.lower().endswith(".npz"):
            raise AutotuneError(f"-o {output!r} will hold several named arrays: end its name with .npz")
        check_writable(output, "outputs file")

    from autotune.cli.output.classes import class_table, summary, summary_table
    from autotune.tools.classify import job

    request = job.RunOptions(**given)
    outcome = job.run(request)
    click.echo((summary_table if only_summary else class_table)(request, outcome, format))
    if not (only_summary and format == "table"):
        options.below_table(summary(request, outcome), format)
    if outcome.skipped:
        click.get_current_context().exit(1)
