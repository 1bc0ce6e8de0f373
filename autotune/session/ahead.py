"""Compiling a model's code ahead of the Session that will run it, which may be on another kind of CPU."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from autotune.compiler.executable import Executable
from autotune.core.problem import Assignment
from autotune.errors import AutotuneError, warn
from autotune.files import locations
from autotune.files.access import StrPath, describe
from autotune.graph.model import ModelLike, load_model
from autotune.graph.ops import Graph
from autotune.graph.sample_inputs import Feed, asking_for_samples, made_up_feed
from autotune.graph.shapes import Shape
from autotune.jit.cache import CodeCache
from autotune.jit.compiler import with_callees
from autotune.jit.host import Host
from autotune.jit.target import host_target
from autotune.plan import folder
from autotune.plan.plan import Plan
from autotune.runtime.first_region import is_whole_model
from autotune.runtime.thread_pool import runner_routines
from autotune.session.loaded_model import LoadedModel
from autotune.session.model_code import ModelCode

_MOST_ORDERS = 8  # in which the sizes are tried


class _Example(NamedTuple):
    shapes: dict[str, Shape]
    feed: Feed | None  # of those shapes. With none, one is made up if need be


class _StandIn(LoadedModel):
    """Runs a model on this CPU with default choices, and makes another CPU's executable of each graph that it meets."""

    def __init__(self, foreign: LoadedModel) -> None:
        super().__init__(foreign.model, None, 1, None)
        self.plan = foreign.plan  # whose sizes decide which axes are free
        self.executables: list[Executable] = []
        self._foreign = foreign

    def choices(self, graph: Graph, is_first: bool) -> Assignment:
        self.executables.append(self._foreign.executable(graph, self._foreign.choices(graph, is_first)))
        return self.matcher.fitted(graph.problems, graph.chains)


def for_each_cpu(
    model: ModelLike, plan: StrPath | None, threads: int | None, weights: StrPath | None, is_strict: bool
) -> Iterator[LoadedModel]:
    """The model as each machine that has a plan would load it. With no plan, that is this machine."""
    loaded = load_model(model, weights)
    paths = []
    if plan and folder.is_folder(plan):
        paths = folder.all_in(plan, loaded.label, loaded.digest, threads, is_strict)
    here = Host.detect()
    chosen: Sequence[StrPath | None] = paths or [plan]
    for path in chosen:
        found = None if path is None or folder.is_folder(path) else Plan.load(path)
        host = Host.of(found.machine) if found and not here.machine.is_same_as(found.machine) else None
        yield LoadedModel(loaded, found or path, threads, None, None, is_strict, host)


def compile_into(
    home: Path, loaded_model: LoadedModel, sizes: Sequence[dict[str, Shape]], feeds: Sequence[Feed] = ()
) -> int:
    """Write the code for these input sizes and sample feeds under `home`. Gives the number of routines."""
    examples = [_Example(shapes, None) for shapes in sizes]
    examples += (_Example({name: np.shape(value) for name, value in feed.items()}, feed) for feed in feeds)
    kernels = (step.kernel for executable in _executables(loaded_model, examples) for step in executable.steps)
    routines = with_callees([*runner_routines(), *kernels])
    target = loaded_model.host.target
    usual = CodeCache(target, locations.code_cache())
    cache = CodeCache(target, locations.code_cache(home), is_public=True)
    try:
        for symbol, routine in routines.items():
            cache.write(symbol, usual.get(routine))
    except OSError as error:
        raise AutotuneError(
            f"{describe(home, 'folder')} cannot be written ({error.strerror}): choose another"
        ) from None
    return len(routines)


def _executables(loaded_model: LoadedModel, examples: Sequence[_Example]) -> Iterator[Executable]:
    """Which axes are free depends on the sizes that a Session has seen, so the sizes take turns at coming first."""
    for first in range(0, len(examples), math.ceil(len(examples) / _MOST_ORDERS) or 1):
        code = ModelCode(loaded_model)
        stand_in = None if loaded_model.host.target == host_target() else _StandIn(loaded_model)
        runnable = ModelCode(stand_in) if stand_in else code
        for shapes in loaded_model.expected_shapes()[:1]:
            if executable := code.first_executable(shapes):
                yield executable
            if stand_in:
                runnable.first_executable(shapes)
        for example in (*examples[first:], *examples[:first]):
            executable = code.first_executable(example.shapes)
            if executable and is_whole_model(executable.graph):
                yield executable
            else:
                executables = _executables_of_a_run(runnable, example)
                yield from stand_in.executables if stand_in else executables


def _executables_of_a_run(code: ModelCode, example: _Example) -> list[Executable]:
    """Only a run shows which regions follow the first, and at what sizes."""
    found: dict[Executable, None] = {}
    feed = example.feed or made_up_feed(code.loaded_model.model, example.shapes, np.random.default_rng(0))
    with closing(code.workspace()) as workspace, asking_for_samples(example.feed is None):
        workspace.watch = lambda variant, _: found.setdefault(variant.executable)
        code.run(feed, workspace)
    if example.feed is None:
        warn("this model's code depends on its inputs' values, and made-up ones are used: give real ones with --inputs")
    return list(found)
