"""What sets some of a machine's cores apart: their kind, their clock, and the power mode that they run in."""

import functools
import re
from collections import Counter
from collections.abc import Set
from pathlib import Path

from autotune import sysfs


def core_type(cpus: Set[int]) -> str:
    """Empty where all of the machine's cores are alike."""
    kinds = _kinds(sysfs.root())
    if len(set(kinds.values())) < 2:
        return ""
    ours = Counter(kinds.get(cpu, "unknown") for cpu in cpus)
    return " + ".join(f"{count} of {kind}" if len(ours) > 1 else kind for kind, count in sorted(ours.items()))


@functools.cache
def _kinds(root: Path) -> dict[int, str]:
    """By Intel's hybrid PMUs, Arm's part numbers, and the scheduler's idea of each core's capacity."""
    named = {
        cpu: name
        for name in ("cpu_core", "cpu_atom", "cpu_lowpower")
        for cpu in sysfs.parse_cpus(sysfs.text(root / "devices" / name / "cpus")) or ()
    }
    if named:
        return named
    for folder in root.glob("devices/system/cpu/cpu[0-9]*"):
        midr, capacity = sysfs.text(folder / "regs/identification/midr_el1"), sysfs.text(folder / "cpu_capacity")
        part = f"part {int(midr, 16) >> 4 & 0xFFF:#05x}" if re.fullmatch("0x[0-9a-fA-F]+", midr) else ""
        # An offline core loses its part number, but may keep its capacity.
        if folder.name[3:].isdecimal() and (part or capacity) and sysfs.text(folder / "online") != "0":
            named[int(folder.name[3:])] = " ".join(filter(None, (part, capacity and f"capacity {capacity}")))
    return named


def policies(cpus: Set[int]) -> list[Path]:
    """The cpufreq folders that govern any of these processors."""

    def governs(policy: Path) -> bool:
        listed = sysfs.text(policy / "related_cpus") or sysfs.text(policy / "affected_cpus") or policy.name[6:]
        return bool(cpus & (sysfs.parse_cpus(listed) or set()))

    return sorted(filter(governs, sysfs.root().glob("devices/system/cpu/cpufreq/policy[0-9]*")), key=sysfs.natural)


def kilohertz(policy: Path, name: str) -> int:
    """0 if the policy does not say."""
    return int(text) if (text := sysfs.text(policy / name)).isdecimal() else 0


def clock(cpus: Set[int]) -> tuple[int, str]:
    """The frequency in MHz if one is held for all, or else 0. Then whatever else limits the clock or the power."""
    states = []
    for policy in policies(cpus):
        least, most = kilohertz(policy, "scaling_min_freq"), kilohertz(policy, "scaling_max_freq")
        if sysfs.text(policy / "scaling_governor") == "userspace" and (chosen := kilohertz(policy, "scaling_setspeed")):
            least = most = min(max(chosen, least), most or chosen)
        if most and least == most:
            states.append(("held at", round(most / 1e3)))
        else:
            states.append(("up to", round(most / 1e3) * (most < kilohertz(policy, "cpuinfo_max_freq"))))
    held = states[0][1] if len(set(states)) == 1 and states[0][0] == "held at" else 0
    modes = [] if held else [f"{how} {megahertz} MHz" for how, megahertz in dict.fromkeys(states) if megahertz]
    folder = sysfs.root() / "devices/system/cpu"
    if sysfs.text(folder / "cpufreq/boost") == "0" or sysfs.text(folder / "intel_pstate/no_turbo") == "1":
        modes.append("boost off")
    if mode := re.search("pmode:0*([0-9]+)", sysfs.text(sysfs.root().parent / "var/lib/nvpmodel/status")):
        modes.append(f"nvpmodel {mode[1]}")
    if profile := sysfs.text(sysfs.root() / "firmware/acpi/platform_profile"):
        modes.append(f"profile {profile}")
    return held, "; ".join(modes)
