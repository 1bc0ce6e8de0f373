"""The division of the time budget, on a clock that stands at 0."""

import math

import pytest

from autotune.tuning import budget
from autotune.tuning.budget import Deadlines, NetworkCosts


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    monkeypatch.setattr("time.perf_counter", lambda: 0.0)


@pytest.mark.parametrize(
    ("end", "run_seconds", "search_end"),
    [(100, 0.01, 84), (100, 1, 67), (20, 1, 5.3), (100, 0, 100), (math.inf, 1, math.inf)],
    ids=["what it wants", "its largest share", "the least that it needs", "no network", "no limit"],
)
def test_the_search_leaves_time_to_compare_networks(end, run_seconds, search_end):
    deadlines = Deadlines.divide(0, end, NetworkCosts(1, run_seconds, 0), 0)
    assert (deadlines.search, deadlines.comparisons) == pytest.approx((search_end, end))


def test_comparisons_share_what_is_left_and_end_even_with_no_limit():
    costs = NetworkCosts(1, 0.01, 0)
    assert Deadlines.divide(0, 30, costs, 0).next_comparison(3) == 10
    assert Deadlines.divide(0, math.inf, costs, 0).next_comparison(3) == 33


def test_a_slow_meter_gets_a_bounded_share_and_no_meter_gets_nothing():
    assert Deadlines.divide(0, 100, NetworkCosts(0, 0, 0), 1000).comparisons == 90
    assert budget.layer_timing_deadline(100, 1000, energy_decides=True) == 40
    assert budget.layer_timing_deadline(100, 1000, energy_decides=False) == 85
    assert budget.layer_timing_deadline(100, budget.layer_readings_seconds(50, 0), energy_decides=True) == 100
