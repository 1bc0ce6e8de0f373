"""The shared values as rows of the private tables, and back."""

import json
import math
import operator
import re
import sqlite3
from dataclasses import asdict, fields
from functools import lru_cache
from typing import Any, get_args, get_type_hints

from autotune.core.machine import Machine, PeakRates
from autotune.core.problem import MAX_THREADS, Activation, Config, SizedProblem
from autotune.core.trial import Trial
from autotune.errors import AutotuneError
from autotune.store.sweeps import SweepPoint, SweepResult
from autotune.store.tunings import TuningRecord

Columns = dict[str, object]

_FIGURES = ("time_ms", "spread", "reference_ms", "reference_usual_ms", "energy_mj", "idle_watts", "window_s")
_STATUSES = get_args(get_type_hints(Trial)["status"])
_SWEEP = get_type_hints(SweepPoint) | get_type_hints(SweepResult)
_TUNING = get_type_hints(TuningRecord)
_MOMENT = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z", re.ASCII)


def machine_columns(machine: Machine) -> Columns:
    return {**asdict(machine), "fingerprint": machine.fingerprint, "features": json.dumps(machine.features)}


def problem_columns(problem: SizedProblem) -> Columns:
    return {
        "shape": problem.shape_text,
        "residual": bool(problem.residual),
        "activation": problem.activation,
        "chain_length": len(problem.chain),
        "flops": problem.flops,
        "kind": problem.kind,
        "dtype": problem.dtype.name,
        **problem.shape.columns,
    }


def trial_columns(trial: Trial) -> Columns:
    # Numbers are converted because SQLite would take NumPy's for blobs.
    return {
        "algorithm": trial.config.algorithm,
        "params": json.dumps(trial.config.params, sort_keys=True, default=operator.index),
        "threads": int(trial.config.threads),
        "generator": int(trial.generator),
        "status": trial.status,
        "detail": trial.detail,
        "samples": int(trial.samples),
        "energy_source": trial.energy_source,
        "rails": trial.rails,
        "is_judged": True,
        **{name: None if (figure := getattr(trial, name)) is None else float(figure) for name in _FIGURES},
    }


def parse(row: sqlite3.Row) -> tuple[Machine, Trial] | None:
    """A trial joined to its machine and problem, or None if another program has left something else there."""
    try:
        return _machine(row), _trial(row, _problem(_typed(row["shape"], str), row["residual"], row["activation"]))
    except (AutotuneError, ValueError, RecursionError):
        return None


def parse_machine(row: sqlite3.Row) -> Machine | None:
    """None also if the row is not the machine that its fingerprint names."""
    try:
        machine = _machine(row)
    except (ValueError, RecursionError):
        return None
    return machine if machine.fingerprint == row["fingerprint"] else None


def parse_limits(row: sqlite3.Row) -> tuple[Machine, PeakRates] | None:
    """Of a machine's row, if they were ever measured."""
    try:
        figures = [_typed(row[field.name], float) for field in fields(PeakRates)]
        return (_machine(row), PeakRates(*figures)) if all(1e-3 < figure < 1e6 for figure in figures) else None
    except (ValueError, RecursionError):
        return None


def parse_problem(row: sqlite3.Row) -> SizedProblem | None:
    try:
        return _problem(_typed(row["shape"], str), row["residual"], row["activation"])
    except (AutotuneError, ValueError):
        return None


def checked_trial(row: sqlite3.Row, problem: SizedProblem) -> Columns | None:
    """Another file's row as it should go into ours, without its links. None if the tuner would not write it."""
    try:
        trial = _trial(row, problem)
        if trial.samples < 0 or (trial.energy_mj is not None and not trial.energy_source):
            return None
        return trial_columns(trial) | _identity(row) | {"is_judged": dict(row).get("is_judged") == 1}
    except (ValueError, RecursionError):
        return None


def is_valid_layer(row: sqlite3.Row) -> bool:
    return [type(row[name]) for name in ("network", "position", "name")] == [str, int, str] and row["position"] > 0


def checked_sweep(row: sqlite3.Row) -> Columns | None:
    try:
        _typed(json.loads(_typed(row["inputs"], str)), dict)
        is_whole = all(row[name] for name in ("batch", "threads", "time_ms", "watts", "energy_source"))
        return _checked_columns(row, _SWEEP) if is_whole else None
    except (ValueError, RecursionError):
        return None


def checked_tuning(row: sqlite3.Row) -> Columns | None:
    try:
        return _checked_columns(row, _TUNING)
    except ValueError:
        return None


def _checked_columns(row: sqlite3.Row, hints: dict[str, Any]) -> Columns:
    given = dict(row)  # an earlier format lacks some columns
    columns = {name: _typed(given.get(name), *(get_args(hint) or [hint])) for name, hint in hints.items()}
    if not all(0 <= value < math.inf for value in columns.values() if isinstance(value, int | float)):
        raise ValueError("a figure is out of range")
    return columns | _identity(row)


def _identity(row: sqlite3.Row) -> Columns:
    if not _typed(row["uid"], str) or not _MOMENT.fullmatch(_typed(row["measured_at"], str)):
        raise ValueError("the uid or the date is not valid")
    return {"uid": row["uid"], "measured_at": row["measured_at"]}


def _machine(row: sqlite3.Row) -> Machine:
    return Machine(
        cpu=_typed(row["cpu"], str),
        microarchitecture=_typed(row["microarchitecture"], str),
        isa=_typed(row["isa"], str),
        features=_features(_typed(row["features"], str)),
        **{name: _typed(row[name], int) for name in ("l1_kb", "l2_kb", "l3_kb", "cores", "frequency_mhz")},
        **{name: _typed(row[name], str) for name in ("core_type", "power_mode")},
    )


def _trial(row: sqlite3.Row, problem: SizedProblem) -> Trial:
    figures = {name: _typed(row[name], float, type(None)) for name in _FIGURES}
    if not all(figure is None or 0 <= figure < math.inf for figure in figures.values()):
        raise ValueError("a figure is out of range")
    if row["status"] not in _STATUSES or (row["status"] == "ok" and not row["time_ms"]):
        raise ValueError("the status is unknown, or needs a time")
    if not 1 <= _typed(row["threads"], int) <= MAX_THREADS:
        raise ValueError("the thread count is out of range")
    return Trial(
        problem=problem,
        config=Config(_typed(row["algorithm"], str), _knobs(_typed(row["params"], str)), row["threads"]),
        generator=_typed(row["generator"], int),
        status=row["status"],
        detail=_typed(row["detail"], str),
        samples=_typed(row["samples"], int),
        energy_source=_typed(row["energy_source"], str, type(None)),
        rails=_typed(row["rails"], str, type(None)),
        **figures,
    )


# Thousands of rows share each of the values below, and parsing them is most of the time that a load takes.
@lru_cache(maxsize=64)
def _features(text: str) -> tuple[str, ...]:
    return tuple(_typed(feature, str) for feature in _typed(json.loads(text), list))


@lru_cache(maxsize=4096)
def _knobs(text: str) -> tuple[tuple[str, int | str], ...]:
    return tuple(sorted((name, _typed(value, int, str)) for name, value in _typed(json.loads(text), dict).items()))


@lru_cache(maxsize=4096)
def _problem(shape: str, residual: int, activation: Activation) -> SizedProblem:
    if residual not in (0, 1) or activation not in get_args(Activation):
        raise ValueError("the residual or the activation is unknown")
    problem = SizedProblem.parse(shape, bool(residual), activation)
    if problem.flops >= 2**63:
        raise ValueError("the operations are too many to store")
    return problem


def _typed(value: object, *types: type) -> Any:
    if type(value) not in types:
        raise ValueError("a value has the wrong type")
    return value
