"""On made-up timings that depart from the analytic estimate in ways that only measurements can reveal."""

import zlib

import numpy as np
import pytest

from autotune.energy import estimate as energy
from autotune.jit.target import named_target
from autotune.kernels.registry import ALGORITHMS
from autotune.machine import Machine
from autotune.predict.space import Space
from autotune.problem import ConvShape, Problem, Trial
from autotune.store import Store
from autotune.tuning.candidates import Candidate
from autotune.tuning.cost_model import CostModel, Described
from autotune.tuning.objective import OBJECTIVES
from autotune.tuning.rounds import Rounds
from autotune.tuning.search import Search

MACHINE = Machine("Example CPU", "znver3", "avx2", (), 32, 512, 32768, 2)
SPACE = Space.load(named_target("avx2"), 1)
*SEEN, UNSEEN = (
    Problem((ConvShape.parse(text),))
    for text in ("1x32x28x28->32 k3x3 p1", "1x96x14x14->96 k3x3 p1", "1x64x20x20->64 k3x3 p1")
)


def true_ms(candidate):
    slowness = {"im2col": 3, "gemm": 1, "direct": 4, "winograd": 12}[candidate.config.algorithm]
    noise = 1 + zlib.crc32(repr(candidate.config).encode()) % 100 / 5000
    return candidate.estimate_ms * slowness * (1 if candidate.work.pixels_outer else 1.5) * noise


def replay(candidate):
    time_ms, config = true_ms(candidate), candidate.config
    figures = {"time_ms": time_ms, "energy_mj": energy.energy_mj(time_ms, config.threads), "energy_source": "estimated"}
    return Trial(candidate.problem, config, ALGORITHMS[config.algorithm].version, "ok", **figures)


def candidates(problem):
    configs = (config for name in ALGORITHMS for config in SPACE.configs(problem, name, 1))
    return list(filter(None, (Candidate.settle(problem, config, SPACE.target, MACHINE) for config in configs)))


@pytest.fixture(scope="module")
def trained():
    model = CostModel(0)
    for problem in SEEN:
        for candidate in candidates(problem)[::5]:
            model.add(candidate, replay(candidate))
    model.train()
    return model


def test_with_no_rows_it_gives_the_estimate():
    model, described = CostModel(0), Described.of(candidates(UNSEEN)[:5])
    model.train()
    assert np.allclose(model.predict(described), described.estimates)


def test_it_beats_the_estimate_on_a_shape_that_it_has_not_seen(trained):
    pool = candidates(UNSEEN)
    truth, described = np.log([(t.time_ms, t.energy_mj) for t in map(replay, pool)]), Described.of(pool)
    learnt = np.abs(np.log(trained.predict(described)).mean(axis=0) - truth).mean(axis=0)
    # The estimate is forgiven its constant factor, which would not change a ranking.
    bare = np.log(described.estimates) - truth
    assert (learnt < np.abs(bare - bare.mean(axis=0)).mean(axis=0) / 3).all()


def test_it_steers_the_search(trained):
    def typical(model):
        return np.median([true_ms(c) for c in Search(UNSEEN, SPACE, MACHINE, OBJECTIVES["time"], 0).propose(9, model)])

    assert typical(trained) < 1.3 * min(map(true_ms, candidates(UNSEEN))) < typical(CostModel(0))


class ReplayBench:
    """Its clock counts candidates."""

    def __init__(self):
        self.measured = []

    def prepare(self, candidates):
        pass

    def measure(self, candidates, leader):
        self.measured += candidates
        return [(candidate, replay(candidate)) for candidate in candidates]


def search(counts, path, trials, monkeypatch):
    bench = ReplayBench()
    with monkeypatch.context() as patch, Store(path) as store:
        patch.setattr("time.perf_counter", lambda: len(bench.measured))
        Rounds(counts, SPACE, MACHINE, OBJECTIVES["time"], store, 0).run(bench, trials, lambda: None)
    return bench.measured


def test_a_search_learns_as_it_goes_and_the_next_one_goes_on_from_there(tmp_path, monkeypatch):
    first, second = (search({UNSEEN: 1}, tmp_path / "tuning.db", 50, monkeypatch) for _ in range(2))
    assert min(map(true_ms, first)) < 1.1 * min(map(true_ms, candidates(UNSEEN)))
    assert len({candidate.key for candidate in first + second}) == len(first + second) >= 100


def test_the_budget_goes_where_the_time_goes(tmp_path, monkeypatch):
    problems = [Problem((ConvShape(1, 32, 14, 14 + index, 32),)) for index in range(12)]
    counts = dict.fromkeys(problems, 1) | {problems[5]: 50}
    spent = [candidate.problem for candidate in search(counts, tmp_path / "tuning.db", 200, monkeypatch)]
    assert set(spent) == set(problems)
    assert spent.count(problems[5]) > 2 * np.median([spent.count(problem) for problem in problems])
