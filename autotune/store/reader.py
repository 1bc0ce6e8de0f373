"""Reading a database, by a user's SQL or whole, with no way to change anything."""

import sqlite3
from collections.abc import Callable, Collection
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

from autotune.errors import AutotuneError, printable
from autotune.files import StrPath, describe
from autotune.machine import Machine
from autotune.problem import Problem
from autotune.store import schema, sweeps
from autotune.store.connection import connect, error_code, explaining_errors
from autotune.store.contents import Contents, contents

Result = tuple[list[str], list[tuple[Any, ...]]]
_T = TypeVar("_T")

_WAIT_S = 5
_STEPS_BETWEEN_SIGNALS = 10_000
_READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
# An argument to one of these names what to look at. With any other pragma it sets a value.
_INSPECTING_PRAGMAS = {"table_info", "table_xinfo", "table_list", "integrity_check", "quick_check"}
_VALUE_PRAGMAS = {"user_version", "application_id", "page_count", "page_size", "function_list"}
_HINT = "the views are measurements, machines, layers and sweeps, and PRAGMA table_info(VIEW) lists their columns"


def query(path: StrPath, sql: str) -> Result:
    """The column names and rows that one statement gives."""
    return _reading(path, lambda connection: _run(connection, sql))


def read(
    path: StrPath, machine: Machine | None = None, newest: int = -1, problems: Collection[Problem] | None = None
) -> Contents:
    """With all the trials, or with only one machine's, some problems' or the newest few."""
    return _reading(path, lambda connection: contents(connection, machine, newest, problems))


def sweep_plan(path: StrPath, number: int) -> str | None:
    return _reading(path, lambda connection: sweeps.plan_text(connection, number))


def _reading(path: StrPath, action: Callable[[sqlite3.Connection], _T]) -> _T:
    name = describe(path, "database")
    with explaining_errors(name):
        if not Path(path).exists():
            raise AutotuneError(f"{name} does not exist: check the path, or run tune-network to create it")
        try:
            return _opened(Path(path), name, "mode=ro", action)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_READONLY_ROLLBACK:
                raise AutotuneError(f"{name} was left in mid-write: run tune-network on it to recover it") from error
            # A copy taken during tuning needs a log, which a read-only folder cannot hold. If it came with none,
            # nobody is writing and the file is all there is.
            needs_log = error_code(error) in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN)
            if not needs_log or Path(f"{Path(path).resolve()}-wal").exists():
                raise
            return _opened(Path(path), name, "mode=ro&immutable=1", action)


def _opened(path: Path, name: str, options: str, action: Callable[[sqlite3.Connection], _T]) -> _T:
    with closing(connect(path, name, options, _WAIT_S)) as connection:
        if not schema.checked_version(connection, name):
            raise AutotuneError(f"{name} is empty: check the path, or run tune-network to fill it")
        return action(connection)


def _run(connection: sqlite3.Connection, sql: str) -> Result:
    refused = False

    def authorize(action: int, subject: str | None, argument: str | None, *_: str | None) -> int:
        nonlocal refused
        if _only_reads(action, (subject or "").lower(), argument):
            return sqlite3.SQLITE_OK
        refused = True
        return sqlite3.SQLITE_DENY

    # A read-only connection still lets ATTACH and VACUUM INTO write other files.
    connection.set_authorizer(authorize)
    # Python handles a signal only while Python code runs. sqlite3 then drops the exception and stops the query.
    connection.set_progress_handler(lambda: 0, _STEPS_BETWEEN_SIGNALS)
    try:
        cursor = connection.execute(sql)
        found = cursor.fetchall()
    except MemoryError:
        raise AutotuneError("the query's result does not fit in memory: add a LIMIT") from None
    except ValueError:
        raise AutotuneError("the query is not valid text: type it again as UTF-8") from None
    except sqlite3.Error as error:
        if error_code(error) == sqlite3.SQLITE_INTERRUPT:
            raise KeyboardInterrupt from None
        if refused or "may not be modified" in str(error) or "because it is a view" in str(error):
            raise AutotuneError("the query does more than read, but queries are read-only: use a SELECT") from None
        if error_code(error) in (0, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_TOOBIG, sqlite3.SQLITE_MISMATCH):
            raise AutotuneError(f"the query failed ({printable(error)}): {_HINT}") from None
        raise
    if cursor.description is None:
        raise AutotuneError("the query selects nothing: give one such as 'SELECT * FROM machines'")
    return [column[0] for column in cursor.description], found


def _only_reads(action: int, subject: str, argument: str | None) -> bool:
    if action == sqlite3.SQLITE_PRAGMA:
        return subject in _INSPECTING_PRAGMAS or (subject in _VALUE_PRAGMAS and argument is None)
    # SQLite asks to update its schema table, though it never does, on first use of a function like json_each.
    return action in _READING or (action == sqlite3.SQLITE_UPDATE and subject == "sqlite_master")
