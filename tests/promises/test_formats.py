"""Files that earlier releases wrote (fixtures/README.md)."""

import hashlib
import shutil
import sqlite3
import warnings
from collections import Counter
from contextlib import closing
from dataclasses import astuple, replace

import numpy as np
import onnx
import pytest
from commands import command, rows
from paths import FIXTURES
from small_models import configs_in_use, error, expected, image

from autotune import AutotuneError, AutotuneWarning, Database, Plan, Session
from autotune.core.machine import Machine
from autotune.core.problem import Config
from autotune.costmodel import features, model_file
from autotune.jit.host import this_machine
from autotune.jit.target import host_target
from autotune.kernels.registry import ALGORITHMS
from autotune.plan import file_format
from autotune.store import Store, connection, read, schema
from autotune.store.reader import query
from autotune.system import cores

MODEL, FEED = FIXTURES / "small.onnx", {"x0": image(1, 8, 12, 12)}
MACHINE = Machine(
    "Example CPU", "example", "generic", ("sse2",), 32, 512, 8192, 2, "cpu_core", 2000, "profile balanced"
)
LAYERS = [
    ("Conv0_0", "1x8x{0}x{0}->16 k3x3 p1", False, "clamp"),
    ("Conv2_0", "1x16x{0}x{0}->16 k3x3 p1 g16", False, "clamp"),
    ("Conv4_0", "1x16x{0}x{0}->16 k1x1", True, "clamp"),
    ("Conv6_0", "1x16x{0}x{0}->8 k3x3 p1", False, "transcendental"),
]
LAYERS = [(name, shape.format(side), *rest) for side in (12, 16) for name, shape, *rest in LAYERS]
# The start of each one's SHA-256. A line is only ever added.
RELEASED = {
    "0001_measurements.sql": "825b29d15bde2d46",
    "0002_winners.sql": "04d2b6e2b2c31ae8",
    "cost-model-1.npz": "c7850f6634627714",
    "database-1.db": "ccffa295e46c31f0",
    "database-2.db": "743eb3e9ccd1ef05",
    "plan-1.json": "ced364329de43ba3",
    "small.onnx": "1ff490b02086bbdc",
}
# What no release has written yet, and may still change. Releasing one gives it a fixture and lines in RELEASED.
UNRELEASED = {"0003_networks.sql", "database-3.db", "plan-2.json"}
DATABASES = {
    1: {
        "estimated": (501, 5.706867, 67.122765),
        "metered": (2, 0.017398, 0.217426),
        "peak_gflops": 47.154612,
        "best_ms": {"winograd": 0.009138, "direct": 0.015122, "gemm": 0.021744, "im2col": 0.022761},
        "sweeps": [("gemm", 0.101856, 12.517391), ("direct", 0.060042, 12.517391)],
    },
    2: {
        "estimated": (747, 8.344034, 99.54358),
        "metered": (2, 0.017382, 0.217138),
        "peak_gflops": 48.205968,
        "best_ms": {"winograd": 0.007002, "direct": 0.013808, "im2col": 0.015881, "gemm": 0.016268},
        "sweeps": [("gemm", 0.064526, 12.5), ("direct", 0.037055, 12.5)],
    },
}


def test_released_migrations_and_fixtures_never_change():
    paths = [*schema._migrations(), *(path for path in FIXTURES.iterdir() if path.suffix not in (".md", ".txt"))]
    paths = [path for path in paths if path.name not in UNRELEASED]
    assert {path.name: hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in paths} == RELEASED


def test_every_format_has_a_fixture():
    versions = {
        "database-{}.db": len(schema._migrations()),
        "plan-{}.json": file_format.FORMAT_VERSION,
        "cost-model-{}.npz": model_file._FORMAT_VERSION,
    }
    wanted = {name.format(version) for name, latest in versions.items() for version in range(1, latest + 1)}
    assert wanted - UNRELEASED <= set(RELEASED), (
        "a new format needs a fixture and a test of it: see tests/fixtures/README.md"
    )
    assert {f"database-{version}.db" for version in DATABASES} == {name for name in RELEASED if name.endswith(".db")}


def check_database(path, wanted, monkeypatch):
    def select(sql):
        return [tuple(round(each, 6) if type(each) is float else each for each in row) for row in query(path, sql)[1]]

    assert select("PRAGMA integrity_check") == [("ok",)]
    assert select("SELECT machine, peak_gflops FROM machines") == [("3e11222e506b", wanted["peak_gflops"])]
    assert select("SELECT layer, shape, residual, activation FROM layers ORDER BY position") == LAYERS
    assert select(
        "SELECT status, detail, energy_source, rails, count(*), sum(time_ms), sum(energy_mj) FROM measurements "
        "GROUP BY 1, 2, 3, 4"
    ) == [
        ("compile_error", "made to fail", None, None, 1, None, None),
        ("ok", "", "command", "sh#a27109", *wanted["metered"]),
        ("ok", "", "estimated", None, *wanted["estimated"]),
    ]
    assert select("SELECT algorithm, time_ms, watts FROM sweeps ORDER BY row") == wanted["sweeps"]

    found = read(path)
    assert [len(problems) for problems in found.networks.values()] == [8]
    assert (list(found.limits), MACHINE.fingerprint) == ([MACHINE], "3e11222e506b")
    assert Counter(machine for machine, _ in found.trials) == {MACHINE: wanted["estimated"][0] + 3}
    metered = next(trial for _, trial in found.trials if trial.reading)
    knobs = {"block": 36, "m": "6x6", "panels": 1, "schedule": "shared", "tile": "4x2"}
    assert (metered.config, metered.samples) == (Config.of("winograd", knobs, 1), 24)
    assert (metered.idle_watts, metered.window_s) == pytest.approx((12.4826, 0.507), 1e-3)

    for algorithm in ALGORITHMS.values():  # or its rows would not compete
        monkeypatch.setattr(algorithm, "version", 1)
    best = "SELECT algorithm, steady_time_ms FROM winners WHERE shape = '{}' AND threads = 1 AND trials ORDER BY 2"
    assert select(best.format(LAYERS[0][1])) == list(wanted["best_ms"].items())


@pytest.mark.parametrize("version", DATABASES)
@pytest.mark.parametrize("use", ["read", "upgraded", "merged"])
def test_a_database_opens_whole(version, use, tmp_path, monkeypatch):
    shutil.copyfile(fixture := FIXTURES / f"database-{version}.db", path := tmp_path / "tuning.db")
    with closing(sqlite3.connect(path)) as plain:
        assert plain.execute("PRAGMA user_version").fetchall() == [(version,)]
    if use == "upgraded":
        Store(path).close()
    elif use == "merged":
        Database(merged := tmp_path / "merged.db").merge(path)
        path = merged
    check_database(path, DATABASES[version], monkeypatch)
    assert (path.read_bytes() == fixture.read_bytes()) or use != "read"
    assert command("autotune sweep --save 2 --db", path, "-o", tmp_path / "plan.json").status == 0
    assert {layer.algorithm for layer in Plan.load(tmp_path / "plan.json").layers} == {"direct"}


def test_another_version_of_a_generator_outdates_only_its_own_rows(tmp_path, monkeypatch):
    shutil.copyfile(FIXTURES / "database-2.db", path := tmp_path / "tuning.db")
    for name, algorithm in ALGORITHMS.items():
        monkeypatch.setattr(algorithm, "version", 1 + (name == "winograd"))
    found = rows("autotune db winners small.onnx --layer Conv0_0 --threads 1 --db", path)
    outcomes = {row["algorithm"]: row["outcome"] for row in found if row["shape"] == LAYERS[0][1]}
    assert (outcomes["direct"], outcomes["winograd"]) == ("won", "not measured")


def test_a_sqlite_that_is_too_old_is_named(tmp_path, monkeypatch):
    connection.check_library.cache_clear()
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 26, 0))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.26.0")
    for use in lambda: Store(tmp_path / "tuning.db"), lambda: query(FIXTURES / "database-2.db", "SELECT 1"):
        with pytest.raises(AutotuneError, match=r"needs SQLite 3\.31\.0, but Python has 3\.26\.0"):
            use()
    assert list(tmp_path.iterdir()) == []


def test_a_plan_opens_whole(tmp_path):
    found = Plan.load(FIXTURES / "plan-1.json")
    assert (found.model, found.objective, found.threads) == ("small.onnx", "energy", 2)
    assert (found.machine, found.max_latency_ms, found.cpus) == (MACHINE, 50, (0, 1))
    assert [astuple(size)[:8] for size in found.sizes] == [
        ({"x0": (1, 8, 12, 12)}, 0.03551, 0.02661, 0.3551, "estimated", -0.2506, -0.256, -0.2348),
        ({"x0": (1, 8, 16, 16)}, 0.07902, 0.0599, 0.7902, "estimated", -0.02396, -0.04418, 0.006266),
    ]
    assert [(e.name, str(e.shape), e.residual, e.activation) for e in found.layers] == LAYERS
    assert {(e.time_source, e.energy_source) for e in found.layers} == {("measured", "estimated")}
    assert [
        (e.algorithm, e.threads, e.time_ms, e.energy_mj, e.runner_up, e.margin, e.group, e.pinned) for e in found.layers
    ] == [
        ("winograd", 2, 0.006673, 0.1001, "direct", 1.111, None, False),
        ("direct", 1, 0.005826, 0.05826, None, None, 1, False),
        ("direct", 1, 0.005826, 0.05826, None, None, 1, False),
        ("gemm", 1, 0.02058, 0.2058, None, None, None, True),
        ("winograd", 1, 0.01072, 0.1072, "direct", 1.059, None, False),
        ("direct", 1, 0.002855, 0.02855, "im2col", 16.1, None, False),
        ("direct", 1, 0.005466, 0.05466, "gemm", 0.02557, None, False),
        ("gemm", 1, 0.03338, 0.3338, "winograd", -0.4483, None, True),
    ]
    assert [e.params for e in found.layers] == [
        {"block": 36, "m": "6x6", "panels": 2, "schedule": "blocked", "tile": "4x2"},
        *[{"channels": 48, "last_tile": "4x2", "pixels": 8, "rows": 4}] * 2,
        {"kc": 256, "mc": 24, "nc": 0, "split": "pixels", "tile": "4x2"},
        {"block": 36, "m": "4x4", "panels": 2, "schedule": "shared", "tile": "4x2"},
        {"channels": 96, "pixels": 8, "rows": 4, "split": "pixels"},
        {"block": 18, "panels": 1, "split": "channels", "tile": "4x2"},
        {"kc": 256, "mc": 96, "nc": 512, "split": "pixels", "tile": "4x2"},
    ]
    found.save(tmp_path / "again.json")
    assert Plan.load(tmp_path / "again.json") == found


@pytest.fixture
def old_plan(monkeypatch):
    """As if it had been tuned here."""
    monkeypatch.setattr(cores, "usable_cores", lambda: 2)
    return replace(Plan.load(FIXTURES / "plan-1.json"), machine=this_machine(host_target()), cpus=None)


def run(plan):
    """The choices that it ran with, to the right answer."""
    with Session(MODEL, plan) as session:
        assert error(session.run(None, FEED)[0], expected(onnx.load(MODEL), FEED)) < 1e-4
        return configs_in_use(session)


def edited(plan, places, knobs, **changes):
    """A knob that is None is left out."""
    layers = list(plan.layers)
    for place in places:
        params = {name: value for name, value in (layers[place].params | knobs).items() if value is not None}
        layers[place] = replace(layers[place], params=params, **changes)
    return replace(plan, layers=tuple(layers))


def test_a_plan_runs_as_it_says_under_later_generators(old_plan, monkeypatch):
    for algorithm in ALGORITHMS.values():
        monkeypatch.setattr(algorithm, "version", algorithm.version + 1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*lack a knob")
        assert run(old_plan) == [old_plan.layers[place].config for place in (0, 1, 3)]


def test_a_plan_from_another_cpu_still_runs():
    with pytest.warns(AutotuneWarning, match="another CPU"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?!.*another CPU)")
        assert run(replace(Plan.load(FIXTURES / "plan-1.json"), threads=1, cpus=None))


@pytest.mark.parametrize(
    ("places", "knobs", "cause"),
    [
        ([0], {"unroll": 4}, "no knob 'unroll'"),
        ([0], {"schedule": "striped"}, "schedule must be"),
        ([0], {"panels": 0, "m": 6}, "must be"),
        ([0], {"schedule": None}, "lack a knob.*winograd's schedule"),
        ([1, 2], {"unroll": 4}, "no knob 'unroll'"),
    ],
)
def test_a_changed_kernel_keeps_the_rest_of_a_choice(old_plan, places, knobs, cause):
    with pytest.warns(AutotuneWarning, match=cause):
        configs = run(edited(old_plan, places, knobs))
    rest = edited(old_plan, places, dict.fromkeys(knobs))
    assert configs == [rest.layers[place].config for place in (0, 1, 3)]


def test_knobs_that_no_longer_go_together_lose_the_one_at_fault(old_plan, monkeypatch):
    real = type(winograd := ALGORITHMS["winograd"]).schedule
    monkeypatch.setattr(type(winograd), "schedule", lambda *given: None if given[2]["block"] == 35 else real(*given))
    with pytest.warns(AutotuneWarning, match="not legal"):
        configs = run(edited(old_plan, [0], {"block": 35}))
    assert configs[0] == edited(old_plan, [0], {"block": None}).layers[0].config


@pytest.mark.parametrize("places", [[0], [1, 2]])
def test_an_algorithm_that_is_gone_gives_way_to_the_default(old_plan, places):
    with pytest.warns(AutotuneWarning, match="no algorithm 'fft'|cannot run fused"):
        configs = run(edited(old_plan, places, {}, algorithm="fft"))
    assert (configs[0].threads, configs[-1]) == (2, old_plan.layers[3].config)


def test_a_cost_model_opens_whole():
    model = model_file.load_cost_model(FIXTURES / "cost-model-1.npz")
    card = model.card
    assert (card.cpus, card.most_threads, card.rows, card.signature) == (
        ("example generic",),
        2,
        747,
        "1958160c6f6f011e",
    )
    assert {shape for shape in card.shapes if "|" not in shape} == {shape for _, shape, *_ in LAYERS}
    assert (len(model.features), model.features[0], model.features[-1]) == (59, "log_pixels", "is_winograd")
    assert (model.least_stddev, model.level_stddev) == pytest.approx((0.068073, 0.209124), 1e-5)
    prediction = model.predict(features.Features(model.features, model.ranges[:3], np.zeros(3)))
    assert prediction.mean == pytest.approx([0.521028, 0.344686, 0.404947], 1e-4)
    assert prediction.stddev == pytest.approx([0.225553, 0.378888, 0.131832], 1e-4)


def test_a_cost_model_predicts_the_same_when_there_are_more_features(monkeypatch):
    def predicted():
        return rows("autotune model predict --threads 1 --cost-model", FIXTURES / "cost-model-1.npz", LAYERS[0][1])

    before, real, names = predicted(), features._problem_sizes, features.feature_names()
    monkeypatch.setattr(features, "_problem_sizes", lambda *given: {"novelty": 7, **real(*given)})
    monkeypatch.setattr(model_file, "feature_names", lambda: ("log_novelty", *names))
    assert predicted() == before != []
