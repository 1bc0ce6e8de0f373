"""How a tuning's time budget is divided. Every share of it is set here, and nowhere else.

    | set-up | search                      | comparison of whole networks                | last readings | closing |
             | timing layers | readings    | screening | deciding race | check, readings |

Readings take no time without a meter. A step that ends early leaves its time to the later ones.
A deadline is a moment on the clock of `time.perf_counter`, and may be infinite.
"""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

DEFAULT_BUDGET_SECONDS = 60
PRECISION_BUDGET_SECONDS = 180

_CLOSING_SECONDS = 0.7  # for writing the plan and leaving the interpreter

_BUSY_SETUP_SHARE = 0.4  # after which a busy machine stops compiling the network, which it could hardly time
# Of a long list, so many new shapes are taken on. Predicting them takes about a third of the budget.
_SHAPES_A_SECOND = 20
_FEWEST_SHAPES = 100

# What the comparison of whole networks would like to have.
FINALISTS = 5  # assignments from the search. Each is built, and then so is the mix of their best layers
_NETWORK_RUNS_WANTED = 1000  # about 100 rounds, for the programs of both races
_NETWORK_READINGS_WANTED = 12  # about two for each program
_MOST_COMPARISON_SHARE = 0.33  # of the run, so that most of it is left for the search
# What it gets however short the budget: one more build, with part of the code compiled, and a few rounds of two.
_LEAST_COMPARISON_SETUPS = 0.7
_LEAST_NETWORK_RUNS = 14
# When the search ends early, a comparison may take this multiple of what it wanted, and a little more.
_COMPARISON_STRETCH = 2
_COMPARISON_SLACK_SECONDS = 1

# Within one comparison.
_SCREENING_SHARE = 0.6  # of its races' time. Layers differ by less than networks do, so they need more rounds
_LIMITED_SCREENING_SHARE = 0.4  # under a latency limit, where the deciding race may have to be repeated
_CHECK_SECONDS = 0.015  # to check one of the winner's layers alone, apart from its arithmetic in float64
_CHECK_FLOPS = 1e10  # a second
_ROUNDS_WANTED = 20  # another assignment is built only if there is time to race it for so many

_HEAT_SHARE = 0.8  # of the search's time left, for one heat inside the network, as its time is only an estimate

# Within the search, under a latency limit: fast candidates are needed as much as frugal ones.
_SPEED_SEARCH_SHARE = 0.5

# The most that readings may take of a step: much if energy decides, and little if it is only recorded.
_DECIDING_READINGS_SHARE = 0.6
_RECORDED_LAYER_READINGS_SHARE = 0.15
_RECORDED_NETWORK_READINGS_SHARE = 0.2
_LAST_READINGS_SHARE = 0.1  # of the run, for layers that the comparison took from outside the metered finalists
_LAYER_READING_OVERHEAD_SECONDS = 0.1  # a layer is checked and timed again before it is read

# Within an error bound. Each is a share of what is left when its step begins.
_FLOAT32_SHARE = 0.2  # for the float32 plan, which is the one to beat
_PASS_SHARE = 0.04  # for one pass over the samples
_TYPE_TIMING_SHARE = 0.04
_EXPLORING_SHARE = 0.7
_LAYER_ERRORS_SHARE = 0.7  # of that. The rest is for verifying whole networks
_NARROWED_SHARE = 0.65  # for tuning the layers in their new types
_LEAST_DECIDING_SECONDS = 2

# On a cluster.
_WORKER_WAIT_SHARE = 0.1  # for more workers to answer once one has, between these limits
_LEAST_WORKER_WAIT_SECONDS = 3
_MOST_WORKER_WAIT_SECONDS = 30
_CHOOSING_SECONDS_A_PLAN = 0.5  # to make a plan from the stored rows
_CHOOSING_SECONDS_A_PROBLEM = 0.03
_MOST_SHARDS_A_WORKER = 3  # so that a quick worker takes more, and there is time left for a lost one's
_USUAL_SHARD_SECONDS = 5  # at least, as a shard takes about a second to begin
_LEAST_SHARD_SECONDS = 1  # that must be left to begin a shard
_LEAST_RESUMED_SHARD_SECONDS = 4  # and to go on with one that has rows already


@dataclass(frozen=True)
class NetworkCosts:
    """What working with whole networks takes, summed over the input sizes."""

    setup_seconds: float  # to build a program and time it for the first time
    run_seconds: float  # 0 if there is no network that runs
    reading_seconds: float


@dataclass(frozen=True)
class Deadlines:
    """When each step of a run must be over."""

    search: float
    comparisons: float
    most_comparison_seconds: float

    @classmethod
    def divide(cls, start: float, end: float, networks: NetworkCosts, last_readings_seconds: float) -> Self:
        """Set time aside for the later steps, from the end backwards. The search gets the rest."""
        whole = end - start
        comparisons = end - min(last_readings_seconds, _LAST_READINGS_SHARE * whole)
        wanted = (
            (FINALISTS + 1) * networks.setup_seconds
            + _NETWORK_RUNS_WANTED * networks.run_seconds
            + _NETWORK_READINGS_WANTED * networks.reading_seconds
        )
        reserved = 0.0
        if networks.run_seconds:
            least = _LEAST_COMPARISON_SETUPS * networks.setup_seconds + _LEAST_NETWORK_RUNS * networks.run_seconds
            reserved = max(least, min(wanted, _MOST_COMPARISON_SHARE * whole))
        return cls(
            search=comparisons - reserved,
            comparisons=comparisons,
            most_comparison_seconds=_COMPARISON_STRETCH * wanted + _COMPARISON_SLACK_SECONDS,
        )

    def next_comparison(self, remaining: int) -> float:
        """Return the deadline of a comparison that starts now, and shares the time left with `remaining - 1` more."""
        now = time.perf_counter()
        return now + min((self.comparisons - now) / remaining, self.most_comparison_seconds)


def is_past(deadline: float) -> bool:
    return time.perf_counter() >= deadline


def run_deadline(started: float, budget_seconds: float) -> float:
    """Return when all measuring must be over, for a command that began at `started`."""
    return started + budget_seconds - _CLOSING_SECONDS


def busy_setup_deadline(deadline: float) -> float:
    return _part_way(deadline, _BUSY_SETUP_SHARE)


def affordable_shapes(budget_seconds: float) -> float:
    """Return how many shapes with no measurements a list's tuning can take on."""
    return max(_FEWEST_SHAPES, _SHAPES_A_SECOND * budget_seconds)


def layer_readings_seconds(count: int, reading_seconds: float) -> float:
    """Return what it takes to read the power of `count` candidates. With no meter, that is nothing."""
    return count * (reading_seconds + _LAYER_READING_OVERHEAD_SECONDS) if reading_seconds else 0.0


def layer_timing_deadline(search_deadline: float, readings_seconds: float, energy_decides: bool) -> float:
    """Return when the search must stop timing layers, so that its finalists can be read."""
    share = _DECIDING_READINGS_SHARE if energy_decides else _RECORDED_LAYER_READINGS_SHARE
    return _leaving(search_deadline, readings_seconds, share)


def heat_seconds(timing_deadline: float) -> float:
    """Return how long the next heat inside the network may take."""
    return _HEAT_SHARE * (timing_deadline - time.perf_counter())


def speed_search_deadline(timing_deadline: float) -> float:
    """Return when a search under a latency limit turns from speed to energy."""
    return _part_way(timing_deadline, _SPEED_SEARCH_SHARE)


def racing_deadline(comparison_deadline: float, readings_seconds: float, energy_decides: bool) -> float:
    """Return when a comparison must stop timing networks, so that their power can be read."""
    share = _DECIDING_READINGS_SHARE if energy_decides else _RECORDED_NETWORK_READINGS_SHARE
    return _leaving(comparison_deadline, readings_seconds, share)


def checking_seconds(layers_flops: Sequence[int]) -> float:
    return _CHECK_SECONDS * len(layers_flops) + sum(layers_flops) / _CHECK_FLOPS


def screening_deadline(races_deadline: float, has_latency_limit: bool) -> float:
    """Return when a comparison's first race must end, so that there is time for the deciding one."""
    return _part_way(races_deadline, _LIMITED_SCREENING_SHARE if has_latency_limit else _SCREENING_SHARE)


def attempt_deadline(races_deadline: float, attempts_left: int) -> float:
    """Return the deadline of a race that may have to be repeated. `attempts_left` counts this one."""
    return _part_way(races_deadline, 1 / attempts_left)


def can_build_and_race(deadline: float, build_seconds: float, round_seconds: float) -> bool:
    """Return whether there is time to build one more program, and then for enough rounds."""
    return time.perf_counter() + build_seconds + _ROUNDS_WANTED * round_seconds <= deadline


def float32_deadline(deadline: float) -> float:
    return _part_way(deadline, _FLOAT32_SHARE)


def affordable_feeds(deadline: float, run_ms: float | None) -> int:
    """Return how many feeds one pass over the samples may take."""
    seconds = _PASS_SHARE * (deadline - time.perf_counter())
    return int(min(seconds * 1e3 / (run_ms or 1), sys.maxsize))


def type_timing_deadline(deadline: float) -> float:
    return _part_way(deadline, _TYPE_TIMING_SHARE)


def exploring_deadline(deadline: float) -> float:
    return _part_way(deadline, _EXPLORING_SHARE)


def layer_errors_deadline(exploring: float) -> float:
    return _part_way(exploring, _LAYER_ERRORS_SHARE)


def narrowed_deadline(deadline: float) -> float:
    return _part_way(deadline, _NARROWED_SHARE)


def deciding_deadline(deadline: float) -> float:
    """Return when the race against float32 must end. However late it is, that needs some rounds."""
    return max(deadline, time.perf_counter() + _LEAST_DECIDING_SECONDS)


def worker_wait_seconds(budget_seconds: float) -> float:
    """Return how long to wait for a cluster's other workers, once the first has answered."""
    return min(max(_WORKER_WAIT_SHARE * budget_seconds, _LEAST_WORKER_WAIT_SECONDS), _MOST_WORKER_WAIT_SECONDS)


def cluster_deadline(started: float, budget_seconds: float, plans: int, problems: int) -> float:
    """Return when a cluster's workers must stop, so that a plan can be made for each kind of machine."""
    choosing_seconds = plans * (_CHOOSING_SECONDS_A_PLAN + _CHOOSING_SECONDS_A_PROBLEM * problems)
    return run_deadline(started, budget_seconds) - choosing_seconds


def shards_a_worker(seconds: float) -> int:
    """Return how many shards to cut for each of several workers, who have so many seconds."""
    return max(1, int(min(_MOST_SHARDS_A_WORKER, seconds / _USUAL_SHARD_SECONDS)))


def is_worth_a_shard(seconds_left: float, has_run: bool) -> bool:
    return seconds_left > (_LEAST_RESUMED_SHARD_SECONDS if has_run else _LEAST_SHARD_SECONDS)


def shard_seconds(seconds_left: float, free_worker_seconds: float, share: float) -> float:
    """Return the time for a shard that is this share of the work still to be handed out."""
    return min(seconds_left, max(_LEAST_SHARD_SECONDS, share * free_worker_seconds))


def _part_way(deadline: float, share: float) -> float:
    now = time.perf_counter()
    return now + share * (deadline - now)


def _leaving(deadline: float, wanted_seconds: float, most_share: float) -> float:
    """Bring a deadline forward by `wanted_seconds`, but by no more than a share of the time left."""
    if not wanted_seconds:
        return deadline
    return deadline - min(wanted_seconds, most_share * (deadline - time.perf_counter()))
