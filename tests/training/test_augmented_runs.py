"""TrivialAugment, random erasing, mixup and CutMix, in the input pipeline and in whole runs."""

from dataclasses import replace

import numpy as np
import pytest

from ipu_train.data.transforms import TRANSFORMS
from ipu_train.data.transforms.base import GEOMETRY
from ipu_train.data.transforms.cutmix import CutMix
from ipu_train.data.transforms.flip import Flip
from ipu_train.data.transforms.mixup import Mixup
from ipu_train.data.transforms.random_erasing import RandomErasing
from ipu_train.data.transforms.shift import Shift
from ipu_train.data.transforms.trivial_augment import TrivialAugment
from ipu_train.training import final_weights
from tests.commands import events, final_state, short_run, write_pictures
from tests.data.test_input_pipeline import IMAGES, stream, take
from tests.data.test_transforms import OneByOne
from tests.runtime.test_ipu_runtime import assert_equals_emulation
from tests.support import assert_all_close, needs_keras_2

ALL = (Shift(2), Flip(True), TrivialAugment("trivial"), RandomErasing(0.5), Mixup(0.8), CutMix(1))
OPTIONS = {
    "auto_augment": "trivial",
    "random_erasing": 0.25,
    "mixup": 0.8,
    "cutmix": 1,
    "label_smoothing": 0.1,
}


@pytest.fixture(scope="module")
def whole_batches():
    """Epochs of three batches of 15, so that pairs span batches and one is cut by the epoch."""
    return take(stream(transforms=ALL, global_batch_size=15).micro_batches(15, [0]), 7)


@pytest.mark.parametrize(
    ("size", "slots", "first_update", "one_by_one"),
    [(1, [0, 7, 14], 1, False), (3, [1, 4], 4, True)],
    ids=["array", "folder"],
)
def test_a_position_holds_the_same_however_it_is_cut_stored_or_resumed(
    whole_batches, size, slots, first_update, one_by_one
):
    examples = stream().examples
    if one_by_one:
        examples = replace(examples, images=OneByOne(examples.digests))
    batches = stream(transforms=ALL, global_batch_size=15, examples=examples).micro_batches(
        size, slots, first_update
    )
    assert [x.shape for x in batches.element_spec] == [(size, 6, 6, 3), (size, 26)]
    positions = np.arange(15).reshape(-1, size)[slots].ravel()
    for cut, whole in zip(take(batches, (7 - first_update) * len(slots)), whole_batches):
        expected = whole[first_update:, positions]
        assert (cut.reshape(expected.shape) == expected).all()


def test_odd_and_even_micro_batches_agree():
    odd, even = (
        take(stream(transforms=ALL).micro_batches(size, range(8 // size)), 56 // size)
        for size in (1, 8)
    )
    for cut, whole in zip(odd, even):
        assert (cut.reshape(whole.shape) == whole).all()


@pytest.mark.parametrize("updates_per_epoch", [1, 5])
def test_a_global_batch_of_one_image_still_mixes(updates_per_epoch):
    single = stream(transforms=[Mixup(8)], global_batch_size=1, updates_per_epoch=updates_per_epoch)
    images, targets = (x[:, 0] for x in take(single.micro_batches(1, [0]), 10))
    assert ((targets > 0.05).sum(1) == 2).all()
    assert abs(images - np.tensordot(targets, IMAGES, 1)).max() < 0.501


def test_each_transform_has_a_stream_of_its_own():
    transforms = [*(kind() for kind in TRANSFORMS), Flip(alternate_flips=True)]
    numbers = [x.stream.number for x in transforms if x.stream is not GEOMETRY]
    assert len({GEOMETRY.number, *numbers}) == 1 + len(numbers)


@pytest.mark.slow
def test_statistics_are_recalibrated_on_undistorted_images(cli, monkeypatch):
    seen = []
    monkeypatch.setattr(final_weights, "recalibrate", lambda _, batches: seen.append([*batches]))
    options = {"num_epochs": 1, "recalibrate_batches": 3, "crop_padding": 2, "flip": True}
    cli.train(**options, label_smoothing=0.1, run_dir="plain")
    cli.train(**options, **OPTIONS)
    assert events()[0]["loss"] != events("plain")[0]["loss"]
    assert np.shape(seen) == (2, 3, 4, 12, 12, 1)
    assert np.array_equal(*seen)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("mixup", -1, "at least 0"),
        ("cutmix", "true", "at least 0"),
        ("random_erasing", 25, "from 0 to 1"),
        ("auto_augment", "rand-m9-mstd0.5", "none, trivial"),
    ],
)
def test_bad_values_are_refused(cli, name, value, expected):
    cli(*short_run(**{name: value})).refused(name.replace("_", "-"), expected)


@pytest.mark.slow
def test_a_run_on_photos_ends_the_same_resumed_and_in_another_layout(cli, tmp_path):
    write_pictures(tmp_path / "photos", count=20)
    options = {"dataset": "folder", "dataset_path": "photos", "lr_schedule": "const", **OPTIONS}
    options.update(micro_batch_size=1, global_batch_size=6)
    cli.cores = 2
    cli.train(**options, run_dir="unbroken")
    cli.train(**options, num_epochs=1)
    cli.train(**options)
    assert_all_close(final_state(), final_state("unbroken"), 0)
    cli.devices = 2
    cli.train(**options, num_replicas=2, run_dir="replicated")
    assert_all_close(final_state("replicated"), final_state(), 1e-4)


@needs_keras_2
@pytest.mark.parametrize(
    "changes",
    [
        {"micro_batch_size": 1, "global_batch_size": 8, "num_replicas": 2},
        pytest.param({"pipeline_splits": ["conv2d_1"]}, marks=pytest.mark.slow),
    ],
    ids=["replicated", "pipelined"],
)
def test_an_ipu_ends_where_emulation_does(cli, device, changes):
    if device == "ipu-model" and "num_replicas" in changes:
        pytest.skip("the IPU Model has one replica")
    assert_equals_emulation(cli, device, **OPTIONS, **changes)


@pytest.mark.slow
def test_distributed_batch_norm_mixes_as_a_larger_micro_batch(cli):
    cli.train(**OPTIONS, micro_batch_size=6, global_batch_size=12)
    grouped = {"num_replicas": 4, "dbn_replica_group_size": 2, "run_dir": "grouped"}
    cli.train(**OPTIONS, micro_batch_size=3, global_batch_size=12, **grouped)
    assert_all_close(final_state("grouped"), final_state(), 0)
