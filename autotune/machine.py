"""The identity of a machine, as plans and measurements record it, and its measured limits."""

import hashlib
import json
from dataclasses import asdict, astuple, dataclass


@dataclass(frozen=True)
class Machine:
    """What decides a kernel's speed. The host's name is no part of it, so like machines share their rows."""

    cpu: str  # the maker's name for it
    microarchitecture: str  # LLVM's name for it, such as znver3
    isa: str  # the vector instructions in use: avx512, avx2, neon or generic
    features: tuple[str, ...]  # sorted; only those that generated code can use
    l1_kb: int
    l2_kb: int
    l3_kb: int
    cores: int  # usable by this process
    core_type: str = ""  # of those, where the machine has several kinds
    frequency_mhz: int = 0  # if it is held
    power_mode: str = ""  # anything else that limits the clock or the power

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()[:12]

    def cpu_differences(self, other: "Machine") -> list[str]:
        """Why a plan made on `other` does not hold here. Caches and cores may differ."""
        found = [
            f"{label} {theirs!r} there and {ours!r} here"
            for label, ours, theirs in (
                ("CPU", self.cpu, other.cpu),
                ("microarchitecture", self.microarchitecture, other.microarchitecture),
                ("instruction set", self.isa, other.isa),
            )
            if ours != theirs
        ]
        if unshared := sorted(set(self.features) ^ set(other.features)):
            found.append(f"features {', '.join(unshared)} on only one of the two")
        return found


@dataclass(frozen=True)
class Limits:
    """A machine's measured speeds. They vary from one measurement to the next, so they are no part of its identity."""

    peak_gflops: float  # of one core, as are the next two
    cache_gb_per_s: float  # reading from the cache beyond L2
    memory_gb_per_s: float
    all_memory_gb_per_s: float  # with every usable core reading

    def best_of(self, other: "Limits") -> "Limits":
        """A busy moment can only make a limit look lower."""
        return Limits(*map(max, astuple(self), astuple(other)))
