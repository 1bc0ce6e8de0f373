"""The objects in a plan's file, with each field's type and range (docs/reference/plan-format.md)."""

from typing import Annotated

from msgspec import Meta, Struct

from autotune.core.problem import MAX_THREADS, Activation, Numerics
from autotune.files.json_fields import (
    LARGEST_INTEGER,
    LARGEST_NUMBER,
    Count,
    Flag,
    Names,
    Nested,
    NestedList,
    Positive,
    Text,
)
from autotune.plan.values import TimeSource

_LAST_CPU = 2**16

Figure = Annotated[float, Meta(ge=0, le=LARGEST_NUMBER, description="a finite number of at least 0")]
# Within the noise, the loser can be the one that measured cheaper.
Gap = Annotated[float, Meta(ge=-1, le=LARGEST_NUMBER, description="a finite number of at least -1")]
Threads = Annotated[int, Meta(ge=1, le=MAX_THREADS, description=f"a whole number from 1 to {MAX_THREADS}")]
Cpus = Annotated[
    tuple[Annotated[int, Meta(ge=0, le=_LAST_CPU)], ...], Meta(description="a list of processors' numbers")
]
InputShape = Annotated[tuple[Count, ...], Meta(description="a list of whole numbers of at least 0")]
KnobValue = Annotated[
    Annotated[int, Meta(ge=-LARGEST_INTEGER, le=LARGEST_INTEGER)] | str, Meta(description="a whole number or text")
]

# The keys that format 2 added. In a file of format 1 they are a user's own, and mean nothing.
PLAN_KEYS_OF_FORMAT_2 = "digest", "algorithms", "partial", "precision"
SIZE_KEYS_OF_FORMAT_2 = ("ranges",)
LAYER_KEYS_OF_FORMAT_2 = "size", "dtype", "numerics"


class PlanFields(Struct):
    format_version: Positive
    layers: NestedList
    machine: Nested
    model: Text = ""
    digest: Text = ""
    objective: Text = ""
    threads: Threads | None = None
    algorithms: Names = ()
    partial: Flag = False
    max_latency_ms: Figure | None = None
    cpus: Cpus = ()
    sizes: NestedList | None = None
    precision: Nested = None


class MachineFields(Struct):
    cpu: Text
    microarchitecture: Text
    isa: Text
    features: Names
    l1_kb: Count
    l2_kb: Count
    l3_kb: Count
    cores: Positive
    core_type: Text = ""
    frequency_mhz: Count = 0
    power_mode: Text = ""


class SizeFields(Struct):
    inputs: Nested
    ranges: Nested = None
    time_ms: Figure | None = None
    default_time_ms: Figure | None = None
    energy_mj: Figure | None = None
    energy_source: Text | None = None
    margin: Gap | None = None
    margin_low: Gap | None = None
    margin_high: Gap | None = None


class RangeFields(Struct):
    least: InputShape
    greatest: InputShape


class LayerFields(Struct):
    name: Text
    shape: Text
    algorithm: Text
    threads: Threads
    size: Count | None = None
    residual: Flag = False
    activation: Annotated[Activation, Meta(description='"clamp" or "transcendental"')] = "clamp"
    dtype: Text = "float32"
    numerics: Annotated[Numerics, Meta(description='"any", "long_sums" or "local"')] = "any"
    params: Nested = None
    time_ms: Figure | None = None
    time_source: Annotated[TimeSource, Meta(description='"measured" or "predicted"')] | None = None
    energy_mj: Figure | None = None
    energy_source: Text | None = None
    runner_up: Text | None = None
    margin: Gap | None = None
    group: Count | None = None
    pinned: Flag = False
