"""Giving each convolution its schedule, and merging into it the neighbours that the schedule can take."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from autotune.compiler.passes.patterns import Neighbours
from autotune.core.problem import Assignment, Config, FusedGroup, SizedProblem
from autotune.graph.ops import Conv, Graph, Op, Writer
from autotune.graph.values import Ref
from autotune.jit.target import Target
from autotune.kernels.algorithm import Schedule
from autotune.kernels.expression import Expr
from autotune.kernels.registry import schedule


@dataclass(eq=False, kw_only=True)
class Convolution(Writer):
    """One convolution or a fused chain, ready for code. The sources are the input, any residual, and the extras."""

    members: tuple[Conv, ...]
    config: Config
    schedule: Schedule
    unit: FusedGroup
    prologue: Expr | None = None
    pooled: bool = False

    @property
    def problem(self) -> SizedProblem:
        return SizedProblem.joining([member.problem for member in self.members])

    @property
    def residual(self) -> Ref | None:
        return self.sources[1] if len(self.members[-1].sources) > 1 else None

    @property
    def extras(self) -> tuple[Ref, ...]:
        return self.sources[len(self.members[-1].sources) :]


class Scheduled(NamedTuple):
    ops: list[Op]
    # Neighbours that another schedule would have taken. Their time counts with that layer's, so that schedules compare.
    charges: dict[Op, FusedGroup]


def scheduled(graph: Graph, assignment: Assignment, target: Target) -> Scheduled:
    layers = graph.layers
    near = Neighbours(graph.ops)
    replaced: dict[Op, Op | None] = {}
    charges: dict[Op, FusedGroup] = {}
    for unit, config in assignment.items():
        members = tuple(layers[index] for index in unit)
        first, last = members[0], members[-1]
        problem = SizedProblem.joining([member.problem for member in members])
        merged = Convolution(
            name=first.name,
            op_type=first.op_type,
            nodes=tuple(node for member in members for node in member.nodes),
            sources=(first.sources[0], *last.sources[1:]),
            target=last.target,
            members=members,
            config=config,
            schedule=schedule(replace(problem, chain=tuple(member.shape for member in members)), config, target),
            unit=unit,
        )
        replaced |= dict.fromkeys(members) | {last: merged}
        if len(members) > 1:
            continue
        if before := near.before(first):
            charges[before.op] = unit
            if joined := merged.schedule.with_prologue():
                merged.schedule, merged.prologue, replaced[before.op] = joined, before.expr, None
                merged.sources = before.source, *merged.sources[1:], *before.extras
                merged.nodes += before.op.nodes
        if pool := near.pool_after(first):
            charges[pool] = unit
            if merged.schedule.takes_pool:
                merged.target, merged.pooled, replaced[pool] = pool.target, True, None
                merged.nodes += pool.nodes
    return Scheduled([kept for op in graph.ops if (kept := replaced.get(op, op))], charges)
