"""Measure every candidate of ten shapes that the shipped model has not seen, for `benchmarks.replay`."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from autotune.core.problem import Activation, SizedProblem
from autotune.core.trial import Trial
from autotune.costmodel.candidate_set import CandidateSet
from autotune.costmodel.candidates import Candidate
from autotune.costmodel.hardware import Hardware
from autotune.costmodel.model_file import shipped_model
from autotune.costmodel.space import Space, own_config
from autotune.jit.host import Host
from autotune.runtime import peak_rates
from autotune.tuning.batches import CandidateBatch
from autotune.tuning.measure.layer_runner import LayerRunner
from autotune.tuning.measure.sandbox import Sandbox
from models import archive

ARCHIVE = Path(__file__).parent / "exhaustive.json.xz"
# From DenseNet, EfficientNet, Inception, ShuffleNet and ResNeXt.
_SHAPES: tuple[tuple[str, bool, Activation], ...] = (
    ("1x128x28x28->32 k3x3 p1", False, "clamp"),
    ("1x128x14x14->32 k3x3 p1", False, "clamp"),
    ("1x416x28x28->128 k1x1", False, "clamp"),
    ("1x672x14x14->112 k1x1", True, "clamp"),
    ("1x672x14x14->672 k5x5 p2 g672", False, "transcendental"),
    ("1x24x56x56->144 k1x1 | 1x144x56x56->144 k5x5 s2 p2 g144", False, "transcendental"),
    ("1x160x17x17->160 k1x7 p0,3,0,3", False, "clamp"),
    ("1x96x35x35->96 k3x3 s2", False, "clamp"),
    ("1x116x14x14->116 k1x1", False, "clamp"),
    ("1x256x28x28->256 k3x3 p1 g32", False, "clamp"),
)
_BATCH = 12
_REPEATS = 4


def exhaust(pool: CandidateSet, runner: LayerRunner, random: np.random.Generator) -> list[Trial]:
    """In random order, so that the machine's moods favour nothing that a model might pick."""
    problem = pool.problem
    space = pool.space
    references = {}
    for threads in space.thread_counts:
        names = space.algorithms_for(problem)
        own = pool.add_all(own_config(problem, name, threads, space.target) for name in names)
        [timed] = runner.measure([CandidateBatch([pool.candidates[place] for place in own])], math.inf)
        references[threads] = min(
            (row for row in timed if row[1].status == "ok"), key=lambda row: row[1].steady_time_ms
        )
        for name in names:
            pool.family(name, threads)

    def time_all(candidates: Sequence[Candidate]) -> Iterator[tuple[Candidate, Trial]]:
        batches = []
        for threads in space.thread_counts:
            ours = [
                candidates[i] for i in random.permutation(len(candidates)) if candidates[i].config.threads == threads
            ]
            batches += [ours[start : start + _BATCH] for start in range(0, len(ours), _BATCH)]
        shuffled = (batches[index] for index in random.permutation(len(batches)))
        for measured in runner.measure(
            [CandidateBatch(each, references[each[0].config.threads]) for each in shuffled], math.inf
        ):
            yield from (row for row in measured if row[1].status == "ok")

    rows = list(time_all(pool.candidates))
    best = sorted(rows, key=lambda row: row[1].steady_time_ms)[: max(40, len(rows) // 8)]
    return [trial for _, trial in (*rows, *(row for _ in range(_REPEATS) for row in time_all([c for c, _ in best])))]


def main() -> None:
    host = Host.detect()
    target = host.target
    machine = host.machine
    random = np.random.default_rng(0)
    trials = []
    space = Space.load(target, 2)
    hardware = Hardware.of(machine, target)
    with Sandbox(host) as sandbox, threadpool_limits(1):
        for text, residual, activation in tqdm(_SHAPES, unit="shape"):
            pool = CandidateSet(SizedProblem.parse(text, residual, activation), space, hardware, shipped_model())
            trials += exhaust(pool, LayerRunner(sandbox, 2**24, 0), random)
        rates = peak_rates.measure(machine, sandbox.local.thread_pool, sandbox.cache)
    archive.save(archive.Archive(machine, rates, trials), ARCHIVE)


if __name__ == "__main__":
    main()
