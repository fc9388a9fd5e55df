"""A run and its directory: results, resuming and refusals."""

import errno
import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from ipu_train.compat import keras_api
from ipu_train.runs import checkpoints
from ipu_train.runs.directory import RunDirectory
from ipu_train.tasks import estimates
from ipu_train.tasks.single_label import SingleLabelEvaluation
from ipu_train.training.trainer import Trainer
from tests import deadlines
from tests.commands import (
    events,
    final_state,
    short_run,
    snapshot,
    start_process,
    summary,
    write_mnist,
)
from tests.forks import errors_beside, run_fork, start_fork
from tests.support import ROOT, assert_all_close

PLAIN_KERAS = """
import gzip, sys, numpy as np, tensorflow as tf
def read(name, header):
    return np.frombuffer(gzip.open(f"{sys.argv[2]}/t10k-{name}-ubyte.gz").read()[header:], np.uint8)
images, labels = np.float32(read("images-idx3", 16)).reshape(-1, 28, 28, 1), read("labels-idx1", 8)
model = tf.keras.models.load_model(sys.argv[1], compile=False)
assert "ipu_train" not in sys.modules
print(np.mean(np.argmax(model(images), 1) == labels))
"""
ADAM = {"optimizer": "adamw", "learning_rate": 0.01, "auto_loss_scaling": True, "crop_padding": 1}


@pytest.mark.slow
def test_the_quickstart_learns_and_plain_keras_agrees(cli):
    # With the warm-up, one epoch would end at the highest rate, where the score jumps about.
    short = ["--num-epochs=1", "--lr-warmup-params=null"]
    outcome = cli.ok("--device=cpu", *short, "--logs-per-epoch=3", "--seed=1")
    result, run = summary("runs/quickstart"), Path("runs/quickstart")
    assert result["validation_accuracy"] > 0.75
    assert (result["validation_examples"], result["weight_updates"], result["device"]) == (
        1000,
        93,
        "cpu",
    )
    assert result["classes"][-1] == "Ankle boot"
    assert "statistics are recalibrated" in outcome.err
    assert [event["update"] for event in events(run)] == [31, 62, 93]
    assert {"epoch", "loss", "accuracy", "learning_rate", "loss_scale", "images_per_second"} < set(
        events(run)[0]
    )
    sample = ROOT / "ipu_train" / "data" / "fashion_mnist_sample"
    assert (
        float(run_fork(PLAIN_KERAS, run / keras_api.MODEL_FILE, sample))
        == result["validation_accuracy"]
    )


@pytest.mark.slow
def test_config_yml_repeats_a_run_whose_seed_was_drawn(cli):
    cli.train(seed=None)
    cli.ok("--config", "run/config.yml", "--run-dir", "again")
    assert_all_close(final_state("again"), final_state(), 0)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.slow
def test_each_validation_image_counts_once(cli, devices):
    write_mnist(Path("data"), test=10)
    cli.devices = devices
    batch = {"micro_batch_size": 3, "num_replicas": 2, "global_batch_size": 6}
    cli.train(
        dataset="mnist",
        dataset_path="data",
        validation=True,
        validation_micro_batch_size=None,
        **batch,
    )
    per_class = json.loads(cli.ok("evaluate", "run", "--device=cpu").out)["per_class"]
    assert summary()["validation_examples"] == 10
    assert [score["examples"] for score in per_class.values()] == [1] * 10


def test_a_finished_run_prints_its_result_and_refuses_other_options(cli):
    first, before = cli.train(), snapshot("run")
    assert cli.train(seed=None, logs_per_epoch=2).out == first.out
    cli(*short_run(learning_rate=0.5, num_epochs=1)).refused("learning-rate", "num-epochs")
    assert snapshot("run") == before


def test_other_options_get_another_default_directory(cli):
    for rate in (0.1, 0.2, 0.1):
        cli.train(run_dir=None, learning_rate=rate, num_epochs=1)
    assert sorted(os.listdir("runs")) == ["quickstart", "quickstart-2"]


def test_a_users_own_files_are_not_overwritten(cli):
    Path("run").mkdir()
    Path("run/config.yml").write_text("mine")
    cli(*short_run()).refused("config.yml")
    assert snapshot("run") == {Path("run/config.yml"): b"mine"}


def test_a_global_batch_larger_than_the_data(cli):
    cli(*short_run(global_batch_size=8000)).refused("global-batch-size", "6000")
    assert not Path("run").exists()


def signal_at(monkeypatch, update, number):
    count = Trainer._count

    def count_and_signal(self, progress):
        count(self, progress)
        if progress.update == update:
            os.kill(os.getpid(), number)

    monkeypatch.setattr(Trainer, "_count", count_and_signal)


@pytest.mark.parametrize(
    ("number", "changes"),
    [
        (signal.SIGTERM, {}),
        pytest.param(signal.SIGINT, {"precision": "16.16"}, marks=pytest.mark.slow),
    ],
)
def test_a_signal_saves_and_the_run_resumes_bit_for_bit(cli, monkeypatch, number, changes):
    cli.cores = 2
    cli.train(run_dir="unbroken", **ADAM, **changes)
    signal_at(monkeypatch, 4, number)
    assert cli(*short_run(**ADAM, **changes)).status == 128 + number
    assert "Resuming from update 4" in cli.train(**ADAM, **changes).err
    assert_all_close(final_state(), final_state("unbroken"), 0)
    assert [x["loss"] for x in events()] == [x["loss"] for x in events("unbroken")]


@pytest.mark.slow
def test_a_checkpoint_resumes_on_another_layout(cli, monkeypatch):
    cli.train(run_dir="unbroken")
    signal_at(monkeypatch, 2, signal.SIGTERM)
    cli(*short_run())
    cli.devices = 2
    assert "2 devices" in cli.train(num_replicas=4).err
    assert_all_close(final_state(), final_state("unbroken"))


@pytest.mark.slow
def test_a_run_killed_outright_resumes_bit_for_bit(tmp_path, monkeypatch):
    """Every other kill waits for a checkpoint that is half written."""
    kills = 10
    options = {**ADAM, "num_epochs": 12 * kills, "ckpts_per_epoch": 1.5, "logs_per_epoch": 3}
    unbroken = start_process(short_run(**options, run_dir="unbroken"), tmp_path)
    output, _ = unbroken.communicate(timeout=deadlines.SECONDS)
    assert unbroken.returncode == 0, output
    folder, generator = tmp_path / "run" / "checkpoints", np.random.default_rng(0)
    command, log = "from ipu_train.cli import run; run()", tmp_path / "log"
    monkeypatch.chdir(tmp_path)

    def newest():
        return max(checkpoints.list_checkpoints(folder), default=0)

    def wait_for(process, condition, **options):
        deadlines.wait_until(lambda: condition() or not process.is_alive(), **options)
        assert process.is_alive(), errors_beside(log)

    for kill in range(kills):
        update = newest() + generator.integers(1, 9)
        process = start_fork(command, *short_run(**options), output=log)
        wait_for(process, lambda at=update: newest() >= at)
        time.sleep(generator.uniform(0, 0.02))
        if kill % 2:
            wait_for(process, lambda: list(folder.glob(".partial-*")), pause=0)
        process.kill()
        process.join(deadlines.SECONDS)
    output, _ = start_process(short_run(**options), tmp_path).communicate(timeout=deadlines.SECONDS)
    assert "Resuming" in output
    assert_all_close(final_state(tmp_path / "run"), final_state(tmp_path / "unbroken"), 0)
    assert [event["update"] for event in events(tmp_path / "run")] == list(range(1, 36 * kills + 1))


def test_a_checkpoint_cut_short_gives_way_to_the_one_before(cli):
    cli.train()
    expected, newest = final_state(), Path("run/checkpoints/update-00000006.npz")
    newest.write_bytes(newest.read_bytes()[:-100])
    Path("run/summary.json").unlink()
    log = cli.train().err
    assert "update-00000006.npz is cut short" in log
    assert "Resuming from update 3" in log
    assert_all_close(final_state(), expected, 0)


@pytest.mark.slow
def test_more_epochs_keep_the_best_checkpoint_and_the_earlier_results(cli, monkeypatch):
    scores = iter([0.9, *[0.8] * 4])
    validate = Trainer._validate

    def validate_with_a_set_score(self, *arguments):
        score = next(scores)
        monkeypatch.setattr(SingleLabelEvaluation, "accuracy", score)
        monkeypatch.setattr(estimates, "share_of", lambda *_: estimates.share(score, 100))
        return validate(self, *arguments)

    monkeypatch.setattr(Trainer, "_validate", validate_with_a_set_score)
    cli.train(num_epochs=1, validation=True)
    cli.train(num_epochs=5, validation=True, sweep=True, target_accuracy=0.85)
    assert list(checkpoints.list_checkpoints(Path("run/checkpoints"))) == [3, 9, 12, 15]
    assert (summary()["validation_accuracy"], summary()["epochs_to_target"]) == (0.8, 1)
    assert summary("run/earlier/1")["validation_accuracy"] == 0.9
    assert Path("run/earlier/1", keras_api.MODEL_FILE).is_file()


def test_a_full_disk_leaves_the_last_checkpoint_whole(cli, monkeypatch):
    write = Path.write_bytes

    def fill_up(path, data):
        if path.name.endswith("06.npz"):
            write(path, data[:100])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    outcome = cli(*short_run())
    assert outcome.status == 1
    assert "No space left on device" in outcome.err
    assert os.listdir("run/checkpoints") == ["update-00000003.npz"]
    assert final_state()["optimizer/iterations"] == 3


def test_two_processes_cannot_share_a_directory(cli):
    cli.train(num_epochs=1)
    other = RunDirectory(Path("run"))
    other.lock()
    cli(*short_run()).refused("in use by another process")
    other.release()


@pytest.mark.slow
def test_kept_checkpoints_can_each_be_validated(cli):
    cli.train(checkpoint_output_dir="kept", num_epochs=5, first_ckpt_epoch=2, validation=True)
    cli.train(training=False, validation=True, checkpoint_input_dir="kept", run_dir="scores")
    scored = summary("scores")["checkpoints"]
    assert [entry["epoch"] for entry in scored] == [2, 3, 4, 5]
    assert [x["validation_accuracy"] for x in scored] == [
        x["validation_accuracy"] for x in events()[1:]
    ]


def test_clean_dir_deletes_only_checkpoints(cli):
    cli.train(clean_dir=True)
    assert not os.listdir("run/checkpoints")
    assert "validation_accuracy" in cli.ok("evaluate", "run", "--device=cpu").out


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"num_epochs": 20}, "50 weight updates in a row"),
        ({}, "not finite"),
        ({"fp_exceptions": True}, "fp-exceptions"),
    ],
)
@pytest.mark.slow
def test_gradients_that_are_never_finite_stop_the_run(cli, changes, phrase):
    outcome = cli(*short_run(precision="16.32", nanoo=True, loss_scaling=1e30, **changes))
    assert outcome.status == 1
    assert phrase in outcome.err
    assert not Path("run/summary.json").exists()


@pytest.mark.slow
def test_a_short_run_says_how_stale_its_statistics_are(cli):
    options = {"num_epochs": 1, "weight_updates_per_epoch": 50}
    options["norm_layer"] = {"name": "custom_batch_norm", "momentum": 0.99}
    assert "60% of the initial statistics remain" in cli.train(**options).err
    cli.train(**options, recalibrate_batches=20, run_dir="recalibrated")
    stale, fresh = final_state(), final_state("recalibrated")
    assert (stale["weights/conv2d_0/kernel"] == fresh["weights/conv2d_0/kernel"]).all()
    assert np.min(stale["weights/bn_0/moving_variance"]) > 0.6
    assert np.median(fresh["weights/bn_0/moving_variance"]) < 0.3


def test_tensorboard_and_wandb_get_the_events(cli, monkeypatch):
    pytest.importorskip("wandb")
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    cli.train(tensorboard=True, wandb=True, wandb_run_name="my-run", wandb_tags=["my-tag"])
    board = accumulator.EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in board.Tensors("loss")] == [3, 6]
    (record,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert all(word in record.read_bytes() for word in (b"my-run", b"my-tag", b"images_per_second"))
    assert record.name == f"run-{RunDirectory(Path('run')).read_manifest().run_id}.wandb"


def test_a_resumed_run_is_the_same_run_in_wandb_and_another_is_not(cli, monkeypatch):
    wandb = Mock(__spec__=Mock())
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.delenv("WANDB_RUN_ID", raising=False)
    signal_at(monkeypatch, 2, signal.SIGTERM)
    assert cli(*short_run(wandb=True)).status == 143
    cli.train(wandb=True)
    assert cli(*short_run(wandb=True, run_dir="other")).status == 143
    first, resumed, other = (call.kwargs for call in wandb.init.call_args_list)
    assert first["id"] == resumed["id"] != other["id"]
    assert resumed["resume"] == "allow"
