"""What POSIX offers everywhere. macOS and Linux build on it."""

import ctypes
import errno
import fcntl
import os
import platform
import resource
import shlex
import signal
import stat
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from autotune.system.backends.interface import Child, NativeCall, OpenFolder, OperatingSystem, PoolCalls, ThreadHandle

_NAP_US = 50
_LOCK_POLL_SECONDS = 0.005
_SEM_FAILED = None, ctypes.c_void_p(-1).value  # on Linux, and on macOS
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE}
_OTHERS_MAY_WRITE = stat.S_IWGRP | stat.S_IWOTH
_ROOT = 0
# It ends a process group when its input closes, as that does after a `kill -9`.
_GUARD = 'read -r line; kill -s KILL -- "-$0"'


class Posix(OperatingSystem):
    name = platform.system()
    clock_weights_ns = 1e9, 1.0
    protect_advice = "run `chmod -R go-w` on it"
    _clock = time.CLOCK_MONOTONIC

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        # Its other two arguments are variadic, which Apple's processors pass differently.
        self._libc.sem_open.argtypes = ctypes.c_char_p, ctypes.c_int
        self._libc.sem_open.restype = ctypes.c_void_p

    def load_average(self) -> float | None:
        return os.getloadavg()[0]

    @contextmanager
    def pool_calls(self) -> Iterator[PoolCalls]:
        libc = self._libc
        with self._semaphore() as semaphore:
            yield PoolCalls(
                wait=NativeCall(libc.sem_wait, [semaphore]),
                try_wait=NativeCall(libc.sem_trywait, [semaphore]),
                post=NativeCall(libc.sem_post, [semaphore]),
                give_way=NativeCall(libc.sched_yield),
                prepare_nap=NativeCall(libc.sched_yield),
                nap=NativeCall(libc.usleep, [_NAP_US]),
                read_clock=NativeCall(libc.clock_gettime, [self._clock]),
            )

    @contextmanager
    def _semaphore(self) -> Iterator[int]:
        """A named one, since macOS has no others. It loses its name at once."""
        name = f"/autotune-{os.urandom(8).hex()}".encode()
        semaphore = self._libc.sem_open(name, os.O_CREAT | os.O_EXCL, ctypes.c_uint(0o600), ctypes.c_uint(0))
        if semaphore in _SEM_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._libc.sem_unlink(name)
        yield semaphore
        self._libc.sem_close(ctypes.c_void_p(semaphore))

    def clock_ns(self) -> int:
        return time.clock_gettime_ns(self._clock)

    def start_thread(self, handle: ThreadHandle, code: int, argument: int) -> None:
        self._create_thread(handle, None, code, argument)

    def _create_thread(self, handle: ThreadHandle, attributes: object, code: int, argument: int) -> None:
        with self.signals_blocked():
            if self._libc.pthread_create(ctypes.byref(handle), attributes, *map(ctypes.c_void_p, (code, argument))):
                handle.value = 0  # a failure leaves it undefined

    def join_thread(self, handle: ThreadHandle) -> None:
        self._libc.pthread_join(handle, None)

    def open_to_read(self, path: str | os.PathLike[str]) -> int:
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)

    def read_at(self, descriptor: int, buffer: memoryview, offset: int) -> int:
        return os.preadv(descriptor, [buffer[: 2**30]], offset)  # macOS refuses 2 GB or more

    @contextmanager
    def locked_folder(self, path: Path, wait_seconds: float, is_private: bool) -> Iterator[OpenFolder]:
        with ExitStack() as stack:
            folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | (os.O_NOFOLLOW if is_private else 0))
            stack.callback(os.close, folder)
            if is_private:
                if os.fstat(folder).st_uid != os.geteuid():
                    raise PermissionError("the folder is another user's")
                os.fchmod(folder, 0o700)
            _lock(folder, time.monotonic() + wait_seconds)
            stack.callback(fcntl.flock, folder, fcntl.LOCK_UN)  # closing would not do, after a fork
            yield OpenFolder(folder, Path())

    def lacks_locks(self, folder: Path) -> bool:
        try:
            with tempfile.TemporaryFile(dir=folder) as probe:
                fcntl.lockf(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno == errno.ENOLCK
        return False

    def is_safe_from_strangers(self, path: Path, status: os.stat_result) -> bool:
        if status.st_mode & _OTHERS_MAY_WRITE:
            return bool(os.statvfs(path).f_flag & os.ST_RDONLY)
        if status.st_uid in (os.geteuid(), _ROOT):
            return True
        # Another user's, as in an image. Under a folder such as /tmp, anyone could have put it there.
        folder = path if stat.S_ISDIR(status.st_mode) else path.parent
        return not any(parent.stat().st_mode & stat.S_IWOTH for parent in folder.resolve().parents)

    @contextmanager
    def child(self, arguments: Sequence[str], **options: Any) -> Iterator[Child]:
        with ExitStack() as stack:
            stack.enter_context(suppress(BrokenPipeError))  # from closing its input
            process = stack.enter_context(subprocess.Popen(arguments, process_group=0, **options))

            def kill() -> None:
                if process.returncode is None:
                    with suppress(OSError):
                        os.killpg(process.pid, signal.SIGKILL)

            stack.callback(kill)
            with suppress(OSError):  # an image may have no shell
                line = ["/bin/sh", "-c", _GUARD, str(process.pid)]
                guard = subprocess.Popen(line, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, process_group=0)
                stack.enter_context(guard)
                stack.callback(guard.kill)
            yield Child(process, kill)

    def split_command(self, line: str) -> list[str]:
        return shlex.split(line)

    def join_command(self, words: Sequence[str]) -> str:
        return shlex.join(words)

    def crash_quietly(self) -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    @contextmanager
    def signals_blocked(self) -> Iterator[None]:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _lock(descriptor: int, deadline: float) -> None:
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(_LOCK_POLL_SECONDS)
