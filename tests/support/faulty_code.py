"""Candidates whose machine code really crashes, hangs or gives wrong results."""

from dataclasses import dataclass

from autotune.core.problem import SizedProblem
from autotune.jit.function import Routine
from autotune.jit.target import host_target
from autotune.kernels.layout import Step
from autotune.kernels.registry import ALGORITHMS


@dataclass(frozen=True)
class Faulty(Routine):
    status: str

    def emit(self, fn, /):
        if self.status == "crashed":
            fn.line("store volatile i32 1, ptr inttoptr (i64 8 to ptr)")
        elif self.status == "timed_out":
            with fn.forever() as leave:
                leave.when(fn.counter(1).atomic_word().equals(0))
        elif self.status == "compile_error":
            fn.line("this is no instruction")


def spoil(set_attribute, algorithm, status, when=lambda schedule, layer: True):
    """Replace an algorithm's code for 3×3 layers. With a status of "wrong_result", it writes nothing."""
    problem, target = SizedProblem.parse("1x16x12x12->16 k3x3 p1"), host_target()
    params = ALGORITHMS[algorithm].defaults(problem, 1, target)
    kind = type(ALGORITHMS[algorithm].schedule(problem, params, 1, target))
    steps = kind.steps

    def spoilt(schedule, layers):
        return [Step(Faulty(status), 1)] if when(schedule, layers[0]) else steps(schedule, layers)

    set_attribute(kind, "steps", spoilt)
