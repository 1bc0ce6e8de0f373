"""Reading the kernel's description of the machine. `AUTOTUNE_SYSFS` stands in for /sys."""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

_MOST_CPUS = 8192


def root() -> Path:
    """Other systems have nothing under theirs."""
    return Path(os.environ.get("AUTOTUNE_SYSFS") or ("/sys" if sys.platform == "linux" else f"{os.devnull}/sys"))


def text(path: Path) -> str:
    """The file's text without surrounding blanks, or an empty string if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def number(path: Path) -> int | None:
    """The file's whole number from 0 up, or None if it cannot be read or holds anything else."""
    found = text(path)
    return int(found) if found.isdecimal() else None


def figures(path: Path) -> dict[str, int]:
    """The numbers in a file that has a name and a number on each line."""
    rows = (line.split() for line in text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def natural(path: Path) -> list[str]:
    """A key that sorts hwmon2 before hwmon10."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split("([0-9]+)", str(path))]


def parse_cpus(listed: str) -> set[int] | None:
    """The processors in a list such as `0-3,6`. None if it is no such list."""
    cpus: set[int] = set()
    for part in re.split(r"[,\s]+", re.sub(r"\s*-\s*", "-", listed.strip())):
        match = re.fullmatch("([0-9]{1,4})(?:-([0-9]{1,4}))?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < _MOST_CPUS:
            return None
        cpus.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return cpus


def cpus_text(cpus: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for cpu in sorted(cpus):
        if runs and runs[-1][1] == cpu - 1:
            runs[-1][1] = cpu
        else:
            runs.append([cpu, cpu])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
