"""Threads, floating-point state and the code cache."""

import ctypes
import os

import numpy as np
import pytest
from handmade import Net, assert_close, oracle
from simulated import write
from small_models import programs

import autotune
from autotune.jit import cache
from autotune.jit.target import host_target
from autotune.system import cgroups, cores


@pytest.mark.parametrize(
    ("files", "memberships", "quotas"),
    [
        ({"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, "0::/a/b", [1.5]),
        ({"cpu.max": "300000 100000"}, "0::/", [3.0]),
        (
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            "4:cpu,cpuacct:/x",
            [0.5],
        ),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "2", "cpu,cpuacct/cpu.cfs_period_us": "1"}, "4:cpuacct,cpu:/", [2.0]),
        ({"cpu/cpu.cfs_quota_us": "2", "cpu/cpu.cfs_period_us": "1"}, "4:cpuset,cpu,cpuacct:/", [2.0]),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, "4:cpu:/", []),
    ],
)
def test_cgroup_quotas(files, memberships, quotas, tmp_path, monkeypatch):
    for name, text in files.items():
        (path := tmp_path / "fs/cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    monkeypatch.setenv("AUTOTUNE_SYSFS", str(tmp_path))
    assert list(cgroups.quotas(memberships)) == quotas


@pytest.mark.parametrize(
    ("files", "room"),
    [
        ({"max": 1000, "current": 990, "stat": "inactive_file 20\nslab_reclaimable 700\nslab_unreclaimable 9"}, 730),
        ({"max": "max", "high": 600, "current": 100}, 500),
        ({"max": 1000, "high": 600, "current": 100}, 500),
        ({"limit_in_bytes": 2**63 - 4096, "usage_in_bytes": 100, "stat": "hierarchical_memory_limit 800"}, 700),
    ],
)
def test_every_limit_of_a_cgroup_binds_and_its_caches_give_way(sysfs, files, room):
    folder, memberships = ("fs/cgroup", "0::/") if "max" in files else ("fs/cgroup/memory", "4:memory:/docker/abc")
    write(sysfs / folder, {f"memory.{name}": value for name, value in files.items()})
    assert list(cgroups.rooms(memberships)) == [room]


@pytest.mark.parametrize(("cpus", "quotas", "threads"), [(8, [], 4), (8, [2.5, 3.0], 2), (8, [0.1], 1), (1, [9.0], 1)])
def test_the_default_thread_count(cpus, quotas, threads, tmp_path, monkeypatch):
    for cpu in range(8):
        (folder := tmp_path / f"devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    monkeypatch.setenv("AUTOTUNE_SYSFS", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cpus)))
    monkeypatch.setattr(cgroups, "quotas", lambda _: quotas)
    assert cores.default_threads() == threads


def small_net():
    net = Net()
    wide = net.Relu(net.conv(net.input(1, 16, 40, 40), 16, 48))
    return net, net.model(net.conv(net.conv(wide, 48, 48, group=48), 48, 130, 1))


def test_sixty_four_threads_give_the_same_answers():
    net, model = small_net()
    with autotune.Session(model, threads=64) as session:
        for feed in net.feed(), net.feed():
            assert_close(session.run(None, feed), oracle(model).run(None, feed))
        assert programs(session)[0].threads > 32


def test_denormals_are_flushed_in_every_thread_and_the_callers_state_is_put_back():
    net = Net()
    session = autotune.Session(net.model(net.Mul(net.input(1, 400_000), 1e30)), threads=3)
    tiny, libm = np.full((1, 400_000), 1e-40, np.float32), ctypes.CDLL("libm.so.6")
    toward_zero = 0xC00 if session._server.code.loaded_model.host.target.is_x86 else 0xC00000
    assert libm.fesetround(toward_zero) == 0
    try:
        [result] = session.run(None, {"x0": tiny})
        assert np.float32(1) / np.float32(3) < 1 / np.float64(3)  # to nearest, it rounds up
    finally:
        libm.fesetround(0)
    assert not result.any()
    assert (tiny * np.float32(1e30)).all()


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """The routines that have been compiled, in a home of their own."""
    symbols, compile = [], cache.object_code
    monkeypatch.setenv("AUTOTUNE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(cache, "object_code", lambda r, target: symbols.append(r.symbol) or compile(r, target))
    return symbols


def agrees(net, model, *arguments):
    assert_close(autotune.Session(model, *arguments).run(None, feed := net.feed()), oracle(model).run(None, feed))


def test_code_is_compiled_once_and_a_damaged_entry_again(compiled, tmp_path):
    net, model = small_net()
    agrees(net, model)
    entries = sorted(path for path in (tmp_path / "home").rglob("*") if path.is_file())
    assert sorted(compiled) == [entry.name for entry in entries]
    compiled.clear()
    entries[0].write_bytes(entries[0].read_bytes()[:-9])
    entries[1].write_bytes(entries[3].read_bytes())
    entries[2].write_bytes(b"")
    agrees(net, model)
    agrees(net, model)
    assert sorted(compiled) == [entry.name for entry in entries[:3]]


def test_an_unwritable_cache_is_only_slower(compiled, tmp_path):
    (tmp_path / "home").write_text("a file, where the folder should be")
    agrees(*small_net())
    assert compiled


def test_an_entry_has_no_name_until_it_is_whole(tmp_path, monkeypatch):
    code, link, names = cache.CodeCache(host_target(), tmp_path), os.link, []
    monkeypatch.setattr(
        os, "link", lambda *given, **more: (names.append(os.listdir(code.folder)), link(*given, **more))
    )
    code.write("symbol", b"code")
    if not names:
        pytest.skip("this file system has no files without names")
    assert (names, os.listdir(code.folder), code.has("symbol")) == ([[]], ["symbol"], True)


def test_the_compile_command_fills_a_cache_that_can_be_moved(compiled, tmp_path, monkeypatch):
    from click.testing import CliRunner

    from autotune.cli.compile import compile

    net, model = small_net()
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    autotune.tune(model, budget=0, algorithms="gemm").save(plan := tmp_path / "plan.json")
    agrees(net, model, plan)  # what the usual cache holds must be written too
    arguments = [str(tmp_path / "model.onnx"), "--plan", str(plan), "-o", str(tmp_path / "built")]
    assert CliRunner().invoke(compile, arguments, catch_exceptions=False).exit_code == 0
    monkeypatch.setenv("AUTOTUNE_HOME", str((tmp_path / "built").rename(tmp_path / "image")))
    compiled.clear()
    agrees(net, model, plan)
    assert compiled == []
    with pytest.raises(autotune.AutotuneError, match="cannot be written"):
        CliRunner().invoke(compile, [*arguments[:-1], str(plan)], catch_exceptions=False)
