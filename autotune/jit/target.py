"""A processor, as the short table of numbers that code generation needs."""

import functools
import os
import re
import sys
from dataclasses import dataclass, replace

import llvmlite.binding as llvm

from autotune.core.machine import Machine
from autotune.errors import AutotuneError
from autotune.jit.llvm_lock import sheltered
from autotune.system.backends import SYSTEM

# Floats in a vector, and vector registers.
_VECTORS = {"avx512": (16, 32), "avx2": (8, 16), "neon": (4, 32), "generic": (4, 16)}
ISAS = tuple(_VECTORS)

# Every feature that generated code may use. Hypervisors and microcode updates switch others on and off,
# which must not outdate plans, rows or cached code.
_GENERIC = ("sse2", "sse3", "ssse3", "sse4.1", "sse4.2")
_AVX2 = (*_GENERIC, "avx", "avx2", "fma", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512dq", "avx512bw")
_X86 = {"avx512": _AVX512, "avx2": _AVX2, "generic": _GENERIC}
# The feature that adds dot products of bytes to each instruction set. It is no part of a machine's identity, which
# plans and rows were recorded under without it.
DOT_PRODUCTS = {"avx512": "avx512vnni", "avx2": "avxvnni", "neon": "dotprod"}
# LLVM's names of the processors that differ from most of their instruction set: those with AVX2 seldom have it.
_WITHOUT_DOT_PRODUCTS = re.compile(
    r"generic|x86-64.*|skylake-avx512|cannonlake|cortex-a(35|53|57|72|73)|thunderx.*|carmel"
)
_AVX2_WITH_DOT_PRODUCTS = re.compile(
    r"(alder|raptor|meteor|arrow|lunar|panther|wildcat|nova)lake.*|.*(rapids|forest).*|gracemont|grandridge|znver[5-9]"
)
_CPU_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,63}")  # it comes from a file, and goes into IR and a folder's name


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str  # chooses how instructions are scheduled, never which ones are allowed
    isa: str
    features: tuple[str, ...]
    dot_products: str = ""  # one of `DOT_PRODUCTS`, if kernels are laid out for that
    is_plain: bool = False  # whether plain IR stands in for the integer instructions, so that any CPU can test them

    @property
    def instructions(self) -> tuple[str, ...]:
        """All the features that code may use."""
        return (*self.features, self.dot_products) if self.dot_products and not self.is_plain else self.features

    @property
    def lanes(self) -> int:
        return _VECTORS[self.isa][0]

    @property
    def registers(self) -> int:
        return _VECTORS[self.isa][1]

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def vectors(self, floats: int) -> int:
        return -(-floats // self.lanes)


def named_target(isa: str) -> Target:
    """A typical Linux machine with `isa`, for checking generated code that this one may be unable to run."""
    if isa == "neon":
        return Target("aarch64-unknown-linux-gnu", "neoverse-n1", isa, ("neon",), DOT_PRODUCTS[isa])
    cpu = {"avx512": "skylake-avx512", "avx2": "haswell", "generic": "nehalem"}[isa]
    return Target("x86_64-unknown-linux-gnu", cpu, isa, _X86[isa])


def target_of(machine: Machine) -> Target:
    """What a machine's code is generated for, as far as its record shows.

    That names neither its system nor its dot products. So Linux is assumed unless it is Apple's, and its CPU's name
    tells whether it has them.
    """
    cpu, isa = machine.microarchitecture, machine.isa
    if isa not in ISAS or not _CPU_NAME.fullmatch(cpu):
        raise AutotuneError(f"this release generates no code for {cpu!r} with {isa!r}: upgrade conv-autotune")
    usual = named_target(isa)
    is_avx2 = isa == "avx2"
    has_dot_products = _AVX2_WITH_DOT_PRODUCTS.fullmatch(cpu) if is_avx2 else not _WITHOUT_DOT_PRODUCTS.fullmatch(cpu)
    return Target(
        triple=_triple(usual.is_x86, "darwin" if cpu.startswith("apple") else "linux"),
        cpu=cpu,
        isa=isa,
        features=("sse2",) if machine.features == ("sse2",) else usual.features,
        dot_products=DOT_PRODUCTS.get(isa, "") if has_dot_products else "",
    )


def _triple(is_x86: bool, system: str) -> str:
    """LLVM's own names a vendor or a release too, which would keep one machine from using another's code."""
    ending = {"darwin": "apple-darwin", "win32": "pc-windows-msvc"}.get(system, "unknown-linux-gnu")
    return f"{'x86_64' if is_x86 else 'aarch64'}-{ending}"


def host_target() -> Target:
    """This processor, held to the instruction set in `AUTOTUNE_ISA` if that is set."""
    return _host_target(os.environ.get("AUTOTUNE_ISA", "").strip().lower())


@functools.cache
@sheltered
def _host_target(limit: str) -> Target:
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    if triple.startswith("x86_64"):
        triple = _triple(True, sys.platform)
        present = _host_features()
        options = [Target(triple, cpu, isa, needs) for isa, needs in _X86.items() if present.issuperset(needs)]
        options.append(Target(triple, cpu, "generic", ("sse2",)))
    elif triple.startswith(("aarch64", "arm64")):
        triple = _triple(False, sys.platform)
        present = {DOT_PRODUCTS["neon"]} if SYSTEM.has_arm_dot_products() else set()
        options = [Target(triple, cpu, "neon", ("neon",))]
    else:
        raise AutotuneError(f"this processor ({triple}) is not supported: x86-64 and AArch64 are")
    for target in options:
        if limit in ("", target.isa):
            wanted = DOT_PRODUCTS.get(target.isa)
            return replace(target, dot_products=wanted) if wanted in present else target
    names = ", ".join(dict.fromkeys(target.isa for target in options))
    raise AutotuneError(f"AUTOTUNE_ISA is {limit!r}, but this processor runs only {names}")


def _host_features() -> set[str]:
    try:
        return {name for name, present in llvm.get_host_cpu_features().items() if present}
    except RuntimeError:
        return set()
