"""Reading and writing a plan's JSON file (docs/reference/plan-format.md)."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import msgspec
from msgspec import structs

from autotune.core.dtypes import DTYPES, FLOAT32, DType
from autotune.core.kinds import ProblemShape, parse_shape
from autotune.core.machine import Machine
from autotune.core.rows import rounded
from autotune.errors import AutotuneError, NewerFormatError, printable
from autotune.files.access import StrPath, describe, write_atomically
from autotune.files.json_fields import (
    as_object,
    checked,
    checked_mapping,
    checked_version,
    dumps,
    parse_object,
    shown,
    unknown_fields,
)
from autotune.files.text import read_json_text
from autotune.plan import schema
from autotune.plan.precision import Precision
from autotune.plan.values import PlanContents, PlanLayer, ShapeRange, TunedSize
from autotune.system import limits

FORMAT_VERSION = 2
SIGNIFICANT_DIGITS = 4
_CONDITIONS = "core_type", "frequency_mhz", "power_mode"  # of the machine, saved only where there are any
_LONGEST_SHAPE = 300  # characters. No valid shape is this long, and an error quotes its text

_Values = Mapping[str, Any]


@limits.explaining_exhaustion("the plan")
def read_plan(path: StrPath) -> PlanContents:
    """Read one file, of this or any earlier format."""
    return parse_contents(read_json_text(path, "plan"), describe(path, "plan"))


def write_plan(plan: PlanContents, path: StrPath) -> None:
    """Replace whatever plan the file holds. `Plan.save` first sees to it that nothing is lost."""
    write_atomically(path, plan_bytes(plan, path), "plan")


def plan_bytes(plan: PlanContents, path: StrPath) -> bytes:
    """What the file at `path` is to hold. Raises if that would not load, since it may replace a good file."""
    place = f"{describe(path, 'plan')} was not saved"
    try:
        text = plan_text(plan)
    except RecursionError:
        raise AutotuneError(f"{place}: a key that was added to it is nested too deeply, so remove that") from None
    parse_contents(text, place)
    # A name from a file system can hold lone surrogates, which this turns into JSON's own escapes.
    return text.encode(errors="backslashreplace")


def plan_text(plan: PlanContents) -> str:
    """The plan as JSON of the latest format."""
    machine = {key: value for key, value in asdict(plan.machine).items() if value or key not in _CONDITIONS}
    document = {
        "format_version": FORMAT_VERSION,
        "model": plan.model,
        "digest": plan.digest,
        "objective": plan.objective,
        "threads": plan.threads,
        **_if_set(algorithms=plan.algorithms, max_latency_ms=plan.max_latency_ms, cpus=plan.cpus),
        **_if_set(partial=plan.partial or None),
        **plan.unknown,
        "machine": {**machine, **plan.machine_unknown},
        "sizes": [_size_document(size) for size in plan.sizes],
        "layers": [_layer_document(layer, has_size=bool(plan.sizes)) for layer in plan.layers],
        **_if_set(precision=msgspec.to_builtins(plan.precision)),
    }
    return dumps(document) + "\n"


def _size_document(size: TunedSize) -> dict[str, object]:
    ranges = {name: {"least": least, "greatest": greatest} for name, (least, greatest) in (size.ranges or {}).items()}
    return {
        "inputs": dict(size.inputs),
        **_if_set(ranges=ranges or None),
        "time_ms": _rounded(size.time_ms),
        "default_time_ms": _rounded(size.default_time_ms),
        "energy_mj": _rounded(size.energy_mj),
        "energy_source": size.energy_source,
        **_if_set(margin=_rounded(size.margin)),
        **_if_set(margin_low=_rounded(size.margin_low), margin_high=_rounded(size.margin_high)),
        **size.unknown,
    }


def _layer_document(layer: PlanLayer, has_size: bool) -> dict[str, object]:
    return {
        "name": layer.name,
        **_if_set(size=layer.size if has_size else None),
        "shape": str(layer.shape),
        **_if_set(dtype=None if layer.dtype == FLOAT32 else layer.dtype.name),
        "residual": layer.residual,
        "activation": layer.activation,
        **_if_set(numerics=None if layer.numerics == "any" else layer.numerics),
        "algorithm": layer.algorithm,
        "params": layer.config.params,
        "threads": layer.threads,
        "time_ms": _rounded(layer.time_ms),
        "time_source": layer.time_source,
        "energy_mj": _rounded(layer.energy_mj),
        "energy_source": layer.energy_source,
        **_if_set(runner_up=layer.runner_up, margin=_rounded(layer.margin)),
        **_if_set(group=layer.group, pinned=layer.pinned or None),
        **layer.unknown,
    }


def _if_set(**fields: object) -> dict[str, object]:
    return {key: value for key, value in fields.items() if value is not None}


def _rounded(figure: float | None) -> float | None:
    return rounded(figure, SIGNIFICANT_DIGITS)


def parse_contents(text: str, place: str) -> PlanContents:
    """Read the text of a plan's file. `place` starts each error."""
    document = parse_object(text, place)
    if document.get("format_version") is None:
        raise AutotuneError(f'{place} has no "format_version": check that it is a plan from tune-network')
    version = checked_version(document, FORMAT_VERSION, place)
    fields = checked(_in_format(version, document, schema.PLAN_KEYS_OF_FORMAT_2), schema.PlanFields, place)
    sizes = tuple(
        _read_size(_in_format(version, values, schema.SIZE_KEYS_OF_FORMAT_2), where)
        for values, where in _objects(fields.sizes or [], "size", limits.MAX_PLAN_SIZES, place)
    )
    layers = tuple(
        _read_layer(
            _in_format(version, values, schema.LAYER_KEYS_OF_FORMAT_2), where, 0 if version == 1 else len(sizes)
        )
        for values, where in _objects(fields.layers, "layer", limits.MAX_PLAN_LAYERS, place)
    )
    if version == 1:
        owners = _sizes_in_format_1([layer.name for layer in layers], len(sizes))
        layers = tuple(replace(layer, size=size) for layer, size in zip(layers, owners, strict=True))
    return PlanContents(
        machine=_read_machine(fields.machine, f"{place}, machine"),
        layers=layers,
        model=fields.model,
        objective=fields.objective or "time",
        threads=fields.threads or max((layer.threads for layer in layers), default=1),
        sizes=sizes,
        max_latency_ms=fields.max_latency_ms,
        cpus=fields.cpus or None,
        digest=fields.digest or None,
        algorithms=fields.algorithms or None,
        partial=version == 1 or fields.partial,
        precision=_read_precision(fields.precision, f"{place}, precision"),
        unknown=unknown_fields(document, schema.PlanFields),
        machine_unknown=unknown_fields(fields.machine, schema.MachineFields),
    )


def _in_format(version: int, values: _Values, keys_of_format_2: Collection[str]) -> _Values:
    """Leave out the keys that this version of the format does not define."""
    if version == 1:
        return {key: value for key, value in values.items() if key not in keys_of_format_2}
    return values


def _objects(listed: Sequence[object], noun: str, most: int, place: str) -> list[tuple[_Values, str]]:
    """Each object of a list, with its place for errors: its position from 1, and its name if it has one."""
    limits.check_count(len(listed), most, place, f"{noun}s", "split it")
    found: list[tuple[_Values, str]] = []
    for position, values in enumerate(listed, 1):
        name = values.get("name") if isinstance(values, dict) else None
        label = f" ({shown(name)})" if name and isinstance(name, str) else ""
        where = f"{place}, {noun} {position}{label}"
        found.append((as_object(values, where), where))
    return found


def _sizes_in_format_1(names: Sequence[str], sizes: int) -> list[int]:
    """Work out each layer's size. Format 1 lists the layers size after size.

    If an edit has left them uneven, a name's n-th use is at size n.
    """
    if sizes < 2:
        return [0] * len(names)
    if len(names) % sizes == 0:
        return [place * sizes // len(names) for place in range(len(names))]
    uses = Counter[str]()
    owners = []
    for name in names:
        owners.append(min(uses[name], sizes - 1))
        uses[name] += 1
    return owners


def _read_machine(values: object, place: str) -> Machine:
    fields = checked(as_object(values, place), schema.MachineFields, place)
    fields.features = tuple(sorted(fields.features))
    return Machine(**structs.asdict(fields))


def _read_precision(values: object, place: str) -> Precision | None:
    try:
        return None if values is None else msgspec.convert(values, Precision)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise AutotuneError(f"{place} is damaged ({printable(error)}): restore the file, or tune again") from None


def _read_size(values: _Values, place: str) -> TunedSize:
    fields = checked(values, schema.SizeFields, place)
    inputs = checked_mapping(fields.inputs, schema.InputShape, f"{place}, inputs")
    for name, shape in inputs.items():
        limits.check_shape(shape, f"{place}, inputs: {shown(name)}")
    ranges = {} if fields.ranges is None else _read_ranges(fields.ranges, inputs, f"{place}, ranges")
    converted: dict[str, Any] = {
        "inputs": inputs,
        "ranges": ranges or None,
        "unknown": unknown_fields(values, schema.SizeFields),
    }
    return TunedSize(**(structs.asdict(fields) | converted))


def _read_ranges(values: object, inputs: Mapping[str, tuple[int, ...]], place: str) -> dict[str, ShapeRange]:
    ranges = {}
    for name, bounds in as_object(values, place).items():
        where = f"{place}, {shown(name)}"
        if name not in inputs:
            raise AutotuneError(f'{where} is not one of the size\'s "inputs": correct the name, or remove it')
        fields = checked(as_object(bounds, where), schema.RangeFields, where)
        rank = len(inputs[name])
        if len(fields.least) != rank or len(fields.greatest) != rank:
            raise AutotuneError(f'{where}: "least" and "greatest" must each have {rank} numbers, as the input does')
        if any(least > greatest for least, greatest in zip(fields.least, fields.greatest, strict=True)):
            raise AutotuneError(f'{where}: "least" must not exceed "greatest" on any axis')
        ranges[name] = fields.least, fields.greatest
    return ranges


def _read_layer(values: _Values, place: str, sizes: int) -> PlanLayer:
    """Read one entry. It must say which size it belongs to if there are several `sizes`."""
    fields = checked(values, schema.LayerFields, place)
    params = {} if fields.params is None else checked_mapping(fields.params, schema.KnobValue, f"{place}, params")
    converted: dict[str, Any] = {
        "shape": _read_shape(fields.shape, place),
        "dtype": _read_dtype(fields.dtype, place),
        "params": params,
        "size": _read_size_index(fields.size, sizes, place),
        "unknown": unknown_fields(values, schema.LayerFields),
    }
    return PlanLayer(**(structs.asdict(fields) | converted))


def _read_size_index(index: int | None, sizes: int, place: str) -> int:
    if sizes < 2:
        return 0
    expected = f"a whole number from 0 to {sizes - 1}"
    if index is None:
        raise AutotuneError(f'{place}: "size" is missing: add it as {expected}')
    if index >= sizes:
        raise AutotuneError(f'{place}: "size" must be {expected}, not {index}')
    return index


def _read_shape(text: str, place: str) -> ProblemShape:
    try:
        return parse_shape(" ".join(text.split())[:_LONGEST_SHAPE])
    except AutotuneError as error:
        raise AutotuneError(f'{place}: "shape" is wrong: {error}') from None


def _read_dtype(name: str, place: str) -> DType:
    if name not in DTYPES:
        raise NewerFormatError(
            f'{place}: "dtype" is {shown(name)}, but this release knows {", ".join(DTYPES)}: '
            "correct it, or upgrade conv-autotune"
        )
    return DTYPES[name]
