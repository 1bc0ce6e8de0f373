"""The named queries of db/queries/, for the command line and for `Database` alike."""

import json
import sqlite3
from collections.abc import Iterable

from autotune.core.problem import TIE
from autotune.errors import AutotuneError
from autotune.files.access import StrPath
from autotune.files.locations import shipped
from autotune.files.text import read_text
from autotune.store.queries import selection
from autotune.store.queries.snapshot import current_views
from autotune.store.reader import QueryResult, run


def machines(path: StrPath, machine: str | None) -> QueryResult:
    with current_views(path) as connection:
        return _ask(connection, "machines", machine)


def networks(path: StrPath, machine: str | None) -> QueryResult:
    with current_views(path) as connection:
        return _ask(connection, "networks", machine)


def best(
    path: StrPath, shape: str, *, machine: str | None, threads: int | None, algorithm: str | None, top: int
) -> QueryResult:
    with current_views(path) as connection:
        return _ask(
            connection,
            "best",
            machine,
            shape=selection.shape(connection, shape),
            threads=selection.threads(threads),
            algorithm=selection.algorithm(algorithm),
            top=selection.count(top, "top"),
        )


def winners(
    path: StrPath,
    network: str,
    *,
    machine: str | None,
    threads: int | None,
    algorithm: str | None,
    layer: str | None,
    outcome: str | Iterable[str] | None,
    by: str = "time",
) -> QueryResult:
    if by not in ("time", "energy"):
        raise AutotuneError(f"winners are ranked by time or by energy, not by {by!r}")
    outcomes = [outcome] if isinstance(outcome, str) or not isinstance(outcome, Iterable) else outcome
    with current_views(path) as connection:
        network = selection.network(connection, network)
        return _ask(
            connection,
            "winners" if by == "time" else "winners_by_energy",
            machine,
            tie=TIE,
            network=network,
            threads=selection.threads(threads),
            algorithm=selection.algorithm(algorithm),
            layer=None if layer is None else selection.layer(connection, network, layer),
            outcomes=None if outcome is None else json.dumps(list(map(selection.outcome, outcomes))),
        )


def _ask(connection: sqlite3.Connection, name: str, machine: str | None, **parameters: object) -> QueryResult:
    chosen = None if machine is None else json.dumps(list(selection.machines(connection, machine).values()))
    sql = read_text(shipped("db") / "queries" / f"{name}.sql", "query")
    return run(connection, sql, {"machines": chosen, **parameters})
