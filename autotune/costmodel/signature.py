"""A digest of all that a cost model's training depends on, so that an outdated one can be told."""

import functools
import hashlib

import numpy as np

from autotune.core.machine import Machine, PeakRates
from autotune.core.problem import SizedProblem
from autotune.costmodel.candidates import Candidate
from autotune.costmodel.features import features
from autotune.costmodel.hardware import Hardware
from autotune.costmodel.space import Space
from autotune.jit.target import ISAS, named_target
from autotune.kernels.registry import ALGORITHMS

# One of each kind that has its own count of work.
_PROBES = (
    "1x96x40x40->72 k1x1",
    "2x128x7x7->256 k3x3 p1",
    "1x24x90x90->50 k5x5 s2 p2",
    "1x96x30x30->96 k3x3 p1 g96",
    "1x96x30x30->96 k3x3 p1 g4",
    "2x128x7x7->256 k3x3 p1 int8",
    "1x96x40x40->72 k1x1 int16",
    "1x16x30x30->96 k1x1 | 1x96x30x30->96 k3x3 s2 p1 g96 | 1x96x15x15->24 k1x1",
)
_EVERY = 11  # of a space's combinations


@functools.cache
def signature() -> str:
    """Of the features' values and not of their source, so that a comment or a rename changes nothing."""
    digest = hashlib.sha256(repr([(name, each.version) for name, each in ALGORITHMS.items()]).encode())
    for isa in ISAS:
        digest.update(repr(Space.load(named_target(isa), 2).values).encode())
    target = named_target("avx2")
    hardware = Hardware.of(Machine("", "", target.isa, (), 32, 512, 8192, 2), target, PeakRates(80, 40, 12, 18))
    space = Space.load(target, 2)
    for number, text in enumerate(_PROBES):
        problem = SizedProblem.parse(text, number % 2 == 0, "clamp" if number % 3 else "transcendental")
        configs = [
            config
            for name in space.algorithms_for(problem)
            for threads in space.thread_counts
            for config in list(space.configs(problem, name, threads))[::_EVERY]
        ]
        found = features([c for config in configs if (c := Candidate.settle(problem, config, target))], hardware)
        # Sums, rounded: the last bit of a logarithm differs from one CPU to another.
        totals = np.column_stack([found.values, found.log_estimates]).mean(axis=0, dtype=np.float64)
        digest.update(
            repr([(name, round(total * 200)) for name, total in zip((*found.names, ""), totals, strict=True)]).encode()
        )
    return digest.hexdigest()[:16]
