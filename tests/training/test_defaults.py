"""With default settings, a run on a user's images and model gives the right result."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import ipu_train
from ipu_train.compat import keras
from ipu_train.data.loading import chosen_transforms
from tests.commands import SHORT_RUN, final_state, settings_of, short_run, summary, write_pictures

layers = keras.layers
OWN = {"dataset": "folder", "dataset_path": "data", "validation": True, "cpu_kernels": "tensorflow"}


def write_marked(width, marks, count=20):
    """Noise, with a bright bar at the columns that `marks` gives for each class."""
    generator = np.random.default_rng(0)
    for name, columns in marks.items():
        Path("data", name).mkdir(parents=True)
        for number in range(count):
            pixels = generator.integers(0, 120, (12, width, 3), np.uint8)
            pixels[:, columns] += 130
            Image.fromarray(pixels).save(f"data/{name}/{number}.png")


def linear(*first, activation=None):
    """A model function. `first` are functions that make its first layers."""

    def build(input_shape, num_classes):
        head = layers.Dense(num_classes, activation)
        parts = [*(make() for make in first), layers.Flatten(), head]
        return keras.Sequential([keras.Input(input_shape), *parts])

    return build


def train(**changes):
    options = {**SHORT_RUN, **OWN, "weight_updates_per_epoch": 10, **changes}
    return ipu_train.train(options.pop("config"), **options)


def stored(name):
    return yaml.safe_load(Path("run/config.yml").read_text())[name]


def test_mirrored_classes_with_their_evidence_at_the_edges_of_wide_photos(cli):
    write_marked(60, {"left": slice(0, 10), "right": slice(50, 60)})
    run = train(model_name=linear())
    assert run.summary["validation_accuracy"] == 1
    assert run.predict("data").argmax(1).tolist() == [0] * 20 + [1] * 20
    assert [*map(stored, ("image-fit", "flip", "random-crop"))] == ["squeeze", False, False]


@pytest.mark.parametrize(
    ("arguments", "transforms", "centre_share"),
    [
        ("--dataset=folder", [], None),
        ("--config=finetune", [], None),
        ("--config=cifar10_resnet20 --dataset=folder", [], None),
        ("--dataset=folder --image-fit=crop --random-crop --flip", ["RandomCrop", "Flip"], 7 / 8),
        ("--dataset=cifar10", ["Shift", "Flip"], None),
        ("--config=ipu_imagenet_resnet50_pod16", ["RandomCrop", "Flip"], 7 / 8),
        ("--dataset=imagenet --image-fit=squeeze", ["Flip"], None),
    ],
)
def test_only_named_data_sets_are_augmented_unasked(cli, arguments, transforms, centre_share):
    data = settings_of(**cli.options(*arguments.split())).data
    assert [type(x).__name__ for x in chosen_transforms(data)] == transforms
    assert data.centre_share == centre_share


def test_a_default_is_told_from_a_flag_when_a_run_is_found_again(cli):
    write_pictures(Path("data"))
    cli.train(**OWN, flip=True, num_epochs=1)
    cli(*short_run(**OWN, num_epochs=1)).refused("flip is true there, not false")
    same = cli.train(**OWN, flip=True, num_epochs=1, image_fit="squeeze", pixel_norm="imagenet")
    assert "finished already" in same.err


def test_a_model_that_scales_its_pixels_and_ends_in_a_sigmoid(cli):
    write_marked(12, {"a": slice(0, 3), "b": slice(3, 6), "c": slice(6, 9)})
    build = linear(lambda: layers.Rescaling(1 / 255), activation="sigmoid")
    run = train(model_name=build, label_smoothing=0)
    assert (stored("pixel-norm"), run.summary["validation_accuracy"]) == ("none", 1)
    # Three sigmoids that are taken for logits cannot give a probability over 0.58.
    assert ipu_train.load_run("run").predict("data").max(axis=1).mean() > 0.8
    assert train(model_name=build, label_smoothing=0).summary == run.summary


def test_a_function_that_loads_its_weights_is_fine_tuned_as_init_from_is(cli):
    # Training goes ahead only if enough images can be spared to judge it.
    write_marked(12, {"a": slice(0, 3), "b": slice(3, 6)}, count=40)
    generator = np.random.default_rng(0)
    trained = [generator.normal(0, 1, (1, 1, 3, 4)), *generator.uniform(0.5, 2, (4, 4))]

    def build(input_shape, num_classes):
        base = [layers.Conv2D(4, 1, use_bias=False), layers.BatchNormalization(name="norm")]
        model = linear(lambda: base[0], lambda: base[1])(input_shape, num_classes)
        model.set_weights([*trained, *model.get_weights()[len(trained) :]])
        return model

    options = {"model_name": build, "init_from": None, "learning_rate": 1e-9, "image_size": 12}
    options["seed"] = SHORT_RUN["seed"]
    run = ipu_train.train("finetune", **OWN, **options, num_epochs=1, device="cpu", run_dir="run")
    assert (run.summary["validation_accuracy"], stored("freeze-batch-norm")) == (1, True)
    assert run.summary["validation_loss"] < 0.3
    np.testing.assert_array_equal(final_state()["weights/norm/moving_mean"], np.float32(trained[3]))


def test_a_run_on_grey_images_starts_one_on_a_folder(cli):
    cli.train(num_epochs=1, run_dir="grey", cpu_kernels="tensorflow")
    write_pictures(Path("data"))
    cli.train(**OWN, init_from="grey", learning_rate=0, num_epochs=1)
    grey, colour = (final_state(run)["weights/conv2d_0/kernel"] for run in ("grey", "run"))
    np.testing.assert_allclose(colour.sum(axis=2, keepdims=True), grey, 1e-6)
    assert summary()["weight_updates"] == 3


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--model-name=hf:x", "hf"),
        ("--model-name=timm_:resnet18", "no module 'timm_'"),
        ("--model-name=absent.py:build", "cannot read absent.py"),
        ("--tta --validation=false", "turn validation on"),
    ],
)
def test_a_dry_run_refuses_what_cannot_run(cli, flags, phrase):
    cli("--dry-run", *flags.split()).refused(phrase)


def test_turning_validation_off_turns_a_recipes_tta_off(cli):
    assert not cli.options("--config=cifar10_speedrun", "--validation=false")["tta"]
