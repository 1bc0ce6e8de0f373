"""Most of these search a space so small that it runs out long before the budget does, on any machine."""

import sqlite3
from contextlib import closing
from dataclasses import astuple, replace

import numpy as np
import pytest
from faulty_code import spoil
from handmade import Net
from onnx import helper
from small_models import chain, error, expected, image, model_of

import autotune
from autotune import AutotuneError, AutotuneWarning, Session
from autotune.core.problem import Config, SizedProblem
from autotune.core.trial import Trial
from autotune.costmodel.defaults import default_config
from autotune.jit.target import host_target
from autotune.kernels.registry import ALGORITHMS
from autotune.runtime.thread_pool import ThreadPool
from autotune.store import Store
from autotune.system import cores
from autotune.tuning.measure.layer_bench import LayerBench
from autotune.tuning.measure.network_runner import NetworkRunner
from autotune.tuning.measure.verify import Fixture
from autotune.tuning.search import task_scheduler
from autotune.tuning.select.assignment import Selection

AMPLE = 3000
MODEL = chain((1, 16, 12, 12), ((16, 3), (16, 3)))
SPACE = """
im2col = {tile = "4x2", rows = 24, panels = 0, split = "pixels"}
gemm = {tile = "4x2", mc = 24, nc = 0, kc = 0, split = "pixels", source = "packed"}
direct = {tile = "4x2", block = 4, panels = 0, split = "pixels", padding = "read"}
winograd = {tile = "4x2", m = "2x2", block = 12, panels = 1, schedule = "blocked"}
"""


pytestmark = pytest.mark.usefixtures("two_cores")


@pytest.fixture
def tune(tmp_path):
    def tune(model=MODEL, space=SPACE, **options):
        if space:
            (tmp_path / "space.toml").write_text(space)
            options["space"] = tmp_path / "space.toml"
        return autotune.tune(model, **{"threads": 1, "budget": AMPLE, "db": tmp_path / "tuning.db", **options})

    return tune


@pytest.fixture
def rows(tmp_path):
    def rows(columns):
        with closing(sqlite3.connect(tmp_path / "tuning.db")) as connection:
            return connection.execute(f"SELECT {columns} FROM measurements").fetchall()

    return rows


def check(plan, model=MODEL, shape=(1, 16, 12, 12)):
    feed = {"x": image(*shape)}
    assert error(Session(model, plan).run(None, feed)[0], expected(model, feed)) < 1e-5


def test_every_algorithm_and_thread_count_is_measured_once_for_equal_shapes(tune, rows):
    plan = tune(threads=2)
    wanted = [(name, threads, "ok", "estimated") for name in ALGORITHMS for threads in (1, 2)]
    assert sorted(rows("algorithm, threads, status, energy_source")) == sorted(wanted)
    first, second = plan.layers
    assert (first.name, second.name, first.config) == ("conv0", "conv1", second.config)
    assert first.runner_up in set(ALGORITHMS) - {first.algorithm}
    for timed in first, second, *plan.sizes:
        assert timed.time_ms > 0
        assert (timed.energy_mj > 0, timed.energy_source) == (True, "estimated")
    check(plan)


def test_a_second_run_measures_only_what_is_new(tune, rows):
    tune()
    before = rows("*")
    tune()
    assert rows("*") == before
    assert {layer.time_source for layer in tune(budget=0).layers} == {"measured"}
    tune(space=SPACE.replace("block = 4", "block = [4, 9]"), exhaustive=True)
    assert ("direct", 9) in rows("algorithm, json_extract(params, '$.block')")
    assert len(rows("*")) == len(before) + 1


def test_the_plan_keeps_to_the_algorithms_and_space_whatever_the_database_holds(tune, rows):
    tune(algorithms="Direct, gemm")
    assert sorted(rows("algorithm")) == [("direct",), ("gemm",)]
    plan = tune(space=SPACE.replace("mc = 24", "mc = 60"), algorithms=["gemm"])
    assert {(layer.algorithm, layer.params["mc"]) for layer in plan.layers} == {("gemm", 60)}


def test_direct_stands_in_where_no_chosen_algorithm_applies(tune):
    with pytest.warns(AutotuneWarning, match="winograd cannot take 1 of the 4 layers"):
        plan = tune(chain(), budget=0, algorithms=["winograd"])
    assert [layer.algorithm for layer in plan.layers] == ["winograd"] * 3 + ["direct"]


def test_a_space_with_nothing_legal_is_reported(tune):
    wide = chain((1, 16, 12, 12), ((48, 3),))
    with pytest.warns(AutotuneWarning, match="no combination in direct's search space is legal for 1 of"):
        tune(wide, space='direct.tile = "30x8"', budget=0)
    with pytest.raises(AutotuneError, match="no combination in the search space is legal"):
        tune(wide, space='direct.tile = "30x8"', algorithms="direct")


@pytest.mark.parametrize(("objective", "threads"), [("time", 4), ("edp", 2), ("energy", 1)])
def test_the_objective_picks_among_stored_rows(tune, tmp_path, monkeypatch, objective, threads):
    monkeypatch.setattr(cores, "usable_cores", lambda: 4)
    plan = tune(space=None, budget=0)
    problem = SizedProblem((plan.layers[0].shape,))
    with Store(tmp_path / "tuning.db") as store:
        for count, time_ms, energy_mj in (1, 1.0, 10.0), (2, 0.7, 10.5), (4, 0.6, 15.0):
            config = Config("direct", (), count)
            figures = {"time_ms": time_ms, "energy_mj": energy_mj, "energy_source": "estimated"}
            store.add(plan.machine, Trial(problem, config, ALGORITHMS["direct"].version, "ok", **figures))
    plan = tune(space=None, budget=0, threads=4, objective=objective, algorithms="direct")
    assert (plan.objective, plan.layers[0].threads) == (objective, threads)


def test_a_prediction_keeps_a_small_layer_on_the_threads_of_its_neighbours(tune):
    assert tune(chain((1, 128, 7, 7), ((32, 3),)), space=None, budget=0, threads=2).layers[0].threads == 2


def test_a_few_poor_rows_do_not_hide_the_predictions(tune):
    tune(algorithms="im2col", space='im2col = {tile = "1x1", rows = 0, panels = 0, split = "pixels"}')
    assert {layer.time_source for layer in tune(space=None, budget=0).layers} == {"predicted"}


def test_a_budget_of_zero_measures_nothing_and_says_so(tune, rows, monkeypatch):
    monkeypatch.setattr(ThreadPool, "run", lambda *_: pytest.fail("something ran"))
    plan = tune(space=None, budget=0)
    assert not rows("*")
    assert all(layer.time_ms > 0 and layer.time_source == "predicted" for layer in plan.layers)
    assert plan.sizes[0].time_ms is None
    monkeypatch.undo()
    check(plan)


def test_a_tiny_budget_gives_a_sound_plan_and_says_that_it_is_untuned(tune):
    model = chain((1, 16, 12, 12), ((16, 3), (8, 1)))
    with pytest.warns(AutotuneWarning, match="budget ran out with 1 of the 2 shapes still untuned"):
        plan = tune(model, space=None, budget=0.001)
    assert [layer.runner_up is not None for layer in plan.layers] == [True, False]
    check(plan, model)


def test_a_plan_that_is_the_default_shows_no_gain(tune, monkeypatch):
    monkeypatch.setattr(task_scheduler.TaskScheduler, "run", lambda *_: True)
    plan = autotune.tune(MODEL, budget=0, threads=1)
    default = default_config(SizedProblem((plan.layers[0].shape,)), 1, host_target(), plan.machine)
    monkeypatch.setattr(Selection, "assignment", lambda *_: {(0,): default, (1,): default})
    with pytest.warns(AutotuneWarning, match="still untuned"):
        [size] = tune(space=None).sizes
    assert size.time_ms == size.default_time_ms
    assert size.margin == size.margin_low == size.margin_high == 0


def test_several_sizes_go_into_one_plan(tune, tmp_path):
    model, sizes = chain(("batch", 16, "height", "width"), ((16, 3),)), [(1, 16, 12, 12), (2, 16, 6, 9)]
    plan = tune(model, input_shape=[*sizes, sizes[0]], algorithms="direct")
    assert [size.inputs["x"] for size in plan.sizes] == sizes
    assert all(timed.time_ms for timed in (*plan.sizes, *plan.layers))
    assert [row["layers"] for row in autotune.Database(tmp_path / "tuning.db").networks()] == [1]
    for size in sizes:
        check(plan, model, size)


def test_a_model_with_no_convolution(tune):
    with pytest.warns(AutotuneWarning, match="nothing to tune"):
        assert tune(model_of([helper.make_node("Relu", ["x"], ["y"])], (1, 8))).layers == ()


def test_more_threads_than_cores(tune):
    with pytest.warns(AutotuneWarning, match="8 threads cannot be timed on 2"):
        assert tune(threads=8, budget=0).threads == 2


def test_the_machine_s_limits_are_measured_and_stored(tune, tmp_path):
    plan = tune(algorithms="direct")
    with Store(tmp_path / "tuning.db") as store:
        assert min(astuple(store.limits(plan.machine))) > 0


def test_an_exhaustive_search_that_is_cut_short_says_so(tune):
    with pytest.warns(AutotuneWarning, match="before every candidate was measured"):
        tune(space=None, exhaustive=True, budget=0.001)


def time_networks_by(monkeypatch, layer_ms, noise=0.03):
    """In a whole network, a layer takes `layer_ms(config)`. The machine drifts widely from round to round."""
    random, rounds = np.random.default_rng(0), 100

    def race(self, assignments, *_):
        drift, timings = np.exp(random.normal(0, 0.3, (rounds, 1))), []
        for program in dict.fromkeys(self.build(*assignments)):
            parts = program.outline.parts
            true_ms = [layer_ms(program.assignment[part.unit]) if part.unit else 0.01 for part in parts]
            timings.append(self._timing(program, drift * true_ms * random.normal(1, noise, (rounds, len(true_ms)))))
        return timings

    monkeypatch.setattr(NetworkRunner, "race", race)


def test_an_existing_plan_that_is_clearly_slower_is_replaced(tune, monkeypatch):
    old = tune()
    time_networks_by(monkeypatch, lambda config: 1.1 if config == old.layers[0].config else 1)
    monkeypatch.setattr("autotune.tuning.select.assignment._CLOSE", 100)  # so that every algorithm is a finalist
    assert tune(existing=old).layers[0].config != old.layers[0].config


def test_an_existing_plan_that_is_all_but_as_fast_as_its_rivals_comes_back_as_it_was(tune, monkeypatch):
    """Two builds of one plan can differ by more than these 0.2%, however steady the timings are."""
    old = tune()
    time_networks_by(monkeypatch, lambda config: 1.002 if config == old.layers[0].config else 1, noise=0.001)
    monkeypatch.setattr("autotune.tuning.select.assignment._CLOSE", 100)
    assert tune(existing=old) == old
    with pytest.warns(AutotuneWarning, match="existing plan was measured and stays"):
        assert tune(existing=old, budget=0) == old


def test_an_existing_plan_stands_only_where_this_run_could_have_chosen_it(tune, monkeypatch):
    old = tune(algorithms="im2col", threads=2)
    old = replace(old, layers=tuple(replace(layer, threads=2) for layer in old.layers))
    time_networks_by(monkeypatch, lambda _: 1)
    foreign = replace(old, machine=replace(old.machine, cpu="another"))
    shorter, unknown = (
        replace(old, layers=old.layers[:1]),
        replace(old, layers=(replace(old.layers[0], params={"x": 1}), old.layers[1])),
    )
    assert tune(existing=old, algorithms="gemm", threads=2).layers[0].algorithm == "gemm"
    assert tune(existing=old, algorithms="im2col", threads=1).layers[0].threads == 1
    for plan in foreign, shorter, unknown:
        new = tune(existing=plan, algorithms="im2col", threads=2)
        assert (new.sizes != old.sizes, len(new.layers), new.machine) == (True, 2, old.machine)


def test_a_wrong_candidate_is_stored_and_neither_timed_chosen_nor_tried_again(tune, rows, monkeypatch):
    spoil(monkeypatch.setattr, "im2col", "wrong_result")
    for _ in range(2):
        plan = tune(algorithms="gemm,im2col")
        assert {(layer.algorithm, layer.runner_up) for layer in plan.layers} == {("gemm", None)}
        found = sorted(rows("algorithm, status, time_ms IS NULL, detail LIKE '%result is off%'"))
        assert found == [("gemm", "ok", 0, 0), ("im2col", "wrong_result", 1, 1)]
    with pytest.raises(AutotuneError, match=r"every candidate for 1x16x12x12->16 .* failed"):
        tune(algorithms="im2col")


def test_a_fault_that_the_network_s_outputs_hide_keeps_a_candidate_out_of_the_plan(tune, rows, monkeypatch):
    spoil(monkeypatch.setattr, "im2col", "wrong_result")
    monkeypatch.setattr(NetworkRunner, "largest_error", lambda *_: 0.0)
    time_networks_by(monkeypatch, lambda config: 0.5 if config.algorithm == "im2col" else 1)
    with pytest.warns(AutotuneWarning, match="im2col .* fails for 1x16x12x12->16 .* result is off"):
        plan = tune(algorithms="gemm,im2col")
    assert {layer.algorithm for layer in plan.layers} == {"gemm"}
    assert ("im2col", "wrong_result") in rows("algorithm, status")


def test_many_layers_are_timed_on_each_pass_and_each_is_known_by_its_own_time(tune, monkeypatch):
    model = chain((1, 16, 12, 12), ((16, 3), (24, 3), (32, 3), (40, 3)))
    best = {16: "gemm", 24: "im2col", 32: "direct", 40: "winograd"}
    random, heats = np.random.default_rng(0), []

    def race(self, assignments, *_):
        heats.append(len(assignments))
        timings = []
        for program in dict.fromkeys(self.build(*assignments)):
            parts = program.outline.parts
            is_best = [p.config and p.config.algorithm == best[p.problem.shape.out_channels] for p in parts]
            pace = random.uniform(1, 1.1, (12, 1))
            timings.append(self._timing(program, pace * np.where(is_best, 0.8, 1)))
        return timings

    monkeypatch.setattr(NetworkRunner, "race", race)
    monkeypatch.setattr(LayerBench, "race", lambda *_: pytest.fail("a layer was timed alone"))
    plan = tune(model)
    assert [layer.algorithm for layer in plan.layers] == list(best.values())
    assert [layer.margin for layer in plan.layers] == pytest.approx([0.25] * 4, abs=0.06)
    assert heats[:2] == [1, 4]


def test_an_algorithm_whose_favourite_fails_gets_another_try(tune, rows, monkeypatch):
    spoilt = []
    spoil(monkeypatch.setattr, "im2col", "wrong_result", lambda each, _: spoilt.append(each) or each == spoilt[0])
    tune(space=SPACE.replace("rows = 24", "rows = [24, 48]"), algorithms="im2col", budget=AMPLE)
    assert rows("status") == [("wrong_result",), ("ok",)]


def test_layers_run_apart_if_their_chain_always_fails(tune, monkeypatch):
    fault, net = Fixture.fault, Net()
    monkeypatch.setattr("autotune.tuning.measure.network_timer._MOST_FAILURES", 0)
    monkeypatch.setattr(Fixture, "fault", lambda self, *rest: "no" if len(self.layers) > 1 else fault(self, *rest))
    model = net.model(net.conv(net.conv(net.input(1, 16, 8, 8), 16, 16, group=16), 16, 8, 1))
    space = 'direct = {tile = "4x2", last_tile = "4x2", block = 4, panels = 0, pixels = 4, rows = 2, channels = 16}'
    for _ in range(2):
        assert [layer.group for layer in tune(model, space, algorithms="direct").layers] == [None, None]


def test_a_default_that_is_known_to_be_wrong_is_not_fallen_back_on(tune, tmp_path, monkeypatch):
    plan = tune(space=None, budget=0)
    problem = SizedProblem((plan.layers[0].shape,))
    default = default_config(problem, 1, host_target(), plan.machine)
    with Store(tmp_path / "tuning.db") as store:
        store.add(plan.machine, Trial(problem, default, ALGORITHMS[default.algorithm].version, "wrong_result"))
    assert plan.layers[0].config == default
    assert tune(space=None, budget=0).layers[0].config != default
    monkeypatch.setattr("autotune.tuning.search.acquisition.SearchPolicy.propose", lambda *_: [])
    assert tune(space=None).layers[0].config != default


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"budget": -1}, "budget must be"),
        ({"budget": "60"}, "budget must be"),
        ({"exhaustive": True}, "cannot have a budget of 0"),
        ({"seed": -1}, "seed must be"),
        ({"seed": 0.5}, "seed must be"),
        ({"cost_model": "absent.npz"}, "cost model 'absent.npz' does not exist"),
        ({"existing": 4}, "existing must be a Plan"),
        ({"threads": 1.5}, "threads must be"),
        ({"objective": "power"}, "no objective 'power'"),
        ({"objective": ["time"]}, "no objective"),
        ({"algorithms": []}, "no algorithm is given"),
        ({"algorithms": 4}, "list of names"),
        ({"space": 4}, "search space must be given as a path"),
        ({"space": {"direct": [4]}}, "the search space has 'direct' at the top level"),
        ({"db": 4}, "database must be given as a path"),
        ({"input_shape": "1,16,12,12"}, "whole numbers"),
        ({"input_shape": 12}, "whole numbers"),
        ({"input_shape": {"z": (1, 16, 12, 12)}}, "no input 'z'"),
        ({"batch_size": 2}, "batch size is fixed"),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises(AutotuneError, match=cause):
        autotune.tune(MODEL, **{"budget": 0, **options})
