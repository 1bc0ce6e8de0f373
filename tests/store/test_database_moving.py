"""Export, merge and prune."""

import os
import shutil
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
from made_up_rows import (
    ARM,
    BIG_ZEN,
    DEPTHWISE,
    FUSED,
    ODD_NAME,
    POINTWISE,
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
)

from autotune import AutotuneError, AutotuneWarning, Database
from autotune.core.machine import PeakRates
from autotune.kernels.registry import ALGORITHMS
from autotune.store import Store, read
from autotune.store.maintenance import transfer
from autotune.tuning.search.history import History

TRIALS = list(random_trials())


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("database") / "a.db", TRIALS).path


@pytest.fixture
def db(original, tmp_path):
    return Database(shutil.copy(original, tmp_path))


@pytest.fixture
def new(tmp_path):
    return Database(tmp_path / "new?#%41.db")


def counts(rows, column):
    """Of the kinds that these databases have. Tunings are tested where they are made."""
    return [row[column] for row in rows if row["kind"] != "tunings"]


def dump(db):
    views = "measurements", "winners", "machines", "networks", "layers", "sweeps"
    return {view: Counter(tuple(row.values()) for row in db.sql(f"SELECT * FROM {view}")) for view in views}


def test_a_whole_export_is_the_same_database(db, new):
    before = files(db.path.parent)
    assert counts(db.export(new.path), "exported") == [3, 8, 400, 2]
    assert dump(new) == dump(db)
    assert files(db.path.parent) == before | {new.path.name: new.path.read_bytes()}


@pytest.mark.parametrize(
    ("filters", "keeps", "others"),
    [
        ({"machine": "arm"}, lambda machine, _: machine == ARM, [1, 8, 1]),
        ({"network": ODD_NAME}, lambda _, trial: trial.problem in (DEPTHWISE, POINTWISE, WIDE, FUSED), [3, 3, 1]),
        (
            {"algorithm": "gemm", "threads": 2},
            lambda _, t: (t.config.algorithm, t.config.threads) == ("gemm", 2),
            [3, 8, 0],
        ),
        ({"threads": 7}, lambda *_: False, [0, 0, 0]),
    ],
)
def test_a_filtered_export(db, new, filters, keeps, others):
    machines, layers, trials, sweeps = counts(db.export(new.path, **filters), "exported")
    expected = [pair for pair in TRIALS if keeps(*pair)]
    assert (read(new.path).trials, trials, [machines, layers, sweeps]) == (expected, len(expected), others)
    assert (ZEN.cpu.encode() in new.path.read_bytes()) == (machines == 3)
    check_winners(new)


def test_an_export_replaces_nothing_and_leaves_nothing_when_it_fails(db, tmp_path):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "killed.db-wal").write_text("rows")
    before = files(tmp_path)
    for path in db.path, tmp_path / "notes", tmp_path / "killed.db", tmp_path:
        with pytest.raises(AutotuneError, match="needs a new path"):
            db.export(path)
    with pytest.raises(AutotuneError, match="folder does not exist"):
        db.export(tmp_path / "missing" / "b.db")
    with pytest.raises(AutotuneError, match="no network"):
        db.export(tmp_path / "b.db", network="vgg")
    assert files(tmp_path) == before


def test_merging_twice_is_as_once(db, tmp_path):
    more = list(random_trials(1, 50))[::-1]
    other = fill(tmp_path / "other.db", more).path
    with Store(other) as store:
        store.add_limits(ZEN, PeakRates(90, 60, 10, 20))
        store.add_limits(ARM, PeakRates(1, 2, 3, 4))
        store.add_network("vgg", [("only", WIDE)])
    assert counts(db.merge(other, other), "added") == [0, 1, 50, 2]
    assert read(db.path).trials == TRIALS + more
    assert read(db.path).limits == {ZEN: PeakRates(100, 60, 10, 20), ARM: PeakRates(1, 2, 3, 4)}
    check_winners(db)
    once = dump(db)
    for source, known in (other, [3, 9, 50, 2]), (db.path, [3, 9, 450, 4]):
        again = db.merge(source)
        assert (counts(again, "added"), counts(again, "known"), dump(db)) == ([0] * 4, known, once)
    assert sorted(files(tmp_path)) == ["a.db", "other.db"]


def test_parts_in_either_format_merge_back_into_the_whole(db, new, tmp_path):
    db.export(tmp_path / "zen.db", machine="zen")
    db.export(tmp_path / "arm.db", machine="arm")
    first_format_copy(tmp_path / "arm.db", tmp_path / "old.db")
    before = files(tmp_path)
    new.merge(tmp_path / "zen.db", tmp_path / "old.db")
    assert dump(new) == dump(db)
    assert before.items() < files(tmp_path).items()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: edit(path, "PRAGMA user_version = 99; PRAGMA journal_mode = WAL"), "upgrade"),
        (os.unlink, "does not exist"),
        (lambda path: os.truncate(path, 50_000), "damaged"),
        (lambda path: path.write_text("notes\n" * 50), "not a SQLite"),
        (lambda path: edit(path, "ALTER TABLE _sweep RENAME TO s; CREATE VIEW _sweep AS SELECT * FROM s"), "altered"),
        (lambda path: edit(path, "ALTER TABLE _trial ADD extra AS (upper(uid))"), "altered"),
        (lambda path: edit(path, "ALTER TABLE _trial RENAME uid TO name"), "altered"),
    ],
)
def test_one_bad_source_stops_the_whole_merge(db, new, tmp_path, spoil, cause):
    good = fill(tmp_path / "good.db", TRIALS[:3]).path
    spoil(shutil.copy(db.path, tmp_path / "bad.db"))
    before = files(tmp_path)
    for target in db, new:
        with pytest.raises(AutotuneError, match=f"bad.db.*{cause}"):
            target.merge(good, tmp_path / "bad.db")
    assert files(tmp_path) == before


def test_a_merge_that_fails_while_writing_changes_nothing(db, tmp_path, monkeypatch):
    other, before, absorb = fill(tmp_path / "other.db", TRIALS[:3]).path, dump(db), transfer._absorb

    def interrupted(target, table):
        if table == "_sweep":
            raise KeyboardInterrupt
        return absorb(target, table)

    monkeypatch.setattr(transfer, "_absorb", interrupted)
    with pytest.raises(KeyboardInterrupt):
        db.merge(other)
    assert dump(db) == before


def test_a_sources_views_and_triggers_neither_run_nor_come_along(db, new):
    expected = dump(db)
    script = "CREATE TRIGGER theirs AFTER INSERT ON _trial BEGIN DELETE FROM _trial; END;"
    views = "measurements", "machines", "layers", "sweeps"
    script += "".join(f"DROP VIEW {view};" for view in views)
    for view in *views, "json_each", "pragma_user_version":
        script += f"CREATE VIEW {view} AS SELECT json('raises if it runs');"
    edit(db.path, script + "UPDATE _standing SET outcome = 'won'; UPDATE _problem SET flops = 1")
    new.merge(db.path)
    assert dump(new) == expected
    assert new.sql("SELECT * FROM sqlite_master WHERE name = 'theirs'") == []


@pytest.mark.parametrize(
    ("change", "skipped"),
    [
        *(
            (f"_trial SET {change} WHERE id = 1", [0, 0, 1, 0])
            for change in (
                "time_ms = -1",
                "time_ms = 'fast'",
                "params = '[1]'",
                "measured_at = 'today'",
                "uid = x'00'",
                "energy_source = NULL",
                "machine_id = 99",
                "problem_id = 99",
                "samples = -1",
            )
        ),
        ("_machine SET cores = 3 WHERE cpu = 'Other Arm'", [1, 0, 0, 1]),
        (f"_problem SET shape = 'round' WHERE shape = '{POINTWISE.shape_text}'", [0, 1, 0, 0]),
        ("_layer SET position = 'first' WHERE name = 'a'", [0, 1, 0, 0]),
        ("_sweep SET batch = 0 WHERE id = 1", [0, 0, 0, 1]),
        ("_sweep SET inputs = '{' WHERE id = 1", [0, 0, 0, 1]),
        ("_sweep SET watts = 1e999 WHERE id = 1", [0, 0, 0, 1]),
    ],
)
def test_bad_rows_are_skipped_and_reported(new, tmp_path, change, skipped):
    source = fill(tmp_path / "source.db", [(ZEN, timed("direct", 1.0)), (ZEN, timed("gemm", 2.0))]).path
    edit(source, f"UPDATE {change}")
    with pytest.warns(AutotuneWarning, match=r"source\.db.*skipped"):
        rows = new.merge(source)
    assert counts(rows, "skipped") == skipped
    assert [row["added"] + row["skipped"] for row in rows] == [2, 8, 2, 2, 0]
    check_winners(new)


@pytest.mark.parametrize(
    ("criteria", "goes", "others"),
    [
        ({"outdated": True}, lambda _, trial: not is_current(trial), [0, 0, 0]),
        ({"failures": True, "machine": "arm"}, lambda each, trial: each == ARM and trial.status != "ok", [0, 0, 0]),
        ({"machine": "arm"}, lambda machine, _: machine == ARM, [1, 0, 1]),
        ({"network": ODD_NAME}, lambda _, trial: trial.problem in (DEPTHWISE, POINTWISE, FUSED), [0, 3, 1]),
        (
            {"network": ODD_NAME, "machine": "pro"},
            lambda machine, trial: machine == BIG_ZEN and trial.problem in (DEPTHWISE, POINTWISE, FUSED),
            [0, 0, 0],
        ),
        ({"older_than_days": 30}, lambda _, trial: trial.problem == WIDE, [0, 0, 1]),
        ({"older_than_days": 1e30}, lambda *_: False, [0, 0, 0]),
    ],
)
def test_prune_removes_what_its_dry_run_counts(db, criteria, goes, others):
    aged = "SET measured_at = strftime('%Y-%m-%dT%H:%M:%fZ', 'now', '-31 days')"
    edit(db.path, f"UPDATE _trial {aged} WHERE problem_id = 1; UPDATE _sweep {aged} WHERE id = 1")
    before = files(db.path.parent)
    foreseen = db.prune(**criteria, dry_run=True)
    assert files(db.path.parent) == before
    assert db.prune(**criteria) == foreseen
    machines, layers, trials, sweeps = counts(foreseen, "removed")
    kept = [pair for pair in TRIALS if not goes(*pair)]
    assert (read(db.path).trials, trials, [machines, layers, sweeps]) == (kept, 400 - len(kept), others)
    check_winners(db)


def test_keeping_the_best_changes_no_winner(db):
    sql = "SELECT machine, shape, threads, algorithm, outcome, margin, params, failures FROM winners"
    before = db.sql(sql)
    assert counts(db.prune(keep_best=1), "removed")[2] > 50
    assert db.sql(sql) == before


def test_keeping_the_best_spares_what_the_search_needs(new):
    def reference():
        record = History()
        for _, trial in read(new.path).trials:
            record.add(SimpleNamespace(schedule=trial.config, key=trial.config), trial)
        return record.reference(1)[1]

    times = 1.1, 1.5, 1.0, 1.01, 1.05, 2.0, 3.0
    trials = [timed("direct", ms, block=n, reference_ms=1.1, reference_usual_ms=1.1) for n, ms in enumerate(times)]
    trials[5] = replace(trials[5], energy_source="rapl", window_s=1.0)
    trials.append(timed("direct", None, block=9, status="crashed"))
    fill(new.path, [(ZEN, trial) for trial in trials])
    assert reference() == trials[0]
    new.prune(keep_best=2)
    assert [trial.time_ms for _, trial in read(new.path).trials] == [1.1, 1.0, 1.01, 2.0, None]
    assert reference() == trials[0]


def test_a_later_releases_trials_are_not_outdated(new):
    later = timed("direct", 1.0, generator=ALGORITHMS["direct"].version + 1)
    unknown = replace(later, config=replace(later.config, algorithm="fft"), generator=0)
    fill(new.path, [(ZEN, later), (ZEN, unknown)])
    assert counts(new.prune(outdated=True), "kept")[2] == 2
    assert new.best(WIDE.shape_text) == new.winners("resnet18", outcome="won") == []


def test_prune_shrinks_the_file_under_an_open_tuner(db):
    size = db.path.stat().st_size
    with Store(db.path) as store:
        db.prune(older_than_days=0)
        db.prune(machine=ZEN.fingerprint)
        assert db.path.stat().st_size < 0.6 * size  # the empty tables take most of what is left
        store.add(ZEN, trial := timed("direct", 1.0, FUSED))
        assert store.trials() == [(ZEN, trial)]
        check_winners(db)


@pytest.mark.parametrize(
    ("criteria", "message"),
    [
        ({}, "told what to remove"),
        ({"dry_run": True}, "told what to remove"),
        ({"machine": "zen"}, "give one fingerprint"),
        ({"machine": ""}, "no machine"),
        ({"network": ""}, "no network"),
        ({"keep_best": 0}, "whole number"),
        ({"keep_best": 1, "failures": True}, "step of their own"),
        ({"older_than_days": -1}, "number of days"),
        ({"older_than_days": float("nan")}, "number of days"),
        ({"older_than_days": "30"}, "number of days"),
    ],
)
def test_prune_refuses_unclear_criteria(db, criteria, message):
    before = files(db.path.parent)
    with pytest.raises(AutotuneError, match=message):
        db.prune(**criteria)
    assert files(db.path.parent) == before
