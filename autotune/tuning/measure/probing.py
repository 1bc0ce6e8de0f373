"""Measuring the machine's peak rates for the cost model, which wrong ones would mislead in every later run."""

from autotune.core.machine import Machine, PeakRates
from autotune.jit.cache import CodeCache
from autotune.runtime import peak_rates
from autotune.runtime.thread_pool import ThreadPool
from autotune.system.backends import SYSTEM
from autotune.tuning.measure.load_monitor import LoadMonitor

_PROBE_MS = max(30, round(8 * SYSTEM.cpu_time_step_ms))  # several of the scheduler's time slices
_TRIES = 3


def is_quiet(machine: Machine, thread_pool: ThreadPool, cache: CodeCache) -> bool:
    """Return whether this process can have all the cores just now."""
    probe = peak_rates.repeated(peak_rates.fma_probe(machine.cores), (), _PROBE_MS, cache)
    for _ in range(_TRIES):
        with LoadMonitor(probe.threads) as watch:
            thread_pool.run(probe)
        if not watch.was_disturbed:
            return True
    return False


def quiet_peak_rates(machine: Machine, thread_pool: ThreadPool, cache: CodeCache) -> PeakRates | None:
    """Measure the peak rates, unless other work has the cores."""
    return peak_rates.measure(machine, thread_pool, cache) if is_quiet(machine, thread_pool, cache) else None
