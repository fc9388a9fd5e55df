"""Spiking networks and the experimental kit, from options to an exported model."""

import json
from pathlib import Path

import numpy as np
import pytest

from ipu_train.compat import keras_api
from ipu_train.runs import checkpoints
from tests.commands import events, final_state, rewind, short_run, summary, write_pictures
from tests.forks import run_fork
from tests.results.test_trained_models import SERVE, rows
from tests.support import assert_all_close

SPIKING = {
    "model_name": "spiking_resnet",
    "spiking_params": {"widths": [4, 6], "blocks": 1, "time_steps": 3, "threshold": 0.5},
}
KIT = {
    "optimizer": "powersign",
    "optimizer_params": {"mu": 0.8, "alpha": 2, "clip": 0.5},
    "lr_schedule": "lookup",
    "lr_schedule_params": {"rates": [0.3, 0], "lerp": True},
    "lr_warmup_params": "null",
    "learning_rate": 0.3,
    "l1l2_avg": {"l1": 0.1, "l2": 0.1},
    "confidence_penalty": 0.2,
}
NOISE = {
    "noise_injector": {"scale": 0.01, "backwards": True, "after": ["relu_0", "bn_1"]},
    "noise_multiplier": {"scale": 0.2, "uniform": True},
}


@pytest.mark.slow_on_keras_3
def test_the_kit_is_the_same_in_any_layout_at_any_loss_scale_and_after_a_restart(cli):
    cli.cores = 2
    cli.train(**KIT, **NOISE, run_dir="unbroken")
    assert [x["learning_rate"] for x in events("unbroken")] == pytest.approx([0.1, 0])
    options = {**KIT, **NOISE, "ckpts_per_epoch": 3}
    cli.train(**options, checkpoint_output_dir="kept")
    rewind(1)
    assert "Resuming from update 1" in cli.train(**options).err
    assert_all_close(final_state(), final_state("unbroken"), 0)

    cli.devices = 2
    staged = {"pipeline_splits": "pool_1", "pipeline_schedule": "Sequential", "recomputation": True}
    cli.train(**KIT, **NOISE, **staged, loss_scaling=256, num_epochs=1, run_dir="cut")
    expected = checkpoints.Checkpoint.read(checkpoints.path_in(Path("kept"), 3)).state
    assert_all_close({**final_state("cut"), "optimizer/scale": 1}, expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("option", ["l1l2_avg", *NOISE])
def test_the_option_reaches_the_weights(cli, option):
    short = {"num_epochs": 1, "weight_updates_per_epoch": 1}
    cli.train(**short, run_dir="without")
    cli.train(**short, **{option: {**KIT, **NOISE}[option]})
    name = "weights/conv2d_0/kernel"
    assert np.abs(final_state()[name] - final_state("without")[name]).max() > 1e-6
    assert b"Noise" not in Path("run", keras_api.MODEL_FILE).read_bytes()


def test_the_penalty_is_the_weighted_metric(cli):
    for weight in (0, 2):
        cli.train(num_epochs=1, learning_rate=0, confidence_penalty=weight, run_dir=str(weight))
    (plain,), (penalized,) = events("0"), events("2")
    assert 0 < plain["confidence"] < 1
    assert penalized["loss"] == pytest.approx(plain["loss"] + 2 * plain["confidence"], 1e-5)


@pytest.mark.slow
def test_a_spiking_run_reports_its_firing_and_exports_to_plain_tensorflow(cli):
    write_pictures(Path("data"), count=12)
    data = {"dataset": "folder", "dataset_path": "data", "recalibrate_batches": None}
    cli.train(**SPIKING, **data, validation=True, precision="16.32", loss_scaling=64)
    rates = summary()["firing_rates"]
    assert len(rates) == 5
    assert all(0.01 < rate < 0.9 for rate in rates.values())
    assert f"conv3_block1_out</td><td>{rates['conv3_block1_out']:.2%}" in Path(
        "run/report.html"
    ).read_text("utf-8")
    _, *predictions = rows(cli.ok("predict", "run", "data"))
    cli.ok("export", "run", "--output", "served")
    served = np.array(json.loads(run_fork(SERVE, "served", *(row[0] for row in predictions))))
    assert served.max(1) == pytest.approx([float(row[2]) for row in predictions], abs=1e-4)
    cli.train(**SPIKING, **data, init_from="run", num_epochs=1, run_dir="tuned")


@pytest.mark.slow
def test_a_spiking_update_is_the_same_on_two_replicas(cli):
    options = {**SPIKING, "num_epochs": 1, "weight_updates_per_epoch": 1}
    cli.train(**options)
    cli.devices = 2
    cli.train(**options, run_dir="two")
    assert_all_close(final_state("two"), final_state(), 1e-4)


def test_a_flag_changes_one_spiking_parameter_and_keeps_the_recipes_others(cli):
    recipe = ("--config", "fashion_mnist_spiking")
    before = cli.options(*recipe)["spiking-params"]
    after = cli.options(*recipe, "--spiking-params", "{decay: 0.9}")["spiking-params"]
    assert after == {**before, "decay": 0.9}
    assert cli.options(*recipe, "--model", "toy_model")["spiking-params"] is None


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({**SPIKING, "spiking_params": {"time_steps": 0}}, "time_steps"),
        ({**SPIKING, "spiking_params": {"decay": 1.5}}, "decay"),
        ({**SPIKING, "spiking_params": {"threshold": 0}}, "threshold"),
        ({**SPIKING, "spiking_params": {"widths": []}}, "widths"),
        ({**SPIKING, "norm_layer": {"name": "group_norm", "num_groups": 2}}, "group_norm"),
        ({"spiking_params": {"decay": 1}}, "model-name spiking_resnet"),
        ({"lr_schedule": "lookup", "lr_schedule_params": {"rates": []}}, "rates"),
        ({"optimizer": "addsign", "optimizer_params": {"clip": 0}}, "clip"),
        ({"noise_multiplier": {"absolute": True}}, "absolute"),
        ({"noise_injector": {"after": "relu_7"}}, "relu_7"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_setting_is_refused_by_name(cli, changes, phrase):
    cli(*short_run(**changes)).refused(phrase)
    assert not Path("run").exists()
