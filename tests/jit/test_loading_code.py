"""Compiled code loads wherever it lands, only from a safe place, and never kills the process that cannot run it."""

import os
import platform
import pwd
import stat
from dataclasses import dataclass
from pathlib import Path

import pytest
from processes import python
from small_models import chain, error, expected, image

import autotune
from autotune.files import locations
from autotune.jit.cache import CodeCache
from autotune.jit.compiler import assembly
from autotune.jit.function import Routine
from autotune.jit.library import Library
from autotune.jit.target import host_target, named_target
from autotune.jit.values import Pointer
from autotune.kernels.probes import FmaProbe

PROBE = FmaProbe(7)
NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")

# The only free page lies above 3 GB of other memory, so an object's code takes it and its constants land far below.
FAR_APART = """
import ctypes, mmap
import numpy as np
from test_loading_code import CodeCache, Library, Scale, host_target

cache = CodeCache(host_target())
first = Library([Scale()], cache)
pages = [mmap.mmap(-1, 4096) for _ in range(20_000)]
held = mmap.mmap(-1, 3 << 30, prot=0)
pages.pop().close()
library, data = Library([Scale()], cache), np.ones(16, np.float32)
ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address(Scale()))(data.ctypes.data)
assert data[0] == 1.5
"""


@dataclass(frozen=True)
class Scale(Routine):
    def emit(self, fn, data: Pointer):
        data.store(data.load(fn.lanes) * 1.5)


@dataclass(frozen=True)
class Stranger(Routine):
    def emit(self, fn):
        fn.external("no_such_function", "void")


def test_code_and_constants_may_land_far_apart():
    result = python("-c", FAR_APART, also=[Path(__file__).parent])
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("isa", ["generic", "avx2", "avx512"])
def test_x86_code_reaches_its_constants_by_whole_addresses(isa):
    text = assembly(Scale(), named_target(isa))
    assert "movabsq" in text
    assert "%rip" not in text


@pytest.mark.skipif(platform.system() != "Linux", reason="prctl is Linux's")
def test_a_process_that_may_not_run_new_code_gets_an_error():
    script = """
import ctypes, sys
from small_models import chain
import autotune
if ctypes.CDLL(None).prctl(65, ctypes.c_ulong(1), *[ctypes.c_ulong(0)] * 3):
    sys.exit("unsupported")
try:
    autotune.Session(chain())
except autotune.AutotuneError as error:
    print(error)
"""
    result = python("-c", script)
    if result.stderr.strip() == "unsupported":
        pytest.skip("this kernel cannot deny executable memory")
    assert (result.returncode, "MemoryDenyWriteExecute" in result.stdout) == (0, True), result.stderr


def test_an_unresolved_symbol_is_named():
    with pytest.raises(autotune.AutotuneError, match="calls no_such_function, which this process does not have"):
        Library([Stranger()], CodeCache(host_target()))


def test_a_user_with_no_home_runs_without_a_cache(tmp_path, monkeypatch):
    def no_entry(uid):
        raise KeyError(uid)

    for name in "AUTOTUNE_HOME", "HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", no_entry)
    monkeypatch.chdir(tmp_path)
    model, feed = chain(layers=((8, 1),)), {"x": image(1, 8, 12, 12)}
    assert error(autotune.Session(model, threads=1).run(None, feed)[0], expected(model, feed)) < 1e-5
    with pytest.raises(autotune.AutotuneError, match="no home folder for the database: give --db"):
        autotune.tune(model, budget=0)
    assert not list(tmp_path.iterdir())
    monkeypatch.setenv("AUTOTUNE_HOME", "~/autotune")
    assert locations.code_cache() is None


def filled(folder, **options):
    """The folder of a cache that holds the probe."""
    cache = CodeCache(host_target(), folder, **options)
    cache.get(PROBE)
    return cache.folder


def finds_probe(folder):
    return CodeCache(host_target(), folder).has(PROBE.symbol)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(("is_public", "folder_mode"), [(False, 0o700), (True, 0o755)])
def test_only_its_owner_can_write_a_new_cache(tmp_path, is_public, folder_mode):
    umask = os.umask(0)
    try:
        folder = filled(tmp_path / "code", is_public=is_public)
    finally:
        os.umask(umask)
    assert [mode(folder.parent), mode(folder), mode(folder / PROBE.symbol)] == [folder_mode, folder_mode, 0o644]
    assert finds_probe(tmp_path / "code")


@pytest.mark.parametrize(("name", "opened"), [("", 0o777), ("", 0o775), (PROBE.symbol, 0o666)])
def test_code_that_others_could_have_written_is_not_loaded(tmp_path, name, opened):
    (filled(tmp_path) / name).chmod(opened)
    with pytest.warns(autotune.AutotuneWarning, match="other users can write to it.*chmod"):
        assert not finds_probe(tmp_path)


def test_a_read_only_copy_is_loaded(tmp_path):
    folder = filled(tmp_path, is_public=True)
    (folder / PROBE.symbol).chmod(0o444)
    folder.chmod(0o555)
    assert finds_probe(tmp_path)


@as_root
def test_a_strangers_cache_in_an_open_folder_is_not_loaded(tmp_path):
    os.chown(filled(tmp_path / "code"), NOBODY, NOBODY)
    tmp_path.chmod(0o1777)
    with pytest.warns(autotune.AutotuneWarning, match="other users can write to it"):
        assert not finds_probe(tmp_path / "code")


def test_an_image_may_hold_another_users_cache_or_be_mounted_read_only():
    script = f"""
import os, subprocess
from pathlib import Path
from test_loading_code import filled, finds_probe
folder = filled(Path("/mnt/code"), is_public=True)
os.geteuid, cache = lambda: {NOBODY}, __import__("autotune.system.backends.posix").system.backends.posix
cache._ROOT = {NOBODY}
assert finds_probe(Path("/mnt/code"))
folder.chmod(0o777)
subprocess.run(["mount", "-o", "remount,ro", "/mnt"], check=True)
assert finds_probe(Path("/mnt/code"))
"""
    result = python("-c", script, mounts="mount -t tmpfs -o mode=755 none /mnt", also=[Path(__file__).parent])
    assert result.returncode == 0, result.stderr
