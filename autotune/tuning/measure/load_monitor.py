"""Noticing that other work had the cores while something was being timed."""

import time

from autotune.errors import AutotuneError
from autotune.system.backends import SYSTEM

# The processor time that a run may go without: a share of its length, more for each thread's interrupts,
# and the time that a sleeping thread takes to wake.
_SLACK = 0.08
_SLACK_A_THREAD = 0.02
WAKE_MS = 0.25
_BOOKING_S = 1e-4


class BusyError(AutotuneError):
    """Other work kept the cores from a measurement that has no substitute."""


class LoadMonitor:
    """Compares the processor time that this process gets in a `with` block with the time that its threads need.

    The engine's threads spin while they wait, so one that falls short was kept off its core.
    """

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.wakes = threads - 1  # how often a thread is woken in the block
        self.busy_cores = float(threads)  # how many threads run, on average
        self.wall_ms = 0.0
        self._used_ms = 0.0
        self._used_before = 0.0
        self._start = 0.0

    def __enter__(self) -> "LoadMonitor":
        self._used_before = time.process_time()
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.wall_ms = 1e3 * (time.perf_counter() - self._start)
        self._used_ms = 1e3 * (time.process_time() - self._used_before)
        if self.threads > 1 and self.was_disturbed:
            # Another thread's time is only booked once it has gone to sleep, which a worker may still be about to do.
            time.sleep(_BOOKING_S)
            self._used_ms = 1e3 * (time.process_time() - self._used_before)

    def share(self) -> float:
        """Return the processor time that the block got, over the least that an undisturbed one gets."""
        slack = _SLACK + _SLACK_A_THREAD * self.threads
        least_ms = (
            self.wall_ms * (self.busy_cores - slack) - WAKE_MS * self.wakes - SYSTEM.cpu_time_step_ms * self.threads
        )
        return self._used_ms / least_ms if least_ms > 0 else 1.0

    @property
    def was_disturbed(self) -> bool:
        return self.share() < 1
