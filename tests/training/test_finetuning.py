"""What `finetune` is made of: sizing, the fitted head, class balance, averaging and squeezing."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import ipu_train
from ipu_train.data.loading import chosen_transforms
from ipu_train.runs.checkpoints import Checkpoint
from ipu_train.tasks.settings import LossSettings
from ipu_train.tasks.single_label import SingleLabel
from ipu_train.training.sizing import sized
from tests.commands import events, final_state, settings_of, short_run, summary, write_pictures
from tests.support import ROOT, assert_all_close, needs_keras_2, varied

OWN = {"dataset": "folder", "dataset_path": "data", "validation": True}


@pytest.mark.parametrize(
    ("images", "epochs", "batch"),
    [(5, 10, 4), (16, 10, 16), (320, 5, 16), (2000, 2, 16), (50000, 2, 16)],
)
def test_the_recipe_suits_the_size_of_the_data(cli, images, epochs, batch):
    settings = sized(settings_of(**cli.options("--config=finetune")), images)
    assert (settings.run.epochs, settings.runtime.batch.global_batch_size) == (epochs, batch)
    given = cli.options("--config=finetune", "--num-epochs=3", "--global-batch-size=32")
    settings = sized(settings_of(**given), images)
    assert (settings.run.epochs, settings.runtime.batch.global_batch_size) == (3, 32)


def test_a_sized_run_is_found_again_and_a_change_of_its_data_is_named(cli):
    write_pictures(Path("data"), count=5)
    options = {**OWN, "num_epochs": "auto", "fit_batch": True, "weight_updates_per_epoch": 1}
    options.update(ckpts_per_epoch=0, lr_warmup_params={"warmup_share": 0.1})
    assert "30 updates of 8 images" in cli.train(**options).err
    assert [x["learning_rate"] for x in events()[:4]] == pytest.approx(
        [0.0075, 0.015, 0.0225, 0.03]
    )
    assert "finished already" in cli.train(**options).err
    assert "finished already" in cli.ok("--config=run/config.yml", "--run-dir=run").err
    write_pictures(Path("data"), count=9)
    cli(*short_run(**options)).refused("The data has changed")


@pytest.mark.parametrize(
    "model",
    ["toy_model_bn", pytest.param(f"{ROOT}/tests/own_models.py:excited", marks=pytest.mark.slow)],
)
def test_a_fitted_head_knows_rare_classes_before_any_update(cli, model):
    cli.train(dataset="cifar10", synthetic_data="host", run_dir="source", model_name=model)
    write_pictures(Path("data/train"), "abc", count=30)
    for path in Path("data/train").glob("[bc]/??.png"):
        path.unlink()
    write_pictures(Path("data/val"), "abc", seed=1)
    frozen = {"init_from": "source", "freeze_backbone": True, "learning_rate": 0, "num_epochs": 1}
    cli.train(**OWN, **frozen, model_name=model, fit_head=True, class_balance="logits")
    assert summary()["validation_accuracy"] == 1


def test_frozen_batch_norms_keep_their_weights_while_the_rest_trains(cli):
    cli.train(run_dir="source", num_epochs=1)
    cli.train(init_from="source", freeze_batch_norm=True, num_epochs=1, weight_decay=0.1)
    before, after = final_state("source"), final_state()
    names = [name for name in before if name.startswith("weights/")]
    kept = [name for name in names if np.array_equal(before[name], after[name])]
    assert kept == [name for name in names if "/bn_" in name] != []
    cli(*short_run(freeze_batch_norm=True, run_dir="random")).refused("init-from")
    assert not cli.options("--config=finetune", "--init-from=null")["freeze-batch-norm"]


@pytest.mark.parametrize("balance", ["none", "logits", "weights"])
@pytest.mark.parametrize("soft", [False, True])
def test_balanced_losses(balance, soft):
    logits, sizes, labels = varied((5, 3)), np.array([70, 20, 3]), np.array([0, 1, 2, 0, 2])
    targets = (
        np.float32(0.7 * np.eye(3)[labels] + 0.3 * np.eye(3)[labels[::-1]]) if soft else labels
    )
    shares = targets if soft else np.eye(3)[labels]
    odds = np.exp(np.float64(logits)) * (sizes if balance == "logits" else 1)
    prior = sizes / 93 if balance == "logits" else 1 / 3
    expected = -((0.9 * shares + 0.1 * prior) * np.log(odds / odds.sum(1, keepdims=True))).sum(1)
    expected *= shares @ (31 / sizes) if balance == "weights" else 1
    settings = LossSettings(label_smoothing=0.1, class_balance=balance)
    found = SingleLabel().losses(tf.constant(targets), logits, settings, sizes.tolist())
    assert_all_close([found], [expected])


@pytest.mark.parametrize("balance", ["logits", "weights"])
def test_with_label_smoothing_a_very_rare_class_does_not_win_on_every_image(balance):
    settings, logits = LossSettings(label_smoothing=0.1, class_balance=balance), tf.zeros((2, 2))
    for _ in range(50):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            loss = SingleLabel().losses(tf.range(2), logits, settings, [1000, 5])
        logits -= 0.1 * tf.sign(tape.gradient(loss, logits))
    assert np.argmax(logits, 1).tolist() == [0, 1]


AVERAGING = {"weight_ema": 0.7, "lr_schedule": "const", "recalibrate_batches": 3}


@pytest.mark.slow
def test_the_saved_model_is_the_moving_average_with_statistics_of_its_own(cli):
    cli.train(learning_rate=0, num_epochs=1, run_dir="initial")
    cli.train(**AVERAGING, ckpts_per_epoch=3, checkpoint_output_dir="kept")
    name = "weights/conv2d_0/kernel"
    average = np.float64(final_state("initial")[name])
    for path in sorted(Path("kept").iterdir()):
        average = 0.7 * average + 0.3 * Checkpoint.read(path).state[name]
    model = ipu_train.load_run("run").keras_model()
    assert_all_close([model.get_layer("conv2d_0").get_weights()[0]], [average], 1e-6)

    still = {"learning_rate": 0, "num_epochs": 1, "recalibrate_batches": 3}
    cli.train(**still, init_from="run", run_dir="measured")
    for layer in ("bn_0", "bn_1"):
        mean, key = model.get_layer(layer).get_weights()[2], f"weights/{layer}/moving_mean"
        assert_all_close([mean], [final_state("measured")[key]])
        assert np.abs(mean - final_state()[key]).max() > 0.01


@pytest.mark.slow
def test_averaging_resumes_exactly_in_any_layout_and_leaves_training_alone(cli):
    options = {**AVERAGING, "validation": True}
    cli.train(**options, run_dir="unbroken")
    cli.train(**options, num_epochs=1)
    cli.train(**options)
    assert_all_close(final_state(), final_state("unbroken"), 0)
    best = ipu_train.load_run("unbroken").evaluate(checkpoint="update-00000003.npz", device="cpu")
    assert best["validation_loss"] == pytest.approx(events("unbroken")[0]["validation_loss"], 1e-5)
    cli.devices = 2
    cli.train(lr_schedule="const", num_replicas=2, run_dir="plain")
    assert_all_close(
        {key: final_state()[key] for key in final_state("plain")}, final_state("plain")
    )


@needs_keras_2
def test_on_ipus(cli, device):
    write_pictures(Path("data"), count=12)
    Path("data/red/0.png").unlink()
    options = {**OWN, **AVERAGING, "class_balance": "logits", "num_replicas": 2, "num_epochs": 1}
    cli.train(**options, run_dir="emulated")
    cli.train(**options, device=device)
    assert_all_close(final_state(), final_state("emulated"), 1e-4)
    cli(*short_run(**OWN, patience=1, device=device, run_dir="b")).refused("patience")


def test_squeezing_keeps_the_edges_that_cropping_cuts(cli):
    for number in range(20):
        pixels = np.random.default_rng(number).integers(0, 50, (12, 60, 3), np.uint8)
        pixels[:, :10] += np.uint8(number % 2 * 200)
        Path("data", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(Path("data", "ab"[number % 2], f"{number}.png"))
    cli.train(**OWN, image_fit="squeeze", flip=False, recalibrate_batches=4)
    assert ipu_train.load_run("run").predict("data").argmax(1).tolist() == [0] * 10 + [1] * 10
    assert not chosen_transforms(
        settings_of(dataset="folder", image_fit="squeeze", flip=False).data
    )
