"""Adding rows to the private tables. Callers hold a transaction."""

import sqlite3
from dataclasses import asdict

from autotune.core.machine import Machine, PeakRates
from autotune.core.problem import SizedProblem
from autotune.store import contents, rows, schema

# What users are told about, and where it is.
KINDS = {"machines": "_machine", "layers": "_layer", "trials": "_trial", "sweeps": "_sweep", "tunings": "_tuning"}
IDLE_MACHINE = """
    id NOT IN (SELECT machine_id FROM _trial UNION SELECT machine_id FROM _sweep UNION SELECT machine_id FROM _tuning)
"""


def insert(connection: sqlite3.Connection, table: str, columns: rows.Columns) -> None:
    """A row that is there already is left as it is."""
    names = '", "'.join(columns)
    marks = ", ".join("?" * len(columns))
    values = [storable(value) if isinstance(value, str) else value for value in columns.values()]
    connection.execute(f'INSERT INTO {table} ("{names}") VALUES ({marks}) ON CONFLICT DO NOTHING', values)


def storable(text: str) -> str:
    """A name from a file system can hold lone surrogates, which have no UTF-8."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def machine_id(connection: sqlite3.Connection, machine: Machine) -> int:
    return _id(connection, "_machine", rows.machine_columns(machine), "fingerprint")


def problem_id(connection: sqlite3.Connection, problem: SizedProblem) -> int:
    return _id(connection, "_problem", rows.problem_columns(problem), "shape", "residual", "activation")


def raise_limits(connection: sqlite3.Connection, machine: Machine, limits: PeakRates) -> PeakRates:
    best = limits.best_of(contents.limits(connection).get(machine, limits))
    columns = {name: float(figure) for name, figure in asdict(best).items()}
    settings = ", ".join(f"{name} = :{name}" for name in columns)
    row = {"id": machine_id(connection, machine)}
    connection.execute(f"UPDATE _machine SET {settings} WHERE id = :id", columns | row)
    return best


def counts(connection: sqlite3.Connection) -> dict[str, int]:
    """An earlier format lacks some of the tables."""
    present = schema.stored_columns(connection)
    return {
        kind: connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0] if table in present else 0
        for kind, table in KINDS.items()
    }


def remove_unused_problems(connection: sqlite3.Connection) -> None:
    connection.execute(
        "DELETE FROM _problem WHERE NOT EXISTS (SELECT * FROM _trial WHERE problem_id = _problem.id) "
        "AND NOT EXISTS (SELECT * FROM _layer WHERE problem_id = _problem.id)"
    )


def _id(connection: sqlite3.Connection, table: str, columns: rows.Columns, *key: str) -> int:
    insert(connection, table, columns)
    match = " AND ".join(f"{column} = :{column}" for column in key)
    return int(connection.execute(f"SELECT id FROM {table} WHERE {match}", columns).fetchone()[0])
