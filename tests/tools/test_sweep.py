import json
from dataclasses import replace

import onnx
import pytest
from click.testing import CliRunner
from made_up_rows import edit
from simulated import ThreadMeter, cpufreq, limits
from small_models import chain, configs_in_use, error, expected, image

from autotune import AutotuneError, AutotuneWarning, Plan, Session
from autotune.cli.output.sweep import pareto_front, sweep_table
from autotune.cli.sweep import sweep as command
from autotune.energy import meters
from autotune.store.reader import query
from autotune.store.sweeps import SweepPoint, SweepResult, SweepRow
from autotune.system import cores
from autotune.system.backends import SYSTEM
from autotune.tuning.measure.network_runner import NetworkRunner

MODEL = chain(("batch", 8, 12, 12), ((16, 3), (8, 1)))
FLOPS = 2 * 144 * (16 * 8 * 9 + 8 * 16)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, sysfs):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cores, "usable_cores", lambda: 2)
    monkeypatch.setattr(cores, "default_threads", lambda: 2)
    onnx.save(MODEL, "m.onnx")


def sweep(line):
    arguments = ["--db", "tuning.db", "--budget", "0", "--format", "json", *line.split()]
    shown = CliRunner().invoke(command, arguments, catch_exceptions=False).stdout
    return shown if "--save" in line else json.loads(shown)


def test_every_algorithm_thread_count_and_batch_gets_a_row():
    rows = sweep("m.onnx --batch-sizes 1,3")
    names = "im2col", "gemm", "direct", "winograd", "best-of"
    assert [(row["batch"], row["threads"], row["algorithm"]) for row in rows] == [
        (batch, threads, name) for batch in (1, 3) for threads in (1, 2) for name in names
    ]
    for row in rows:
        assert (row["gemm_layers"], row["energy_source"]) == (row["algorithm"] == "winograd", "estimated")
        assert row["samples_per_s"] == pytest.approx(1e3 * row["batch"] / row["time_ms"], 2e-3)
        assert row["joules_per_sample"] == pytest.approx(row["watts"] / row["samples_per_s"], 2e-3)
        assert row["gflops_per_watt"] == pytest.approx(FLOPS / 1e9 / row["joules_per_sample"], 2e-3)
    assert max(rows, key=lambda row: row["samples_per_s"])["pareto"]
    columns, stored = query("tuning.db", "SELECT row, samples_per_s, joules_per_sample, gflops_per_watt FROM sweeps")
    assert [pytest.approx(each, 1e-3) for each in stored] == [tuple(row[name] for name in columns) for row in rows]


def test_any_row_can_be_saved_as_a_plan():
    [row] = sweep("m.onnx --algorithms winograd --threads 1 --batch-sizes 2 --budget 3000")
    assert "is in p.json" in sweep(f"--save {row['row']} -o p.json")
    session, feed = Session(MODEL, "p.json"), {"x": image(2, 8, 12, 12)}
    assert error(session.run(None, feed)[0], expected(MODEL, feed)) < 1e-5
    assert [config.algorithm for config in configs_in_use(session)] == ["winograd", "gemm"]
    assert Plan.load("p.json").sizes[0].time_ms == row["time_ms"]


@pytest.mark.filterwarnings("ignore:there is no meter, and the estimate knows nothing of the clock")
def test_a_sweep_that_is_cut_short_resumes_and_puts_the_clock_back(sysfs, monkeypatch):
    policy, race, held = cpufreq(sysfs, SYSTEM.allowed_cpus()), NetworkRunner.race, []

    def cut_short(*arguments):
        held.append(limits(policy))
        if len(held) == 2:
            raise KeyboardInterrupt
        return race(*arguments)

    monkeypatch.setattr(NetworkRunner, "race", cut_short)
    line = "m.onnx --threads 1 --algorithms direct --frequencies min,1190"
    assert CliRunner().invoke(command, ["--db", "tuning.db", "--budget", "0", *line.split()]).exit_code
    assert limits(policy) == [400000, 2000000]
    first, second = sweep(line), sweep(line)
    assert held == [[400000] * 2, *[[1190400] * 2] * 2]
    assert [(row["row"], row["frequency_mhz"]) for row in first] == [(1, 400), (2, 1190)]
    assert first == second
    assert [row["row"] for row in sweep(line + " --again")] == [3, 4]
    assert limits(policy) == [400000, 2000000]


def test_the_clock_is_left_alone_unless_asked(sysfs):
    policy = cpufreq(sysfs, SYSTEM.allowed_cpus())
    before = {path: path.stat().st_mtime_ns for path in policy.iterdir()}
    assert sweep("m.onnx --threads 1 --algorithms direct")[0]["frequency_mhz"] is None
    assert {path: path.stat().st_mtime_ns for path in policy.iterdir()} == before


def test_another_network_or_a_new_meter_is_measured_anew(monkeypatch):
    line = "m.onnx --threads 1 --algorithms direct"
    assert [(row["row"], row["watts"]) for row in sweep(line) + sweep(line + " --core-watts 1")] == [(1, 10), (1, 6)]
    onnx.save(chain(), "m.onnx")
    assert sweep(line)[0]["row"] == 2
    monkeypatch.setitem(meters.LOCAL, "rapl", lambda rails: ThreadMeter(0.002))
    assert [(row["row"], row["watts"], row["energy_source"]) for row in sweep(line)] == [(3, 2, "rapl")]
    assert sweep(line + " --budget 3000")[0]["row"] == 4


def test_untuned_rows_say_so_and_the_next_sweep_goes_on_with_them():
    line = "m.onnx --threads 1 --algorithms direct"
    assert [(row["row"], row["caveat"]) for row in sweep(line) + sweep(line)] == [(1, "2 shapes untuned")] * 2
    line += " --budget 0.001"
    with pytest.warns(AutotuneWarning, match="1 of the 2 shapes still untuned"):
        assert sweep(line)[0]["caveat"] == "1 shape untuned"
    assert [(row["row"], row["caveat"]) for row in sweep(line) + sweep(line)] == [(3, None)] * 2


def test_rows_that_were_or_may_have_been_disturbed_are_measured_again(monkeypatch):
    line = "m.onnx --threads 1 --algorithms direct"
    with monkeypatch.context() as patch, pytest.warns(AutotuneWarning, match="too busy"):
        patch.setattr("autotune.tuning.measure.load_monitor.LoadMonitor.share", lambda _: 0.3)
        [row] = sweep(line)
    assert (row["caveat"], row["pareto"]) == ("disturbed, 2 shapes untuned", None)
    assert sweep(line)[0]["row"] == 2
    edit("tuning.db", "UPDATE _sweep SET untuned_shapes = NULL, is_disturbed = NULL")  # as an earlier format has them
    assert sweep(line)[0]["row"] == 3


def test_the_pareto_front():
    points = [(10, 5), (8, 3), (8, 4), (7, 3), (10, 5), None, (1, 1)]
    assert pareto_front(points) == [True, True, False, False, True, None, True]


def test_estimated_rows_stay_off_a_metered_front():
    metered = SweepResult(0, 10**9, 20.0, 1, 10.0, "rapl", "", None, None, "")
    results = metered, replace(metered, time_ms=1.0, energy_source="estimated")
    rows = [SweepRow(1, 0, SweepPoint("m", "", "", 1, 1, "direct"), result) for result in results]
    assert [row["pareto"] for row in json.loads(sweep_table(rows, "json"))] == [True, None]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("absent.onnx", "absent.onnx"),
        ("layers.txt", "no whole network"),
        ("m.onnx --algorithms fft", "no algorithm 'fft'"),
        ("m.onnx --threads 1,0", "--threads must be"),
        ("m.onnx --threads 3", "3 threads cannot be timed"),
        ("m.onnx --batch-sizes two", "--batch-sizes must be"),
        ("fixed.onnx --batch-sizes 1,2", "batch size is fixed"),
        ("m.onnx --input-shape 1,8,12,12 --input-shape 2,8,12,12", "one --input-shape at a time"),
        ("m.onnx --frequencies 800", "no cpufreq policy"),
        ("m.onnx --budget -1", "budget must be"),
        ("m.onnx --meter jetson", "no INA3221"),
        ("m.onnx -o p.json", "go together"),
        ("--save 1 -o p.json", "does not exist"),
    ],
)
def test_bad_input_measures_nothing(line, cause, tmp_path):
    onnx.save(chain(), "fixed.onnx")
    (tmp_path / "layers.txt").write_text("mb1ic8ih8oc16kh3ph1\n")
    with pytest.raises(AutotuneError, match=cause):
        sweep(line)
    assert not (tmp_path / "tuning.db").exists()
