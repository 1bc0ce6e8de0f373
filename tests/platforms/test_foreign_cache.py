"""Planning and compiling for a CPU that this machine lacks. With `ARM_PYTHON`, an emulated one then uses the result."""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import command, refusal
from plain_models import SIZES, float_model, int8_model
from region_models import looping
from small_models import image

import autotune
from autotune.core.machine import Machine
from autotune.core.problem import Config, SizedProblem
from autotune.core.trial import Trial
from autotune.jit.host import Host
from autotune.jit.library import Library
from autotune.kernels.registry import ALGORITHMS
from autotune.store import Store

BOARD = Machine("Arm 0xd08", "cortex-a72", "neon", ("neon",), 32, 1024, 0, 2)
SERVER = Machine("Arm 0xd0c", "neoverse-n1", "neon", ("neon",), 64, 1024, 0, 2)
XEON = replace(BOARD, cpu="Made-up Xeon", microarchitecture="icelake-server", isa="avx512", features=(), cores=48)
SHAPE = ",".join(map(str, SIZES[0]))
FIRST_LAYER = SizedProblem.parse("1x8x12x12->16 k3x3 p1")

START = """
import sys, autotune, onnx
from autotune.jit import cache
from plain_models import SIZES, assert_right

cache.object_code = None
for name in "float", "int8":
    session = autotune.Session(f"{name}.onnx", "plans", strict=True)
    assert_right(session, onnx.load(f"{name}.onnx"), SIZES[:1])
print(session.plan.machine.microarchitecture)
"""


@pytest.fixture(autouse=True)
def fleet(tmp_path, monkeypatch):
    """A database in which im2col has won one layer on each of three machines. Only this CPU's code may be loaded."""
    monkeypatch.chdir(tmp_path)
    onnx.save(float_model(), "float.onnx")
    onnx.save(int8_model(), "int8.onnx")
    with Store("fleet.db") as store:
        for machine in BOARD, SERVER, XEON:
            figures = {"time_ms": 1e-4, "energy_mj": 1e-3, "energy_source": "estimated"}
            store.add(
                machine, Trial(FIRST_LAYER, Config("im2col", (), 2), ALGORITHMS["im2col"].version, "ok", **figures)
            )
    load = Library._load

    def load_if_ours(library, objects, target):
        assert target == Host.detect().target
        load(library, objects, target)

    monkeypatch.setattr(Library, "_load", load_if_ours)


def build(*machines):
    for name in "float", "int8":
        for machine in machines:
            line = f"tune-network {name}.onnx --budget 0 --db fleet.db -o plans/ --input-shape {SHAPE} --machine"
            assert command(line, machine.fingerprint).status == 0
        ended = command(f"autotune compile {name}.onnx --plan plans --strict -o compiled")
        assert (ended.status, ended.err) == (0, "")


def test_a_plan_is_made_for_another_machine_from_its_rows():
    plan = autotune.tune("float.onnx", budget=0, db="fleet.db", input_shape=SIZES[0], machine="made-up xeon")
    assert (plan.machine, plan.threads) == (XEON, 2)
    assert (plan.layers[0].algorithm, plan.layers[0].time_source) == ("im2col", "measured")
    line = f"tune-network float.onnx --db fleet.db --input-shape {SHAPE}"
    assert "give --budget 0" in refusal(f"{line} --machine xeon")
    assert "names several machines" in refusal(f"{line} --budget 0 --machine arm")
    assert "has no machine 'vax'" in refusal(f"{line} --budget 0 --machine vax")


def test_one_machine_fills_the_cache_of_a_mixed_fleet():
    build(BOARD, XEON)
    processors = {}
    for folder in Path("compiled/code").iterdir():
        objects = [path.read_bytes()[32:] for path in folder.glob("[a-z]*")]
        processors[folder.name.rpartition("-")[0]] = {int.from_bytes(code[18:20], "little") for code in objects}
    assert processors == {"cortex-a72-neon": {183}, "icelake-server-avx512": {62}}  # ELF's numbers for them


def test_later_regions_are_found_by_running_this_cpu_s_code():
    onnx.save(looping(), "loop.onnx")
    np.savez("x.npz", x0=image(1, 8, 12, 12) + 1)
    assert command("tune-network loop.onnx --budget 0 --db fleet.db --inputs x.npz --machine 0xd08").status == 0
    assert command("autotune compile loop.onnx --plan loop.plan.json --inputs x.npz --strict -o compiled").status == 0
    [folder] = Path("compiled/code").glob("cortex-a72-*")
    assert list(folder.glob("tile*"))


@pytest.mark.parametrize("name", ['a72" evil="1', "../up"])
def test_a_plan_s_name_for_its_cpu_reaches_neither_code_nor_a_path(name):
    autotune.tune("float.onnx", budget=0, db="fleet.db", input_shape=SIZES[0], machine="0xd08").save("p.json")
    plan = json.loads(Path("p.json").read_text())
    plan["machine"]["microarchitecture"] = name
    Path("p.json").write_text(json.dumps(plan))
    assert "generates no code for" in refusal("autotune compile float.onnx --plan p.json -o compiled")


@pytest.mark.skipif("ARM_PYTHON" not in os.environ, reason="needs the emulator that .ci/platforms sets up")
def test_an_arm_machine_starts_from_it_read_only_and_compiles_nothing():
    build(BOARD, SERVER)
    for core in "cortex-a72", "neoverse-n1":
        read_only = 'mount --bind compiled compiled; mount -o remount,bind,ro compiled; exec "$@"'
        line = ["unshare", "-rm", "sh", "-ec", read_only, "sh", os.environ["ARM_PYTHON"], "-c", START]
        variables = os.environ | {"QEMU_CPU": core, "AUTOTUNE_HOME": "compiled"}
        ended = subprocess.run(line, env=variables, capture_output=True, text=True)
        assert ended.stdout == f"{core}\n", ended.stderr
