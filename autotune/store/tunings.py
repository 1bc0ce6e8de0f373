"""What the database keeps of a whole tuning."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TuningRecord:
    network: str
    release: str
    objective: str
    threads: int
    max_error: float | None
    budget_s: float | None  # None if there was no limit
    seconds: float
    load: float | None  # the system's load average over the minute before it began. None on a cluster or Windows
    measured: int
    failed: int
    reused: int
    time_ms: float | None  # of the whole network at the plan's first size, if that was timed
    default_time_ms: float | None
