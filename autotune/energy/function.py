"""A meter that is a Python function of the user's, which returns the watts at this moment."""

import statistics
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Event

from autotune.energy.meter import Meter, MeterError

_PAUSE_S = 0.02  # between calls


class FunctionMeter(Meter):
    """It calls the function from a thread of its own, and only while it takes a reading."""

    name = "function"
    lag_s = 0.1
    window_s = 0.2

    def __init__(self, watts: Callable[[], float]) -> None:
        self._watts = watts
        # Stored readings compare only with those of the same rails, so different functions need different ones.
        self.rails = (getattr(watts, "__qualname__", type(watts).__qualname__),)
        self._stopping = Event()
        self._running: tuple[ThreadPoolExecutor, Future[float]] | None = None
        self._read()

    def start(self) -> None:
        self._stopping.clear()
        thread = ThreadPoolExecutor(1)
        self._running = thread, thread.submit(self._mean)

    def stop(self) -> float:
        assert self._running
        thread, mean = self._running
        self._stopping.set()
        thread.shutdown()
        return mean.result()

    def _mean(self) -> float:
        readings = [self._read()]
        while not self._stopping.wait(_PAUSE_S):
            readings.append(self._read())
        return statistics.fmean(readings)

    def _read(self) -> float:
        try:
            return float(self._watts())
        except Exception as error:  # it is the user's code, and may raise anything
            raise MeterError(f"gave no watts ({type(error).__name__}: {error})") from error
