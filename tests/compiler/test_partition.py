"""Work is cut so that many more threads than can be timed here would all be busy."""

import pytest

from autotune.core.problem import Config, SizedProblem
from autotune.costmodel.analytic import balance
from autotune.costmodel.defaults import default_config
from autotune.jit.host import this_machine
from autotune.jit.target import named_target
from autotune.kernels.layout import Split
from autotune.kernels.registry import schedule

LAYERS = [
    "1x3x224x224->64 k7x7 s2 p3",
    "1x64x56x56->256 k1x1",
    "1x64x56x56->64 k3x3 p1",
    "1x128x28x28->128 k3x3 p1",
    "1x1024x14x14->256 k1x1",
    "1x256x14x14->256 k3x3 p1",
    "1x512x7x7->2048 k1x1",
    "1x512x7x7->512 k3x3 p1",
    "8x512x7x7->512 k3x3 p1",
    "1x144x56x56->144 k3x3 p1 g144",
    "1x960x7x7->960 k3x3 p1 g960",
    "1x4096x1x1->4096 k1x1",
]


@pytest.mark.parametrize("threads", [3, 8, 24, 64])
@pytest.mark.parametrize("shape", LAYERS)
@pytest.mark.parametrize("isa", ["avx2", "avx512", "neon"])
def test_defaults_keep_most_threads_busy(isa, shape, threads):
    problem = SizedProblem.parse(shape)
    items = schedule(problem, Config("direct", (), threads), named_target(isa)).work().items
    assert balance(items, threads) >= 0.66 * threads
    # Winograd has fewer and larger items. It is the default only where it gains more than they lose.
    config = default_config(problem, threads, named_target(isa), this_machine(named_target(isa)))
    assert balance(schedule(problem, config, named_target(isa)).work().items, threads) >= 0.5 * config.threads
    assert config.threads == threads or problem.flops < 10**7


@pytest.mark.parametrize("total", [1, 7, 49, 196, 3136])
@pytest.mark.parametrize("size", [0, 1, 6, 12])
@pytest.mark.parametrize("multiple", [1, 2, 64])
def test_a_split_covers_everything_once_in_even_parts(total, size, multiple):
    split = Split.by(total, size, multiple)
    parts = [range(*split.bounds(part)) for part in range(split.parts)]
    assert [index for part in parts for index in part] == list(range(total))
    assert max(map(len, parts)) - min(map(len, parts)) <= 1
    assert max(map(len, parts)) <= (size or total)
    assert split.parts % multiple == 0 or split.parts == total
