"""What the engine asks of the operating system: the machine's description, memory pages and threads."""

import contextlib
import ctypes
import functools
import itertools
import math
import mmap
import os
import resource
import signal
import sys
from collections.abc import Iterator, Sequence

from autotune.errors import TooLargeError
from autotune.system import resources, sysfs
from autotune.system.affinity import allowed_cpus

HAS_THREADS = sys.platform == "linux"
HUGE_PAGE = 2 << 20
_PR_SET_PDEATHSIG = 1
_AT_HWCAP = 16
_HWCAP_ASIMDDP = 1 << 20
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE}


def usable_cores() -> int:
    """The processors that this process may run on, or fewer if its cgroup's quota would throttle that many."""
    quotas = resources.cgroup_quotas(resources.memberships())
    return max(1, int(min([len(allowed_cpus()), *quotas])))


def default_threads() -> int:
    """One for each usable physical core: a core's second hardware thread shares its FMA units."""
    return min(len(allowed_cores()), usable_cores())


def first_cpus(count: int) -> list[int]:
    """`count` of the allowed processors, each on a core of its own while there are any."""
    turns = itertools.zip_longest(*allowed_cores().values())
    return [cpu for turn in turns for cpu in turn if cpu is not None][:count]


def allowed_cores() -> dict[str, list[int]]:
    """The allowed processors of each physical core, by a name that is the same in every process."""
    cores: dict[str, list[int]] = {}
    for cpu in sorted(allowed_cpus()):
        siblings = sysfs.text(sysfs.root() / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings or str(cpu), []).append(cpu)
    return cores


def zeroed_pages(size: int) -> tuple[mmap.mmap, int]:
    """Private memory, and the offset in it of `size` bytes that lie on huge pages if the system has them."""
    huge = size >= HUGE_PAGE // 2
    try:
        length = (math.ceil(size / HUGE_PAGE) + 1) * HUGE_PAGE if huge else max(size, 1)
        pages = mmap.mmap(-1, length, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise TooLargeError(f"cannot get {size / 2**20:,.0f} MB of memory: use a smaller batch or image") from error
    if not huge:
        return pages, 0
    with contextlib.suppress(OSError, AttributeError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages, -ctypes.addressof(ctypes.c_char.from_buffer(pages)) % HUGE_PAGE


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def has_arm_dot_products() -> bool:
    """Whether this Arm processor has `sdot`. All of Apple's do."""
    if sys.platform != "linux":
        return sys.platform == "darwin"
    return bool(_libc().getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ASIMDDP)


def init_semaphore(address: int) -> None:
    _libc().sem_init(ctypes.c_void_p(address), 0, 0)


def post_semaphore(address: int) -> None:
    _libc().sem_post(ctypes.c_void_p(address))


def start_thread(handle: ctypes.c_ulong, code: int, argument: int) -> None:
    """Start a native thread that Python knows nothing of, and that takes no signals. `handle` stays 0 if none starts.

    The caller holds the handle from before, since Ctrl-C can come between the thread's start and the return.
    """
    with signals_blocked():
        if _libc().pthread_create(ctypes.byref(handle), None, ctypes.c_void_p(code), ctypes.c_void_p(argument)):
            handle.value = 0  # a failure leaves it undefined


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """Block all signals but faults in the calling thread, and for good in the threads and processes that it starts."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def die_with(parent: int) -> None:
    """Have this child process killed when `parent` ends, even if it is stopped then.

    Linux goes by the thread that made the child, which must outlive it.
    """
    if sys.platform == "linux":
        _libc().prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def crash_quietly() -> None:
    """Have a crash of this process leave no core file."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def current_cpu() -> int:
    return int(_libc().sched_getcpu())


def keep_off(cpu: int, handles: Sequence[ctypes.c_ulong]) -> None:
    """Let the threads run wherever the caller may, except on `cpu` if there is any other."""
    cpus = allowed_cpus() - {cpu} or allowed_cpus()
    mask = sum(1 << number for number in cpus).to_bytes(8 * (max(cpus) // 64 + 1), "little")
    for handle in handles:
        _libc().pthread_setaffinity_np(handle, ctypes.c_size_t(len(mask)), mask)


def join_thread(handle: ctypes.c_ulong) -> None:
    _libc().pthread_join(handle, None)
