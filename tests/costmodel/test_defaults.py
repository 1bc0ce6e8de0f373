"""What runs when there is no plan."""

from dataclasses import replace

import numpy as np
import pytest
from made_up_timings import MACHINE, problem

from autotune.costmodel.candidates import Candidate
from autotune.costmodel.defaults import default_config
from autotune.costmodel.hardware import Hardware
from autotune.costmodel.samples import samples
from autotune.costmodel.space import own_config
from autotune.jit.target import ISAS, named_target
from autotune.kernels.registry import schedule
from benchmarks.exhaust import ARCHIVE
from models import archive, shapes


def test_on_stored_timings_of_unseen_shapes_they_beat_the_algorithms_own_rules():
    kept = archive.load(ARCHIVE)
    target, gains = named_target(kept.machine.isa), []
    for sample in samples([(kept.machine, trial) for trial in kept.trials], lambda each: Hardware.of(each, target)):
        times = {candidate.key: time for candidate, time in zip(sample.candidates, sample.log_times, strict=True)}
        rules = [
            own_config(sample.problem, name, sample.threads, target)
            for name in {c.config.algorithm for c in sample.candidates}
        ]
        configs = default_config(sample.problem, sample.threads, target, kept.machine), *rules
        ours, *theirs = (times[Candidate.settle(sample.problem, config, target).key] for config in configs)
        gains.append(min(theirs) - ours)
    assert np.mean(gains) > 0


@pytest.mark.parametrize("isa", ISAS)
def test_every_shape_has_a_legal_one(isa):
    extremes = map(
        problem, ("1x1x1x1->1 k1x1", "64x3x2048x2048->4 k3x3", "1x16384x1x1->9 k1x1", "1x6x1x9999->6 k1x301 g2")
    )
    target, machine = named_target(isa), replace(MACHINE, isa=isa, l1_kb=0, l2_kb=0, l3_kb=0)
    for number, each in enumerate((*shapes.made_up(25), *extremes)):
        config = default_config(each, threads := 1 + number % 5, target, machine)
        assert schedule(each, config, target)
        assert config.threads <= threads


@pytest.mark.parametrize("threads", [1, 2])
def test_a_tiny_layer_gets_winograd_only_when_asked(threads):
    tiny, target = problem("1x129x1x4->128 k1x3 p0,1,0,1"), named_target("avx2")
    assert default_config(tiny, threads, target, MACHINE).algorithm == "direct"
    assert default_config(tiny, threads, target, MACHINE, ("winograd",)).algorithm == "winograd"
