"""Files of more than 8 bits, as other programs write them: exact, or refused."""

import io
import itertools
import struct
import zlib

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from ipu_train.data.images.decoding import read_image
from ipu_train.data.images.formats import UnreadableError, open_image
from ipu_train.data.images.pixel_range import levels_of, range_of, to_8_bits, warn_of_lost_levels
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.runs.legacy.preprocessing import Format2Preprocessing


def noise(dtype, channels=1):
    generator, shape = np.random.default_rng(0), (5, 7, channels)
    if np.dtype(dtype).kind == "f":
        return generator.uniform(-50, 300, shape).astype(dtype)
    return generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)


def tiff(values, order="<", compressed=False, planar=False, photometric=None, extra=()):
    """Pillow writes few of these kinds."""
    height, width, channels = values.shape
    values = values.astype(values.dtype.newbyteorder(order))
    strips = [x.tobytes() for x in (np.moveaxis(values, -1, 0) if planar else [values])]
    strips = [zlib.compress(x) if compressed else x for x in strips]
    tags = {
        256: [width],
        257: [height],
        258: [8 * values.itemsize] * channels,
        259: [8 if compressed else 1],
        262: [(2 if channels > 2 else 1) if photometric is None else photometric],
        273: list(itertools.accumulate(map(len, strips[:-1]), initial=8)),
        277: [channels],
        278: [height],
        279: list(map(len, strips)),
        284: [1 + planar],
        **({338: extra} if extra else {}),
        339: ["uif".index(values.dtype.kind) + 1] * channels,
    }
    body, entries = b"".join(strips), b""
    for tag, numbers in tags.items():
        field = struct.pack(f"{order}{len(numbers)}H", *numbers)
        if len(field) > 4:
            field, body = struct.pack(f"{order}I", 8 + len(body)), body + field
        entries += struct.pack(f"{order}HHI4s", tag, 3, len(numbers), field)
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return start + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def ppm(values, white, plain=False):
    kind = (2 if plain else 5) + (values.shape[-1] == 3)
    text = " ".join(map(str, values.ravel())).encode()
    return b"P%d 7 5 %d\n" % (kind, white) + (text if plain else values.astype(">u2").tobytes())


def saved(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def values_in(data):
    return np.atleast_3d(open_image(io.BytesIO(data), 8)[2])


def read(tmp_path, data, pixel_range=None):
    (tmp_path / "x").write_bytes(data)
    return read_image(str(tmp_path / "x"), Preprocessing(8, 8, pixel_range=pixel_range))


@pytest.mark.parametrize("kind", ["u2", "i2", "u4", "i4", "f4", "u2 3"])
def test_a_tiff_gives_its_values_in_any_byte_order_compression_and_layout(kind):
    values = noise(kind[:2], int(kind[2:] or 1))
    for order, compressed, planar in itertools.product("<>", (False, True), (False, True)):
        is_beyond_pillow = (kind, order) == ("u4", ">") or (
            kind == "u2 3" and compressed and planar
        )
        if not is_beyond_pillow:
            found = values_in(tiff(values, order, compressed, planar))
            assert np.array_equal(found, values), (order, compressed, planar)


def test_signed_bytes_keep_their_order(tmp_path):
    values = noise("i1")
    assert (read(tmp_path, tiff(values)).pixels == values.astype(int) + 128).all()


@pytest.mark.parametrize("white", [4095, 65535])
@pytest.mark.parametrize(("channels", "plain"), [(1, False), (1, True), (3, False)])
def test_a_ppm_gives_its_values(white, channels, plain):
    values = noise("u2", channels) & white
    assert np.array_equal(values_in(ppm(values, white, plain)), values)


def test_a_png_with_opacity_gives_its_values_on_white(tmp_path):
    grey = np.uint16(7900 + np.arange(35).reshape(5, 7))
    opacity = np.where(grey == 7903, 0, 65535).astype(np.uint16)
    keyed = tf.io.encode_png(grey[..., None]).numpy()
    chunk = b"tRNS" + struct.pack(">H", 7903)
    keyed = keyed[:33] + struct.pack(">I6sI", 2, chunk, zlib.crc32(chunk)) + keyed[33:]
    for data in (tf.io.encode_png(np.dstack([grey, opacity])).numpy(), keyed):
        pixels = read(tmp_path, data, (7900, 8155)).pixels
        assert (pixels == np.where(opacity, grey - 7900, 255)[..., None]).all()


def test_a_jpeg_2000_gives_grey_values_and_deep_colour_is_refused(tmp_path):
    values = noise("u2")
    for signed in (False, True):
        data = saved(Image.fromarray(values[..., 0]), "JPEG2000", signed=signed)
        assert np.array_equal(values_in(data), values.view("i2" if signed else "u2"))
    colour = saved(Image.new("RGB", (7, 5)), "JPEG2000", no_jp2=True)
    with pytest.raises(UnreadableError, match=r"JPEG 2000 with 3 channels of 16 bits"):
        read(tmp_path, colour.replace(b"\7\1\1" * 3, b"\x0f\1\1" * 3))


def test_images_of_which_pillow_gives_only_8_bits_are_refused(tmp_path):
    colour = noise("u2", 3)
    files = [
        tiff(colour, compressed=True, planar=True),
        tiff(noise("u2", 4), photometric=5),
        tiff(noise("u2", 4), extra=[1]),
        ppm(colour, 65535, plain=True),
        saved(Image.new("L", (7, 5)), "SGI", bpc=2),
    ]
    for data in files:
        with pytest.raises(UnreadableError, match=r"16-bit .* Save it as"):
            read(tmp_path, data)
        # A run of an earlier format goes on with the pixels that it had.
        assert read_image(str(tmp_path / "x"), Format2Preprocessing(8, 8)).size == (7, 5)


@pytest.mark.parametrize("compressed", [False, True])
def test_a_tiff_in_which_0_is_white_is_read_as_a_viewer_shows_it(compressed):
    values = noise("u2")
    assert np.array_equal(values_in(tiff(values, "<", compressed, photometric=0)), 65535 - values)


def test_a_tiff_of_several_pages_is_refused_but_one_with_a_preview_is_read(tmp_path):
    page, preview = Image.new("L", (8, 6), 200), Image.new("L", (4, 3))
    with pytest.raises(UnreadableError, match="several pages"):
        read(tmp_path, saved(page, "TIFF", save_all=True, append_images=[page]))
    pixels = read(tmp_path, saved(page, "TIFF", save_all=True, append_images=[preview])).pixels
    assert np.array_equal(pixels, np.full((6, 8, 3), 200))


@pytest.mark.parametrize(
    ("values", "options", "named"),
    [
        (noise("f4", 3), {}, "3 channels of 32-bit floats"),
        (noise("f8"), {}, "1 grey channel of 64-bit floats"),
        (noise("f2"), {}, "16-bit floats"),
        (noise("i2", 3), {}, "3 channels of 16-bit signed integers"),
        (noise("u4"), {"order": ">"}, "big-endian TIFF"),
        (noise("u2", 4), {"photometric": 5, "planar": True}, "4 planar channels"),
        (noise("u1", 2), {"planar": True, "compressed": True, "extra": [2]}, "2 planar grey"),
        (
            noise("u2", 3),
            {"photometric": 1, "planar": True, "compressed": True, "extra": [0, 0]},
            "3 planar grey channels",
        ),
    ],
)
def test_other_tiffs_are_refused_by_their_kind(tmp_path, values, options, named):
    with pytest.raises(UnreadableError, match="Save it as") as raised:
        read(tmp_path, tiff(values, **options))
    assert named in str(raised.value)


@pytest.mark.parametrize("marks", [[-9999], [0], [65535], [-32768, 32767]])
@pytest.mark.parametrize("marked", [1, 9])
def test_a_mark_for_missing_data_does_not_flatten_the_range(caplog, marks, marked):
    frames = np.random.default_rng(0).uniform(270, 310, (9, 32, 32))
    for side, mark in enumerate(marks):
        frames[:marked, 12 * side :][:, :12] = mark
    levels = np.array([levels_of(x) for x in frames])
    low, high = range_of(levels)
    assert 229 < low < 271 < 309 < high < 351
    warn_of_lost_levels(levels, (low, high))
    assert not caplog.text
    warn_of_lost_levels(levels, (-9999, 65535))
    assert "9 images keep fewer than 8 grey levels" in caplog.text


def test_even_patches_that_differ_between_images_stay_apart():
    frames = np.random.default_rng(0).uniform(990, 1010, (4, 32, 32))
    frames[:2, :9], frames[2:, :9] = 20000, 40000
    pixels = to_8_bits(frames, range_of(np.array([levels_of(x) for x in frames])))
    assert pixels[0, -1, 0] + 100 < pixels[0, 0, 0] < pixels[2, 0, 0] - 100
