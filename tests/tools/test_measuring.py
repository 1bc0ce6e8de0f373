import itertools
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import psutil
import pytest
from commands import command, refusal, rows
from handmade import Net
from small_models import chain, image

import autotune
from autotune import AutotuneWarning
from autotune.core.accuracy import Distance
from autotune.runtime import peak_rates
from autotune.system import cores
from autotune.system.backends import SYSTEM
from autotune.tools.benchmark import profile
from autotune.tools.benchmark.race import Entrant, Length, RaceResult, race

MODEL = chain(("batch", 8, 12, 12), ((16, 3), (8, 1)))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cores, "usable_cores", lambda: 2)
    onnx.save(MODEL, "m.onnx")


@pytest.fixture
def clock(monkeypatch):
    """On it, the n-th run of a Session takes n ms."""
    state, run = SimpleNamespace(now=0.0, runs=0), autotune.Session.run

    def counted(*arguments):
        state.runs += 1
        state.now += state.runs / 1e3
        return run(*arguments)

    monkeypatch.setattr(autotune.Session, "run", counted)
    monkeypatch.setattr("autotune.tuning.measure.race.time", SimpleNamespace(perf_counter=lambda: state.now))


def test_figures_come_from_the_timed_runs_alone(clock):
    [row] = rows("autotune bench m.onnx --runs 101 --warmup 10 --batch-size 4")
    # After the warm-up, the times are 11 to 111 ms.
    assert [row[name] for name in ("runs", "batch", "median_ms", "p90_ms", "p99_ms")] == [101, 4, 61, 101, 110]
    assert row["samples_per_s"] == pytest.approx(4 / 0.061, rel=1e-4)


def test_a_duration_ends_with_the_run_that_fills_it(clock):
    [row] = autotune.bench(MODEL, duration=0.015, warmup=1)
    assert (row["runs"], row["mean_ms"]) == (5, 4)


def test_a_comparison_checks_every_output_and_states_its_settings():
    net = Net()
    a, b = net.input(2, 8, 6, 6), net.input(2, 8, 6, 6)
    onnx.save(net.model(net.conv(net.Add(a, b), 8, 8), net.Relu(b)), "two.onnx")
    np.savez("x.npz", **net.feed())
    ours, theirs = rows("autotune bench two.onnx --peers onnxruntime --runs 17 --threads 1 --inputs x.npz")
    assert (ours["engine"], ours["our_speedup"], ours["runs"], theirs["runs"]) == ("conv-autotune", 1, 17, 17)
    assert theirs["version"] == __import__("onnxruntime").__version__
    assert theirs["agrees"] and 0 < theirs["error"] < 1e-5
    assert "intra_op_num_threads=1" in theirs["settings"]


def test_a_peer_that_fails_is_left_out_and_no_process_stays():
    def children():
        return set(psutil.Process().children())

    before, entrants = children(), {"a": Entrant("onnxruntime"), "b": Entrant("no such engine")}
    with pytest.warns(AutotuneWarning, match="b cannot run the model"):
        found = race(
            entrants, Path("m.onnx"), {"x": image(1, 8, 12, 12)}, ["y"], 1, SYSTEM.allowed_cpus(), Length(0, 2)
        )
    assert list(found) == ["a"]
    assert children() <= before


def test_ratios_pair_the_rounds():
    ours, theirs = RaceResult("", [], [[1, 1, 9], [2], [10]]), RaceResult("", [], [[3], [6, 6], [10]])
    assert theirs.ratio_to(ours) == pytest.approx(3)


@pytest.mark.parametrize(
    ("found", "expected", "error"),
    [
        ([1, 3], [1, 4], 0.25),
        ([np.nan, np.inf, 1], [np.nan, np.inf, 2], 0.5),
        ([np.nan, 1], [1, 1], np.inf),
        ([1, 1], [np.nan, 1], np.inf),
        ([1], [0], np.inf),
        ([0], [0], 0),
        ([1, 1], [1], np.inf),
    ],
)
def test_the_error_measure(found, expected, error):
    (distance := Distance()).add(np.array(found), np.array(expected))
    assert distance.error == error


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("bench m.onnx --runs 0", "runs"),
        ("bench m.onnx --runs 3 --duration 1", "not both"),
        ("bench m.onnx --duration nan", "duration"),
        ("bench m.onnx --warmup -1", "warm-up"),
        ("bench m.onnx --peers tvm", "no peer 'tvm'"),
        ("bench m.onnx --inputs m.onnx", "neither an .npy"),
        ("bench m.onnx --input-shape 1,8,12,12 --input-shape 2,8,12,12", "one size"),
        ("profile m.onnx --trace m.onnx", "would overwrite"),
        ("profile m.onnx --trace absent/t.json", "does not exist"),
        ("profile m.onnx --plan absent.json", "does not exist"),
    ],
)
def test_bad_usage(line, cause):
    assert cause in refusal(f"autotune {line}")


@pytest.fixture
def known_speeds(monkeypatch):
    """Each part takes 1 µs, on a machine of 1000 GFLOP/s and 100 GB/s."""
    monkeypatch.setattr(peak_rates, "peak_gflops", lambda *_: 1000)
    monkeypatch.setattr(peak_rates, "read_gb_per_s", lambda *_: 100)
    monkeypatch.setattr(profile, "_alternate", lambda run, *_: (np.full((4, len(run())), 1e-3), np.ones(4)))


def test_a_profiles_arithmetic(known_speeds):
    net = Net()
    pooled = net.MaxPool(net.conv(net.input(1, 64, 8, 8), 64, 64, 1), kernel_shape=[3, 3])
    onnx.save(net.model(net.CumSum(pooled, np.array(1))), "m.onnx")
    plan = autotune.tune("m.onnx", budget=0, algorithms="direct", threads=1)
    # A tile whose width divides the channels, so that no weights are padding.
    replace(plan, layers=(replace(plan.layers[0], params={"tile": "4x2"}),)).save("p.json")
    layers = rows("autotune profile m.onnx --plan p.json")
    assert layers == autotune.profile("m.onnx", "p.json")
    conv, pool, numpy = (
        next(row for row in layers if row["op_type"] == kind) for kind in ("Conv", "MaxPool", "CumSum")
    )
    flops, size = 2 * 64**3, 3 * 4 * 64**2
    wanted = {"mflop": flops / 1e6, "mb": size / 1e6, "gflops": flops / 1e3, "gb_per_s": size / 1e3}
    assert {name: conv[name] for name in wanted} == pytest.approx(wanted, rel=0.005)
    assert (conv["algorithm"], conv["bound"], conv["peak_percent"]) == ("direct", "compute", 52.4)
    assert (pool["bound"], pool["mflop"]) == ("memory", pytest.approx(9 * 64 * 36 / 1e6, rel=0.001))
    assert (numpy["algorithm"], numpy["bound"], numpy["mflop"]) == ("numpy", "python", None)
    kinds = rows("autotune profile m.onnx --plan p.json --by op")
    assert sum(row["count"] for row in kinds) == len(layers)
    assert sum(row["share_percent"] for row in kinds) == pytest.approx(100, abs=0.1)


def test_typical_times_add_up_to_a_typical_run():
    times = np.array([[1, 3], [3, 1], [1, 3], [3, 1], [1, 1], [50, 1]])
    assert list(profile._typical(times)) == [2, 2]


def test_a_trace_has_every_part_in_order_on_its_threads():
    onnx.save(chain((1, 32, 48, 48), ((32, 3), (32, 3))), "m.onnx")
    ended = command("autotune profile m.onnx --threads 2 --runs 2 --trace t.json --format json")
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert {(span["name"], span["args"]["run"]) for span in spans} == {
        (row["layer"], run) for row in ended.rows[:-1] for run in (1, 2, 3)
    }
    assert {span["tid"] for span in spans} == {e["tid"] for e in events if e["name"] == "thread_name"} <= {0, 1}
    for thread in 0, 1:
        pairs = itertools.pairwise(span for span in spans if span["tid"] == thread)
        assert all(0 <= a["dur"] <= b["ts"] - a["ts"] + 1e-3 for a, b in pairs)
