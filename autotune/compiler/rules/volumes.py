"""Tensors with three spatial axes, which kernels see as a batch of 2-D slices.

A volume's axes are (batch, depth, height, width, channels).
"""

from autotune.compiler.builder import Builder
from autotune.compiler.rules.movement import padded
from autotune.graph.shapes import Shape
from autotune.graph.values import Ref
from autotune.operators.windows import Window


def as_volume(x: Ref) -> Ref:
    return x.rearranged([0, 2, 3, 4, 1])


def from_volume(volume: Ref) -> Ref:
    return volume.rearranged([0, 4, 1, 2, 3])


def as_slices(b: Builder, volume: Ref) -> Ref:
    """An image for each slice of each volume."""
    batch, depth, *plane = volume.shape
    view = volume.reshaped((batch * depth, *plane))
    return view if view and view.is_dense_last else _copied(b, volume.rearranged([0, 1, 2, 3, None, 4]))


def from_slices(b: Builder, images: Ref, leading: Shape) -> Ref:
    """`leading` is the batch and the depth."""
    return b.reshape(images, (*leading, *images.shape[1:]))


def depth_taps(b: Builder, volume: Ref, w: Window) -> Ref:
    """What lies under a window along the depth: a view of (batch, output depth, height, width, tap, channels)."""
    before, after = w.pads_begin[0], w.pads_end[0]
    if before != 0 or after != 0:
        volume = padded(b, volume, [(0, 0), (before, after), (0, 0), (0, 0), (0, 0)], 0, order=range(5))
    batch, _, height, width, channels = volume.shape
    each, slice_pitch, row, pixel, channel = volume.strides
    strides = each, slice_pitch * w.strides[0], row, pixel, slice_pitch * w.dilations[0], channel
    return Ref.of(volume.tensor, (batch, w.out[0], height, width, w.kernel[0], channels), strides, volume.offset)


def stacked(b: Builder, taps: Ref) -> Ref:
    """An image for each slice of `depth_taps`, with the taps' channels side by side."""
    return as_slices(b, taps.rearranged([0, 1, 2, 3, 5])) if taps.shape[4] == 1 else _copied(b, taps)


def _copied(b: Builder, taps: Ref) -> Ref:
    batch, depth, height, width, count, channels = taps.shape
    images = Ref.new((batch * depth, height, width, count * channels))
    b.write(b.reshape(images, taps.shape), taps)
    return images
