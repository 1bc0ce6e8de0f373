"""Options that several commands share."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import click

from autotune.cli import terminal
from autotune.errors import AutotuneError, printable

_Command = TypeVar("_Command", bound=Callable[..., Any])

_SHAPE = "[NAME=]1,3,224,224"

batch_size = click.option("--batch-size", type=int, help="For a free batch dimension.  [default: 1]")
input_shapes = click.option(
    "--input-shape",
    "input_shapes",
    multiple=True,
    metavar=_SHAPE,
    help="An input's size. Repeat it for more inputs or more sizes.",
)
inputs = click.option(
    "--inputs",
    metavar="PATH",
    help="An .npy, an .npz by input name, a folder of them or of images, or a recording.  [default: noise]",
)
weights = click.option("--weights", metavar="FILE", help="Trained weights for a built-in network: safetensors or .npz.")
plan = click.option("--plan", metavar="PLAN", help="A plan's file, or a folder with one for each CPU.  [default: none]")
threads = click.option(
    "--threads", type=int, help="The most that a layer may use.  [default: the plan's, or one for each usable core]"
)
strict = click.option("--strict", is_flag=True, help="Fail if the plan is missing, or does not fit in any way.")
seed = click.option("--seed", type=int, default=0, show_default=True, help="For every random choice.")
cost_model = click.option(
    "--cost-model", metavar="FILE", help="From 'autotune model train'.  [default: the shipped one]"
)
database = click.option(
    "--db", "database", metavar="FILE", help="The database.  [default: the one that tune-network fills]"
)


def format(command: _Command) -> _Command:
    """Add `--format` and `--wide`. The second is for `terminal.table_width`, and the command does not get it."""
    kinds = click.Choice(["table", "csv", "json"])
    kind = click.option("--format", type=kinds, default="table", show_default=True, help="How rows print.")
    wide = click.option(
        "--wide",
        is_flag=True,
        expose_value=False,
        callback=lambda context, _, is_wide: context.meta.update({terminal.WIDE: is_wide}),
        help="Show every column of a table, even if the terminal is too narrow.",
    )
    return kind(wide(command))


cpus = click.option(
    "--cpus", metavar="LIST", help="The processors to run on, such as 4-7.  [default: all that are allowed]"
)


def watts(command: _Command) -> _Command:
    for part, what in ("core", "each busy core"), ("static", "as long as the work lasts"):
        command = click.option(
            f"--{part}-watts",
            type=float,
            metavar="W",
            envvar=f"AUTOTUNE_{part.upper()}_WATTS",
            help=f"The estimate's draw for {what}.  [default: fitted to metered rows, or 5]",
        )(command)
    return command


def energy(command: _Command) -> _Command:
    meter = click.option(
        "--meter",
        default="auto",
        show_default=True,
        envvar="AUTOTUNE_METER",
        help="auto, none, rapl, hwmon, jetson, pmlib:HOST[:PORT]/DEVICE or command:COMMAND.",
    )
    rails = click.option("--rails", metavar="LIST", help="The meter's channels to add up.  [default: its total]")
    return meter(rails(watts(command)))


def measuring(command: _Command) -> _Command:
    """Add the options that say what to run, and for how long."""
    runs = click.option("--runs", type=int, help="How many runs to time.")
    duration = click.option("--duration", type=float, metavar="SECONDS", help="Or for how long.  [default: 3]")
    input_shape = click.option("--input-shape", "input_shapes", multiple=True, metavar=_SHAPE, help="An input's size.")
    for option in reversed((plan, threads, runs, duration, batch_size, input_shape, inputs, weights, cpus)):
        command = option(command)
    return command


def one_size(options: Sequence[str]) -> tuple[int, ...] | dict[str, tuple[int, ...]] | None:
    if len(found := sizes(options)) > 1:
        raise AutotuneError("this command takes one size at a time: give each input's --input-shape once")
    return found[0] if found else None


def below_table(lines: Iterable[str], format: str) -> None:
    """Print lines under a table. With CSV and JSON they go to standard error, so the output holds only the rows."""
    click.echo("\n".join(map(printable, ["", *lines])), err=format != "table")


def sizes(options: Sequence[str]) -> list[tuple[int, ...] | dict[str, tuple[int, ...]]]:
    """Parse the `--input-shape` options into sizes.

    The n-th shape of each input makes the n-th size. An input that is given once keeps that shape in all.
    """
    by_name: dict[str, list[tuple[int, ...]]] = {}
    for option in options:
        name, _, text = option.rpartition("=")
        extents = re.split(r"\s*[,x×]\s*", text.strip().strip("()[]").strip().lower())
        if not all(re.fullmatch(r"[0-9]{1,10}", extent) for extent in extents):
            raise AutotuneError(f"--input-shape {option!r} is not a shape: write 1,3,224,224 or NAME=1,3,224,224")
        by_name.setdefault(name, []).append(tuple(map(int, extents)))
    if "" in by_name:
        if len(by_name) > 1:
            raise AutotuneError("some --input-shape options name their input and some do not: name it in all")
        return list(by_name[""])
    count = max(map(len, by_name.values()), default=0)
    if any(len(shapes) not in (1, count) for shapes in by_name.values()):
        raise AutotuneError(f"give each input's --input-shape either once or {count} times, one for each size")
    rows = itertools.islice(zip(*map(itertools.cycle, by_name.values()), strict=False), count)
    return [dict(zip(by_name, shapes, strict=True)) for shapes in rows]
