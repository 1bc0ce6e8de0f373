"""Starting and watching other processes."""

import os
import pickle
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from paths import PYTHONPATH


def python(*arguments, mounts="", also=()):
    """It can import the tests' helpers, and from the folders in `also`.

    With `mounts`, it has a namespace of its own, which ends with it.
    """
    prefix = ["unshare", "-rm", "sh", "-ec", f'{mounts}; exec "$@"', "sh"] if mounts else []
    if mounts and (not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode):
        pytest.skip("this system lets no test mount anything")
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([PYTHONPATH, *map(str, also)])}
    return subprocess.run([*prefix, sys.executable, *arguments], capture_output=True, text=True, env=variables)


def command_lines_in(group):
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, _, its_group = (folder / "stat").read_text().rpartition(")")[2].split()[:3]
            if int(its_group) == group and state != "Z":
                found.append((folder / "cmdline").read_text())
    return found


@contextmanager
def crowded():
    """Holds this thread, and those that it starts, to one processor that three busy processes want too."""
    allowed, busy = os.sched_getaffinity(0), []
    os.sched_setaffinity(0, [max(allowed)])
    try:
        for _ in range(3):
            line = ["sh", "-c", "echo; while kill -0 $PPID; do :; done"]  # it cannot outlive the tests
            busy.append(subprocess.Popen(line, stdout=subprocess.PIPE))
            busy[-1].stdout.readline()
        yield
    finally:
        for process in busy:
            process.kill()
            process.communicate()
        os.sched_setaffinity(0, allowed)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def ignore_load():
    from autotune.tuning.measure.load_monitor import LoadMonitor

    LoadMonitor.share = lambda _: 1


def ignore_load_everywhere():
    """For a program that a test starts: whether the machine is busy must not decide the test."""
    from autotune.system.workers import WorkerProcess

    ignore_load()
    start = WorkerProcess.start
    WorkerProcess.start = lambda worker, prepare=None: start(worker, ignore_load)


def call_each(pickled):
    for function in pickle.loads(pickled):
        function()
