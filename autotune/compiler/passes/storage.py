"""Choosing the tensors that are held in a narrow type, so that narrowed layers read them as they lie.

A tensor is narrow if such layers want all its channels so, and all that write or read it can convert on the way. The
wish passes back through copies and max pools, so a layer writes straight into a concatenation in its final form.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from autotune.compiler.encodings import Encoding
from autotune.compiler.passes.patterns import Neighbours
from autotune.core.extents import are_known_equal, is_fixed
from autotune.core.precision import Narrowing
from autotune.graph.ops import Conv, Map, Op, Pool
from autotune.graph.values import Ref, Tensor
from autotune.kernels.conv import rowwise
from autotune.kernels.expression import X

_CHANNELS = 3  # the axis of a tensor, and of a convolution's operands
_TESTS = "equal", "less", "less_equal", "select", "if_above", "is_nan"


class Channels(NamedTuple):
    """Where a Ref has its tensor's channels."""

    axis: int | None  # None if it has just one of them
    span: slice


def channels_of(ref: Ref) -> Channels | None:
    """None unless they lie in order along one of its axes."""
    course = ref.course
    if course is None or not is_fixed(ref.tensor.shape[_CHANNELS], first := course.origin[_CHANNELS]):
        return None
    steps = {axis: step for axis, (along, step) in enumerate(course.moves) if along == _CHANNELS and step != 0}
    if not steps:
        return Channels(None, slice(first, first + 1))
    axis = min(steps)
    return Channels(axis, slice(first, first + ref.shape[axis])) if steps == {axis: 1} else None


def _has_channels_last(ref: Ref) -> bool:
    channels = channels_of(ref)
    return channels is not None and channels.axis == (None if ref.shape[_CHANNELS] == 1 else _CHANNELS)


def _needs_exact_values(op: Map) -> bool:
    """A mask or a count that is stored narrow would come back as 0.9999, or so."""
    return not op.target.is_float32 or any(node.op in _TESTS for node in op.expr.nodes())


def _has_every_pixel(ref: Ref, channels: Channels) -> bool:
    count = channels.span.stop - channels.span.start
    return are_known_equal(ref.size * ref.tensor.shape[_CHANNELS], ref.tensor.size * count)


class NarrowTensors:
    """`encodings` has each narrow tensor's. `layers` are those that will multiply integers."""

    def __init__(self, ops: Sequence[Op], layers: Mapping[Conv, Narrowing]) -> None:
        self.encodings: dict[Tensor, Encoding] = {}
        self._layers = layers
        self._near = Neighbours(ops)
        self._partly_seen: set[Tensor] = set()  # their encodings were calibrated on only some of their values
        for tensor in dict.fromkeys(ref.tensor for op in reversed(ops) for ref in op.targets):
            if self._may_be_narrow(tensor) and (encoding := self._wanted(tensor)):
                self.encodings[tensor] = encoding

    def of(self, ref: Ref) -> Encoding | None:
        """For the Ref's own channels, if it is narrow."""
        encoding = self.encodings.get(ref.tensor)
        channels = encoding and channels_of(ref)
        return encoding[channels.span] if encoding and channels else None

    def of_image(self, ref: Ref) -> Encoding | None:
        """The same, if a convolution can read it."""
        return self.of(ref) if _has_channels_last(ref) else None

    def is_plain_copy(self, op: Op) -> bool:
        """Whether it copies channels to channels."""
        if not isinstance(op, Map) or op.expr != X:
            return False
        source, target = channels_of(op.sources[0]), channels_of(op.target)
        return source is not None and target is not None and source.axis == target.axis

    def is_all_of_tensor(self, op: Pool) -> bool:
        return self._near.writers(op.target.tensor) == [op] and op.target == op.target.tensor.whole

    def _may_be_narrow(self, tensor: Tensor) -> bool:
        ops = *self._near.writers(tensor), *self._near.readers(tensor)
        return tensor.whole.is_float32 and all(self._converts(op, tensor) for op in ops)

    def _converts(self, op: Op, tensor: Tensor) -> bool:
        """Whether the operation can read and write this tensor in a narrow type."""
        refs = [ref for ref in (*op.targets, *op.sources) if ref.tensor is tensor]
        match op:
            case Map():
                return all(map(channels_of, refs)) and (op.target.tensor is tensor or not _needs_exact_values(op))
            case Pool():
                return op.kind == "max" and all(map(_has_channels_last, refs))
            case Conv() if op in self._layers:
                return all(_has_channels_last(ref) for ref in refs)
            case Conv():
                is_typed = not rowwise.applies(op.shape, op.dtype) and not op.has_wide_bias
                return is_typed and op.sources[0].tensor is not tensor and all(map(_has_channels_last, refs))
        return False

    def _wanted(self, tensor: Tensor) -> Encoding | None:
        """The most precise that its readers wish for, if that covers every channel."""
        wishes = sorted(self._wishes(tensor), key=lambda wish: -wish[1].element.bytes)
        if not wishes:
            return None
        _, first = wishes[0]
        scales = np.zeros(tensor.shape[_CHANNELS], np.float32)
        for span, encoding in reversed(wishes):
            if encoding.kind == first.kind:
                scales[span] = encoding.scales
        return replace(first, scales=scales) if scales.all() else None

    def _wishes(self, tensor: Tensor) -> Iterator[tuple[slice, Encoding]]:
        """Copies come first, since only they gain from just their own scales: a layer can take any.

        A wish that rests on maxima, or on some of the pixels, says nothing of what other readers would need.
        """
        readers = self._near.readers(tensor)
        for op in sorted(readers, key=lambda op: isinstance(op, Conv)):
            source, wish, is_partial = op.sources[0], None, False
            if isinstance(op, Conv) and op in self._layers:
                wish = Encoding.of(self._layers[op])
            elif isinstance(op, Pool) or self.is_plain_copy(op):
                wish = self.of(op.targets[0])
                is_partial = isinstance(op, Pool) or op.targets[0].tensor in self._partly_seen
            if not (wish and source.tensor is tensor and (channels := channels_of(source))):
                continue
            if is_partial or not _has_every_pixel(source, channels):
                if len(readers) > 1:
                    continue
                self._partly_seen.add(tensor)
            yield channels.span, wish
