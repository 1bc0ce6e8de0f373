"""Opening a SQLite file, and its failures in a user's words."""

import functools
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from autotune.errors import AutotuneError, printable

_OLDEST_SQLITE = 3, 31, 0  # for trusted_schema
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
    check_library()
    if path.is_dir():
        raise AutotuneError(f"{name} is a folder: give the path of a file")
    # SQLite takes a device, or a file of one byte, for an empty database, and would write over it.
    if path.exists() and (not path.is_file() or path.stat().st_size == 1):
        raise AutotuneError(f"{name} {_NOT_A_DATABASE}")
    uri = f"{path.absolute().as_uri()}?{options}"
    return prepared(sqlite3.connect(uri, timeout=wait_s, isolation_level=None, uri=True))


@functools.cache
def check_library() -> None:
    """Python uses the system's SQLite, whichever that is."""
    way_out = "install a newer one, or use a Python that brings its own, as conda's does"
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        oldest = ".".join(map(str, _OLDEST_SQLITE))
        raise AutotuneError(f"the database needs SQLite {oldest}, but Python has {sqlite3.sqlite_version}: {way_out}")
    with closing(sqlite3.connect(":memory:")) as connection:
        try:
            connection.execute("SELECT * FROM json_each('[]')")
        except sqlite3.OperationalError:  # they were optional before 3.38
            raise AutotuneError(
                f"the database needs SQLite's JSON functions, which Python's lacks: {way_out}"
            ) from None


def beside(path: Path, suffix: str) -> Path:
    """SQLite keeps its other files beside the real one, and not beside a link to it."""
    return Path(os.path.realpath(path) + suffix)


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def prepared(connection: sqlite3.Connection) -> sqlite3.Connection:
    connection.execute("PRAGMA trusted_schema = OFF")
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
    except UnicodeDecodeError as error:  # SQLite's message quotes the damaged schema
        raise AutotuneError(f"{name} {_CAUSES[sqlite3.SQLITE_CORRUPT]}") from error
    except OSError as error:
        raise AutotuneError(f"{name} cannot be opened ({error.strerror}): {_NO_ACCESS}") from error
