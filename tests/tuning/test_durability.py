"""Real tuners that are killed, run out of room or share a database, and databases that cannot be written.

For more kills, or others: KILLS=28 KILL_SEED=1 pytest tests/tuning/test_durability.py -k killed_tuner
"""

import json
import os
import random
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import onnx
import pytest
from commands import command, rows
from made_up_rows import files as contents
from one_row import MACHINE, TRIAL
from paths import FIXTURES, PYTHONPATH
from processes import command_lines_in, python, wait_until
from small_models import chain

from autotune import Database, Plan
from autotune.store import Store, connection, writer
from autotune.store.reader import query

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

TUNE = "tune-network m.onnx --db tuning.db --algorithms direct --space few.toml --threads 1 --budget 3000 --exhaustive"
TRIALS = "SELECT machine, shape, algorithm, params, threads, status, time_ms, measured_at FROM measurements"
# The call that starts each, and about how many seconds it lasts.
PHASES = {
    "searching": ("autotune.store:Store.add", 0.4),
    "creating": ("autotune.store:Store.__init__", 0.02),
    "closing": ("autotune.store:Store.close", 0.005),
    "migrating": ("autotune.store:Store.__init__", 0.02),
    "comparing": ("autotune.tuning.select.end_to_end:NetworkComparison.run", 0.2),
    "writing the plan": ("autotune.plan.file_format:write_atomically", 0.002),
    "start-up": ("autotune.cli.main:_run", 2.0),
}
TUNER = """
import os, pkgutil, sys, threading
from autotune.cli import main
from processes import ignore_load_everywhere

ignore_load_everywhere()

def before(place, action):
    module, _, name = place.replace(":", ".").rpartition(".")
    real = getattr(owner := pkgutil.resolve_name(module), name)

    def first_call(*arguments):
        setattr(owner, name, real)
        action()
        return real(*arguments)

    setattr(owner, name, first_call)

{}
main.tune_network()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setenv("PYTHONPATH", PYTHONPATH)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # a limit on size would cut those files short
    onnx.save(chain(layers=((16, 3), (8, 1))), "m.onnx")
    Path("few.toml").write_text(
        'direct = {tile = ["4x2", "3x2"], block = [2, 9], panels = 0, split = "pixels", padding = "read"}'
    )


@contextmanager
def tuner(preamble="", *options):
    arguments = [sys.executable, "-c", TUNER.format(preamble), *TUNE.split()[1:], *options]
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(arguments, text=True, start_new_session=True, **streams) as process:
        try:
            yield process
        finally:
            if command_lines_in(process.pid):
                os.killpg(process.pid, signal.SIGKILL)


def trials():
    found = rows("autotune db sql --db tuning.db", TRIALS) if os.path.exists("tuning.db") else []
    return {tuple(row.values()) for row in found}


def whole_trials():
    if os.path.exists("tuning.db"):
        assert rows("autotune db sql --db tuning.db 'PRAGMA integrity_check'") == [{"integrity_check": "ok"}]
    if found := trials():
        # An export works its winners out again from the trials.
        Database("tuning.db").export("export.db")
        stored, derived = (set(query(path, "SELECT * FROM winners")[1]) for path in ("tuning.db", "export.db"))
        os.unlink("export.db")
        assert stored == derived
    return found


def resume(before):
    status, out, err = command(TUNE)
    assert status == 0, err
    measured, reused = map(int, re.search(r"Measured (\d+) candidates?, and reused (\d+)", out).groups())
    after, ours = whole_trials(), Plan.load("m.plan.json").machine.fingerprint
    assert after >= before
    assert (measured + reused, reused) == (8, len({row[:5] for row in before if row[0] == ours}))


def kills():
    seed = os.environ.get("KILL_SEED", "0")
    for number in range(int(os.environ.get("KILLS", 3))):
        phase = list(PHASES)[number % len(PHASES)]
        delay_s = random.Random(f"{seed} {number}").uniform(0, PHASES[phase][1])
        yield pytest.param(phase, delay_s, id=f"{phase} +{1e3 * delay_s:.2f} ms")


@pytest.mark.parametrize(("phase", "delay_s"), list(kills()))
def test_a_killed_tuner_loses_nothing_and_leaves_nothing(phase, delay_s, tmp_path, monkeypatch):
    assert command("tune-network m.onnx --db other.db --budget 0").status == 0
    if phase == "migrating":
        shutil.copyfile(FIXTURES / "database-1.db", "tuning.db")
    old_plan, seen = Path("m.plan.json").read_text(), trials()
    with monkeypatch.context() as patch:
        patch.setenv("AUTOTUNE_HOME", str(tmp_path / "home"))
        with tuner(f"before({PHASES[phase][0]!r}, threading.Timer({delay_s}, os.kill, (os.getpid(), 9)).start)") as it:
            while it.poll() is None:
                seen |= trials()
                time.sleep(0.02)
            assert it.returncode == -signal.SIGKILL, it.stdout.read()
            kept = whole_trials()
            wait_until(lambda: not command_lines_in(it.pid))
    assert kept >= seen
    assert kept or phase in ("start-up", "creating")
    plan = Plan.load("m.plan.json")
    assert Path("m.plan.json").read_text() == old_plan or [e.time_source for e in plan.layers] == ["measured"] * 2
    resume(kept)
    strays = [*Path().rglob(".*"), *Path("temporary").iterdir(), *Path("/dev/shm").glob(f"*[-_]{it.pid}[-_]*")]
    assert [*strays, *Path().glob("tuning.db-*")] == []


def test_a_meter_s_command_ends_with_a_killed_tuner():
    meter = "command:sh -c 'trap \"\" PIPE; echo $$ >group; while :; do echo 5; sleep 0.05; done 2>/dev/null'"
    with tuner("before('autotune.store:Store.__init__', lambda: os.kill(os.getpid(), 9))", "--meter", meter) as it:
        assert it.wait() == -signal.SIGKILL
    group = int(Path("group").read_text())
    try:
        wait_until(lambda: not command_lines_in(group))
    finally:
        if command_lines_in(group):
            os.killpg(group, signal.SIGKILL)


def test_two_tuners_create_and_share_one_database():
    wait = "before('autotune.store:Store.__init__', lambda: (print('ready', flush=True), sys.stdin.read()))"
    with tuner(wait, "-o", "a.json") as first, tuner(wait, "-o", "b.json") as second:
        assert [each.stdout.readline() for each in (first, second)] == ["ready\n"] * 2
        for each in first, second:
            each.stdin.close()
        outputs = [each.stdout.read() for each in (first, second)]
        assert (first.wait(), second.wait()) == (0, 0), outputs
    measured = sum(int(re.search(r"Measured (\d+)", output)[1]) for output in outputs)
    assert len(whole_trials()) >= measured >= 8
    assert [len(Plan.load(path).layers) for path in ("a.json", "b.json")] == [2, 2]


def test_a_database_that_cannot_grow_stops_the_tuner_with_one_message():
    limit = """
import resource
def stop_growing():
    size = os.path.getsize("tuning.db-wal")
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
def after_two_trials(store, *arguments, add=pkgutil.resolve_name("autotune.store:Store.add")):
    add(store, *arguments)
    if len(store.trials()) >= 2:
        stop_growing()
pkgutil.resolve_name("autotune.store:Store").add = after_two_trials
"""
    with tuner(limit) as it:
        lines = [line for line in it.stdout.read().splitlines() if not re.match(r"tuning|note:| *$", line)]
        assert it.wait() == 2
    assert lines == ["error: database 'tuning.db' met a disk error: check that the disk works and has free space"]
    kept = whole_trials()
    assert len(kept) >= 2
    resume(kept)


def left_behind(folder):
    """Databases of two trials, as a tuner that is killed or a copy of its files leaves them."""
    folder.mkdir()

    def keep(name, *suffixes):
        for suffix in "", *suffixes:
            subprocess.run(["cp", f"live.db{suffix}", folder / f"{name}.db{suffix}"], check=True)

    with Store("live.db") as store:
        store.add(MACHINE, TRIAL, TRIAL)
        keep("log-and-index", "-wal", "-shm")
        keep("log", "-wal")
        store._connection.execute("PRAGMA wal_checkpoint")
        keep("no-log")
        keep("log-header", "-wal", "-shm")
        os.truncate(folder / "log-header.db-wal", 32)
    keep("closed")
    with closing(sqlite3.connect("live.db")) as other:
        other.executescript("PRAGMA cache_size = 1; BEGIN; UPDATE _trial SET status = '', detail = zeroblob(99999)")
        keep("mid-write", "-journal")
    return sorted(str(path) for path in folder.glob("*.db"))


QUERY_EACH = """
import json, sys
from commands import command
for path in sys.argv[1:]:
    ended = command("autotune db sql --format csv --db", path, "SELECT count(*) FROM measurements WHERE status = 'ok'")
    print(ended.err or ended.out.split()[-1])
"""


def test_every_state_can_be_queried_and_then_tuned_into(tmp_path):
    paths, files = left_behind(folder := tmp_path / "left"), lambda: contents(folder).items()
    before = {name: data for name, data in files() if not name.endswith("-shm")}
    for path in paths:
        assert query(path, "SELECT status FROM measurements")[1] == [("ok",)] * 2
    assert {name: data for name, data in files() if not name.endswith("-shm")} == before
    for path in paths:
        with Store(path) as store:
            assert store.trials() == [(MACHINE, TRIAL)] * 2


def test_every_state_can_be_queried_on_a_read_only_mount(tmp_path):
    paths = left_behind(tmp_path / "left")
    ended = python("-c", QUERY_EACH, *paths, mounts="mount --bind left left; mount -o remount,bind,ro left")
    assert ended.stdout.splitlines() == ["2"] * 6, ended.stderr
    assert list(Path("temporary").iterdir()) == []


def test_a_killed_tuner_s_database_can_be_queried_with_no_room_anywhere(tmp_path):
    paths = [path for path in left_behind(tmp_path / "left") if "mid-write" not in path]
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    ended = python("-c", limit + QUERY_EACH, *paths)
    assert ended.stdout.splitlines() == ["2"] * 5, ended.stderr


WHEN_FULL = """
import json, os, resource, shutil, sys, warnings
from contextlib import suppress
from commands import command, rows
from autotune import Session

first = command("tune-network m.onnx --budget 0 --db disk/tuning.db -o disk/plan.json --algorithms gemm")
plan = open("disk/plan.json").read()
shutil.copytree("left", "disk/left")
if os.path.ismount("disk"):
    with suppress(OSError), open("disk/filling", "wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
else:
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))
os.environ["AUTOTUNE_HOME"] = "disk/home"
with warnings.catch_warnings(record=True, action="always") as caught:
    Session("m.onnx").close()
found = {
    "cache": [str(each.message) for each in caught],
    "database": command("tune-network m.onnx --budget 0 --db disk/tuning.db")[::2],
    "plan": command("autotune plan pin disk/plan.json conv0 --db disk/tuning.db")[::2],
    "rows": [
        len(rows("autotune db sql --db", f"disk/{path}.db", f"SELECT * FROM {view}"))
        for path, view in (("tuning", "layers"), ("left/log-and-index", "measurements"), ("left/log", "measurements"))
    ],
    "is the plan intact": open("disk/plan.json").read() == plan,
    "strays": [name for _, _, names in os.walk("disk") for name in names if name.startswith(".")],
}
print(json.dumps(found))
"""


@pytest.mark.parametrize("mounts", ["mount -t tmpfs -o size=4m none disk", ""], ids=["full disk", "limit on size"])
def test_no_room_for_the_database_the_plan_or_the_code(tmp_path, mounts):
    left_behind(tmp_path / "left")
    Path("disk").mkdir()
    ended = python("-c", WHEN_FULL, mounts=mounts)
    assert ended.returncode == 0, ended.stderr
    found = json.loads(ended.stdout)
    [note] = found.pop("cache")
    assert re.fullmatch(r"the code cache .* cannot be written .*: free some space", note)
    for what in "database", "plan":
        status, message = found.pop(what)
        assert status == 2
        assert re.fullmatch(rf"error: {what} 'disk/.*(space|choose another path)\n", message)
    assert found == {"rows": [2, 2, 2], "is the plan intact": True, "strays": []}


def test_a_database_that_was_never_filled_has_empty_views():
    Path("tuning.db").touch()
    assert whole_trials() == set()
    assert Path("tuning.db").stat().st_size == 0


def test_a_query_keeps_the_locks_of_the_rest_of_the_process():
    with Store("tuning.db") as store:
        store.add(MACHINE, TRIAL)
    with closing(sqlite3.connect("tuning.db", isolation_level=None)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        assert len(trials()) == 1
        rival = python("-c", "import sqlite3; sqlite3.connect('tuning.db', timeout=0).execute('BEGIN IMMEDIATE')")
    assert "database is locked" in rival.stderr


def test_the_log_is_folded_in_while_no_other_tuner_can_write(monkeypatch):
    was_locked = []

    def connect(*arguments):
        with closing(sqlite3.connect("tuning.db", timeout=0)) as rival:
            was_locked.append(True)
            with suppress(sqlite3.OperationalError):
                rival.execute("BEGIN IMMEDIATE")
                was_locked[-1] = False
        return connection.connect(*arguments)

    with Store("tuning.db") as store:
        monkeypatch.setattr(writer, "connect", connect)
        monkeypatch.setattr(writer, "_MOST_LOG_BYTES", 200_000)
        for _ in range(100):
            store.add(MACHINE, TRIAL)
            assert os.path.getsize("tuning.db-wal") < 300_000
        assert len(store.trials()) == 100
    assert set(was_locked) == {True}
