import csv
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import commands
import onnx
import pytest
from onnx import helper
from processes import command_lines_in, wait_until
from small_models import chain, model_of

from autotune import AutotuneError, Plan
from autotune.store.reader import query

# One candidate a shape, so that the search ends long before the budget does.
QUICK = "--algorithms", "direct", "--space", "one.toml", "--threads", "1", "--budget", "3000"
COLUMNS = (
    "layer,shape,algorithm,threads,time_ms,time_source,gflops,energy_mj,energy_source,runner_up,margin_percent,group"
)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(chain(), "m.onnx")
    onnx.save(chain(("batch", 8, "height", "width")), "free.onnx")
    onnx.save(model_of([helper.make_node("Frobnicate", ["x"], ["y"], "odd")], (1, 8)), "odd.onnx")
    Path("cut.onnx").write_bytes(Path("m.onnx").read_bytes()[:-500])
    Path("empty.onnx").touch()
    Path("one.toml").write_text(
        'direct = {tile = "4x2", block = 4, panels = 0, split = "pixels", pixels = 4, rows = 1, padding = "read"}'
    )
    Path("loop").symlink_to("loop")


def command(*arguments):
    return commands.command("tune-network --db tuning.db", *arguments)


def test_the_table_and_a_second_run():
    status, out, err = command("m.onnx", *QUICK)
    assert status == 0
    assert err.startswith("tuning, ")
    header, _, *rows, _, network, summary, next_step = out.splitlines()
    assert header.split() == COLUMNS.split(",")
    assert [row.split()[0] for row in rows] == [layer.name for layer in Plan.load("m.plan.json").layers]
    assert all("estimated" in line for line in (*rows, network))
    assert "untuned default" in network
    assert summary == "Measured 3 candidates, and reused 0. Nothing was left to gain. The plan is in m.plan.json"
    assert next_step == "Next: autotune bench m.onnx --plan m.plan.json"
    before, again = Path("m.plan.json").read_text(), command("m.onnx", *QUICK)[1]
    assert "Measured 0 candidates, and reused 3." in again
    assert "Nothing was gained: no layer has a clearly better choice than the existing plan's" in again
    assert Path("m.plan.json").read_text() == before


def test_a_budget_of_zero_marks_its_layers():
    rows = json.loads(command("m.onnx", "--budget", "0", "--format", "json")[1])
    assert [row["time_source"] for row in rows] == ["predicted"] * 4
    assert Path("m.plan.json").read_text().count('"predicted"') == 4


def test_a_damaged_plan_is_replaced_and_a_newer_one_is_left():
    Path("m.plan.json").write_text(damaged := '{"format_version": 1, "machine": {"microarchitecture": ')
    status, _, err = command("m.onnx", "--budget", "0")
    assert (status, len(Plan.load("m.plan.json").layers)) == (0, 4)
    assert "is damaged" in err and Path("replaced-plans/damaged.plan.json").read_text() == damaged
    Path("m.plan.json").write_text(newer := '{"format_version": 99}')
    status, _, err = command("m.onnx", "--budget", "0")
    assert (status, Path("m.plan.json").read_text()) == (2, newer)
    assert "upgrade" in err


@pytest.mark.parametrize(
    ("format", "parse"), [("json", json.loads), ("csv", lambda text: list(csv.DictReader(text.splitlines())))]
)
def test_formats_for_programs_print_only_the_layers(format, parse):
    _, out, err = command("m.onnx", *QUICK, "--format", format)
    rows = parse(out)
    assert [",".join(row) for row in rows] == [COLUMNS] * 4
    assert all(float(row["energy_mj"]) > 0 and row["energy_source"] == "estimated" for row in rows)
    assert "mJ (estimated)" in err


def test_a_note_during_tuning_has_its_own_line():
    status, _, err = command("m.onnx", "--budget", "0.001")
    assert status == 0
    assert any(line.startswith("note: the budget ran out") for line in err.splitlines())


def test_several_input_shapes():
    shapes = "--input-shape", "x=1,8,6,6", "--input-shape", "x=2x8x9x7"
    assert command("free.onnx", *shapes, "--budget", "0", "--objective", "edp", "-o", "p.json")[0] == 0
    plan = Plan.load("p.json")
    assert ([size.inputs["x"] for size in plan.sizes], plan.objective) == ([(1, 8, 6, 6), (2, 8, 9, 7)], "edp")


def test_a_shape_list():
    Path("layers.txt").write_text(
        'mb1ic8ih8oc16kh3ph1n"first"\nmb1ic8ih8oc16kh3ph1n"again"\nmb2ic16ih5oc16kh1n"last"\n'
    )
    status, out, _ = command("layers.txt", *QUICK)
    assert status == 0
    assert "Measured 2 candidates" in out
    assert "Whole network" not in out
    plan = Plan.load("layers.plan.json")
    assert [layer.name for layer in plan.layers if layer.time_ms] == ["first", "again", "last"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "Missing argument 'MODEL'"),
        ("absent.onnx", "absent.onnx"),
        ("resnet51", "resnet50"),
        ("loop", "loop"),
        ("cut.onnx", "truncated"),
        ("empty.onnx", "empty"),
        ("odd.onnx", "'odd' (Frobnicate)"),
        ("free.onnx", "--input-shape"),
        ("free.onnx --input-shape 1,8,big", "is not a shape"),
        ("free.onnx --input-shape 1,8,0,4", "at least 1"),
        ("free.onnx --input-shape 1,8,4,4 --input-shape x=1,8,5,5", "name it in all"),
        ("free.onnx --input-shape 1,8,4,4 --batch-size 2", "batch size is 2"),
        ("free.onnx --input-shape 1,8,100000,100000", "smaller"),
        ("m.onnx --input-shape 1,3,12,12", "the model takes (1, 8, 12, 12)"),
        ("m.onnx --batch-size 0", "batch size"),
        ("m.onnx --threads 0", "threads"),
        ("m.onnx --threads many", "--threads"),
        ("m.onnx --budget nan", "budget"),
        ("m.onnx --budget 0 --exhaustive", "budget of 0"),
        ("m.onnx --seed -3", "seed"),
        ("m.onnx --cost-model one.toml", "no .npz file"),
        ("m.onnx --space one.toml -o one.toml", "would overwrite"),
        ("m.onnx --algorithms direct,fft", "no algorithm 'fft'"),
        ("m.onnx --objective power", "--objective"),
        ("m.onnx --space absent.toml", "absent.toml"),
        ("m.onnx --weights absent.safetensors", "weights"),
        ("resnet18 --weights absent.safetensors", "absent.safetensors"),
        ("m.onnx -o absent/p.json", "absent/p.json"),
        ("m.onnx -o m.onnx/p.json", "m.onnx/p.json"),
        ("m.onnx -o m.onnx/plans/", "folder"),
        ("m.onnx -o ./m.onnx", "would overwrite"),
        ("m.onnx -o tuning.db", "would overwrite"),
        ("m.onnx -o free.onnx", "would overwrite"),
        ("m.onnx --db one.toml", "not a SQLite database"),
        ("m.onnx --db m.onnx/tuning.db", "cannot be opened"),
        ("m.onnx --db loop", "loop"),
        ("m.onnx --db .", "folder"),
    ],
)
def test_bad_input_gets_one_message_before_tuning_starts(monkeypatch, line, cause):
    monkeypatch.setattr("autotune.tuning.api.Tuner", lambda *_: pytest.fail("tuning started"))
    before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    status, out, err = command(*line.split())
    [message] = err.splitlines()
    assert (status, out) == (2, "")
    assert message.startswith("error: ")
    assert cause in message
    assert {path: path.read_bytes() for path in Path().iterdir() if path.is_file()} == before


def stored():
    with suppress(AutotuneError):
        return query("tuning.db", "SELECT count(*) FROM measurements")[1][0][0]
    return 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("moment", ["workers starting", "rows stored"])
def test_ctrl_c_keeps_the_rows_and_leaves_no_process(moment):
    # A shell starts its background jobs with Ctrl-C ignored.
    script = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from autotune.system import cores; cores.usable_cores = lambda: 2\n"
        "from autotune.tuning.measure.load_monitor import LoadMonitor; LoadMonitor.share = lambda _: 1\n"
        "from autotune.cli.main import tune_network; tune_network()"
    )
    arguments = [sys.executable, "-c", script, "m.onnx", "--db", "tuning.db", "--exhaustive"]
    with open("log", "w") as log:
        process = subprocess.Popen(arguments, stdout=log, stderr=log, start_new_session=True)
    try:
        if moment == "rows stored":
            wait_until(stored)
        else:
            wait_until(lambda: len(command_lines_in(process.pid)) > 1)
        rows = stored()
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(300) == 130
        wait_until(lambda: not command_lines_in(process.pid))
    finally:
        if command_lines_in(process.pid):
            os.killpg(process.pid, signal.SIGKILL)
    [message] = [line for line in Path("log").read_text().splitlines() if line and not line.startswith("tuning")]
    assert message.startswith("error: interrupted")
    assert stored() >= rows
    assert not Path("m.plan.json").exists()
