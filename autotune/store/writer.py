"""The tuner's connection to the database."""

import sqlite3
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Self

from autotune.core.machine import Machine, PeakRates
from autotune.core.problem import SizedProblem
from autotune.core.trial import Trial
from autotune.errors import AutotuneError, warn
from autotune.files.access import StrPath, describe
from autotune.store import contents, derived, networks, rows, schema, sweeps, tables
from autotune.store.connection import DEAF_WAIT_S, beside, connect, explaining_errors, size_of
from autotune.store.sweeps import SweepPoint, SweepResult, SweepRow
from autotune.store.tunings import TuningRecord

_WAIT_S = 120  # a tuner must outlast a merge or a prune of millions of rows
_CACHE_KB = 128 << 10  # at most: those two visit the index of uids in random order
_MOST_LOG_BYTES = 4 << 20


class Store:
    """An open database, created or brought up to date if need be. Use it from the thread that opened it.

    While open it has a write-ahead log, where a commit waits neither for the disk nor for readers, and still
    outlives the process. The last to close it folds the log in, as a plain file can be read on a read-only mount.
    """

    def __init__(self, path: StrPath, name: str | None = None) -> None:
        """`name` is what messages call a file whose path would mean nothing to the user."""
        self._name = name or describe(path, "database")
        with explaining_errors(self._name):
            # A file in the folder's place is reported by the attempt to connect.
            with suppress(FileExistsError):
                Path(path).parent.mkdir(parents=True, exist_ok=True)
            self._connection = connect(Path(path), self._name, "mode=rwc", _WAIT_S)
            self._path = beside(Path(path), "")
            try:
                self._prepare()
            except BaseException:
                self._connection.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        # This fails while others have the file open, which loses nothing.
        with suppress(sqlite3.Error):
            self._connection.wait_s = 0
            self._connection.execute("PRAGMA busy_timeout = 0")
            self._connection.execute("PRAGMA journal_mode = DELETE")
        self._connection.close()

    def call_while_waiting(self, function: Callable[[], object]) -> None:
        """It is called several times a second while another program holds the lock, and may raise to give up."""
        self._connection.while_waiting = function

    def add(self, machine: Machine, *trials: Trial) -> None:
        """Record trials, and commit them."""
        with self.transaction() as connection:
            machine_id = tables.machine_id(connection, machine)
            problems = dict.fromkeys(trial.problem for trial in trials)
            problem_ids = {problem: tables.problem_id(connection, problem) for problem in problems}
            for trial in trials:
                links = {"uid": uuid.uuid4().hex, "machine_id": machine_id, "problem_id": problem_ids[trial.problem]}
                tables.insert(connection, "_trial", rows.trial_columns(trial) | links)

    def add_limits(self, machine: Machine, limits: PeakRates) -> PeakRates:
        """Gives the best of these and any that were stored before."""
        with self.transaction() as connection:
            return tables.raise_limits(connection, machine, limits)

    def add_network(self, model: str, layers: Sequence[tuple[str, SizedProblem]], digest: str | None = None) -> str:
        """Link a network's layer names to their problems, and return its name here. Doing so again changes nothing."""
        model = tables.storable(model)
        numbered = [networks.NetworkLayer(position, *layer) for position, layer in enumerate(layers, 1)]
        with self.transaction() as connection:
            return networks.add(connection, networks.Network(model, model, digest, numbered))

    def add_sweep(self, machine: Machine, point: SweepPoint, result: SweepResult) -> SweepRow:
        with self.transaction() as connection:
            links = {"uid": uuid.uuid4().hex, "machine_id": tables.machine_id(connection, machine)}
            tables.insert(connection, "_sweep", asdict(point) | asdict(result) | links)
            [number] = connection.execute("SELECT last_insert_rowid()").fetchone()
        return SweepRow(number, machine.frequency_mhz, point, result)

    def add_tuning(self, machine: Machine, record: TuningRecord) -> None:
        """A failure is only a warning, since the tuning's plan is still to be saved."""
        try:
            with self.transaction() as connection:
                links = {"uid": uuid.uuid4().hex, "machine_id": tables.machine_id(connection, machine)}
                tables.insert(connection, "_tuning", asdict(record) | links)
        except AutotuneError as error:
            warn(f"the tuning is not listed in the database: {error}")

    def sweep(self, machine: Machine, point: SweepPoint, meter: tuple[str, str]) -> SweepRow | None:
        with explaining_errors(self._name):
            records = contents.records_of(self._connection, machine)
            found = (sweeps.stored(self._connection, each, point, *meter) for each in records)
            return next(filter(None, found), None)

    def trials(
        self, machine: Machine | None = None, problems: Collection[SizedProblem] | None = None, newest: int = -1
    ) -> list[tuple[Machine, Trial]]:
        """All, or those of a machine and of some problems, or only the newest few. In the order they were added."""
        with explaining_errors(self._name):
            return contents.trials(self._connection, machine, problems, newest)

    def metered(self, machine: Machine, newest: int) -> list[Trial]:
        with explaining_errors(self._name):
            return [trial for _, trial in contents.trials(self._connection, machine, newest=newest, metered=True)]

    def limits(self, machine: Machine) -> PeakRates | None:
        with explaining_errors(self._name):
            return contents.limits_of(self._connection, machine)

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """All of the changes happen or none, and the views agree with them."""
        with explaining_errors(self._name), self._connection:
            if size_of(beside(self._path, "-wal")) > _MOST_LOG_BYTES:
                self._fold_log()
            self._connection.execute("BEGIN IMMEDIATE")
            yield self._connection
            derived.refresh(self._connection)

    def compact(self) -> None:
        """Give the room of removed rows back to the file system."""
        with explaining_errors(self._name):
            self._connection.execute("VACUUM")
            # A tuner cannot write while this waits for a reader. If it gives up, the last to close does the same.
            self._connection.execute("PRAGMA busy_timeout = 1000")
            self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            self._connection.execute(f"PRAGMA busy_timeout = {DEAF_WAIT_S * 1000:.0f}")

    def _prepare(self) -> None:
        # Starting the log writes to the file, so find out first whose it is.
        schema.checked_version(self._connection, self._name)
        self._connection.execute("PRAGMA journal_mode = WAL").fetchall()
        for setting in "synchronous = NORMAL", "wal_autocheckpoint = 0", "journal_size_limit = 0":
            self._connection.execute(f"PRAGMA {setting}").fetchall()
        self._connection.execute(f"PRAGMA cache_size = -{_CACHE_KB}")
        with self.transaction() as connection:
            schema.migrate(connection, self._name)
            derived.adopt_kernels(connection)

    def _fold_log(self) -> None:
        """With the write lock held, unlike SQLite's own way. Before 3.51.3, that can lose pages if another writes."""
        with self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            # If the file cannot grow, the rows are as safe in the log.
            with suppress(sqlite3.Error), closing(connect(self._path, self._name, "mode=rw", 0)) as other:
                other.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
