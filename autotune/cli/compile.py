"""`autotune compile`: compile ahead of time, for a deployment's image."""

from pathlib import Path

import click

from autotune.cli import options
from autotune.errors import printable


@click.command()
@click.argument("model")
@options.plan
@options.strict
@click.option("-o", "--output", required=True, metavar="DIR", help="The folder to fill. What it holds already stays.")
@click.option("--threads", type=int, help="As the Session will be given.  [default: as the Session's]")
@options.batch_size
@options.input_shapes
@options.inputs
@options.weights
def compile(
    model: str,
    plan: str | None,
    strict: bool,
    output: str,
    threads: int | None,
    batch_size: int | None,
    input_shapes: tuple[str, ...],
    inputs: str | None,
    weights: str | None,
) -> None:
    """Fill DIR with the code that MODEL needs on the plan's CPU, for each of the plan's input sizes.

    A folder of plans gives code for each of their CPUs, and no plan gives code for this one.

    With AUTOTUNE_HOME set to DIR or to a copy of it, a Session compiles nothing. The copy may be read-only. A model
    with branches, or with shapes that depend on its data, needs --inputs.

    \b
    Example:
      autotune compile model.onnx --plan model.plan.json -o compiled
    """
    from autotune.session.ahead import compile_into, for_each_cpu

    for loaded_model in for_each_cpu(model, plan, threads, weights, strict):
        if inputs is None:
            count = compile_into(
                Path(output), loaded_model, loaded_model.sizes(batch_size, options.sizes(input_shapes))
            )
        else:
            samples = loaded_model.samples(inputs, batch_size, options.one_size(input_shapes))
            count = compile_into(Path(output), loaded_model, [], samples.feeds)
        target = loaded_model.host.target
        click.echo(printable(f"{output} holds the model's {count} routines for {target.cpu} ({target.isa})"))
    click.echo(printable(f"Use it with AUTOTUNE_HOME={output}"))
