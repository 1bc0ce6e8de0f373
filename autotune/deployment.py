"""A model and its plan on this machine: what a Session runs, and what can be compiled ahead of one."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from autotune import folders
from autotune.engine import system
from autotune.engine.blueprint import Blueprint
from autotune.engine.team import runner_routines
from autotune.errors import AutotuneError, warn
from autotune.files import StrPath, describe
from autotune.graph.lowering import lower
from autotune.graph.model import ModelLike, load_model
from autotune.graph.sizes import InputSize, input_shapes
from autotune.graph.values import Shape
from autotune.jit.cache import CodeCache
from autotune.jit.compiler import with_callees
from autotune.jit.target import host_target
from autotune.plan import Plan
from autotune.predict.choices import Chooser
from autotune.problem import checked_threads


class Deployment:
    def __init__(
        self, model: ModelLike, plan: Plan | StrPath | None, threads: int | None, weights: StrPath | None
    ) -> None:
        if isinstance(plan, str | os.PathLike):
            plan = Plan.load(plan)
        elif plan is not None and not isinstance(plan, Plan):
            raise AutotuneError(f"plan must be a Plan or the path of one, not a {type(plan).__name__}")
        self.target = host_target()
        machine = system.this_machine(self.target)
        is_foreign = plan and machine.cpu_differences(plan.machine)
        threads = _thread_limit(None if is_foreign else plan, threads, machine.cores)
        self.model = load_model(model, weights)
        self._plan, self._chooser = plan, Chooser(plan, threads, self.target, machine)

    def expected_shapes(self) -> list[dict[str, Shape]]:
        """The input sizes that the plan or the model tells of."""
        ports = self.model.inputs
        tuned = [
            {port.name: size.inputs[port.name] for port in ports}
            for size in (self._plan.sizes if self._plan else ())
            if all(port.name in size.inputs and port.fits(size.inputs[port.name]) for port in ports)
        ]
        shapes = {port.name: shape for port in ports if (shape := port.default_shape()) is not None}
        is_fixed = all(isinstance(extent, int) for port in ports for extent in port.shape)
        return tuned or ([shapes] if len(shapes) == len(ports) and (is_fixed or self._plan) else [])

    def blueprint(self, shapes: Mapping[str, Shape | None]) -> Blueprint:
        graph, chooser = lower(self.model, shapes), self._chooser
        lineup = chooser.choose([(layer.name, layer.problem) for layer in graph.layers], graph.chains)
        return Blueprint(graph, lineup, chooser.threads, self.target)

    def compile(self, home: Path, batch_size: int | None, sizes: Sequence[InputSize]) -> int:
        """Write all the code for these sizes, or else the expected ones, under `home`. Gives the number of routines."""
        expected = [] if sizes or batch_size is not None else self.expected_shapes()
        blueprints = map(self.blueprint, expected or input_shapes(self.model, batch_size, sizes))
        routines = with_callees([*runner_routines(), *(step.kernel for each in blueprints for step in each.steps)])
        usual, cache = CodeCache(self.target, folders.code_cache()), CodeCache(self.target, folders.code_cache(home))
        try:
            for symbol, routine in routines.items():
                cache.write(symbol, usual.get(routine))
        except OSError as error:
            raise AutotuneError(
                f"{describe(home, 'folder')} cannot be written ({error.strerror}): choose another"
            ) from None
        return len(routines)


def _thread_limit(plan: Plan | None, threads: int | None, cores: int) -> int:
    if plan is None:
        return system.default_threads() if threads is None else checked_threads(threads)
    most = max([plan.threads, *(layer.threads for layer in plan.layers)])
    wanted = most if threads is None else checked_threads(threads)
    if min(wanted, most) > cores:
        warn(f"the plan has {most} threads, but only {cores} of the cores can be used: capping its threads")
    return min(wanted, cores)
