"""Copying a database's rows into a new one. The file may be a stranger's, so each row is parsed and written afresh."""

import json
import sqlite3
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from autotune.store import networks, rows, schema, tables
from autotune.store.connection import explaining_errors

ColumnValues = Collection[int | str]


@dataclass
class Tally:
    """Rows by kind."""

    read: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)


def copy(source: sqlite3.Connection, name: str, target: sqlite3.Connection, only: Mapping[str, ColumnValues]) -> Tally:
    """`only` has the values to keep in some columns, for whichever tables have them."""
    tally = Tally()

    def each(kind: str, table: str, *filtered: str) -> Iterator[sqlite3.Row]:
        for row in _rows(source, name, table, {column: only[column] for column in filtered if column in only}):
            tally.read[kind] += 1
            yield row

    machines = {}
    for row in each("machines", "_machine"):
        machine = rows.parse_machine(row)
        if machine:
            machines[row["id"]] = tables.machine_id(target, machine)
            found = rows.parse_limits(row)
            if found:
                tables.raise_limits(target, *found)
        else:
            tally.skipped["machines"] += 1
    problems = {row["id"]: problem for row in each("problems", "_problem") if (problem := rows.parse_problem(row))}
    ids = {id: tables.problem_id(target, problem) for id, problem in problems.items()}

    def add(kind: str, columns: rows.Columns | None, **links: int | None) -> None:
        if columns is None or None in links.values():
            tally.skipped[kind] += 1
        else:
            tables.insert(target, tables.KINDS[kind], {**columns, **links})

    for row in each("layers", "_layer", "network"):
        if not rows.is_valid_layer(row) or row["problem_id"] not in ids:
            tally.skipped["layers"] += 1
    with explaining_errors(name):
        chosen = [each for each in networks.names(source) if each in only.get("network", [each])]
        theirs = [networks.stored(source, each) for each in chosen]
    our_names = {network.name: networks.add(target, network) for network in theirs}
    for row in each("trials", "_trial", "machine_id", "problem_id", "algorithm", "threads"):
        problem = problems.get(row["problem_id"])
        columns = rows.checked_trial(row, problem) if problem else None
        add("trials", columns, machine_id=machines.get(row["machine_id"]), problem_id=ids.get(row["problem_id"]))

    def add_of_network(kind: str, row: sqlite3.Row, columns: rows.Columns | None) -> None:
        if columns:
            columns["network"] = our_names.get(row["network"], row["network"])
        add(kind, columns, machine_id=machines.get(row["machine_id"]))

    for row in each("sweeps", "_sweep", "machine_id", "network", "algorithm", "threads"):
        add_of_network("sweeps", row, rows.checked_sweep(row))
    if "_tuning" in schema.stored_columns(source) and "algorithm" not in only:
        for row in each("tunings", "_tuning", "machine_id", "network", "threads"):
            add_of_network("tunings", row, rows.checked_tuning(row))
    return tally


def _rows(source: sqlite3.Connection, name: str, table: str, only: Mapping[str, ColumnValues]) -> Iterator[sqlite3.Row]:
    # One variable for each list, since before 3.32 SQLite takes at most 999 in a statement.
    conditions = [f"{column} IN (SELECT value FROM json_each(?))" for column in only]
    parameters = [json.dumps(list(values), ensure_ascii=False) for values in only.values()]
    # Explained here, so that a damaged source is not blamed on the target.
    with explaining_errors(name):
        cursor = source.execute(
            f"SELECT * FROM {table} WHERE {' AND '.join(['1', *conditions])} ORDER BY rowid", parameters
        )
        while batch := cursor.fetchmany(1000):
            yield from batch
