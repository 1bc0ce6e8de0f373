"""A plan's `precision` section: what its narrow layers need, and what was measured of their error."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

from autotune.core.precision import InputScales
from autotune.files.json_fields import LARGEST_NUMBER

_Number = Annotated[float, Meta(ge=-LARGEST_NUMBER, le=LARGEST_NUMBER)]
_NotNegative = Annotated[float, Meta(ge=0, le=LARGEST_NUMBER)]


@dataclass(frozen=True)
class Interval:
    """An estimate, and its 95% interval."""

    value: _Number
    low: _Number
    high: _Number


@dataclass(frozen=True)
class Accuracy:
    """Against float32, on samples that calibration did not see."""

    samples: Annotated[int, Meta(ge=0)]
    errors: Mapping[str, Interval]  # the relative RMS error of each output
    drop: Interval | None = None  # in the user's own measure
    score: _Number | None = None  # float32's mean in that measure

    @property
    def worst(self) -> Interval:
        return max(self.errors.values(), key=lambda error: error.value, default=Interval(0, 0, 0))


@dataclass(frozen=True)
class TradeOff:
    """One assignment of types that the search weighed. Its time is the sum of its layers' measured times."""

    time_ms: _NotNegative
    error: _NotNegative
    is_verified: bool = False  # if not, its error is predicted from its layers'


@dataclass(frozen=True, kw_only=True)
class Precision:
    max_error: _NotNegative | None = None
    max_drop: _NotNegative | None = None
    weights: str  # the digest of those that were calibrated
    accuracy: Accuracy | None = None  # None once the plan has been edited, as is the next
    speedup: Interval | None = None  # of the best narrow plan over the float32 plan, even if that was kept
    trade_offs: tuple[TradeOff, ...] = ()
    images: str | None = None  # how the samples were prepared, if they were images
    input_peaks: Mapping[str, _NotNegative] = field(default_factory=dict)  # the peak of each float input
    layers: Mapping[str, InputScales] = field(repr=False)  # by name, for all that may be narrowed
