"""Runs generated AArch64 code under qemu-user, on memory that it shares with the test through a file."""

import ctypes
import mmap
import platform
import shutil
import subprocess

import numpy as np

from autotune.core.dtypes import FLOAT32
from autotune.jit.cache import CodeCache
from autotune.jit.compiler import with_callees
from autotune.jit.target import named_target
from autotune.kernels.runner import Follower, Leader, PoolWord
from autotune.system.backends.interface import CALL_ARGUMENTS, PoolCalls

COMPILER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
AVAILABLE = platform.machine() == "x86_64" and all(map(shutil.which, (COMPILER, QEMU)))
BASE, SIZE = 0x2000_0000_0000, 1 << 28
CALLS = {
    "wait": "sem_wait, &semaphore",
    "try_wait": "sem_trywait, &semaphore",
    "post": "sem_post, &semaphore",
    "give_way": "sched_yield, 0",
    "prepare_nap": "sched_yield, 0",
    "nap": "usleep, (void *)50",
    "read_clock": "clock_gettime, (void *)CLOCK_MONOTONIC",
}

MAIN = f"""
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>
void {Leader().symbol}(long *, long);
void *{Follower().symbol}(void *);
int main(int count, char **words) {{
    static long crew[{PoolWord.WORDS}] __attribute__((aligned(64)));
    static sem_t semaphore;
    void *calls[][2] = {{{", ".join("{" + CALLS[name] + "}" for name in PoolCalls._fields)}}};
    for (int i = 0; i < {len(CALLS)}; i++)
        for (int j = 0; j < 2; j++) crew[{PoolWord.CALLS} + i * {1 + CALL_ARGUMENTS} + j] = (long)calls[i][j];
    pthread_t workers[64];
    int helpers = atoi(words[3]) - 1;
    if (mmap((void *){BASE}, {SIZE}, PROT_READ | PROT_WRITE, MAP_SHARED, open(words[1], O_RDWR), 0) != (void *){BASE})
        return 1;
    sem_init(&semaphore, 0, 0);
    for (int i = 0; i < helpers; i++) pthread_create(&workers[i], 0, {Follower().symbol}, crew);
    unsigned before = __builtin_aarch64_get_fpcr();
    {Leader().symbol}(crew, atol(words[2]));
    crew[{PoolWord.STOP}] = 1;
    for (int i = 0; i < helpers; i++) sem_post(&semaphore);
    for (int i = 0; i < helpers; i++) pthread_join(workers[i], 0);
    return __builtin_aarch64_get_fpcr() == before ? 0 : 2;
}}
"""


class Emulator:
    """Stands in for the allocator, for a Library and for a Team."""

    def __init__(self, folder):
        self.folder, self.cache, self.used = folder, CodeCache(named_target("neon")), 0
        self._libc = ctypes.CDLL(None)
        self._libc.mmap.restype = ctypes.c_void_p
        with open(folder / "memory", "w+b") as file:
            file.truncate(SIZE)
            place = ctypes.c_void_p(BASE), ctypes.c_size_t(SIZE)
            access = mmap.PROT_READ | mmap.PROT_WRITE
            assert self._libc.mmap(*place, access, mmap.MAP_SHARED, file.fileno(), ctypes.c_long(0)) == BASE
        self._floats = np.frombuffer((ctypes.c_char * SIZE).from_address(BASE), np.float32)
        (folder / "main.c").write_text(MAIN)
        subprocess.run([COMPILER, "-c", "main.c"], cwd=folder, check=True)

    def close(self):
        self._libc.munmap(ctypes.c_void_p(BASE), ctypes.c_size_t(SIZE))

    def zeros(self, count, element=FLOAT32):
        size = count * element.bytes
        start = self.used
        self.used += -(-size // 64) * 16
        self._floats[start : self.used] = 0
        return self._floats[start : self.used].view(np.uint8)[:size].view(element.numpy)

    def link(self, routines, cache=None):
        everything = with_callees([*routines, Leader(), Follower()])
        for symbol, routine in everything.items():
            (self.folder / f"{symbol}.o").write_bytes(self.cache.get(routine))
        objects = ["main.o", *(f"{symbol}.o" for symbol in everything)]
        subprocess.run([COMPILER, "-static", "-pthread", "-o", "program", *objects], cwd=self.folder, check=True)
        listing = subprocess.check_output(["aarch64-linux-gnu-nm", "--defined-only", "program"], cwd=self.folder)
        self._addresses = {name.decode(): int(place, 16) for place, _, name in map(bytes.split, listing.splitlines())}
        return self

    def address(self, routine):
        return self._addresses[routine.symbol]

    def run(self, step_table):
        command = [
            QEMU,
            "-cpu",
            self.cache.target.cpu,
            "./program",
            "memory",
            str(step_table.address),
            str(step_table.threads),
        ]
        subprocess.run(command, cwd=self.folder, check=True, timeout=300)
