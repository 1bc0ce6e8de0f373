"""What `autotune machine` prints."""

from collections.abc import Iterator, Sequence
from contextlib import closing

from autotune.core.machine import Machine
from autotune.core.rows import rounded
from autotune.core.trial import ESTIMATED
from autotune.energy import meters
from autotune.energy.estimate import MOST_ROWS, Given, fitted
from autotune.energy.gauge import Gauge
from autotune.energy.meter import Absent, MeterError
from autotune.files import locations
from autotune.files.access import StrPath
from autotune.jit.cache import CodeCache
from autotune.jit.host import this_machine
from autotune.jit.target import host_target
from autotune.runtime import peak_rates
from autotune.runtime.thread_pool import ThreadPool
from autotune.store import read_if_any
from autotune.system import sysfs
from autotune.system.backends import SYSTEM
from autotune.system.topology import core_type

Fact = tuple[str, object, str]


def facts(meter: str, rails: str | None, given: Given, db: StrPath | None) -> Iterator[Fact]:
    """The rows to print, each an item, its value and a detail. This measures the peak rates and tries each meter."""
    machine = this_machine(host_target())
    kind = meters.kind_of(meter)
    wanted = meters.rail_names(rails)
    rows = read_if_any(db, machine, MOST_ROWS).trials
    yield from _identity(machine)
    choices = {name: name for name in meters.LOCAL}
    if kind not in ("auto", "none"):
        choices[kind] = meter
    found = [_meter(choice, wanted if kind in ("auto", name) else []) for name, choice in choices.items()]
    yield from _limits(machine)
    yield from found
    ready = [name for name, fact in zip(choices, found, strict=True) if fact[1] == "ready" and kind in ("auto", name)]
    yield "energy_source", next(iter(ready), ESTIMATED), "what tuning would label its figures"
    estimate = fitted((trial for _, trial in rows), given)
    usual = f"estimated, fitted to {estimate.fitted_to}'s rows" if estimate.fitted_to else "estimated, nominal"
    for name in "static_watts", "core_watts":
        yield name, rounded(getattr(estimate, name)), usual if getattr(given, name) is None else "estimated, as set"


def _identity(machine: Machine) -> Iterator[Fact]:
    yield "machine", machine.fingerprint, "its fingerprint in the database"
    yield "cpu", machine.cpu, machine.microarchitecture
    yield "isa", machine.isa, " ".join(machine.features)
    yield "cores", machine.cores, f"usable, on processors {sysfs.cpus_text(SYSTEM.allowed_cpus())}"
    kinds: dict[str, list[int]] = {}
    for cpu in SYSTEM.allowed_cpus():
        kinds.setdefault(core_type({cpu}), []).append(cpu)
    ways = "; ".join(f"--cpus {sysfs.cpus_text(cpus)} for {kind}" for kind, cpus in kinds.items())
    yield "core_type", machine.core_type or None, ways if len(kinds) > 1 else "all alike"
    yield "frequency_mhz", machine.frequency_mhz or None, "held" if machine.frequency_mhz else "not held"
    yield "power_mode", machine.power_mode or None, ""
    for name in "l1_kb", "l2_kb", "l3_kb":
        yield name, getattr(machine, name) or None, "" if getattr(machine, name) else "none, or not reported"


def _limits(machine: Machine) -> Iterator[Fact]:
    cache = CodeCache(host_target(), locations.code_cache())
    with closing(ThreadPool(cache)) as thread_pool:
        measured = peak_rates.measure(machine, thread_pool, cache)
    yield "peak_gflops", rounded(measured.peak_gflops), "measured, for one core"
    yield "cache_gb_per_s", rounded(measured.cache_gb_per_s), "measured, for one core reading from beyond L2"
    yield "memory_gb_per_s", rounded(measured.memory_gb_per_s), "measured, for one core"
    yield "all_memory_gb_per_s", rounded(measured.all_memory_gb_per_s), "measured, for all usable cores"


def _meter(choice: str, rails: Sequence[str]) -> Fact:
    item = f"meter {meters.kind_of(choice)}"
    try:
        with closing(meters.open_meter(choice, rails)) as meter:
            gauge = Gauge(meter)
            detail = f"{gauge.idle_watts():.3g} W at rest on {', '.join(meter.rails)}; {gauge.seconds:.2g} s a reading"
            others = [rail for rail in meter.offered if rail not in meter.rails]
            return item, "ready", f"{detail}; other rails: {', '.join(others)}" if others else detail
    except MeterError as error:
        return item, "absent" if isinstance(error, Absent) else "unusable", f"it {error}"
