"""Windows, through kernel32. It uses one processor group, which has at most 64 processors."""

import sys

assert sys.platform == "win32"

import ctypes
import functools
import hashlib
import msvcrt
import os
import shlex
import stat
import struct
import subprocess
import threading
import winreg
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from ctypes import c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

from autotune.system.backends.interface import (
    Child,
    Core,
    NativeCall,
    OpenFolder,
    OperatingSystem,
    PoolCalls,
    ThreadHandle,
)

_KERNEL = ctypes.WinDLL("kernel32", use_last_error=True)
_SECURITY = ctypes.WinDLL("advapi32", use_last_error=True)
for _name in "CreateFileW", "CreateJobObjectW", "CreateMutexW", "CreateSemaphoreW", "CreateWaitableTimerExW":
    getattr(_KERNEL, _name).restype = c_void_p
_KERNEL.OpenProcess.restype = _KERNEL.CreateThread.restype = c_void_p

_THIS_THREAD = c_void_p(-2)
_INVALID_HANDLES = None, c_void_p(-1).value
_INFINITE = 0xFFFFFFFF
_WAIT_TIMEOUT = 0x102
_MOST_POSTS = 2**30
_MANUAL_RESET_TIMER, _HIGH_RESOLUTION_TIMER, _TIMER_ACCESS = 1, 2, 0x1F0003
_NAP = ctypes.c_int64(-500)  # 50 microseconds from now, in units of 100 ns
_GENERIC_READ, _SHARE_EVERYTHING, _OPEN_EXISTING = c_uint32(0x80000000), 7, 3
_PF_ARM_V82_DP = 43
_NO_ERROR_DIALOGS = 0x8003
_FAULTS = 0xC0000005, 0xC000001D, 0xC0000094  # a bad address, an illegal instruction and a division by zero
_THIS_PROCESS = c_void_p(-1)
_NEXT_HANDLER = 0
_CPU_KEY = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"

# Records of GetLogicalProcessorInformationEx.
_CORE_RELATION, _CACHE_RELATION = 0, 2
_RECORD = struct.Struct("<II")  # its relation, and its size
_CORE = struct.Struct("<8x1xB22xQH")  # efficiency class, processors, and their group
_CACHE = struct.Struct("<8xB3xII20xQH")  # level, size, type, processors, and their group
_INSTRUCTION_CACHE = 1

# A job's limits.
_EXTENDED_LIMITS, _LIMITS_BYTES, _FLAGS_OFFSET, _KILL_ON_JOB_CLOSE = 9, 144, 16, 0x2000
_SET_QUOTA_AND_TERMINATE = 0x101

# Access control lists.
_DACL_INFORMATION = 4
_ACE = struct.Struct("<BB2xI")  # its type, flags and rights. Whom it is for follows
_ACCESS_ALLOWED, _INHERIT_ONLY = 0, 8
_WRITE_RIGHTS = 0x500C0006  # to write or append data, to change the list or the owner, and the generic ones
_READ_RIGHTS = 0x80000001
_CROWDS = 1, 11, 17, 27  # the well-known groups Everyone, Interactive, Authenticated Users and Users


class Windows(OperatingSystem):
    name = "Windows"
    can_pin = True
    cpu_time_step_ms = 15.625
    protect_advice = "take that right away in the folder's Security settings"

    def __init__(self) -> None:
        ticks_a_second = ctypes.c_int64()
        _KERNEL.QueryPerformanceFrequency(ctypes.byref(ticks_a_second))
        self.clock_weights_ns = 1e9 / ticks_a_second.value, 0.0
        self._reading = threading.Lock()

    def cpu_name(self) -> str:
        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _CPU_KEY) as key:
            return " ".join(winreg.QueryValueEx(key, "ProcessorNameString")[0].split())
        return super().cpu_name()

    def cache_kb(self, cpu: int) -> Mapping[int, int]:
        _, our_group = _thread_affinity()
        return {
            level: size // 1024
            for level, size, kind, mask, group in _records(_CACHE_RELATION, _CACHE)
            if kind != _INSTRUCTION_CACHE and group == our_group and mask >> cpu & 1
        }

    def has_arm_dot_products(self) -> bool:
        return bool(_KERNEL.IsProcessorFeaturePresent(_PF_ARM_V82_DP))

    def allowed_cpus(self) -> set[int]:
        return set(_numbers(_thread_affinity()[0]))

    def cores(self) -> dict[str, Core]:
        """A higher efficiency class is a faster core."""
        allowed, our_group = _thread_affinity()
        records = _records(_CORE_RELATION, _CORE)
        fastest = max((rank for rank, _, _ in records), default=0)
        cores = {
            f"{group}:{mask:x}": Core(_numbers(mask & allowed), rank == fastest)
            for rank, mask, group in records
            if group == our_group and mask & allowed
        }
        return cores or super().cores()

    def pin(self, cpus: Iterable[int]) -> None:
        _KERNEL.SetThreadAffinityMask(_THIS_THREAD, _mask(cpus))

    @contextmanager
    def pool_calls(self) -> Iterator[PoolCalls]:
        """A nap is a wait for a timer, since `Sleep` may take 15 ms."""
        timer_flags = _MANUAL_RESET_TIMER | _HIGH_RESOLUTION_TIMER
        with (
            _closing(_KERNEL.CreateSemaphoreW(None, 0, _MOST_POSTS, None)) as semaphore,
            _closing(_KERNEL.CreateWaitableTimerExW(None, None, timer_flags, _TIMER_ACCESS)) as timer,
        ):
            yield PoolCalls(
                wait=NativeCall(_KERNEL.WaitForSingleObject, [semaphore, _INFINITE]),
                try_wait=NativeCall(_KERNEL.WaitForSingleObject, [semaphore, 0]),
                post=NativeCall(_KERNEL.ReleaseSemaphore, [semaphore, 1, 0]),
                give_way=NativeCall(_KERNEL.SwitchToThread),
                prepare_nap=NativeCall(_KERNEL.SetWaitableTimer, [timer, ctypes.addressof(_NAP)]),
                nap=NativeCall(_KERNEL.WaitForSingleObject, [timer, 1]),
                read_clock=NativeCall(_KERNEL.QueryPerformanceCounter),
            )

    def clock_ns(self) -> int:
        ticks = ctypes.c_int64()
        _KERNEL.QueryPerformanceCounter(ctypes.byref(ticks))
        return round(ticks.value * self.clock_weights_ns[0])

    def start_thread(self, handle: ThreadHandle, code: int, argument: int) -> None:
        handle.value = _KERNEL.CreateThread(None, c_size_t(0), c_void_p(code), c_void_p(argument), 0, None) or 0

    def join_thread(self, handle: ThreadHandle) -> None:
        _KERNEL.WaitForSingleObject(handle, c_uint32(_INFINITE))
        _KERNEL.CloseHandle(handle)

    def current_cpu(self) -> int:
        return int(_KERNEL.GetCurrentProcessorNumber())

    def place_threads(self, handles: Sequence[ThreadHandle], cpus: Set[int]) -> None:
        for handle in handles:
            _KERNEL.SetThreadAffinityMask(handle, _mask(cpus))

    def open_to_read(self, path: str | os.PathLike[str]) -> int:
        if os.path.isdir(path):
            raise IsADirectoryError
        handle = _KERNEL.CreateFileW(os.fspath(path), _GENERIC_READ, _SHARE_EVERYTHING, None, _OPEN_EXISTING, 0, None)
        return msvcrt.open_osfhandle(_checked(handle), os.O_RDONLY | os.O_NOINHERIT)

    def read_at(self, descriptor: int, buffer: memoryview, offset: int) -> int:
        with self._reading, open(descriptor, "rb", buffering=0, closefd=False) as file:
            file.seek(offset)
            return file.readinto(buffer) or 0

    @contextmanager
    def locked_folder(self, path: Path, wait_seconds: float, is_private: bool) -> Iterator[OpenFolder]:
        """The lock is a mutex that is named after the folder, so it leaves no file."""
        if is_private and path.lstat().st_file_attributes & stat.FILE_ATTRIBUTE_REPARSE_POINT:
            raise PermissionError("the folder is a link")
        if is_private and _crowds_have(path, _READ_RIGHTS | _WRITE_RIGHTS):
            raise PermissionError("other users can open the folder")
        digest = hashlib.sha256(os.fsencode(os.path.normcase(path.resolve()))).hexdigest()
        with _closing(_KERNEL.CreateMutexW(None, False, f"conv-autotune-{digest}")) as mutex:
            if _KERNEL.WaitForSingleObject(c_void_p(mutex), round(1e3 * wait_seconds)) == _WAIT_TIMEOUT:
                raise BlockingIOError
            try:
                yield OpenFolder(None, path)
            finally:
                _KERNEL.ReleaseMutex(c_void_p(mutex))

    def is_safe_from_strangers(self, path: Path, status: os.stat_result) -> bool:
        return not _crowds_have(path, _WRITE_RIGHTS)

    @contextmanager
    def child(self, arguments: Sequence[str], **options: Any) -> Iterator[Child]:
        """It is put in a job, which ends its processes when its last handle is closed."""
        limits = ctypes.create_string_buffer(_LIMITS_BYTES)
        struct.pack_into("<I", limits, _FLAGS_OFFSET, _KILL_ON_JOB_CLOSE)
        with (
            _closing(_KERNEL.CreateJobObjectW(None, None)) as job,
            subprocess.Popen(arguments, creationflags=subprocess.CREATE_NEW_PROCESS_GROUP, **options) as process,
        ):

            def kill() -> None:
                _KERNEL.TerminateJobObject(c_void_p(job), 1)
                process.kill()

            try:
                _KERNEL.SetInformationJobObject(c_void_p(job), _EXTENDED_LIMITS, limits, _LIMITS_BYTES)
                with _closing(_KERNEL.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, process.pid)) as handle:
                    _KERNEL.AssignProcessToJobObject(c_void_p(job), c_void_p(handle))
                yield Child(process, kill)
            finally:
                kill()

    def split_command(self, line: str) -> list[str]:
        """A backslash is part of a path here, and escapes nothing."""
        words = shlex.shlex(line, posix=True)
        words.whitespace_split, words.escape, words.commenters = True, "", ""
        return list(words)

    def join_command(self, words: Sequence[str]) -> str:
        return subprocess.list2cmdline(words)

    def crash_quietly(self) -> None:
        _KERNEL.SetErrorMode(_NO_ERROR_DIALOGS)
        _KERNEL.AddVectoredExceptionHandler(True, _FAULT_HANDLER)


def _end_on_fault(records: Any) -> int:
    """End the process before the stack is searched. Generated code has no unwind tables, so that might never end."""
    if (code := records[0][0]) in _FAULTS:
        _KERNEL.TerminateProcess(_THIS_PROCESS, c_uint32(code))
    return _NEXT_HANDLER


_FAULT_HANDLER = ctypes.WINFUNCTYPE(ctypes.c_long, ctypes.POINTER(ctypes.POINTER(c_uint32)))(_end_on_fault)


def _crowds_have(path: Path, wanted: int) -> bool:
    """Whether its access list gives any of these rights to a group that all users are in, or cannot be read."""
    size = c_uint32()
    _SECURITY.GetFileSecurityW(os.fspath(path), _DACL_INFORMATION, None, 0, ctypes.byref(size))
    descriptor = ctypes.create_string_buffer(size.value)
    if not _SECURITY.GetFileSecurityW(os.fspath(path), _DACL_INFORMATION, descriptor, size, ctypes.byref(size)):
        return True
    is_present, is_default, entries, entry = ctypes.c_int(), ctypes.c_int(), c_void_p(), c_void_p()
    _SECURITY.GetSecurityDescriptorDacl(descriptor, *map(ctypes.byref, (is_present, entries, is_default)))
    if not entries:  # which lets everyone do anything
        return True
    index = 0
    while _SECURITY.GetAce(entries, index, ctypes.byref(entry)) and entry.value:
        kind, flags, rights = _ACE.unpack(ctypes.string_at(entry, _ACE.size))
        is_granted = kind == _ACCESS_ALLOWED and not flags & _INHERIT_ONLY and rights & wanted
        holder = c_void_p(entry.value + _ACE.size)
        if is_granted and any(_SECURITY.IsWellKnownSid(holder, crowd) for crowd in _CROWDS):
            return True
        index += 1
    return False


def _checked(handle: int | None) -> int:
    if handle is None or handle in _INVALID_HANDLES:
        raise ctypes.WinError(ctypes.get_last_error())
    return handle


@contextmanager
def _closing(handle: int | None) -> Iterator[int]:
    opened = _checked(handle)
    try:
        yield opened
    finally:
        _KERNEL.CloseHandle(c_void_p(opened))


def _thread_affinity() -> tuple[int, int]:
    """The calling thread's mask of processors, and their group."""
    affinity = ctypes.create_string_buffer(16)
    _KERNEL.GetThreadGroupAffinity(_THIS_THREAD, affinity)
    mask, group = struct.unpack_from("<QH", affinity)
    return mask or 1, group


@functools.cache
def _records(relation: int, fields: struct.Struct) -> list[tuple[int, ...]]:
    size = c_uint32()
    _KERNEL.GetLogicalProcessorInformationEx(relation, None, ctypes.byref(size))
    data = ctypes.create_string_buffer(size.value)
    if not _KERNEL.GetLogicalProcessorInformationEx(relation, data, ctypes.byref(size)):
        return []
    records, start = [], 0
    while start < size.value:
        records.append(fields.unpack_from(data, start))
        start += _RECORD.unpack_from(data, start)[1]
    return records


def _numbers(mask: int) -> list[int]:
    return [number for number in range(mask.bit_length()) if mask >> number & 1]


def _mask(cpus: Iterable[int]) -> c_size_t:
    return c_size_t(sum(1 << number for number in cpus))
