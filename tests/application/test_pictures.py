"""A user's own pictures and folders."""

import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ipu_train.data import picture_folders, pictures
from ipu_train.data.loading import load_data
from ipu_train.data.pictures import UnreadableError, read_picture
from tests.application.test_data_files import contents
from tests.commands import run_python, settings_of, short_run, summary, write_pictures

ORANGE, GREY, WHITE = (250, 120, 10), (100, 100, 100), (255, 255, 255)


def flat(mode, colour):
    return Image.new(mode, (9, 6), colour)


def load(path, seed=0, **options):
    settings = settings_of(dataset="folder", dataset_path=path, image_size=8, **options)
    return load_data(settings.data, seed, validates=True)


@pytest.mark.parametrize(
    ("image", "kind", "options", "shown"),
    [
        *(
            (flat("RGB", ORANGE), kind, {}, ORANGE)
            for kind in ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")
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
    pixels = read_picture(str(tmp_path / "x.jpg"), 8)
    assert pixels.shape == (6, 9, 3)
    assert np.abs(pixels.astype(int) - shown).max() <= 4


def test_a_photo_is_turned_upright_and_reduced(tmp_path):
    pixels, exif = np.zeros((2100, 4200), np.uint8), Image.Exif()
    pixels[:, :2100], exif[0x0112] = 255, 6  # Shown turned clockwise, so its left is on top.
    Image.fromarray(pixels).save(tmp_path / "x.jpg", exif=exif)
    read = read_picture(str(tmp_path / "x.jpg"), 8, channels=1)
    assert read.shape == (2048, 1024, 1)
    assert read[:1000].min() > 245
    assert read[-1000:].max() < 10


def test_too_many_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "MAX_PIXELS", 50)
    flat("L", 0).save(tmp_path / "x.png")
    with pytest.raises(UnreadableError, match="9 x 6 is over 50 pixels"):
        read_picture(str(tmp_path / "x.png"), 8)


def test_importing_changes_no_global_of_pillows():
    run_python(
        "import warnings, numpy; from PIL import Image\n"
        "before = Image.MAX_IMAGE_PIXELS, list(warnings.filters)\n"
        "import ipu_train.data.pictures\n"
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
    expected = read_picture(path, 8)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert np.array_equal(read_picture(path, 8), expected)
    assert Image.MAX_IMAGE_PIXELS == 10


def test_a_picture_over_both_limits_is_refused_with_ours(tmp_path):
    path = tmp_path / "x.bmp"
    flat("RGB", ORANGE).save(path)
    path.write_bytes(
        path.read_bytes().replace(struct.pack("<2i", 9, 6), struct.pack("<2i", 20_000, 20_000))
    )
    with pytest.raises(UnreadableError, match="20000 x 20000 is over 250,000,000 pixels"):
        read_picture(str(path), 8)


def test_clutter_is_passed_over(tmp_path):
    write_pictures(tmp_path)
    for name in (".ipynb_checkpoints", "__MACOSX", "red/.thumbnails", "red/@eaDir"):
        shutil.copytree(tmp_path / "blue", tmp_path / name)
    for name in ("README.txt", "red/Thumbs.db", "red/._1.png", "red/desktop.ini", ".DS_Store"):
        (tmp_path / name).write_bytes(b"clutter")
    (tmp_path / "red" / "loop").symlink_to(tmp_path / "red")
    (tmp_path / "red" / "0.png").rename(tmp_path / "red" / "no suffix")
    data = load(tmp_path)
    assert (data.classes, data.train.size, data.validation.size) == (["blue", "red"], 16, 4)


def test_the_held_out_share_is_stratified_seeded_and_disjoint(tmp_path):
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
        != held_out(tmp_path / "a", 2)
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
    monkeypatch.setattr(picture_folders, "MAX_CACHE_BYTES", 3000)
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
        read_picture(str(path), 4)
