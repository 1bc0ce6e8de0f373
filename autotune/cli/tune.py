"""`tune-network`, which is also `autotune tune`."""

import os
import time
from pathlib import Path
from typing import Any

import click

from autotune.cli import options
from autotune.errors import AutotuneError, NewerFormatError, warn
from autotune.files import check_apart, check_writable, names_descriptor, read_bytes
from autotune.graph.networks import NAMES
from autotune.plan import Plan
from autotune.plans import folder
from autotune.problem import DEFAULT_BUDGET_SECONDS

_HELP = f"""Tune MODEL's convolutions on this machine, and write a plan for autotune.Session.

MODEL is an ONNX file, a list of shapes (benchdnn descriptors, MIOpenDriver lines or CSV), or a built-in network:
{", ".join(NAMES)}.

\b
Examples:
  tune-network resnet18
  tune-network model.onnx --threads 2 --input-shape 1,3,320,320 -o model.plan.json
  tune-network model.onnx --max-latency 40 --cpus 4-7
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
    help=f"The most wall-clock time for the whole command. 0 only predicts.  [default: {DEFAULT_BUDGET_SECONDS}]",
)
@click.option("--exhaustive", is_flag=True, help="Measure every legal candidate, with no time limit but --budget.")
@options.seed
@options.cost_model
@options.batch_size
@options.input_shapes
@options.weights
@click.option("--algorithms", metavar="LIST", help="Those to try.  [default: im2col,gemm,direct,winograd]")
@click.option(
    "--objective",
    type=click.Choice(["time", "energy", "edp"]),
    help="What to minimise. edp is energy times time.  [default: time, or energy with --max-latency]",
)
@click.option(
    "--max-latency", type=float, metavar="MS", help="A deadline for the whole network, met with least energy."
)
@options.energy
@options.cpus
@click.option("--space", "spaces", multiple=True, metavar="FILE", help="A TOML file that overrides knobs' values.")
@options.format
def tune(output: str | None, input_shapes: tuple[str, ...], algorithms: str | None, format: str, **given: Any) -> None:
    started = time.perf_counter()
    from autotune import folders

    output = f"{Path(given['model']).stem}.plan.json" if output is None else output
    if home := folder.is_folder(output) and output:
        output = str(_place_in(output, given["model"], given["cpus"]))
    check_writable(output, "plan")
    read = given["model"], given["db"] or folders.default_database(), given["weights"], given["cost_model"]
    check_apart(output, "plan", [*read, *given["spaces"]])
    sizes, names = options.sizes(input_shapes), None if algorithms is None else algorithms.split(",")

    from autotune.report.plan import layer_table
    from autotune.report.tuning import summary
    from autotune.tuning.api import Request, run

    outcome = run(
        Request(
            input_shapes=sizes, algorithms=names, existing=_existing(output) or home or None, progress=True, **given
        ),
        started,
    )
    outcome.plan.save(output)
    click.echo(layer_table(outcome.plan, format))
    options.below_table(summary(outcome, output), format)


def _place_in(output: str, model: str, cpus: str | None) -> Path:
    from autotune.engine.affinity import checked_cpus, pinned
    from autotune.engine.system import this_machine
    from autotune.jit.target import host_target

    with pinned(checked_cpus(cpus)):
        return folder.place_in(output, this_machine(host_target()), Path(model).name)


def _existing(path: str) -> Plan | None:
    # /dev/stdout may lead to a file, but not to an earlier plan.
    if not os.path.isfile(path) or not os.path.getsize(path) or names_descriptor(path):
        return None
    try:
        return Plan.load(path)
    except NewerFormatError:
        raise
    except AutotuneError as error:
        if b'"pinned"' in read_bytes(path, "plan").replace(b"\0", b""):
            raise AutotuneError(f"{error}. It has pins, so it is not replaced: correct it, or delete it") from None
        warn(f"what is at the output path will be replaced, with no race against it: {error}")
        return None
