"""How many threads to run, and on which processors."""

import itertools

from autotune.system.backends import SYSTEM
from autotune.system.backends.interface import Core


def usable_cores() -> int:
    """The processors that this process may run on, or fewer if its quota would throttle that many."""
    return max(1, int(min(len(SYSTEM.allowed_cpus()), SYSTEM.cpu_quota())))


def physical_cores() -> int:
    return min(len(SYSTEM.cores()), usable_cores())


def default_threads() -> int:
    """One for each usable performance core. A core's second hardware thread shares its FMA units."""
    return min(len(_fast_cores()), usable_cores())


def first_cpus(count: int) -> list[int]:
    """`count` of the allowed processors, each on a core of its own while there are any, and the fast ones first."""
    cores = sorted(SYSTEM.cores().values(), key=lambda core: not core.is_fast)
    turns = itertools.zip_longest(*(core.cpus for core in cores))
    return [cpu for turn in turns for cpu in turn if cpu is not None][:count]


def avoided_cpus(threads: int) -> set[int]:
    """The efficiency cores' processors, if so many threads fit on the other cores."""
    fast = _fast_cores()
    return SYSTEM.allowed_cpus().difference(*(core.cpus for core in fast)) if threads <= len(fast) else set()


def _fast_cores() -> list[Core]:
    """The allowed performance cores, or all the allowed ones if there are none."""
    cores = list(SYSTEM.cores().values())
    return [core for core in cores if core.is_fast] or cores
