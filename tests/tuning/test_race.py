import itertools
import math

import numpy as np
import pytest

from autotune.compiler.op_info import OpInfo
from autotune.core.problem import Config
from autotune.tuning.measure.heat import Heat
from autotune.tuning.measure.race import Race
from autotune.tuning.measure.timing import Timing


def test_each_entrant_has_one_turn_a_round_in_changing_orders():
    race, turns = Race("abc", fewest=6), []
    race.run(lambda entrant: turns.append(entrant) or len(turns), most=20)
    rounds = ["".join(turns[start : start + 3]) for start in range(0, len(turns), 3)]
    assert (len(rounds), {"".join(sorted(each)) for each in rounds}) == (20, {"abc"})
    assert len(set(rounds)) > 3
    assert [turns[number - 1] for number in race.results("b")] == ["b"] * 20


@pytest.mark.parametrize(
    ("disturbances", "taken", "kept", "is_disturbed"),
    [([False], 6, 6, False), ([False, True], 11, 6, False), ([True], 3, 3, True), ([False] + [True] * 5, 18, 18, True)],
)
def test_past_its_deadline_a_race_takes_only_the_rounds_that_it_needs(disturbances, taken, kept, is_disturbed):
    race, count = Race("ab", fewest=6), 0
    for order, was_disturbed in zip(race.rounds(deadline=-math.inf), itertools.cycle(disturbances)):
        race.record(dict.fromkeys(order, count), was_disturbed)
        count += 1
    assert (count, len(race.results("a")), race.is_disturbed) == (taken, kept, is_disturbed)


def test_a_heat_finds_each_option_s_time_whatever_the_pace_of_each_run():
    random = np.random.default_rng(0)
    true_ms = [random.uniform(1, 1.3, 2 + site % 3) for site in range(30)]
    options = [[(((site,), Config("direct", (("ms", ms),), 1)),) for ms in own] for site, own in enumerate(true_ms)]
    heat, timings, drift = Heat(options), [], random.uniform(1, 2, (9, 1))
    for choices in heat.choices:
        parts = [OpInfo("", "Conv", "native", 0, unit) for [(unit, _)] in choices]
        times_ms = np.array([config.params["ms"] for [(_, config)] in choices])
        timings.append(Timing({}, parts, 1, times_ms * drift * random.uniform(1, 1.05, (9, 1))))
    for found, own in zip(heat.log_times(timings), true_ms, strict=True):
        assert np.exp(np.median(found - found[0], axis=1)) == pytest.approx(own / own[0], rel=0.03)
