"""Pinning, kinds of cores, and held clocks."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from simulated import Supply, cpufreq, limits, rapl, write
from small_models import chain, image

import autotune
from autotune import AutotuneError, AutotuneWarning, Plan, Session
from autotune.cli.machine import machine as machine_command
from autotune.energy.frequency import Clock
from autotune.jit.host import this_machine
from autotune.jit.target import host_target
from autotune.runtime.thread_pool import ThreadPool
from autotune.store.reader import query
from autotune.system import topology
from autotune.system.backends import SYSTEM

MODEL, FEED = chain(layers=((16, 3),)), {"x": image(1, 8, 12, 12)}
*OTHERS, LAST = sorted(SYSTEM.allowed_cpus())
needs_two = pytest.mark.skipif(not OTHERS, reason="needs two processors")


def hybrid(sysfs):
    write(sysfs / "devices", {"cpu_core/cpus": ",".join(map(str, OTHERS)), "cpu_atom/cpus": LAST})


def arm_cores(sysfs, kinds):
    for cpu, (part, capacity) in enumerate(kinds):
        files = {"regs/identification/midr_el1": f"0x00000000414f{part:03x}0", "cpu_capacity": capacity}
        write(sysfs / f"devices/system/cpu/cpu{cpu}", files)


def test_arm_cores_go_by_part_and_capacity(sysfs):
    arm_cores(sysfs, [(0xD05, 400)] * 2 + [(0xD0B, 1024)] * 2)
    assert topology.core_type({2, 3}) == "part 0xd0b capacity 1024"
    assert topology.core_type({0, 1, 2}) == "2 of part 0xd05 capacity 400 + 1 of part 0xd0b capacity 1024"


def test_like_cores_of_uneven_capacity_are_one_kind(sysfs):
    arm_cores(sysfs, [(0xD4F, 1024), (0xD4F, 1017), (0xD4F, 992)])
    assert [topology.core_type(cpus) for cpus in ({0}, {2}, {0, 1, 2})] == [""] * 3


def test_one_part_in_a_slow_and_a_fast_cluster_is_two_kinds(sysfs):
    arm_cores(sysfs, [(0xD03, 700), (0xD03, 695), (0xD03, 1024)])
    assert topology.core_type({0, 1, 2}) == "1 of part 0xd03 capacity 1024 + 2 of part 0xd03 capacity 700"


@pytest.mark.parametrize(
    ("ours", "recorded", "is_same"),
    [
        ("", "3 of part 0xd4f capacity 1017 + 1 of part 0xd4f capacity 1024", True),
        ("", "part 0xd4f capacity 992", True),
        ("", "part 0xd03 capacity 700", False),
        ("", "cpu_atom", False),
        ("cpu_core", "", False),
        ("part 0xd03 capacity 700", "1 of part 0xd03 capacity 695 + 1 of part 0xd03 capacity 700", True),
        ("part 0xd03 capacity 700", "part 0xd05 capacity 700", False),
        ("1 of cpu_atom + 2 of cpu_core", "2 of cpu_atom + 1 of cpu_core", False),
    ],
)
def test_a_record_of_uneven_capacities_is_still_this_machine_s(ours, recorded, is_same):
    machine = replace(this_machine(host_target()), core_type=ours)
    assert machine.is_same_as(replace(machine, core_type=recorded)) == is_same
    assert not machine.is_same_as(replace(machine, core_type=recorded, l2_kb=1))


def heat(sysfs, kind="cpufreq-cpu0", state=1):
    write(sysfs / "class/thermal/cooling_device0", {"type": kind, "cur_state": state})


@pytest.mark.parametrize(
    ("kind", "state", "most", "mode"),
    [
        ("cpufreq-cpu0", 1, 1190400, ""),
        ("cpufreq-cpu0", 2, 400000, ""),
        ("thermal-cpufreq-1", 1, 1190400, ""),
        ("Processor", 1, 1190400, ""),
        ("cpufreq-cpu0", 0, 1190400, "up to 1190 MHz"),
        ("cpufreq-cpu4", 1, 1190400, "up to 1190 MHz"),
        ("pwm-fan", 1, 1190400, "up to 1190 MHz"),
    ],
)
def test_a_cap_is_part_of_the_identity_unless_heat_set_it(sysfs, kind, state, most, mode):
    write(cpufreq(sysfs, [0]), {"scaling_max_freq": most})
    heat(sysfs, kind, state)
    assert topology.clock({0}) == (0, mode)


def test_a_user_s_cap_outlasts_throttling(sysfs):
    write(policy := cpufreq(sysfs, [0]), {"scaling_available_frequencies": "400000 800000 1190400 1500000 2000000"})
    for state, most in (1, 1190400), (3, 800000), (0, 1190400):
        write(policy, {"scaling_max_freq": most})
        heat(sysfs, state=state)
        assert topology.clock({0}) == (0, "up to 1190 MHz")


def test_a_thermal_cap_is_not_put_back_as_the_user_s(sysfs):
    policy = cpufreq(sysfs, [0])
    clock = Clock({0})
    write(policy, {"scaling_max_freq": 1190400})
    heat(sysfs)
    with pytest.raises(AutotuneError, match="let it cool"):
        Clock({0})
    with clock.restoring():
        clock.hold(400000)
    assert limits(policy) == [400000, 2000000]


ACPI_TURBO = {"scaling_available_frequencies": "2001000 2000000 400000", "cpuinfo_max_freq": 2001000}
INTEL_TURBO = {"base_frequency": 2000000, "cpuinfo_max_freq": 4700000}
AMD_TURBO = {"scaling_driver": "amd-pstate-epp", "cpuinfo_max_freq": 4700000}


@pytest.mark.parametrize("files", [ACPI_TURBO, INTEL_TURBO, AMD_TURBO])
def test_a_turbo_frequency_is_never_held(sysfs, files):
    policy, top = cpufreq(sysfs, SYSTEM.allowed_cpus(), listed=False), files["cpuinfo_max_freq"]
    write(sysfs / f"devices/system/cpu/cpu{min(SYSTEM.allowed_cpus())}", {"acpi_cppc/nominal_freq": 2000})
    write(policy, files | {"scaling_min_freq": top, "scaling_max_freq": top})
    machine = this_machine(host_target())
    assert (machine.frequency_mhz, machine.power_mode) == (0, f"turbo up to {top // 1000} MHz")
    assert machine.is_same_as(replace(machine, frequency_mhz=top // 1000, power_mode=""))
    assert not machine.is_same_as(replace(machine, frequency_mhz=2000, power_mode=""))
    assert Clock({LAST}).parse(["max", "2000"]) == [2000000]
    with pytest.raises(AutotuneError, match="turbo"):
        Clock({LAST}).parse([str(top // 1000)])
    write(sysfs / "devices/system/cpu", {"cpufreq/boost": 0})
    assert topology.clock({LAST}) == (top // 1000, "boost off")


def test_an_offline_core_is_no_other_kind(sysfs):
    write(sysfs / "devices/system/cpu/cpu0", {"regs/identification/midr_el1": "0x410fd421", "cpu_capacity": 1024})
    write(sysfs / "devices/system/cpu/cpu1", {"online": 0, "cpu_capacity": 1024})
    assert topology.core_type({0}) == ""


@pytest.mark.parametrize(("switch", "off"), [("cpufreq/boost", 0), ("intel_pstate/no_turbo", 1)])
def test_boost_that_is_turned_off_is_a_power_mode(sysfs, switch, off):
    for value, mode in (1 - off, ""), (off, "boost off"):
        write(sysfs / "devices/system/cpu", {switch: value})
        assert topology.clock({0}) == (0, mode)


def test_a_held_or_capped_clock_and_a_power_mode_each_make_another_machine(sysfs):
    policy, seen = cpufreq(sysfs, SYSTEM.allowed_cpus()), [this_machine(host_target())]
    for folder, files in (
        (policy, {"scaling_max_freq": 1190400}),
        (policy, {"scaling_min_freq": 1190400}),
        (policy, {"scaling_min_freq": 400000, "scaling_governor": "userspace", "scaling_setspeed": 400000}),
        (sysfs.parent, {"var/lib/nvpmodel/status": "pmode:0002 fmode:quiet"}),
        (sysfs, {"firmware/acpi/platform_profile": "low-power"}),
    ):
        write(folder, files)
        seen.append(this_machine(host_target()))
    assert [(each.frequency_mhz, each.power_mode) for each in seen] == [
        *((0, ""), (0, "up to 1190 MHz"), (1190, ""), (400, "")),
        *((400, "nvpmodel 2"), (400, "nvpmodel 2; profile low-power")),
    ]
    assert len({each.fingerprint for each in seen}) == len(seen)
    assert not seen[0].cpu_differences(seen[-1])


@needs_two
def test_tuning_and_inference_run_where_they_are_pinned(sysfs, tmp_path, monkeypatch):
    hybrid(sysfs)
    run, places, everywhere = ThreadPool.run, set(), SYSTEM.allowed_cpus()
    monkeypatch.setattr(
        ThreadPool, "run", lambda *arguments: (places.add(tuple(SYSTEM.allowed_cpus())), run(*arguments))
    )
    options = {"budget": 3000, "algorithms": "im2col", "db": tmp_path / "tuning.db"}
    autotune.tune(MODEL, cpus=str(LAST), **options).save(tmp_path / "plan.json")
    plan = Plan.load(tmp_path / "plan.json")
    Session(MODEL, plan).run(None, FEED)
    assert (places, SYSTEM.allowed_cpus()) == ({(LAST,)}, everywhere)
    assert (plan.cpus, plan.threads, plan.machine.core_type) == ((LAST,), 1, "cpu_atom")
    with pytest.warns(AutotuneWarning, match="tuned on cores of type 'cpu_atom', but runs on 'cpu_core'"):
        Session(MODEL, plan, cpus=[OTHERS[0]]).run(None, FEED)
    assert places == {(LAST,), (OTHERS[0],)}

    autotune.tune(MODEL, cpus=OTHERS[0], **options)
    kinds = "SELECT core_type, count(*) > 0 FROM measurements JOIN machines USING (machine) GROUP BY machine ORDER BY 1"
    assert query(tmp_path / "tuning.db", kinds)[1] == [("cpu_atom", 1), ("cpu_core", 1)]


def test_a_plan_for_processors_that_are_not_here_still_runs():
    plan = replace(autotune.tune(MODEL, budget=0, threads=1), cpus=(4000, 4001))
    with pytest.warns(AutotuneWarning, match="processors 4000-4001.*not pinning it"):
        assert Session(MODEL, plan).run(None, FEED)[0].shape == (1, 16, 12, 12)


@pytest.mark.parametrize(
    ("listed", "words", "kilohertz"),
    [
        (True, "all", [400000, 1190400, 2000000]),
        (True, "max,1190, 0.4GHz,min", [2000000, 1190400, 400000]),
        (False, "all", [400000, 800000, 1200000, 1600000, 2000000]),
        (False, "1234", [1234000]),
    ],
)
def test_frequencies_as_users_write_them(sysfs, listed, words, kilohertz):
    cpufreq(sysfs, [0], listed)
    assert Clock({0}).parse(words.split(",")) == kilohertz


@pytest.mark.parametrize(("listed", "word"), [(True, "1200"), (True, "fast"), (False, "2001"), (False, "")])
def test_other_frequencies_are_refused_with_the_choices(sysfs, listed, word):
    cpufreq(sysfs, [0], listed)
    with pytest.raises(AutotuneError, match=r"choose from 400(, 1190.4,| to) 2000 MHz"):
        Clock({0}).parse([word])


def test_the_minimum_never_passes_the_maximum_and_other_processors_are_left_alone(sysfs, monkeypatch):
    ours, theirs, write_text = cpufreq(sysfs, [0, 1]), cpufreq(sysfs, [2], policy=2), Path.write_text
    write(ours, {"scaling_min_freq": 1190400})

    def checked(path, text):
        write_text(path, text)
        assert limits(ours) == sorted(limits(ours))

    monkeypatch.setattr(Path, "write_text", checked)
    clock = Clock({1})
    with pytest.raises(ZeroDivisionError), clock.restoring():
        for kilohertz in 400000, 2000000, 400000:
            clock.hold(kilohertz)
            assert (limits(ours), limits(theirs)) == ([kilohertz] * 2, [400000, 2000000])
        raise ZeroDivisionError
    assert limits(ours) == [1190400, 2000000]


def test_a_clock_that_stays_at_another_rate_is_an_error(sysfs, monkeypatch):
    policy, clock = cpufreq(sysfs, [0]), Clock({0})
    with clock.restoring(), monkeypatch.context() as patch:
        clock.hold(400000)
        patch.setattr(Path, "write_text", lambda *_: None)
        with pytest.raises(AutotuneError, match="does not stay at 2000 MHz"):
            clock.hold(2000000)
    assert limits(policy) == [400000, 2000000]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT])
def test_a_signal_puts_the_clock_back(sysfs, number):
    policy = cpufreq(sysfs, [0])
    program = f"""
import signal, time
from autotune.energy.frequency import Clock
signal.signal({int(number)}, signal.default_int_handler if {number == signal.SIGINT} else signal.SIG_DFL)
clock = Clock({{0}})
with clock.restoring():
    clock.hold(400000)
    print(flush=True)
    for _ in range(3000):  # a signal that comes just before a sleep does not end it
        time.sleep(0.1)
"""
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        process.stdout.readline()
        assert limits(policy) == [400000, 400000]
        os.kill(process.pid, number)
        assert process.wait(60)
    assert limits(policy) == [400000, 2000000]


def facts(*arguments):
    shown = CliRunner().invoke(machine_command, [*arguments, "--format", "json"], catch_exceptions=False).stdout
    return {row["item"]: (row["value"], row["detail"]) for row in json.loads(shown)}


def test_the_machine_command_with_no_meter():
    found = facts("--core-watts", "3")
    assert found["peak_gflops"][0] > 0
    assert [found[f"meter {name}"][0] for name in ("rapl", "hwmon", "jetson")] == ["absent"] * 3
    assert found["energy_source"][0] == "estimated"
    assert (found["static_watts"], found["core_watts"]) == ((5, "estimated, nominal"), (3, "estimated, as set"))


def test_the_machine_command_with_meters(sysfs):
    rapl(supply := Supply(sysfs), 0.004)
    try:
        found = facts("--meter", "command:/no/such/program"), facts()
    finally:
        supply.close()
    assert (found[0]["meter command"][0], found[1]["meter rapl"][0]) == ("unusable", "ready")
    assert "W at rest on package-0, package-0/dram" in found[1]["meter rapl"][1]
    assert [each["energy_source"][0] for each in found] == ["estimated", "rapl"]
