"""PyTorch modules with random weights, for the comparison with PyTorch."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from autotune.graph.zoo.mobilenet import STAGES

# Of a ResNet's branches. At 1, a random ResNet-50 magnifies any engine's rounding far more than a trained one does.
_BRANCH_GAIN = 0.35


def _unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1, activation: Any = nn.ReLU) -> Any:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation(inplace=True))


def _classifier(layers: list[Any], channels: int) -> Any:
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


class _Residual(nn.Module):  # type: ignore[misc]
    def __init__(self, branch: Any, shortcut: Any) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, x: Any) -> Any:
        return self.branch(x).add_(self.shortcut(x))


def _resnet(depths: tuple[int, ...], is_bottleneck: bool) -> Any:
    layers, inputs = [_unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        width = 64 << stage
        outputs = 4 * width if is_bottleneck else width
        for stride in 2 if stage else 1, *[1] * (depth - 1):
            if is_bottleneck:
                branch = [_unit(inputs, width, 1), _unit(width, width, 3, stride)]
            else:
                branch = [_unit(inputs, width, 3, stride)]
            last = _unit(width, outputs, 1 if is_bottleneck else 3, activation=nn.Identity)
            nn.init.constant_(last[1].weight, _BRANCH_GAIN)
            shortcut = nn.Identity() if inputs == outputs else _unit(inputs, outputs, 1, stride, activation=nn.Identity)
            layers += _Residual(nn.Sequential(*branch, last), shortcut), nn.ReLU(inplace=True)
            inputs = outputs
    return _classifier(layers, inputs)


def _mobilenet_v2() -> Any:
    layers, inputs = [_unit(3, 32, 3, 2, activation=nn.ReLU6)], 32
    for expansion, outputs, blocks, first_stride in STAGES:
        for stride in first_stride, *[1] * (blocks - 1):
            width = inputs * expansion
            branch = nn.Sequential(
                _unit(inputs, width, 1, activation=nn.ReLU6) if expansion > 1 else nn.Identity(),
                _unit(width, width, 3, stride, width, nn.ReLU6),
                _unit(width, outputs, 1, activation=nn.Identity),
            )
            layers.append(_Residual(branch, nn.Identity()) if inputs == outputs else branch)
            inputs = outputs
    return _classifier([*layers, _unit(inputs, 1280, 1, activation=nn.ReLU6)], 1280)


class _Level(nn.Module):  # type: ignore[misc]
    """A U-Net's way down to `inner` and up again, beside its skip connection."""

    def __init__(self, width: int, inner: Any) -> None:
        super().__init__()
        self.down = nn.Sequential(nn.MaxPool2d(2), _units(width, 2 * width, 2 * width), inner)
        self.up = nn.ConvTranspose2d(2 * width, width, 2, 2)
        self.join = _units(2 * width, width, width)

    def forward(self, x: Any) -> Any:
        return self.join(torch.cat([x, self.up(self.down(x))], 1))


def _units(*widths: int) -> Any:
    return nn.Sequential(*(_unit(inputs, outputs, 3) for inputs, outputs in pairwise(widths)))


def _unet() -> Any:
    inner = nn.Identity()
    for width in 256, 128, 64, 32:
        inner = _Level(width, inner)
    return nn.Sequential(_units(3, 32, 32), inner, nn.Conv2d(32, 2, 1))


MODULES: dict[str, Callable[[], Any]] = {
    "resnet50": lambda: _resnet((3, 4, 6, 3), True),
    "resnet18": lambda: _resnet((2, 2, 2, 2), False),
    "mobilenet_v2": _mobilenet_v2,
    "unet": _unet,
}


def built(name: str, images: Any) -> Any:
    """The module in evaluation mode. Its norms have these images' statistics, so that its values do not die away."""
    module = MODULES[name]()
    torch.optim.swa_utils.update_bn([images], module)
    return module.eval()
