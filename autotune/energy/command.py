"""Any command that prints watts, one reading to a line. One that exits after a reading is run again."""

import contextlib
import hashlib
import math
import os
import re
import statistics
import subprocess
import threading
import time
from collections import deque
from collections.abc import Sequence

from autotune.energy.meter import Meter, MeterError
from autotune.system.backends import SYSTEM
from autotune.system.backends.interface import Child

_READING = re.compile(
    r"(?<![\w.,:-])([-+]?[0-9]+(?:[.,][0-9]+)?(?:e[-+]?[0-9]+)?)(?![.,:-]?[0-9])\s*([mk]?w)?(?:atts?)?\b", re.IGNORECASE
)
_UNITS = {"": 1, "w": 1, "mw": 1e-3, "kw": 1e3}
_PATIENCE_S = 12  # for its first two readings
_OBSERVING_S = 0.3  # at least, to learn how often it prints
_PAUSE_S = 0.1  # before it is run again
_MOST_FAILURES = 3  # runs in a row that give no reading
_LONGEST_LINE = 4096


def watts_in(line: str) -> float | None:
    """Return the first number with a unit of power, or else the only number."""
    found = _READING.findall(line)
    found = [pair for pair in found if pair[1]][:1] or found
    return float(found[0][0].replace(",", ".")) * _UNITS[found[0][1].lower()] if len(found) == 1 else None


class CommandMeter(Meter):
    name = "command"

    def __init__(self, command: str, wanted: Sequence[str]) -> None:
        if wanted:
            raise MeterError("has no rails: leave out --rails")
        try:
            self._arguments = SYSTEM.split_command(command)
        except ValueError as error:
            raise MeterError(f"cannot be split into words ({error})") from None
        if not self._arguments:
            raise MeterError("needs something to run, as in 'command:read-watts --every 0.1'")
        # Its arguments tell one meter from another, but may hold a password.
        digest = hashlib.sha256(repr(self._arguments).encode()).hexdigest()[:6]
        self.rails = (f"{os.path.basename(self._arguments[0])}#{digest}",)
        self._readings: deque[tuple[float, float]] = deque(maxlen=100_000)
        self._failure = ""
        self._last_line = ""
        self._closing = threading.Event()
        self._lock = threading.Lock()
        self._child: Child | None = None
        self._started = math.inf
        self._reader = threading.Thread(target=self._read, name="autotune-meter", daemon=True)
        self._reader.start()
        try:
            period_s = self._observe()
        except BaseException:
            self.close()
            raise
        self.lag_s = 1.5 * period_s
        self.window_s = max(0.5, min(10 * period_s, max(1, 4 * period_s)))

    def start(self) -> None:
        self._started = time.perf_counter()

    def stop(self) -> float:
        with self._lock:
            watts = [value for moment, value in self._readings if moment >= self._started]
        if self._failure or not watts:
            raise MeterError(self._failure or "is frozen: it has stopped printing readings")
        return statistics.mean(watts)

    def close(self) -> None:
        with self._lock:
            self._closing.set()
            if self._child:
                self._child.kill()
        self._reader.join(5)

    def _observe(self) -> float:
        """Measure the time from one reading to the next."""
        start = time.perf_counter()
        while not self._failure and (waited := time.perf_counter() - start) < _PATIENCE_S:
            with self._lock:
                moments = [moment for moment, _ in self._readings]
            if len(moments) >= 2 and moments[-1] - moments[0] > _OBSERVING_S:
                return (moments[-1] - moments[0]) / (len(moments) - 1)
            time.sleep(0.02)
        said = f"its last line was {self._last_line!r}" if self._last_line else "does it flush its output?"
        raise MeterError(self._failure or f"printed no two readings in {waited:.0f} s ({said})")

    def _read(self) -> None:
        failures = 0
        while True:
            with contextlib.ExitStack() as stack:
                with self._lock:
                    if self._closing.is_set():
                        return
                    try:
                        child = SYSTEM.child(self._arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
                        self._child = stack.enter_context(child)
                    except (OSError, ValueError) as error:
                        self._failure = f"cannot run {self._arguments[0]!r} ({getattr(error, 'strerror', error)})"
                        return
                process = self._child.process
                readings = self._listen(process)
                process.wait()
                with self._lock:
                    self._child = None
            if process.returncode and readings == 1:  # the number was part of an error message
                readings = 0
                with self._lock:
                    self._readings.pop()
            failures = 0 if readings else failures + 1
            if failures >= _MOST_FAILURES:
                said = f", and its last line was {self._last_line!r}" if self._last_line else ""
                self._failure = f"ended with status {process.returncode} and no reading{said}"
                return
            self._closing.wait(_PAUSE_S)

    def _listen(self, process: subprocess.Popen[bytes]) -> int:
        assert process.stdout
        count = 0
        while line := process.stdout.readline(_LONGEST_LINE):
            text = line.decode(errors="replace").strip()
            self._last_line = text[:80] or self._last_line
            if (watts := watts_in(text)) is not None and math.isfinite(watts):
                count += 1
                with self._lock:
                    self._readings.append((time.perf_counter(), watts))
        return count
