"""What the shipped model is trained on: five built-in networks, and seeded layers of the kinds that they lack."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random
from typing import TypeVar

from autotune.core.conv_shape import ConvShape
from autotune.core.dtypes import FLOAT32, INT8, INT16
from autotune.core.problem import Activation, SizedProblem, units
from autotune.tuning.workload import load_workload

NETWORKS = "resnet50", "resnet18", "vgg16", "googlenet", "mobilenet_v2"
_MOST_FLOPS = 1.2e9
_MOST_WEIGHTS = 4e6
_MOST_FLOATS = 4e6

T = TypeVar("T")


def network_layers(name: str) -> tuple[list[tuple[str, SizedProblem]], list[SizedProblem]]:
    """Its layers, and its chains that could be fused."""
    with warnings.catch_warnings(action="ignore"):
        [section] = load_workload(name, None, []).sections
    return section.layers, [section.problem(unit) for unit in units(0, section.chains)]


def made_up(count: int) -> list[SizedProblem]:
    """A longer list starts with a shorter one."""
    problems: list[SizedProblem] = []
    for seed in range(count):
        draw = _Draw(seed)
        kind: Callable[[], list[ConvShape]] = draw.pick(
            (draw.pointwise, draw.dense, draw.stem, draw.depthwise, draw.grouped, draw.chain, draw.gate),
            (26, 26, 5, 13, 8, 19, 3),
        )
        while not all(map(_is_affordable, chain := kind())):
            pass
        activation: Activation = "transcendental" if draw.random() < 0.25 else "clamp"
        problems.append(SizedProblem(tuple(chain), chain[-1].in_channels > 4 and draw.random() < 0.15, activation))
    return problems


def others(count: int) -> list[SizedProblem]:
    """Seeded products, 1-D layers and slices of volumes, and layers of every kind in int8 and int16."""
    problems = []
    for seed, usual in enumerate(made_up(count)):
        draw = _Draw(-1 - seed)
        dtype = (INT8, FLOAT32, INT8, INT16)[seed % 4]
        if dtype != FLOAT32 and seed % 16 != 2:
            problems.append(replace(usual, chain=usual.chain[-1:] if dtype == INT16 else usual.chain, dtype=dtype))
            continue
        kind: Callable[[], list[ConvShape]] = draw.pick((draw.product, draw.sequence, draw.volume), (5, 3, 2))
        while not all(map(_is_affordable, chain := kind())):
            pass
        problems.append(SizedProblem(tuple(chain), dtype=dtype))
    return problems


def _is_affordable(shape: ConvShape) -> bool:
    floats = shape.pixels * max(shape.out_channels, shape.in_channels * shape.stride_height * shape.stride_width)
    return shape.flops <= _MOST_FLOPS and shape.weight_count <= _MOST_WEIGHTS and floats <= _MOST_FLOATS


class _Draw(Random):
    """As in real networks, a small map has many channels."""

    def pick(self, options: Sequence[T], weights: Sequence[int]) -> T:
        return self.choices(options, weights)[0]

    def _between(self, least: float, most: float) -> int:
        return round(math.exp(self.uniform(math.log(least), math.log(most))))

    def _map(self, least: int = 5, most: int = 130) -> tuple[int, int, int]:
        height = self._between(least, most)
        width = height if self.random() < 0.8 else max(3, round(height * self.uniform(0.6, 1.8)))
        return self.pick((1, 2, 4, 8), (85, 4, 4, 7)), height, width

    def _channels(self, height: int, scale: float = 1) -> int:
        unit = self.pick((32, 8, 2), (45, 45, 10))
        return unit * max(1, round(self._between(600, 11000) * scale / height / unit))

    def pointwise(self) -> list[ConvShape]:
        size = self._map()
        stride = self.pick((1, 2), (9, 1))
        return [_same(size, self._channels(size[1], 1.3), self._channels(size[1]), stride=stride)]

    def dense(self) -> list[ConvShape]:
        size = self._map(most=200)
        kernel = self.pick(((3, 3), (5, 5), (7, 7), (1, 7), (7, 1), (1, 3), (2, 2)), (66, 10, 2, 7, 7, 5, 3))
        stride, dilation = self.pick(((1, 1), (2, 1), (1, 2), (1, 4)), (70, 20, 7, 3))
        return [_same(size, self._channels(size[1], 0.7), self._channels(size[1], 0.7), kernel, stride, dilation)]

    def stem(self) -> list[ConvShape]:
        side, stride = self.pick(((3, 2), (3, 1), (7, 2), (5, 1), (4, 4), (11, 4)), (8, 3, 3, 2, 2, 1))
        inputs = self.pick((3, 1), (5, 1))
        outputs = self.choice((16, 24, 32, 48, 64, 96))
        return [_same(self._map(96, 420), inputs, outputs, (side, side), stride)]

    def depthwise(self) -> list[ConvShape]:
        size = self._map()
        side = self.pick((3, 5, 7), (5, 4, 1))
        stride, dilation = self.pick(((1, 1), (2, 1), (1, 2)), (65, 27, 8))
        channels = self._channels(size[1], 1.6)
        return [_same(size, channels, channels, (side, side), stride, dilation, channels)]

    def grouped(self) -> list[ConvShape]:
        size = self._map(most=60)
        width = self.choice((4, 8, 16, 24, 32, 64))
        side = self.pick((3, 1), (4, 1))
        groups = max(2, self._channels(size[1], 1.5) // width)
        stride = self.pick((1, 2), (4, 1))
        return [_same(size, groups * width, groups * width, (side, side), stride, 1, groups)]

    def chain(self) -> list[ConvShape]:
        [middle] = self.depthwise()
        wide = middle.in_channels
        batch = middle.batch
        narrow = [8 * math.ceil(wide / self.choice((1, 3, 4, 6)) / 8) for _ in range(2)]
        first = _same((batch, middle.in_height, middle.in_width), narrow[0], wide)
        last = _same((batch, middle.out_height, middle.out_width), wide, narrow[1])
        return self.pick(([first, middle, last], [first, middle], [middle, last]), (4, 3, 3))

    def product(self) -> list[ConvShape]:
        """Rows of tokens, by a constant matrix."""
        widths = [32 * self._between(2, 48) for _ in range(2)]
        return [_same((1, 1, self._between(2, 1000)), widths[0], widths[1])]

    def sequence(self) -> list[ConvShape]:
        length, channels = self._between(50, 8000), 16 * self._between(2, 24)
        return [_same((1, 1, length), channels, channels, (1, self.choice((3, 5, 7, 11))))]

    def volume(self) -> list[ConvShape]:
        """A 3-D layer: each slice is an image, whose channels are those of three slices."""
        side, channels = self._between(8, 48), 8 * self._between(1, 12)
        return [_same((self._between(4, 24), side, side), 3 * channels, channels, (3, 3))]

    def gate(self) -> list[ConvShape]:
        wide = self._channels(10)
        channels = self.sample((wide, max(4, wide // self.choice((4, 16)))), 2)
        return [_same((1, 1, 1), channels[0], channels[1])]


def _same(
    size: tuple[int, int, int],
    inputs: int,
    outputs: int,
    kernel: tuple[int, int] = (1, 1),
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
) -> ConvShape:
    """Padded so that only the stride changes the map's size."""
    top, left = ((side - 1) * dilation // 2 for side in kernel)
    steps = stride, stride, dilation, dilation
    return ConvShape(size[0], inputs, *size[1:], outputs, *kernel, *steps, top, left, top, left, groups)
