"""Linux, which describes the machine in /proc and /sys, and lets threads be placed."""

import ctypes
import functools
import math
import mmap
import os
import resource
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from pathlib import Path

from autotune.system import cgroups, sysfs, topology
from autotune.system.backends.interface import Core, ThreadHandle
from autotune.system.backends.posix import Posix

_AT_HWCAP = 16
_HWCAP_ASIMDDP = 1 << 20
_SEMAPHORE_WORDS = 16  # room for a sem_t, which then has its cache line to itself


class Linux(Posix):
    can_pin = True
    has_sysfs = True

    def cpu_name(self) -> str:
        return _cpu_name() or super().cpu_name()

    def cache_kb(self, cpu: int) -> Mapping[int, int]:
        caches = {}
        for folder in (sysfs.root() / f"devices/system/cpu/cpu{cpu}/cache").glob("index*"):
            level = sysfs.text(folder / "level")
            size = sysfs.text(folder / "size").removesuffix("K")
            if sysfs.text(folder / "type") != "Instruction" and level.isdecimal() and size.isdecimal():
                caches[int(level)] = int(size)
        return caches

    def has_arm_dot_products(self) -> bool:
        return bool(self._libc.getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ASIMDDP)

    def allowed_cpus(self) -> set[int]:
        return os.sched_getaffinity(0)

    def cores(self) -> dict[str, Core]:
        slow = topology.efficiency_cpus()
        cores: dict[str, Core] = {}
        for cpu in sorted(self.allowed_cpus()):
            siblings = sysfs.text(sysfs.root() / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
            cores.setdefault(siblings or str(cpu), Core([], cpu not in slow)).cpus.append(cpu)
        return cores

    def cpu_quota(self) -> float:
        return min(cgroups.quotas(cgroups.memberships()), default=math.inf)

    def pin(self, cpus: Iterable[int]) -> None:
        # A processor can go offline or leave the cpuset at any time, which is no reason for a run to fail.
        with suppress(OSError):
            os.sched_setaffinity(0, cpus)

    def free_bytes(self) -> float:
        """The least that the machine, the process's cgroups and its address space have left."""
        machine = sysfs.figures(Path("/proc/meminfo"))
        rooms = [1024 * (machine.get("MemAvailable:", math.inf) + machine.get("SwapFree:", 0))]
        rooms += cgroups.rooms(cgroups.memberships())
        address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
        if address_space != resource.RLIM_INFINITY:
            mapped_pages = int(sysfs.text(Path("/proc/self/statm")).partition(" ")[0] or 0)
            rooms.append(address_space - mmap.PAGESIZE * mapped_pages)
        return max(min(rooms), 0)

    @contextmanager
    def _semaphore(self) -> Iterator[int]:
        """One with no name, which needs no /dev/shm."""
        room = (ctypes.c_int64 * _SEMAPHORE_WORDS)()
        self._libc.sem_init(room, 0, 0)
        yield ctypes.addressof(room)

    def current_cpu(self) -> int:
        return int(self._libc.sched_getcpu())

    def place_threads(self, handles: Sequence[ThreadHandle], cpus: Set[int]) -> None:
        mask = sum(1 << number for number in cpus).to_bytes(8 * (max(cpus) // 64 + 1), "little")
        for handle in handles:
            self._libc.pthread_setaffinity_np(handle, ctypes.c_size_t(len(mask)), mask)


@functools.cache
def _cpu_name() -> str:
    pairs = [line.partition(":") for line in sysfs.text(Path("/proc/cpuinfo")).splitlines()]
    for wanted in "model name", "CPU part":  # Arm has no name, and may have two kinds of core
        values = sorted({" ".join(value.split()) for key, _, value in pairs if key.strip() == wanted})
        if values:
            return " + ".join(values) if wanted == "model name" else f"Arm {' + '.join(values)}"
    return ""
