"""`autotune bench`: latency and throughput, alone or against other engines."""

import sys
from typing import Any

import click

from autotune.cli import options


@click.command()
@click.argument("model")
@options.measuring
@options.strict
@click.option("--warmup", type=int, help="Runs to leave out first.  [default: 3, or 0 for a stream]")
@click.option("--compare", is_flag=True, help="Race the installed ones of onnxruntime, openvino, mnn and ncnn.")
@click.option("--peers", metavar="LIST", help="Race only these.")
@options.format
def bench(input_shapes: tuple[str, ...], compare: bool, peers: str | None, format: str, **given: Any) -> None:
    """Time MODEL as a Session runs it: the median, p90, p99 and samples a second.

    With --compare, each engine gets the same cores, thread count and input, in a process of its own, and they take
    short turns. our_speedup is its time over ours, and error how far its outputs are from ours. The exit status is 1
    if no peer agrees with us.

    --inputs of several sizes are a stream: each feed runs once, and what its size costs the first time counts.

    \b
    Examples:
      autotune bench model.onnx --plan model.plan.json --duration 10
      autotune bench resnet50 --threads 2 --batch-size 8 --runs 50 --compare
    """
    from autotune.cli.output.tables import render_rows
    from autotune.tools.benchmark.bench import bench

    wanted = compare if peers is None else peers.split(",")
    rows = bench(input_shape=options.one_size(input_shapes), compare=wanted, **given)
    if wanted and format == "table":
        settings = [f"{row['engine']} {row['version']}: float32, {row.pop('settings')}" for row in rows]
        click.echo(render_rows(rows, format))
        options.below_table(settings, format)
    else:
        click.echo(render_rows(rows, format))
    if wanted and not any(row["agrees"] for row in rows[1:]):
        sys.exit(1)
