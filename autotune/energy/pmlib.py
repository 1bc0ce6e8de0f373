"""A client of PMLib's power server. Numbers on the wire are native int32, and a string is its length and its bytes."""

import contextlib
import math
import re
import socket
import statistics
import struct
import time
from collections.abc import Iterator, Sequence
from typing import Any

from autotune.energy.meter import Meter, MeterError

_CREATE, _START, _STOP, _GET, _FINALIZE = 0, 1, 3, 4, 5
_PORT, _LINES = 6526, 128
_TIMEOUT_S = 5
_MOST_VALUES = 1 << 24
_ADDRESS = re.compile(r"(?://)?(?:\[(?P<v6>[^\]]+)\]|(?P<host>[^:/]+))(?::(?P<port>[0-9]{1,5}))?/(?P<device>.+)")


class PmlibMeter(Meter):
    """One counter on one connection, made anew after any failure."""

    name = "pmlib"

    def __init__(self, address: str, wanted: Sequence[str]) -> None:
        match = _ADDRESS.fullmatch(address)
        if not match or not 0 < int(match["port"] or _PORT) < 65536:
            raise MeterError(f"needs an address such as pmlib:HOST/DEVICE or pmlib:HOST:PORT/DEVICE, not {address!r}")
        if not all(re.fullmatch("[0-9]{1,3}", line) and int(line) < _LINES for line in wanted):
            raise MeterError(f"has lines that go by their numbers, from 0, not {','.join(wanted)!r}")
        self._server, self._device = (match["v6"] or match["host"], int(match["port"] or _PORT)), match["device"]
        self._lines = sorted(set(map(int, wanted)))
        self._socket: socket.socket | None = None
        try:
            period_s, lines = self._observe()
            if self._lines and lines != len(self._lines):
                raise MeterError(f"has only {lines} of the lines {','.join(wanted)} on {self._device!r}")
        except BaseException:
            self.close()
            raise
        self.rails = tuple(f"{self._server[0]}/{self._device}/{line}" for line in self._lines or range(lines))
        # The server passes its samples on a period late.
        self.lag_s, self.window_s = 2.5 * period_s, max(0.2, min(10 * period_s, max(1, 5 * period_s)))

    def start(self) -> None:
        with self._talking():
            if self._socket is None:
                self._socket = socket.create_connection(self._server, _TIMEOUT_S)
                mask = sum(1 << line for line in self._lines or range(_LINES)).to_bytes(_LINES // 8, "little")
                # At the device's highest rate, and with each line apart.
                request = _string(self._device.encode(errors="replace")) + struct.pack("=ii", 0, 0) + _string(mask)
                self._ask(_CREATE, f"to make a counter for {self._device!r}: check the device's name", request)
            self._ask(_START, "to start its counter")

    def stop(self) -> float:
        watts, samples, _ = self._collect()
        if not samples:
            raise MeterError("is frozen: the server took no sample")
        return watts

    def close(self) -> None:
        if self._socket:
            with contextlib.suppress(MeterError), self._talking():
                self._ask(_FINALIZE, "to end its counter")
        self._hang_up()

    def _observe(self) -> tuple[float, int]:
        """The time from one sample to the next, which the samples do not carry, and the number of lines."""
        for seconds in 0.5, 3:
            self.start()
            time.sleep(seconds)
            _, samples, lines = self._collect()
            if samples >= 2:
                return seconds / samples, lines
        raise MeterError("is frozen: the server took no samples in 3 s")

    def _collect(self) -> tuple[float, int, int]:
        """The mean of the lines' sum, and the numbers of samples and of lines."""
        with self._talking():
            self._ask(_STOP, "to stop its counter")
            self._ask(_GET, "to give its samples", expects_status=False)
            [count] = self._receive("i", 1)
            offsets, lines = self._receive("i", 2) if count >= 0 else (-1, -1)
            if not (0 <= count <= _MOST_VALUES and 0 < offsets <= _MOST_VALUES and 0 <= lines <= _LINES):
                raise MeterError("gave an answer that is not PMLib's")
            samples, values = self._receive("i", offsets)[-1], self._receive("d", count)
        if not count:
            return 0, 0, lines
        if samples <= 0 or count % samples or not all(map(math.isfinite, values)):
            raise MeterError("gave samples that are incomplete or are no numbers")
        return sum(statistics.mean(values[at : at + samples]) for at in range(0, count, samples)), samples, lines

    def _ask(self, operation: int, refused: str, data: bytes = b"", expects_status: bool = True) -> None:
        assert self._socket
        self._socket.sendall(struct.pack("=i", operation) + data)
        if expects_status and self._receive("i", 1)[0] < 0:
            raise MeterError(f"refused {refused}")

    def _receive(self, kind: str, count: int) -> tuple[Any, ...]:
        assert self._socket
        layout, data = struct.Struct(f"={count}{kind}"), bytearray()
        while len(data) < layout.size:
            if not (part := self._socket.recv(layout.size - len(data))):
                raise ConnectionError("the connection was closed")
            data += part
        return layout.unpack(data)

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            self._hang_up()
            cause, (host, port) = getattr(error, "strerror", None) or error, self._server
            raise MeterError(f"cannot be reached at {host}:{port} ({cause}): check that its server runs") from None
        except BaseException:  # an answer may be half read
            self._hang_up()
            raise

    def _hang_up(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None


def _string(data: bytes) -> bytes:
    return struct.pack("=i", len(data)) + data
