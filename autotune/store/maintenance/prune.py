"""Removing rows from a database."""

import math
import sqlite3
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from numbers import Real

from autotune.core.trial import DISTURBED
from autotune.errors import AutotuneError, warn
from autotune.files.access import StrPath
from autotune.store import derived, hindsight, networks, schema, tables
from autotune.store.queries import selection
from autotune.store.queries.snapshot import stored_tables
from autotune.store.reader import QueryResult
from autotune.store.standings import RankedTrial, entries, ranked
from autotune.store.writer import Store

_MOST_DAYS = 365_000  # dates compare as text, so their years need four digits
# Rows are chosen before the file is locked, and an id alone may have been given out again by then.
_REMOVALS = {
    "trials": "DELETE FROM _trial WHERE id = ? AND uid = ?",
    "sweeps": "DELETE FROM _sweep WHERE id = ? AND uid = ?",
    "tunings": "DELETE FROM _tuning WHERE id = ? AND uid = ?",
    "layers": "DELETE FROM _layer WHERE network = ? AND position = ? AND name = ? AND problem_id = ?",
    "machines": f"DELETE FROM _machine WHERE fingerprint = ? AND {tables.IDLE_MACHINE}",
}

_Keys = list[Sequence[object]]


@dataclass(frozen=True)
class Criteria:
    """A row goes only if it meets all that are given."""

    machine: str | None = None
    network: str | None = None
    older_than_days: float | None = None
    outdated: bool = False
    failures: bool = False
    keep_best: int | None = None


def prune(path: StrPath, criteria: Criteria, dry_run: bool) -> QueryResult:
    _check(criteria)
    with stored_tables(path) as connection:
        doomed = _doomed(connection, criteria)
        before = tables.counts(connection)
    removed = {kind: len(keys) for kind, keys in doomed.items()}
    kept = {kind: count - removed[kind] for kind, count in before.items()}
    if not dry_run and any(doomed.values()):
        with Store(path) as store:
            with store.transaction() as connection:
                removed = {kind: connection.executemany(sql, doomed[kind]).rowcount for kind, sql in _REMOVALS.items()}
                tables.remove_unused_problems(connection)
                networks.remove_unused(connection)
                kept = tables.counts(connection)
            try:
                store.compact()
            except AutotuneError as error:
                warn(f"the rows are removed, and new ones will take their room, but the file did not shrink: {error}")
    return ["kind", "removed", "kept"], [(kind, removed[kind], count) for kind, count in kept.items()]


def _check(criteria: Criteria) -> None:
    given = criteria.machine, criteria.network, criteria.older_than_days, criteria.keep_best
    if all(value is None for value in given) and not (criteria.outdated or criteria.failures):
        raise AutotuneError(
            "prune needs to be told what to remove: give a machine, a network, an age, "
            "outdated trials, failures, or how many of the best to keep"
        )
    if criteria.keep_best is not None:
        selection.count(criteria.keep_best, "the number of trials to keep")
        if criteria.failures:
            raise AutotuneError("keeping the best never removes a failure: prune the failures in a step of their own")
    days: object = criteria.older_than_days
    if days is not None and (isinstance(days, bool) or not isinstance(days, Real) or not float(days) >= 0):
        raise AutotuneError(f"the age must be a number of days from 0 up, not {days!r}")


def _doomed(connection: sqlite3.Connection, criteria: Criteria) -> dict[str, _Keys]:
    """By kind, the parameters of `_REMOVALS`."""
    machines = None if criteria.machine is None else _one_machine(connection, criteria.machine)
    network = None if criteria.network is None else selection.network(connection, criteria.network)
    problems = None if network is None else _problems_only_of(connection, network)
    cutoff = _cutoff(criteria.older_than_days)
    doomed: dict[str, _Keys] = {kind: [] for kind in _REMOVALS}
    disturbed = hindsight.disturbed_ids(connection)
    for problem, machine in connection.execute("SELECT DISTINCT problem_id, machine_id FROM _trial").fetchall():
        if (machines is None or machine in machines) and (problems is None or problem in problems):
            stored = entries(connection, problem, machine)
            judged = [each._replace(status=DISTURBED) if each.id in disturbed else each for each in stored]
            found = _trials(judged, criteria, cutoff)
            doomed["trials"] += [(each.id, each.uid) for each in found]
    if criteria.outdated or criteria.failures or criteria.keep_best:
        return doomed
    for kind in "sweeps", "tunings":
        table = tables.KINDS[kind]
        query = f"SELECT id, uid, machine_id, network, measured_at FROM {table}"
        for row in connection.execute(query) if table in schema.stored_columns(connection) else ():
            is_chosen = (machines is None or row["machine_id"] in machines) and network in (None, row["network"])
            if is_chosen and (cutoff is None or str(row["measured_at"]) < cutoff):
                doomed[kind].append(row[:2])
    if cutoff is None and machines is None:
        layers = "SELECT network, position, name, problem_id FROM _layer WHERE network = ?"
        doomed["layers"] += connection.execute(layers, [network])
    if cutoff is None and network is None and machines:
        doomed["machines"] += [[fingerprint] for fingerprint in machines.values()]
    return doomed


def _one_machine(connection: sqlite3.Connection, wanted: str) -> dict[int, str]:
    found = selection.machines(connection, wanted)
    if len(found) > 1:
        raise AutotuneError(f"machine {wanted!r} could be any of {', '.join(found.values())}: give one fingerprint")
    return found


def _problems_only_of(connection: sqlite3.Connection, network: str) -> set[int]:
    problems = selection.problems_by_network(connection)
    return problems.pop(network, set()).difference(*problems.values())


def _cutoff(days: float | None) -> str | None:
    if days is None:
        return None
    moment = datetime.now(UTC) - timedelta(days=float(min(days, _MOST_DAYS)))
    return f"{moment:%Y-%m-%dT%H:%M:%S.%f}Z"


def _trials(found: Sequence[RankedTrial], criteria: Criteria, cutoff: str | None) -> list[RankedTrial]:
    """Which of one problem's trials on one machine go."""
    generators = derived.generators()
    counting = ranked(found)
    doomed = [each for each in found if cutoff is None or str(each.measured_at) < cutoff]
    if criteria.outdated:
        # A later release's trials are not this one's to remove.
        doomed = [each for each in doomed if each.generator in range(generators.get(each.algorithm, 0))]
    if criteria.failures:
        doomed = [each for each in doomed if each.is_failure]
    if criteria.keep_best:
        # A failure keeps the search from trying the candidate again, and the power estimate is fitted to metered rows.
        best = set(_best(counting, criteria.keep_best))
        doomed = [each for each in doomed if not (each.id in best or each.is_failure or each.is_metered)]
    current = [each for each in counting if each.generator == generators.get(each.algorithm)]
    spared = set(_references(current, {each.id for each in doomed}))
    return [each for each in doomed if each.id not in spared]


def _best(fastest_first: Sequence[RankedTrial], count: int) -> Iterator[int]:
    seen = Counter[tuple[str, int, int]]()
    for each in fastest_first:
        group = each.algorithm, each.generator, each.threads
        seen[group] += 1
        if seen[group] <= count:
            yield each.id


def _references(current: Sequence[RankedTrial], doomed: set[int]) -> Iterator[int]:
    """The trials that `Record.reference` will look for: those that the newest to stay were timed beside.

    With another in its place, later trials would not compare with the ones that stay.
    """
    newest = {each.threads: each for each in sorted(current) if each.id not in doomed}
    for threads, last in newest.items():
        usual_ms = last.reference_usual_ms or 0
        if usual_ms > 0:
            rivals = [each for each in current if each.threads == threads]
            yield min((abs(math.log(each.steady_time_ms) - math.log(usual_ms)), each.id) for each in rivals)[1]
