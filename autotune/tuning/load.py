"""Noticing that other work has the cores that are being timed."""

import time

import numpy as np

from autotune.engine.limits import fma_probe, repeated
from autotune.engine.team import Team
from autotune.errors import warn
from autotune.jit.cache import CodeCache

_EVERY_SECONDS = 4
_LEAST_SHARE = 0.8
_PROBES_TO_WARN = 3  # in a row


class LoadWatch:
    """Now and then it keeps the threads busy for some 30 ms, and sees how much processor time they get."""

    def __init__(self, threads: int, team: Team, cache: CodeCache) -> None:
        self._stretch = repeated(fma_probe(threads), (), 30, cache)
        self._team, self._due = team, 0.0

    def look(self) -> None:
        """Warns once at most."""
        if time.perf_counter() < self._due:
            return
        self._due, shares = time.perf_counter() + _EVERY_SECONDS, list[float]()
        while len(shares) < _PROBES_TO_WARN:
            shares.append(self.share())
            if shares[-1] >= _LEAST_SHARE:
                return
        self._due = np.inf
        warn(
            f"the machine is too busy to measure well: the tuner's threads got {np.mean(shares):.0%} of their cores. "
            "Tune when it is idle, or with fewer --threads"
        )

    def share(self) -> float:
        start, used = time.perf_counter(), time.process_time()
        self._team.run(self._stretch)
        return (time.process_time() - used) / (time.perf_counter() - start) / self._stretch.threads
