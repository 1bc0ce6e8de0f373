"""Writing the zeros, or the zero point, around a convolution's input, which spare its kernels any logic for edges."""

from dataclasses import dataclass

from autotune.core.dtypes import FLOAT32, DType
from autotune.core.extents import Size
from autotune.jit.function import Function, Kernel
from autotune.jit.values import Index, Int, Pointer
from autotune.kernels.layer import Layer
from autotune.kernels.layout import Step, View
from autotune.kernels.offsets import NO_TABLE


@dataclass(frozen=True)
class BorderKernel(Kernel):
    """An item is one image."""

    height: Size
    width: Size
    channels: int
    pads: tuple[Size, Size, Size, Size]
    view: View
    fill: int
    element: DType

    def emit(self, fn: Function, arguments: Pointer, item: Int, scratch: Pointer) -> None:
        top, left, bottom, right = self.pads
        image = arguments.pointer() + item * self.view.image
        whole_row = left + self.width + right
        self._clear(fn, image, (-top, 0), -left, whole_row)
        self._clear(fn, image, (self.height, self.height + bottom), -left, whole_row)
        self._clear(fn, image, (0, self.height), -left, left)
        self._clear(fn, image, (0, self.height), self.width, right)

    def _clear(self, fn: Function, image: Pointer, rows: tuple[Index, Index], first: Index, pixels: Index) -> None:
        if pixels == 0:
            return
        with fn.loop(rows[1], rows[0]) as y, fn.loop(first + pixels, first) as x:
            pixel = image + y * self.view.row + x * self.view.pixel
            lanes = fn.lanes * FLOAT32.bytes // self.element.bytes
            for start, count in fn.chunks(self.channels, 4 * lanes):
                for channel in range(0, count, lanes):
                    (pixel + start + channel).store(fn.splat(self.fill, lanes), min(lanes, count - channel))


def border_step(layer: Layer) -> Step:
    """It has the operands of the layer's own steps."""
    shape = layer.shape
    kernel = BorderKernel(
        shape.in_height,
        shape.in_width,
        shape.in_channels,
        shape.pads,
        layer.source,
        layer.zero_point,
        layer.source_type,
    )
    return Step(kernel, shape.batch, (NO_TABLE,))
