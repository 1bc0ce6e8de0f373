"""Tuning within an error bound, from the samples to the saved plan. Layers' times are made up, and errors are real."""

import itertools
import json
import math
import re
import warnings
from dataclasses import replace

import numpy as np
import onnx
import pytest
from commands import command, refusal, rows
from handmade import Net, oracle
from PIL import Image
from region_models import branching
from small_models import chain, image, programs

import autotune
from autotune.core.dtypes import FLOAT32, INT8, INT16
from autotune.errors import AutotuneError
from autotune.tuning.measure.paired import Margin
from autotune.tuning.precision import tuner
from autotune.tuning.precision.choices import TypeGroup, TypeSearch
from autotune.tuning.precision.scoring import Float32Outputs

SHAPE = 1, 8, 12, 12
SAMPLES = [image(*SHAPE, seed=seed) for seed in range(24)]
FRESH = [image(*SHAPE, seed=seed) for seed in range(100, 140)]
TIMES_MS = {FLOAT32: 1, INT16: 0.7, INT8: 0.4}
BOUND = 0.012  # between the small chain's errors in int16 and in int8


def make_up_times(monkeypatch, speedup=1.5):
    def layer_times_ms(network, _):
        return {name: TIMES_MS[problem.dtype] for name, problem in network.layers}

    monkeypatch.setattr(tuner, "_layer_times_ms", layer_times_ms)
    monkeypatch.setattr(tuner, "_margin", lambda *_: Margin(speedup - 1, speedup - 1.01, speedup - 0.99, 20))
    # Short tunings, and time for every other step however slow the machine is.
    monkeypatch.setattr(tuner.Tuner, "run", lambda self, *_, **__: self.predict())
    for deadline in "type_timing_deadline", "deciding_deadline":
        monkeypatch.setattr(tuner.budget, deadline, lambda _: 0)


@pytest.fixture(autouse=True)
def made_up_times(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    make_up_times(monkeypatch)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        make_up_times(monkeypatch)
        return tune(max_error=np.float64(BOUND), db=tmp_path_factory.mktemp("precision") / "rows.db")


@pytest.fixture
def saved(tuned):
    onnx.save(chain(), "model.onnx")
    np.save("fresh.npy", np.concatenate(FRESH))
    tuned.save("plan.json")


def tune(model=None, inputs=SAMPLES, db="rows.db", **options):
    return autotune.tune(model or chain(), inputs=inputs, threads=1, db=db, **options)


def types(plan):
    return [layer.dtype for layer in plan.layers]


def error(session, model, inputs=FRESH):
    [name], reference = (port.name for port in session.get_inputs()), oracle(model)
    pairs = [[each.run(None, {name: x})[0] for each in (session, reference)] for x in inputs]
    return math.sqrt(sum(((a - b) ** 2).sum() for a, b in pairs) / sum((b**2).sum() for _, b in pairs))


def test_the_plan_mixes_types_and_keeps_its_bound_on_new_samples(tuned, saved):
    assert set(types(tuned)) == {INT8, INT16}
    loaded = autotune.Plan.load("plan.json")
    assert loaded.precision == tuned.precision
    with warnings.catch_warnings(action="error"):
        found = error(autotune.Session("model.onnx", "plan.json"), chain())
    assert BOUND / 2 < found < 1.15 * BOUND
    assert found == pytest.approx(tuned.precision.accuracy.errors["y"].value, rel=0.4)


@pytest.mark.parametrize(("bound", "dtype"), [(0.2, INT8), (1e-6, FLOAT32)], ids=str)
def test_a_wide_bound_gives_the_fastest_type_and_a_tight_one_float32(bound, dtype):
    assert set(types(tune(max_error=bound))) == {dtype}


def test_float32_stays_if_the_narrow_plan_is_not_faster(monkeypatch):
    make_up_times(monkeypatch, speedup=1.002)
    tune(max_error=0.2).save("plan.json")
    assert set(types(autotune.Plan.load("plan.json"))) == {FLOAT32}
    assert "It stays in float32" in command("autotune plan show plan.json").out


def test_tuning_with_no_bound_goes_back_to_float32_and_keeps_the_old_plan(tuned, saved, tmp_path):
    measured = replace(tuned, layers=tuple(replace(layer, time_source="measured") for layer in tuned.layers))
    measured.save("plan.json")
    ended = command("tune-network model.onnx --budget 0 --threads 1 --db rows.db -o plan.json")
    plan = autotune.Plan.load("plan.json")
    assert (set(types(plan)), plan.precision) == ({FLOAT32}, None)
    assert "another error bound" in ended.err
    assert [autotune.Plan.load(path).precision for path in tmp_path.glob("replaced-plans/*")] == [tuned.precision]


def retrained():
    model = chain()
    weights = onnx.numpy_helper.to_array(model.graph.initializer[1]) * 1.01
    model.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(weights, "w1"))
    return model


def test_with_other_weights_it_runs_in_float32_and_says_why(tuned):
    with pytest.warns(UserWarning, match="runs in float32, since its scales were calibrated for other weights") as told:
        assert error(autotune.Session(retrained(), tuned), retrained()) < 1e-5
    assert len(told) == 1


def test_on_another_cpu_it_runs_in_float32(tuned):
    foreign = replace(tuned, machine=replace(tuned.machine, microarchitecture="other", cpu="Other"))
    with pytest.warns(UserWarning, match="another CPU"):
        assert error(autotune.Session(chain(), foreign), chain()) < 1e-5


def test_an_input_that_is_prepared_in_another_way_gets_one_warning(tuned):
    session = autotune.Session(chain(), tuned)
    with pytest.warns(UserWarning, match="input 'x' reaches") as told:
        for x in 0 * FRESH[0], 255 * FRESH[0], 255 * FRESH[1]:
            assert np.isfinite(session.run(None, {"x": x})[0]).all()
    assert len(told) == 1


def test_best_of_keeps_the_types_and_the_error(tuned):
    session = autotune.Session(chain(), tuned, best_of=True)
    assert error(session, chain()) == pytest.approx(error(autotune.Session(chain(), tuned), chain()), rel=1e-3)
    assert (types(session.plan), session.plan.precision) == (types(tuned), tuned.precision)


def test_one_calibration_serves_free_sizes():
    model, sizes = chain((1, 8, "height", "width")), list(itertools.product(range(9, 21, 3), range(10, 25, 3)))
    plan = tune(model, [image(1, 8, *size, seed=seed) for seed, size in enumerate(sizes)], max_error=0.05)
    session = autotune.Session(model, plan)
    assert 1e-3 < error(session, model, [image(1, 8, side, 40 - side) for side in (5, 14, 31)]) < 0.05
    assert {part.problem.dtype for part in programs(session)[-1].parts if part.problem} == {INT8}


def test_layers_inside_branches_are_narrowed():
    model = branching()
    ports = autotune.Session(model).get_inputs()
    shape = next([extent if isinstance(extent, int) else 8 for extent in port.shape] for port in ports if port.shape)
    feeds = [
        {port.name: image(*shape, seed=seed) if port.shape else np.array(seed % 2 == 0) for port in ports}
        for seed in range(20)
    ]
    session = autotune.Session(model, tune(model, feeds, max_error=0.1))
    for feed in feeds[:2]:
        [found], [expected] = session.run(None, feed), oracle(model).run(None, feed)
        assert 1e-4 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < 0.1


def test_a_metric_bounds_the_drop():
    expected = [oracle(chain()).run(None, {"x": x})[0] for x in SAMPLES]
    plan = tune(max_drop=0.004, metric=lambda outputs, index: -np.abs(outputs[0] - expected[index]).mean() / 0.2)
    assert set(types(plan)) != {INT8}
    assert 0 < plan.precision.accuracy.drop.value <= 0.004


def test_photos_and_their_truth_from_the_command_line(tmp_path):
    net = Net()
    features = net.Relu(net.conv(net.Relu(net.conv(net.input(1, 3, 16, 16), 3, 16)), 16, 16))
    onnx.save(net.model(net.Flatten(net.GlobalAveragePool(net.conv(features, 16, 2, 1)))), "model.onnx")
    for number in range(20):
        pixels = net.rng.integers(256, size=(16, 16, 3), dtype=np.uint8)
        [scores] = oracle(onnx.load("model.onnx")).run(None, {"x0": np.float32(pixels.T[None].swapaxes(2, 3) / 255)})
        (folder := tmp_path / "photos" / str(scores.argmax())).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    (folder / "broken.jpg").write_bytes(b"no image")
    ended = command("tune-network model.onnx --inputs photos --truth photos --max-drop 1 --preset unit --db rows.db")
    assert ended.status == 0, ended.err
    assert "broken.jpg" in ended.err
    assert re.search(
        r"Drop: 0 \(95% interval -\d+ to \d+\) points from 100, for a bound of 1. So few samples", ended.out
    )
    assert "Layers: 3 in int8" in ended.out
    assert "Images: preset unit, at 16x16" in ended.out
    assert "calibrated on images with preset unit" in refusal(
        "autotune plan check model.onnx model.plan.json --inputs photos --tolerance 0.1"
    )
    assert (
        command("autotune plan check model.onnx model.plan.json --inputs photos --preset unit --tolerance 0.1")[0] == 0
    )


@pytest.mark.filterwarnings("ignore:the existing plan was measured")
def test_a_pinned_type_runs_and_outlasts_a_tuning(tuned, saved):
    name = next(layer.name for layer in tuned.layers if layer.dtype == INT8)
    [change] = rows(f"autotune plan pin plan.json {name} --dtype float32")
    assert change["change"].startswith("int8 to float32")
    assert "not measured since the plan was edited" in command("autotune plan show plan.json").out
    with warnings.catch_warnings(action="error"):
        errors = [error(autotune.Session(chain(), plan), chain()) for plan in ("plan.json", tuned)]
    assert errors[0] < errors[1]
    again = tune(max_error=0.2, existing="plan.json")
    assert {layer.name: layer.pinned for layer in again.layers if layer.dtype == FLOAT32} == {name: True}


@pytest.mark.filterwarnings("ignore:the existing plan was measured")
def test_pins_that_exceed_the_bound_are_refused(saved):
    rows("autotune plan pin plan.json conv1 --dtype int8")
    with pytest.raises(AutotuneError, match="pinned types alone exceed the bound"):
        tune(max_error=1e-4, existing="plan.json")


def test_a_plan_with_no_scales_cannot_pin_a_type():
    autotune.tune(chain(), budget=0, db="rows.db").save("plan.json")
    assert "tune with --max-error" in refusal("autotune plan pin plan.json conv1 --dtype int8")


def test_check_compares_with_float32(saved):
    line = "autotune plan check model.onnx plan.json"
    [row] = rows(f"{line} --inputs fresh.npy")
    assert row["error"] == pytest.approx(error(autotune.Session(chain(), "plan.json"), chain()), rel=0.01)
    assert command(f"{line} --inputs fresh.npy --tolerance 0.001").status == 1
    assert "give some with --inputs" in refusal(line)
    onnx.save(retrained(), "model.onnx")
    assert "other weights" in refusal(f"{line} --inputs fresh.npy")


def test_the_report_draws_time_against_error(saved, tmp_path):
    assert command("autotune report plan.json -o report.html").status == 0
    assert "time against its error" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("key", "value"),
    [("int8_scales", [0] * 8), ("int16_scales", [1e300] * 8), ("means", [0]), ("zero_point", 256), ("means", "x")],
)
def test_damaged_scales_are_refused(key, value, saved, tmp_path):
    document = json.loads((tmp_path / "plan.json").read_text())
    document["precision"]["layers"]["conv0"][key] = value
    (tmp_path / "plan.json").write_text(json.dumps(document))
    with pytest.raises(AutotuneError, match="precision is damaged"):
        autotune.Plan.load("plan.json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": None}, "give about 100 with --inputs"),
        ({"inputs": SAMPLES[:15]}, "at least 16 different samples, but --inputs has 15:"),
        ({"inputs": SAMPLES[:3] * 9}, "has 3, once blank and repeated ones are left out"),
        ({"inputs": [np.full(SHAPE, value, np.float32) for value in range(20)]}, "has 0, once blank"),
        ({"inputs": [*SAMPLES, np.nan * SAMPLES[0]]}, "sample 25 has NaN or infinity"),
        ({"inputs": []}, "inputs must be a path, or a list"),
        ({"max_error": 3}, "such as 0.03 for 3%"),
        ({"max_error": math.nan}, "a share above 0"),
        ({"max_drop": 1}, "--max-drop needs a measure"),
        ({"max_drop": -1}, "at least 0"),
        ({"max_error": None, "metric": len}, "give --max-drop or --max-error"),
        ({"metric": lambda *_: "good"}, "must return a number"),
        ({"metric": lambda *_: 0}, "score 0 even in float32"),
        ({"budget": 0}, "a budget of 0"),
        ({"objective": "energy"}, "in the least time"),
        ({"exhaustive": True}, "--exhaustive"),
    ],
)
def test_unsuitable_requests_are_refused(options, message):
    with pytest.raises(AutotuneError, match=re.escape(message)):
        tune(**{"max_error": 0.03, **options})


def test_intervals_cover_the_true_error_and_drop():
    random, covered = np.random.default_rng(0), np.zeros(2)
    for _ in range(200):
        outputs = [{"y": values} for values in random.normal(size=(40, 10))]
        noisy = [{"y": each["y"] + random.normal(0, 0.1, 10)} for each in outputs]
        slips = random.random(40) < 0.03

        def score(found, place, outputs=outputs, slips=slips):
            return 100 * ((found[0] == outputs[place]["y"]).all() or not slips[place])

        accuracy = Float32Outputs(outputs, range(40), score).accuracy(noisy)
        covered += [accuracy.worst.low <= 0.1 <= accuracy.worst.high, accuracy.drop.low <= 3 <= accuracy.drop.high]
    assert (covered >= 180).all()


@pytest.mark.parametrize("seed", range(5))
def test_the_search_comes_close_to_the_best_of_all_assignments(seed):
    random, groups = np.random.default_rng(seed), []
    for size in random.uniform(1, 5, 7):
        variances = {FLOAT32: 0, INT16: random.uniform(0, 0.1), INT8: random.uniform(0.2, 2)}
        groups.append(TypeGroup((), {dtype: size * time_ms for dtype, time_ms in TIMES_MS.items()}, variances))
    search = TypeSearch(groups, 0, seed)
    found = search.fastest_within(3)
    allowed = (each for each in itertools.product(TIMES_MS, repeat=7) if search.variance(each) <= 3)
    assert search.variance(found) <= 3
    assert search.time_ms(found) <= 1.01 * min(map(search.time_ms, allowed))


def test_padding_does_not_count_as_samples():
    with pytest.raises(AutotuneError, match="but --inputs has 4:"):
        tune(chain((8, *SHAPE[1:])), [np.repeat(x, 8, axis=0) for x in SAMPLES[:4]], max_error=0.03)


def test_a_faster_plan_with_the_same_bound_is_set_aside_and_not_lost(tuned, saved, tmp_path):
    [size] = tuned.sizes
    replace(tuned, sizes=(replace(size, time_ms=0.9 * size.time_ms),)).save("plan.json")
    with pytest.warns(UserWarning, match="was faster when it was timed"):
        tuned.save("plan.json")
    assert len(list(tmp_path.glob("replaced-plans/*"))) == 1


def test_bench_compares_a_narrow_plan_within_its_bound(saved):
    ours, peer = rows("autotune bench model.onnx --plan plan.json --inputs fresh.npy --runs 3 --peers onnxruntime")
    assert "narrowed to int16 and int8" in ours["settings"]
    assert peer["agrees"]
