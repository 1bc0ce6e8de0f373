"""`autotune study`."""

from typing import Any

import click

from autotune.cli import options


@click.command()
@click.argument("model")
@click.option("-o", "--output", "figure", metavar="FILE", help="A figure of layer by algorithm: .svg, .pdf or .png.")
@click.option("--candidates", type=int, default=48, show_default=True, help="To time for each algorithm on each shape.")
@click.option("--repeats", type=int, default=21, show_default=True, help="Races of the algorithms' best on each shape.")
@click.option("--threads", type=int, help="For every layer.  [default: one for each usable core]")
@click.option("--algorithms", metavar="LIST", help="Those to compare, of im2col,gemm,direct,winograd.  [default: all]")
@click.option("--space", multiple=True, metavar="FILE", help="A TOML file that overrides knobs' values.")
@click.option("--db", metavar="FILE", help="The database that gets the trials.  [default: in the user's data folder]")
@options.seed
@options.batch_size
@options.input_shapes
@options.inputs
@options.weights
@options.energy
@options.cpus
@options.format
def study(input_shapes: tuple[str, ...], format: str, **given: Any) -> None:
    """Find out which algorithm wins on each of MODEL's layers, with equal effort for all, and with intervals.

    It then times the whole network under each algorithm alone, and under best-of. MODEL is as for tune-network.

    \b
    Examples:
      autotune study resnet18 -o resnet18.pdf
      autotune study model.onnx --threads 1 --repeats 41 --format csv
    """
    from autotune.cli.output.tables import render_rows
    from autotune.tools.study.study import study

    rows = study(input_shape=options.one_size(input_shapes), progress=True, **given)
    click.echo(render_rows(rows, format))
    layers = {row["number"] for row in rows} - {None}
    winners = [str(row["algorithm"]) for row in rows if row["number"] and row["outcome"] == "won"]
    counts = ", ".join(f"{name} won {winners.count(name)}" for name in sorted(set(winners)))
    lines = [f"{len(winners)} of {len(layers)} layers are decided{': ' + counts if counts else ''}"]
    options.below_table([*lines, *([f"The figure is in {given['figure']}"] if given["figure"] else [])], format)
