"""`db winners --by energy` never compares a reading with an estimate."""

import pytest

import autotune
from autotune.core.problem import Config, SizedProblem
from autotune.core.trial import ESTIMATED, Trial
from autotune.jit.host import Host
from autotune.kernels.registry import ALGORITHMS
from autotune.store import Store

PROBLEM = SizedProblem.parse("1x16x12x12->16 k3x3 p1")


def outcomes(path, *cells):
    """Each cell is an algorithm, a time, an energy and its source."""
    with Store(path) as store:
        store.add_network("net", [("conv", PROBLEM)])
        for block, (name, time_ms, energy_mj, source) in enumerate(cells):
            config, figures = Config.of(name, {"block": block}, 1), {"time_ms": time_ms, "energy_mj": energy_mj}
            trial = Trial(PROBLEM, config, ALGORITHMS[name].version, "ok", samples=9, energy_source=source, **figures)
            store.add(Host.detect().machine, trial)
    return {row["algorithm"]: row for row in autotune.Database(path).winners("net", by="energy")}


def test_the_most_frugal_candidate_wins_though_it_is_slower(tmp_path):
    cells = ("direct", 1, 20, "rapl"), ("direct", 3, 10, "rapl"), ("winograd", 0.5, 15, "rapl"), ("gemm", 2, 40, "rapl")
    rows = outcomes(tmp_path / "rows.db", *cells)
    assert [row["outcome"] for row in rows.values()] == ["won", "lost", "lost", "not measured"]
    assert [rows["direct"][key] for key in ("steady_time_ms", "rival", "margin")] == [3, "winograd", pytest.approx(0.5)]


def test_a_low_estimate_does_not_beat_a_reading(tmp_path):
    cells = (
        ("direct", 1, 20, "rapl"),
        ("winograd", 1, 20.2, "rapl"),
        ("gemm", 1, 1, ESTIMATED),
        ("direct", 1, 2, ESTIMATED),
    )
    rows = outcomes(tmp_path / "rows.db", *cells)
    assert [rows[name]["outcome"] for name in ("direct", "winograd", "gemm")] == ["tied", "tied", "not measured"]
    assert (rows["direct"]["energy_mj"], rows["gemm"]["energy_mj"]) == (20, None)
    assert "another source" in rows["gemm"]["reason"]


def test_estimates_under_different_watts_are_brought_to_one(tmp_path):
    rows = outcomes(tmp_path / "rows.db", ("direct", 1, 30, ESTIMATED), ("winograd", 2, 20, ESTIMATED))
    assert (rows["direct"]["outcome"], rows["winograd"]["outcome"]) == ("won", "lost")
