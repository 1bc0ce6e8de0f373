"""How much processor time and memory Linux's control groups leave to this process."""

import os
from collections.abc import Iterator
from pathlib import Path

from autotune.system import sysfs

_NO_LIMIT = 2**60  # cgroup v1 writes a number above this for a group that has none


def memberships() -> str:
    return sysfs.text(Path("/proc/self/cgroup"))


def rooms(memberships: str) -> Iterator[int]:
    """The bytes left in each cgroup that has a limit. What the kernel can reclaim from its caches counts as left."""
    for folder, is_unified in _groups(memberships, "memory"):
        stat = sysfs.figures(folder / "memory.stat")
        if is_unified:
            # Past "high" a group is not killed, but slowed almost to a stop.
            limits = [sysfs.number(folder / "memory.max"), sysfs.number(folder / "memory.high")]
            used = sysfs.number(folder / "memory.current")
            reclaimable = ["active_file", "inactive_file", "slab_reclaimable"]
        else:
            # The second is the least among the group's ancestors, which a container cannot see.
            limits = [sysfs.number(folder / "memory.limit_in_bytes"), stat.get("hierarchical_memory_limit")]
            used = sysfs.number(folder / "memory.usage_in_bytes")
            reclaimable = ["total_active_file", "total_inactive_file"]
        most = min((limit for limit in limits if limit is not None), default=_NO_LIMIT)
        if used is not None and most < _NO_LIMIT:
            yield most - used + sum(stat.get(kind, 0) for kind in reclaimable)


def quotas(memberships: str) -> Iterator[float]:
    """The CPU quota, in cores, of each cgroup that has one."""
    for folder, is_unified in _groups(memberships, "cpu"):
        names = ["cpu.max"] if is_unified else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        fields = [field for name in names for field in sysfs.text(folder / name).split()]
        if len(fields) == 2 and all(field.isdecimal() and int(field) for field in fields):
            yield int(fields[0]) / int(fields[1])


def _groups(memberships: str, controller: str) -> Iterator[tuple[Path, bool]]:
    """The folders of the process's groups and their ancestors, and whether each is of cgroup v2."""
    root = sysfs.root() / "fs/cgroup"
    for line in memberships.splitlines():
        listed, _, group = line.partition(":")[2].partition(":")
        if not listed or controller in listed.split(","):
            # Some kernels list "cpuacct,cpu" for what is mounted as "cpu,cpuacct", with a link named "cpu".
            mounts = root / listed, root / ",".join(sorted(listed.split(",")))
            mount = next(filter(os.path.isdir, mounts), root / controller)
            inner = Path(group.lstrip("/"))
            yield from ((mount / folder, not listed) for folder in (inner, *inner.parents))
