"""All that the package asks of an operating system. The methods with bodies suit one that offers nothing better."""

import ctypes
import math
import os
import platform
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import psutil

ThreadHandle = ctypes.c_size_t  # 0 until its thread has started
CALL_ARGUMENTS = 6  # generated code passes so many to every function, which ignores those that it does not take


class NativeCall(NamedTuple):
    """A C function and its arguments, as words. Generated code knows the system only through these."""

    function: Any  # from ctypes
    arguments: Sequence[int] = ()

    @property
    def words(self) -> list[int]:
        address = ctypes.cast(self.function, ctypes.c_void_p).value or 0
        return [address, *self.arguments, *[0] * (CALL_ARGUMENTS - len(self.arguments))]

    def __call__(self) -> int:
        return int(self.function(*map(ctypes.c_size_t, self.arguments)))


class PoolCalls(NamedTuple):
    """What a thread pool needs. The first three work on a semaphore of its own, and the waits return 0 on success."""

    wait: NativeCall
    try_wait: NativeCall
    post: NativeCall
    give_way: NativeCall
    prepare_nap: NativeCall
    nap: NativeCall
    # It writes two words. Their address is its second argument, and its first too if it has no other.
    read_clock: NativeCall


class Core(NamedTuple):
    cpus: list[int]  # its hardware threads, as far as this process may use them
    is_fast: bool = True  # false for an efficiency core


class Child(NamedTuple):
    """Another program, and a function that ends it and all that it has started."""

    process: "subprocess.Popen[Any]"
    kill: Callable[[], None]


class OpenFolder(NamedTuple):
    """How `os` is to find a folder's files: by `prefix / name`, with `dir_fd=descriptor`."""

    descriptor: int | None
    prefix: Path


class OperatingSystem(ABC):
    name: str  # as a message calls it
    can_pin = False
    has_sysfs = False
    cpu_time_step_ms = 0.0  # by which a process's processor time moves
    clock_weights_ns: tuple[float, float]  # of the two words that `PoolCalls.read_clock` writes
    protect_advice: str  # how to keep other users from writing to a folder

    # Processors and memory

    def cpu_name(self) -> str:
        return platform.processor() or platform.machine()

    def cache_kb(self, cpu: int) -> Mapping[int, int]:
        """The size of each level of a processor's data cache that the system reports."""
        return {}

    def has_arm_dot_products(self) -> bool:
        return False

    def allowed_cpus(self) -> set[int]:
        """Those that the calling thread may run on."""
        return set(range(os.cpu_count() or 1))

    def cores(self) -> dict[str, Core]:
        """The physical cores that have an allowed processor, by a name that is the same in every process."""
        cpus = sorted(self.allowed_cpus())
        count = min(psutil.cpu_count(logical=False) or len(cpus), len(cpus))
        return {str(first): Core(cpus[first::count]) for first in range(count)}

    def cpu_quota(self) -> float:
        """How many processors' time this process may have."""
        return math.inf

    def pin(self, cpus: Iterable[int]) -> None:  # noqa: B027
        """Hold the calling thread to these processors, as far as that is possible."""

    def load_average(self) -> float | None:
        return None

    def free_bytes(self) -> float:
        return psutil.virtual_memory().available

    # Native threads

    @abstractmethod
    def pool_calls(self) -> AbstractContextManager[PoolCalls]:
        """Make what a thread pool needs, or raise OSError."""

    @abstractmethod
    def clock_ns(self) -> int:
        """The time on the clock of `PoolCalls.read_clock`."""

    @abstractmethod
    def start_thread(self, handle: ThreadHandle, code: int, argument: int) -> None:
        """Start a thread that Python knows nothing of. `handle` stays 0 if none starts.

        The caller holds the handle from before, since Ctrl-C can come between the thread's start and the return.
        """

    @abstractmethod
    def join_thread(self, handle: ThreadHandle) -> None: ...

    def current_cpu(self) -> int:
        """The processor that the calling thread is on, or 0 where threads cannot be placed."""
        return 0

    def place_threads(self, handles: Sequence[ThreadHandle], cpus: Set[int]) -> None:  # noqa: B027
        """Hold these threads to some processors, as far as that is possible."""

    # Files

    @abstractmethod
    def open_to_read(self, path: str | os.PathLike[str]) -> int:
        """Return a descriptor, without waiting for a pipe's writer. The file can still be renamed or deleted."""

    @abstractmethod
    def read_at(self, descriptor: int, buffer: memoryview, offset: int) -> int:
        """Read into the buffer, from any thread, and return the count of bytes."""

    @abstractmethod
    def locked_folder(self, path: Path, wait_seconds: float, is_private: bool) -> AbstractContextManager[OpenFolder]:
        """Hold a folder against other threads and processes. Raises BlockingIOError if one of them keeps it.

        If it `is_private`, it must be this user's, and is closed to others.
        """

    def lacks_locks(self, folder: Path) -> bool:
        """Whether its file system cannot lock files."""
        return False

    @abstractmethod
    def is_safe_from_strangers(self, path: Path, status: os.stat_result) -> bool:
        """Whether no other user can have written this file or folder."""

    # Processes

    @abstractmethod
    def child(self, arguments: Sequence[str], **options: Any) -> AbstractContextManager[Child]:
        """Start a program that Ctrl-C does not reach. It ends with the block, or with this process if that dies."""

    @abstractmethod
    def split_command(self, line: str) -> list[str]:
        """The words of a command as this system's users type it. Raises ValueError if it is malformed."""

    @abstractmethod
    def join_command(self, words: Sequence[str]) -> str: ...

    @abstractmethod
    def crash_quietly(self) -> None:
        """Have a crash of this process leave no core file, and show no dialog."""

    def signals_blocked(self) -> AbstractContextManager[None]:
        """Keep signals from the calling thread, and for good from the threads and processes that it starts."""
        return nullcontext()
