"""Tuning beside other work: real busy processes first, then disturbances at chosen moments."""

import itertools
import math
import os
import warnings
from contextlib import closing
from dataclasses import replace

import pytest
from made_up_timings import MadeUpTimer, everything, trial
from processes import crowded, wait_until
from small_models import chain, error, expected, image
from test_search import CONTEXT, FIRST

import autotune
from autotune import AutotuneWarning, Database, Session
from autotune.jit.cache import CodeCache
from autotune.jit.host import Host
from autotune.jit.target import host_target
from autotune.kernels.probes import FmaProbe
from autotune.runtime import peak_rates
from autotune.runtime.thread_pool import StepTable, ThreadPool
from autotune.store import Store
from autotune.system.workers import Died, WorkerProcess
from autotune.tuning.groups import layer_groups
from autotune.tuning.measure import compile_pool
from autotune.tuning.measure.layer_bench import LayerBench
from autotune.tuning.measure.load_monitor import BusyError, LoadMonitor
from autotune.tuning.measure.network_runner import NetworkRunner
from autotune.tuning.measure.sandbox import Sandbox
from autotune.tuning.measure.trials import disturbed_trial
from autotune.tuning.search.history import History
from autotune.tuning.search.task_scheduler import TaskScheduler

SMALL = chain((1, 16, 12, 12), ((16, 3),))
SPACE = """
gemm = {tile = "4x2", mc = 24, nc = 0, kc = 0, split = "pixels", source = "packed"}
direct = {tile = "4x2", block = 4, panels = 0, split = "pixels", padding = "read"}
"""


@pytest.fixture
def db(tmp_path):
    return Database(tmp_path / "tuning.db")


@pytest.fixture
def tune(tmp_path, db, monkeypatch):
    monkeypatch.setattr("autotune.tuning.measure.layer_bench._RACE_SECONDS", 0)
    (tmp_path / "space.toml").write_text(SPACE)
    usual = {"threads": 1, "budget": 3000, "db": db.path, "space": tmp_path / "space.toml", "algorithms": "gemm,direct"}
    return lambda model=SMALL, **options: autotune.tune(model, **usual | options)


def statuses(db):
    return [row["status"] for row in db.sql("SELECT status FROM measurements")]


def configs(plan):
    return [layer.config for layer in plan.layers]


@pytest.mark.parametrize("threads", [1, 2])
def test_the_detector_sees_real_load(real_load, threads):
    cache = CodeCache(host_target())
    thread_pool, probe = ThreadPool(cache), peak_rates.repeated(peak_rates.fma_probe(threads), (), 60, cache)
    with crowded(), LoadMonitor(threads) as watch:
        thread_pool.run(probe)
    assert watch.was_disturbed


def test_the_detector_passes_a_run_that_had_its_core(real_load):
    cache = CodeCache(host_target())
    thread_pool, probe = ThreadPool(cache), peak_rates.repeated(peak_rates.fma_probe(1), (), 1, cache)

    def is_quiet():
        with LoadMonitor(1) as watch:
            thread_pool.run(probe)
        return not watch.was_disturbed

    wait_until(is_quiet)


def test_tuning_under_real_load_stores_no_figure_and_gives_a_usable_plan(real_load, tune, db, monkeypatch):
    shape = 1, 128, 112, 112  # each run outlasts several time slices
    model = chain(shape, ((128, 3),))
    with crowded(), pytest.warns(AutotuneWarning) as notes:
        plan = tune(model, budget=0.001, algorithms="direct")
    assert statuses(db) == ["disturbed"]
    assert db.sql("SELECT peak_gflops FROM machines") == [{"peak_gflops": None}]
    assert sum("too busy to measure" in str(note.message) for note in notes) == 1
    assert (plan.layers[0].time_source, plan.sizes[0].time_ms) == ("predicted", None)
    feed = {"x": image(*shape)}
    assert error(Session(model, plan).run(None, feed)[0], expected(model, feed)) < 1e-5


def test_a_worker_that_is_starved_is_not_blamed(real_load, real_workers):
    with closing(WorkerProcess()) as worker:
        process = worker.call(os.getpid)
        with crowded(), pytest.raises(Died) as caught:
            os.sched_setaffinity(process, os.sched_getaffinity(0))
            worker.call(exec, "while True: pass", timeout_s=0.5)
    assert caught.value.status == "disturbed"


def test_a_timeout_under_load_bans_nothing(tune, db, monkeypatch):
    def starved(*_):
        raise Died("disturbed", "it got no processor time")

    with monkeypatch.context() as patch, pytest.warns(AutotuneWarning, match="busy"):
        patch.setattr(LayerBench, "fault", starved)
        patch.setattr("autotune.tuning.measure.network_programs._OneProgram.warm_up", starved)
        tune()
    assert statuses(db) == ["disturbed"] * 2
    tune()
    assert statuses(db)[2:] == ["ok"] * 2
    monkeypatch.setattr(compile_pool, "compiled", starved)
    with pytest.raises(BusyError, match="too busy to run the compiler"), Sandbox(Host.detect()) as sandbox:
        sandbox.compile_pool.compile([FmaProbe(17)])


@pytest.mark.parametrize("is_in_network", [False, True])
def test_a_disturbed_round_is_taken_again_and_left_out(tune, db, monkeypatch, is_in_network):
    turns, times_ms = itertools.count(), StepTable.times_ms
    state = {"share": 1}

    def slow_every_other_time(step_table):
        return times_ms(step_table) * 0 + (1000 if state["share"] < 1 else 1)

    def enter(monitor):
        state["share"] = monitor.given = 0.1 if next(turns) % 2 else 1
        return monitor

    if not is_in_network:
        monkeypatch.setattr("autotune.tuning.measure.network_timer._MOST_FAILURES", 0)
    monkeypatch.setattr(StepTable, "times_ms", slow_every_other_time)
    monkeypatch.setattr(LoadMonitor, "__enter__", enter)
    monkeypatch.setattr(LoadMonitor, "share", lambda monitor: monitor.given)
    with warnings.catch_warnings(action="ignore"):  # every round of two programs is disturbed
        tune(algorithms="direct")
    [row] = db.sql("SELECT status, time_ms, spread FROM measurements")
    assert (row["status"], row["spread"]) == ("ok", 0)
    assert row["time_ms"] < 10


def test_a_disturbed_final_race_changes_no_plan_and_claims_no_time(tune, monkeypatch):
    old, race = tune(algorithms="gemm"), NetworkRunner.race
    default = tune(budget=0, space=None, algorithms=None, db=None)
    monkeypatch.setattr(
        NetworkRunner, "race", lambda *given: [replace(each, is_disturbed=True) for each in race(*given)]
    )
    with pytest.warns(AutotuneWarning, match="the existing plan stays, as the machine is too busy"):
        assert configs(tune(existing=old)) == configs(old)
    monkeypatch.setattr("autotune.tuning.search.acquisition.SearchPolicy.propose", lambda *_: [])
    with pytest.warns(AutotuneWarning, match="the default stays"):
        plan = tune(space=None, algorithms=None)
    assert (configs(plan), plan.sizes[0].time_ms) == (configs(default), None)


class BusyTimer(MadeUpTimer):
    def __init__(self, disturbed_batches):
        super().__init__()
        self.disturbed_batches = disturbed_batches

    def measure(self, batches, deadline, finalists):
        for found in super().measure(batches, deadline, finalists):
            self.disturbed_batches -= 1
            is_disturbed = self.disturbed_batches >= 0
            yield [(each, disturbed_trial(each)) for each, _ in found] if is_disturbed else found


@pytest.mark.parametrize(("disturbed_batches", "is_finished"), [(5, True), (math.inf, False)])
def test_a_search_waits_out_a_disturbance_but_not_for_ever(db, disturbed_batches, is_finished):
    with Store(db.path) as store, pytest.warns(AutotuneWarning, match="too busy") as notes:
        scheduler = TaskScheduler(layer_groups([FIRST], []), CONTEXT, store)
        assert scheduler.run(BusyTimer(disturbed_batches), math.inf, lambda: None, "early") == is_finished
    assert (len(notes), scheduler.failed, scheduler.tasks[FIRST].is_measured) == (1, 0, is_finished)
    assert statuses(db).count("disturbed") <= 8


def test_rows_of_one_thread_alone_do_not_take_a_layer_off_its_cores(db):
    context = replace(CONTEXT, space=CONTEXT.space.load(CONTEXT.space.target, 2))
    with Store(db.path) as store:
        store.add(context.hardware.machine, trial(everything(FIRST)[0]))
        [best, *_] = TaskScheduler(layer_groups([FIRST], []), context, store).tasks[FIRST].ranking(context.objective)
    assert (best.candidate.config.threads, best.is_measured) == (2, False)


def test_the_tuner_uses_no_time_below_the_least_that_was_measured():
    record, candidates = History(), everything(FIRST)[:3]
    rows = [trial(each, 1.0) for each in candidates]
    rows[2] = replace(rows[2], time_ms=1.2, reference_ms=240.0, reference_usual_ms=1.0)
    for candidate, row in zip(candidates, rows, strict=True):
        record.add(candidate, row)
    assert min(map(record.time_ms, rows)) == pytest.approx(1.0)
