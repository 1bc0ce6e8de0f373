"""Which processors a thread may run on."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral

from autotune.errors import AutotuneError
from autotune.system import sysfs
from autotune.system.backends import SYSTEM

CpuList = str | int | Iterable[int]


def checked_cpus(given: CpuList | None) -> tuple[int, ...] | None:
    if given is None:
        return None
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    is_numbers = all(isinstance(item, Integral) and not isinstance(item, bool) for item in items)
    cpus = sysfs.parse_cpus(",".join(map(str, items))) if is_numbers or isinstance(given, str) else None
    if not cpus:
        raise AutotuneError(f"cpus must be a list of processors' numbers, such as 0-3,6, not {given!r}")
    if not SYSTEM.can_pin:
        raise AutotuneError(f"{SYSTEM.name} lets no program choose its processors: leave out cpus")
    usable = SYSTEM.allowed_cpus()
    with pinned(cpus):
        missing = cpus - SYSTEM.allowed_cpus()
    if missing:
        raise AutotuneError(
            f"this process cannot be pinned to processor {sysfs.cpus_text(missing)}: "
            f"choose from {sysfs.cpus_text(usable)}"
        )
    return tuple(sorted(cpus))


@contextmanager
def pinned(cpus: Iterable[int] | None) -> Iterator[None]:
    """Keep the calling thread on `cpus`. So are the pools and the workers that it starts meanwhile, for good."""
    if cpus is None or (before := SYSTEM.allowed_cpus()) == set(cpus):
        yield
        return
    try:
        SYSTEM.pin(cpus)
        yield
    finally:
        SYSTEM.pin(before)
