"""Tuning for energy, with and without a meter."""

import itertools
import json
import math
import resource
import time
from dataclasses import replace

import numpy as np
import pytest
from simulated import ThreadMeter
from small_models import chain, error, expected, image
from test_tuner import AMPLE, SPACE

import autotune
from autotune import AutotuneError, AutotuneWarning, Plan, Session
from autotune.core.problem import Config, SizedProblem
from autotune.core.trial import Reading, Trial
from autotune.energy import meters
from autotune.runtime.thread_pool import ThreadPool
from autotune.store import Store
from autotune.store.reader import query
from autotune.system.backends import SYSTEM
from autotune.tuning.select.latency_limit import CostedChoice, within

MODEL = chain((1, 16, 12, 12), ((16, 3), (16, 3), (24, 3)))


pytestmark = pytest.mark.usefixtures("two_cores")


@pytest.fixture
def tune(tmp_path):
    (tmp_path / "space.toml").write_text(SPACE.replace("block = 4", "block = [2, 4, 9]"))
    usual = {"threads": 2, "budget": AMPLE, "db": tmp_path / "tuning.db", "space": tmp_path / "space.toml"}
    return lambda **options: autotune.tune(MODEL, **usual | options)


@pytest.fixture
def rows(tmp_path):
    return lambda columns, where="1": query(
        tmp_path / "tuning.db", f"SELECT {columns} FROM measurements WHERE {where}"
    )[1]


@pytest.fixture
def plug_in(monkeypatch):
    def plug_in(is_slow=False, **options):
        meter, run = ThreadMeter(0.002, **options), ThreadPool.run

        def watched(thread_pool, step_table):
            meter.threads = max(meter.threads, step_table.threads)
            run(thread_pool, step_table)

        monkeypatch.setattr(ThreadPool, "run", watched)
        monkeypatch.setattr("autotune.energy.gauge.Gauge.is_slow", is_slow)
        monkeypatch.setitem(meters.LOCAL, "rapl", lambda rails: meter)
        return meter

    return plug_in


def sources(plan):
    return {each.energy_source for each in (*plan.layers, *plan.sizes)}


def test_a_quick_meter_reads_every_candidate(tune, rows, plug_in):
    plug_in()
    plan = tune()
    found = rows("threads, round(energy_mj / time_ms, 6), energy_source, rails, idle_watts, window_s >= 0.002")
    assert set(found) == {(1, 10, "rapl", "package-0", 2, 1), (2, 40, "rapl", "package-0", 2, 1)}
    assert sources(plan) == {"rapl"}
    assert all(layer.energy_mj / layer.time_ms == pytest.approx(10 * layer.threads**2) for layer in plan.layers)


def test_a_slow_meter_reads_only_the_finalists(tune, rows, plug_in):
    plug_in(is_slow=True)
    assert sources(tune(exhaustive=True)) == {"rapl"}
    metered = rows("shape, algorithm, threads, params", "energy_source = 'rapl'")
    assert {row[:3] for row in metered} == set(rows("shape, algorithm, threads"))
    assert len(set(metered)) == len(metered) < len(rows("*", "energy_source = 'estimated'"))


@pytest.mark.parametrize("is_slow", [False, True])
def test_the_energy_plan_leaves_out_a_thread_that_costs_more_than_it_saves(tune, plug_in, is_slow):
    plug_in(is_slow)
    plan = tune(objective="energy", static_watts=100, core_watts=0)  # by which a second thread would be free
    assert (plan.objective, plan.threads, {layer.threads for layer in plan.layers}) == ("energy", 1, {1})
    assert plan.sizes[0].energy_mj / plan.sizes[0].time_ms == pytest.approx(10)
    feed = {"x": image(1, 16, 12, 12)}
    assert error(Session(MODEL, plan).run(None, feed)[0], expected(MODEL, feed)) < 1e-5


def test_when_a_meter_appears_the_finalists_are_measured_again_and_only_once(tune, rows, plug_in):
    old = tune(exhaustive=True)
    assert sources(old) == {"estimated"}
    before = rows("*")
    plug_in()
    assert sources(tune(exhaustive=True, existing=old)) == {"rapl"}
    assert set(rows("shape, algorithm, threads", "energy_source = 'rapl'")) == set(rows("shape, algorithm, threads"))
    assert rows("*", "energy_source = 'estimated'") == before
    for objective in "energy", "edp":
        tune(objective=objective)
    metered = rows("shape, algorithm, threads, params", "energy_source = 'rapl'")
    assert len(set(metered)) == len(metered)


def test_a_reading_that_the_budget_has_no_room_for_is_not_taken(tune, plug_in):
    meter = plug_in(is_slow=True)
    meter.window_s = 10 * AMPLE
    with pytest.warns(AutotuneWarning, match="before the rapl meter had read"):
        assert sources(tune(objective="energy", meter="rapl")) == {"estimated"}
    assert meter.readings == 0


def test_a_meter_that_fails_midway_leaves_estimates_and_no_zero(tune, rows, plug_in):
    plug_in(fails_after=6)
    with pytest.warns(AutotuneWarning, match="rapl meter reads 0 W") as caught:
        plan = tune(objective="energy")
    assert len(caught) == 1
    assert set(rows("energy_source, energy_mj > 0")) == {("rapl", 1), ("estimated", 1)}
    assert plan.sizes[0].energy_source == "estimated"
    assert all(each.energy_mj > 0 for each in (*plan.layers, *plan.sizes))


def test_the_estimate_can_be_set(tune, rows):
    plan = tune(static_watts=2, core_watts=7)
    assert set(rows("threads, round(energy_mj / time_ms, 6), energy_source, rails")) == {
        (1, 9, "estimated", None),
        (2, 16, "estimated", None),
    }
    assert sources(plan) == {"estimated"}
    layer = tune(existing=plan, static_watts=30, core_watts=0).layers[0]
    assert layer.energy_mj / layer.time_ms == pytest.approx(30)


@pytest.fixture
def stored(tune, tmp_path):
    """Puts (threads, ms, metered watts or None) on record for each shape, and gives a way to plan from that alone."""

    def stored(*figures):
        plan = tune(budget=0, space=None)
        with Store(tmp_path / "tuning.db") as store:
            for shape, (number, (threads, ms, watts)) in itertools.product(
                {e.shape for e in plan.layers}, enumerate(figures)
            ):
                config = Config("direct", (("block", 1 + number),), threads)
                trial = Trial(
                    SizedProblem((shape,)), config, 1, "ok", "", ms, 0, 24, energy_mj=1e-9, energy_source="estimated"
                )
                store.add(plan.machine, trial.metered(watts and Reading("rapl", "package-0", watts, 2, 0.05)))
        return lambda **options: tune(**{"budget": 0, "space": None, "algorithms": "direct"} | options)

    return stored


def test_an_estimate_is_never_ranked_against_a_reading(stored):
    plan = stored((1, 1.0, 50.0), (1, 1.01, None), (2, 0.9, 60.0))
    # By its estimate of 2 W, the unmetered candidate would win by far.
    found = plan(objective="energy", static_watts=1, core_watts=1)
    assert {(layer.params["block"], layer.energy_source) for layer in found.layers} == {(1, "rapl")}
    assert {layer.energy_source for layer in plan(objective="energy", meter="none").layers} == {"estimated"}


def test_a_deadline_gives_a_plan_between_the_frugal_and_the_fast(stored, tmp_path):
    plan = stored((1, 1.0, 10.0), (2, 0.6, 40.0))
    plans = plan(objective="energy"), plan(max_latency=99), plan(max_latency=2.7), plan(max_latency=2.3), plan()
    assert [sum(layer.threads for layer in each.layers) for each in plans] == [3, 3, 4, 5, 6]
    plans[2].save(tmp_path / "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text())["max_latency_ms"] == 2.7
    assert (Plan.load(tmp_path / "plan.json").objective, plans[2].threads) == ("energy", 2)
    with pytest.raises(
        AutotuneError, match=r"no plan meets a deadline of 1 ms: the fastest achievable takes 1\.8\d* ms"
    ):
        plan(max_latency=1)


def test_a_deadline_on_the_running_network(tune, plug_in):
    plug_in()
    assert tune(max_latency=1e6).threads == 1
    with pytest.raises(AutotuneError, match=r"deadline of 1e-06 ms: the fastest achievable takes [0-9.]+ ms\. Raise"):
        tune(max_latency=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_the_choice_within_a_limit_is_near_the_best_of_all(seed):
    random = np.random.default_rng(seed)
    choices = [
        [
            CostedChoice((((layer,), number),), size * ms, size * random.uniform(0.8, 1.2) / ms)
            for number, ms in enumerate((1, 0.7, 0.5))
        ]
        for layer, size in enumerate(random.uniform(1, 3, 7))
    ]
    limit = random.uniform(0.52, 0.98) * sum(ways[0].time_ms for ways in choices)

    def cost(ways):
        return sum(way.energy_mj for way in ways) if sum(way.time_ms for way in ways) <= limit else math.inf

    picks = [choices[layer][number] for (layer,), number in within(choices, limit).items()]
    assert cost(picks) < 1.05 * min(map(cost, itertools.product(*choices)))


@pytest.mark.skipif(len(SYSTEM.allowed_cpus()) < 2, reason="needs two cores")
def test_under_an_energy_plan_a_thread_sleeps_through_the_layers_that_leave_it_out():
    model, feed = chain((1, 64, 160, 160), ((64, 3), (256, 3), (8, 1))), {"x": image(1, 64, 160, 160)}
    plan = autotune.tune(model, budget=0, threads=2, algorithms="direct")
    plan = replace(plan, layers=tuple(replace(layer, threads=1 + (n == 0)) for n, layer in enumerate(plan.layers)))

    def sleeps(objective):
        session = Session(model, replace(plan, objective=objective))
        assert error(session.run(None, feed)[0], expected(model, feed)) < 1e-5
        time.sleep(0.1)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
        for _ in range(5):
            session.run(None, feed)
        return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before

    assert sleeps("energy") > 50 > sleeps("time")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_latency": 0}, "latency must be"),
        ({"max_latency": math.nan}, "latency must be"),
        ({"max_latency": "5"}, "latency must be"),
        ({"max_latency": 5, "objective": "time"}, "leave out the objective time"),
        ({"static_watts": -1}, "static power must be"),
        ({"core_watts": math.inf}, "per-core power must be"),
        ({"static_watts": 0, "core_watts": 0}, "cannot both be 0"),
        ({"meter": "wall"}, "no meter 'wall'"),
        ({"meter": "rapl"}, "rapl meter has no zones"),
        ({"rails": ","}, "rails must be"),
        ({"rails": 4}, "rails must be"),
        ({"cpus": "big"}, "cpus must be"),
        ({"cpus": "3-1"}, "cpus must be"),
        ({"cpus": []}, "cpus must be"),
        ({"cpus": [0.5]}, "cpus must be"),
        ({"cpus": "4000"}, "cannot be pinned to processor 4000"),
    ],
)
def test_bad_arguments_leave_no_database(tune, tmp_path, options, cause):
    with pytest.raises(AutotuneError, match=cause):
        tune(**options)
    assert not (tmp_path / "tuning.db").exists()
