"""Moving rows between databases: `export` and `merge`."""

import os
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from autotune.errors import AutotuneError, warn
from autotune.files.access import StrPath, check_writable, describe
from autotune.store import contents, networks, schema, tables
from autotune.store.connection import explaining_errors
from autotune.store.maintenance import intake
from autotune.store.queries import selection
from autotune.store.queries.snapshot import stored_tables
from autotune.store.reader import QueryResult
from autotune.store.writer import Store

# How a staged row finds the ids that its machine and its problem have in the target.
_LINKS = {
    "machine_id": """
        CROSS JOIN staged._machine AS their_machine ON their_machine.id = incoming.machine_id
        CROSS JOIN main._machine ON _machine.fingerprint = their_machine.fingerprint
    """,
    "problem_id": """
        CROSS JOIN staged._problem AS theirs ON theirs.id = incoming.problem_id
        CROSS JOIN main._problem ON (_problem.shape, _problem.residual, _problem.activation)
            = (theirs.shape, theirs.residual, theirs.activation)
    """,
}
# The columns whose values differ between the two files. `merge` defines `our_name`.
_TRANSLATED = {
    "machine_id": "_machine.id",
    "problem_id": "_problem.id",
    "network": "coalesce(our_name(incoming.network), incoming.network)",
}


def export(
    path: StrPath,
    output: StrPath,
    *,
    machine: str | None,
    network: str | None,
    threads: int | None,
    algorithm: str | None,
) -> QueryResult:
    name = describe(output, "export")
    _check_new(output, name)
    check_writable(output, "export")
    with explaining_errors(name), tempfile.TemporaryDirectory(prefix=".autotune-", dir=Path(output).parent) as folder:
        draft = Path(folder, "export.db")
        with stored_tables(path) as source, Store(draft, name) as store:
            only = _wanted(source, machine, network, threads, algorithm)
            with store.transaction() as target:
                skipped = _copy(source, path, target, only).skipped
                if only:
                    _trim(target, [] if machine is None else [*selection.machines(source, machine).values()], network)
                exported = tables.counts(target)
            store.compact()  # or what was trimmed could still be read in the file
        _check_new(output, name)
        draft.rename(output)
    return ["kind", "exported", "skipped"], [(kind, count, skipped[kind]) for kind, count in exported.items()]


def merge(path: StrPath, sources: Sequence[StrPath]) -> QueryResult:
    """The sources are checked into a file of our own first. The target is then locked briefly, or never touched."""
    if not sources:
        raise AutotuneError("there is nothing to merge: name at least one database")
    describe(path, "database")
    read = Counter[str]()
    skipped = Counter[str]()
    name = "the merge's temporary file"
    with explaining_errors(name), tempfile.TemporaryDirectory(prefix="autotune-") as folder:
        staged = Path(folder, "staged.db")
        with Store(staged, name) as stage:
            for each in sources:
                with stored_tables(each) as source, stage.transaction() as target:
                    tally = _copy(source, each, target, {})
                read = read + tally.read
                skipped = skipped + tally.skipped
            with stage.transaction() as target:
                limits = contents.limits(target)
                incoming = [networks.stored(target, each) for each in networks.names(target)]
        with Store(path) as store, store.transaction() as target:
            target.execute("ATTACH ? AS staged", [f"{staged.as_uri()}?immutable=1"])
            added = {table: _absorb(target, table) for table in ("_machine", "_problem", "_trial")}
            layers_before = tables.counts(target)["layers"]
            our_names = {network.name: networks.add(target, network) for network in incoming}
            added["_layer"] = tables.counts(target)["layers"] - layers_before
            target.create_function("our_name", 1, our_names.get)
            added |= {table: _absorb(target, table) for table in ("_sweep", "_tuning")}
            for machine, best in limits.items():
                tables.raise_limits(target, machine, best)
    counts = [(kind, added[table], skipped[kind]) for kind, table in tables.KINDS.items()]
    return ["kind", "added", "known", "skipped"], [
        (kind, new, read[kind] - new - bad, bad) for kind, new, bad in counts
    ]


def _check_new(output: StrPath, name: str) -> None:
    # SQLite would play a log that an earlier file left behind into the new one.
    for suffix in "", "-wal", "-journal":
        taken = os.fspath(output) + suffix
        if os.path.lexists(taken):
            raise AutotuneError(f"{name} needs a new path, but {taken!r} exists: choose another, or merge into it")


def _wanted(
    source: sqlite3.Connection, machine: str | None, network: str | None, threads: int | None, algorithm: str | None
) -> dict[str, intake.ColumnValues]:
    only: dict[str, intake.ColumnValues] = {}
    if machine is not None:
        only["machine_id"] = selection.machines(source, machine)
    if network is not None:
        network = selection.network(source, network)
        only |= {"network": [network], "problem_id": selection.problems_by_network(source).get(network, ())}
    for column, value in ("threads", selection.threads(threads)), ("algorithm", selection.algorithm(algorithm)):
        if value is not None:
            only[column] = [value]
    return only


def _copy(
    source: sqlite3.Connection, path: StrPath, target: sqlite3.Connection, only: dict[str, intake.ColumnValues]
) -> intake.Tally:
    name = describe(path, "database")
    tally = intake.copy(source, name, target, only)
    if tally.skipped:
        counts = ", ".join(f"{count} of its {kind}" for kind, count in tally.skipped.items())
        warn(f"{name} has rows that are not valid, so these were skipped: {counts}")
    return tally


def _trim(target: sqlite3.Connection, machines: list[str], network: str | None) -> None:
    """Leave out the machines and networks that were not asked for and that no exported row is about."""
    idle = target.execute(f"SELECT fingerprint FROM _machine WHERE {tables.IDLE_MACHINE}")
    unwanted = [(mark,) for [mark] in idle if mark not in machines]
    target.executemany("DELETE FROM _machine WHERE fingerprint = ?", unwanted)
    if network is None:
        target.execute(
            "DELETE FROM _layer WHERE network NOT IN (SELECT network FROM _sweep UNION "
            "SELECT network FROM _layer WHERE problem_id IN (SELECT problem_id FROM _trial))"
        )
    tables.remove_unused_problems(target)
    networks.remove_unused(target)


def _absorb(target: sqlite3.Connection, table: str) -> int:
    """Add the staged rows that are new, in their order, and count them."""
    columns = [column for column in schema.stored_columns(target)[table] if column != "id"]
    values = [_TRANSLATED.get(name, f'incoming."{name}"') for name in columns]
    names = '", "'.join(columns)
    joins = "".join(_LINKS.get(name, "") for name in columns)
    # A conflict would use up a sweep's number.
    is_new = f"incoming.uid NOT IN (SELECT uid FROM main.{table})" if "uid" in columns else "true"
    return target.execute(
        f'INSERT INTO main.{table} ("{names}") SELECT {", ".join(values)} FROM staged.{table} AS incoming {joins} '
        f"WHERE {is_new} ORDER BY incoming.rowid ON CONFLICT DO NOTHING"
    ).rowcount
