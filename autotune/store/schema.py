"""Which files are our databases, and bringing one up to date."""

import sqlite3
from collections.abc import Iterator
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.folders import shipped

_APPLICATION_ID = int.from_bytes(b"CvAt")


def checked_version(connection: sqlite3.Connection, name: str) -> int:
    """The schema's version, or 0 for an empty database. Raises if this release should keep its hands off."""
    # One statement sees one state, even while another tuner creates the schema.
    application, version, objects = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if (application, version, objects) == (0, 0, 0):
        return 0
    if application != _APPLICATION_ID or version < 1:
        raise AutotuneError(f"{name} is another program's SQLite file: choose another path")
    if version > (latest := len(_migrations())):
        raise AutotuneError(
            f"{name} has format version {version}, but this release reads up to {latest}: upgrade conv-autotune"
        )
    return int(version)


def migrate(connection: sqlite3.Connection, name: str) -> None:
    """Apply the missing migrations. The caller holds a write transaction, so all of them happen or none."""
    current = checked_version(connection, name)
    for version, migration in enumerate(_migrations()[current:], current + 1):
        for statement in _statements(migration.read_text(encoding="utf-8")):
            connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {version}")


def _migrations() -> list[Path]:
    folder = shipped("db") / "migrations"
    if not (migrations := sorted(folder.glob("[0-9][0-9][0-9][0-9]_*.sql"))):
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
