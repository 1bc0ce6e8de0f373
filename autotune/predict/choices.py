"""Fitting a plan to the layers that are about to run. Whatever does not fit is reported, never used in silence."""

import math
from collections.abc import Sequence
from dataclasses import replace

from autotune.errors import AutotuneError, warn
from autotune.jit.target import Target
from autotune.kernels.registry import schedule
from autotune.machine import Machine
from autotune.plan import Plan, PlanLayer
from autotune.predict.defaults import default_config
from autotune.problem import Config, ConvShape, Problem


class Chooser:
    def __init__(self, plan: Plan | None, threads: int, target: Target, machine: Machine) -> None:
        self.threads, self._target, self._machine = threads, target, machine
        self._entries: dict[tuple[int, ...], list[PlanLayer]] | None = None
        if plan and (differences := machine.cpu_differences(plan.machine)):
            warn(f"the plan was made on another CPU ({'; '.join(differences)}): using defaults. Run tune-network here")
        elif plan:
            self._entries = {}
            for entry in plan.layers:
                self._entries.setdefault(_filter(entry.shape), []).append(entry)

    def default(self, problem: Problem) -> Config:
        return default_config(problem, self.threads, self._target, self._machine)

    def choose(self, layers: Sequence[tuple[str, Problem]]) -> list[Config]:
        if self._entries is None:
            return [self.default(problem) for _, problem in layers]
        configs: list[Config] = []
        notes: dict[str, list[str]] = {}
        for name, problem in layers:
            config, note = self._fit(name, problem, self._entries.get(_filter(problem.shape), []))
            configs.append(config)
            if note:
                notes.setdefault(note[0], []).append(f"{name!r} {note[1]}")
        if notes:
            parts = [
                f"{len(found)} of {len(layers)} layers {what}, such as {found[0]}" for what, found in notes.items()
            ]
            warn(f"the plan does not fit: {'; '.join(parts)}. Run tune-network on this model at this input size")
        return configs

    def _fit(self, name: str, problem: Problem, entries: list[PlanLayer]) -> tuple[Config, tuple[str, str] | None]:
        shape = problem.shape
        if not entries:
            return self.default(problem), ("are not in it, and use defaults", f"({shape})")
        entry = min(entries, key=lambda entry: _distance(name, problem, entry))
        config = replace(entry.config, threads=min(entry.threads, self.threads))
        try:
            schedule(shape, config, self._target)
        except AutotuneError as error:
            return self.default(problem), ("have settings that cannot run, and use defaults", f"({error})")
        if entry.shape != shape:
            return config, ("were tuned at another size, and borrow the nearest", f"({shape}, tuned as {entry.shape})")
        return config, None


def _filter(shape: ConvShape) -> tuple[int, ...]:
    """What stays the same when the input's size changes."""
    steps = shape.stride_height, shape.stride_width, shape.dilation_height, shape.dilation_width
    return *shape.weight_shape, *steps, shape.groups


def _distance(name: str, problem: Problem, entry: PlanLayer) -> tuple[float, ...]:
    ours, theirs = problem.shape, entry.shape
    ratios = ours.pixels / theirs.pixels, ours.out_height * ours.out_width / (theirs.out_height * theirs.out_width)
    size = abs(math.log(ratios[0])) + 0.25 * abs(math.log(ratios[1]))
    epilogue = (entry.residual, entry.activation) != (problem.residual, problem.activation)
    return ours != theirs, size, entry.name != name, epilogue
