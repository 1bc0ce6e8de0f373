import csv
import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import command, refusal, rows
from handmade import Net
from small_models import chain, configs_in_use, error, expected, forced, image

import autotune
from autotune import AutotuneError, AutotuneWarning, Plan, Session
from autotune.core.problem import Config
from autotune.core.trial import Trial
from autotune.kernels.registry import ALGORITHMS
from autotune.store import Store
from autotune.system import cores
from autotune.tools.report.evidence import evidence_for, timed
from autotune.tuning.measure.verify import Fixture

MODEL = chain(("batch", 16, 12, 12), ((16, 3), (16, 3), (16, 3)))
SPACE = """
im2col = {tile = "4x2", rows = 24, panels = 0, split = "pixels"}
gemm = {tile = "4x2", mc = 24, nc = 0, kc = 0, split = "pixels", source = "packed"}
winograd = {tile = "4x2", m = "2x2", block = 12, panels = 1, schedule = "blocked"}
[direct]
tile = "4x2"
last_tile = "4x2"
block = 4
panels = 0
split = "pixels"
padding = "read"
pixels = 4
rows = 2
channels = 16
"""
TUNE = "tune-network m.onnx -o p.json --db t.db --space space.toml --threads 1 --budget 3000"


@pytest.fixture(autouse=True)
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cores, "usable_cores", lambda: 2)
    onnx.save(MODEL, "m.onnx")
    Path("space.toml").write_text(SPACE)
    forced(autotune.tune("m.onnx", threads=1, budget=0, db="t.db"), "direct").save("p.json")
    return Plan.load("p.json")


def store(plan, place, *timed):
    with Store("t.db") as database:
        for name, time_ms, *more in timed:
            config, version = Config.of(name, *more or [{}], 1), ALGORITHMS[name].version
            trial = Trial(plan.layers[place].problem, config, version, "crashed", "a fault")
            if time_ms:
                trial = replace(trial, status="ok", time_ms=time_ms, energy_mj=2 * time_ms, energy_source="estimated")
            database.add(plan.machine, trial)


def separable(fused):
    net = Net()
    Path("p.json").unlink()
    onnx.save(net.model(net.conv(net.conv(net.input(1, 16, 8, 8), 16, 16, group=16), 16, 8, 1)), "m.onnx")
    plan = autotune.tune("m.onnx", threads=1, budget=0, db="t.db")
    how = {"algorithm": "direct", "params": {}, "group": 0 if fused else None}
    replace(plan, layers=tuple(replace(layer, **how) for layer in plan.layers)).save("p.json")
    return Plan.load("p.json")


def test_show_has_the_plans_own_numbers_in_each_format(plan):
    shown = rows("autotune plan show p.json")
    assert [(row["number"], row["layer"], row["time_ms"]) for row in shown] == [
        (number, layer.name, layer.time_ms) for number, layer in enumerate(plan.layers, 1)
    ]
    table = list(csv.DictReader(io.StringIO(command("autotune plan show p.json --format csv").out)))
    assert [float(row["energy_mj"]) for row in table] == [layer.energy_mj for layer in plan.layers]
    assert plan.machine.fingerprint in command("autotune plan show p.json").out


@pytest.mark.parametrize("line", ["show p.json", "explain p.json 1", "diff p.json q.json", "pin p.json 1"])
def test_a_strangers_names_stay_text(plan, line):
    plan.save("q.json")
    name = "=cmd|'\x1b[2J"
    replace(plan, model=name, layers=tuple(replace(layer, name=name) for layer in plan.layers)).save("p.json")
    table = command(f"autotune plan {line} --format csv")
    assert "'=cmd" in table.out
    assert "\x1b" not in "".join([*table[1:], *command(f"autotune plan {line}")[1:]])


def test_diff(plan):
    first, second, third = plan.layers
    layers = replace(first, time_ms=9), replace(second, algorithm="gemm", threads=2), replace(third, name="new")
    replace(plan, layers=layers, objective="energy").save("q.json")
    found = rows("autotune plan diff p.json q.json")
    assert [(row["layer"], row["change"], row["old_algorithm"], row["new_algorithm"]) for row in found] == [
        ("conv1", "algorithm, threads", "direct", "gemm"),
        ("new", "added", None, "direct"),
        ("conv2", "removed", "direct", None),
    ]
    assert "objective: 'time' -> 'energy'" in command("autotune plan diff p.json q.json").out
    assert rows("autotune plan diff p.json p.json") == []


def test_explain_gives_each_algorithms_best_and_margin(plan):
    store(plan, 0, ("direct", 2.0), ("direct", 1.0, {"block": 4}), ("winograd", 1.5), ("gemm", 1.01), ("im2col", None))
    found = rows("autotune plan explain p.json conv0 --db t.db")
    assert [(r["algorithm"], r["outcome"], r["time_ms"], r["margin_percent"], r["trials"]) for r in found] == [
        ("direct", "chosen", 1.0, 0, 2),
        ("gemm", "tied", 1.01, 1, 1),
        ("winograd", "lost", 1.5, 50, 1),
        ("im2col", "failed", None, None, 1),
    ]
    assert rows("autotune plan explain p.json 1 --db t.db") == found
    assert "Did you mean 'conv" in refusal("autotune plan explain p.json conv9")


@pytest.mark.parametrize(("status", "best_ms"), [("crashed", 2), ("out_of_memory", 1)])
def test_every_tool_rules_out_the_same_candidates(plan, status, best_ms):
    store(plan, 1, ("winograd", 1, {"block": 4}), ("winograd", 2, {"block": 6}))
    layer, version = plan.layers[1], ALGORITHMS["winograd"].version
    with Store("t.db") as database:
        database.add(plan.machine, Trial(layer.problem, Config.of("winograd", {"block": 4}, 2), version, status))
        if status == "out_of_memory":
            database.add(plan.machine, Trial(layer.problem, Config.of("winograd", {"block": 4}, 1), version, status))
    explained = {row["algorithm"]: row["time_ms"] for row in rows("autotune plan explain p.json conv1 --db t.db")}
    rows("autotune plan pin p.json conv1 --algorithm winograd --db t.db -o q.json")
    database = autotune.Database("t.db")
    assert {
        explained["winograd"],
        Plan.load("q.json").layers[1].time_ms,
        database.best(str(layer.shape))[0]["steady_time_ms"],
        database.sql("SELECT min(steady_time_ms) AS ms FROM winners")[0]["ms"],
        min(trial.time_ms for trial in timed(evidence_for(plan, "t.db").trials)),
    } == {best_ms}


def test_explain_a_fused_layer():
    plan = separable(fused=True)
    found = {row["algorithm"]: row for row in rows("autotune plan explain p.json 1 --db t.db")[::-1]}
    assert found["direct"]["shape"] == " | ".join(str(layer.shape) for layer in plan.layers)
    assert (found["winograd"]["outcome"], found["winograd"]["reason"]) == ("not applicable", "it has groups")
    assert found["gemm"]["outcome"] == "not measured"
    assert "it has groups" in refusal("autotune plan pin p.json 1 --algorithm winograd")


def test_a_pin_takes_the_quickest_row_that_agrees(plan):
    store(
        plan, 0, *(("winograd", ms, {"m": m, "block": b}) for ms, m, b in ((1, "4x4", 4), (2, "2x2", 6), (3, "2x2", 8)))
    )
    rows("autotune plan pin p.json conv1 --algorithm winograd --params m=2x2 --db t.db -o q.json")
    before, layer, after = Plan.load("q.json").layers
    assert (layer.params, layer.time_ms, layer.pinned) == ({"m": "2x2", "block": 6}, 2, True)
    assert (before, after, Plan.load("p.json")) == (plan.layers[0], plan.layers[2], plan)
    rows("autotune plan unpin q.json conv1")
    assert Plan.load("q.json").layers[1] == replace(layer, pinned=False)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--algorithm fft", "no algorithm 'fft'"),
        ("--params m=2x2", "no knob 'm'"),
        ("--params tile=99x99", "tile"),
        ("--params tile", "KNOB=VALUE"),
        ("--threads 0", "threads"),
        ("--threads 3", "2 usable cores"),
        ("--db t.db -o t.db", "would overwrite"),
    ],
)
def test_a_bad_pin_changes_nothing(plan, options, cause):
    assert cause in refusal(f"autotune plan pin p.json 1 {options}")
    assert Plan.load("p.json") == plan


@pytest.mark.parametrize(
    "options", ["", "--budget 0", "--algorithms direct --batch-size 2", "--objective edp", "--max-latency 1000"]
)
def test_retuning_keeps_a_pin_even_outside_its_space(plan, options):
    rows("autotune plan pin p.json conv1 --algorithm im2col --params rows=48 --db t.db")
    wanted = Plan.load("p.json").layers[1].config
    assert command(f"{TUNE} {options}").status == 0
    tuned = Plan.load("p.json")
    assert [layer.pinned for layer in tuned.layers] == [False, True, False]
    assert tuned.layers[1].config == wanted
    assert all(layer.config != wanted for layer in tuned.layers[::2])


@pytest.mark.parametrize(("options", "groups"), [("", [0, 0]), ("--algorithm gemm", [None, None])])
def test_a_pin_keeps_a_group_whole_or_apart(monkeypatch, options, groups):
    monkeypatch.setattr("autotune.plan.matching.PlanMatcher.fuses", lambda *_: bool(options))
    separable(fused=True)
    rows(f"autotune plan pin p.json 2 --db t.db {options}")
    assert command(TUNE).status == 0
    layers = Plan.load("p.json").layers
    assert [layer.group for layer in layers] == groups
    assert [layer.pinned for layer in layers] == [not options, True]


def test_a_pin_that_is_wrong_or_has_no_layer_is_reported(plan, monkeypatch):
    pinned = replace(plan, layers=(replace(plan.layers[0], name="gone", pinned=True), *plan.layers[1:]))
    with pytest.warns(AutotuneWarning, match="pin on layer 'gone' is dropped"):
        autotune.tune("m.onnx", budget=0, db="t.db", existing=pinned)
    rows("autotune plan pin p.json conv0")
    monkeypatch.setattr(Fixture, "fault", lambda *_: "it is wrong")
    assert "the pinned direct" in command(TUNE).err


def test_best_of_keeps_a_pin():
    rows("autotune plan pin p.json conv0 --algorithm im2col --db t.db")
    session = Session("m.onnx", "p.json", best_of=True)
    while not session.settled:
        session.run(None, {"x": image(1, 16, 12, 12)})
    assert (session.plan.layers[0].algorithm, session.plan.layers[0].pinned) == ("im2col", True)


def test_check_tells_a_layers_own_error_from_what_it_inherits(plan):
    layers = plan.layers[0], replace(plan.layers[1], algorithm="winograd", params={"m": "6x6"}), plan.layers[2]
    replace(plan, layers=layers).save("p.json")
    np.save("x.npy", samples := image(3, 16, 12, 12))
    first, second, third, output = rows("autotune plan check m.onnx p.json --inputs x.npy")
    assert first["error"] == first["own_error"] == third["own_error"] == 0
    assert 0 < second["own_error"] == second["error"] < 1e-4
    ours, plain = (
        np.concatenate([session.run(None, {"x": sample[None]})[0] for sample in samples])
        for session in (Session(MODEL, "p.json"), Session(MODEL, plan))
    )
    assert third["error"] == output["error"] == pytest.approx(error(ours, plain), rel=0.01)
    strict = command("autotune plan check m.onnx p.json --inputs x.npy --tolerance 0")
    assert (strict.status, "Layer 'conv1' adds the most" in strict.out) == (1, True)


def test_check_sees_fused_layers_and_pools(plan):
    separable(fused=True)
    assert [row["shape"].count("|") for row in rows("autotune plan check m.onnx p.json")[:-1]] == [1]
    net = Net()
    onnx.save(
        net.model(net.MaxPool(net.conv(net.input(1, 16, 8, 8), 16, 16), kernel_shape=[2, 2], strides=[2, 2])), "m.onnx"
    )
    plan = autotune.tune("m.onnx", threads=1, budget=0, db="t.db")
    Path("p.json").unlink()
    replace(plan, layers=(replace(plan.layers[0], algorithm="winograd", params={"m": "4x4"}),)).save("p.json")
    layer, output = rows("autotune plan check m.onnx p.json")
    assert 0 < layer["error"] == output["error"] < 1e-5


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros((2, 3, 12, 12)), "has shape"),
        (np.zeros((0, 16, 12, 12)), "no samples"),
        (np.zeros((1, 16, 12, 12), int), "has type"),
        (np.array([{}]), "pickled"),
    ],
)
def test_check_refuses_bad_inputs(array, cause):
    np.save("x.npy", array)
    assert cause in refusal("autotune plan check m.onnx p.json --inputs x.npy")


def test_a_folder_serves_each_cpu_its_own_plan(plan, monkeypatch):
    other = replace(plan, machine=replace(plan.machine, cpu="Another CPU"))
    other.save("plans/")
    with pytest.warns(AutotuneWarning, match="no plan for this CPU"):
        assert Session("m.onnx", "plans").plan is None
    assert "no plan for this CPU" in refusal("autotune plan show plans")
    for _ in range(2):
        assert command("tune-network m.onnx -o plans --db t.db --budget 0 --algorithms gemm").status == 0
    assert len(list(Path("plans").iterdir())) == 2
    session, feed = Session(MODEL, "plans"), {"x": image(1, 16, 12, 12)}
    assert error(session.run(None, feed)[0], expected(MODEL, feed)) < 1e-5
    assert {config.algorithm for config in configs_in_use(session)} == {"gemm"}
    monkeypatch.setattr("autotune.system.backends.SYSTEM.cpu_name", lambda: "Another CPU")
    assert Session("m.onnx", "plans").plan == other


def test_the_nearest_machine_and_the_right_model_win(plan):
    for count, model in (1, "m.onnx"), (8, "m.onnx"), (2, "other.onnx"):
        replace(plan, machine=replace(plan.machine, cores=count), threads=count, model=model, digest=None).save(
            "plans/"
        )
    Path("plans/notes.json").write_text("[]")
    assert Session("m.onnx", "plans").plan.machine.cores == 1
    with pytest.raises(AutotuneError, match="several models"):
        Session(MODEL, "plans")
    Path("plans/new.plan.json").write_text('{"format_version": 99}')
    with pytest.warns(AutotuneWarning, match="upgrade"):
        Session("m.onnx", "plans")
    Path("empty").mkdir()
    with pytest.raises(AutotuneError, match="holds no plan"):
        Session(MODEL, "empty")


def test_a_folder_keeps_models_with_like_names_apart_and_hands_pins_on(plan):
    pinned = replace(plan, layers=(replace(plan.layers[0], algorithm="gemm", pinned=True), *plan.layers[1:]))
    assert not autotune.tune("m.onnx", budget=0, db="t.db", existing="plans/").layers[0].pinned
    for model in "m.csv", "m.onnx":
        replace(pinned, model=model, machine=replace(plan.machine, cores=7)).save("plans/")
    assert command("tune-network m.onnx -o plans --db t.db --budget 0").status == 0
    assert (len(list(Path("plans").iterdir())), Session("m.onnx", "plans").plan.layers[0].algorithm) == (3, "gemm")
    onnx.save(MODEL, "other.onnx")
    assert not autotune.tune("other.onnx", budget=0, db="t.db", existing="plans").layers[0].pinned
    assert "would overwrite" in refusal("autotune profile m.onnx --plan plans --trace", next(Path("plans").iterdir()))


def test_a_pin_by_number_holds_at_every_size():
    Path("p.json").unlink()
    onnx.save(chain((1, 16, "h", "w"), ((16, 3), (16, 3))), "m.onnx")
    autotune.tune("m.onnx", budget=0, db="t.db", input_shape=[(1, 16, 8, 8), (1, 16, 12, 12)]).save("p.json")
    rows("autotune plan pin p.json 4 --algorithm im2col --db t.db")
    assert [layer.pinned for layer in Plan.load("p.json").layers] == [False, True, False, True]
    assert len(rows("autotune plan check m.onnx p.json")) == 6
    session = Session("m.onnx", "p.json")
    with pytest.warns(AutotuneWarning, match="another size"):
        session.run(None, {"x": image(1, 16, 20, 20)})
    assert [config.algorithm == "im2col" for config in configs_in_use(session)] == [False, True]


def test_a_pin_in_a_list_stays_with_its_shape():
    Path("list.csv").write_text("in_channels,out_channels,in_size,kernel\n8,16,12,3\n8,16,24,3")
    rows("tune-network list.csv --budget 0 --db t.db")
    rows("autotune plan pin list.plan.json 2 --db t.db")
    Path("list.csv").write_text("in_channels,out_channels,in_size,kernel\n8,16,48,3\n8,16,12,3\n8,16,24,3")
    rows("tune-network list.csv --budget 0 --db t.db")
    assert [layer.shape.in_height for layer in Plan.load("list.plan.json").layers if layer.pinned] == [24]


def test_a_damaged_plan_with_pins_is_not_replaced():
    rows("autotune plan pin p.json 1")
    Path("p.json").write_text(text := Path("p.json").read_text().replace("true", "yes"))
    assert "It has pins" in refusal(TUNE)
    assert Path("p.json").read_text() == text
