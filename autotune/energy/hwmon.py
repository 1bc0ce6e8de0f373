"""The kernel's hardware monitors, and the INA3221 monitors of NVIDIA's Jetson boards."""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from autotune import sysfs
from autotune.energy.meter import Absent, Meter, MeterError, chosen
from autotune.energy.rails import Rail, RailMeter

# Chips that watch a graphics card, a battery, a drive or a port. They are used only if --rails names them.
_ELSEWHERE = re.compile(r"(amdgpu|radeon|nouveau|i915|xe$|bat|acad|adp|ac\d*$|nvme|ucsi|mlx|tcpm)", re.IGNORECASE)
_TOTAL = re.compile(r"total|socket|package|system|(^|_)[pv]?in$", re.IGNORECASE)
_PMBUS_VOLTAGE = re.compile("v(in|out|cap|mon)[0-9]*")
_JETSON_TOTALS = "POM_5V_IN", "VDD_IN"
_AGX_ORIN = "VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"  # its fourth rail is part of the last of these


def open_hwmon(wanted: Sequence[str]) -> Meter:
    """By default the first chip that may be watching the processor: its totals, or else all of its channels."""
    root, chips = sysfs.root() / "class/hwmon", dict[str, list[Rail]]()
    for folder in sorted(root.glob("hwmon*"), key=sysfs.natural):
        folder = folder if (folder / "name").exists() else folder / "device"
        chip = _unused(sysfs.text(folder / "name") or "hwmon", chips)
        if channels := _distinct(list(_channels(folder))):
            chips[chip] = [replace(rail, name=f"{chip}/{rail.name}") for rail in channels]
    rails = [rail for each in chips.values() for rail in each]
    names = [rail.name for rail in rails]
    if not rails:
        raise Absent(f"has no chip in {root} that reports energy or power")
    if wanted:
        return RailMeter("hwmon", rails, chosen(names, wanted))
    ours = next(([rail.name for rail in each] for chip, each in chips.items() if not _ELSEWHERE.match(chip)), None)
    if ours is None:
        raise Absent(f"has only chips that do not watch the processor. To use one, give --rails: {', '.join(names)}")
    return RailMeter("hwmon", rails, [name for name in ours if _TOTAL.search(name.partition("/")[2])] or ours)


def open_jetson(wanted: Sequence[str]) -> Meter:
    """By default the board's input rail, or on boards that have none, the rails that make up the whole."""
    root = sysfs.root() / "bus/i2c/drivers"
    rails = _distinct([rail for rail in _jetson_rails(root) if rail.name.upper() != "NC"])
    names = [rail.name for rail in rails]
    if not rails:
        raise Absent(f"has no INA3221 monitor in {root}")
    usual = [name for name in _JETSON_TOTALS if name in names][:1] or (_AGX_ORIN if {*_AGX_ORIN} <= {*names} else names)
    used = chosen(names, wanted or usual)
    if len(used) > 1 and (totals := [name for name in used if name in _JETSON_TOTALS]):
        raise MeterError(f"would count some rails twice, since {totals[0]} includes them: leave it out of --rails")
    return RailMeter("jetson", rails, used)


def _jetson_rails(root: Path) -> Iterator[Rail]:
    for label in sorted(root.glob("ina3221x/*/iio:device*/rail_name_*"), key=sysfs.natural):  # JetPack 4, in mW
        if (power := label.with_name(f"in_power{label.name.rpartition('_')[2]}_input")).exists():
            yield Rail(sysfs.text(label), (power,), 1e-3)
    for folder in sorted(root.glob("ina3221/*/hwmon/hwmon*"), key=sysfs.natural):
        yield from _products(folder, range(1, 4))  # later channels are shunt voltages and sums


def _channels(folder: Path) -> Iterator[Rail]:
    """Of the best kind that the chip has, as its other kinds would be the same rails again."""
    for kind, ending in ("energy", "input"), ("power", "input"), ("power", "average"):
        if files := sorted(filter(_is_enabled, folder.glob(f"{kind}[0-9]*_{ending}")), key=sysfs.natural):
            for path in files:
                channel = path.name.partition("_")[0]
                label, period_s = sysfs.text(folder / f"{channel}_label") or channel, _period_s(folder, channel)
                yield Rail(label, (path,), 1e-6, is_counter=kind == "energy", period_s=period_s)
            return
    yield from _products(folder, range(1, 4 if sysfs.text(folder / "name") == "ina3221" else 17))


def _products(folder: Path, channels: range) -> Iterator[Rail]:
    """Millivolts times milliamps."""
    currents = {sysfs.text(folder / f"curr{channel}_label"): channel for channel in channels}
    for channel in channels:
        label = sysfs.text(folder / f"in{channel}_label") or f"in{channel}"
        # PMBus counts voltages and currents apart, so only the labels tell that "vout1" goes with "iout1".
        is_pmbus = _PMBUS_VOLTAGE.fullmatch(label) and any(currents)
        current = currents.get(f"i{label[1:]}") if is_pmbus else channel
        files = folder / f"in{channel}_input", folder / f"curr{current}_input"
        if current and all(path.exists() and _is_enabled(path) for path in files) and label.upper() != "NC":
            yield Rail(label, files, 1e-6, period_s=_period_s(folder, f"power{channel}"))


def _is_enabled(path: Path) -> bool:
    """A disabled channel keeps its files, and reading them fails."""
    return sysfs.text(path.with_name(f"{path.name.partition('_')[0]}_enable")) != "0"


def _period_s(folder: Path, channel: str) -> float:
    stated = (sysfs.text(folder / name) for name in ("update_interval", f"{channel}_average_interval"))
    return min(10, max([0.1, *(int(text) / 1e3 for text in stated if text.isdecimal())]))


def _distinct(rails: Sequence[Rail]) -> list[Rail]:
    found: dict[str, Rail] = {}
    for rail in rails:
        name = _unused(rail.name or "rail", found)
        found[name] = replace(rail, name=name)
    return list(found.values())


def _unused(name: str, taken: Collection[str]) -> str:
    return next(each for n in itertools.count(1) if (each := name if n == 1 else f"{name}.{n}") not in taken)
