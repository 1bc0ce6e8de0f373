"""Candidates whose machine code really crashes or hangs."""

import os
import signal
from dataclasses import dataclass

import pytest
from small_models import chain, error, expected, image

import autotune
from autotune import AutotuneError, AutotuneWarning, Database, Session
from autotune.core.problem import SizedProblem
from autotune.errors import TooLargeError
from autotune.jit import compiler
from autotune.jit.cache import CodeCache
from autotune.jit.function import Routine
from autotune.jit.target import host_target
from autotune.kernels.conv.im2col import Im2col
from autotune.kernels.layout import Step
from autotune.kernels.probes import FmaProbe
from autotune.system import isolation
from autotune.system.isolation import Died, isolated
from autotune.tuning.measure import compile_pool
from autotune.tuning.measure.layer_runner import LayerRunner
from autotune.tuning.measure.verify import Fixture

MODEL = chain((1, 16, 12, 12), ((16, 3), (16, 3)))
SPACE = """
im2col = {tile = "4x2", rows = 24, panels = 0, split = "pixels"}
gemm = {tile = "4x2", mc = 24, nc = 0, kc = 0, split = "pixels", source = "packed"}
"""


@dataclass(frozen=True)
class Faulty(Routine):
    status: str

    def emit(self, fn, /):
        if self.status == "crashed":
            fn.line("store volatile i32 1, ptr inttoptr (i64 8 to ptr)")
        else:
            with fn.forever() as leave:
                leave.when(fn.counter(1).atomic_word().equals(0))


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


def spoil_im2col(monkeypatch, status, when=lambda layer: True):
    problem = SizedProblem.parse("1x16x12x12->16 k3x3 p1")
    kind = type(Im2col().schedule(problem, Im2col().defaults(problem, 1, host_target()), 1, host_target()))
    steps = kind.steps
    monkeypatch.setattr(
        kind, "steps", lambda self, layers: [Step(Faulty(status), 1)] if when(layers[0]) else steps(self, layers)
    )


@pytest.mark.parametrize("status", ["crashed", "timed_out"])
def test_a_candidate_becomes_a_stored_failure_and_the_search_goes_on(tune, monkeypatch, status):
    spoil_im2col(monkeypatch, status)
    listen, heat = isolation._listen, LayerRunner._check_and_time

    def impatient_only_with_the_faulty(self, fixture, refill, rivals, *rest):
        is_faulty = any(isinstance(kernel, Faulty) for rival in rivals for kernel in rival.kernels)
        with monkeypatch.context() as patch:
            if is_faulty and status == "timed_out":
                patch.setattr(isolation, "_listen", lambda reader, pulse, _: listen(reader, pulse, 0.2))
            heat(self, fixture, refill, rivals, *rest)

    monkeypatch.setattr(LayerRunner, "_check_and_time", impatient_only_with_the_faulty)
    for _ in range(2):
        algorithms, [failure] = tune()
        assert (algorithms, failure["algorithm"], failure["status"]) == ({"gemm"}, "im2col", status)
    assert ("Segmentation fault" in failure["detail"]) == (status == "crashed")


def test_a_candidate_that_crashes_only_inside_the_network(tune, monkeypatch):
    spoil_im2col(monkeypatch, "crashed", lambda layer: layer.target.row != 12 * 16)  # it writes inside a border
    monkeypatch.setattr("autotune.tuning.select.assignment._CLOSE", 100)
    with pytest.warns(AutotuneWarning, match="im2col .* fails in layer 'conv0'"):
        algorithms, [failure] = tune()
    assert (algorithms, failure["status"]) == ({"gemm"}, "crashed")
    assert failure["detail"].startswith("inside a network")


def test_a_child_that_is_killed_from_outside_blames_no_candidate(tune, monkeypatch, tmp_path):
    fault, mark = Fixture.fault, tmp_path / "killed"

    def killed_once(*arguments):
        if not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return fault(*arguments)

    monkeypatch.setattr(Fixture, "fault", killed_once)
    assert tune()[1] == []
    assert mark.exists()


def test_a_passing_lack_of_memory_blames_no_candidate_for_good(tune, monkeypatch):
    def refuse(*_):
        raise MemoryError

    for step, cause in ("renew", "ran out of memory"), ("fault", "every candidate"):
        with monkeypatch.context() as patch, pytest.raises(AutotuneError, match=cause):
            patch.setattr(Fixture, step, refuse)
            tune()
    assert [failure["status"] for failure in tune()[1]] == ["out_of_memory"] * 2


def test_a_compiler_that_aborts_fails_only_its_own_routine(monkeypatch):
    probes, real = [FmaProbe(turns) for turns in (11, 12, 13)], compiler.object_code
    monkeypatch.setattr(
        compile_pool,
        "object_code",
        lambda routine, target: os.abort() if routine == probes[1] else real(routine, target),
    )
    pool = compile_pool.CompilePool(CodeCache(host_target()), 2)
    pool.compile(probes)
    assert [bool(pool.failure([probe])) for probe in probes] == [False, True, False]
    assert [pool.cache.has(probe.symbol) for probe in probes] == [True, False, True]


def test_what_comes_back_from_a_child():
    def fail(error):
        raise error

    assert isolated(lambda beat: ["x" * 10**6, beat()], 300) == ["x" * 10**6, None]
    with pytest.raises(AutotuneError, match="no such"):
        isolated(lambda _: fail(AutotuneError("no such")), 300)
    for work, status in (lambda _: fail(TooLargeError("")), "out_of_memory"), (lambda _: os._exit(0), "crashed"):
        with pytest.raises(Died) as caught:
            isolated(work, 300)
        assert caught.value.status == status


def test_a_system_that_will_not_fork(monkeypatch):
    def refuse():
        raise BlockingIOError(11, "Resource temporarily unavailable")

    monkeypatch.setattr(os, "fork", refuse)
    with pytest.warns(AutotuneWarning, match="would not fork"):
        assert isolated(lambda _: os.getpid(), 1) == os.getpid()
