"""The study: equal effort, honest intervals, and its figure. Where outcomes matter, the timings are made up."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from commands import command
from small_models import chain

import autotune
from autotune.core.problem import Config, SizedProblem
from autotune.core.trial import ESTIMATED, Trial
from autotune.errors import AutotuneError
from autotune.tools.study.cells import Estimate, StudyCell, outcomes
from autotune.tuning.measure.layer_runner import LayerRunner
from autotune.tuning.measure.network_runner import NetworkRunner
from autotune.tuning.measure.trials import disturbed_trial

MODEL = chain(layers=((16, 3), (16, 3), (16, 3), (8, 1)))
SMALL = {"threads": 1, "candidates": 2, "repeats": 3, "db": "rows.db"}


@pytest.fixture(autouse=True)
def in_a_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def cell(times_ms):
    trial = Trial(SizedProblem.parse("1x8x8x8->8 k1x1"), Config("direct", (), 1), 1, "ok")
    return StudyCell(1, trial.config, [replace(trial, time_ms=float(time_ms)) for time_ms in times_ms])


def test_every_algorithm_gets_equal_effort_and_the_network_runs_under_each():
    rows = autotune.study(MODEL, **SMALL)
    layers, network = rows[:16], rows[16:]
    assert [row["layer"] for row in layers[::4]] == ["conv0", "conv1", "conv2", "conv3"]
    timed = [row for row in layers if row["outcome"] != "not applicable"]
    assert {(row["candidates"], row["repeats"], row["energy_source"]) for row in timed} == {(2, 3, ESTIMATED)}
    assert all(row["reason"] for row in layers if row not in timed)
    assert [row["algorithm"] for row in network] == ["im2col", "gemm", "direct", "winograd", "best-of"]
    for row in *timed, *network:
        assert row["time_low"] <= row["time_ms"] <= row["time_high"]
        assert row["energy_low"] <= row["energy_mj"] <= row["energy_high"]
    [stored] = autotune.Database("rows.db").sql("SELECT count(*) AS trials FROM measurements WHERE status = 'ok'")
    assert stored["trials"] == (2 + 3) * len({(row["shape"], row["algorithm"]) for row in timed})


def test_a_space_may_be_a_dict_and_a_meter_a_function():
    space = {"direct": {"tile": "4x1", "block": (12, 24)}}
    rows = autotune.study(
        chain(layers=((16, 3),)), algorithms="direct", space=space, meter=iter(range(1, 10**6)).__next__, **SMALL
    )
    assert '"tile": "4x1"' in rows[0]["params"]
    assert {row["energy_source"] for row in rows} == {"function"}


@pytest.mark.parametrize(("suffix", "start"), [("svg", b"<?xml"), ("pdf", b"%PDF"), ("PNG", b"\x89PNG")])
def test_the_command_says_how_long_it_will_take_and_draws(suffix, start, tmp_path):
    onnx.save(chain(layers=((16, 3),)), "model.onnx")
    line = f"autotune study model.onnx -o a.{suffix} --threads 1 --candidates 1 --repeats 3 --algorithms direct,gemm"
    for _ in range(2):  # it replaces a figure of its own
        ended = command(line, "--db", "rows.db")
        assert ended.status == 0, ended.err
    assert ended.err.startswith("The study will take an estimated 1 min")
    assert "of 1 layers are decided" in ended.out
    assert (tmp_path / f"a.{suffix}").read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"figure": "a.jpg"}, "must end with .svg, .pdf or .png"),
        ({"figure": "mine.svg"}, "would overwrite"),
        ({"repeats": 2}, "at least 3"),
        ({"candidates": 1.5}, "a whole number"),
        ({"space": {"direct": {"tile": ["huge"]}}}, "the search space: direct's tile"),
        ({"meter": lambda: "many"}, "the function meter gave no watts"),
    ],
)
def test_bad_requests_are_refused(options, message, tmp_path):
    (tmp_path / "mine.svg").write_text('<?xml version="1.0"?><svg/>')
    with pytest.raises(AutotuneError, match=message):
        autotune.study(MODEL, **SMALL | options)


def test_a_busy_machine_ends_it(monkeypatch):
    def disturbed(_, batches, *__):
        return [[(each, disturbed_trial(each)) for each in batch.candidates] for batch in batches]

    monkeypatch.setattr(LayerRunner, "measure", disturbed)
    with pytest.raises(AutotuneError, match="too busy for a study"):
        autotune.study(MODEL, **SMALL)


@pytest.mark.parametrize(("lead", "fewest", "most"), [(1, 0, 2), (1.02, 0, 12), (1.12, 190, 200)])
def test_noise_seldom_decides_a_layer_and_a_real_lead_nearly_always_does(lead, fewest, most):
    random, wins = np.random.default_rng(0), 0
    for _ in range(200):
        drift = random.uniform(1, 1.3, 9)
        times = {name: base * drift * random.lognormal(0, 0.03, 9) for name, base in (("a", 1), ("b", lead), ("c", 2))}
        judged = outcomes({name: cell(each) for name, each in times.items()})
        assert judged["c"] == "lost"
        wins += "won" in judged.values()
    assert fewest <= wins <= most


def test_intervals_cover_the_true_time():
    found = map(Estimate.of, 5 * np.random.default_rng(0).lognormal(0, 0.1, (400, 4)))
    assert 370 <= sum(low <= 5 <= high for _, low, high in found) <= 392


def test_a_rival_that_could_not_be_timed_leaves_the_layer_undecided():
    assert outcomes({"a": cell([1, 1, 1]), "b": cell([2, 2, 2]), "c": StudyCell()}) == {"a": "tied", "b": "lost"}


def test_the_layers_rows_outlive_a_network_that_fails(monkeypatch):
    def fail(*_):
        raise AutotuneError("it needs real inputs")

    monkeypatch.setattr(NetworkRunner, "build", fail)
    with pytest.warns(UserWarning, match="whole network is left out"):
        rows = autotune.study(MODEL, algorithms="direct", **SMALL)
    assert [row["outcome"] for row in rows] == ["won"] * 4
