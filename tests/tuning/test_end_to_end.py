"""Choosing inside the network, on a runner whose times are made up."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from made_up_timings import problem

from autotune.cli.output.tuning import verdict_line
from autotune.compiler.op_info import OpInfo
from autotune.core.objective import OBJECTIVES
from autotune.core.problem import Config
from autotune.core.trial import Reading
from autotune.energy.estimate import PowerEstimate
from autotune.errors import AutotuneError
from autotune.tuning.measure.paired import Margin
from autotune.tuning.measure.timing import Timing
from autotune.tuning.select.end_to_end import NetworkComparison
from autotune.tuning.workload import Section

SECTION = Section([(name, problem(f"1x8x8x8->{width} k1x1")) for name, width in (("a", 8), ("b", 16))])
WATTS = PowerEstimate().watts


def assignment(*times_ms, threads=1):
    """Each layer takes as long as its configuration says."""
    return {(index,): Config("direct", (("ms", ms),), threads) for index, ms in enumerate(times_ms)}


class MadeUpRunner:
    """The machine drifts widely from round to round, and each time has a noise of 3%."""

    random = np.random.default_rng(0)

    def build(self, assignment):
        pass

    keep, reading_seconds, thread_counts = build, 0, (1, 2)

    def meter(self, timings, *_):
        return timings

    def turn_seconds(self, seconds):
        return seconds

    def race(self, assignments, deadline, tick):
        drift, timings = np.exp(np.linspace(-0.3, 0.3, 60)[:, None]), {}
        for each in assignments:
            parts = [OpInfo("", "Conv", "native", 0, unit) for unit in each]
            times = drift * [config.params["ms"] for config in each.values()] * self.random.normal(1, 0.03, (60, 2))
            threads = [config.threads for config in each.values()]
            timings[tuple(each.items())] = Timing(
                each, parts, max(threads), times, WATTS(np.average(threads, 0, times.mean(axis=0)))
            )
        return list(timings.values())


class Selection:
    def __init__(self, finalists, forbidden, objective):
        self.finalists, self.forbidden, self.objective = finalists, forbidden, OBJECTIVES[objective]

    def assignment(self, section, place):
        return self.finalists[place % len(self.finalists)]

    def trade_offs(self, section, thread_counts):
        return [self.finalists[0], self.finalists[-1], self.finalists[0]]

    def fastest_on(self, section, threads):
        return self.finalists[0]

    def watts(self, section, entries):
        return {entry: [WATTS(config.threads) for _, config in entry] for entry in entries}

    def allows(self, section, choices):
        return all(config.params["ms"] not in self.forbidden for _, config in choices)


def compare(finalists, default, existing=None, objective="time", forbidden=(), limit_ms=math.inf, seed=0):
    runner = MadeUpRunner()
    runner.random = np.random.default_rng(seed)
    selection = Selection(finalists, forbidden, objective)
    comparison = NetworkComparison(SECTION, runner, selection, list, lambda: None, limit_ms)
    return comparison.run(runner.race([default], 0, None)[0], existing, math.inf)


def test_each_layer_takes_what_did_best_in_any_assignment():
    outcome = compare([assignment(100, 60), assignment(120, 50)], assignment(130, 65))
    assert outcome.winner.assignment == assignment(100, 50)
    assert outcome.over_default.low < 0.3 < outcome.over_default.high < 0.33
    assert verdict_line(outcome.verdict, "time").startswith("The gain is sure: this plan changes the time by -2")


def test_a_tie_keeps_the_default():
    outcome = compare([assignment(999, 500)], assignment(1000, 500))
    assert outcome.winner.assignment == assignment(1000, 500)
    assert outcome.verdict.margin.low < 0 < outcome.verdict.margin.high
    assert verdict_line(outcome.verdict, "time").startswith("The default stays, as no gain is sure")


def test_a_tie_keeps_the_layers_whose_gain_is_sure():
    outcome = compare([assignment(999, 4)], assignment(1000, 5))
    assert outcome.winner.assignment == assignment(1000, 4)
    assert (outcome.verdict.sure_layers, outcome.verdict.margin.is_win) == (1, False)
    assert outcome.verdict.layers_margin.low < 0.25 < outcome.verdict.layers_margin.high
    assert verdict_line(outcome.verdict, "time").startswith("The gain is sure in 1 layer, whose time changes by -")


def test_an_existing_plan_changes_only_where_it_is_clearly_beaten():
    assert compare(
        [assignment(999, 400)], assignment(1300, 600), assignment(1000, 500)
    ).winner.assignment == assignment(1000, 400)
    outcome = compare([assignment(999, 499)], assignment(1300, 600), assignment(1000, 500))
    assert (outcome.winner.assignment, outcome.verdict.baseline) == (assignment(1000, 500), "existing plan")


@pytest.mark.parametrize(("slowness", "fewest", "most"), [(1, 0, 5), (1.03, 95, 100)])
def test_noise_seldom_unseats_a_plan_and_a_real_gain_nearly_always_does(slowness, fewest, most):
    """The rivals differ from each other in name only. A 95% interval allows 2.5 false wins in 100."""
    rivals = [assignment(100 + 1e-6 * number, 50 + 1e-6 * number) for number in range(1, 6)]
    existing = assignment(100 * slowness, 50 * slowness)
    winners = [compare(rivals, assignment(130, 65), existing, seed=seed).winner for seed in range(100)]
    assert fewest <= sum(winner.assignment != existing for winner in winners) <= most


def test_the_default_can_beat_both_the_search_and_an_existing_plan():
    assert compare([assignment(120, 60)], assignment(100, 50), assignment(110, 70)).winner.assignment == assignment(
        100, 50
    )


def test_what_is_not_allowed_is_timed_but_never_taken():
    outcome = compare(
        [assignment(120, 60), assignment(121, 61)], assignment(100, 50), assignment(101, 51), forbidden=(100, 50, 101)
    )
    assert outcome.winner.total_ms > outcome.default.total_ms
    assert outcome.verdict is None


@pytest.mark.parametrize(("objective", "threads"), [("time", 2), ("energy", 1)])
def test_the_race_is_by_the_objective(objective, threads):
    outcome = compare([assignment(100, 50)], assignment(150, 75), assignment(80, 40, threads=2), objective)
    assert outcome.winner.threads == threads


@pytest.mark.parametrize(("limit_ms", "threads"), [(160, [1, 1]), (145, [1, 2]), (135, [2, 1]), (123, [2, 2])])
def test_a_deadline_buys_only_the_time_that_it_needs(limit_ms, threads):
    frugal, fast = assignment(100, 50), assignment(80, 40, threads=2)
    winner = compare([frugal, fast], fast, objective="energy", limit_ms=limit_ms).winner
    assert [config.threads for config in winner.assignment.values()] == threads


def test_a_deadline_aims_again_if_the_machine_has_slowed(monkeypatch):
    race, paces = MadeUpRunner.race, iter([1, 1, 1.15, 1.15, 1.15])

    def slowing(self, *arguments):
        pace = next(paces)
        return [replace(timing, parts_ms=pace * timing.parts_ms) for timing in race(self, *arguments)]

    monkeypatch.setattr(MadeUpRunner, "race", slowing)
    fast = assignment(80, 40, threads=2)
    winner = compare([assignment(100, 50), fast], fast, objective="energy", limit_ms=158).winner
    assert [config.threads for config in winner.assignment.values()] == [2, 1]


def test_a_deadline_that_nothing_meets_names_the_fastest_time():
    with pytest.raises(AutotuneError, match=r"the fastest achievable takes 1(19|20|21)\.?\d* ms"):
        compare(
            [assignment(100, 50), assignment(80, 40, threads=2)], assignment(90, 45), objective="energy", limit_ms=100
        )


@pytest.mark.parametrize("readings", [1, 5, 6])
@pytest.mark.parametrize(("errors", "watts", "wins"), [([0.97, 1.03], 20, False), ([1], 10, True)])
def test_readings_show_a_large_gain_however_few_and_never_one_that_is_their_error(
    monkeypatch, readings, errors, watts, wins
):
    default, finalist = assignment(100, 60), assignment(100, 60.01)

    def meter(runner, timings, *_):
        powers = {True: [20], False: [watts * error for error in errors]}
        series = (itertools.cycle(powers[timing.assignment == default]) for timing in timings)
        return [
            replace(timing, readings=[Reading("rapl", "package-0", next(each), 2, 0.1) for _ in range(readings)])
            for timing, each in zip(timings, series, strict=True)
        ]

    monkeypatch.setattr(MadeUpRunner, "meter", meter)
    outcome = compare([finalist], default, objective="energy")
    assert (outcome.winner.assignment != default) == outcome.over_default.is_win == wins


def test_the_interval_holds_the_true_margin_19_times_in_20():
    random = np.random.default_rng(0)
    margins = [
        Margin.of(math.log(1.1) + 0.05 * random.standard_cauchy(25).clip(-50, 50), np.zeros(25)) for _ in range(1000)
    ]
    assert 0.93 < np.mean([margin.low < 0.1 < margin.high for margin in margins]) < 0.98


@pytest.mark.parametrize(
    ("ratios", "wins"),
    [([1.02] * 30, True), ([1.002] * 30, False), ([1.31] * 5, False), ([1.2] * 6, True), ([0.9, 1.2] * 15, False)],
)
def test_a_win_is_clear_of_the_noise(ratios, wins):
    margin = Margin.of(np.log(ratios), np.zeros(len(ratios)))
    assert margin.is_win == margin.reversed().is_loss == wins
