"""Reading a database, by a user's SQL or whole, with no way to change anything."""

import os
import sqlite3
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from autotune.core.machine import Machine
from autotune.core.problem import SizedProblem
from autotune.errors import AutotuneError, printable
from autotune.files import locations
from autotune.files.access import StrPath
from autotune.store import rows, sweeps
from autotune.store.connection import error_code
from autotune.store.contents import Contents, contents
from autotune.store.queries import selection
from autotune.store.queries.snapshot import current_views, stored_tables

QueryResult = tuple[list[str], list[tuple[Any, ...]]]
Parameters = Sequence[object] | Mapping[str, object]

_STEPS_BETWEEN_SIGNALS = 10_000
_READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
# An argument to one of these names what to look at. With any other pragma it sets a value.
_INSPECTING_PRAGMAS = {"table_info", "table_xinfo", "table_list", "integrity_check", "quick_check"}
_VALUE_PRAGMAS = {"user_version", "application_id", "page_count", "page_size", "function_list"}
_HINT = (
    "the views are measurements, winners, machines, networks, layers and sweeps, "
    "and PRAGMA table_info(VIEW) lists their columns"
)


def query(path: StrPath, sql: str, parameters: Parameters = ()) -> QueryResult:
    """The column names and rows that one statement gives."""
    with current_views(path) as connection:
        return run(connection, sql, parameters)


def read(
    path: StrPath, machine: Machine | None = None, newest: int = -1, problems: Collection[SizedProblem] | None = None
) -> Contents:
    """With all the trials, or with only one machine's, some problems' or the newest few."""
    with stored_tables(path) as connection:
        return contents(connection, machine, newest, problems)


def read_if_any(
    path: StrPath | None, machine: Machine, newest: int = -1, problems: Collection[SizedProblem] | None = None
) -> Contents:
    """A database that was asked for must exist. The default one need not."""
    if path is None and not os.path.exists(locations.database()):
        return Contents([], {}, {})
    return read(locations.database(path), machine, newest, problems)


def find_machine(path: StrPath, wanted: str) -> tuple[Machine, int | None]:
    """The one machine that a user's words name, and the most threads that it has measured with."""
    with stored_tables(path) as connection:
        (machine_id, _), *others = (found := selection.machines(connection, wanted)).items()
        if others:
            names = ", ".join(found.values())
            raise AutotuneError(f"{wanted!r} names several machines ({names}): give one's fingerprint")
        machine = rows.parse_machine(connection.execute("SELECT * FROM _machine WHERE id = ?", [machine_id]).fetchone())
        [threads] = connection.execute("SELECT max(threads) FROM _trial WHERE machine_id = ?", [machine_id]).fetchone()
    if machine is None:
        raise AutotuneError(f"the database's record of machine {wanted!r} is damaged: tune there again")
    return machine, min(threads, machine.cores) if isinstance(threads, int) and threads > 0 else None


def sweep_plan(path: StrPath, number: int) -> str | None:
    with stored_tables(path) as connection:
        return sweeps.plan_text(connection, number)


def run(connection: sqlite3.Connection, sql: str, parameters: Parameters) -> QueryResult:
    """The connection can only read from then on."""
    if not isinstance(sql, str):
        raise AutotuneError(f"the query must be given as text, not as {type(sql).__name__}")
    values = _bindable(parameters)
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
        connection.row_factory = None
        cursor = connection.execute(sql, values)
        found = cursor.fetchall()
    except MemoryError:
        raise AutotuneError("the query's result does not fit in memory: add a LIMIT") from None
    except OverflowError:
        raise AutotuneError("the query has a parameter that is too large: use at most 64 bits") from None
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


def _bindable(parameters: object) -> list[object] | dict[str, object]:
    if isinstance(parameters, Mapping):
        return {name: _plain(value) for name, value in parameters.items()}
    if isinstance(parameters, str | bytes) or not isinstance(parameters, Sequence):
        raise AutotuneError(f"the query's parameters must be a list or a dict, not {type(parameters).__name__}")
    return list(map(_plain, parameters))


def _plain(value: object) -> object:
    # SQLite would take NumPy's numbers for blobs, which equal nothing.
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if value is not None and not isinstance(value, str | bytes):
        raise AutotuneError(f"the query has a parameter of type {type(value).__name__}: give text, a number or None")
    return value


def _only_reads(action: int, subject: str, argument: str | None) -> bool:
    if action == sqlite3.SQLITE_PRAGMA:
        return subject in _INSPECTING_PRAGMAS or (subject in _VALUE_PRAGMAS and argument is None)
    # SQLite asks to update its schema table, though it never does, on first use of a function like json_each.
    return action in _READING or (action == sqlite3.SQLITE_UPDATE and subject == "sqlite_master")
