"""Random blocks under random plans, against ONNX Runtime. For a longer run, set RANDOM_BLOCKS to, say, 0:2000."""

import ctypes
import mmap
import os

import numpy as np
import pytest
from handmade import assert_close, oracle
from random_blocks import RandomBlocks
from random_layers import random_config

import autotune
from autotune.core.problem import Config
from autotune.jit.target import host_target
from autotune.plan.matching import PlanMatcher


def fenced(array, at_end):
    """A read-only copy beside a page that cannot be read, so that a stray access to a borrowed input is fatal."""
    page, protect = mmap.PAGESIZE, ctypes.CDLL(None).mprotect
    size = -(-array.nbytes // page) * page
    pages = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    copy = np.ndarray(array.shape, array.dtype, pages, page + at_end * (size - array.nbytes))
    copy[...] = array
    assert protect(ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(len(pages)), 0) == 0
    assert protect(ctypes.c_void_p(pages.ctypes.data + page), ctypes.c_size_t(size), mmap.PROT_READ) == 0
    return copy


def any_config(graph, problem, threads):
    """Winograd comes up more than its share, and mostly with even tiles, since only those take a pool."""
    configs = [random_config(graph.random, problem, graph.random.randint(1, threads), host_target()) for _ in range(3)]
    config = next((each for each in configs if each.algorithm == "winograd"), configs[0])
    if config.algorithm == "winograd" and graph.chance(0.6):
        return Config.of("winograd", {**config.params, "m": graph.pick(("2x2", "2x4", "4x4", "6x6"))}, config.threads)
    return config


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("RANDOM_BLOCKS", "0:40").split(":"))))
def test_random_blocks_agree(seed, monkeypatch):
    graph = RandomBlocks(seed)
    threads = graph.random.randint(1, 7)
    if graph.chance(0.85):
        monkeypatch.setattr(PlanMatcher, "default", lambda _, problem, *__: any_config(graph, problem, threads))
        monkeypatch.setattr(PlanMatcher, "fuses", lambda *_: graph.chance(0.75))
    apart = {name: fenced(array, at_end=True) for name, array in graph.net.feed().items()}
    by_shape = {array.shape: fenced(array, at_end=False) for array in graph.net.feed().values()}
    feeds, results = [apart, {name: by_shape[array.shape] for name, array in apart.items()}], []
    with autotune.Session(graph.model, threads=threads) as session:
        for feed in feeds:
            # Whatever a run reads that it did not write will be a NaN.
            session.run(None, {name: np.full_like(array, np.nan) for name, array in feed.items()})
            results.append(session.run(None, feed))
    reference = oracle(graph.model)
    for feed, outputs in zip(feeds, results, strict=True):
        assert_close(outputs, reference.run(None, feed), floor=1.0)
