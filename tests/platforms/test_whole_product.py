"""The main job, from the command to a Session. It is small enough for an emulator, and needs no other engine."""

import os
import warnings

import onnx
import pytest
from plain_models import SIZES, assert_right, float_model, int8_model
from processes import python

import autotune
from autotune.jit.target import host_target

TUNE = (
    "import processes; processes.ignore_load_everywhere(); from autotune.cli.main import tune_network; tune_network()"
)


@pytest.mark.parametrize("make", [float_model, int8_model])
def test_a_network_tunes_and_then_runs_on_two_threads_at_several_sizes(make, tmp_path, monkeypatch, two_cores):
    monkeypatch.chdir(tmp_path)
    onnx.save(model := make(), "m.onnx")
    shape = ",".join(map(str, SIZES[0]))
    ended = python("-c", TUNE, "m.onnx", "--threads", "2", "--budget", "5", "--input-shape", shape, "--db", "t.db")
    assert ended.returncode == 0, ended.stderr
    assert "start a process" not in ended.stderr
    statuses = {row["status"] for row in autotune.Database("t.db").sql("SELECT status FROM measurements")}
    assert statuses == {"ok"}
    plan = autotune.Plan.load("m.plan.json")
    assert plan.sizes[0].time_ms > 0
    for threads in 2, 1:
        with warnings.catch_warnings(), autotune.Session("m.onnx", plan, threads) as session:
            warnings.filterwarnings("ignore", ".*tuned at another size")
            assert_right(session, model)


def test_a_second_thread_takes_its_share_of_the_work(two_cores, tmp_path):
    def has_helped():
        autotune.profile(float_model(), threads=2, input_shape=(1, 8, 200, 200), runs=1, trace=tmp_path / "trace.json")
        return '"worker 1"' in (tmp_path / "trace.json").read_text()

    assert any(has_helped() for _ in range(20))


@pytest.mark.skipif("QEMU_CPU" not in os.environ, reason="needs an emulated core")
def test_the_emulated_core_is_recognised():
    target = host_target()
    assert (target.cpu, target.isa) == (os.environ["QEMU_CPU"], "neon")
    assert bool(target.dot_products) == (target.cpu != "cortex-a72")
