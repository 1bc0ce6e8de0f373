"""The machine that this process runs on."""

from dataclasses import dataclass
from typing import Self

from autotune.core.machine import Machine
from autotune.jit.target import Target, host_target, target_of
from autotune.system import cores
from autotune.system.backends import SYSTEM
from autotune.system.topology import clock, core_type


@dataclass(frozen=True)
class Host:
    """What code is generated for here, and the identity under which plans and measurements are recorded."""

    target: Target
    machine: Machine

    @classmethod
    def detect(cls, target: Target | None = None) -> Self:
        """This process's host, with the processors that it may use at present. `target` defaults to the CPU's own."""
        target = target or host_target()
        return cls(target, this_machine(target))

    @classmethod
    def of(cls, machine: Machine) -> Self:
        """The host that a plan or a database has recorded. If its CPU is another, its code must not run here."""
        ours = cls.detect()
        return cls(ours.target if ours.has_cpu_of(machine) else target_of(machine), machine)

    def differences_from(self, machine: Machine) -> list[str]:
        """Why a plan made on `machine` is not for this CPU. The list is empty if it is."""
        return self.machine.cpu_differences(machine)

    def has_cpu_of(self, machine: Machine) -> bool:
        """Whether a plan made on `machine` is for this CPU."""
        return not self.differences_from(machine)


def this_machine(target: Target) -> Machine:
    """Read this machine's identity from the operating system."""
    cpus = SYSTEM.allowed_cpus()
    cache_kb = SYSTEM.cache_kb(min(cpus))
    frequency_mhz, power_mode = clock(cpus)
    return Machine(
        cpu=SYSTEM.cpu_name(),
        microarchitecture=target.cpu,
        isa=target.isa,
        features=tuple(sorted(target.features)),
        l1_kb=cache_kb.get(1, 0),
        l2_kb=cache_kb.get(2, 0),
        l3_kb=cache_kb.get(3, 0),
        cores=cores.usable_cores(),
        core_type=core_type(cpus),
        frequency_mhz=frequency_mhz,
        power_mode=power_mode,
    )
