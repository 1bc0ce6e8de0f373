import emulator
import pytest

from autotune.runtime import linking, memory


@pytest.fixture
def arm(tmp_path, monkeypatch):
    if not emulator.AVAILABLE:
        pytest.skip("needs qemu-user and gcc-aarch64-linux-gnu on an x86-64 host")
    machine = emulator.Emulator(tmp_path)
    monkeypatch.setattr(memory, "zeros", machine.zeros)
    monkeypatch.setattr(linking, "Library", machine.link)
    yield machine
    machine.close()
