"""Holding the clock of some processors through cpufreq, and putting it back."""

import math
import os
import re
import signal
import threading
import time
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from pathlib import Path

from autotune.errors import AutotuneError, warn
from autotune.system.backends import SYSTEM
from autotune.system.cpufreq import is_throttled, kilohertz, limits, listed, policies, turbo_above

_LIMITS = "scaling_min_freq", "scaling_max_freq"
_FATAL = "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU"
_SETTLING_S = 2  # the kernel applies new limits in its own time
_STEPS = 5  # of "all", where a driver lists no frequencies
_UNITS = {"": 1e3, "mhz": 1e3, "ghz": 1e6, "khz": 1}


class Clock:
    def __init__(self, cpus: Set[int]) -> None:
        if not SYSTEM.has_sysfs:
            raise AutotuneError(f"the clock can be set only on Linux, not on {SYSTEM.name}: leave out --frequencies")
        self._policies = policies(cpus)
        if not self._policies:
            raise AutotuneError(
                "this machine has no cpufreq policy, so its clock cannot be set: leave out --frequencies"
            )
        for path in (policy / name for policy in self._policies for name in _LIMITS):
            if not kilohertz(path.parent, path.name) or not os.access(path, os.W_OK):
                raise AutotuneError(f"{path} cannot be written, so the clock cannot be set: run as root")
        if any(map(is_throttled, self._policies)):
            raise AutotuneError("heat is capping the clock, which hides the limits to put back: let it cool first")
        self._before = {policy: limits(policy) for policy in self._policies}
        self._saved: dict[Path, tuple[int, int]] = {}

    def parse(self, words: Sequence[str]) -> list[int]:
        """Return kHz for numbers of MHz or with a unit, "min", "max" and "all". Every policy must have each."""
        tables = [set(table) for table in map(listed, self._policies) if table]
        turbo = min(filter(None, map(turbo_above, self._policies)), default=math.inf)
        common = sorted(step for step in set.intersection(*tables) if step <= turbo) if tables else None
        least = max(kilohertz(policy, "cpuinfo_min_freq") for policy in self._policies)
        most = int(min(turbo, *(kilohertz(policy, "cpuinfo_max_freq") for policy in self._policies)))
        if common == [] or (common is None and not 0 < least <= most):
            raise AutotuneError("these processors have no frequency in common: give --cpus one kind of them")
        steps = common or sorted({round(least + (most - least) * step / (_STEPS - 1)) for step in range(_STEPS)})
        found: list[int] = []
        for word in (word.strip().lower() for word in words):
            match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)\s*([kmg]hz|)", word)
            wanted = round(float(match[1]) * _UNITS[match[2]]) if match else -1
            if named := {"all": steps, "min": steps[:1], "max": steps[-1:]}.get(word):
                found += named
            elif common and (near := [each for each in common if abs(each - wanted) < 1000]):
                found += near[:1]
            elif not common and least <= wanted <= most:
                found.append(wanted)
            else:
                offer = (
                    ", ".join(f"{each / 1e3:g}" for each in common) if common else f"{least / 1e3:g} to {most / 1e3:g}"
                )
                cause = ", where turbo chooses the rate" if wanted > turbo else ""
                raise AutotuneError(
                    f"the clock cannot be held at {word!r}{cause}: choose from {offer} MHz, min, max or all"
                )
        return list(dict.fromkeys(found))

    def hold(self, frequency_khz: int) -> None:
        """Fix the clock at a frequency. Call it only inside `restoring`."""
        for policy in self._policies:
            self._saved.setdefault(policy, self._before[policy])
            try:
                _set(policy, frequency_khz, frequency_khz)
            except OSError as error:
                raise AutotuneError(f"the clock of {policy} cannot be set ({error.strerror})") from None
        deadline = time.monotonic() + _SETTLING_S
        while not all(_is_held(policy, frequency_khz) for policy in self._policies):
            if time.monotonic() > deadline:
                raise AutotuneError(f"the clock does not stay at {frequency_khz / 1e3:g} MHz: something else limits it")
            time.sleep(0.01)

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Puts the limits back on any exit that the process can catch."""

        def leave(number: int, _: object) -> None:
            self._restore()  # here and now, as the exception could be swallowed on its way
            raise SystemExit(128 + number)

        is_main = threading.current_thread() is threading.main_thread()
        numbers = [getattr(signal, name) for name in _FATAL if is_main and hasattr(signal, name)]
        ours = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
        try:
            for number in ours:
                signal.signal(number, leave)
            yield
        finally:
            try:
                self._restore()
            finally:
                self._restore()  # in case a signal cut the first short
                for number in ours:
                    signal.signal(number, signal.SIG_DFL)

    def _restore(self) -> None:
        for policy, (least, most) in list(self._saved.items()):
            try:
                _set(policy, least, most)
            except OSError as error:
                warn(f"the limits of {policy} cannot be put back ({error.strerror}): they were {least} and {most} kHz")
            self._saved.pop(policy, None)


def _is_held(policy: Path, frequency_khz: int) -> bool:
    """A driver that lists no frequencies rounds to its own steps."""
    (least, most) = limits(policy)
    step = 1000 if listed(policy) else 100_000
    return least == most and abs(most - frequency_khz) < step


def _set(policy: Path, least: int, most: int) -> None:
    """Write both limits, in the order that keeps the minimum at or under the maximum."""
    writes = list(zip(_LIMITS, (least, most), strict=True))
    for name, value in writes[::-1] if least > limits(policy)[1] else writes:
        (policy / name).write_text(f"{value}\n")
