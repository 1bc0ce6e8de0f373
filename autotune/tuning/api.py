"""`autotune.tune`, and the run behind both it and the command."""

import math
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from numbers import Real

from threadpoolctl import threadpool_limits
from tqdm import tqdm

from autotune import folders
from autotune.engine import system
from autotune.errors import AutotuneError, warn
from autotune.files import StrPath
from autotune.graph.model import ModelLike
from autotune.graph.sizes import InputSize
from autotune.jit.target import host_target
from autotune.plan import Plan, plan_from
from autotune.predict.hardware import Hardware
from autotune.predict.model_file import chosen_model
from autotune.predict.space import Space
from autotune.problem import DEFAULT_BUDGET_SECONDS, checked_seed, checked_threads
from autotune.store import Store
from autotune.tuning.objective import OBJECTIVES
from autotune.tuning.search import Setting
from autotune.tuning.tuner import Outcome, Tuner
from autotune.tuning.workload import load_workload

_CLOSING_SECONDS = 0.7  # for writing the plan and leaving the interpreter
_BAR = "tuning {percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s{postfix}"
_ENDLESS_BAR = "tuning {n:.0f} s{postfix}"


@dataclass(frozen=True)
class Request:
    model: ModelLike
    threads: int | None
    budget: float | None
    db: StrPath | None
    batch_size: int | None
    input_shapes: Sequence[InputSize]
    algorithms: Sequence[str] | None
    objective: str
    spaces: Sequence[StrPath]
    weights: StrPath | None
    exhaustive: bool
    seed: int
    cost_model: StrPath | None
    existing: Plan | StrPath | None
    progress: bool


def tune(
    model: ModelLike,
    *,
    threads: int | None = None,
    budget: float | None = None,
    db: StrPath | None = None,
    batch_size: int | None = None,
    input_shape: InputSize | Sequence[InputSize] | None = None,
    weights: StrPath | None = None,
    algorithms: str | Sequence[str] | None = None,
    objective: str = "time",
    space: StrPath | list[StrPath] | tuple[StrPath, ...] | None = None,
    exhaustive: bool = False,
    seed: int = 0,
    cost_model: StrPath | None = None,
    existing: Plan | StrPath | None = None,
    progress: bool = False,
) -> Plan:
    """Find the best way to run each of a model's convolutions on this machine, within `budget` seconds.

    The arguments are those of `tune-network`. `input_shape` is a shape, a dict of shapes by input name,
    or a list of either to tune several sizes into one plan. `existing` is an earlier plan or its file, whose
    choices stand unless they are beaten.
    """
    started = time.perf_counter()
    sizes: Sequence[InputSize] = []
    if input_shape is not None:
        several = isinstance(input_shape, list | tuple) and all(
            isinstance(size, Sequence | Mapping) for size in input_shape
        )
        sizes = input_shape if several else [input_shape]  # type: ignore[assignment, list-item]
    names = algorithms.split(",") if isinstance(algorithms, str) else algorithms
    if names is not None and not isinstance(names, Collection):
        raise AutotuneError(f"algorithms must be a list of names, not {algorithms!r}")
    spaces = [] if space is None else list(space) if isinstance(space, list | tuple) else [space]
    what = model, threads, budget, db, batch_size, sizes, names, objective, spaces, weights
    request = Request(*what, bool(exhaustive), seed, cost_model, existing, progress)
    return run(request, started).plan


def run(request: Request, started: float) -> Outcome:
    """The budget counts from `started`, on the clock of `time.perf_counter`."""
    budget, seed = _checked_budget(request.budget, request.exhaustive), checked_seed(request.seed)
    if not isinstance(request.objective, str) or request.objective not in OBJECTIVES:
        raise AutotuneError(f"there is no objective {request.objective!r}: choose from {', '.join(OBJECTIVES)}")
    target = host_target()
    machine = system.this_machine(target)
    threads = system.default_threads() if request.threads is None else checked_threads(request.threads)
    if threads > machine.cores:
        warn(f"{threads} threads cannot be timed on {machine.cores} usable cores: tuning for {machine.cores}")
    names = None if request.algorithms is None else [str(name).strip().lower() for name in request.algorithms]
    space = Space.load(target, min(threads, machine.cores), names, request.spaces)
    model, existing = chosen_model(request.cost_model), plan_from(request.existing, "existing")
    workload = load_workload(request.model, request.batch_size, request.input_shapes, request.weights)
    if not workload.layers:
        warn("the model has no float32 convolution of a fixed shape, so there is nothing to tune")
    if others := sum(space.algorithms_for(problem)[0] not in space.algorithms for _, problem in workload.layers):
        warn(f"{' or '.join(space.algorithms)} cannot take {others} of the {len(workload.layers)} layers: direct does")

    with ExitStack() as stack:
        store = stack.enter_context(Store(folders.default_database() if request.db is None else request.db))
        store.add_network(workload.label, workload.layers)
        stack.enter_context(threadpool_limits(1))  # the idle threads of NumPy's BLAS would spin beside a timing
        is_bounded = budget < math.inf
        bar = stack.enter_context(
            tqdm(
                total=budget if is_bounded else None,
                bar_format=_BAR if is_bounded else _ENDLESS_BAR,
                disable=not (request.progress and budget),
                mininterval=1,
                miniters=0,
            )
        )
        heed_interrupt = stack.enter_context(_interrupts_deferred())

        def progress(doing: str) -> None:
            heed_interrupt()
            bar.set_postfix_str(doing, refresh=False)
            bar.update(min(time.perf_counter() - started, budget) - bar.n)

        hardware = Hardware.of(machine, target, store.limits(machine))
        setting = Setting(space, hardware, model, OBJECTIVES[request.objective], seed)
        tuner = Tuner(workload, setting, store, existing, progress)
        if not budget:
            return tuner.predict()
        outcome = tuner.run(started + budget - _CLOSING_SECONDS, request.exhaustive)
        progress("done")
        if is_bounded:
            bar.total = bar.n
        return outcome


def _checked_budget(budget: float | None, exhaustive: bool) -> float:
    if budget is None:
        return math.inf if exhaustive else DEFAULT_BUDGET_SECONDS
    if isinstance(budget, bool) or not isinstance(budget, Real) or not 0 <= budget < math.inf:
        raise AutotuneError(f"the budget must be a number of seconds, 0 or more, not {budget!r}")
    if exhaustive and not budget:
        raise AutotuneError("an exhaustive search cannot have a budget of 0, which measures nothing: drop one of them")
    return budget


@contextmanager
def _interrupts_deferred() -> Iterator[Callable[[], None]]:
    """Ctrl-C waits for the function given here to be called. A second one does not wait.

    Raised just anywhere, it can land in an import, a finalizer or joblib, which swallow it or make it another error.
    """
    pending: list[bool] = []

    def note(*_: object) -> None:
        pending.append(True)
        if len(pending) > 1:
            raise KeyboardInterrupt

    def heed() -> None:
        if pending:
            raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    is_ours = is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if is_ours:
        signal.signal(signal.SIGINT, note)
    try:
        yield heed
        heed()
    finally:
        if is_ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)
