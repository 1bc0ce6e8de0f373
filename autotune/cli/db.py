"""`autotune db`: questions to the database of measurements."""

import re

import click

from autotune.cli import options

_ANY_ESTIMATE = """
    SELECT 1 FROM measurements WHERE energy_source = 'estimated'
    UNION ALL SELECT 1 FROM sweeps WHERE energy_source = 'estimated' LIMIT 1
"""


@click.group()
def db() -> None:
    """Query the database of measurements.

    \b
    Example:
      autotune db sql "SELECT * FROM machines"
    """


@db.command()
@click.argument("statement", metavar="QUERY")
@options.database
@options.format
def sql(statement: str, database: str | None, format: str) -> None:
    """Run one read-only SQLite QUERY on the views measurements, machines, layers and sweeps.

    \b
    Examples:
      autotune db sql "SELECT shape, algorithm, min(time_ms) FROM measurements GROUP BY shape"
      autotune db sql "PRAGMA table_info(measurements)" --format csv
    """
    from autotune.folders import default_database
    from autotune.report.tables import render
    from autotune.store import query

    path = default_database() if database is None else database
    columns, rows = query(path, statement)
    click.echo(render(columns, rows, format))
    if rows and _shows_unlabelled_energy(columns) and query(path, _ANY_ESTIMATE)[1]:
        click.echo(
            "note: this database holds energy figures that are estimated, not metered: "
            "select energy_source to see which",
            err=True,
        )


def _shows_unlabelled_energy(columns: list[str]) -> bool:
    # An expression's column is named by its text, such as `avg(energy_mj)`.
    names = [column.lower() for column in columns]
    return any(re.search("energy_mj|joules|(?<!idle_)watt", name) for name in names) and "energy_source" not in names
