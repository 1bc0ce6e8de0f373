"""The options that say how images are prepared, and what their classes are."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import click

from autotune.datasets.presets import PRESETS, ImageOptions
from autotune.errors import AutotuneError

_Command = Callable[..., Any]
_SIDE = "([1-9][0-9]{0,3})"
_PRESET_FIELDS = "mean", "std", "crop", "interpolation", "pixel_range", "background"


def _size(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(rf"{_SIDE}(?:\s*[,x×]\s*{_SIDE})?", text.strip().lower())):
        raise AutotuneError(f"--image-size {text!r} is not a size: write 224 or HEIGHTxWIDTH, each from 1 to 9999")
    return int(match[1]), int(match[2] or match[1])


def _numbers(text: str) -> tuple[float, ...]:
    """The finite numbers between the commas, or none if anything else is there."""
    try:
        numbers = tuple(map(float, text.strip("()[] ").split(",")))
    except ValueError:
        return ()
    return numbers if all(map(math.isfinite, numbers)) else ()


def _range(_: click.Context, __: click.Parameter, text: str | None) -> tuple[float, ...] | None:
    if text is None:
        return None
    numbers = _numbers(text)
    if len(numbers) != 2 or numbers[0] >= numbers[1]:
        raise AutotuneError(f"--pixel-range {text!r} is not a low and a high value: write them as in 0,4095")
    return numbers


def _channels(_: click.Context, option: click.Parameter, text: str | None) -> tuple[float, ...] | None:
    if text is None:
        return None
    numbers = _numbers(text)
    if len(numbers) not in (1, 3):
        raise AutotuneError(f"--{option.name} {text!r} is not one number or three: write 0.5 or 0.5,0.4,0.3")
    if option.name == "std" and min(numbers) <= 0:
        raise AutotuneError(f"--std {text!r} cannot divide the pixels: give numbers above 0")
    return numbers


def _share(_: click.Context, __: click.Parameter, share: float | None) -> float | None:
    if share is not None and not 0.1 <= share <= 1:
        raise AutotuneError(f"--crop {share:g} is not a share from 0.1 to 1: for 224 pixels out of 256, write 0.875")
    return share


_PREPARATION = (
    click.option(
        "--preset",
        type=click.Choice(list(PRESETS)),
        help="How images are prepared.  [default: caffe for resnet50v15_imagenet, otherwise torchvision]",
    ),
    click.option(
        "--mean", metavar="R,G,B", callback=_channels, help="In place of the preset's, for pixels from 0 to 1."
    ),
    click.option(
        "--std", metavar="R,G,B", callback=_channels, help="In place of the preset's, for pixels from 0 to 1."
    ),
    click.option(
        "--crop", type=float, metavar="SHARE", callback=_share, help="In place of the preset's, such as 0.875."
    ),
    click.option(
        "--interpolation",
        type=click.Choice(["nearest", "bilinear", "bicubic"]),
        help="In place of the preset's bilinear.",
    ),
    click.option(
        "--pixel-range", metavar="LOW,HIGH", callback=_range, help="Black and white in grey images of over 8 bits."
    ),
    click.option(
        "--background",
        type=click.Choice(["white", "black", "none"]),
        help="Behind transparent pixels.  [default: white]",
    ),
    click.option("--image-size", metavar="HxW", callback=_size, help="For a free image size.  [default: the plan's]"),
)
_TRUTH = (
    click.option("--labels", metavar="FILE", help="The classes' names: one on each line, synset lines, or JSON."),
    click.option(
        "--truth",
        metavar="PATH",
        help="The true classes: a file of 'name label' or CSV lines, or a folder of class folders.",
    ),
    click.option(
        "--truth-by",
        type=click.Choice(["index", "number", "name", "sorted"]),
        help="What its numbers are, if in doubt: indices, the labels' numbers or names, or ImageFolder's names.",
    ),
)


def images(command: _Command) -> _Command:
    """Add the options for images. The command gets them as one argument, `images`."""

    @functools.wraps(command)
    def gathered(preset: str | None, image_size: tuple[int, int] | None, **given: Any) -> Any:
        changes = {name: value for name in _PRESET_FIELDS if (value := given.pop(name))}
        return command(images=ImageOptions(preset, changes, image_size), **given)

    return functools.reduce(lambda inner, option: option(inner), reversed(_PREPARATION), gathered)


def truth(command: _Command) -> _Command:
    return functools.reduce(lambda inner, option: option(inner), reversed(_TRUTH), command)
