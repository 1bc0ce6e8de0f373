"""Any image file as upright 8-bit pixels, in bounded memory."""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from autotune.core.arrays import Array
from autotune.errors import AutotuneError
from autotune.files.access import describe

# Not all that Pillow knows: it would hand a PostScript file to Ghostscript, whatever the file's name.
_FORMATS = "JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF"
_MOST_PIXELS = 64_000_000
_LONGEST_SIDE = 1 << 20  # Each row costs a pointer, however narrow it is.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIGNED = 2  # a TIFF's SampleFormat
_WHITE_IS_ZERO = 0  # a TIFF's PhotometricInterpretation
_NEARLY_WHITE = 240

# Editors' histories and colour profiles outgrow Pillow's 1 MB for one chunk. Its limit for all of them still holds.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY

PixelRange = tuple[float, float]


def decode(path: str, mode: str, pixel_range: PixelRange | None, background: str | None) -> Image.Image:
    """The first frame, as "RGB" or "L". The last two arguments are `--pixel-range` and `--background`."""
    name = describe(path, "image")
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, with the wrong sides if it is to be turned.
        with (
            warnings.catch_warnings(action="ignore"),
            open(path, "rb") as file,
            Image.open(file, formats=_installed_formats()) as image,
        ):
            if image.width * image.height > _MOST_PIXELS:
                image.draft(None, (image.width // 2 or 1, image.height // 2 or 1))  # JPEG can decode at half size
            if image.width * image.height > _MOST_PIXELS or max(image.size) > _LONGEST_SIDE:
                raise Image.DecompressionBombError
            image.load()
            turn = _turn(image)
            pixels = _opaque(_eight_bit(image, pixel_range, name), background, name).convert(mode)
        return pixels if turn is None else pixels.transpose(turn)
    except AutotuneError:
        raise
    except Exception as error:  # Pillow's decoders raise nearly every kind.
        raise AutotuneError(f"{name} {_fault(error)}") from None


def _fault(error: Exception) -> str:
    """The cause and the way out. Pillow raises the same errors for a damaged file and for a kind that it lacks."""
    if isinstance(error, Image.DecompressionBombError | MemoryError):
        return "has too many pixels to decode safely: scale it down"
    if isinstance(error, OSError) and error.strerror:
        return f"cannot be read ({error.strerror}): check it and its permissions"
    if "MAX_TEXT" in str(error):
        return f"has over {PngImagePlugin.MAX_TEXT_MEMORY >> 20} MB of metadata: save it without"
    cause = "no known format or kind of pixel" if isinstance(error, UnidentifiedImageError) else error
    return f"cannot be decoded ({cause}): if other programs show it, save it as an 8-bit PNG or JPEG"


def _installed_formats() -> list[str]:
    Image.init()
    return [format for format in _FORMATS if format in Image.OPEN]


def _turn(image: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # Damaged metadata does not spoil the pixels.
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _eight_bit(image: Image.Image, pixel_range: PixelRange | None, name: str) -> Image.Image:
    """Scale deep greys to 8 bits. Pillow's own conversion clips them, which leaves a 16-bit photograph white."""
    is_signed = _SIGNED in _tiff_tag(image, ExifTags.Base.SampleFormat, ())
    if image.mode[0] not in "IF" and not is_signed:
        return image.convert("RGB") if image.mode == "LAB" else image
    samples = _samples(image, is_signed)
    if np.isnan(samples).any():
        raise AutotuneError(f"{name} has pixels that are not numbers: fill them in")
    black, white = pixel_range or _own_range(image, samples, is_signed, name)
    levels = (samples.astype(np.float32) - black) * (255 / (white - black))
    grey = levels.round(out=levels).clip(0, 255, out=levels).astype(np.uint8)
    if _tiff_tag(image, ExifTags.Base.PhotometricInterpretation, None) == _WHITE_IS_ZERO:
        grey = 255 - grey
    if "transparency" not in image.info:
        return Image.fromarray(grey)
    alpha = np.where(samples == image.info["transparency"], np.uint8(0), np.uint8(255))
    return Image.fromarray(np.dstack([grey, alpha]))


def _samples(image: Image.Image, is_signed: bool) -> Array:
    """The numbers in the file. Pillow takes all bytes for unsigned, and all 32-bit integers for signed."""
    samples = np.asarray(image)
    if image.mode == "L":
        return samples.view(np.int8)
    return samples.view(np.uint32) if image.mode == "I" and not is_signed else samples


def _own_range(image: Image.Image, samples: Array, is_signed: bool, name: str) -> PixelRange:
    """Black and white by the kind of file, never by its pixels, so that a dark image stays dark."""
    bits = _tiff_tag(image, ExifTags.Base.BitsPerSample, (16,))[0]
    least = float(samples.min())
    most = float(samples.max())
    if image.mode == "F":
        if least > -0.5 / 255 and most < 255.5 / 255:  # within half a level of 0 to 1
            return 0, 1
    elif bits <= 16 and not is_signed:
        return 0, 2**bits - 1
    raise AutotuneError(
        f"{name} has values from {least:g} to {most:g}, and does not say which are black and white: "
        "give them, as in --pixel-range 0,255"
    )


def _tiff_tag(image: Image.Image, tag: int, default: object) -> Any:
    return getattr(image, "tag_v2", {}).get(tag, default)


def _opaque(image: Image.Image, background: str | None, name: str) -> Image.Image:
    """The image laid on its background. The colours under transparent pixels are arbitrary, and often black."""
    if not image.has_transparency_data or background == "none":
        return image
    # Pillow converts grey with premultiplied alpha to no other mode than "LA".
    layer = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    flat = Image.new("RGB", image.size, background or "white")
    flat.paste(layer, mask=layer)
    is_blank = all(darkest >= _NEARLY_WHITE for darkest, _ in flat.getextrema())
    if background is None and is_blank and layer.getchannel("A").getextrema()[0] < 255:
        raise AutotuneError(
            f"{name} is transparent, and shows nothing on white: give --background black, white or none"
        )
    return flat
