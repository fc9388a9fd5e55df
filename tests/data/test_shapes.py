"""Images that are far from square, from the cache through every transform."""

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from ipu_train.data.loading import chosen_transforms, load_data
from ipu_train.data.pipeline import TrainingStream, plain_batches
from ipu_train.data.transforms import trivial_augment
from ipu_train.data.transforms.random_erasing import RandomErasing
from ipu_train.model.families import dinov2, hub_configs
from ipu_train.workflows.shaping import own_shape
from tests.commands import settings_of
from tests.folders import save

# Columns that are black and white by turns.
STRIPES = np.tile(np.uint8([0, 255]), (16, 256))


def striped(scale=1, height=16, **options):
    pixels = np.tile(STRIPES[:1], (height, 1)).repeat(scale, 0).repeat(scale, 1)
    for name in "ab":
        save(Image.fromarray(pixels), f"data/{name}/1.png")
    settings = settings_of(dataset="folder", dataset_path="data", image_size="16x512", **options)
    return settings.data, load_data(settings.data)


def contrast(images):
    """For each image, the mean step from one column to the next."""
    return np.abs(np.diff(np.float32(images), axis=2)).mean(axis=(1, 2, 3))


@pytest.mark.parametrize(("scale", "height"), [(1, 16), (1, 300), (4, 16)])
def test_a_pattern_one_pixel_wide_survives_the_cache(scale, height):
    settings, data = striped(scale, height)
    images, _ = next(iter(plain_batches(data, settings.preprocessing, np.arange(2), 2)))
    source = Image.open("data/a/1.png").resize((512, 16), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(images[0, :, :, 0], source)
    assert contrast(images).min() > 120


def test_a_crop_takes_a_box_of_the_inputs_shape():
    settings, data = striped(height=300, image_fit="crop")
    images, _ = next(iter(plain_batches(data, settings.preprocessing, np.arange(2), 2)))
    assert images.shape == (2, 16, 512, 3)
    assert contrast(images).min() > 100


@pytest.mark.parametrize(
    "options",
    [
        {"image_fit": "crop", "random_crop": True, "min_crop_area": 0.8},
        {"flip": True, "crop_padding": 2, "crop_fill": "reflect"},
        {"auto_augment": "trivial", "random_erasing": 1, "mixup": 0.2, "cutmix": 1},
    ],
)
def test_it_survives_the_transforms(options):
    settings, data = striped(**options)
    transforms = chosen_transforms(settings)
    stream = TrainingStream(data, 2, settings.preprocessing, transforms, 0, True, 1, 32)
    images, _ = next(iter(stream.micro_batches(32, [0])))
    assert images.shape == (32, 16, 512, 3)
    assert np.median(contrast(images)) > 80


@pytest.mark.parametrize("shape", [(16, 512), (512, 16)])
def test_no_warp_pushes_a_long_image_out_of_its_frame(shape):
    warps = tf.range(len(trivial_augment.WARPS))
    white = tf.fill([len(warps), *shape, 1], np.uint8(255))
    for level in (-30, 20, 30):
        warped = trivial_augment._warped(white, warps, tf.fill([len(warps)], level))
        assert (warped.numpy() > 0).mean(axis=(1, 2, 3)).min() > 0.35


def test_erasing_covers_its_share_of_a_long_image():
    draws = np.random.default_rng(0).random((100, 7), np.float32)
    erased, _ = RandomErasing(1.0).apply(tf.zeros([100, 16, 512, 3], tf.uint8), None, draws, 2)
    shares = erased.numpy().any(axis=3).mean(axis=(1, 2))
    assert shares.mean() == pytest.approx((0.02 + 1 / 3) / 2, abs=0.03)


@pytest.mark.parametrize(
    ("sizes", "step", "shape"),
    [
        ([(1041, 49), (900, 50), (1200, 48), (50, 50)], 28, (56, 896)),
        ([(100, 300)], 32, (384, 128)),
        ([(448, 224), (640, 480), (3000, 100)], 28, None),
        ([(300, 100), (100, 300)], 28, None),
        ([(90_000, 10)], 16, (16, 3136)),
    ],
)
def test_the_shape_that_long_images_are_offered(sizes, step, shape):
    assert own_shape(np.array(sizes), (224, 224), step) == shape


def test_models_keep_a_shape():
    sizes = [(32, 32), (225, 225), (56, 896), (16, 512)]
    expected = [(224, 224), (252, 252), (56, 896), (56, 1288)]
    assert list(map(dinov2._working_size, sizes)) == expected
    assert hub_configs._sides({"height": 32, "width": 128}) == (32, 128)


def test_giving_a_size_turns_finetunes_choice_off(cli):
    assert cli.options("--config", "finetune")["fit-shape"]
    assert not cli.options("--config", "finetune", "--image-size", "224")["fit-shape"]
