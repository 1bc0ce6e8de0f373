"""Finding and opening meters."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from autotune.energy.command import CommandMeter
from autotune.energy.function import FunctionMeter
from autotune.energy.gauge import Gauge
from autotune.energy.hwmon import open_hwmon, open_jetson
from autotune.energy.meter import Absent, Meter, MeterError
from autotune.energy.pmlib import PmlibMeter
from autotune.energy.rapl import open_rapl
from autotune.errors import AutotuneError, warn
from autotune.system.backends import SYSTEM

# In the order that they are tried. A Jetson's monitors show under hwmon too, but without the board's rules.
LOCAL: dict[str, Callable[[Sequence[str]], Meter]] = {"jetson": open_jetson, "rapl": open_rapl, "hwmon": open_hwmon}
_REMOTE: dict[str, Callable[[str, Sequence[str]], Meter]] = {"pmlib": PmlibMeter, "command": CommandMeter}
_MOST_SECONDS_UNASKED = 3
MeterLike: TypeAlias = str | Callable[[], float]
CHOICES = "auto, none, rapl, hwmon, jetson, pmlib:HOST[:PORT]/DEVICE or command:COMMAND"


def kind_of(choice: object) -> str:
    if callable(choice):
        return FunctionMeter.name
    kind = choice.partition(":")[0].strip().lower() if isinstance(choice, str) else None
    if kind not in ("auto", "none", *LOCAL, *_REMOTE) or (kind not in _REMOTE and ":" in str(choice)):
        raise AutotuneError(f"there is no meter {choice!r}: choose from {CHOICES}")
    return kind


def rail_names(rails: object) -> list[str]:
    given = [] if rails is None else rails.split(",") if isinstance(rails, str) else rails
    if not isinstance(given, list | tuple) or (rails is not None and not any(str(name).strip() for name in given)):
        raise AutotuneError(f"rails must be a list of names, such as package-0,dram, not {rails!r}")
    return [name for each in given if (name := str(each).strip())]


def open_meter(choice: MeterLike, rails: Sequence[str]) -> Meter:
    if callable(choice):
        if rails:
            raise MeterError("has no rails to choose from: add them up in the function")
        return FunctionMeter(choice)
    kind = kind_of(choice)
    if kind in LOCAL and not SYSTEM.has_sysfs:
        raise Absent(f"is read only on Linux: on {SYSTEM.name}, give --meter command:COMMAND, one that prints watts")
    return LOCAL[kind](rails) if kind in LOCAL else _REMOTE[kind](choice.partition(":")[2].strip(), rails)


@contextmanager
def gauge_for(choice: MeterLike, rails: Sequence[str]) -> Iterator[Gauge | None]:
    """Open the chosen meter, which must work. With "auto", open the first local one that does, if any."""
    kind = kind_of(choice)
    gauge = None
    faults: list[str] = []
    options: dict[str, Sequence[MeterLike]] = {"auto": list(LOCAL), "none": []}
    for option in options.get(kind, [choice]):
        try:
            gauge = Gauge(open_meter(option, rails))
            if kind == "auto" and not rails and gauge.seconds > _MOST_SECONDS_UNASKED:
                seconds = gauge.seconds
                gauge = None
                raise MeterError(f"takes {seconds:.0f} s a reading: give --meter {option} to use it all the same")
            break
        except MeterError as error:
            if kind != "auto" or not isinstance(error, Absent):
                faults.append(f"the {kind_of(option)} meter {error}")
    if gauge is None and (rails or kind not in ("auto", "none")):
        raise AutotuneError("; ".join(faults) or "--rails needs a meter, and there is none: see 'autotune machine'")
    if faults and not rails:
        instead = gauge.source if gauge else "none"
        outcome = f"The {instead} meter is used" if gauge else "Energy is estimated"
        warn(f"{faults[0]}. {outcome} instead, as it is without this note under --meter {instead}")
    try:
        yield gauge
    finally:
        if gauge:
            gauge.close()
