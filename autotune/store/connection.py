"""Opening a SQLite file, and its failures in a user's words."""

import functools
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from autotune.errors import AutotuneError, printable, warn
from autotune.system.backends import SYSTEM

DEAF_WAIT_S = 0.1  # the longest that SQLite itself waits for a lock, as Python handles no signal meanwhile
_PAUSE_S = 0.01  # between tries, since SQLite gives some locks up without waiting at all
_SILENT_WAIT_S = 3  # other tuners hold the lock for less, which is worth no note
_OLDEST_SQLITE = 3, 31, 0  # for trusted_schema
_NOT_A_DATABASE = "is not a SQLite database: check the path"
_NO_ACCESS = "check the permissions of the file and its folder, or choose another path"
_NO_LOCKS = (
    "is on a file system without locks, where writing could damage it: "
    "keep it on a local disk, with --db or AUTOTUNE_HOME"
)
_CAUSES = {
    sqlite3.SQLITE_NOTADB: _NOT_A_DATABASE,
    sqlite3.SQLITE_CORRUPT: "is damaged: restore a copy, or move it away to start a new one",
    sqlite3.SQLITE_FULL: "cannot grow because the disk is full: free some space",
    sqlite3.SQLITE_IOERR: "met a disk error: check that the disk works and has free space",
    sqlite3.SQLITE_IOERR_LOCK: _NO_LOCKS,
    sqlite3.SQLITE_BUSY: "is locked by another program: close that, or try again when it ends",
    sqlite3.SQLITE_READONLY: f"is read-only: {_NO_ACCESS}",
    sqlite3.SQLITE_CANTOPEN: f"cannot be opened: {_NO_ACCESS}",
}


class NoLocksError(AutotuneError):
    """The file system has no locks, so nothing can be writing to the database."""


class WaitingConnection(sqlite3.Connection):
    """Its statements wait up to `wait_s` for another program's lock. A long wait gets a note, and Ctrl-C ends it."""

    path: Path
    name: str
    wait_s: float = 0
    while_waiting: Callable[[], object] | None = None

    def execute(self, sql: str, parameters: Any = (), /) -> sqlite3.Cursor:
        pauses = None
        while True:
            try:
                return super().execute(sql, parameters)
            except sqlite3.OperationalError as error:
                if error_code(error) != sqlite3.SQLITE_BUSY:
                    raise
                pauses = pauses or self._pauses()
                if not next(pauses, False):
                    raise

    def _pauses(self) -> Iterator[bool]:
        """Each step is one pause before another try, until the time is up."""
        # SQLite reports a lack of locks as a busy database.
        if self.wait_s and SYSTEM.lacks_locks(beside(self.path, "").parent):
            raise NoLocksError(f"{self.name} {_NO_LOCKS}")
        started = time.monotonic()
        is_silent = True
        while (waited := time.monotonic() - started) < self.wait_s:
            if is_silent and waited >= _SILENT_WAIT_S:
                is_silent = False
                warn(
                    f"{self.name} is locked by another program, such as a viewer with an open query or an unsaved "
                    f"edit: waiting up to {self.wait_s:g} s for it to let go"
                )
            if self.while_waiting:
                self.while_waiting()
            time.sleep(_PAUSE_S)
            yield True


def connect(path: Path, name: str, options: str, wait_s: float) -> WaitingConnection:
    """A connection that starts no transaction by itself. `options` are those of a SQLite URI."""
    check_library()
    if path.is_dir():
        raise AutotuneError(f"{name} is a folder: give the path of a file")
    # SQLite takes a device, or a file of one byte, for an empty database, and would write over it.
    if path.exists() and (not path.is_file() or path.stat().st_size == 1):
        raise AutotuneError(f"{name} {_NOT_A_DATABASE}")
    uri = f"{path.absolute().as_uri()}?{options}"
    connection = WaitingConnection(uri, timeout=min(wait_s, DEAF_WAIT_S), isolation_level=None, uri=True)
    connection.path = path
    connection.name = name
    connection.wait_s = wait_s
    prepared(connection)
    return connection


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
        unknown = f"cannot be used ({printable(error)}): choose another path"
        cause = _CAUSES.get(getattr(error, "sqlite_errorcode", 0)) or _CAUSES.get(error_code(error), unknown)
        raise AutotuneError(f"{name} {cause}") from error
    except UnicodeDecodeError as error:  # SQLite's message quotes the damaged schema
        raise AutotuneError(f"{name} {_CAUSES[sqlite3.SQLITE_CORRUPT]}") from error
    except OSError as error:
        raise AutotuneError(f"{name} cannot be opened ({error.strerror}): {_NO_ACCESS}") from error
