"""Images of every kind, as a model's input. Expected values are worked out by hand."""

import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from autotune import AutotuneError
from autotune.classify.images import ImageInput
from autotune.classify.presets import PRESETS

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)


@pytest.fixture
def prepared(tmp_path):
    def prepare(image, size=(4, 4), preset="raw", suffix="png", channels=3, **saving):
        image.save(path := tmp_path / f"image.{suffix}", **saving)
        return ImageInput(PRESETS[preset], *size, channels, channels_last=True).prepare(str(path))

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
        ("LA", (70, 9), "png", 70),
        ("P", (10, 20, 30), "gif", (10, 20, 30)),
        ("RGBA", (10, 20, 30, 0), "png", (10, 20, 30)),
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
        ("I;16", 257 * 70, "png", 70),
        ("I;16", 255, "png", 1),
        ("I;16B", 257 * 70, "tif", 70),
        ("I;16", 257 * 70, "pgm", 70),
        ("I", 257 * 70, "tif", 70),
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


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(orientation, suffix, prepared):
    # EXIF names the sides of the scene that the file's first row and first column show.
    rows, columns = [(1, 1), (1, -1), (-1, -1), (-1, 1)][(orientation - 1) % 4]
    stored = PIXELS[::rows, ::columns].swapaxes(0, 1) if orientation > 4 else PIXELS[::rows, ::columns]
    exif = Image.Exif()
    exif[0x0112] = orientation
    np.testing.assert_allclose(prepared(Image.fromarray(stored), (6, 10), suffix=suffix, exif=exif), PIXELS, atol=1e-3)


@pytest.mark.parametrize("axes", [(0, 1), (1, 0)])
def test_a_thin_strip_gives_its_middle(axes, prepared):
    strip = np.zeros((1, 1_000_000), np.uint8)
    strip[0, 499_990:500_010] = 200
    found = prepared(Image.fromarray(strip.transpose(axes)), (224, 224))
    np.testing.assert_allclose(found, np.full((224, 224, 3), 200), atol=1e-3)


def test_a_huge_jpeg_is_decoded_smaller(prepared, monkeypatch):
    monkeypatch.setattr("autotune.classify.decoding._MOST_PIXELS", 2000)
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
