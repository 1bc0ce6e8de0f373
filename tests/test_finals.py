"""Choosing inside the network, on a track whose times are made up."""

import math

import numpy as np
import pytest
from made_up_timings import problem

from autotune.engine.program import Part
from autotune.problem import Config
from autotune.report.tuning import verdict_line
from autotune.tuning.finals import Finals
from autotune.tuning.margins import Margin
from autotune.tuning.objective import OBJECTIVES
from autotune.tuning.timing import Timing
from autotune.tuning.workload import Section

SECTION = Section([(name, problem(f"1x8x8x8->{width} k1x1")) for name, width in (("a", 8), ("b", 16))])


def lineup(*times_ms, threads=1):
    """Each layer takes as long as its configuration says."""
    return {(index,): Config("direct", (("ms", ms),), threads) for index, ms in enumerate(times_ms)}


class Track:
    """The machine drifts by a fifth from round to round, and each time has a noise of 3%."""

    random = np.random.default_rng(0)

    def build(self, lineup):
        pass

    keep = build

    def turn_seconds(self, seconds):
        return seconds

    def race(self, lineups, deadline, tick):
        drift, timings = np.exp(self.random.normal(0, 0.2, (60, 1))), {}
        for each in lineups:
            parts = [Part("", "Conv", "native", 0, unit) for unit in each]
            times = drift * [config.params["ms"] for config in each.values()] * self.random.normal(1, 0.03, (60, 2))
            timings[tuple(each.items())] = Timing(each, parts, each[0,].threads, times)
        return list(timings.values())


class Selection:
    def __init__(self, finalists, forbidden):
        self.finalists, self.forbidden = finalists, forbidden

    def lineup(self, section, place):
        return self.finalists[place % len(self.finalists)]

    def allows(self, section, choices):
        return all(config.params["ms"] not in self.forbidden for _, config in choices)


def prove(finalists, default, existing=None, objective="time", forbidden=()):
    track = Track()
    track.random = np.random.default_rng(0)
    finals = Finals(SECTION, track, Selection(finalists, forbidden), OBJECTIVES[objective], lambda: None)
    return finals.prove(track.race([default], 0, None)[0], existing, math.inf)


def test_each_layer_takes_what_did_best_in_any_line_up():
    proof = prove([lineup(100, 60), lineup(120, 50)], lineup(130, 65))
    assert proof.winner.lineup == lineup(100, 50)
    assert proof.over_default.low < 0.3 < proof.over_default.high < 0.33
    assert verdict_line(proof.verdict, "time").endswith("which wins")


def test_a_tie_keeps_the_default():
    proof = prove([lineup(999, 500)], lineup(1000, 500))
    assert proof.winner.lineup == lineup(1000, 500)
    assert proof.verdict.margin.low < 0 < proof.verdict.margin.high
    assert verdict_line(proof.verdict, "time").endswith("a tie, so the default stays")


def test_an_existing_plan_changes_only_where_it_is_clearly_beaten():
    assert prove([lineup(999, 400)], lineup(1300, 600), lineup(1000, 500)).winner.lineup == lineup(1000, 400)
    proof = prove([lineup(999, 499)], lineup(1300, 600), lineup(1000, 500))
    assert (proof.winner.lineup, proof.verdict.holder) == (lineup(1000, 500), "existing plan")


def test_the_default_can_beat_both_the_search_and_an_existing_plan():
    assert prove([lineup(120, 60)], lineup(100, 50), lineup(110, 70)).winner.lineup == lineup(100, 50)


def test_what_is_not_allowed_is_timed_but_never_taken():
    proof = prove([lineup(120, 60), lineup(121, 61)], lineup(100, 50), lineup(101, 51), forbidden=(100, 50, 101))
    assert proof.winner.total_ms > proof.default.total_ms
    assert proof.verdict is None


@pytest.mark.parametrize(("objective", "threads"), [("time", 2), ("energy", 1)])
def test_the_race_is_by_the_objective(objective, threads):
    proof = prove([lineup(100, 50)], lineup(150, 75), lineup(80, 40, threads=2), objective)
    assert proof.winner.threads == threads


def test_the_interval_holds_the_true_margin_19_times_in_20():
    random = np.random.default_rng(0)
    margins = [
        Margin.of(math.log(1.1) + 0.05 * random.standard_cauchy(25).clip(-50, 50), np.zeros(25)) for _ in range(1000)
    ]
    assert 0.93 < np.mean([margin.low < 0.1 < margin.high for margin in margins]) < 0.98


@pytest.mark.parametrize(
    ("ratios", "wins"),
    [([1.02] * 30, True), ([1.002] * 30, False), ([1.02] * 3, False), ([1.2] * 3, True), ([0.9, 1.2] * 15, False)],
)
def test_a_win_is_clear_of_the_noise(ratios, wins):
    margin = Margin.of(np.log(ratios), np.zeros(len(ratios)))
    assert margin.is_win == margin.reversed().is_loss == wins
