"""Which files are our databases, and bringing one up to date."""

import functools
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.files.locations import shipped

_APPLICATION_ID = int.from_bytes(b"CvAt")
_STORED_TABLES = "_machine", "_problem", "_trial", "_layer", "_sweep", "_network", "_tuning"


def checked_version(connection: sqlite3.Connection, name: str) -> int:
    """The schema's version, or 0 for an empty database. Raises if this release should keep its hands off."""
    # A savepoint sees one state, even while another tuner creates the schema. One statement on `pragma_user_version`
    # would too, but a file can have a view of that name.
    connection.execute("SAVEPOINT version")
    application, version, objects = (
        connection.execute(statement).fetchall()[0][0]
        for statement in ("PRAGMA application_id", "PRAGMA user_version", "SELECT count(*) FROM sqlite_master")
    )
    connection.execute("RELEASE version")
    if (application, version, objects) == (0, 0, 0):
        return 0
    if application != _APPLICATION_ID or version < 1:
        raise AutotuneError(f"{name} is another program's SQLite file: choose another path")
    latest = len(_migrations())
    if version > latest:
        raise AutotuneError(
            f"{name} has format version {version}, but this release reads up to {latest}: upgrade conv-autotune"
        )
    return int(version)


def is_latest(connection: sqlite3.Connection, name: str) -> bool:
    return checked_version(connection, name) == len(_migrations())


def migrate(connection: sqlite3.Connection, name: str) -> None:
    """Apply the missing migrations. The caller holds a write transaction, so all of them happen or none."""
    current = checked_version(connection, name)
    for version, migration in enumerate(_migrations()[current:], current + 1):
        for statement in _statements(migration.read_text(encoding="utf-8")):
            connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {version}")


def first_columns() -> dict[str, list[str]]:
    """The tables of format 1, which hold all that was measured. Every later format has them too."""
    return _columns(1)


def stored_columns(connection: sqlite3.Connection) -> dict[str, list[str]]:
    """The tables that this file's format has, apart from those that follow from others, with their columns."""
    [version] = connection.execute("PRAGMA user_version").fetchone()
    return {table: columns for table, columns in _columns(version).items() if table in _STORED_TABLES}


@functools.cache
def _columns(version: int) -> dict[str, list[str]]:
    with closing(sqlite3.connect(":memory:")) as connection:
        for migration in _migrations()[:version]:
            connection.executescript(migration.read_text(encoding="utf-8"))
        tables = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name GLOB '_*'").fetchall()
        return {name: [column[1] for column in connection.execute(f"PRAGMA table_info({name})")] for [name] in tables}


def _migrations() -> list[Path]:
    folder = shipped("db") / "migrations"
    migrations = sorted(folder.glob("[0-9][0-9][0-9][0-9]_*.sql"))
    if not migrations:
        raise AutotuneError(f"the database's migrations are missing from {str(folder)!r}: reinstall conv-autotune")
    return migrations


def _statements(script: str) -> Iterator[str]:
    """`executescript` would commit the open transaction, so a script runs one statement at a time."""
    statement = ""
    for line in script.splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""
    yield statement
