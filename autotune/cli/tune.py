"""`tune-network`, which is also `autotune tune`."""

import os
import time
from pathlib import Path

import click

from autotune.cli import options
from autotune.errors import AutotuneError, printable
from autotune.graph.networks import NAMES
from autotune.problem import DEFAULT_BUDGET_SECONDS

_HELP = f"""Tune MODEL's convolutions on this machine, and write a plan for autotune.Session.

MODEL is an ONNX file, a list of shapes (benchdnn descriptors, MIOpenDriver lines or CSV), or a built-in network:
{", ".join(NAMES)}.

\b
Examples:
  tune-network resnet18
  tune-network model.onnx --threads 2 --input-shape 1,3,320,320 -o model.plan.json
  tune-network layers.csv --format csv
"""


@click.command(help=_HELP)
@click.argument("model")
@click.option("-o", "--output", metavar="PLAN", help="The plan to write.  [default: MODEL's name with .plan.json]")
@click.option("--db", metavar="FILE", help="The database of measurements.  [default: in the user's data folder]")
@click.option("--threads", type=int, help="The most that a layer may use.  [default: one for each usable core]")
@click.option(
    "--budget",
    type=float,
    default=DEFAULT_BUDGET_SECONDS,
    show_default=True,
    metavar="SECONDS",
    help="Wall-clock time for the whole command.",
)
@options.batch_size
@options.input_shapes
@options.weights
@click.option("--algorithms", metavar="LIST", help="Those to try.  [default: im2col,gemm,direct,winograd]")
@click.option(
    "--objective",
    type=click.Choice(["time", "energy", "edp"]),
    default="time",
    show_default=True,
    help="What to minimise. edp is energy times time.",
)
@click.option("--space", "spaces", multiple=True, metavar="FILE", help="A TOML file that overrides knobs' values.")
@click.option(
    "--format",
    type=click.Choice(["table", "csv", "json"]),
    default="table",
    show_default=True,
    help="How the layers print.",
)
def tune(
    model: str,
    output: str | None,
    db: str | None,
    threads: int | None,
    budget: float,
    batch_size: int | None,
    input_shapes: tuple[str, ...],
    weights: str | None,
    algorithms: str | None,
    objective: str,
    spaces: tuple[str, ...],
    format: str,
) -> None:
    started = time.perf_counter()
    from autotune import folders
    from autotune.files import check_writable

    output = f"{Path(model).stem}.plan.json" if output is None else output
    check_writable(output, "plan")
    for other in model, db or folders.default_database(), weights, *spaces:
        if other and os.path.realpath(output) == os.path.realpath(other):
            raise AutotuneError(f"the plan would overwrite {str(other)!r}: give -o another path")
    sizes, names = options.sizes(input_shapes), None if algorithms is None else algorithms.split(",")

    from autotune.report.tuning import layer_table, network_line
    from autotune.tuning.api import Request, run

    request = Request(model, threads, budget, db, batch_size, sizes, names, objective, spaces, weights, True)
    outcome = run(request, started)
    outcome.plan.save(output)
    click.echo(layer_table(outcome.plan, format))
    failed = f", of which {outcome.failed} failed" if outcome.failed else ""
    lines = [
        "",
        *map(network_line, outcome.plan.sizes),
        *(f"{op} runs in NumPy and takes {share:.0%} of the time" for op, share in outcome.numpy_shares.items()),
        f"Measured {outcome.measured} candidates{failed}, and reused {outcome.reused}. The plan is in {output}",
    ]
    click.echo("\n".join(map(printable, lines)), err=format != "table")
