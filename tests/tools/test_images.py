"""Images of every kind, as a model's input. Expected values are worked out by hand."""

import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from autotune import AutotuneError
from autotune.datasets.images import ImageInput
from autotune.datasets.presets import PRESETS

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
GREYS = PIXELS[..., 0]


@pytest.fixture
def prepared(tmp_path):
    def prepare(image, size=(4, 4), preset="raw", suffix="png", channels=3, changes=None, **saving):
        path = tmp_path / f"image.{suffix}"
        if isinstance(image, bytes):
            path.write_bytes(image)
        else:
            image.save(path, **saving)
        wanted = replace(PRESETS[preset], **changes or {})
        return ImageInput(wanted, *size, channels, channels_last=True).prepare(str(path))

    return prepare


@pytest.mark.parametrize(
    ("preset", "values"),
    [
        ("torchvision", [(1 - 0.485) / 0.229, (0.4 - 0.456) / 0.224, (0.2 - 0.406) / 0.225]),
        ("caffe", [51 - 103.939, 102 - 116.779, 255 - 123.68]),
        ("inception", [1, -0.2, -0.6]),
        ("unit", [1, 0.4, 0.2]),
        ("raw", [255, 102, 51]),
    ],
)
def test_each_preset(preset, values, prepared):
    found = prepared(Image.new("RGB", (300, 190), (255, 102, 51)), preset=preset)
    np.testing.assert_allclose(found, np.broadcast_to(values, (4, 4, 3)), rtol=1e-5)


# The resized sizes and the corners are those that torchvision's Resize(256) and CenterCrop(224) arrive at.
@pytest.mark.parametrize(
    ("size", "resized", "corner"),
    [((300, 190), (404, 256), (90, 16)), ((375, 500), (256, 341), (16, 58)), ((259, 256), (259, 256), (18, 16))],
)
def test_torchvisions_roundings(size, resized, corner, tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8))
    image.save(path := tmp_path / "image.bmp")
    found = ImageInput(PRESETS["torchvision"], 224, 224, dtype=np.dtype(np.uint8)).prepare(str(path))
    whole = np.array(image.resize(resized, Image.Resampling.BILINEAR))
    np.testing.assert_array_equal(found, whole[corner[1] :, corner[0] :][:224, :224].transpose(2, 0, 1))


def test_an_oblong_input_is_cropped_and_not_stretched(prepared):
    np.testing.assert_allclose(prepared(Image.fromarray(PIXELS), (2, 10)), PIXELS[2:4], atol=1e-3)
    np.testing.assert_allclose(prepared(Image.fromarray(PIXELS), (6, 4)), PIXELS[:, 3:7], atol=1e-3)


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "rgb"),
    [
        ("1", 1, "png", 255),
        ("L", 70, "jpg", 70),
        ("LA", (70, 255), "png", 70),
        ("P", (10, 20, 30), "gif", (10, 20, 30)),
        ("RGBA", (0, 55, 255, 102), "png", (153, 175, 255)),
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
        ("I;16", 257 * 70, "png", 70),
        ("I;16", 255, "png", 1),
        ("I;16B", 257 * 70, "tif", 70),
        ("I;16", 257 * 70, "pgm", 70),
        ("F", 0.2, "tif", 51),
        ("LAB", (0, 128, 128), "tif", 0),
    ],
)
def test_each_mode(mode, colour, suffix, rgb, prepared):
    found = prepared(Image.new(mode, (9, 7), colour), suffix=suffix)
    np.testing.assert_allclose(found, np.broadcast_to(rgb, (4, 4, 3)), atol=1.01)


def test_one_channel_is_the_luma(prepared):
    found = prepared(Image.new("RGB", (5, 5), (255, 0, 0)), preset="torchvision", channels=1)
    np.testing.assert_allclose(found, np.full((4, 4, 1), (76 / 255 - 0.449) / 0.226), rtol=1e-5)


@pytest.mark.parametrize(
    ("suffix", "mode"), [("png", "RGB"), *(("tif", mode) for mode in ("RGB", "L", "RGBA", "CMYK", "I;16"))]
)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(orientation, suffix, mode, prepared):
    # EXIF names the sides of the scene that the file's first row and first column show.
    rows, columns = [(1, 1), (1, -1), (-1, -1), (-1, 1)][(orientation - 1) % 4]
    stored = GREYS[::rows, ::columns].T if orientation > 4 else GREYS[::rows, ::columns]
    image = Image.fromarray(stored * np.uint16(257)) if mode == "I;16" else Image.fromarray(stored).convert(mode)
    exif = Image.Exif()
    exif[0x0112] = orientation
    np.testing.assert_allclose(prepared(image, (6, 10), suffix=suffix, exif=exif)[..., 0], GREYS, atol=1e-3)


def tiff(data, bits, sample_format=1, photometric=1):
    """A grey image of two pixels side by side."""
    tags = {256: 2, 257: 1, 258: bits, 259: 1, 262: photometric, 273: 8, 278: 1, 279: len(data), 339: sample_format}
    entries = b"".join(struct.pack("<HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I16sH", 24, data, len(tags)) + entries + bytes(4)


@pytest.mark.parametrize(
    ("file", "pixel_range", "greys"),
    [
        (tiff(bytes.fromhex("333fff"), 12), None, [51, 255]),
        (tiff(struct.pack("<2H", 0, 257 * 55), 16, photometric=0), None, [255, 200]),
        (tiff(struct.pack("<2f", 0.2, 1), 32, 3), None, [51, 255]),
        (tiff(struct.pack("<2f", 0.2, 1), 32, 3, photometric=0), None, [204, 0]),
        (b"P5 2 1 4095 " + struct.pack(">2H", 819, 4095), None, [51, 255]),
        (tiff(struct.pack("<2f", 0.2, 1.01), 32, 3), (0, 1), [51, 255]),
        (tiff(struct.pack("<2f", 0, 1), 32, 3), (0, 255), [0, 1]),
        (tiff(struct.pack("<2H", 819, 4095), 16), (0, 4095), [51, 255]),
        (tiff(struct.pack("<2b", -128, 127), 8, 2), (-128, 127), [0, 255]),
        (tiff(struct.pack("<2h", -600, 1000), 16, 2), (-1000, 1000), [51, 255]),
        (tiff(struct.pack("<2I", 0, 2**32 - 1), 32), (0, 2**32 - 1), [0, 255]),
    ],
    ids=range(11),
)
def test_deep_greys_take_their_range_from_the_file_or_the_user(file, pixel_range, greys, prepared):
    found = prepared(file, (1, 2), channels=1, changes=pixel_range and {"pixel_range": pixel_range})
    np.testing.assert_allclose(found.ravel(), greys, atol=1e-3)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (tiff(struct.pack("<2f", 0.2, 1.01), 32, 3), "from 0.2 to 1.01.*--pixel-range"),
        (tiff(struct.pack("<2f", -1, 1), 32, 3), "from -1 to 1.*--pixel-range"),
        (tiff(struct.pack("<2b", -5, 5), 8, 2), "from -5 to 5.*--pixel-range"),
        (tiff(struct.pack("<2h", 0, 200), 16, 2), "--pixel-range"),
        (tiff(struct.pack("<2i", 0, 200), 32, 2), "--pixel-range"),
        (tiff(struct.pack("<2f", 0, np.nan), 32, 3), "not numbers"),
    ],
    ids=range(6),
)
def test_a_range_is_never_guessed(file, cause, prepared):
    with pytest.raises(AutotuneError, match=cause):
        prepared(file)


def drawing(ink):
    """All its pixels have the ink's colour, and only the first is opaque."""
    return Image.fromarray(np.array([[[ink, 255], [ink, 0]]], np.uint8))


@pytest.mark.parametrize(
    ("image", "saving"),
    [
        (drawing(0), {}),
        (drawing(0).convert("RGBA"), {"suffix": "tif"}),
        (drawing(0).convert("RGBA"), {"suffix": "webp", "lossless": True}),
        (Image.frombytes("L", (2, 1), b"\0\1").convert("P"), {"suffix": "gif", "transparency": 1}),
        (Image.frombytes("L", (2, 1), b"\0\1"), {"transparency": 1}),
        (Image.frombytes("I;16", (2, 1), b"\0\0\1\0"), {"transparency": 1}),
    ],
)
def test_a_transparent_ground_is_white(image, saving, prepared):
    np.testing.assert_allclose(prepared(image, (1, 2), channels=1, **saving).ravel(), [0, 255], atol=1e-3)


@pytest.mark.parametrize(("background", "greys"), [("black", [250, 0]), ("white", [250, 255]), ("none", [250, 250])])
def test_a_white_drawing_needs_a_background(background, greys, prepared):
    with pytest.raises(AutotuneError, match="--background"):
        prepared(drawing(250))
    found = prepared(drawing(250), (1, 2), channels=1, changes={"background": background})
    np.testing.assert_allclose(found.ravel(), greys, atol=1e-3)


def test_large_metadata_is_no_damage(prepared):
    history = PngImagePlugin.PngInfo()
    history.add_itxt("XML:com.adobe.xmp", "x" * 2_000_000, zip=True)
    for saving in {"pnginfo": history}, {"icc_profile": bytes(2_000_000)}:
        np.testing.assert_allclose(prepared(Image.fromarray(PIXELS), (6, 10), **saving), PIXELS, atol=1e-3)


def test_a_kind_that_pillow_lacks_is_not_called_damaged(prepared):
    with pytest.raises(AutotuneError, match=r"cannot be decoded.*save it as an 8-bit PNG"):
        prepared(tiff(struct.pack("<2d", 0, 1), 64, 3))


@pytest.mark.parametrize("axes", [(0, 1), (1, 0)])
def test_a_thin_strip_gives_its_middle(axes, prepared):
    strip = np.zeros((1, 1_000_000), np.uint8)
    strip[0, 499_990:500_010] = 200
    found = prepared(Image.fromarray(strip.transpose(axes)), (224, 224))
    np.testing.assert_allclose(found, np.full((224, 224, 3), 200), atol=1e-3)


def test_a_huge_jpeg_is_decoded_smaller(prepared, monkeypatch):
    monkeypatch.setattr("autotune.datasets.decoding._MOST_PIXELS", 2000)
    assert prepared(Image.new("L", (80, 80), 70), suffix="jpg").mean() == pytest.approx(70)
    with pytest.raises(AutotuneError, match="too many pixels"):
        prepared(Image.new("L", (80, 80), 70))


def with_size(png, width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda png: png[:100], "truncated"),
        (lambda png: b"", "no known format"),
        (lambda png: b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "no known format"),
        (lambda png: with_size(png, 9000, 9000), "too many pixels"),
        (lambda png: with_size(png, 100_000, 100_000), "too many pixels"),
        (lambda png: with_size(png, 1, 60_000_000), "too many pixels"),
    ],
)
def test_bad_files_are_named(damage, cause, tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "bad.png")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(AutotuneError, match=f"bad.png.*{cause}"):
        ImageInput(PRESETS["raw"], 4, 4).prepare(str(path))


def test_nearest_keeps_the_values(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "image.png")
    wanted = ImageInput(replace(PRESETS["raw"], interpolation="nearest"), 12, 20, 3, True, np.dtype(np.uint8))
    np.testing.assert_array_equal(wanted.prepare(str(path)), PIXELS.repeat(2, 0).repeat(2, 1))
