"""`serving_bytes` decodes an image file to the pixels that `predict` does."""

import io
import struct

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, PngImagePlugin

from ipu_train.compat.common import KERAS_3
from ipu_train.data.images.decoding import read_image
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.results.export.decoding import decoded

XMP = "XML:com.adobe.xmp"
EXIF_TEXT = "Raw profile type exif"


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def with_text(image, key, text, is_compressed=False, **options):
    chunks = PngImagePlugin.PngInfo()
    (chunks.add_itxt if key == XMP else chunks.add_text)(key, text, zip=is_compressed)
    return encoded(image, "PNG", pnginfo=chunks, **options)


def exif_as_text(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    digits = exif.tobytes().hex()
    return f"\nexif\n{len(digits) // 2}\n{digits[:40]}\n{digits[40:]}\n"


def image_files():
    rgba = Image.fromarray(np.random.default_rng(0).integers(0, 256, (11, 14, 4), np.uint8))
    rgb, deep = rgba.convert("RGB"), np.random.default_rng(1).integers(0, 1 << 16, (11, 14, 4))
    for mode in ("1", "L", "LA", "P", "RGB", "RGBA"):
        yield f"{mode}.png", encoded(rgba.convert(mode), "PNG")
    yield "few colours.png", encoded(rgb.quantize(4), "PNG")
    yield "few keyed colours.png", encoded(rgb.quantize(4), "PNG", transparency=2)
    for mode in ("L", "P", "RGB"):
        image = rgb.convert(mode)
        yield f"keyed {mode}.png", encoded(image, "PNG", transparency=image.getpixel((3, 2)))
    for channels in (1, 2, 3, 4):
        yield f"deep {channels}.png", tf.io.encode_png(np.uint16(deep[..., :channels])).numpy()
    for mode in ("L", "RGB"):
        yield f"{mode}.jpg", encoded(rgb.convert(mode), "JPEG")
    yield "progressive.jpg", encoded(rgb, "JPEG", progressive=True)
    for mode in ("L", "P", "RGB", "RGBA"):
        yield f"{mode}.bmp", encoded((rgba if "A" in mode else rgb).convert(mode), "BMP")
    yield "frames.gif", encoded(rgb, "GIF", save_all=True, append_images=[rgb.rotate(180)])
    kinds = ["JPEG", "PNG", *["WEBP"] * KERAS_3]
    for orientation in range(10):
        exif = Image.Exif()
        exif[0x010F], exif[0x0112] = "A camera", orientation
        for kind in kinds:
            yield f"turned {orientation}.{kind}", encoded(rgb, kind, exif=exif, lossless=True)
    little_endian = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 0x0112, 3, 1, 6, 0)
    yield "little-endian.jpg", encoded(rgb, "JPEG", exif=little_endian)
    yield "damaged.jpg", encoded(rgb, "JPEG", exif=b"Exif\0\0MM\0*\xff\xff\xff\xff")
    exif[0x0112] = 3
    yield "exif before xmp.png", with_text(rgb, XMP, 'tiff:Orientation="6"', exif=exif)
    yield "upright xmp.png", with_text(rgb, XMP, 'tiff:Orientation="1"', is_compressed=True)
    yield "upright text.png", with_text(rgb, EXIF_TEXT, exif_as_text(1), is_compressed=True)
    yield "looping.gif", encoded(rgb, "GIF", loop=0, duration=50, comment="!")
    if KERAS_3:
        yield "alpha.webp", encoded(rgba, "WEBP", lossless=True)
        yield "lossy.webp", encoded(rgb, "WEBP")


@pytest.mark.parametrize(("channels", "pixel_range"), [(3, None), (1, (9000.0, 50000.0))])
def test_serving_decodes_a_file_as_predict_does(tmp_path, channels, pixel_range):
    decode = tf.function(lambda x: decoded(x, channels, pixel_range), autograph=False)
    differing = []
    for name, content in image_files():
        (tmp_path / name).write_bytes(content)
        expected = read_image(
            str(tmp_path / name), Preprocessing(4096, 4096, None, channels, pixel_range)
        ).pixels
        if not np.array_equal(decode(tf.constant(content)), expected):
            differing.append(name)
    assert not differing
    for damaged in (b"", b"not an image", content[:30]):
        with pytest.raises(tf.errors.InvalidArgumentError):
            decode(tf.constant(damaged))


def test_serving_refuses_what_it_would_show_otherwise_than_predict():
    decode = tf.function(lambda x: decoded(x, 3, None), autograph=False)
    image = Image.new("RGB", (4, 3), "red")
    jpeg = encoded(image, "JPEG")
    xmp = b"http://ns.adobe.com/xap/1.0/\0<tiff:Orientation>8</tiff:Orientation>"
    turned = [jpeg[:2] + b"\xff\xe1" + struct.pack(">H", len(xmp) + 2) + xmp + jpeg[2:]]
    for is_compressed in (False, True):
        turned.append(with_text(image, XMP, 'tiff:Orientation="6"', is_compressed))
        turned.append(with_text(image, EXIF_TEXT, exif_as_text(6), is_compressed))
    for content in turned:
        with pytest.raises(tf.errors.InvalidArgumentError, match="Turn it upright"):
            decode(tf.constant(content))
    for bits in (8, 14):
        dark = np.arange(256, dtype=np.uint16).reshape(16, 16, 1) << bits - 8
        dark[0, 0] = 65535
        with pytest.raises(tf.errors.InvalidArgumentError, match="Save it with 8 bits"):
            decode(tf.io.encode_png(dark))
    for options in ({}, {"loop": 0}):
        content = encoded(image.quantize(2), "GIF", transparency=0, **options)
        with pytest.raises(tf.errors.InvalidArgumentError, match="GIF has transparency"):
            decode(tf.constant(content))
