"""Checkpoints of Graphcore's application give its outputs, and a misfit gets its true reason."""

import csv
import io
import json
import shutil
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
from tests.support import SHARED, assert_all_close, needs_keras_2, needs_shared

BATCH_NORM = {"name": "batch_norm"}
FOUR_GROUPS = {"name": "group_norm", "num_groups": 4}
GROUPS_OF_EIGHT = {"name": "group_norm", "channels_per_group": 8}
DATASETS = {"mnist": (1, 10), "cifar10": (3, 10), "imagenet": (3, 1000)}
BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3), "resnet50": (3, 4, 6, 3)}
SCORING = {"training": False, "validation": True}


class Oracle:
    """One of the application's ResNets in float64 NumPy. It draws each weight on first use.

    `preprocessing` is where pixels are normalized: `host`, `ipu`, or `fused` on the IPU.
    """

    def __init__(self, model, norm, dataset="cifar10", preprocessing="host", dtype=np.float32):
        self.model, self.norm, self.dataset = model, norm, dataset
        self.preprocessing, self.dtype = preprocessing, dtype
        self.channels, self.classes = DATASETS[dataset]
        self.weights, self._random = {}, np.random.default_rng(0)

    def save(self, path="epoch_1.h5"):
        self.logits(pixels(self.channels, 4))
        before = ["input_1", *["preprocessing_layer"] * (self.preprocessing != "host")]
        return write_checkpoint(path, self.weights, before)

    def logits(self, images):
        x = self._preprocessed(np.float64(images))
        cifar = self.model.startswith("cifar")
        x = (self._cifar_features if cifar else self._imagenet_features)(x).mean((1, 2))
        head = "fc_layer" if cifar else "predictions"
        kernel = self._kernel(head, (x.shape[-1], self.classes))
        return x @ kernel + self._weight(f"{head}/bias", self.classes, -0.1, 0.1)

    def _preprocessed(self, x):
        if self.dataset == "mnist":
            return x if self.preprocessing == "host" else x / 255
        if self.dataset == "cifar10":
            return (x - x.mean((1, 2, 3), keepdims=True)) / x.std((1, 2, 3), keepdims=True)
        x = (x / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        return more_channels(x, 1) if self.preprocessing == "fused" else x

    def _cifar_features(self, x):
        x = relu(self._normalized(self._conv(x, "conv1_conv", 16, 3), "conv1"))
        for stage, width in ((2, 16), (3, 32), (4, 64)):
            for block in range(1, int(self.model[len("cifar_resnet") :]) // 6 + 1):
                name = f"conv{stage}_block{block}_layer"
                if width == x.shape[-1]:
                    y = self._conv(x, f"{name}1_conv", width, 3)
                else:
                    y = self._conv(x, f"{name}1_conv_ds", width, 3, 2)
                    x = more_channels(x[:, ::2, ::2], width // 2)
                y = self._conv(relu(self._normalized(y, f"{name}1")), f"{name}2_conv", width, 3)
                x = relu(x + self._normalized(y, f"{name}2"))
        return x

    def _imagenet_features(self, x):
        x = relu(self._normalized(self._conv(x, "conv1_conv", 64, 7, 2, (3, 3)), "conv1"))
        x = windows(x, 3, 2, (1, 1)).max((-2, -1))
        for stage, count in enumerate(BLOCKS[self.model], 2):
            for block in range(1, count + 1):
                name, width = f"conv{stage}_block{block}", 16 * 2**stage
                stride = 2 if block == 1 and stage > 2 else 1
                path = [(width, 3, stride), (width, 3, 1)]
                if self.model == "resnet50":
                    path = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
                y = x
                for index, shape in enumerate(path, 1):
                    y = self._conv(relu(y), f"{name}_{index}_conv", *shape)
                    y = self._normalized(y, f"{name}_{index}")
                if block == 1:
                    x = self._conv(x, f"{name}_0_conv", y.shape[-1], 1, stride)
                    x = self._normalized(x, f"{name}_0")
                x = relu(x + y)
        return x

    def _conv(self, x, name, width, size, stride=1, padding=None):
        missing = max(size - 1 - (x.shape[1] - 1) % stride, 0)
        patches = windows(x, size, stride, padding or (missing // 2, missing - missing // 2))
        kernel = self._kernel(name, (size, size, x.shape[-1], width))
        return np.tensordot(patches, kernel, ((4, 5, 3), (0, 1, 2)))

    def _normalized(self, x, name):
        width = x.shape[-1]
        if self.norm["name"] == "group_norm":
            name += "_gn"
            groups = self.norm.get("num_groups") or width // self.norm["channels_per_group"]
            mean, variance = np.empty((2, len(x), 1, 1, width))
            for group in range(groups):
                members = x[..., group::groups]
                mean[..., group::groups] = members.mean((1, 2, 3), keepdims=True)
                variance[..., group::groups] = members.var((1, 2, 3), keepdims=True)
        else:
            name += "_bn"
            mean = self._weight(f"{name}/moving_mean", width, -0.3, 0.3)
            variance = self._weight(f"{name}/moving_variance", width, 0.7, 1.5)
        gamma = self._weight(f"{name}/gamma", width, 0.5, 1)
        beta = self._weight(f"{name}/beta", width, -0.3, 0.3)
        return gamma * (x - mean) / np.sqrt(variance + 1.001e-5) + beta

    def _kernel(self, layer, shape):
        limit = np.sqrt(3 / np.prod(shape[:-1]))
        return self._weight(f"{layer}/kernel", shape, -limit, limit)

    def _weight(self, name, shape, low, high):
        if name not in self.weights:
            self.weights[name] = self._random.uniform(low, high, shape).astype(self.dtype)
        return np.float64(self.weights[name])


def relu(x):
    return np.maximum(x, 0)


def more_channels(x, count):
    return np.pad(x, [(0, 0), (0, 0), (0, 0), (0, count)])


def windows(x, size, stride, padding):
    padded = np.pad(x, [(0, 0), padding, padding, (0, 0)])
    steps = range(0, padded.shape[1] - size + 1, stride)
    rows = [[padded[:, i : i + size, j : j + size] for j in steps] for i in steps]
    return np.transpose(rows, (2, 0, 1, 5, 3, 4))


def pixels(channels, size):
    return np.random.default_rng(1).integers(0, 256, (2, size, size, channels), np.uint8)


def write_checkpoint(path, weights, weightless_layers=("input_1",)):
    """In the layout of Keras 2's `save_weights`."""
    Path(path).parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        for layer in weightless_layers:
            file.create_group(layer)
        for name, values in weights.items():
            file[f"{name.partition('/')[0]}/{name}:0"] = values
        file.attrs["layer_names"] = [name.encode() for name in file]
    return str(path)


def logits_from(source, model_name, norm, images, classes=10):
    # Always the wrong one, so the right one has to come with the weights.
    pixel_norm = "per_image" if images.shape[-1] == 1 else "unit"
    wanted = Architecture(model_name, images.shape[1:], range(classes), norm, pixel_norm)
    start = read_starting_weights(str(source), wanted)
    if start.classes:
        wanted = wanted.with_conventions({"classes": start.classes})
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
        for split in ("train", "val"):
            Path(f"data/{split}/{label}").mkdir(parents=True, exist_ok=True)
            # Validation looks at the central seven eighths.
            framed = np.pad(image, [(0, 1), (0, 1), (0, 0)])
            Image.fromarray(framed).save(f"data/{split}/{label}/{number}.png")
    data = {"dataset": "folder", "dataset_path": "data", "image_size": 8}
    model = {"model_name": oracle.model, "norm_layer": FOUR_GROUPS}
    outcome = cli.train(**data, **model, **SCORING, checkpoint_input_dir="kept")
    first, second = summary()["checkpoints"]
    assert (first["epoch"], second["epoch"]) == (0.5, 1)
    assert first["validation_accuracy"] < second["validation_accuracy"] == 1
    assert "does not record its number of groups" in outcome.err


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
    assert "its own head" in cli.train(**options, num_epochs=1).err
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


def test_other_runs_store_nothing_that_an_earlier_release_would_refuse(cli):
    cli.train(norm_layer=FOUR_GROUPS, num_epochs=1)
    earlier = json.loads(
        (Path(__file__).parents[1] / "stored/format1_keras3/run.json").read_text("utf-8")
    )
    stored = json.loads(Path("run/run.json").read_text("utf-8"))
    assert set(stored["architecture"]) <= {*earlier["architecture"], "spiking_params"}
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
    cli.train(**options, run_dir="source", num_epochs=1)
    for changes, reason in [
        ({"image_size": 16}, "images of another size than 16x16"),
        ({"dataset_path": "other"}, "trained on other classes"),
        ({"model_name": "toy_model"}, "holds a toy_model_bn, not a toy_model"),
        ({"norm_layer": GROUPS_OF_EIGHT}, f"Give norm-layer {json.dumps(FOUR_GROUPS)}"),
    ]:
        cli(*short_run(**{**options, **SCORING, **changes}, init_from="source")).refused(reason)
