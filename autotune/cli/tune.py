"""`tune-network`, which is also `autotune tune`."""

import time
from typing import Any

import click

from autotune.cli import image_options, options
from autotune.graph.zoo import NAMES
from autotune.tuning.budget import DEFAULT_BUDGET_SECONDS, PRECISION_BUDGET_SECONDS

_HELP = f"""Tune MODEL's convolutions and matrix products on this machine, and write a plan for autotune.Session.

MODEL is an ONNX file, a list of shapes (benchdnn descriptors, MIOpenDriver lines or CSV), or a built-in network:
{", ".join(NAMES)}.

\b
Examples:
  tune-network resnet18
  tune-network model.onnx --threads 2 --input-shape 1,3,320,320 -o model.plan.json
  tune-network model.onnx --inputs recording/
  tune-network model.onnx --inputs photos/ --max-error 0.03
  tune-network model.onnx --max-latency 40 --cpus 4-7
  tune-network model.onnx --cluster tcp://10.0.0.1:8786 -o plans/
  tune-network layers.csv --format csv
"""


@click.command(help=_HELP)
@click.argument("model")
@click.option(
    "-o",
    "--output",
    metavar="PLAN",
    help="The plan to write, or to beat. In a folder/, each CPU gets its own.  [default: MODEL's name with .plan.json]",
)
@click.option("--db", metavar="FILE", help="The database of measurements.  [default: in the user's data folder]")
@click.option("--threads", type=int, help="The most that a layer may use.  [default: one for each usable core]")
@click.option(
    "--budget",
    type=float,
    metavar="SECONDS",
    help="The most wall-clock time for the whole command. 0 only predicts.  "
    f"[default: {DEFAULT_BUDGET_SECONDS}, or {PRECISION_BUDGET_SECONDS} with an error bound]",
)
@click.option("--exhaustive", is_flag=True, help="Measure every legal candidate, with no time limit but --budget.")
@options.seed
@options.cost_model
@options.batch_size
@options.input_shapes
@options.inputs
@options.weights
@click.option(
    "--algorithms",
    metavar="LIST",
    help="Those to try, of im2col,gemm,direct,winograd.  [default: the earlier plan's, or all]",
)
@click.option(
    "--objective",
    type=click.Choice(["time", "energy", "edp"]),
    help="What to minimise. edp is energy times time.  [default: time, or energy with --max-latency]",
)
@click.option(
    "--max-latency", type=float, metavar="MS", help="A deadline for the whole network, met with least energy."
)
@click.option(
    "--max-error",
    type=float,
    metavar="SHARE",
    help="Let layers run in int16 or int8, within this relative RMS error of each output on --inputs, such as 0.03.",
)
@click.option("--max-drop", type=float, metavar="POINTS", help="The same, within a loss of top-1 against --truth.")
@image_options.truth
@image_options.images
@options.energy
@options.cpus
@click.option("--space", "spaces", multiple=True, metavar="FILE", help="A TOML file that overrides knobs' values.")
@click.option(
    "--cluster", metavar="ADDRESS", help="Tune on a trusted Dask cluster's workers, for each kind of machine there."
)
@click.option(
    "--machine",
    metavar="NAME",
    help="With --budget 0, plan for this machine of the database: its fingerprint or its CPU.",
)
@options.format
def tune(
    output: str | None,
    input_shapes: tuple[str, ...],
    algorithms: str | None,
    cluster: str | None,
    format: str,
    **given: Any,
) -> None:
    started = time.perf_counter()
    sizes = options.sizes(input_shapes)
    names = None if algorithms is None else algorithms.split(",")

    from autotune.cli.output.plan import layer_table
    from autotune.cli.output.tuning import summary
    from autotune.tuning.destination import Destinations
    from autotune.tuning.options import TuningOptions

    request = TuningOptions(input_shapes=sizes, algorithms=names, existing=None, progress=True, **given)
    destinations = Destinations(output)
    if cluster is None:
        from autotune.tuning.api import run

        outcomes = [run(request, started, destinations.existing)]
    else:
        from autotune.tuning.cluster.api import run_on_cluster

        outcomes = run_on_cluster(request, cluster, started, destinations.settle)
    saved = [destinations.save(outcome.plan) for outcome in outcomes]
    click.echo(layer_table([outcome.plan for outcome in outcomes], format, names_machines=cluster is not None))
    names_machine = cluster is not None or request.machine is not None
    for outcome, path in zip(outcomes, saved, strict=True):
        options.below_table(summary(outcome, path, given["model"], names_machine), format)
