"""What surrounds any long measuring: a progress bar, quiet libraries, and a safe way out on Ctrl-C."""

import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from numbers import Real

from threadpoolctl import threadpool_limits
from tqdm import tqdm

from autotune.errors import AutotuneError

_BAR = "{desc} {percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s{postfix}"
_ENDLESS_BAR = "{desc} {n:.0f} s{postfix}"
_SECONDS_A_LINE = 10
_LINES_AS_TIME_DOUBLES = 10

_Display = Callable[[float, str], None]  # given the seconds so far, and what is going on


def checked_budget(budget: object) -> float:
    if isinstance(budget, bool) or not isinstance(budget, Real) or not 0 <= float(budget) < math.inf:
        raise AutotuneError(f"the budget must be a number of seconds, 0 or more, not {budget!r}")
    return float(budget)


@contextmanager
def running(started: float, budget: float, shows_bar: bool, label: str = "tuning") -> Iterator[Callable[[str], None]]:
    """Yield a function to call now and then with what is going on. Ctrl-C is raised from there."""
    is_shown = shows_bar and bool(budget)
    display = _bar if is_shown and sys.stderr.isatty() else _lines
    with (
        threadpool_limits(1),  # the idle threads of NumPy's BLAS would spin beside a timing
        display(label, budget) if is_shown else nullcontext(lambda *_: None) as show,
        _interrupts_deferred() as heed_interrupt,
    ):

        def progress(doing: str) -> None:
            heed_interrupt()
            show(min(time.perf_counter() - started, budget), doing)

        yield progress


@contextmanager
def _bar(label: str, budget: float) -> Iterator[_Display]:
    total = budget if budget < math.inf else None
    layout = _BAR if total else _ENDLESS_BAR
    with tqdm(desc=label, total=total, bar_format=layout, mininterval=1, miniters=0, leave=False) as bar:

        def show(seconds: float, doing: str) -> None:
            bar.set_postfix_str(doing, refresh=False)
            bar.update(seconds - bar.n)

        yield show


@contextmanager
def _lines(label: str, budget: float) -> Iterator[_Display]:
    """For a log, which a bar would litter: a whole line now and then."""
    due = 0.0

    def show(seconds: float, doing: str) -> None:
        nonlocal due
        if seconds >= due:
            due = seconds + max(_SECONDS_A_LINE, seconds / _LINES_AS_TIME_DOUBLES)
            limit = f" of {budget:.0f}" if budget < math.inf else ""
            print(f"{label}, {seconds:.0f}{limit} s: {doing}", file=sys.stderr, flush=True)

    yield show


@contextmanager
def _interrupts_deferred() -> Iterator[Callable[[], None]]:
    """Ctrl-C waits for the function given here to be called. A second one does not wait.

    Raised just anywhere, it can land in an import, a finalizer or a fork, which swallow it or make it another error.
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
