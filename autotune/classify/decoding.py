"""Any image file as upright 8-bit pixels, in bounded memory."""

import warnings
from contextlib import suppress

import numpy as np
from PIL import Image, UnidentifiedImageError

from autotune.errors import AutotuneError
from autotune.files import describe

# Not all that Pillow knows: it would hand a PostScript file to Ghostscript, whatever the file's name.
_FORMATS = "JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF"
_MOST_PIXELS = 64_000_000
_LONGEST_SIDE = 1 << 20  # Each row costs a pointer, however narrow it is.
_ORIENTATION = 0x0112
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(path: str, mode: str) -> Image.Image:
    """The first frame, as "RGB" or "L". Alpha is dropped, as torchvision's and Keras' loaders drop it."""
    name = describe(path, "image")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_installed_formats()) as image:
            if image.width * image.height > _MOST_PIXELS:
                image.draft(None, (image.width // 2 or 1, image.height // 2 or 1))  # JPEG can decode at half size
            if image.width * image.height > _MOST_PIXELS or max(image.size) > _LONGEST_SIDE:
                raise Image.DecompressionBombError
            image.load()
            turn, pixels = _turn(image), _eight_bit(image).convert(mode)
        return pixels if turn is None else pixels.transpose(turn)
    except (Image.DecompressionBombError, MemoryError):
        raise AutotuneError(f"{name} has too many pixels to decode safely: scale it down") from None
    except UnidentifiedImageError:
        raise AutotuneError(f"{name} is damaged or in no known format: save it as JPEG or PNG") from None
    except Exception as error:  # Pillow's decoders raise nearly every kind on a damaged file.
        if isinstance(error, OSError) and error.strerror:
            raise AutotuneError(f"{name} cannot be read ({error.strerror}): check it and its permissions") from None
        raise AutotuneError(f"{name} is truncated or damaged ({error}): copy or download it again") from None


def _installed_formats() -> list[str]:
    Image.init()
    return [format for format in _FORMATS if format in Image.OPEN]


def _turn(image: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # Damaged metadata does not spoil the pixels.
        return _UPRIGHT.get(image.getexif().get(_ORIENTATION, 1))
    return None


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys at 255, which leaves a 16-bit photograph white."""
    if image.mode[0] not in "IF":
        return image.convert("RGB") if image.mode == "LAB" else image
    values = np.nan_to_num(np.array(image, np.float32), copy=False)
    # Only 16-bit files state their range. The others get the least of the usual ones that holds their values.
    is_deep = image.mode.startswith("I;16") or (image.format == "PPM" and image.mode == "I")
    top = float(values.max())
    values *= 255 / (65535 if is_deep else next((white for white in (1, 255, 65535) if top <= white), top))
    return Image.fromarray(values.round(out=values).clip(0, 255, out=values).astype(np.uint8))
