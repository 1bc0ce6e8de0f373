"""Tuning, checking, profiling and timing on sample feeds, and on models of several regions."""

import functools
import json
import os
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import command, refusal, rows
from faulty_code import spoil
from handmade import assert_close, oracle
from region_models import FREE, branching, looping, selecting, selection
from small_models import chain, image

import autotune
from autotune.costmodel.candidates import Candidate
from autotune.errors import AutotuneWarning
from autotune.graph.model import load_model
from autotune.graph.sample_inputs import SampleFeeds, read_samples
from autotune.graph.size_mix import SizeMix
from autotune.jit.target import host_target
from autotune.runtime.program import Program
from autotune.session.model_code import ModelCode

FREE_CHAIN = chain(FREE, ((16, 3), (8, 1)))
SIDES = (6, 9), (12, 12), (20, 16)
BRIGHT, DARK = ({"x0": image(1, 8, 12, 12) + shift} for shift in (1, -1))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(model, feeds):
    onnx.save(model, "m.onnx")
    os.mkdir("feeds")
    for number, feed in enumerate(feeds):
        np.savez(f"feeds/{number}.npz", **feed)
    return feeds


def sized():
    return saved(FREE_CHAIN, [{"x": image(1, 8, *sides)} for sides in SIDES])


def tuned(budget=0, **options):
    with warnings.catch_warnings(action="ignore"):
        plan = autotune.tune("m.onnx", inputs="feeds", threads=1, budget=budget, db="t.db", **options)
    plan.save("p.json")
    return autotune.Plan.load("p.json")


def assert_serves(plan, feeds):
    reference = oracle(Path("m.onnx"))
    with warnings.catch_warnings(action="error"), autotune.Session("m.onnx", plan) as session:
        for feed in feeds:
            assert_close(session.run(None, feed), reference.run(None, feed))


def test_several_sizes_give_one_plan_for_their_range():
    feeds = sized()
    plan = tuned()
    [size] = plan.sizes
    assert (size.inputs, size.ranges) == ({"x": (1, 8, 20, 16)}, {"x": ((1, 8, 6, 9), (1, 8, 20, 16))})
    assert [layer.name for layer in plan.layers] == ["conv0", "conv1"]
    assert_serves(plan, [*feeds, {"x": image(1, 8, 7, 15)}])


def test_one_size_gives_the_plan_that_its_shape_does():
    saved(FREE_CHAIN, [{"x": image(1, 8, 9, 7, seed=seed)} for seed in range(2)])
    plan = tuned()
    with warnings.catch_warnings(action="ignore"):
        autotune.tune("m.onnx", input_shape=(1, 8, 9, 7), threads=1, budget=0, db="t.db").save("q.json")
    assert plan == autotune.Plan.load("q.json")
    assert plan.sizes[0].ranges is None


@pytest.mark.parametrize(("small_calls", "typical"), [(3, 40), (300, 4)])
def test_the_typical_size_is_where_the_work_is(small_calls, typical):
    feeds = [{"x": image(1, 8, side, side)} for side in (4, 40)]
    calls = Counter({((1, 8, 4, 4),): small_calls, ((1, 8, 40, 40),): 1, ((1, 8, 50, 40),): 1})
    mix = SizeMix(load_model(FREE_CHAIN), SampleFeeds(feeds, calls))
    assert mix.spread()[0]["x"].shape[2] == typical
    assert mix.ranges == {"x": ((1, 8, 4, 4), (1, 8, 50, 40))}
    mean_pixels = (16 * small_calls + 1600 + 2000) / (small_calls + 2)
    assert np.dot(mix.weights(feeds), [16, 1600]) == pytest.approx(mean_pixels)


def test_a_range_is_judged_on_free_code_at_each_size(monkeypatch):
    feeds = sized()
    run, timed = Program.run, set()

    def watched(self, feed, thread_pool, times_ms=None):
        if times_ms is not None and "x" in feed:
            timed.add((feed["x"].shape[2:], self._bindings.is_free))
        return run(self, feed, thread_pool, times_ms)

    monkeypatch.setattr(Program, "run", watched)
    plan = tuned(budget=2)
    assert timed == {(sides, True) for sides in SIDES}
    assert 0 < sum(layer.time_ms for layer in plan.layers) < plan.sizes[0].time_ms
    assert_serves(plan, feeds)


def test_a_range_is_tuned_in_real_workers(real_workers):
    feeds = sized()
    plan = tuned(budget=2)
    assert plan.sizes[0].time_ms > 0
    assert_serves(plan, feeds)


def test_each_branch_that_the_samples_take_is_tuned_and_timed():
    feeds = saved(branching(), [BRIGHT, BRIGHT, DARK])
    plan = tuned(budget=2)
    assert [layer.name for layer in plan.layers] == ["first", "bright", "dark"]
    assert min(layer.time_ms for layer in plan.layers) > 1e-4
    assert_serves(plan, feeds)


def test_a_crash_inside_a_body_is_charged_to_its_layer(real_workers):
    saved(looping(), [BRIGHT])
    [default] = autotune.tune("m.onnx", inputs="feeds", threads=1, budget=0, db="t.db").layers
    schedule = Candidate.settle(default.problem, default.config, host_target()).schedule
    real_workers.append(
        functools.partial(spoil, setattr, default.algorithm, "crashed", lambda each, _: each == schedule)
    )
    with pytest.warns(AutotuneWarning) as notes:
        [layer] = autotune.tune("m.onnx", inputs="feeds", threads=1, budget=1, db="t.db").layers
    assert any("fails in layer 'again'" in str(note.message) for note in notes)
    assert layer.config != default.config


def test_layers_after_a_shape_that_depends_on_data_are_entries():
    feeds = saved(selecting(), [selection(5), selection(9)])
    plan = tuned()
    assert [layer.name for layer in plan.layers] == ["first", "later"]
    assert_serves(plan, feeds)
    checked = rows("autotune plan check m.onnx p.json --inputs feeds")
    assert [row["layer"] for row in checked[:-1]] == ["first", "later", "later"]
    assert all(row["within_tolerance"] for row in checked)
    with autotune.Session("m.onnx", plan, best_of=True) as session:
        session.run(None, feeds[0])
        assert [layer.name for layer in session.plan.layers] == ["first", "later"]


@pytest.mark.parametrize(
    "line", ["tune-network m.onnx --budget 0", "autotune profile m.onnx", "autotune compile m.onnx -o c"]
)
def test_a_model_that_fails_on_made_up_inputs_asks_for_real_ones(line):
    onnx.save(selecting(), "m.onnx")
    assert "give real ones with --inputs" in refusal(line)


def test_a_loop_is_tuned_checked_and_profiled_on_made_up_inputs(monkeypatch):
    # A body's last layer is kept local, and then would not differ from the check's own.
    monkeypatch.setattr("autotune.compiler.passes.numerics.mark_local_layers", lambda *_: None)
    onnx.save(looping(trips=3), "m.onnx")
    with pytest.warns(AutotuneWarning, match="made-up ones are used"):
        autotune.tune("m.onnx", threads=1, budget=0, db="t.db", algorithms="winograd").save("p.json")
    layer, output = rows("autotune plan check m.onnx p.json")
    assert (layer["layer"], layer["algorithm"]) == ("again", "winograd")
    assert 0 < layer["own_error"] < 1e-4
    assert 0 < output["error"] < 1e-4
    profile = {row["op_type"]: row for row in autotune.profile("m.onnx", "p.json", runs=5, trace="t.json")}
    assert profile["Conv"]["mflop"] == pytest.approx(3 * 2 * 144 * 576 / 1e6, rel=1e-3)
    assert sum(row["share_percent"] for row in autotune.profile("m.onnx", runs=5)) == pytest.approx(100, abs=0.5)
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert sum(event["name"] == "again" and event["cat"] == "Conv" for event in events) >= 3 * 3


def test_compiling_ahead_covers_the_regions_that_the_samples_reach(monkeypatch):
    feeds = saved(branching(), [BRIGHT, DARK])
    plan = tuned()
    assert command("autotune compile m.onnx --plan p.json --inputs feeds -o compiled").status == 0
    before = set(Path("compiled").rglob("*"))
    monkeypatch.setenv("AUTOTUNE_HOME", "compiled")
    assert_serves(plan, feeds)
    assert set(Path("compiled").rglob("*")) == before


@pytest.mark.parametrize(("options", "order"), [({}, [0, 1, 2]), ({"warmup": 1, "runs": 4}, [0, 1, 2, 0, 1])])
def test_a_stream_runs_each_feed_in_order(options, order, monkeypatch):
    sized()
    run, seen = ModelCode.run, []
    monkeypatch.setattr(
        ModelCode, "run", lambda self, feed, at: seen.append(feed["x"].shape[2:]) or run(self, feed, at)
    )
    [row] = autotune.bench("m.onnx", threads=1, inputs="feeds", **options)
    assert (seen, row["runs"]) == ([SIDES[number] for number in order], options.get("runs", 3))


def test_a_stream_is_raced_by_its_whole_time():
    sized()
    ours, theirs = rows("autotune bench m.onnx --inputs feeds --threads 1 --peers onnxruntime")
    assert (ours["runs"], theirs["runs"], theirs["agrees"]) == (3, 3, True)
    assert theirs["our_speedup"] == pytest.approx(theirs["mean_ms"] / ours["mean_ms"], abs=1e-3, rel=1e-3)


def test_a_folder_is_read_as_people_save_it():
    os.makedirs("feeds/deep")
    np.save("feeds/a.npy", image(8, 5, 5).astype(">f8"))
    np.savez_compressed("feeds/deep/b.npz", np.asfortranarray(image(1, 8, 6, 5)))
    Path("feeds/._a.npy").write_text("a Mac's note")
    Path("feeds/notes.txt").write_text("from Tuesday")
    first, second = read_samples("feeds", load_model(FREE_CHAIN)).feeds
    np.testing.assert_array_equal(first["x"], image(1, 8, 5, 5))
    np.testing.assert_array_equal(second["x"], image(1, 8, 6, 5))


@pytest.mark.parametrize(
    ("array", "cause"),
    [(None, "has no .npy or .npz"), (np.array([{}]), "pickled"), (image(1, 3, 5, 5), "bad.npy', input 'x' has shape")],
)
def test_bad_samples_are_named(array, cause):
    saved(FREE_CHAIN, [])
    if array is not None:
        np.save("feeds/bad.npy", array)
    assert cause in refusal("tune-network m.onnx --budget 0 --inputs feeds")
