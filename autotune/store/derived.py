"""The tables behind `winners`, which follow from the trials and from this release's kernels.

They are stored, so that the view is quick and works in any SQLite program. Callers hold a transaction.
"""

import sqlite3

from autotune import __version__
from autotune.core.trial import sound
from autotune.kernels.registry import ALGORITHMS, refusal
from autotune.store import hindsight, rows
from autotune.store.standings import Standing, entries, standings

_UNJUDGED = "SELECT * FROM _problem WHERE id > (SELECT coalesce(max(problem_id), 0) FROM _refusal)"
_ADD_STANDING = (
    f"INSERT INTO _standing (problem_id, machine_id, {', '.join(Standing._fields)}) "
    f"VALUES (?, ?{', ?' * len(Standing._fields)})"
)


def generators() -> dict[str, int]:
    return {name: algorithm.version for name, algorithm in ALGORITHMS.items()}


def is_fresh(connection: sqlite3.Connection) -> bool:
    [is_behind] = connection.execute(f"SELECT EXISTS (SELECT * FROM _stale) OR EXISTS ({_UNJUDGED})").fetchone()
    return not is_behind and _has_our_kernels(connection)


def adopt_kernels(connection: sqlite3.Connection) -> None:
    """If another release filled the tables, leave all of it for `refresh` to do again."""
    if not _has_our_kernels(connection):
        for table in "_algorithm", "_refusal":
            connection.execute(f"DELETE FROM {table}")
        connection.executemany("INSERT INTO _algorithm VALUES (?, ?, ?)", _our_kernels())
        connection.execute("INSERT OR IGNORE INTO _stale SELECT DISTINCT problem_id, machine_id FROM _trial")


def refresh(connection: sqlite3.Connection) -> None:
    """Catch up with the problems and trials that came or went."""
    hindsight.judge(connection)
    for row in connection.execute(_UNJUDGED).fetchall():
        problem = rows.parse_problem(row)
        reasons = {name: refusal(name, problem) if problem else "the shape is not valid" for name in ALGORITHMS}
        connection.executemany("INSERT INTO _refusal VALUES (?, ?, ?)", [(row["id"], *it) for it in reasons.items()])
    versions = dict(connection.execute("SELECT algorithm, generator FROM _algorithm").fetchall())
    for pair in connection.execute("SELECT problem_id, machine_id FROM _stale").fetchall():
        refused = connection.execute(
            "SELECT algorithm FROM _refusal WHERE problem_id = ? AND refusal NOTNULL", pair[:1]
        )
        trials = entries(connection, *pair)
        found = standings(trials, versions, {name for [name] in refused})
        connection.execute("DELETE FROM _standing WHERE problem_id = ? AND machine_id = ?", pair)
        connection.executemany(_ADD_STANDING, [(*pair, *standing) for standing in found])
        discounted = {each.id for each in trials} - {each.id for each in sound(trials)}
        connection.execute("DELETE FROM _discounted WHERE problem_id = ? AND machine_id = ?", pair)
        connection.executemany("INSERT INTO _discounted VALUES (?, ?, ?)", [(*pair, id) for id in discounted])
    connection.execute("DELETE FROM _stale WHERE true")  # with no WHERE, even an empty table is written again


def _our_kernels() -> set[tuple[str, int, str]]:
    return {(name, version, __version__) for name, version in generators().items()}


def _has_our_kernels(connection: sqlite3.Connection) -> bool:
    return set(map(tuple, connection.execute("SELECT * FROM _algorithm"))) == _our_kernels()
