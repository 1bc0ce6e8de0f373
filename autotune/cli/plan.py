"""`autotune plan`: show, compare, explain, pin and check plans."""

import os
import re
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import click

from autotune.cli import image_options, options
from autotune.datasets.presets import ImageOptions
from autotune.errors import AutotuneError, printable

if TYPE_CHECKING:
    from autotune.plan.plan import Plan
    from autotune.session.loaded_model import LoadedModel

_MOST_SIZES_NAMED = 8
_TOLERANCE = 1e-4

_plan = click.argument("path", metavar="PLAN")
_output = click.option("-o", "--output", metavar="PLAN", help="Where to write the result.  [default: over PLAN]")


@click.group()
def plan() -> None:
    """Look into a plan, or change one.

    PLAN is a plan's file, or a folder, which stands for this machine's plan in it. LAYER is a layer's name, its shape,
    or its number in 'plan show'.

    \b
    Example:
      autotune plan show model.plan.json
    """


@plan.command()
@_plan
@options.format
def show(path: str, format: str) -> None:
    """List each layer's choice and figures.

    \b
    Example:
      autotune plan show model.plan.json --format csv
    """
    from autotune.cli.output.plan import detailed_table, facts
    from autotune.plan.plan import Plan

    found = Plan.load(path)
    click.echo(detailed_table(found, format))
    options.below_table(facts(found), format)


@plan.command()
@click.argument("old")
@click.argument("new")
@options.format
def diff(old: str, new: str, format: str) -> None:
    """List the layers that run differently in two plans.

    \b
    Example:
      autotune plan diff before.plan.json after.plan.json
    """
    from autotune.plan.plan import Plan

    _show_changes(Plan.load(old), Plan.load(new), format)


@plan.command()
@_plan
@click.argument("layer")
@options.database
@options.format
def explain(path: str, layer: str, database: str | None, format: str) -> None:
    """Show each algorithm's best for LAYER, its margin against the chosen one's, or why it does not apply.

    \b
    Examples:
      autotune plan explain model.plan.json /layer1/conv1/Conv
      autotune plan explain model.plan.json 3 --format json
    """
    from autotune.cli.output.tables import render_rows
    from autotune.plan.plan import Plan
    from autotune.tools.plans.explain import explain

    click.echo(render_rows(explain(Plan.load(path), layer, database), format))


@plan.command()
@_plan
@click.argument("layer")
@click.option("--algorithm", metavar="NAME", help="im2col, gemm, direct or winograd.  [default: the layer's own]")
@click.option("--params", multiple=True, metavar="KNOB=VALUE,...", help="Values for some of the algorithm's knobs.")
@click.option("--threads", type=int, help="The layer's thread count.")
@click.option(
    "--dtype", type=click.Choice(["float32", "int16", "int8"]), help="Its type, in a plan with an error bound."
)
@options.database
@_output
@options.format
def pin(
    path: str,
    layer: str,
    algorithm: str | None,
    params: tuple[str, ...],
    threads: int | None,
    dtype: str | None,
    database: str | None,
    output: str | None,
    format: str,
) -> None:
    """Force LAYER's choice. Tuning into the plan again keeps it.

    What the options leave open comes from the quickest stored row that agrees with them. With no options, the present
    choice is pinned.

    \b
    Examples:
      autotune plan pin model.plan.json 3 --algorithm direct
      autotune plan pin model.plan.json conv1 --algorithm winograd --params m=2x2 --threads 1
      autotune plan pin model.plan.json fc --dtype float32
    """
    from autotune.core.dtypes import DTYPES
    from autotune.plan.editing import Wish, pinned
    from autotune.tools.plans.trials import trials_for

    wish = Wish(algorithm and algorithm.strip().lower(), _params(params), threads, DTYPES[dtype] if dtype else None)
    _edit(
        path, output, lambda old: pinned(old, layer, wish, lambda problems: trials_for(old, problems, database)), format
    )


@plan.command()
@_plan
@click.argument("layer")
@_output
@options.format
def unpin(path: str, layer: str, output: str | None, format: str) -> None:
    """Leave LAYER's choice to the next tuning again.

    \b
    Example:
      autotune plan unpin model.plan.json 3
    """
    from autotune.plan.editing import unpinned

    _edit(path, output, lambda old: unpinned(old, layer), format)


@plan.command()
@click.argument("model")
@_plan
@options.inputs
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    help=f"The most error in an output.  [default: {_TOLERANCE:g}, or the plan's own bound]",
)
@image_options.images
@options.weights
@options.format
def check(
    model: str,
    path: str,
    inputs: str | None,
    tolerance: float | None,
    images: ImageOptions,
    weights: str | None,
    format: str,
) -> None:
    """Compare each layer's result under PLAN with a plain run's, where every convolution is direct and unfused.

    An error is the largest difference over the largest value. own_error is a layer's on the plain run's input, and
    error includes what it inherits. The exit status is 1 if an output's is above --tolerance, and 2 if the plan is
    another network's.

    A plan that narrows layers is compared with float32 instead, by the relative RMS error of each output on --inputs.
    It fails if the whole of an error's interval is above the bound.

    \b
    Example:
      autotune plan check model.onnx model.plan.json --inputs samples.npy
    """
    from autotune.cli.output.tables import render_rows
    from autotune.session.loaded_model import LoadedModel
    from autotune.system.affinity import pinned
    from autotune.tools.plans.check import check_each_size

    loaded_model = LoadedModel(model, path, None, weights)
    if loaded_model.plan is None:
        raise AutotuneError("there is no plan for this CPU to check: run tune-network here")
    if loaded_model.model.narrowings or loaded_model.lost_precision:
        sys.exit(_check_precision(loaded_model, inputs, images, tolerance, format))
    tolerance = _TOLERANCE if tolerance is None else tolerance
    with pinned(loaded_model.cpus):
        checks = check_each_size(loaded_model, inputs, images)
    rows = (row for found in checks for row in (*found.layers, *found.outputs))
    click.echo(render_rows([row | {"within_tolerance": row["error"] <= tolerance} for row in rows], format))
    worst = max(row["error"] for found in checks for row in found.outputs)
    verdict = f"The outputs' error is {worst:.1e}, {'within' if worst <= tolerance else 'above'} {tolerance:g}"
    sizes = [found.size for found in checks]
    verdict += f", at {' and '.join(sizes)}" if len(sizes) <= _MOST_SIZES_NAMED else f", at {len(sizes)} sizes"
    if worst > tolerance and (layers := [row for found in checks for row in found.layers]):
        layer = max(layers, key=lambda row: row["own_error"])["layer"]
        verdict += f". Layer {layer!r} adds the most: try 'autotune plan pin' with --algorithm direct"
    options.below_table([verdict], format)
    sys.exit(0 if worst <= tolerance else 1)


def _check_precision(
    loaded_model: "LoadedModel", inputs: str | None, images: ImageOptions, tolerance: float | None, format: str
) -> int:
    """Print each output's error, and return the exit status."""
    from autotune.cli.output.tables import render
    from autotune.tools.plans.check_precision import check_precision

    accuracy, bound = check_precision(loaded_model, inputs, images, tolerance)
    rows = [[name, each.value, each.low, each.high, each.low <= bound] for name, each in accuracy.errors.items()]
    click.echo(render(("output", "error", "low", "high", "within_tolerance"), rows, format))
    is_within = all(row[-1] for row in rows)
    verdict = "within" if accuracy.worst.value <= bound else "not clearly above" if is_within else "above"
    line = f"The outputs' error is {accuracy.worst.value:.3g} on {accuracy.samples} feeds, {verdict} {bound:g}"
    options.below_table([line], format)
    return 0 if is_within else 1


def _edit(path: str, output: str | None, change: Callable[["Plan"], "Plan"], format: str) -> None:
    """Change a plan in its own file, or save the result as `output`."""
    from autotune.files.access import describe
    from autotune.plan.folder import plan_file
    from autotune.plan.plan import Plan, write_plan
    from autotune.plan.saving import locked

    source = plan_file(path)
    target = source if output is None else output
    describe(target, "plan")
    is_in_place = os.path.realpath(target) == os.path.realpath(source)
    with locked(source):
        old = Plan.load(source)
        new = change(old)
        if is_in_place:
            write_plan(new, source)
    if not is_in_place:
        new.save(target)
    _show_changes(old, new, format)


def _show_changes(old: "Plan", new: "Plan", format: str) -> None:
    from autotune.cli.output.tables import render
    from autotune.tools.plans.diff import COLUMNS, layer_changes, other_changes

    rows = layer_changes(old, new)
    if rows or format != "table":
        click.echo(render(COLUMNS, [list(row.values()) for row in rows], format))
    options.below_table([f"Layers that differ: {len(rows)}", *other_changes(old, new)], format)


def _params(given: Iterable[str]) -> dict[str, int | str]:
    params: dict[str, int | str] = {}
    for pair in ",".join(given).split(",") if given else ():
        knob, sign, value = (part.strip() for part in pair.partition("="))
        if not (knob and sign and value):
            raise AutotuneError(f"--params has {printable(pair)!r}, which is no KNOB=VALUE: write m=4x4,tile=6x2")
        params[knob] = int(value) if re.fullmatch("[0-9]{1,18}", value) else value
    return params
