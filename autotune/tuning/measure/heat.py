"""Many layers' options raced at once: each of a few programs has a different option at every site of the network."""

from collections.abc import Sequence

import numpy as np

from autotune.core.arrays import Array
from autotune.costmodel.analytic import Column
from autotune.tuning.groups import GroupChoice
from autotune.tuning.measure.timing import Timing

_FEWEST_SITES = 3  # with fewer, a median cannot tell a slow run from a slow layer
_LEAST_OPTION_STDDEV = 0.04  # of the logarithms of a site's options' times


class Heat:
    """`options` has those of each site. Each program gets its share of the first ones, so none is slow as a whole."""

    def __init__(self, options: Sequence[Sequence[GroupChoice]]) -> None:
        self.options = options
        programs = range(max(map(len, options), default=1))
        self._picks = [[(program + site) % len(own) for site, own in enumerate(options)] for program in programs]

    @property
    def choices(self) -> list[list[GroupChoice]]:
        """Each program's, site by site."""
        return [[own[pick] for own, pick in zip(self.options, picks, strict=True)] for picks in self._picks]

    def programs_with(self, site: int, option: int) -> list[int]:
        return [program for program, picks in enumerate(self._picks) if picks[site] == option]

    def log_times(self, timings: Sequence[Timing]) -> list[list[Column]]:
        """`[site][option][round]`, from each program's timing. The pace of each run as a whole is taken out."""
        by_program = [
            [timing.of({unit for unit, _ in choice}) for choice in choices]
            for timing, choices in zip(timings, self.choices, strict=True)
        ]
        times = np.log(by_program).swapaxes(0, 1)  # [site][program][round]
        times -= _paces(times)
        return [
            [times[site, self.programs_with(site, option)].mean(axis=0) for option in range(len(own))]
            for site, own in enumerate(self.options)
        ]


def _paces(times: Array) -> Array:
    """`[program][round]`: how slow the machine was for each run of a round, as most sites saw it."""
    times = times - times.mean(axis=1, keepdims=True)  # what a whole round shares cancels in any ratio
    by_program = np.median(times, axis=2, keepdims=True)
    runs = np.median(times - by_program, axis=0)
    leads = by_program - np.median(by_program, axis=1, keepdims=True)
    programs = np.median(leads, axis=0)
    # A program that was slow throughout had bad luck or poor options: the latter, the less its runs vary.
    luck = runs.var() / runs.shape[1]
    options = max(float(np.std(leads - programs)), _LEAST_OPTION_STDDEV) ** 2 / len(times)
    paces = programs * luck / (luck + options)
    return np.asarray(paces + runs if len(times) >= _FEWEST_SITES else paces)
