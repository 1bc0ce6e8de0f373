"""One state of a database, opened so that no file is created or changed."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.files import StrPath, describe
from autotune.store import derived, schema
from autotune.store.connection import connect, explaining_errors, prepared

_WAIT_S = 5
_LOG_MODE = slice(18, 20), b"\2\2"  # in the file's header


@contextmanager
def stored_tables(path: StrPath) -> Iterator[sqlite3.Connection]:
    """For the tables that every format has. Reading those runs none of the file's own SQL."""
    name = describe(path, "database")
    with explaining_errors(name), _opened(Path(path), name) as connection:
        connection.execute("PRAGMA trusted_schema = OFF")
        connection.execute("BEGIN")
        if not schema.checked_version(connection, name):
            raise AutotuneError(f"{name} is empty: check the path, or run tune-network to fill it")
        for table in schema.first_columns():
            if not _is_plain(connection, table):
                raise AutotuneError(f"{name} is damaged or was altered (see its table {table}): restore a copy")
        yield connection


@contextmanager
def current_views(path: StrPath) -> Iterator[sqlite3.Connection]:
    """For the views as this release has them. A file that is behind is brought up to date in a private copy."""
    name = describe(path, "database")
    with stored_tables(path) as connection:
        if schema.is_latest(connection, name) and derived.is_fresh(connection):
            connection.rollback()
            yield connection
            return
        # SQLite keeps a database with no name in memory until it grows, and then in a file that has no name either.
        with closing(prepared(sqlite3.connect("", isolation_level=None))) as copy:
            with explaining_errors(f"the temporary copy of {name}"):
                connection.backup(copy)
                connection.rollback()
                copy.execute("BEGIN")
                schema.migrate(copy, name)
                derived.adopt_kernels(copy)
                derived.refresh(copy)
                copy.commit()
            yield copy


@contextmanager
def _opened(path: Path, name: str) -> Iterator[sqlite3.Connection]:
    if not path.exists():
        raise AutotuneError(f"{name} does not exist: check the path, or run tune-network to create it")
    # SQLite would create the missing log, or fail in a read-only folder. With none, the file is all there is.
    is_alone, written = _lacks_its_log(path), path.stat().st_mtime_ns
    try:
        with closing(connect(path, name, "mode=ro&immutable=1" if is_alone else "mode=ro", _WAIT_S)) as connection:
            yield connection
    except sqlite3.OperationalError as error:
        if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_READONLY_ROLLBACK:
            raise AutotuneError(f"{name} was left in mid-write: run tune-network on it to recover it") from error
        raise
    if is_alone and path.stat().st_mtime_ns != written:
        raise AutotuneError(f"{name} changed while it was read: try again")


def _lacks_its_log(path: Path) -> bool:
    """As a copy taken during tuning does."""
    if not path.is_file() or Path(f"{path.resolve()}-wal").exists():
        return False
    place, mark = _LOG_MODE
    with path.open("rb") as file:
        return file.read(place.stop)[place] == mark


def _is_plain(connection: sqlite3.Connection, table: str) -> bool:
    """With all its columns, none of them computed, and not a view or a virtual table under the same name."""
    found = connection.execute("SELECT type FROM sqlite_master WHERE name = ? AND rootpage > 0", [table]).fetchall()
    if [kind for [kind] in found] != ["table"]:
        return False
    columns = connection.execute(f"PRAGMA table_xinfo({table})").fetchall()
    names = {column["name"] for column in columns}
    return names >= set(schema.first_columns()[table]) and not any(column["hidden"] for column in columns)
