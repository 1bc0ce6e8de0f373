"""Candidates whose machine code really crashes or hangs."""

import functools
import os
import signal

import faulty_code
import pytest
from small_models import chain, error, expected, image

import autotune
from autotune import AutotuneError, AutotuneWarning, Database, Session
from autotune.jit.host import Host
from autotune.kernels.probes import FmaProbe
from autotune.tuning.measure.layer_bench import LayerBench
from autotune.tuning.measure.sandbox import Sandbox
from autotune.tuning.measure.verify import Fixture

MODEL = chain((1, 16, 12, 12), ((16, 3), (16, 3)))
SPACE = """
im2col = {tile = "4x2", rows = 24, panels = 0, split = "pixels"}
gemm = {tile = "4x2", mc = 24, nc = 0, kc = 0, split = "pixels", source = "packed"}
"""


@pytest.fixture
def tune(tmp_path, monkeypatch):
    (tmp_path / "space.toml").write_text(SPACE)
    settings = {"budget": 3000, "db": tmp_path / "t.db", "space": tmp_path / "space.toml", "algorithms": "im2col,gemm"}
    settings["threads"] = 1

    def tune():
        plan, feed = autotune.tune(MODEL, **settings), {"x": image(1, 16, 12, 12)}
        assert error(Session(MODEL, plan).run(None, feed)[0], expected(MODEL, feed)) < 1e-5
        found = Database(settings["db"]).sql("SELECT algorithm, status, detail FROM measurements WHERE status != 'ok'")
        return {layer.algorithm for layer in plan.layers}, found

    return tune


@pytest.mark.parametrize("status", ["crashed", "timed_out", "wrong_result", "compile_error"])
def test_a_candidate_becomes_a_stored_failure_and_the_search_goes_on(tune, real_workers, monkeypatch, status):
    real_workers.append(functools.partial(faulty_code.spoil, setattr, "im2col", status))
    if status == "timed_out":
        monkeypatch.setattr("autotune.system.workers._LEAST_PATIENCE_S", 1.5)
    for _ in range(2):
        algorithms, [failure] = tune()
        assert (algorithms, failure["algorithm"], failure["status"]) == ({"gemm"}, "im2col", status)
    if status == "crashed" and os.name == "posix":
        assert "Segmentation fault" in failure["detail"]


def test_a_candidate_that_crashes_only_inside_the_network(tune, real_workers, monkeypatch):
    def writes_inside_a_border(schedule, layer):
        return layer.target.row != 12 * 16

    real_workers.append(functools.partial(faulty_code.spoil, setattr, "im2col", "crashed", writes_inside_a_border))
    monkeypatch.setattr("autotune.tuning.select.assignment._CLOSE", 100)
    with pytest.warns(AutotuneWarning, match="im2col .* fails in layer 'conv0'"):
        algorithms, [failure] = tune()
    assert (algorithms, failure["status"]) == ({"gemm"}, "crashed")
    assert failure["detail"].startswith("inside a network")


@pytest.mark.parametrize("task", ["network_programs:_OneProgram.load", "network_programs:_OneProgram._run_timed"])
def test_a_worker_that_is_killed_from_outside_blames_no_candidate(tune, real_workers, tmp_path, task):
    mark = tmp_path / "killed"

    def kill_once():
        import pkgutil

        place, _, name = f"autotune.tuning.measure.{task}".rpartition(".")
        real = getattr(owner := pkgutil.resolve_name(place), name)

        def killed_once(*arguments):
            if not mark.exists():
                mark.touch()
                os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGABRT))
            return real(*arguments)

        setattr(owner, name, killed_once)

    real_workers.append(kill_once)
    assert tune()[1] == []
    assert mark.exists()


def test_a_passing_lack_of_memory_blames_no_candidate_for_good(tune, monkeypatch):
    def refuse(*_):
        raise MemoryError

    monkeypatch.setattr("autotune.tuning.measure.network_timer._MOST_FAILURES", 0)
    for owner, step, cause in (LayerBench, "_reserve", "ran out of memory"), (Fixture, "fault", "every candidate"):
        with monkeypatch.context() as patch, pytest.raises(AutotuneError, match=cause):
            patch.setattr(owner, step, refuse)
            tune()
    assert [failure["status"] for failure in tune()[1]] == ["out_of_memory"] * 2


def test_a_compiler_that_aborts_fails_only_its_own_routine(real_workers):
    probes = [FmaProbe(turns) for turns in (11, 12, 13)]
    doomed = probes[1].symbol

    def abort_on_one():
        from autotune.tuning.measure import compile_pool

        real = compile_pool.compiled
        compile_pool.compiled = lambda text, target: os.abort() if doomed in text else real(text, target)

    real_workers.append(abort_on_one)
    with Sandbox(Host.detect()) as sandbox:
        sandbox.compile_pool.compile(probes)
    assert list(sandbox.compile_pool.failures) == [doomed]
    assert [sandbox.cache.has(probe.symbol) for probe in probes] == [True, False, True]
