"""macOS: the portable POSIX path, with the machine's description from sysctl. It lets no thread be pinned."""

import ctypes
import math
import sys
from collections.abc import Mapping

import psutil

from autotune.system.backends.interface import Core, ThreadHandle
from autotune.system.backends.posix import Posix

_CLOCK_UPTIME_RAW = 8  # CLOCK_MONOTONIC counts whole microseconds here
_QOS_CLASS_USER_INITIATED = 0x19  # which the scheduler runs on performance cores
_ATTRIBUTE_WORDS = 16  # room for a pthread_attr_t
_LONGEST_VALUE = 256


class MacOS(Posix):
    name = "macOS"
    _clock = _CLOCK_UPTIME_RAW

    def cpu_name(self) -> str:
        return self._sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode() or super().cpu_name()

    def cache_kb(self, cpu: int) -> Mapping[int, int]:
        """A performance core's. Apple's share their L2, so it is each one's part."""
        if sharers := self._number("hw.perflevel0.cpusperl2"):
            sizes = self._number("hw.perflevel0.l1dcachesize"), self._number("hw.perflevel0.l2cachesize") // sharers, 0
        else:
            sizes = self._number("hw.l1dcachesize"), self._number("hw.l2cachesize"), self._number("hw.l3cachesize")
        return {level: size // 1024 for level, size in enumerate(sizes, 1)}

    def has_arm_dot_products(self) -> bool:
        return True

    def cores(self) -> dict[str, Core]:
        fast = self._number("hw.perflevel0.physicalcpu") or math.inf
        return {name: Core(core.cpus, place < fast) for place, (name, core) in enumerate(super().cores().items())}

    def free_bytes(self) -> float:
        """What is in use can be compressed, or swapped to a file that grows as needed."""
        return psutil.virtual_memory().total

    def start_thread(self, handle: ThreadHandle, code: int, argument: int) -> None:
        attributes = (ctypes.c_int64 * _ATTRIBUTE_WORDS)()
        self._libc.pthread_attr_init(attributes)
        self._libc.pthread_attr_set_qos_class_np(attributes, _QOS_CLASS_USER_INITIATED, 0)
        self._create_thread(handle, attributes, code, argument)
        self._libc.pthread_attr_destroy(attributes)

    def _number(self, name: str) -> int:
        return int.from_bytes(self._sysctl(name), sys.byteorder)

    def _sysctl(self, name: str) -> bytes:
        """Empty if this Mac has no such value."""
        value, size = ctypes.create_string_buffer(_LONGEST_VALUE), ctypes.c_size_t(_LONGEST_VALUE)
        has_failed = self._libc.sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
        return b"" if has_failed else value.raw[: size.value]
