"""What a profile has a row for: one operation of a program, and how much it has to do."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from autotune.compiler.executable import Executable
from autotune.compiler.scheduling import Convolution
from autotune.core.extents import Size, now
from autotune.core.problem import Config, FusedGroup, SizedProblem
from autotune.graph.ops import (
    GridSample,
    Map,
    Matmul,
    NumpyOp,
    Op,
    Pool,
    ReadSizes,
    Recurrence,
    Reduce,
    Resample,
    RoiAlign,
)
from autotune.kernels.algorithm import Schedule
from autotune.kernels.expression import Expr

_BILINEAR_TAPS = 4


@dataclass(frozen=True)
class OpInfo:
    name: str
    op_type: str
    kind: Literal["native", "numpy", "copy"]
    tensor_bytes: int | None  # read and written, weights aside. None if only a run will tell
    unit: FusedGroup = ()  # the planned layers whose time it counts towards
    problem: SizedProblem | None = None
    config: Config | None = None
    threads: int = 1  # that have work in it
    flops: int | None = None  # a convolution's count as a direct one's. NumPy's are not known
    schedule: Schedule | None = None  # only at a fixed size, since a free one belongs to its process's compilation


def op_info(op: Op, executable: Executable) -> OpInfo:
    if isinstance(op, NumpyOp):
        values = [value for value in (*op.inputs, *op.outputs) if value is not None]
        sizes = [
            now(math.prod(v.shape)) * v.dtype.itemsize for v in values if v.shape is not None and v.dtype is not None
        ]
        return OpInfo(op.name, op.op_type, "numpy", sum(sizes) if len(sizes) == len(values) else None)
    if isinstance(op, ReadSizes):
        return OpInfo(op.name, "Shape", "numpy", 0)
    refs = *op.targets, *op.sources
    size = sum(min(now(ref.size), now(ref.tensor.size)) * ref.tensor.element.bytes for ref in refs)
    if op not in executable.native:
        is_lent = executable.memory_plan.locate((*op.targets, *op.sources)[0]).root in executable.memory_plan.borrowed
        return OpInfo(op.name, "Copy", "copy", 0 if is_lent else 2 * size, flops=0)
    threads = min(executable.threads(op), max((now(step.items) for step in executable.native[op]), default=1))
    part = OpInfo(
        op.name, op.op_type, "native", size, executable.charges.get(op, ()), threads=threads, flops=now(_flops(op))
    )
    if isinstance(op, Convolution):
        name = " + ".join(member.name for member in op.members)
        schedule = None if any(member.shape.is_free for member in op.members) else op.schedule
        return replace(part, name=name, unit=op.unit, problem=op.problem, config=op.config, schedule=schedule)
    return part


def _flops(op: Op) -> Size:
    match op:
        case Convolution():
            return op.problem.flops
        case Map():
            return op.target.size * _operations(op.expr)
        case Reduce():
            return op.sources[0].size * (1 + _operations(op.expr))
        case Pool():
            return op.target.size * op.shape.taps
        case Resample():
            return 2 * op.target.size * op.taps.per_output
        case Matmul():
            return 2 * op.target.size * op.sources[0].shape[-1]
        case Recurrence():
            return 2 * op.sources[0].size * op.target.shape[-1]
        case GridSample() | RoiAlign():
            return 2 * op.target.size * _BILINEAR_TAPS
    return 0


def _operations(expr: Expr) -> int:
    """A function such as exp counts as one."""
    return sum(bool(node.args) for node in set(expr.nodes()))
