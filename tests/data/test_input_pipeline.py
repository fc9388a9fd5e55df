from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

from ipu_train.compat import keras_api
from ipu_train.data.pipeline import TrainingStream, plain_batches
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.data.transforms.base import GEOMETRY
from ipu_train.data.transforms.flip import Flip
from ipu_train.data.transforms.random_crop import RandomCrop
from ipu_train.data.transforms.shift import Shift
from ipu_train.training.resolve import architecture_for
from tests.arrays import examples_of
from tests.commands import settings_of

IMAGES = np.random.default_rng(0).integers(1, 256, (26, 6, 6, 3), np.uint8)
PREPROCESSING, TRANSFORMS = Preprocessing(6, 6), (Shift(2), Flip(True))


def stream(**changes):
    whole = TrainingStream(
        examples_of(IMAGES, np.arange(26)), 26, PREPROCESSING, TRANSFORMS, 3, True, 3, 8
    )
    return replace(whole, **changes)


def take(dataset, count):
    return [np.stack(column) for column in zip(*dataset.take(count).as_numpy_iterator())]


def test_a_position_holds_the_same_image_however_the_batch_is_cut_or_resumed():
    images, labels = take(stream().micro_batches(8, [0]), 7)
    cut_images, cut_labels = take(stream().micro_batches(2, [1, 3], first_update=4), 6)
    positions = [2, 3, 6, 7]
    assert (cut_labels.reshape(3, 4) == labels[4:, positions]).all()
    assert (cut_images.reshape(3, 4, 6, 6, 3) == images[4:, positions]).all()


def test_a_lane_gets_the_micro_batches_of_its_updates_and_no_more():
    numbers, _, labels = take(stream().numbered(2, [1, 3], range(2, 5)), 100)
    assert numbers.tolist() == [9, 11, 13, 15, 17, 19]
    assert (labels == take(stream().micro_batches(2, range(4)), 20)[1][numbers]).all()


def test_each_epoch_and_seed_has_its_own_order_without_repeats():
    first, second = take(stream().micro_batches(8, [0]), 6)[1].reshape(2, 24).tolist()
    other = take(stream(seed=4).micro_batches(8, [0]), 3)[1].ravel().tolist()
    assert len(set(first)) == len(set(second)) == 24
    assert second != first != other
    assert take(stream(shuffle=False).micro_batches(8, [0]), 3)[1].ravel().tolist() == list(
        range(24)
    )


def test_augmented_images_are_all_the_crops_and_flips():
    seen = set()
    images, labels = take(stream().micro_batches(8, [0]), 80)
    for image, label in zip(images.reshape(-1, 6, 6, 3), labels.ravel()):
        padded = np.pad(IMAGES[label], [(2, 2), (2, 2), (0, 0)])
        (match,) = (
            (top, left, step)
            for top, left in np.ndindex(5, 5)
            for step in (1, -1)
            if (padded[top : top + 6, left : left + 6][:, ::step] == image).all()
        )
        seen.add(match)
    assert len(seen) == 50


def test_random_crops_stay_within_the_area_and_aspect():
    rows, columns = np.mgrid[:200, :250]
    picture = tf.constant(np.dstack([rows, columns, rows]), tf.uint8)
    transform, areas = RandomCrop(True, min_crop_area=0.05), []
    for draws in np.random.default_rng(0).random((60, GEOMETRY.width), np.float32):
        cropped = transform.crop(picture, tf.constant(draws), Preprocessing(256, 256))
        height, width = np.ptp(cropped.numpy()[..., :2], (0, 1)) + 1.0
        assert 0.73 < width / height < 1.36
        areas.append(height * width / 50_000)
    assert 0.048 < min(areas) < 0.15
    assert 0.8 < max(areas) <= 1


def test_validation_takes_the_centre():
    picture = np.zeros((16, 30, 3), np.uint8)
    picture[1:15, 8:22] = 200
    assert (Preprocessing(8, 8, centre_share=224 / 256)(tf.constant(picture)).numpy() == 200).all()


def test_no_pipeline_starts_the_autotuner():
    untuned = tf.data.Options()
    keras_api.disable_autotuning(untuned)
    assert untuned != tf.data.Options()
    assert stream().numbered(2, [0], range(1)).options() == untuned
    assert plain_batches(stream().examples, PREPROCESSING, np.arange(4), 2).options() == untuned


@pytest.mark.parametrize(
    ("dataset", "chosen", "expected"),
    [
        ("cifar10", None, "per_image"),
        ("cifar10", "imagenet", "imagenet"),
        ("mnist", "per_image", "per_image"),
        ("mnist", "imagenet", "unit"),
    ],
)
def test_pixel_norm_overrides_the_data_sets(dataset, chosen, expected):
    settings = settings_of(dataset=dataset, pixel_norm=chosen)
    assert architecture_for(settings, "ab").pixel_norm == expected
