"""What sets some of a machine's cores apart: their kind, their clock, and the power mode that they run in."""

import functools
import re
from collections import Counter
from collections.abc import Set
from pathlib import Path

from autotune.core.machine import TURBO, are_capacities_alike
from autotune.system import cpufreq, sysfs

_HELD = "held at"
_CAPPED = "up to"
_EFFICIENCY_SHARE = 0.6  # of the highest capacity. Arm's little cores have less, and its middle ones more
_unthrottled_khz: dict[Path, int] = {}  # each policy's maximum, when it was last seen with no thermal cap over it


def core_type(cpus: Set[int]) -> str:
    """The kinds of these cores in words, or an empty string where all of the machine's cores are alike."""
    kinds = _kinds(sysfs.root())
    if len(set(kinds.values())) < 2:
        return ""
    ours = Counter(kinds.get(cpu, "unknown") for cpu in cpus)
    return " + ".join(f"{count} of {kind}" if len(ours) > 1 else kind for kind, count in sorted(ours.items()))


def efficiency_cpus() -> set[int]:
    """Those that are much slower than the machine's others."""
    kinds = _kinds(sysfs.root())
    capacities = {cpu: int(kind.partition("capacity ")[2] or 0) for cpu, kind in kinds.items()}
    least_fast = _EFFICIENCY_SHARE * max(capacities.values(), default=0)
    return {cpu for cpu, kind in kinds.items() if kind in ("cpu_atom", "cpu_lowpower") or capacities[cpu] < least_fast}


@functools.cache
def _kinds(root: Path) -> dict[int, str]:
    """Each core's kind, by Intel's hybrid PMUs, or else by Arm's part number and the scheduler's capacity."""
    named = {
        cpu: name
        for name in ("cpu_core", "cpu_atom", "cpu_lowpower")
        for cpu in sysfs.parse_cpus(sysfs.text(root / "devices" / name / "cpus")) or ()
    }
    if named:
        return named
    cores: dict[int, tuple[str, int]] = {}
    for folder in root.glob("devices/system/cpu/cpu[0-9]*"):
        midr = sysfs.text(folder / "regs/identification/midr_el1")
        capacity = sysfs.number(folder / "cpu_capacity")
        part = f"part {int(midr, 16) >> 4 & 0xFFF:#05x}" if re.fullmatch("0x[0-9a-fA-F]+", midr) else ""
        # An offline core loses its part number, but may keep its capacity.
        if folder.name[3:].isdecimal() and (part or capacity) and sysfs.text(folder / "online") != "0":
            cores[int(folder.name[3:])] = part, capacity or 0
    # Cores of one part and nearly one capacity are a kind, which goes by the highest of its capacities.
    kind = None
    for cpu, (part, capacity) in sorted(cores.items(), key=lambda item: item[1], reverse=True):
        if kind is None or part != kind[0] or not are_capacities_alike(capacity, kind[1]):
            kind = part, capacity
        named[cpu] = f"{part} capacity {kind[1]}".strip() if capacity else part
    return named


def clock(cpus: Set[int]) -> tuple[int, str]:
    """The frequency in MHz if one is held for all, or else 0. Then whatever else limits the clock or the power."""
    states = list(dict.fromkeys(map(_state, cpufreq.policies(cpus))))
    held = states[0][1] if len(states) == 1 and states[0][0] == _HELD else 0
    modes = [] if held else [f"{how} {megahertz} MHz" for how, megahertz in states if megahertz]
    if cpufreq.is_boost_off():
        modes.append("boost off")
    if mode := re.search("pmode:0*([0-9]+)", sysfs.text(sysfs.root().parent / "var/lib/nvpmodel/status")):
        modes.append(f"nvpmodel {mode[1]}")
    if profile := sysfs.text(sysfs.root() / "firmware/acpi/platform_profile"):
        modes.append(f"profile {profile}")
    return held, "; ".join(modes)


def _state(policy: Path) -> tuple[str, int]:
    """How a policy has been set, and to how many MHz. That is 0 for one that is left free."""
    least, most = _chosen_limits(policy)
    speed = cpufreq.kilohertz(policy, "scaling_setspeed")
    if speed and sysfs.text(policy / "scaling_governor") == "userspace":
        least = most = min(max(speed, least), most or speed)
    megahertz = round(most / 1e3)
    if most and least == most:
        return TURBO if most > (cpufreq.turbo_above(policy) or most) else _HELD, megahertz
    return _CAPPED, megahertz if most < cpufreq.kilohertz(policy, "cpuinfo_max_freq") else 0


def _chosen_limits(policy: Path) -> tuple[int, int]:
    """The policy's limits without any thermal cap, which comes and goes.

    A held clock that heat has pushed down is given as it is.
    """
    least, most = cpufreq.limits(policy)
    if not cpufreq.is_throttled(policy):
        _unthrottled_khz[policy] = most
        return least, most
    if least == most > cpufreq.kilohertz(policy, "cpuinfo_min_freq"):
        return least, most
    before = _unthrottled_khz.get(policy, 0)
    return least, before if before >= most else cpufreq.kilohertz(policy, "cpuinfo_max_freq")
