"""Random graphs against ONNX Runtime. For a longer run, set RANDOM_GRAPHS or FREE_GRAPHS to seeds, as 0:2000."""

import contextlib
import os

import numpy as np
import pytest
from handmade import assert_close, oracle
from poison import PoisonedArena
from random_graphs import REFUSALS, FreeGraph, RandomGraph
from random_layers import random_config

import autotune
from autotune.jit.target import host_target
from autotune.plan.matching import PlanMatcher


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("RANDOM_GRAPHS", "0:120").split(":"))))
def test_random_graph_agrees(seed, monkeypatch):
    graph = RandomGraph(seed)
    reference, feeds = oracle(graph.model), [graph.net.feed(), graph.net.feed()]
    for threads in 1, 3:
        with autotune.Session(graph.model, threads=threads) as session:
            # Whatever a run reads that it did not write will be a NaN.
            session.run(None, {name: np.full_like(array, np.nan) for name, array in feeds[0].items()})
            for feed, outputs in [(feed, session.run(None, feed)) for feed in feeds]:
                assert_close(outputs, reference.run(None, feed), floor=1.0)
        # A plan may put any algorithm on any layer, so the second session does.
        monkeypatch.setattr(
            PlanMatcher, "default", lambda _, problem, *__: random_config(graph.random, problem, 3, host_target())
        )
        monkeypatch.setattr(PlanMatcher, "fuses", lambda *_: graph.random.random() < 0.8)


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("FREE_GRAPHS", "0:24").split(":"))))
def test_random_graph_agrees_at_random_sizes(seed, monkeypatch):
    graph = FreeGraph(seed)
    monkeypatch.setattr("autotune.runtime.regions.Arena", PoisonedArena)
    monkeypatch.setattr("autotune.session.model_code.has_nan", lambda _: False)  # a second run could hide a fault
    if seed % 2:
        monkeypatch.setattr(
            PlanMatcher, "default", lambda _, problem, *__: random_config(graph.random, problem, 3, host_target())
        )
        monkeypatch.setattr(PlanMatcher, "fuses", lambda *_: graph.random.random() < 0.8)
    reference = oracle(graph.model)
    with autotune.Session(graph.model, threads=graph.pick((1, 3))) as session:
        for feed in (graph.net.feed(), *(graph.feed() for _ in range(12))):
            try:
                expected = reference.run(None, feed)
            except REFUSALS:
                with contextlib.suppress(autotune.AutotuneError):  # but it must not crash
                    session.run(None, feed)
                continue
            if all(array.size for array in expected):
                assert_close(session.run(None, feed), expected, tolerance=2e-4, floor=1.0)
                for arena in session._server.lanes[0].workspace.arenas.values():
                    arena.renew()
