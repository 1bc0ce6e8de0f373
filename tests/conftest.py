import functools
import os
import sys

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keeps the tests out of the user's database and code cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTOTUNE_HOME", str(tmp_path_factory.mktemp("home")))
        # And away from this machine's meters, which would change what they store and print.
        patch.setenv("AUTOTUNE_SYSFS", str(without_meters(tmp_path_factory.mktemp("sys"))))
        for name in "METER", "STATIC_WATTS", "CORE_WATTS":
            patch.delenv(f"AUTOTUNE_{name}", raising=False)
        yield


def without_meters(root):
    for name in ("devices", "fs") if sys.platform == "linux" else ():
        (root / name).symlink_to(f"/sys/{name}")
    return root


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    """An empty one."""
    monkeypatch.setenv("AUTOTUNE_SYSFS", str(tmp_path / "sys"))
    return tmp_path / "sys"


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr("autotune.system.cores.usable_cores", lambda: 2)


@pytest.fixture(autouse=True)
def idle_machine(request, monkeypatch):
    """Whether the machine that runs the tests is busy must not decide them, unless they ask for `real_load`."""
    if "real_load" not in request.fixturenames:
        monkeypatch.setattr("autotune.tuning.measure.load_monitor.LoadMonitor.share", lambda _: 1.0)
        monkeypatch.setattr("autotune.system.workers._LEAST_CPU_SHARE", 0)


@pytest.fixture
def real_load():
    """Leaves the load detector as it is."""


@pytest.fixture(scope="session", autouse=True)
def workers_in_this_process():
    """Tasks and results are pickled as ever, but run here, which is quicker and lets a test's patches reach them."""
    from autotune.system import workers

    def start(worker, prepare=None):
        worker._host = worker._host or workers._ThisProcess()

    real_start = workers.WorkerProcess.start
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workers.WorkerProcess, "start", start)
        yield real_start


@pytest.fixture
def real_workers(request, monkeypatch, workers_in_this_process):
    """Workers are processes. Each calls the functions in this list when it starts, to apply a test's patches."""
    import cloudpickle
    import processes

    patches = [] if "real_load" in request.fixturenames else [processes.ignore_load]

    def start(worker, prepare=None):
        workers_in_this_process(worker, functools.partial(processes.call_each, cloudpickle.dumps(patches)))

    monkeypatch.setattr("autotune.system.workers.WorkerProcess.start", start)
    return patches
