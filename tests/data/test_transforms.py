"""The recipe chooses the transforms, however the data is stored. Targets may be soft."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import tensorflow as tf

from ipu_train.data.images.base import Images
from ipu_train.data.loading import chosen_transforms, load_data
from ipu_train.data.pipeline import TrainingStream
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.data.transforms.base import GEOMETRY, BatchTransform, Stream
from ipu_train.data.transforms.flip import Flip
from ipu_train.data.transforms.random_crop import RandomCrop
from ipu_train.data.transforms.shift import Shift
from ipu_train.tasks.single_label import SingleLabel
from tests.arrays import examples_of
from tests.commands import events, final_state, settings_of, write_mnist, write_pictures
from tests.data.test_input_pipeline import IMAGES, stream, take
from tests.support import assert_all_close, varied


class OneByOne(Images):
    """As a folder does, it gives one picture at a time, of a size that no graph knows."""

    def decode(self, row, target, preprocessing):
        picture = tf.numpy_function(lambda x: IMAGES[x], [row], tf.uint8)
        return tf.ensure_shape(picture, [None, None, 3]), target


@dataclass(frozen=True)
class ShowsItsDraws(BatchTransform):
    stream: Stream

    def is_on(self):
        return True

    def apply(self, images, targets, draws, num_classes):
        return images, draws


@dataclass(frozen=True)
class Softens(BatchTransform):
    """Spreads a fifth of each target over all the classes, as label smoothing does."""

    stream = Stream(99, 1)

    def is_on(self):
        return True

    def apply(self, images, targets, draws, num_classes):
        return images, 0.8 * tf.one_hot(targets, num_classes) + 0.2 / num_classes


def first_batch(**options):
    settings = settings_of(**options, image_size=12).data
    data = load_data(settings, 0)
    preprocessing = Preprocessing(12, 12, settings.source.centre_share)
    transforms = chosen_transforms(settings)
    whole = TrainingStream(data.train, len(data.classes), preprocessing, transforms, 0, True, 2, 8)
    return [column[0] for column in take(whole.micro_batches(8, [0]), 1)]


@pytest.mark.parametrize(
    ("dataset", "write", "change"),
    [
        ("mnist", write_mnist, {"random_crop": True}),
        ("folder", write_pictures, {"crop_padding": 3}),
    ],
)
def test_a_transform_changes_the_images_of_any_data(tmp_path, dataset, write, change):
    write(tmp_path)
    usual, usual_labels = first_batch(dataset=dataset, dataset_path=tmp_path)
    assert (first_batch(dataset=dataset, dataset_path=tmp_path)[0] == usual).all()
    images, labels = first_batch(dataset=dataset, dataset_path=tmp_path, **change)
    assert (labels == usual_labels).all()
    assert (images != usual).any((1, 2, 3)).sum() >= 6


@pytest.mark.parametrize("centre_share", [None, 0.7])
@pytest.mark.parametrize("crop", [(), (RandomCrop(True),)], ids=["plain", "cropped"])
def test_batches_do_not_depend_on_how_the_pictures_are_held(crop, centre_share):
    options = {
        "preprocessing": Preprocessing(5, 5, centre_share),
        "transforms": (*crop, Shift(1), Flip(True)),
    }
    in_memory = examples_of(IMAGES, np.arange(len(IMAGES)))
    held, decoded = (
        take(stream(examples=examples, **options).micro_batches(4, [0, 1]), 8)
        for examples in (in_memory, replace(in_memory, images=OneByOne(in_memory.digests)))
    )
    assert_all_close(held, decoded, 0)


def test_a_new_stream_leaves_the_other_draws_alone():
    def batches(*transforms):
        return take(stream(transforms=transforms).micro_batches(8, [0]), 4)

    new = ShowsItsDraws(Stream(99, GEOMETRY.width))
    images, own_draws = batches(new, Shift(2), Flip(True))
    assert (images == batches(Shift(2), Flip(True))[0]).all()
    shared_draws = batches(ShowsItsDraws(GEOMETRY))[1]
    assert own_draws.shape == shared_draws.shape
    assert (own_draws != shared_draws).all()


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_the_loss_of_soft_targets_equals_float64(smoothing):
    ((_, targets),) = stream(transforms=[Softens()]).micro_batches(8, [0]).take(1)
    (labels,) = take(stream().micro_batches(8, [0]), 1)[1]
    logits = varied((8, len(IMAGES)))
    loss = settings_of(label_smoothing=smoothing).runtime.loss
    soft = 0.8 * np.eye(len(IMAGES))[labels] + 0.2 / len(IMAGES)
    smoothed = soft * (1 - smoothing) + smoothing / len(IMAGES)
    exact = np.float64(logits)
    expected = -(smoothed * (exact - np.log(np.exp(exact).sum(1, keepdims=True)))).sum(1)
    assert_all_close([SingleLabel().losses(targets, tf.constant(logits), loss)], [expected])


def assert_soft_targets_train_as_smoothing(cli, monkeypatch, **options):
    cli.train(num_epochs=1, label_smoothing=0.2, run_dir="smoothed")
    monkeypatch.setattr(
        "ipu_train.training.resolve.chosen_transforms", lambda x: [*chosen_transforms(x), Softens()]
    )
    cli.train(num_epochs=1, label_smoothing=0, **options)
    assert_all_close(final_state(), final_state("smoothed"), 1e-4)
    for name in ("loss", "accuracy"):
        assert events()[0][name] == pytest.approx(events("smoothed")[0][name], 1e-4)


def test_soft_targets_train_through_the_command(cli, monkeypatch):
    assert_soft_targets_train_as_smoothing(cli, monkeypatch)
