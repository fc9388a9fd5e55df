"""A user's own pictures and folders."""

import shutil
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import ipu_train
from ipu_train.data.holdout import hold_out
from ipu_train.data.images import formats, store
from ipu_train.data.images.decoding import read_image as read_with_facts
from ipu_train.data.images.formats import UnreadableError
from ipu_train.data.images.pixel_range import levels_of, range_of
from ipu_train.data.images.store import FolderImages
from ipu_train.data.loading import load_data, measured_range
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.runs.legacy.preprocessing import Format2Preprocessing, Format3Preprocessing
from tests.commands import run_python, settings_of, short_run, summary, write_pictures
from tests.data.test_data_files import contents

ORANGE, GREY, WHITE = (250, 120, 10), (100, 100, 100), (255, 255, 255)


def flat(mode, colour):
    return Image.new(mode, (9, 6), colour)


def load(path, seed=0, **options):
    settings = settings_of(dataset="folder", dataset_path=path, image_size=8, **options)
    return hold_out(load_data(settings.data, seed), settings.data.validation_share)


def read_image(path, size, kind=Preprocessing, **kwargs):
    """A `size` of None is the image's own."""
    return read_with_facts(path, kind(size or 4096, size or 4096, **kwargs)).pixels


@pytest.mark.parametrize(
    ("image", "kind", "options", "shown"),
    [
        *(
            (flat("RGB", ORANGE), kind, {}, ORANGE)
            for kind in "JPEG PNG WEBP BMP GIF TIFF PPM JPEG2000 PCX SGI DDS".split()
        ),
        (flat("L", 100), "JPEG", {}, GREY),
        (flat("1", 1), "PNG", {}, WHITE),
        (flat("RGB", ORANGE).quantize(), "PNG", {}, ORANGE),
        (flat("RGB", ORANGE).quantize(), "PNG", {"transparency": 0}, WHITE),
        (flat("RGBA", (0, 0, 0, 0)), "PNG", {}, WHITE),
        (flat("LA", (0, 155)), "PNG", {}, GREY),
        (flat("RGB", ORANGE).convert("CMYK"), "JPEG", {}, ORANGE),
        (flat("I;16", 100 * 257), "PNG", {}, GREY),
        (flat("I;16", 100 * 257), "TIFF", {}, GREY),
        (flat("F", 100 / 255), "TIFF", {}, GREY),
        (
            flat("RGB", ORANGE),
            "GIF",
            {"save_all": True, "append_images": [flat("RGB", GREY)]},
            ORANGE,
        ),
        (flat("RGB", ORANGE), "JPEG", {"icc_profile": b"damaged"}, ORANGE),
    ],
    ids=lambda value: getattr(value, "mode", None),
)
def test_any_format_and_mode_is_read_by_its_content(tmp_path, image, kind, options, shown):
    image.save(tmp_path / "x.jpg", kind, **options)
    pixels = read_image(str(tmp_path / "x.jpg"), 8)
    assert pixels.shape == (6, 9, 3)
    assert np.abs(pixels.astype(int) - shown).max() <= 4


@pytest.mark.parametrize(("size", "kind"), [(512, Preprocessing), (8, Format2Preprocessing)])
def test_a_photo_is_turned_upright_and_reduced(tmp_path, size, kind):
    pixels, exif = np.zeros((2100, 4200), np.uint8), Image.Exif()
    pixels[:, :2100], exif[0x0112] = 255, 6  # Shown turned clockwise, so its left is on top.
    Image.fromarray(pixels).save(tmp_path / "x.jpg", exif=exif)
    read = read_image(str(tmp_path / "x.jpg"), size, kind, channels=1)
    assert read.shape == (2048, 1024, 1)
    assert read[:1000].min() > 245
    assert read[-1000:].max() < 10


def test_too_many_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_PIXELS", 50)
    flat("L", 0).save(tmp_path / "x.png")
    with pytest.raises(UnreadableError, match="9 x 6 is over 50 pixels"):
        read_image(str(tmp_path / "x.png"), 8)


def test_importing_changes_no_global_of_pillows():
    run_python(
        "import warnings, numpy; from PIL import Image\n"
        "before = Image.MAX_IMAGE_PIXELS, list(warnings.filters)\n"
        "import ipu_train.data.images.decoding\n"
        "assert (Image.MAX_IMAGE_PIXELS, warnings.filters) == before"
    )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("JPEG", {}),
        ("PNG", {}),
        ("WEBP", {}),
        ("TIFF", {"compression": "tiff_lzw"}),
        ("GIF", {"disposal": 2}),
    ],
)
def test_a_picture_over_pillows_limit_is_read(tmp_path, monkeypatch, kind, options):
    path = str(tmp_path / "x.jpg")
    flat("RGB", ORANGE).save(path, kind, **options)
    expected = read_image(path, 8)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert np.array_equal(read_image(path, 8), expected)
    assert Image.MAX_IMAGE_PIXELS == 10


def test_a_picture_over_both_limits_is_refused_with_ours(tmp_path):
    path = tmp_path / "x.bmp"
    flat("RGB", ORANGE).save(path)
    path.write_bytes(
        path.read_bytes().replace(struct.pack("<2i", 9, 6), struct.pack("<2i", 20_000, 20_000))
    )
    with pytest.raises(UnreadableError, match="20000 x 20000 is over 250,000,000 pixels"):
        read_image(str(path), None)


def test_clutter_is_passed_over(tmp_path):
    write_pictures(tmp_path)
    for name in (".ipynb_checkpoints", "__MACOSX", "red/.thumbnails", "red/@eaDir"):
        shutil.copytree(tmp_path / "blue", tmp_path / name)
    for name in ("README.txt", "red/Thumbs.db", "red/._1.png", "red/desktop.ini", ".DS_Store"):
        (tmp_path / name).write_bytes(b"clutter")
    (tmp_path / "red" / "loop").symlink_to(tmp_path / "red")
    (tmp_path / "red" / "0.png").rename(tmp_path / "red" / "no suffix")
    data = load(tmp_path)
    assert (data.classes, len(data.train), len(data.validation)) == (["blue", "red"], 16, 4)


def test_the_held_out_share_is_stratified_and_disjoint_whatever_the_seed(tmp_path):
    write_pictures(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "moved")

    def held_out(path, seed):
        data = load(path, seed=seed, validation_share=0.3)
        (kept, _), (images, labels) = contents(data.train, 8), contents(data.validation, 8)
        assert labels.tolist() == [0, 0, 0, 1, 1, 1]
        assert len({x.tobytes() for x in (*kept, *images)}) == 20
        return images.tobytes()

    assert (
        held_out(tmp_path / "a", 1)
        == held_out(tmp_path / "moved", 1)
        == held_out(tmp_path / "a", 2)
    )


@pytest.mark.parametrize("name", ["val", "Validation", "valid", "test"])
def test_a_validation_folder_may_lack_a_class(tmp_path, name):
    write_pictures(tmp_path / "train")
    write_pictures(tmp_path / name, ["red"], count=3)
    assert contents(load(tmp_path).validation, 8)[1].tolist() == [1, 1, 1]


def test_train_may_be_a_class(tmp_path):
    write_pictures(tmp_path, ["bus", "train"])
    assert load(tmp_path).classes == ["bus", "train"]


def test_the_cache_changes_no_pixel(tmp_path, monkeypatch):
    write_pictures(tmp_path)
    cached = contents(load(tmp_path).train, 8)[0]
    monkeypatch.setattr(store, "MAX_CACHE_BYTES", 3000)
    assert (contents(load(tmp_path).train, 8)[0] == cached).all()


def test_every_unreadable_file_is_named_and_skipped_only_on_request(cli):
    write_pictures(Path("data"), count=12)
    Path("data/red/zeros.jpg").write_bytes(bytes(999))
    Path("data/red/empty.png").touch()
    Path("data/blue/cut.png").write_bytes(Path("data/blue/0.png").read_bytes()[:200])
    options = {"dataset": "folder", "dataset_path": "data", "validation": True}
    cli(*short_run(**options)).refused("zeros.jpg", "empty.png", "cut.png", "--skip-unreadable")
    assert not Path("run").exists()
    assert "cut.png" in cli.train(**options, skip_unreadable=True).err
    assert summary()["validation_examples"] == 4


@pytest.mark.parametrize(
    ("train", "validation", "phrase"),
    [(["a"], ["a"], "two or more"), (["a", "b"], ["c"], "no class c")],
)
def test_classes_that_cannot_be_trained(cli, train, validation, phrase):
    write_pictures(Path("data/train"), train)
    write_pictures(Path("data/val"), validation)
    cli(*short_run(dataset="folder", dataset_path="data")).refused(phrase)


def test_a_header_of_the_wrong_type_makes_a_picture_unreadable(tmp_path):
    path = tmp_path / "scan.tiff"
    Image.new("RGB", (4, 4)).save(path)
    strip_offsets_as_long, as_float = b"\x11\x01\x04\x00", b"\x11\x01\x0b\x00"
    path.write_bytes(path.read_bytes().replace(strip_offsets_as_long, as_float))
    with pytest.raises(UnreadableError):
        read_image(str(path), 4)


@pytest.mark.parametrize("kind", ["AVIF", "HEIF"])
def test_phone_formats(tmp_path, kind):
    heif = pytest.importorskip("pillow_heif")
    path = str(tmp_path / "x.heic")
    if kind == "HEIF":
        heif.from_pillow(Image.new("RGB", (64, 32), ORANGE)).save(path)
    else:
        Image.new("RGB", (64, 32), ORANGE).save(path, kind)
    assert np.abs(read_image(path, None) - np.full((32, 64, 3), ORANGE)).max() <= 4
    assert "HEIF" not in Image.OPEN


def test_heic_without_its_extra_gives_the_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    (tmp_path / "x.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(99))
    with pytest.raises(UnreadableError, match=r"pip install ..\[heic\]"):
        read_image(str(tmp_path / "x.heic"), 8)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_last_bytes_but_not_a_part_of_the_image(tmp_path, progressive):
    path = tmp_path / "x.jpg"
    for seed in range(12):
        noise = np.random.default_rng(seed).integers(0, 256, (48, 40 + seed, 3), np.uint8)
        Image.fromarray(noise).save(path, progressive=progressive)
        data, whole = path.read_bytes(), read_image(str(path), None)
        for lost in (1, 2, 3):
            path.write_bytes(data[:-lost])
            assert (read_image(str(path), None)[:30] == whole[:30]).all()
        path.write_bytes(data[: len(data) * 2 // 3])
        with pytest.raises(UnreadableError, match="truncated"):
            read_image(str(path), None)


def save_deep(values, path):
    if values.ndim == 3:
        path.write_bytes(tf.io.encode_png(values).numpy())
    elif values.dtype == np.int16:  # The tag says that they are signed.
        Image.fromarray(values.view(np.uint16)).save(path, tiffinfo={339: 2})
    else:
        Image.fromarray(values).save(path)


@pytest.mark.parametrize(
    ("low", "high", "dtype", "suffix", "colours"),
    [
        (7900, 8090, np.uint16, "png", ()),
        (7900, 8090, np.uint16, "png", (3,)),
        (0, 4095, np.uint16, "tif", ()),
        (-1000, 400, np.int16, "tif", ()),
        (-70000, 5, np.int32, "tif", ()),
        (270.5, 310.25, np.float32, "tif", ()),
    ],
)
def test_deep_images_share_one_range(tmp_path, low, high, dtype, suffix, colours):
    generator, written = np.random.default_rng(0), {}
    for number in range(8):
        # One class is in the lower half of the range, the other in the upper.
        shares = generator.uniform(0, 0.5, (8, 8, *colours)) + number % 2 / 2
        shares[0, 0] = number % 2
        path = tmp_path / "ab"[number % 2] / f"{number}.{suffix}"
        path.parent.mkdir(exist_ok=True)
        written[str(path)] = (low + shares * (high - low)).astype(dtype)
        save_deep(written[str(path)], path)
    settings = settings_of(dataset="folder", dataset_path=tmp_path, image_size=8).data
    data = load_data(settings, 0)
    assert measured_range(settings, data) == (low, high)
    for index, image in enumerate(contents(data.train, 8, (low, high))[0]):
        values = np.float64(written[data.train.name(index)]).reshape(8, 8, -1)
        assert np.abs(image - (values - low) * 255 / (high - low)).max() <= 0.5001


def test_a_stuck_pixel_a_blank_frame_and_missing_data_do_not_flatten_the_range():
    frames = np.random.default_rng(0).uniform(7900, 8090, (9, 32, 32))
    frames[0, 0, 0], frames[1], frames[2, :9], frames[3, :9] = 65535, 0, np.nan, -3.4e38
    low, high = range_of(np.array([levels_of(x) for x in frames]))
    assert 7700 < low < 7900 < 8090 < high < 8290


def test_the_range_is_logged_stored_and_used_by_predict(cli):
    generator = np.random.default_rng(0)
    for number in range(20):
        values = generator.integers(7900, 7990, (12, 12), np.uint16) + np.uint16(number % 2 * 101)
        Path("data", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        save_deep(values, Path("data", "ab"[number % 2], f"{number}.png"))
    log = cli.train(dataset="folder", dataset_path="data", recalibrate_batches=4).err
    assert "black at 7900 to white at 8090" in log
    run = ipu_train.load_run("run")
    assert run.predict("data").argmax(1).tolist() == [0] * 10 + [1] * 10
    scaled = np.uint8(np.rint((values - 7900.0) * 255 / 190))
    for same in (values, scaled, Image.open("data/b/19.png")):
        assert np.abs(run.predict(same) - run.predict("data/b/19.png")).max() < 1e-6
    with pytest.raises(ipu_train.UserError, match="from 7900 to 8090"):
        run.predict(values / 65535)
    wide = {"dataset": "folder", "dataset_path": "data", "pixel_range": [0, 65535]}
    assert "fewer than 8 grey levels" in cli.train(**wide, run_dir="b", num_epochs=1).err


def test_deep_images_train_as_they_are_scored_when_some_decide_the_stop(cli, monkeypatch):
    generator = np.random.default_rng(0)
    for number in range(48):
        path = Path("data", "train" if number < 40 else "test", "ab"[number % 2], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        save_deep(generator.integers(0, 4096, (12, 12), np.uint16), path)
    brightness, read = {}, FolderImages.read

    def noting(images, row, preprocessing):
        pixels = read(images, row, preprocessing)
        brightness[row] = pixels.mean()
        return pixels

    monkeypatch.setattr(FolderImages, "read", noting)
    options = {"dataset": "folder", "dataset_path": "data", "validation": True, "patience": 3}
    assert "To decide when to stop: 8 images" in cli.train(**options).err
    assert list(brightness.values()) == pytest.approx([128] * 48, abs=25)


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_a_tiff_whose_fourth_band_is_data_is_refused_but_padding_is_not(tmp_path, compression):
    path = str(tmp_path / "x.tif")
    bands = np.random.default_rng(0).integers(0, 256, (6, 9, 4), np.uint8)
    Image.frombytes("RGBX", (9, 6), bands.tobytes()).save(path, compression=compression)
    with pytest.raises(UnreadableError, match="TIFF of 4 bands"):
        read_image(path, 8)
    assert (read_image(path, 8, Format3Preprocessing) == bands[..., :3]).all()
    bands[..., 3] = 255
    Image.frombytes("RGBX", (9, 6), bands.tobytes()).save(path, compression=compression)
    assert (read_image(path, 8) == bands[..., :3]).all()
