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
_OTHER_ORIENTATION = (
    "This image has its orientation in XMP or in a PNG's text, which serving_bytes cannot apply. "
    "Turn it upright first."
)
_DARK = "A PNG of 16 bits has values of 14 bits or fewer. Save it with 8 bits."
_TRANSPARENT_GIF = "This GIF has transparency, which serving_bytes cannot apply. Send it as a PNG."
_XMP_KEY = b"XML:com.adobe.xmp\0"
_EXIF_TEXT_KEY = b"Raw profile type exif\0"
# What precedes an orientation's digit: in XMP, and in hexadecimal EXIF of either byte order.
_BEFORE_ORIENTATION = (
    b'tiff:Orientation="',
    b"tiff:Orientation>",
    b"0112000300000001000",
    b"12010300010000000",
)
_GIF_FLAGS = 10
_GIF_HEADER = 13
_GIF_EXTENSION = 0x21
_GIF_CONTROL = 0xF9


def decoded(file: tf.Tensor, channels: int, pixel_range: PixelRange | None) -> tf.Tensor:
    """Decodes a file's bytes to float32 pixels in 0-255, upright and on white."""
    orientation = _orientation(_exif(file))
    checks = [
        tf.debugging.Assert(_is_srgb(file), [_OTHER_COLOURS]),
        tf.debugging.Assert((orientation > 0) | ~_is_turned_by_text(file), [_OTHER_ORIENTATION]),
        tf.debugging.Assert(~_is_transparent_gif(file), [_TRANSPARENT_GIF]),
    ]
    with tf.control_dependencies(checks):
        file = tf.identity(file)
    pixels = tf.case(
        [
            (_starts_with(file, b"\xff\xd8\xff"), lambda: _jpeg(file)),
            (_starts_with(file, b"\x89PNG"), lambda: _png(file, pixel_range)),
            (_starts_with(file, b"BM"), lambda: _bmp(file)),
        ],
        default=lambda: _on_white(_first_frame(file)),
    )
    pixels = tf.ensure_shape(_upright(pixels, orientation), [None, None, 3])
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


def _is_turned_by_text(file: tf.Tensor) -> tf.Tensor:
    """Whether XMP, or EXIF that a PNG holds as text, gives any orientation but the upright one.

    Whether Pillow follows XMP depends on its version, so no one answer would match `predict`.
    """

    def with_png_texts() -> tf.Tensor:
        packed = (
            b"iTXt" + _XMP_KEY + b"\1\0\0\0",
            b"zTXt" + _XMP_KEY + b"\0",
            b"zTXt" + _EXIF_TEXT_KEY + b"\0",
        )
        texts = [_after(file, b"tEXt" + _EXIF_TEXT_KEY), *(_inflated(file, x) for x in packed)]
        return file + tf.strings.regex_replace(tf.strings.join(texts), "\n", "")

    text = tf.cond(_starts_with(file, b"\x89PNG"), with_png_texts, lambda: file)
    digits = tf.concat([_bytes(_after(text, x), 1) for x in _BEFORE_ORIENTATION], 0) - ord("0")
    return tf.reduce_any((digits >= 2) & (digits <= 8))


def _inflated(file: tf.Tensor, start: bytes) -> tf.Tensor:
    """The compressed rest of the PNG chunk whose type and first bytes are `start`, if any."""
    parts = tf.strings.split(file + start, start, maxsplit=1)

    def inflated() -> tf.Tensor:
        size = tf.reduce_sum(_bytes(tf.strings.substr(parts[0], -3, 3), 3) * (1 << 16, 1 << 8, 1))
        return tf.io.decode_compressed(
            tf.strings.substr(parts[1], 0, size + 4 - len(start)), "ZLIB"
        )

    return tf.cond(parts[1] == b"", lambda: tf.constant(b""), inflated)


def _is_transparent_gif(file: tf.Tensor) -> tf.Tensor:
    """Whether a GIF's first frame has a transparent colour, which TensorFlow does not report."""

    def from_extensions() -> tf.Tensor:
        size = tf.strings.length(file)
        data = tf.io.decode_raw(file + bytes(1), tf.uint8)

        def at(place: tf.Tensor | int) -> tf.Tensor:
            return tf.cast(data[tf.minimum(place, size)], tf.int32)

        def past_extension(place: tf.Tensor, found: tf.Tensor) -> list[tf.Tensor]:
            found |= (at(place + 1) == _GIF_CONTROL) & (at(place + 3) % 2 == 1)
            (end,) = tf.while_loop(lambda x: at(x) > 0, lambda x: [x + at(x) + 1], [place + 2])
            return [end + 1, found]

        flags = at(_GIF_FLAGS)
        palette_size = (flags // 128) * 3 * 2 ** (flags % 8 + 1)
        start = [_GIF_HEADER + palette_size, tf.constant(False)]
        return tf.while_loop(lambda x, _: at(x) == _GIF_EXTENSION, past_extension, start)[1]

    return tf.cond(_starts_with(file, b"GIF8"), from_extensions, lambda: tf.constant(False))


def _exif(file: tf.Tensor) -> tf.Tensor:
    return tf.case(
        [
            (_starts_with(file, b"\xff\xd8\xff"), lambda: _after(file, b"Exif\0\0")),
            (_starts_with(file, b"\x89PNG"), lambda: _after(file, b"eXIf")),
            (_starts_with(file, b"RIFF"), lambda: _after(file, b"EXIF", 4)),
        ],
        default=lambda: tf.constant(b""),
    )


def _jpeg(file: tf.Tensor) -> tf.Tensor:
    return tf.io.decode_jpeg(file, 3, dct_method="INTEGER_ACCURATE")


def _fills_16_bits(pixels: tf.Tensor) -> tf.Tensor:
    """Whether the colours go beyond 14 bits, but for one value that a stuck pixel may have."""
    colours = pixels[..., :3]
    least = tf.reduce_min(colours)
    most = tf.reduce_max(colours)
    second = tf.reduce_max(tf.where(colours < most, colours, least))
    return (tf.where(second > least, second, most) >= 2**14) | (most == 0)


def _png(file: tf.Tensor, pixel_range: PixelRange | None) -> tf.Tensor:
    header = _bytes(file, _PNG_COLOUR_TYPE + 1)
    depth = header[_PNG_DEPTH]
    kind = header[_PNG_COLOUR_TYPE]

    def narrowed() -> tf.Tensor:
        values = tf.cast(tf.io.decode_png(file, 4, tf.uint16), tf.float64)
        if pixel_range is None:
            with tf.control_dependencies([tf.debugging.Assert(_fills_16_bits(values), [_DARK])]):
                values = tf.identity(values)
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
    return _on_white(pixels)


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


def _upright(pixels: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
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
