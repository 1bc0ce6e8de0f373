import os
import subprocess
import sys
import time
from contextlib import closing

import onnx
import psutil
import pytest
from paths import PYTHONPATH
from processes import python, wait_until
from small_models import chain

from autotune import AutotuneError, AutotuneWarning, Plan
from autotune.errors import TooLargeError, warn
from autotune.system import spawning, workers
from autotune.system.workers import Died, WorkerProcess


@pytest.fixture
def worker(real_workers):
    real_workers.clear()
    with closing(WorkerProcess()) as worker:
        yield worker


def test_what_comes_back_from_a_worker(worker):
    def fail(error):
        raise error

    assert worker.call(lambda count: "x" * count, 10**6) == "x" * 10**6
    assert worker.call(os.getpid) == worker.call(os.getpid) != os.getpid()
    with pytest.warns(AutotuneWarning, match="mind"):
        worker.call(warn, "mind")
    with pytest.raises(AutotuneError, match="no such"):
        worker.call(fail, AutotuneError("no such"))
    for work, status in (lambda: fail(TooLargeError("")), "out_of_memory"), (lambda: os._exit(3), "crashed"):
        with pytest.raises(Died) as caught:
            worker.call(work)
        assert caught.value.status == status


def test_an_object_lasts_as_long_as_its_remote_and_its_process(worker):
    kept, dropped = worker.keep(list, "ab"), worker.keep(list, "cd")
    del dropped
    assert worker.call(lambda ours: (ours, len(workers._kept)), kept) == (["a", "b"], 1)
    with pytest.raises(Died) as caught:
        worker.call(lambda: (workers.report("so far"), os._exit(3)))
    assert (caught.value.last_report, kept.is_alive) == ("so far", False)
    with pytest.raises(Died, match="has ended"):
        worker.call(len, kept)


def test_what_cannot_be_unpickled_is_an_error_and_no_hang(worker):
    class OneWay:
        def __reduce__(self):
            return int, ("no number",)

    def report_much():
        for _ in range(100):
            workers.report((OneWay(), bytes(10**5)))
        return OneWay()

    with pytest.raises(ValueError, match="no number"):
        worker.call(report_much, timeout_s=60)
    assert worker.call(len, "ab") == 2


def test_a_task_that_waits_out_its_time_is_not_blamed(worker, real_load):
    with pytest.raises(Died) as caught:
        worker.call(time.sleep, 60, timeout_s=0.4)
    assert caught.value.status == "disturbed"


def test_a_system_that_will_not_start_a_process(worker, monkeypatch):
    def refuse(_):
        raise BlockingIOError(11, "Resource temporarily unavailable")

    monkeypatch.setattr(spawning._Process, "start", refuse)
    with pytest.warns(AutotuneWarning, match="would not start a process .*temporarily"):
        assert worker.call(os.getpid) == os.getpid()


def test_nothing_is_imported_from_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "joblib", "random", "numpy":
        (tmp_path / f"{name}.py").write_text("open('imported', 'w')")
    program = "from autotune.system import workers; it = workers.WorkerProcess(); print(it.call(abs, -2)); it.close()"
    ended = python("-P", "-W", "error", "-c", program)
    assert (ended.stdout, ended.stderr, (tmp_path / "imported").exists()) == ("2\n", "", False)


def test_a_busy_worker_ends_with_its_killed_parent():
    program = (
        "import os; from autotune.system.workers import WorkerProcess\n"
        "worker = WorkerProcess(); worker.call(exec, 'import os; print(os.getpid(), flush=True)\\nwhile True: pass')"
    )
    variables = os.environ | {"PYTHONPATH": PYTHONPATH}
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, env=variables) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()

    def has_ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended)


UNGUARDED = """
import warnings, autotune
warnings.filterwarnings("error", ".*start a process")
print("began")
autotune.tune("m.onnx", threads=1, budget=0.001, algorithms="direct", db="t.db").save("plan.json")
"""
IN_A_DAEMON = f"""
import multiprocessing
if __name__ == "__main__":
    daemon = multiprocessing.get_context("spawn").Process(target=exec, args=[{UNGUARDED!r}], daemon=True)
    daemon.start()
    daemon.join()
"""


@pytest.mark.parametrize("program", [UNGUARDED, IN_A_DAEMON], ids=["with no main guard", "in a daemon"])
def test_any_script_can_tune(tmp_path, monkeypatch, program):
    monkeypatch.chdir(tmp_path)
    onnx.save(chain(layers=((16, 3),)), "m.onnx")
    (tmp_path / "script.py").write_text(program)
    ended = python("script.py")
    assert ended.stdout == "began\n", ended.stderr
    assert len(Plan.load("plan.json").layers) == 1
