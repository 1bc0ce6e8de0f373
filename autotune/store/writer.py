"""The tuner's connection to the database."""

import sqlite3
import time
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Self

from autotune.files import StrPath, describe
from autotune.machine import Limits, Machine
from autotune.problem import Problem, Trial
from autotune.store import contents, rows, schema, sweeps
from autotune.store.connection import connect, error_code, explaining_errors
from autotune.store.sweeps import Point, Result, SweepRow

_WAIT_S = 30


class Store:
    """An open database, created or brought up to date if need be. Use it from the thread that opened it.

    While open it has a write-ahead log, where a commit waits neither for the disk nor for readers, and still
    outlives the process. The last to close it folds the log in, as a plain file can be read on a read-only mount.
    """

    def __init__(self, path: StrPath) -> None:
        self._name = describe(path, "database")
        with explaining_errors(self._name):
            # A file in the folder's place is reported by the attempt to connect.
            with suppress(FileExistsError):
                Path(path).parent.mkdir(parents=True, exist_ok=True)
            self._connection = connect(Path(path), self._name, "mode=rwc", _WAIT_S)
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
            self._connection.execute("PRAGMA busy_timeout = 0")
            self._connection.execute("PRAGMA journal_mode = DELETE")
        self._connection.close()

    def add(self, machine: Machine, *trials: Trial) -> None:
        """Record trials, and commit them."""
        with self._transaction():
            machine_id = self._machine_id(machine)
            problem_ids = {problem: self._problem_id(problem) for problem in dict.fromkeys(t.problem for t in trials)}
            for trial in trials:
                links = {"machine_id": machine_id, "problem_id": problem_ids[trial.problem]}
                self._insert("_trial", rows.trial_columns(trial) | links)

    def add_limits(self, machine: Machine, limits: Limits) -> Limits:
        """Gives the best of these and any that were stored before."""
        with self._transaction():
            best = limits.best_of(self.limits(machine) or limits)
            columns = {name: float(figure) for name, figure in asdict(best).items()}
            settings = ", ".join(f"{name} = :{name}" for name in columns)
            row = {"id": self._machine_id(machine)}
            self._connection.execute(f"UPDATE _machine SET {settings} WHERE id = :id", columns | row)
        return best

    def add_network(self, name: str, layers: Sequence[tuple[str, Problem]]) -> None:
        """Link a network's layer names to their problems. Doing so again changes nothing."""
        with self._transaction():
            for position, (layer, problem) in enumerate(layers, 1):
                problem_id = self._problem_id(problem)
                self._insert("_layer", {"network": name, "position": position, "name": layer, "problem_id": problem_id})

    def add_sweep(self, machine: Machine, point: Point, result: Result) -> SweepRow:
        with self._transaction():
            links = {"uid": uuid.uuid4().hex, "machine_id": self._machine_id(machine)}
            self._insert("_sweep", asdict(point) | asdict(result) | links)
            [number] = self._connection.execute("SELECT last_insert_rowid()").fetchone()
        return SweepRow(number, machine.frequency_mhz, point, result)

    def sweep(self, machine: Machine, point: Point, meter: tuple[str, str]) -> SweepRow | None:
        with explaining_errors(self._name):
            return sweeps.stored(self._connection, machine, point, *meter)

    def trials(
        self, machine: Machine | None = None, problems: Collection[Problem] | None = None, newest: int = -1
    ) -> list[tuple[Machine, Trial]]:
        """All, or those of a machine and of some problems, or only the newest few. In the order they were added."""
        with explaining_errors(self._name):
            return contents.trials(self._connection, machine, problems, newest)

    def metered(self, machine: Machine, newest: int) -> list[Trial]:
        with explaining_errors(self._name):
            return [trial for _, trial in contents.trials(self._connection, machine, newest=newest, metered=True)]

    def limits(self, machine: Machine) -> Limits | None:
        with explaining_errors(self._name):
            return contents.limits(self._connection).get(machine)

    def _prepare(self) -> None:
        self._connection.row_factory = sqlite3.Row
        # Starting the log writes to the file, so find out first whose it is.
        schema.checked_version(self._connection, self._name)
        self._start_log()
        self._connection.execute("PRAGMA synchronous = NORMAL")
        with self._transaction():
            schema.migrate(self._connection, self._name)

    def _start_log(self) -> None:
        # When two connections change the mode at once, SQLite fails one without waiting.
        deadline = time.monotonic() + _WAIT_S
        while True:
            try:
                self._connection.execute("PRAGMA journal_mode = WAL").fetchall()
                return
            except sqlite3.OperationalError as error:
                if error_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
            time.sleep(0.01)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with explaining_errors(self._name), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield

    def _machine_id(self, machine: Machine) -> int:
        return self._id("_machine", rows.machine_columns(machine), "fingerprint")

    def _problem_id(self, problem: Problem) -> int:
        return self._id("_problem", rows.problem_columns(problem), "shape", "residual", "activation")

    def _id(self, table: str, columns: rows.Columns, *key: str) -> int:
        self._insert(table, columns)
        match = " AND ".join(f"{column} = :{column}" for column in key)
        return int(self._connection.execute(f"SELECT id FROM {table} WHERE {match}", columns).fetchone()[0])

    def _insert(self, table: str, columns: rows.Columns) -> None:
        names, marks = ", ".join(f'"{name}"' for name in columns), ", ".join("?" * len(columns))
        # A name from a file system can hold lone surrogates, which have no UTF-8.
        values = [v.encode(errors="backslashreplace").decode() if isinstance(v, str) else v for v in columns.values()]
        self._connection.execute(f"INSERT INTO {table} ({names}) VALUES ({marks}) ON CONFLICT DO NOTHING", values)
