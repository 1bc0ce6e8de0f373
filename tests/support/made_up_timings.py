"""Timings that depart from the shipped model's predictions in ways that only measurements can reveal."""

import functools
import math
import zlib

from autotune.core.machine import Machine
from autotune.core.problem import SizedProblem, parse_chain
from autotune.core.trial import Trial
from autotune.costmodel.candidate_set import CandidateSet
from autotune.costmodel.features import features
from autotune.costmodel.hardware import Hardware
from autotune.costmodel.model_file import shipped_model
from autotune.costmodel.space import Space
from autotune.energy.estimate import PowerEstimate
from autotune.jit.target import named_target
from autotune.kernels.registry import ALGORITHMS

MACHINE = Machine("Example CPU", "example", "avx2", (), 32, 512, 32768, 2)
HARDWARE = Hardware.of(MACHINE, named_target("avx2"))
SPACE = Space.load(HARDWARE.target, 1)


def problem(text):
    return SizedProblem(parse_chain(text))


def true_ms(candidate):
    """On this machine gemm wins, which it seldom does on any other."""
    slowness = {"im2col": 2, "gemm": 0.7, "direct": 1.5, "winograd": 4}[candidate.config.algorithm]
    noise = 1 + zlib.crc32(repr(candidate.key).encode()) % 100 / 10000
    estimate_ms = math.exp(features([candidate], HARDWARE).log_estimates[0])
    return estimate_ms * slowness * (1 if candidate.work.tile_vectors == 3 else 1.2) * noise


def trial(candidate, time_ms=None):
    time_ms, config = time_ms or true_ms(candidate), candidate.config
    figures = {
        "time_ms": time_ms,
        "energy_mj": time_ms * PowerEstimate().watts(config.threads),
        "energy_source": "estimated",
    }
    return Trial(candidate.problem, config, ALGORITHMS[config.algorithm].version, "ok", samples=20, **figures)


@functools.cache
def everything(problem):
    pool = CandidateSet(problem, SPACE, HARDWARE, shipped_model())
    for name in SPACE.algorithms_for(problem):
        pool.family(name, 1)
    return pool.candidates


class MadeUpTimer:
    def __init__(self):
        self.measured = []

    def batches_at_once(self, deadline):
        return 4

    def measure(self, batches, deadline, finalists):
        for batch in batches:
            self.measured += batch.candidates
            yield [(candidate, trial(candidate)) for candidate in batch.candidates]
