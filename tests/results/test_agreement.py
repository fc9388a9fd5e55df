"""`predict`, the Keras model and each export agree on awkward images, used as the manual says."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageCms

import ipu_train
from ipu_train.compat.common import KERAS_3
from ipu_train.data.images.decoding import read_image
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.errors import UserError
from ipu_train.results.export import ExportRequest, metadata
from ipu_train.results.export.decoding import decoded
from ipu_train.results.inputs import Inputs
from ipu_train.results.run_predictor import RunPredictor
from ipu_train.results.trained_model import TrainedModel
from tests.project.test_docs import block_with
from tests.results.test_exports import answers, exported, untrained


def awkward_photos(bits=12):
    """Writes them, and gives their names."""
    generator = np.random.default_rng(0)

    def photo(size, bands=3):
        cells = generator.integers(0, 256, (5, 7, bands), np.uint8)
        return Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC)

    turned = Image.Exif()
    turned[0x0112] = 6
    photo((301, 83)).save("wide.jpg")
    photo((16, 16)).save("ready.png")
    photo((40, 70)).convert("L").save("grey.png")
    photo((50, 31), 4).save("transparent.png")
    photo((90, 45)).save("turned.jpg", exif=turned)
    Image.fromarray(np.uint16(photo((60, 33)).convert("L")) << bits - 8).save("deep.png")
    return sorted(path.name for path in Path().iterdir())


def entries_of(architecture):
    return metadata.entries(ExportRequest(TrainedModel(architecture, {}), Path(), None))


def as_the_manual_says(name, architecture):
    """The manual's lines on this file, without those that run the model."""
    lines = block_with("onnxruntime", "docs/serving.md").replace("photo.jpg", name).splitlines()
    dropped = ("onnxruntime", "session", "probabilities")
    names = {"metadata": entries_of(architecture)}
    exec("\n".join(x for x in lines if not any(word in x for word in dropped)), names)
    return names["images"]


@pytest.mark.parametrize(
    "fields",
    [
        {"centre_share": None, "pixel_range": (0.0, 4095.0)},
        pytest.param({"centre_share": 7 / 8}, marks=pytest.mark.slow),
        pytest.param({"centre_share": None, "channels": 1}, marks=pytest.mark.slow),
    ],
    ids=["whole", "cropped", "grey"],
)
def test_every_way_to_classify_agrees(cli, fields):
    names = awkward_photos(bits=12 if "pixel_range" in fields else 16)
    model = untrained("toy_model_bn", pixels_of_format=None, **fields)
    expected = RunPredictor(model, "tensorflow").predict(names)[1]
    assert np.ptp(expected, axis=0).max() > 0.1
    # The manual's lines take a pixel range only for deep grey images.
    plain = replace(model.architecture, pixel_range=None)
    images = np.concatenate(
        [as_the_manual_says(x, model.architecture if x == "deep.png" else plain) for x in names]
    )
    found = {"keras": tf.nn.softmax(model.keras_model()(images))}
    for output in ("m.tflite", "served", *["m.onnx"] * KERAS_3):
        found[output] = answers(exported(model, output), images)
    if KERAS_3:
        np.testing.assert_allclose(
            ipu_train.load_export("m.onnx").predict(names), expected, 0, 1e-4
        )
    served, files = tf.saved_model.load("served"), [Path(x).read_bytes() for x in names]
    found["bytes"] = served.signatures["serving_bytes"](tf.constant(files))["probabilities"]
    for way, probabilities in found.items():
        np.testing.assert_allclose(probabilities, expected, 0, 0.01, err_msg=way)


@pytest.mark.parametrize("size", [(301, 83), (9, 40), (32, 32), (640, 480)])
def test_preprocessing_gives_pillows_pixels(size):
    pixels = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
    narrowed = Image.fromarray(pixels).resize((16, size[1]), Image.Resampling.BILINEAR)
    expected = narrowed.resize((16, 16), Image.Resampling.BILINEAR)
    gaps = np.abs(np.int32(Preprocessing(16, 16)(tf.constant(pixels))) - np.int32(expected))
    assert gaps.max() <= 1
    assert gaps.mean() < 0.02


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.mark.parametrize("centre_share", [None, 7 / 8, 0.3])
@pytest.mark.parametrize(
    "size", [(301, 83), (9, 40), (16, 24), (33, 25), (1, 1), (28, 28), (480, 641)]
)
def test_preprocessing_is_the_same_without_tensorflow(size, centre_share):
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    preprocessing = Preprocessing(16, 24, centre_share)
    np.testing.assert_array_equal(preprocessing.prepare(pixels), preprocessing(tf.constant(pixels)))


@pytest.mark.parametrize("suffix", ["jpg", "png", *["webp"] * KERAS_3])
@pytest.mark.slow_on_keras_3
def test_a_served_file_in_other_colours_than_srgb_is_refused(cli, suffix):
    red = SRGB.index(b"XYZ " + bytes(6) + b"\x6f") + 8
    display_p3 = SRGB[:red] + bytes.fromhex("000083df00003dbf") + SRGB[red + 8 :]
    files = {}
    for name, profile in (("srgb", SRGB), ("p3", display_p3)):
        Image.new("RGB", (8, 8), (200, 90, 10)).save(f"{name}.{suffix}", icc_profile=profile)
        files[name] = Path(f"{name}.{suffix}").read_bytes()
    assert np.abs(decoded(tf.constant(files["srgb"]), 3, None) - (200, 90, 10)).max() < 4
    with pytest.raises(tf.errors.InvalidArgumentError, match="Convert it to sRGB"):
        tf.function(decoded, autograph=False)(tf.constant(files["p3"]), 3, None)


@pytest.mark.parametrize(
    ("white", "dtype"), [(255, "u2"), (65535, "u2"), (1, "f4"), (255, "f4"), (65535, "f4")]
)
def test_a_model_of_8_bits_reads_a_deep_image_in_a_usual_range(cli, white, dtype):
    grey = np.arange(256).reshape(16, 16)
    image = Image.fromarray((grey * white / 255).astype(dtype))
    image.save("deep.tif")
    for batch in Inputs(["deep.tif", image], Preprocessing(16, 16)).batches():
        assert np.abs(batch.pixels[..., 0] - grey).max() <= 1


@pytest.mark.parametrize("bits", [10, 12, 14, 20])
def test_a_model_of_8_bits_refuses_an_image_that_would_be_dark_or_white(cli, bits):
    values = np.arange(256, dtype=np.int32).reshape(16, 16) << bits - 8
    values[0, 0] = 65535  # A stuck pixel.
    image = Image.fromarray(values)
    image.save("deep.tif")
    inputs = Inputs("deep.tif", Preprocessing(16, 16))
    assert not list(inputs.batches())
    with pytest.raises(UserError, match=r"deep\.tif: its values reach .* Save it with 8 bits"):
        inputs.report(skip_unreadable=False)
    with pytest.raises(UserError, match="Save it with 8 bits"):
        Inputs(image, Preprocessing(16, 16))


def test_the_manual_refuses_colour_where_it_may_be_deep(cli):
    model = untrained("toy_model", centre_share=None, pixels_of_format=None, pixel_range=(0, 4095))
    Image.new("RGB", (16, 16)).save("colour.png")
    with pytest.raises(ValueError, match="Pillow"):
        as_the_manual_says("colour.png", model.architecture)


def test_the_manual_follows_a_colour_profile(cli):
    swapped = SRGB.replace(b"rXYZ", b"####").replace(b"bXYZ", b"rXYZ").replace(b"####", b"bXYZ")
    Image.new("RGBA", (16, 16), (200, 90, 10, 200)).save("swapped.png", icc_profile=swapped)
    architecture = untrained("toy_model", centre_share=None, pixels_of_format=None).architecture
    expected = read_image("swapped.png", architecture.preprocessing.for_prediction()).pixels
    assert expected[0, 0, 0] < expected[0, 0, 2]
    np.testing.assert_allclose(as_the_manual_says("swapped.png", architecture)[0], expected, 0, 1)


def test_training_keeps_the_pixels_that_preprocessing_gives(cli):
    names = awkward_photos()
    for name in set(names) - {"deep.png"}:
        resized = read_image(name, Preprocessing(8, 8), resizes=True).pixels
        whole = read_image(name, Preprocessing(4096, 4096)).pixels
        kept, expected = (np.int32(Preprocessing(8, 8)(x)) for x in (resized, whole))
        assert np.abs(kept - expected).max() <= 1
        assert np.abs(kept - expected).mean() < 0.05


def test_an_earlier_runs_export_still_takes_the_whole_centre_square():
    steps = json.loads(entries_of(untrained("toy_model").architecture)["preprocessing"])
    assert (steps["centre_share"], steps["crop_share"]) == (7 / 8, 1)


def test_an_export_clears_what_a_killed_one_left_and_converts_elsewhere(cli, monkeypatch):
    Path(".partial-1-served/variables").mkdir(parents=True)
    Path(".partial-1-notes").mkdir()
    before, seen = sorted(Path().iterdir()), []

    def write(_, path):
        seen.extend(sorted(Path().iterdir()))
        path.mkdir()

    monkeypatch.setattr("ipu_train.results.export.saved_model.write", write)
    exported(untrained("toy_model"), "served")
    assert seen == before
    assert sorted(map(str, Path().iterdir())) == [".partial-1-notes", "served"]
