"""What every system's backend must do, and the paths of systems that the tests do not run on."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from commands import refusal, rows
from paths import ROOT
from plain_models import assert_right, float_model
from processes import python, wait_until
from simulated import write

import autotune
from autotune.system import cores
from autotune.system.affinity import pinned
from autotune.system.backends import SYSTEM

only_linux = pytest.mark.skipif(SYSTEM.name != "Linux" or not SYSTEM.has_sysfs, reason="needs Linux's own path")
only_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def test_the_machine_is_described():
    assert SYSTEM.cpu_name()
    assert sorted(cpu for core in SYSTEM.cores().values() for cpu in core.cpus) == sorted(SYSTEM.allowed_cpus())
    assert 1 <= cores.default_threads() <= cores.physical_cores() <= len(SYSTEM.allowed_cpus())
    assert all(0 <= size < 2**22 for size in SYSTEM.cache_kb(min(SYSTEM.allowed_cpus())).values())
    assert SYSTEM.free_bytes() > 2**20


def test_the_semaphore_counts():
    with SYSTEM.pool_calls() as calls:
        assert calls.try_wait() != 0
        calls.post(), calls.post()
        assert (calls.wait(), calls.try_wait()) == (0, 0)
        assert calls.try_wait() != 0
        calls.prepare_nap(), calls.nap(), calls.give_way()


def test_generated_code_keeps_the_same_time_as_python():
    before = time.perf_counter()
    layers = autotune.profile(float_model(), threads=1, input_shape=(1, 8, 200, 200), runs=1)
    assert 0 < sum(row["time_ms"] for row in layers if row["op_type"] == "Conv") < 1e3 * (time.perf_counter() - before)
    assert all(row["gflops"] < 1e4 for row in layers if row["op_type"] == "Conv")


@pytest.mark.skipif(not SYSTEM.can_pin, reason="needs pinning")
def test_a_thread_is_pinned_and_set_free():
    before = SYSTEM.allowed_cpus()
    with pinned([max(before)]):
        assert (SYSTEM.allowed_cpus(), SYSTEM.current_cpu()) == ({max(before)}, max(before))
    assert SYSTEM.allowed_cpus() == before


def test_an_open_file_is_read_by_many_threads_and_outlives_its_name(tmp_path):
    (path := tmp_path / "naïve file").write_bytes(data := bytes(range(256)) * 64)
    descriptor = SYSTEM.open_to_read(path)
    path.rename(tmp_path / "moved")

    def read(offset):
        return (SYSTEM.read_at(descriptor, memoryview(buffer := bytearray(40)), offset), buffer)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(read, range(999))) == [(40, data[offset : offset + 40]) for offset in range(999)]
    os.close(descriptor)


def test_a_locked_folder_keeps_others_out(tmp_path):
    def is_free():
        found = []

        def attempt():
            try:
                with SYSTEM.locked_folder(tmp_path, 0.02, is_private=False):
                    found.append(True)
            except BlockingIOError:
                found.append(False)

        (thread := threading.Thread(target=attempt)).start()
        thread.join()
        return found[0]

    with SYSTEM.locked_folder(tmp_path, 0, is_private=False):
        assert not is_free()
    assert is_free()
    assert not list(tmp_path.iterdir())


def test_a_child_ends_with_its_block_and_with_a_killed_parent():
    sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
    with SYSTEM.child(sleeper) as child:
        assert child.process.poll() is None
    assert child.process.poll() is not None
    program = f"""
import os, psutil
from autotune.system.backends import SYSTEM
with SYSTEM.child({sleeper!r}, stdout={subprocess.DEVNULL}, stderr={subprocess.DEVNULL}) as child:
    print(child.process.pid, flush=True)
    psutil.Process().kill()
"""
    orphan = int(python("-c", program).stdout)
    wait_until(lambda: not psutil.pid_exists(orphan) or psutil.Process(orphan).status() == psutil.STATUS_ZOMBIE)


def test_a_command_survives_being_joined_and_split():
    words = [sys.executable, "two words", "--every", "0.1"]
    assert SYSTEM.split_command(SYSTEM.join_command(words)) == words


def test_what_a_system_lacks_gets_a_plain_message(monkeypatch, tmp_path):
    for name, value in ("name", "macOS"), ("can_pin", False), ("has_sysfs", False):
        monkeypatch.setattr(SYSTEM, name, value)
    assert "macOS lets no program choose its processors" in refusal("autotune machine --cpus 0")
    assert "only on Linux, not on macOS" in refusal("autotune sweep resnet18 --frequencies max")
    meters = [row["detail"] for row in rows("autotune machine") if row["item"].startswith("meter")]
    assert set(meters) == {"it is read only on Linux: on macOS, give --meter command:COMMAND, one that prints watts"}


@only_linux
@pytest.mark.parametrize(
    ("files", "threads", "avoided"),
    [
        ({"devices/cpu_core/cpus": "0-1", "devices/cpu_atom/cpus": "2-7"}, 2, set(range(2, 8))),
        (
            {f"devices/system/cpu/cpu{n}/cpu_capacity": [400, 400, 400, 400, 870, 870, 870, 1024][n] for n in range(8)},
            4,
            {0, 1, 2, 3},
        ),
        ({f"devices/system/cpu/cpu{n}/cpu_capacity": 1024 - n for n in range(8)}, 8, set()),
    ],
)
def test_threads_go_to_the_performance_cores(sysfs, monkeypatch, files, threads, avoided):
    write(sysfs, files)
    monkeypatch.setattr(SYSTEM, "allowed_cpus", lambda: set(range(8)))
    assert (cores.default_threads(), cores.physical_cores()) == (threads, 8)
    assert set(cores.first_cpus(threads)) == set(range(8)) - avoided
    assert (cores.avoided_cpus(threads), cores.avoided_cpus(threads + 1)) == (avoided, set())
    places = []
    monkeypatch.setattr(SYSTEM, "place_threads", lambda handles, cpus: places.append(cpus))
    assert_right(autotune.Session(float_model(), threads=2), float_model(), [(1, 8, 60, 60)])
    assert places
    assert all(cpus.isdisjoint(avoided) for cpus in places)


@only_posix
def test_a_mac_is_described_by_its_performance_cores(monkeypatch):
    from autotune.system.backends.macos import MacOS

    numbers = {"physicalcpu": 6, "cpusperl2": 3, "l1dcachesize": 2**17, "l2cachesize": 12 * 2**20}
    values = {f"hw.perflevel0.{name}": number.to_bytes(4, sys.byteorder) for name, number in numbers.items()}
    values["machdep.cpu.brand_string"] = b"Apple M1 Pro\0"
    monkeypatch.setattr(MacOS, "_sysctl", lambda _, name: values.get(name, b""))
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(cores, "SYSTEM", mac := MacOS())
    assert (mac.cpu_name(), mac.cache_kb(0)) == ("Apple M1 Pro", {1: 128, 2: 4096, 3: 0})
    assert (cores.default_threads(), cores.usable_cores()) == (6, 8)


@only_linux
def test_the_portable_path_does_the_main_job(monkeypatch):
    monkeypatch.setenv("AUTOTUNE_SYSTEM", "posix")
    monkeypatch.chdir(ROOT)
    assert python("-c", "from autotune.system.backends import SYSTEM; print(type(SYSTEM).__name__)").stdout == "Posix\n"
    files = "tests/platforms/test_backends.py", "tests/platforms/test_whole_product.py"
    ended = python("-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "not int8", *files)
    assert ended.returncode == 0, ended.stdout
