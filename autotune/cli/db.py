"""`autotune db`: questions to the database of measurements, and moving and trimming its rows."""

import re
from typing import TYPE_CHECKING, Any

import click

from autotune.cli import options
from autotune.files import locations

if TYPE_CHECKING:
    from autotune.store.reader import QueryResult

_ANY_ESTIMATE = """
    SELECT 1 FROM measurements WHERE energy_source = 'estimated'
    UNION ALL SELECT 1 FROM sweeps WHERE energy_source = 'estimated' LIMIT 1
"""

_machine = click.option("--machine", metavar="TEXT", help="The start of a fingerprint, or part of a CPU's name.")
_network = click.option("--network", metavar="NAME", help="Only this network, as 'autotune db networks' names it.")
_threads = click.option("--threads", type=int, help="Only this thread count.")
_algorithm = click.option("--algorithm", metavar="NAME", help="Only im2col, gemm, direct or winograd.")


@click.group()
def db() -> None:
    """Query, share and trim the database of measurements.

    \b
    Examples:
      autotune db networks
      autotune db winners resnet18 --outcome won --outcome tied
      autotune db sql "SELECT * FROM machines"
    """


@db.command()
@_machine
@options.database
@options.format
def machines(machine: str | None, database: str | None, format: str) -> None:
    """List the machines, and how much was measured on each.

    \b
    Example:
      autotune db machines --format csv
    """
    from autotune.store.queries import questions

    _print(questions.machines(locations.database(database), machine), format)


@db.command()
@_machine
@options.database
@options.format
def networks(machine: str | None, database: str | None, format: str) -> None:
    """List the networks, and how much of each was measured.

    \b
    Example:
      autotune db networks --machine epyc
    """
    from autotune.store.queries import questions

    _print(questions.networks(locations.database(database), machine), format)


@db.command()
@click.argument("shape")
@_machine
@_threads
@_algorithm
@click.option("--top", type=int, default=5, show_default=True, help="How many for each machine.")
@options.database
@options.format
def best(shape: str, database: str | None, format: str, **filters: Any) -> None:
    """List the fastest candidates for a SHAPE.

    \b
    Example:
      autotune db best "1x64x56x56->64 k3x3 p1" --threads 2 --top 3
    """
    from autotune.store.queries import questions

    _print(questions.best(locations.database(database), shape, **filters), format)


@db.command()
@click.argument("network")
@_machine
@_threads
@_algorithm
@click.option("--layer", metavar="NAME", help="Only this layer.")
@click.option(
    "--outcome", multiple=True, metavar="NAME", help="Only won, tied, lost, not-applicable or not-measured. Repeatable."
)
@click.option("--by", type=click.Choice(["time", "energy"]), default="time", show_default=True, help="What ranks them.")
@options.database
@options.format
def winners(network: str, outcome: tuple[str, ...], database: str | None, format: str, **filters: Any) -> None:
    """Show how the algorithms did on each layer of a NETWORK.

    Algorithms within 3% of the fastest are tied. A margin of 0.25 means 1.25 times as fast as the best of the others.

    \b
    Examples:
      autotune db winners resnet18 --outcome won --outcome tied
      autotune db winners resnet18 --algorithm winograd --format csv
      autotune db winners resnet18 --by energy
    """
    from autotune.store.queries import questions

    _print(questions.winners(locations.database(database), network, outcome=outcome or None, **filters), format)


@db.command()
@click.argument("statement", metavar="QUERY")
@options.database
@options.format
def sql(statement: str, database: str | None, format: str) -> None:
    """Run one read-only SQLite QUERY.

    The views are measurements, winners, machines, networks, layers, tunings and sweeps.

    \b
    Examples:
      autotune db sql "SELECT machine, shape FROM winners WHERE algorithm = 'winograd' AND speedup_over_direct >= 1.2"
      autotune db sql "PRAGMA table_info(measurements)" --format csv
    """
    from autotune.store.queries.snapshot import current_views
    from autotune.store.reader import run

    with current_views(locations.database(database)) as connection:
        columns, rows = run(connection, statement, ())
        needs_note = rows and _shows_unlabelled_energy(columns) and run(connection, _ANY_ESTIMATE, ())[1]
    _print((columns, rows), format)
    if needs_note:
        click.echo(
            "note: this database holds energy figures that are estimated, not metered: "
            "select energy_source to see which",
            err=True,
        )


@db.command()
@click.argument("output", metavar="FILE")
@_machine
@_network
@_threads
@_algorithm
@options.database
@options.format
def export(output: str, database: str | None, format: str, **filters: Any) -> None:
    """Write all or some of the rows to a new database FILE.

    \b
    Example:
      autotune db export resnet18.db --network resnet18
    """
    from autotune.store.maintenance import transfer

    _print(transfer.export(locations.database(database), output, **filters), format)


@db.command()
@click.argument("sources", metavar="FILE...", nargs=-1, required=True)
@options.database
@options.format
def merge(sources: tuple[str, ...], database: str | None, format: str) -> None:
    """Add the rows of other databases. Twice is the same as once.

    \b
    Example:
      autotune db merge laptop.db server.db --db fleet.db
    """
    from autotune.store.maintenance import transfer

    _print(transfer.merge(locations.database(database), sources), format)


@db.command()
@_machine
@click.option("--network", metavar="NAME", help="Only this network, less the shapes that another shares.")
@click.option("--older-than", "older_than_days", type=float, metavar="DAYS", help="Only what was measured before then.")
@click.option("--outdated", is_flag=True, help="Only trials of an earlier version of their algorithm's generator.")
@click.option("--failures", is_flag=True, help="Only failed trials. The tuner may then try those candidates again.")
@click.option(
    "--keep-best", type=int, metavar="N", help="Keep the N fastest of each machine, shape, thread count and algorithm."
)
@click.option("--dry-run", is_flag=True, help="Count, but remove nothing.")
@options.database
@options.format
def prune(dry_run: bool, database: str | None, format: str, **criteria: Any) -> None:
    """Remove the rows that meet all of the given criteria.

    \b
    Examples:
      autotune db prune --outdated
      autotune db prune --keep-best 10 --older-than 90 --dry-run
    """
    from autotune.store.maintenance import prune

    _print(prune.prune(locations.database(database), prune.Criteria(**criteria), dry_run), format)
    if dry_run:
        click.echo("note: this was a dry run, so nothing was removed", err=True)


def _print(result: "QueryResult", format: str) -> None:
    from autotune.cli.output.tables import render

    click.echo(render(*result, format))


def _shows_unlabelled_energy(columns: list[str]) -> bool:
    # An expression's column is named by its text, such as `avg(energy_mj)`.
    names = [column.lower() for column in columns]
    return any(re.search("energy_mj|joules|(?<!idle_)watt", name) for name in names) and "energy_source" not in names
