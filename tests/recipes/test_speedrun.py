"""The speedrun recipe's parts: its network, Muon's roles, its augmentation, and TTA."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import ipu_train
from ipu_train.compat import keras, keras_api
from ipu_train.data.sources import mnist
from ipu_train.data.transforms.flip import Flip
from ipu_train.data.transforms.shift import Shift
from ipu_train.model.families.speedrun import whitening
from ipu_train.model.weights import hidden_kernels, named_variables
from ipu_train.results.views import Views
from tests.commands import events, final_state, flags, short_run, summary, write_mnist
from tests.data.test_input_pipeline import IMAGES, stream, take
from tests.forks import run_fork
from tests.support import assert_all_close, varied

layers = keras.layers
SMALL_SPEEDRUN = {
    "config": "cifar10_speedrun",
    "dataset": "mnist",
    "dataset_path": "data",
    "device": "cpu",
    "seed": 1,
    "image_size": 12,
    "num_epochs": 2,
    "micro_batch_size": 5,
    "global_batch_size": 20,
    "lr_schedule": "const",
    "recalibrate_batches": 0,
    "ckpts_per_epoch": 1,
    "run_dir": "run",
}


def test_whitening_leaves_patches_without_mean_or_correlation():
    images = np.cumsum(varied((50, 9, 8, 3)), axis=1)
    kernel, bias = whitening(images)
    outputs = (tf.nn.conv2d(np.float64(images), kernel, 1, "VALID") + bias).numpy().reshape(-1, 24)
    np.testing.assert_allclose(outputs[:, :12], -outputs[:, 12:])
    np.testing.assert_allclose(outputs.mean(0), 0, atol=1e-6)
    np.testing.assert_allclose(np.cov(outputs[:, :12], rowvar=False), np.eye(12), atol=1e-2)


@pytest.mark.slow_on_keras_3
def test_the_recipe_resumes_exactly_and_keeps_its_whitening(cli):
    write_mnist(Path("data"))
    cli.ok(*flags(**{**SMALL_SPEEDRUN, "run_dir": "unbroken"}))
    cli.ok(*flags(**{**SMALL_SPEEDRUN, "num_epochs": 1}))
    first = final_state()
    cli.ok(*flags(**SMALL_SPEEDRUN))
    last = final_state()
    assert_all_close(last, final_state("unbroken"), 0)
    whiten, kernel = (f"weights/{name}_conv/kernel" for name in ("whiten", "conv2_2"))
    np.testing.assert_array_equal(last[whiten], first[whiten])
    np.testing.assert_array_equal(last[whiten][..., :4], -last[whiten][..., 4:])
    # Muon keeps a kernel's norm near the root of its outputs, and this one began as the identity.
    assert np.linalg.norm(last[kernel]) == pytest.approx(16, rel=0.1)
    assert np.diagonal(last[kernel][1, 1]).min() > 0.5
    assert not [name for name in last if name.endswith("gamma")]


@pytest.mark.slow
def test_plain_keras_loads_the_recipes_model(cli):
    write_mnist(Path("data"))
    cli.ok(*flags(**SMALL_SPEEDRUN))
    code = """import sys; from tensorflow import keras, fill, nn
model = keras.models.load_model(sys.argv[1], compile=False)
assert "ipu_train" not in sys.modules
print(nn.softmax(model(fill([2, 12, 12, 1], 99.0))).numpy().tolist())"""
    found = json.loads(run_fork(code, Path("run", keras_api.MODEL_FILE)))
    assert_all_close(found[:1], ipu_train.load_run("run").predict(np.full((12, 12), 99)), 1e-4)


def test_too_small_an_image_is_refused(cli):
    cli(*short_run(model_name="speedrun", image_size=7)).refused("image-size of 8")


def test_kernels_are_chosen_by_their_role_and_not_by_their_rank():
    inner = keras.Sequential([layers.Conv2D(4, 1, name="nested")], name="inner")
    chain = [
        layers.Conv2D(4, 3, name="conv"),
        layers.DepthwiseConv2D(1, name="depthwise"),
        layers.SeparableConv2D(4, 1, name="separable"),
        layers.Conv2DTranspose(4, 1, name="transposed"),
        layers.LayerNormalization([1, 2, 3], name="norm"),
        inner,
        layers.Dense(6, name="hidden"),
        layers.Conv2D(3, 2, name="head"),
        layers.Flatten(),
    ]
    x = images = keras.Input((4, 4, 1))
    for layer in chain:
        x = layer(x)
    model = keras.Model(images, x)
    chosen = {id(keras_api.tf_variable(x)) for x in hidden_kernels(model, None)}
    assert [name for name, x in named_variables(model).items() if id(x) in chosen] == [
        "conv/kernel",
        "separable/pointwise_kernel",
        "inner/nested/kernel",
        "hidden/kernel",
    ]


@pytest.mark.slow_on_keras_3
@pytest.mark.parametrize("devices", [1, 2])
def test_a_run_gives_muon_the_hidden_kernels_alone(cli, devices):
    cli.devices = devices
    options = {"model_name": "cifar_resnet8", "optimizer": "muon", "lr_schedule": "const"}
    options.update(optimizer_params={"sgd_rate_ratio": 0}, weight_updates_per_epoch=1)
    cli.train(**options, num_epochs=1)
    first = final_state()
    cli.train(**options)
    trained = [x for x in first if x.startswith("weights/") and "/moving_" not in x]
    moved = {name for name in trained if (final_state()[name] != first[name]).any()}
    assert moved == {name for name in trained if "_conv" in name}


def test_alternating_flips_show_each_image_both_ways_in_two_epochs():
    whole = stream(transforms=[Flip(True, alternate_flips=True)])
    count = whole.updates_per_epoch * whole.global_batch_size // 4
    images, labels = (np.concatenate(x) for x in take(whole.micro_batches(4, [0, 1]), 3 * count))
    mirrored = (images != IMAGES[labels]).any((1, 2, 3))
    np.testing.assert_array_equal(images[mirrored], IMAGES[labels[mirrored], :, ::-1])
    assert 0 < mirrored[: 4 * count].sum() < 4 * count
    is_odd_epoch = np.arange(len(labels)) // (4 * count) % 2 == 1
    assert len(set(zip(labels, mirrored ^ is_odd_epoch))) == len(set(labels))


@pytest.mark.parametrize("pad", [2, 9])
def test_a_shift_reflects_as_numpy_does(pad):
    rng = np.random.default_rng(0)
    images, draws = rng.integers(0, 256, (30, 6, 5, 3), np.uint8), rng.random((30, 5), np.float32)
    shifted, _ = Shift(pad, "reflect").apply(tf.constant(images), None, tf.constant(draws), 0)
    padded = np.pad(images, [(0, 0), (pad, pad), (pad, pad), (0, 0)], "reflect")
    corners = np.int32(draws[:, 1:3] * (2 * pad + 1))
    expected = [x[top : top + 6, left : left + 5] for x, (top, left) in zip(padded, corners)]
    np.testing.assert_array_equal(shifted, expected)


def tta_logits(model, images, mirrors):
    side = images.shape[1]
    padded = np.pad(np.float32(images), [(0, 0), (1, 1), (1, 1), (0, 0)], "reflect")
    views = [padded[:, x : x + side, x : x + side] for x in (0, 1, 1, 2)]
    views += [view[:, :, ::-1] for view in views if mirrors]
    return np.mean([model(view) for view in views], axis=0)


@pytest.mark.parametrize("mirrors", [False, True])
def test_the_views_are_averaged_whatever_the_batches_that_come_back(mirrors):
    images, labels, views = varied((8, 5, 5, 2)), np.arange(8), Views(mirrors)

    def model(x):
        return np.tanh(np.reshape(x, (len(x), -1)) @ varied((50, 3), 1) / 50)

    batches = views.of(tf.data.Dataset.from_tensor_slices((images, labels)).batch(4, True))
    results = [(model(x), y.numpy()) for x, y in batches]
    assert len(batches) == len(results)
    for parts in (results, [tuple(map(np.concatenate, zip(*results)))]):
        found = list(map(np.concatenate, zip(*views.gathered(parts))))
        assert_all_close(found, [model(images), labels, tta_logits(model, images, mirrors)])


@pytest.mark.slow_on_keras_3
@pytest.mark.parametrize("flip", [False, True])
def test_the_tta_score_stands_beside_the_plain_one(cli, flip):
    *_, images, _ = write_mnist(Path("data"), test=777)
    options = {"dataset": "mnist", "dataset_path": "data", "image_size": 28, "flip": flip}
    options.update(num_epochs=1, recalibrate_batches=4)
    # The test images are labelled as this same model classifies them with TTA.
    cli.train(**options, run_dir="first")
    first, images = ipu_train.load_run("first"), images[..., None]
    labels = tta_logits(first.keras_model(), images, flip).argmax(1)
    file = Path("data", mnist.FILES[-1])
    file.write_bytes(file.read_bytes()[:8] + np.uint8(labels).tobytes())
    outcome = cli.train(**options, validation=True, tta=True)
    run = ipu_train.load_run("run")
    plain = np.mean(run.predict(images).argmax(1) == labels)
    assert plain < 1
    for scores in (summary(), events()[-1], run.evaluate(device="cpu")):
        assert scores["validation_accuracy"] == plain
        assert scores["validation_tta_accuracy"] == 1
    assert "validation_tta_accuracy" in events()[0]
    assert "validation_tta_accuracy" not in run.evaluate(tta=False, device="cpu")
    for text in (outcome.out, Path("run/report.html").read_text("utf-8")):
        assert "test-time augmentation" in text


def test_a_finished_run_says_how_to_get_its_tta_score(cli):
    cli.train(num_epochs=1)
    assert (
        "ipu-train evaluate takes that flag"
        in cli.train(num_epochs=1, tta=True, validation=True).err
    )
