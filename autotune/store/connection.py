"""Opening a SQLite file, and its failures in a user's words."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from autotune.errors import AutotuneError, printable

_NOT_A_DATABASE = "is not a SQLite database: check the path"
_NO_ACCESS = "check the permissions of the file and its folder, or choose another path"
_CAUSES = {
    sqlite3.SQLITE_NOTADB: _NOT_A_DATABASE,
    sqlite3.SQLITE_CORRUPT: "is damaged: restore a copy, or move it away to start a new one",
    sqlite3.SQLITE_FULL: "cannot grow because the disk is full: free some space",
    sqlite3.SQLITE_IOERR: "met a disk error: check that the disk works and has free space",
    sqlite3.SQLITE_BUSY: "is locked by another program: close that, or try again when it ends",
    sqlite3.SQLITE_READONLY: f"is read-only: {_NO_ACCESS}",
    sqlite3.SQLITE_CANTOPEN: f"cannot be opened: {_NO_ACCESS}",
}


def connect(path: Path, name: str, options: str, wait_s: float) -> sqlite3.Connection:
    """A connection that starts no transaction by itself. `options` are those of a SQLite URI."""
    if path.is_dir():
        raise AutotuneError(f"{name} is a folder: give the path of a file")
    # SQLite takes a device, or a file of one byte, for an empty database, and would write over it.
    if path.exists() and (not path.is_file() or path.stat().st_size == 1):
        raise AutotuneError(f"{name} {_NOT_A_DATABASE}")
    return prepared(sqlite3.connect(f"{path.absolute().as_uri()}?{options}", wait_s, isolation_level=None, uri=True))


def prepared(connection: sqlite3.Connection) -> sqlite3.Connection:
    connection.row_factory = sqlite3.Row
    connection.text_factory = lambda data: data.decode(errors="backslashreplace")
    return connection


def error_code(error: Exception) -> int:
    """SQLite's primary result code, or 0 if the error is Python's own."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


@contextmanager
def explaining_errors(name: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        cause = _CAUSES.get(error_code(error), f"cannot be used ({printable(error)}): choose another path")
        raise AutotuneError(f"{name} {cause}") from error
    except OSError as error:
        raise AutotuneError(f"{name} cannot be opened ({error.strerror}): {_NO_ACCESS}") from error
