"""Checkpoints of Graphcore's application give its outputs, and a misfit gets its true reason."""

import csv
import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import ipu_train
from ipu_train.compat import keras_api
from ipu_train.model.architecture import Architecture
from ipu_train.model.starting.reading import read_starting_weights, read_weights_file
from ipu_train.model.weights import named_variables, write
from ipu_train.normalization.group_norm import GroupNormalization
from ipu_train.rewrites.classifier import flat_classifier
from ipu_train.rewrites.stock import stock
from tests.commands import final_state, short_run, summary, write_pictures
from tests.graphcore_oracle import Oracle, pixels, write_checkpoint
from tests.support import SHARED, assert_all_close, needs_keras_2, needs_shared

BATCH_NORM = {"name": "batch_norm"}
FOUR_GROUPS = {"name": "group_norm", "num_groups": 4}
GROUPS_OF_EIGHT = {"name": "group_norm", "channels_per_group": 8}
SCORING = {"training": False, "validation": True}


def logits_from(source, model_name, norm, images, classes=10):
    # Always the wrong one, so the right one has to come with the weights.
    pixel_norm = "per_image" if images.shape[-1] == 1 else "unit"
    wanted = Architecture(model_name, images.shape[1:], range(classes), norm, pixel_norm)
    start = read_starting_weights(str(source), wanted)
    if start.classes:
        wanted = replace(wanted, classes=start.classes)
    architecture = start.adapt(wanted, None)
    model = stock(flat_classifier(architecture))
    write(named_variables(model), start.fitted_to(model, architecture, may_replace_head=False))
    return np.array(model(np.float32(images), training=False))


def assert_same_logits(actual, expected):
    np.testing.assert_allclose(actual, expected, 0, 1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    "case",
    [
        ("cifar_resnet8", BATCH_NORM, "mnist", "host", np.float16),
        ("cifar_resnet8", BATCH_NORM, "mnist", "ipu"),
        ("cifar_resnet8", BATCH_NORM, "imagenet", "fused"),
        ("cifar_resnet8", FOUR_GROUPS, "cifar10", "ipu", np.float16),
        ("cifar_resnet20", GROUPS_OF_EIGHT, "cifar10", "host"),
        ("resnet18", GROUPS_OF_EIGHT, "imagenet", "host"),
        ("resnet34", BATCH_NORM, "cifar10", "host"),
        ("resnet50", {"name": "group_norm", "num_groups": 32}, "imagenet", "fused", np.float16),
    ],
    ids=lambda case: "-".join([case[0], case[1]["name"], *case[2:4]]),
)
def test_a_checkpoint_gives_the_applications_logits(tmp_path, case):
    oracle = Oracle(*case)
    path = oracle.save(tmp_path / "epoch_1.h5")
    images = pixels(oracle.channels, 12 if oracle.model.startswith("cifar") else 64)
    actual = logits_from(path, oracle.model, oracle.norm, images, oracle.classes)
    assert_same_logits(actual, oracle.logits(images))


@needs_shared
def test_a_fourth_input_channel_changes_nothing_in_a_real_checkpoint(tmp_path):
    real, padded = SHARED / "reference" / "epoch_1.h5", tmp_path / "epoch_1.h5"
    shutil.copyfile(real, padded)
    with h5py.File(padded, "r+") as file:
        name, fourth = "conv1_conv/conv1_conv/kernel:0", np.ones((3, 3, 1, 16), np.float32)
        kernel = np.concatenate([file[name][()], fourth], 2)
        del file[name]
        file[name] = kernel
    oracle, images = Oracle("cifar_resnet8", BATCH_NORM), pixels(3, 32)
    oracle.weights = read_weights_file(real).weights
    for path in (real, padded):
        actual = logits_from(path, oracle.model, BATCH_NORM, images)
        assert_same_logits(actual, oracle.logits(images))


def test_a_folder_of_checkpoints_is_scored_as_the_application_would(cli):
    oracle = Oracle("cifar_resnet8", FOUR_GROUPS)
    oracle.save("kept/epoch_0.5.h5")
    # This bias spreads the answers over the classes. Each picture is labelled with its answer.
    images = np.random.default_rng(0).integers(0, 256, (60, 8, 8, 3), np.uint8)
    oracle.weights["fc_layer/bias"] -= np.float32(oracle.logits(images).mean(0))
    oracle.save("kept/epoch_1.0.h5")
    for number, (image, label) in enumerate(zip(images, oracle.logits(images).argmax(1))):
        for split, shown in (("train", 255 - image), ("val", image)):
            Path(f"data/{split}/{label}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(shown).save(f"data/{split}/{label}/{number}.png")
    data = {"dataset": "folder", "dataset_path": "data", "image_size": 8}
    model = {"model_name": oracle.model, "norm_layer": FOUR_GROUPS}
    outcome = cli.train(**data, **model, **SCORING, checkpoint_input_dir="kept")
    first, second = summary()["checkpoints"]
    assert (first["epoch"], second["epoch"]) == (0.5, 1)
    assert first["validation_accuracy"] < second["validation_accuracy"] == 1
    assert "does not record its number of groups" in outcome.err


@pytest.mark.slow_on_keras_3
@pytest.mark.parametrize(
    ("model_name", "norm"),
    [("cifar_resnet8", FOUR_GROUPS), pytest.param("resnet18", BATCH_NORM, marks=pytest.mark.slow)],
)
def test_a_run_that_starts_from_one_keeps_its_network(cli, model_name, norm):
    oracle, images = Oracle(model_name, norm), pixels(3, 12)
    options = {
        "model_name": model_name,
        "norm_layer": norm,
        "dataset": "cifar10",
        "synthetic_data": "host",
        "init_from": oracle.save(),
        "freeze_backbone": True,
        "learning_rate": 0,
        "weight_updates_per_epoch": 1,
    }
    assert "its own last layer" in cli.train(**options, num_epochs=1).err
    cli.train(**options, num_epochs=2)
    expected = oracle.logits(images)
    saved = Path("run", keras_api.MODEL_FILE)
    assert_same_logits(ipu_train.load_model(saved)(np.float32(images)), expected)
    for source in ("run", saved, "run/checkpoints/update-00000002.npz"):
        assert_same_logits(logits_from(source, model_name, norm, images), expected)

    probabilities = np.exp(expected) / np.exp(expected).sum(1, keepdims=True)
    cli.ok("export", "run", "--output", "served")
    exported = tf.saved_model.load("served")  # The signature alone keeps no variable alive.
    served = exported.signatures["serving_default"](images=tf.cast(images, tf.float32))
    assert_all_close([served["probabilities"]], [probabilities])
    Image.fromarray(images[0]).save("picture.png")
    _, row = csv.reader(io.StringIO(cli.ok("predict", "run", "picture.png").out))
    assert float(row[2]) == pytest.approx(probabilities[0].max(), abs=1e-5)


def strided_training():
    oracle = Oracle("cifar_resnet8", FOUR_GROUPS, "mnist", "ipu")
    model = {"model_name": oracle.model, "norm_layer": FOUR_GROUPS, "init_from": oracle.save()}
    return oracle, {**model, "num_epochs": 1, "validation": True}


@pytest.mark.slow_on_keras_3
def test_strided_groups_train_and_evaluate(cli):
    oracle, options = strided_training()
    cli.train(**options)
    trained = final_state()["weights/conv1_bn/gamma"]
    assert (trained != oracle.weights["conv1_gn/gamma"]).all()
    scores = json.loads(cli.ok("evaluate", "run", "--device=cpu").out)
    assert scores["validation_accuracy"] == summary()["validation_accuracy"]


@needs_keras_2
def test_the_ipu_runtime_asks_the_sdks_layer_for_strided_groups(cli, request):
    if request.config.getoption("--device") != "double":
        pytest.skip("resets the double")
    from tests.ipu_double import machine

    _, options = strided_training()
    cli.train(**options, run_dir="emulated")
    machine.reset()
    request.addfinalizer(machine.reset)
    cli.train(**options, device="ipu")
    assert_all_close(final_state(), final_state("emulated"), 1e-4)


def test_an_ordinary_group_norm_stores_no_option_of_graphcores():
    assert "strided_channel_grouping" not in GroupNormalization().get_config()


def test_a_given_pixel_norm_overrules_the_guess(cli):
    oracle = Oracle("cifar_resnet8", BATCH_NORM, "mnist")
    options = {"model_name": oracle.model, "init_from": oracle.save(), "learning_rate": 0}
    assert "as given" in cli.train(**options, pixel_norm="per_image", num_epochs=1).err
    assert json.loads(Path("run/run.json").read_text())["architecture"]["pixel_norm"] == "per_image"
    assert (final_state()["weights/conv1_conv/kernel"] == oracle.weights["conv1_conv/kernel"]).all()


@pytest.mark.parametrize(
    ("trained", "given", "reason"),
    [
        ((BATCH_NORM, "mnist"), {"model_name": "cifar_resnet20"}, "holds a cifar_resnet8, not a"),
        ((BATCH_NORM, "mnist"), {"model_name": "toy_model"}, "holds a cifar_resnet8, not a"),
        ((BATCH_NORM, "mnist"), {"norm_layer": FOUR_GROUPS}, "with batch norm, not group norm"),
        ((FOUR_GROUPS, "mnist"), {}, "with group norm, not batch norm"),
        ((BATCH_NORM, "cifar10"), {}, "on colour images, but these are grey"),
        ((BATCH_NORM, "imagenet", "fused"), {}, "on colour images, but these are grey"),
        ((BATCH_NORM, "mnist"), {"dataset": "cifar10"}, "on grey images, but these are colour"),
        ((BATCH_NORM, "cifar10"), {"dataset": "cifar100"}, "on 10 classes, but the data has 100"),
    ],
)
def test_a_misfit_gets_its_true_reason(cli, trained, given, reason):
    path = Oracle("cifar_resnet8", *trained).save()
    options = {"model_name": "cifar_resnet8", "synthetic_data": "host", **SCORING, **given}
    cli(*short_run(**options, init_from=path)).refused(reason)


@pytest.mark.parametrize("norm", [None, "bn_0", "gn_0"])
@pytest.mark.parametrize(
    "use", [{"init_from": "epoch_1.h5"}, {**SCORING, "checkpoint_input_dir": "."}]
)
def test_the_applications_toy_models_are_refused_as_other_networks(cli, norm, use):
    shapes = {
        "conv2d_0/kernel": (3, 3, 1, 4),
        "conv2d_0/bias": 4,
        "conv2d_1/kernel": (1, 1, 4, 8),
        "conv2d_1/bias": 8,
        "dense/kernel": (8, 10),
        "dense/bias": 10,
        **({f"{norm}/gamma": 4} if norm else {}),
    }
    write_checkpoint("epoch_1.h5", {name: np.ones(shape) for name, shape in shapes.items()})
    name = "toy_model_bn" if norm else "toy_model"
    cli(*short_run(**use, model_name=name)).refused(f"another network than our {name}:")


def test_a_resnet_with_other_weights_is_refused_as_another_network(cli):
    oracle = Oracle("cifar_resnet8", BATCH_NORM, "mnist")
    oracle.weights["conv1_conv/bias"] = np.ones(16)
    cli(*short_run(model_name=oracle.model, init_from=oracle.save())).refused(
        "another network than our cifar_resnet8: it has conv1_conv/bias besides"
    )


def test_a_misfit_of_our_own_runs_gets_its_true_reason(cli):
    write_pictures(Path("data"))
    write_pictures(Path("other"), ("cat", "dog"))
    options = {"dataset": "folder", "dataset_path": "data", "norm_layer": FOUR_GROUPS}
    cli.train(**options, run_dir="source", num_epochs=1, validation=True)
    for changes, reason in [
        ({"image_size": 16}, "images of another size than 16x16"),
        ({"dataset_path": "other"}, "trained on other classes"),
        ({"model_name": "toy_model"}, "holds a toy_model_bn, not a toy_model"),
        ({"norm_layer": GROUPS_OF_EIGHT}, f"Give norm-layer {json.dumps(FOUR_GROUPS)}"),
    ]:
        cli(*short_run(**{**options, **SCORING, **changes}, init_from="source")).refused(reason)
