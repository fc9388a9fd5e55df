"""What `data.images.decoding` does to an image file, in TensorFlow's operations, for serving."""

from __future__ import annotations

import tensorflow as tf

from ipu_train.data.images.pixel_range import PixelRange
from ipu_train.data.preprocessing import LUMA

_PNG_DEPTH = 24
_PNG_COLOUR_TYPE = 25
_PNG_GREY = 0
_BMP_HEADER = 14
_BMP_DEPTH = 28
_BMP_COMPRESSION = 30
_BMP_ALPHA_MASK = 69
_ORIENTATION_TAG = 0x0112
_EXIF_ENTRY = 12
_LONGEST_EXIF = 1 << 16
# How the red of sRGB begins in a profile, and the leading byte of its next number.
_SRGB_RED_X = b"XYZ " + bytes(6) + b"\x6f"
_SRGB_RED_Y = 0x38
_OTHER_COLOURS = (
    "This image has a colour profile other than sRGB, which serving_bytes cannot apply. Convert "
    "it to sRGB first."
)


def decoded(file: tf.Tensor, channels: int, pixel_range: PixelRange | None) -> tf.Tensor:
    """Decodes a file's bytes to float32 pixels in 0-255, upright and on white."""
    with tf.control_dependencies([tf.debugging.Assert(_is_srgb(file), [_OTHER_COLOURS])]):
        file = tf.identity(file)
    pixels = tf.case(
        [
            (_starts_with(file, b"\xff\xd8\xff"), lambda: _jpeg(file)),
            (_starts_with(file, b"\x89PNG"), lambda: _png(file, pixel_range)),
            (_starts_with(file, b"BM"), lambda: _bmp(file)),
        ],
        default=lambda: _upright(_on_white(_first_frame(file)), _after(file, b"EXIF", 4)),
    )
    pixels = tf.ensure_shape(pixels, [None, None, 3])
    if channels == 1:
        luma = tf.reduce_sum(tf.cast(pixels, tf.int32) * LUMA, axis=-1, keepdims=True)
        pixels = (luma + (1 << 15)) // (1 << 16)
    return tf.cast(pixels, tf.float32)


def _is_srgb(file: tf.Tensor) -> tf.Tensor:
    """Whether the file has no colour profile, or one with the red of sRGB."""

    def from_png() -> tf.Tensor:
        before_pixels = tf.strings.split(file, b"IDAT", maxsplit=1)[0]
        parts = tf.strings.split(before_pixels + b"iCCP", b"iCCP", maxsplit=1)

        def inflated() -> tf.Tensor:
            size = _bytes(tf.strings.substr(parts[0], -4, 4), 4)
            chunk = tf.strings.substr(parts[1], 0, tf.reduce_sum(size * (0, 1 << 16, 1 << 8, 1)))
            return tf.io.decode_compressed(tf.strings.split(chunk, b"\0\0", 1)[1], "ZLIB")

        return tf.cond(parts[1] == b"", lambda: tf.constant(b""), inflated)

    def from_others() -> tf.Tensor:
        is_webp = _starts_with(file, b"RIFF") & (
            tf.strings.substr(file + bytes(34), 30, 4) == b"ICCP"
        )
        return tf.where(is_webp, _after(file, b"ICCP"), _after(file, b"ICC_PROFILE\0"))

    profile = tf.cond(_starts_with(file, b"\x89PNG"), from_png, from_others)
    red = _bytes(_after(profile, _SRGB_RED_X, 1), 3)
    return (profile == b"") | (red[2] == _SRGB_RED_Y)


def _jpeg(file: tf.Tensor) -> tf.Tensor:
    pixels = tf.io.decode_jpeg(file, 3, dct_method="INTEGER_ACCURATE")
    return _upright(pixels, _after(file, b"Exif\0\0"))


def _png(file: tf.Tensor, pixel_range: PixelRange | None) -> tf.Tensor:
    header = _bytes(file, _PNG_COLOUR_TYPE + 1)
    depth = header[_PNG_DEPTH]
    kind = header[_PNG_COLOUR_TYPE]

    def narrowed() -> tf.Tensor:
        values = tf.cast(tf.io.decode_png(file, 4, tf.uint16), tf.float64)
        low, high = pixel_range or (0, 65535)
        scaled = tf.clip_by_value(tf.round((values - low) * (255 / (high - low))), 0, 255)
        # Opacity keeps its high byte. Without a range, so does all but plain grey.
        is_scaled = (kind == _PNG_GREY) | bool(pixel_range)
        return tf.cast(tf.where(is_scaled & (tf.range(4) < 3), scaled, values // 256), tf.uint8)

    # Asked for opacity that a file of under 8 bits lacks, TensorFlow makes it nearly transparent.
    chunks = tf.strings.split(file, b"IDAT", maxsplit=1)[0]
    is_opaque = (depth < 8) & (_after(chunks, b"tRNS") == b"")
    pixels = tf.case(
        [(depth > 8, narrowed), (is_opaque, lambda: tf.io.decode_png(file, 3))],
        default=lambda: tf.io.decode_png(file, 4),
    )
    return _upright(_on_white(pixels), _after(file, b"eXIf"))


def _bmp(file: tf.Tensor) -> tf.Tensor:
    """Decodes a BMP. TensorFlow alone ignores a palette, and takes any fourth byte for opacity."""
    pixels = _first_frame(file)
    header = _bytes(file, 2048)

    def from_palette() -> tf.Tensor:
        palette = tf.reshape(header[_BMP_HEADER + header[_BMP_HEADER] :][:1024], [256, 4])
        return tf.gather(tf.cast(palette[:, 2::-1], tf.uint8), tf.cast(pixels[..., 0], tf.int32))

    has_alpha = (header[_BMP_COMPRESSION] > 0) & (header[_BMP_HEADER] >= 56)
    return tf.case(
        [
            (header[_BMP_DEPTH] == 8, from_palette),
            (has_alpha & (header[_BMP_ALPHA_MASK] > 0), lambda: _on_white(pixels)),
        ],
        default=lambda: pixels[..., :3],
    )


def _first_frame(file: tf.Tensor) -> tf.Tensor:
    return tf.io.decode_image(file, expand_animations=False)


def _on_white(pixels: tf.Tensor) -> tf.Tensor:
    """Puts pixels of three or four channels on a white ground."""
    colours = tf.cast(pixels[..., :3], tf.int32)
    opacity = tf.reduce_min(tf.cast(pixels[..., 3:], tf.int32), axis=-1, keepdims=True)
    return tf.cast(255 - ((255 - colours) * tf.minimum(opacity, 255) + 127) // 255, tf.uint8)


def _upright(pixels: tf.Tensor, exif: tf.Tensor) -> tf.Tensor:
    orientation = _orientation(exif)

    def is_among(*values: int) -> tf.Tensor:
        return tf.reduce_any(tf.equal(orientation, values))

    turned = tf.cond(is_among(5, 6, 7, 8), lambda: tf.transpose(pixels, [1, 0, 2]), lambda: pixels)
    return tf.reverse(turned, tf.where([is_among(3, 4, 7, 8), is_among(2, 3, 6, 7)])[:, 0])


def _orientation(exif: tf.Tensor) -> tf.Tensor:
    """Reads the orientation tag of the first EXIF directory, or 0 if there is none."""
    data = _bytes(exif, _LONGEST_EXIF)
    is_little_endian = _starts_with(exif, b"II*\0")

    def short_at(offset: tf.Tensor) -> tf.Tensor:
        first, second = (tf.gather(data, (offset + x) % _LONGEST_EXIF) for x in (0, 1))
        return tf.where(is_little_endian, first + 256 * second, 256 * first + second)

    directory = short_at(tf.where(is_little_endian, 4, 6))
    entries = directory + 2 + _EXIF_ENTRY * tf.range(short_at(directory))
    is_exif = is_little_endian | _starts_with(exif, b"MM\0*")
    is_orientation = is_exif & (short_at(entries) == _ORIENTATION_TAG)
    return tf.reduce_sum(tf.where(is_orientation, short_at(entries + 8), 0))


def _starts_with(file: tf.Tensor, signature: bytes) -> tf.Tensor:
    return tf.strings.substr(file, 0, len(signature)) == signature


def _after(file: tf.Tensor, marker: bytes, skipped: int = 0) -> tf.Tensor:
    """What follows the first `marker` and `skipped` more bytes, if anything does."""
    rest = tf.strings.split(file + marker + bytes(skipped), marker, maxsplit=1)[1]
    return tf.strings.substr(rest, skipped, _LONGEST_EXIF)


def _bytes(file: tf.Tensor, count: int) -> tf.Tensor:
    """Gives the first `count` bytes as integers, padded with zeros."""
    return tf.cast(tf.io.decode_raw(file, tf.uint8, fixed_length=count), tf.int32)
