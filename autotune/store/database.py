"""The database of measurements, from Python (docs/reference/database.md)."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from autotune.core.rows import Row, as_dicts
from autotune.files import locations
from autotune.files.access import StrPath, describe
from autotune.store import reader
from autotune.store.maintenance import prune, transfer
from autotune.store.queries import questions

Rows = list[Row]


class Database:
    """The database at `path`, or the one that the tuner fills by default.

    Each method gives the rows that the `autotune db` command of its name prints, as a list of dicts. The file is open
    only during a call, and only `merge` and `prune` change it. `machine` is the start of a fingerprint, or part of a
    CPU's name.
    """

    def __init__(self, path: StrPath | None = None) -> None:
        path = locations.database(path)
        describe(path, "database")
        self._path = Path(path).absolute()

    def __repr__(self) -> str:
        return f"Database({str(self._path)!r})"

    @property
    def path(self) -> Path:
        return self._path

    def machines(self, *, machine: str | None = None) -> Rows:
        """Each kind of machine, and how much was measured on it."""
        return as_dicts(*questions.machines(self._path, machine))

    def networks(self, *, machine: str | None = None) -> Rows:
        """Each network, and how much of it was measured."""
        return as_dicts(*questions.networks(self._path, machine))

    def best(
        self,
        shape: str,
        *,
        machine: str | None = None,
        threads: int | None = None,
        algorithm: str | None = None,
        top: int = 5,
    ) -> Rows:
        """Each machine's `top` fastest candidates for a shape such as "1x64x56x56->64 k3x3 p1"."""
        return as_dicts(
            *questions.best(self._path, shape, machine=machine, threads=threads, algorithm=algorithm, top=top)
        )

    def winners(
        self,
        network: str,
        *,
        machine: str | None = None,
        threads: int | None = None,
        algorithm: str | None = None,
        layer: str | None = None,
        outcome: str | Iterable[str] | None = None,
        by: str = "time",
    ) -> Rows:
        """For each layer, whether each algorithm "won", "tied", "lost", is "not applicable" or was "not measured"."""
        found = questions.winners(
            self._path,
            network,
            machine=machine,
            threads=threads,
            algorithm=algorithm,
            layer=layer,
            outcome=outcome,
            by=by,
        )
        return as_dicts(*found)

    def sql(self, query: str, parameters: Sequence[object] | Mapping[str, object] = ()) -> Rows:
        """One read-only SQLite statement. `parameters` is a list for `?` marks, or a dict for `:name` marks."""
        return as_dicts(*reader.query(self._path, query, parameters))

    def export(
        self,
        path: StrPath,
        *,
        machine: str | None = None,
        network: str | None = None,
        threads: int | None = None,
        algorithm: str | None = None,
    ) -> Rows:
        """Write the chosen rows to a new database at `path`, and count them."""
        counts = transfer.export(
            self._path, path, machine=machine, network=network, threads=threads, algorithm=algorithm
        )
        return as_dicts(*counts)

    def merge(self, *sources: StrPath) -> Rows:
        """Add the rows of other databases that this one lacks, all or none, and count them."""
        return as_dicts(*transfer.merge(self._path, sources))

    def prune(
        self,
        *,
        machine: str | None = None,
        network: str | None = None,
        older_than_days: float | None = None,
        outdated: bool = False,
        failures: bool = False,
        keep_best: int | None = None,
        dry_run: bool = False,
    ) -> Rows:
        """Remove the rows that meet all of the given criteria, and count them. At least one is needed."""
        criteria = prune.Criteria(machine, network, older_than_days, outdated, failures, keep_best)
        return as_dicts(*prune.prune(self._path, criteria, dry_run))
