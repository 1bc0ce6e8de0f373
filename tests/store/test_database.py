"""Reading: the views and the named queries."""

import itertools
import re
import shutil
import sqlite3
from collections import defaultdict
from contextlib import closing
from dataclasses import asdict

import numpy as np
import pandas
import pytest
from made_up_rows import (
    ARM,
    BIG_ZEN,
    MACHINES,
    MEASURED,
    NETWORKS,
    ODD_NAME,
    STRIDED,
    WIDE,
    ZEN,
    check_winners,
    edit,
    files,
    fill,
    first_format_copy,
    is_current,
    random_trials,
    timed,
    usable,
)
from paths import ROOT

from autotune import AutotuneError, Database
from autotune.core.conv_shape import ConvShape
from autotune.kernels.registry import ALGORITHMS
from autotune.store import Store, read, schema


def test_the_winners_view(tmp_path):
    db = fill(tmp_path / "a.db", random_trials())
    rows = check_winners(db)
    assert {row["outcome"] for row in rows} == {"won", "tied", "lost", "not applicable", "not measured"}
    assert len({row["reason"] for row in rows if row["outcome"] == "not measured"}) == 3
    with closing(sqlite3.connect(db.path)) as plain:
        assert plain.execute("SELECT * FROM winners").fetchall() == [tuple(row.values()) for row in rows]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("database") / "a.db", random_trials()).path


@pytest.fixture
def db(original, tmp_path):
    return Database(shutil.copy(original, tmp_path))


@pytest.mark.parametrize(
    ("times", "outcomes"),
    [((1, 1.03, 1.05), ["tied", "tied", "lost"]), ((1, 1.031, 1.04), ["won", "lost", "lost"]), ((1,), ["won"])],
)
def test_a_tie_is_within_three_percent_of_the_fastest(tmp_path, times, outcomes):
    db = fill(tmp_path / "a.db", [(ZEN, timed(name, ms)) for name, ms in zip(ALGORITHMS, times, strict=False)])
    rows = db.winners("resnet18", machine="zen", layer="a")
    assert [row["outcome"] for row in rows] == outcomes + ["not measured"] * (4 - len(times))


def test_a_new_generator_outdates_its_rows_before_and_after_a_write(db, monkeypatch):
    monkeypatch.setattr(ALGORITHMS["direct"], "version", ALGORITHMS["direct"].version + 1)
    before = files(db.path.parent)
    rows = check_winners(db)
    assert {row["steady_time_ms"] for row in rows if row["algorithm"] == "direct"} == {None}
    assert db.best(WIDE.shape_text, algorithm="direct") == []
    assert files(db.path.parent) == before
    Store(db.path).close()
    assert db.sql("SELECT * FROM winners") == rows


def test_rows_that_another_program_changed_are_noticed(db):
    edit(db.path, "DELETE FROM _trial WHERE id % 3 = 0")
    check_winners(db)
    Store(db.path).close()
    edit(db.path, "UPDATE _trial SET time_ms = time_ms / 2 WHERE id % 3 = 1")
    check_winners(db)


@pytest.mark.parametrize(("threads", "algorithm"), [(None, None), (2, None), (None, "gemm")])
def test_best(db, threads, algorithm):
    expected = []
    for machine, problem in itertools.product(sorted(MACHINES, key=lambda each: each.fingerprint), MEASURED[:2]):
        trials = usable([trial for _, trial in read(db.path, machine, problems=[problem]).trials])
        times = defaultdict(list)
        for trial in sorted(trials, key=lambda trial: trial.steady_time_ms):
            if threads in (None, trial.config.threads) and algorithm in (None, trial.config.algorithm):
                times[trial.config].append(trial.steady_time_ms)
        for rank, (config, each) in enumerate(list(times.items())[:3], 1):
            expected.append((machine.fingerprint, rank, config.algorithm, config.threads, each[0], len(each)))
    rows = db.best(" 1x64x56x56->64  k3x3 s1 p1", threads=threads, algorithm=algorithm, top=3)
    columns = "machine", "rank", "algorithm", "threads", "steady_time_ms", "trials"
    assert [tuple(row[name] for name in columns) for row in rows] == expected


def test_a_metered_repeat_gives_the_energy(tmp_path):
    metered = timed("direct", 1.0, energy_mj=7.0, energy_source="rapl", window_s=1.0)
    db = fill(tmp_path / "a.db", [(ZEN, timed("direct", 1.0)), (ZEN, metered)])
    for [row] in db.best(WIDE.shape_text), db.winners("resnet18", layer="a", outcome="won"):
        assert (row["energy_mj"], row["energy_source"], row["trials"]) == (7.0, "rapl", 2)


def test_machines_and_networks_count_current_trials(db):
    current = [(machine, trial) for machine, trial in random_trials() if is_current(trial)]
    for row, machine in zip(db.machines(), MACHINES, strict=True):
        assert (row["machine"], row["trials"]) == (machine.fingerprint, sum(each == machine for each, _ in current))
    assert sum(row["outdated"] for row in db.machines()) == 400 - len(current)
    assert db.networks() == db.sql("SELECT * FROM networks ORDER BY network")
    problems = {problem for _, problem in NETWORKS["resnet18"]}
    for wanted, chosen in (None, MACHINES), ("arm", [ARM]):
        trials = sum(machine in chosen and trial.problem in problems for machine, trial in current)
        assert list(db.networks(machine=wanted)[1].values()) == ["resnet18", 5, 4, 3, len(chosen), trials, None]


def test_layers_have_their_shapes_as_numbers(db):
    [row] = db.sql("SELECT * FROM layers WHERE layer = 'd'")
    assert ConvShape(**{name: row[name] for name in asdict(STRIDED.shape)}) == STRIDED.shape


@pytest.mark.parametrize(
    ("wanted", "chosen"),
    [("ZEN", [ZEN, BIG_ZEN]), ("example zen", [ZEN]), (ARM.fingerprint[:5], [ARM]), (ZEN.fingerprint, [ZEN])],
)
def test_choosing_machines(db, wanted, chosen):
    for rows in (
        db.machines(machine=wanted),
        db.best(WIDE.shape_text, machine=wanted),
        db.winners(ODD_NAME, machine=wanted),
    ):
        assert {row["machine"] for row in rows} == {machine.fingerprint for machine in chosen}


def test_the_filters_of_winners(db):
    rows = db.winners("resnet18")
    assert {row["outcome"] for row in rows if row["layer"] == "e"} == {"not measured"}
    for name, value in ("threads", 2), ("algorithm", "gemm"), ("layer", "b"), ("outcome", "not applicable"):
        assert db.winners("resnet18", **{name: value}) == [row for row in rows if row[name] == value] != []
    assert db.winners("resnet18", outcome=("won", "tied")) == [row for row in rows if row["outcome"] in ("won", "tied")]


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda db: db.winners("resnet"), "no network 'resnet': choose from .*'resnet18'"),
        (lambda db: db.winners("\udc80"), "no network"),
        (lambda db: db.winners(None), "as text"),
        (lambda db: db.winners("resnet18", layer="z"), "no layer 'z': choose from 'a'"),
        (lambda db: db.winners("resnet18", algorithm="fft"), "choose from .*'winograd'"),
        (lambda db: db.winners("resnet18", outcome="drew"), "choose from 'won'"),
        (lambda db: db.winners("resnet18", outcome=1), "as text"),
        (lambda db: db.winners("resnet18", threads="2"), "whole number"),
        (lambda db: db.machines(machine="%"), f"choose from .*{ARM.fingerprint} .Other Arm."),
        (lambda db: db.machines(machine=""), "no machine"),
        (lambda db: db.best("round"), "not a shape"),
        (lambda db: db.best("1x1x1x1->1 k1x1"), f"no shape .*{WIDE.shape_text}"),
        (lambda db: db.best(WIDE.shape_text, top=0), "whole number"),
        (lambda db: db.sql(None), "as text"),
        (lambda db: db.sql("DELETE FROM _trial"), "read-only"),
        (lambda db: db.sql("SELECT ?", "a"), "list or a dict"),
        (lambda db: db.sql("SELECT ?", [1, 2]), "failed"),
        (lambda db: db.sql("SELECT ?", [2**70]), "too large"),
        (lambda db: db.sql("SELECT ?", [[]]), "type list"),
        (lambda db: Database(3), "as a path"),
    ],
)
def test_mistakes_are_explained(db, ask, message):
    with pytest.raises(AutotuneError, match=message) as caught:
        ask(db)
    assert str(caught.value).isprintable()


def test_parameters_stay_values(db):
    assert db.sql("SELECT layers FROM networks WHERE network = :name", {"name": ODD_NAME}) == [{"layers": 3}]
    assert db.sql("SELECT ? AS a, ? AS a", (np.int64(2), np.float32(0.5))) == [{"a": 2, "a_2": 0.5}]


def test_pandas_takes_the_rows(db):
    for rows in db.machines(), db.networks(), db.best(WIDE.shape_text), db.winners("resnet18"):
        frame = pandas.DataFrame(rows)
        assert (list(frame.columns), len(frame), frame["trials"].dtype) == (list(rows[0]), len(rows), np.int64)
        assert ("energy_mj" in frame) == ("energy_source" in frame)
    assert frame["margin"].dtype == np.float64


def test_a_missing_database_is_not_created(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_HOME", str(tmp_path))
    db = Database()
    assert db.path == tmp_path / "tuning.db"
    for use in db.machines, lambda: db.export(tmp_path / "b.db"), lambda: db.prune(outdated=True):
        with pytest.raises(AutotuneError, match="does not exist"):
            use()
    assert files(tmp_path) == {}


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_the_first_format_is_read_untouched_and_migrated_whole(db, journal):
    old = Database(db.path.with_name("old.db"))
    first_format_copy(db.path, old.path)
    edit(old.path, f"PRAGMA journal_mode = {journal}")
    before = files(db.path.parent)

    def everything(each):
        views = "measurements", "winners", "machines", "networks", "layers", "sweeps"
        return read(each.path), each.winners("resnet18"), [each.sql(f"SELECT * FROM {view}") for view in views]

    assert everything(old) == everything(db)
    assert old.prune(outdated=True, dry_run=True) == db.prune(outdated=True, dry_run=True)
    assert files(db.path.parent) == before
    Store(old.path).close()
    with closing(sqlite3.connect(old.path)) as plain:
        assert plain.execute("PRAGMA user_version").fetchone() == (len(schema._migrations()),)
    assert everything(old) == everything(db)


def test_the_docs_list_every_column_and_their_examples_run(db, monkeypatch):
    docs = (ROOT / "docs/reference/database.md").read_text()
    for sql in re.findall(r"```sql\n(.*?)```", docs, re.S):
        assert db.sql(sql)
    for view in db.sql("SELECT name FROM sqlite_master WHERE type = 'view'"):
        columns = db.sql(f"PRAGMA table_info({view['name']})")
        assert [column["name"] for column in columns if f"`{column['name']}`" not in docs] == []
    monkeypatch.setenv("AUTOTUNE_HOME", str(db.path.parent))
    shutil.copy(db.path, Database().path)
    exec(re.search(r"```python\n(.*?)```", docs, re.S)[1], names := {})
    assert set(names["winners"]["outcome"]) == {"won", "tied"}
