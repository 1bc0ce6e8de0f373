"""Scales for a layer's input, from the values that samples give it."""

import numpy as np

from autotune.core.arrays import Array, Floats
from autotune.core.precision import LARGEST_SCALE, LARGEST_WORD, InputScales
from autotune.errors import AutotuneError
from autotune.graph.ops import Conv
from autotune.graph.values import Constant
from autotune.kernels.expression import LARGEST_BYTE

_WORD_HEADROOM = 4  # for values beyond those of the samples, and for Winograd's sums of them
# Each channel is given room as if it had at least one of these shares of the greatest influence: the least for which
# the ranges from either half of the samples hold the other half, give or take a factor.
_LEAST_INFLUENCES = 1 / 256, 1 / 64, 1 / 16, 1 / 4, 1
_MOST_OVERSHOOT = 1.5
_FEW_CHANNELS = 4  # as of an image. They share one scale, which is quicker to apply
_BINS = 2048
_CLIPS = np.geomspace(1 / 256, 1, 97)  # the shares of its range at which a tensor may saturate


class InputStatistics:
    """Of one layer's input: each channel's peak and mean, and up to `kept_values` of each call's, at random."""

    def __init__(self, layer: Conv, kept_values: int, random: np.random.Generator) -> None:
        channels = layer.shape.in_channels
        self._layer = layer
        self._random = random
        self._kept_pixels = max(1, kept_values // channels)
        self._peaks = np.zeros((2, channels))  # of the even calls, and of the odd ones
        self._sums = np.zeros(channels)
        self._is_signed = False
        self._calls = 0
        self._pixels = 0
        self._kept: list[Floats] = []

    @property
    def is_empty(self) -> bool:
        return not self._pixels

    def add(self, values: Array) -> None:
        pixels = values.reshape(-1, len(self._sums))
        least, peaks = pixels.min(axis=0), self._peaks[self._calls % 2]
        peaks[:] = np.maximum(peaks, np.maximum(pixels.max(axis=0), -least))
        self._is_signed |= bool((least < 0).any())
        self._calls += 1
        self._sums += np.ones(len(pixels), np.float32) @ pixels
        self._pixels += len(pixels)
        # A layer in a loop is called many times for each feed, and keeps ever fewer of each call's.
        count = min(len(pixels), self._kept_pixels >> (len(self._kept) // 256))
        if count:
            self._kept.append(pixels[self._random.choice(len(pixels), count, replace=False)])

    def calibration(self) -> InputScales:
        if not np.isfinite(self._sums + self._peaks).all():
            raise AutotuneError(
                f"the samples give layer {self._layer.name!r} an input with NaN or infinity, which no integer can "
                "hold: check how they were prepared"
            )
        peak_weights, weight_norms = _weights_by_input(self._layer)
        ranges = self._ranges(peak_weights)
        low, high = _clips(np.concatenate(self._kept) / ranges.astype(np.float32), (ranges * weight_norms) ** 2)
        zero_point = 0
        if self._is_signed:
            zero_point = int(np.clip(round(LARGEST_BYTE * low / (low + high)), 1, LARGEST_BYTE))
        return InputScales(
            zero_point,
            int8_scales=_numbers(np.maximum(ranges * (low + high) / LARGEST_BYTE, 1 / LARGEST_SCALE)),
            int16_scales=_numbers(np.maximum(ranges * _WORD_HEADROOM / LARGEST_WORD, 1 / LARGEST_SCALE)),
            means=_numbers(self._sums / self._pixels),
        )

    def _ranges(self, peak_weights: Array) -> Array:
        """The size of value that each channel must hold."""
        peaks = self._peaks.max(axis=0)
        if len(peaks) <= _FEW_CHANNELS or not (peaks * peak_weights).any():
            return np.full(len(peaks), peaks.max() or 1)
        if self._layer.shape.group_inputs == 1:  # no two channels share a filter
            return np.asarray(np.maximum(peaks, np.median(peaks[peaks > 0])))
        for least in _LEAST_INFLUENCES:
            halves = zip(self._peaks, self._peaks[::-1], strict=True)
            if all(
                (other <= _MOST_OVERSHOOT * _balanced(own, peak_weights, least, peaks.max())).all()
                for own, other in halves
            ):
                break
        return _balanced(peaks, peak_weights, least, peaks.max())


def _balanced(peaks: Array, peak_weights: Array, least_influence: float, most: float) -> Array:
    """Ranges for channels that filters sum together. A channel's influence is its peak times its largest weight.

    Its scale goes into the weights that read it. So a tight range spares its values, but leaves its weights small
    beside other channels', and coarsely rounded. The square root divides that loss between the two.
    """
    influence = peaks * peak_weights
    shared = np.sqrt(np.maximum(influence, least_influence * influence.max()) * influence.max())
    return np.asarray(np.minimum(shared / np.maximum(peak_weights, 1 / LARGEST_SCALE), most))


def _weights_by_input(layer: Conv) -> tuple[Array, Array]:
    """For each input channel: its largest weight as a share of that filter's largest, and its weights' norm."""
    shape = layer.shape
    assert isinstance(layer.weights, Constant)
    sizes = np.abs(layer.weights.load().reshape(shape.groups, shape.group_outputs, shape.group_inputs, shape.taps))
    norms = np.sqrt(np.einsum("goit,goit->gi", sizes, sizes))
    peaks = sizes.max(axis=3)
    shares = peaks / np.maximum(peaks.max(axis=2, keepdims=True), 1 / LARGEST_SCALE)
    return shares.max(axis=1).ravel().astype(np.float64), norms.ravel().astype(np.float64)


def _clips(values: Array, importance: Array) -> tuple[float, float]:
    """How far below and above zero bytes should reach, for the least squared error in the layer's output.

    `values` are `[pixel][channel]`, from -1 to 1. A short reach saturates some, and a long one rounds all but zeros.
    """
    weights = np.broadcast_to(importance / (importance.max() or 1), values.shape)
    bins = np.minimum((np.abs(values) * _BINS).astype(np.int32), _BINS - 1)
    excess = np.maximum((np.arange(_BINS) + 0.5) / _BINS - _CLIPS[:, None], 0) ** 2
    below, above = (np.bincount(bins[side], weights[side], _BINS) for side in (values < 0, values > 0))
    if not below.any() and not above.any():
        return 0, 1
    lows, low_errors = (_CLIPS, excess @ below) if below.any() else (np.zeros(1), np.zeros(1))
    rounding = (below.sum() + above.sum()) * ((lows[:, None] + _CLIPS) / LARGEST_BYTE) ** 2 / 12
    errors = low_errors[:, None] + excess @ above + rounding
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    return float(lows[low]), float(_CLIPS[high])


def _numbers(values: Array) -> tuple[float, ...]:
    """With the digits that a plan keeps, so that what is tested is what is saved."""
    return tuple(float(f"{value:.4g}") for value in values.clip(-LARGEST_SCALE, LARGEST_SCALE).tolist())
