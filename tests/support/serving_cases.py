"""What a server does to a Session. Each case runs in a process of its own: `python serving_cases.py CASE`."""

import copy
import gc
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest

from autotune import AutotuneError, Session
from autotune.jit.compiler import object_code
from autotune.jit.target import host_target
from autotune.kernels.probes import FmaProbe
from autotune.session import model_code
from autotune.session.loaded_model import LoadedModel
from autotune.system import cores

cores.default_threads = cores.usable_cores = lambda: 2
MODEL = "m.onnx"
FEEDS = [{"x": x} for x in np.load("x.npy")]
EXPECTED = np.load("y.npy")


def is_right(session, number=0):
    [y] = session.run(None, FEEDS[number])
    return bool(np.abs(y - EXPECTED[number]).max() < 1e-5 * np.abs(EXPECTED[number]).max())


def megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def threads():
    return set(os.listdir("/proc/self/task"))


def wait_for_threads(before):
    """A joined thread may still be listed for a moment."""
    while threads() - before:
        time.sleep(0.01)


def eight_threads_share_one():
    for count in 2, 1:
        session = Session(MODEL, threads=count)
        with ThreadPoolExecutor(8) as pool:

            def round_of(runs, session=session, pool=pool):
                assert all(pool.map(lambda number: all(is_right(session, number) for _ in range(runs // 8)), range(8)))
                return megabytes()

            before, after = round_of(2000), round_of(10_000)
        print(f"threads={count}: {before:.1f} MB, then {after:.1f} MB")
        assert after - before < 2
        assert sum(bool(lane.workspace) for lane in session._server.lanes) == 2 // count


def several_at_once():
    def serve(number):
        with Session(MODEL, threads=1 + number % 2, best_of=number == 0) as session:
            return all(is_right(session, number) for _ in range(60))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(serve, range(6)))


def two_hundred_leak_nothing():
    assert is_right(Session(MODEL))
    before, tasks, files, kept = megabytes(), threads(), set(os.listdir("/proc/self/fd")), []
    maps = len(Path("/proc/self/maps").read_text().splitlines())
    for number in range(200):
        session = Session(MODEL)
        assert is_right(session)
        if number % 2:  # the others are only dropped
            session.close()
            kept.append(session)
    wait_for_threads(tasks)
    print(f"{megabytes() - before:.1f} MB more")
    assert megabytes() - before < 20
    assert set(os.listdir("/proc/self/fd")) == files
    assert len(Path("/proc/self/maps").read_text().splitlines()) < maps + 50


def dropping_needs_no_collector():
    gc.disable()
    tasks, session = threads(), Session(onnx.load(MODEL))
    assert is_right(session)
    [program] = map(weakref.ref, session._server.lanes[0].workspace.programs.values())
    del session
    assert program() is None
    wait_for_threads(tasks)


def _run_until_the_alarm(session, seconds):
    """A function of its own, since in Python 3.14 a `try` misses an interruption at the end of a loop's turn."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    while signal.getitimer(signal.ITIMER_REAL)[0]:
        assert is_right(session)
    time.sleep(0)


def ctrl_c_at_any_moment():
    """While it compiles, starts its threads and runs."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    sys.unraisablehook = lambda _: None  # Python only prints one that lands in a finalizer
    assert is_right(Session(MODEL))
    tasks, chance, hits = threads(), random.Random(0), 0
    for _ in range(30):
        with Session("free.onnx") as session:
            for _ in range(20):
                try:
                    _run_until_the_alarm(session, 10 ** chance.uniform(-5, -1.7))
                except KeyboardInterrupt:
                    hits += 1
            with ThreadPoolExecutor(1) as pool:  # which a lock left held would stop
                assert pool.submit(is_right, session, 1).result()
    assert hits > 300
    gc.collect()
    wait_for_threads(tasks)


def a_signal_handler_closes_it():
    def close(*_):
        with suppress(AutotuneError):
            assert is_right(session)
        session.close()

    signal.signal(signal.SIGALRM, close)
    for _ in range(30):
        session = Session(MODEL)
        signal.setitimer(signal.ITIMER_REAL, 0.003)
        with pytest.raises(AutotuneError, match="closed"):
            while is_right(session):
                pass


def a_signal_handler_closes_it_in_mid_build():
    """Another thread holds a lane, and waits to build."""
    session, executable = Session("free.onnx", threads=1), LoadedModel.executable
    other = threading.Thread(target=lambda: is_right(session))

    def interrupted(*arguments):
        LoadedModel.executable = executable
        other.start()
        while not session._server.lanes[1].is_busy:
            time.sleep(0.001)
        signal.raise_signal(signal.SIGALRM)
        return executable(*arguments)

    signal.signal(signal.SIGALRM, lambda *_: session.close())
    LoadedModel.executable = interrupted
    assert is_right(session)
    other.join()
    assert session._server is None


def ctrl_c_while_a_fork_waits():
    def build():
        with model_code.BUILDING:
            building.set()
            time.sleep(0.3)

    building, sys.unraisablehook = threading.Event(), lambda _: None
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    threading.Thread(target=build).start()
    building.wait()
    with suppress(KeyboardInterrupt):  # if it comes before the fork
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        if not (child := os.fork()):
            os._exit(0 if is_right(Session(MODEL)) else 1)
        assert os.waitpid(child, 0)[1] == 0


def closed_by_a_finalizer_at_exit():
    class Owner:
        def __del__(self):
            self.session.close()

    def hold(lane, held):
        with lane.lock:
            held.set()
            threading.Event().wait()

    PRELOADED.append(owner := Owner())
    owner.session, held = Session(MODEL), threading.Event()
    owner.cycle = owner
    threading.Thread(target=hold, args=(owner.session._server.lanes[0], held), daemon=True).start()
    held.wait()
    PRELOADED.clear()
    gc.disable()


def closing_under_running_threads():
    def serve(session):
        with pytest.raises(AutotuneError, match="closed"):
            while is_right(session):
                running.set()

    for count in 1, 2:
        session, running = Session(MODEL, threads=count), threading.Event()
        with ThreadPoolExecutor(4) as pool:
            serving = pool.map(serve, [session] * 4)
            running.wait()
            session.close()
            list(serving)


def forks_while_others_run_and_compile():
    def keep(action):
        while not done.is_set():
            action()

    session, done = Session(MODEL), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        others = [pool.submit(keep, action) for action in (lambda: is_right(session), lambda: Session(MODEL))]
        for number in range(20):
            if not (child := os.fork()):
                is_sound = is_right(session, number % 8) and is_right(Session(MODEL))
                session.close()
                os._exit(0 if is_sound else 1)
            assert os.waitpid(child, 0)[1] == 0
        done.set()
    assert not any(other.exception() for other in others)


def _preloaded(number):
    return is_right(PRELOADED[0], number)


def preloaded_for_a_pool():
    PRELOADED.append(Session(MODEL))
    assert _preloaded(0)
    with multiprocessing.get_context("fork").Pool(3) as pool:
        assert all(pool.map(_preloaded, [*range(8)] * 5, 1))
    with pytest.raises(AutotuneError, match="cannot be copied"):
        copy.deepcopy(PRELOADED[0])


def idle_workers_sleep():
    def state(task):
        lines = Path(f"/proc/self/task/{task}/status").read_text().splitlines()
        return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]

    tasks, session = threads(), Session(MODEL)
    assert is_right(session)
    while len(threads() - tasks) > 1:  # the thread that loaded the code may still be on its way out
        time.sleep(0.01)
    [worker] = threads() - tasks
    while "sleeping" not in state(worker)[0]:
        time.sleep(0.01)
    time.sleep(0.05)
    before = state(worker)
    time.sleep(0.3)
    assert state(worker) == before


def exit_with_runs_in_flight():
    def serve(session):
        while is_right(session):
            running.release()

    running = threading.Semaphore(0)
    for target, arguments in (serve, [Session(MODEL)]), (serve, [Session(MODEL, threads=1)]):
        threading.Thread(target=target, args=arguments, daemon=True).start()
    threading.Thread(target=lambda: [Session(MODEL) for _ in range(10**6)], daemon=True).start()
    probes = (FmaProbe(turns) for turns in range(1, 10**6))
    threading.Thread(target=lambda: [object_code(probe, host_target()) for probe in probes], daemon=True).start()
    PRELOADED.append(Session(MODEL))
    assert _preloaded(0)
    for _ in range(100):
        running.acquire()


PRELOADED = []

if __name__ == "__main__":
    globals()[sys.argv[1]]()
