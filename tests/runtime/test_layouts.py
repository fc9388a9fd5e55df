"""However a batch is cut and wherever it runs, the numbers are the same."""

import json
import re
import socket
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from ipu_train.errors import UserError
from ipu_train.rewrites.float16 import Float16Rounding
from ipu_train.runs import checkpoints
from ipu_train.runtime.portable.layout import plan_layout
from tests import deadlines
from tests.commands import events, final_state, settings_of, short_run, start_process, summary
from tests.support import assert_all_close, needs_keras_3

RESNET = {
    "model_name": "cifar_resnet8",
    "global_batch_size": 32,
    "num_epochs": 1,
    "crop_padding": 1,
}
PIPELINE = {
    "pipeline_splits": ["conv2_block1_layer2_conv", "conv3_block1_post_addition_relu"],
    "pipeline_schedule": "Sequential",
    "recomputation": True,
}
SIX_MICRO_BATCHES = settings_of(micro_batch_size=2, global_batch_size=12).runtime.batch


def test_accumulation_replicas_lanes_and_stages_agree(cli):
    cli.train(**RESNET)
    cli.cores = 3
    assert "3 steps side by side" in cli.train(**RESNET, num_replicas=4, run_dir="lanes").err
    cli.devices = 2
    log = cli.train(**RESNET, **PIPELINE, num_replicas=4, half_partials=True, run_dir="staged").err
    assert "2 devices x 4 steps" in log
    # 56,458 weights with their gradients, and 4,096 values for each of four images.
    assert re.search(r"Stage 2 on IPU 2, from conv3_block1_post_addition_relu: .* 0\.49 MiB", log)
    assert log.count("only on an IPU, and are ignored: half-partials") == 1
    for run in ("lanes", "staged"):
        assert_all_close(final_state(run), final_state(), 1e-4)
        assert events(run)[0]["loss"] == pytest.approx(events()[0]["loss"], 1e-5)


def test_distributed_batch_norm_is_a_larger_micro_batch(cli):
    cli.train(micro_batch_size=8)
    cli.train(num_replicas=4, dbn_replica_group_size=2, run_dir="grouped")
    assert_all_close(final_state("grouped"), final_state(), 0)


def test_the_stock_layer_compounds_its_momentum_over_the_accumulation(cli):
    cli.train(norm_layer={"name": "custom_batch_norm", "momentum": 0.99**2})
    assert (
        "momentum 0.9801"
        in cli.train(norm_layer={"name": "batch_norm"}, num_replicas=2, run_dir="stock").err
    )
    assert_all_close(final_state("stock"), final_state(), 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "precision", ["16.32", "16.16", pytest.param("bf16.32", marks=needs_keras_3)]
)
def test_reduced_precision_follows_float32(cli, precision):
    # The recipe's own batch. In one of 16 images, bfloat16's gap depends mostly on the draw.
    batch = {"micro_batch_size": 16, "global_batch_size": 64}
    cli.train(**batch, run_dir="exact")
    cli.train(**batch, precision=precision, loss_scaling=128)
    kernel, exact = (final_state(run)["weights/conv2d_1/kernel"] for run in ("run", "exact"))
    assert 1e-6 < np.abs(kernel - exact).max() < 5e-3
    assert (kernel == np.float16(kernel)).all() == (precision == "16.16")


def test_float16_gradients_underflow_and_overflow():
    values = tf.ones(3)
    for saturate, largest in ((True, 65504), (False, np.nan)):
        with tf.GradientTape() as tape:
            tape.watch(values)
            rounded = Float16Rounding(saturate)(values) * [1e-8, 1 + 1e-4, 1e5]
        np.testing.assert_array_equal(tape.gradient(rounded, values), [0, 1, largest])


def test_a_dynamic_scale_backs_off_until_float16_fits(cli):
    cli.train(
        precision="16.32",
        auto_loss_scaling=True,
        micro_batch_size=1,
        global_batch_size=2,
        num_epochs=4,
    )
    skipped = summary()["skipped_updates"]
    assert 0 < skipped == 12 - summary()["weight_updates"]
    assert events()[-1]["loss_scale"] == 2 ** (15 - skipped)


@pytest.mark.parametrize(("devices", "expected"), [(1, (1, 6)), (4, (3, 2)), (8, (6, 1))])
def test_uses_the_most_devices_that_divide_the_work(devices, expected):
    batch = plan_layout(SIX_MICRO_BATCHES, 1, devices, 1).batch
    assert (batch.num_replicas, batch.gradient_accumulation_count) == expected


def test_workers_must_divide_the_work():
    with pytest.raises(UserError, match="multiple of 8"):
        plan_layout(SIX_MICRO_BATCHES, 4, 1, 1)


@pytest.mark.parametrize(
    ("splits", "phrase"), [("bn_7", "Did you mean bn_1?"), ("bn_1 bn_0", "order: bn_0 bn_1")]
)
def test_a_bad_split(cli, splits, phrase):
    cli(*short_run(pipeline_splits=splits, pipeline_schedule="Sequential")).refused(phrase)
    assert not Path("run").exists()


@pytest.mark.slow_on_keras_3
@pytest.mark.parametrize(("device", "phrase"), [("ipu", "Poplar SDK"), ("gpu", "cuda extra")])
def test_an_absent_device_never_falls_back(tmp_path, request, device, phrase):
    if request.config.getoption("--device") != "double":
        pytest.skip("the SDK is installed")
    process = start_process(short_run(device=device), tmp_path, CUDA_VISIBLE_DEVICES="")
    output, _ = process.communicate(timeout=deadlines.SECONDS)
    assert process.returncode == 2
    assert len(output.splitlines()) == 1
    assert phrase in output


@pytest.fixture
def start_workers(tmp_path):
    started = []

    def start(*argv_by_worker):
        with socket.socket() as first, socket.socket() as second:
            for each in (first, second):
                each.bind(("127.0.0.1", 0))
            cluster = {"worker": [f"127.0.0.1:{x.getsockname()[1]}" for x in (first, second)]}
        for index, argv in enumerate(argv_by_worker):
            config = {"cluster": cluster, "task": {"type": "worker", "index": index}}
            started.append(
                start_process(argv, tmp_path, TF_CONFIG=json.dumps(config), no_proxy="127.0.0.1")
            )
        return started[-2:]

    yield start
    for process in started:
        process.kill()


@pytest.mark.slow_on_keras_3
def test_two_workers_agree_with_one_and_only_the_chief_writes(cli, start_workers):
    options = {"validation": True, "validation_micro_batch_size": 300, "seed": None}
    options["recalibrate_batches"] = 4
    for worker in start_workers(short_run(**options), short_run(**options, run_dir="second")):
        output, _ = worker.communicate(timeout=200)
        assert worker.returncode == 0, output
    assert not Path("second").exists()
    cli.ok("--config", "run/config.yml", "--run-dir", "alone")
    assert_all_close(final_state(), final_state("alone"), 1e-4)
    assert summary()["validation_examples"] == 1000
    assert summary()["validation_accuracy"] == pytest.approx(
        summary("alone")["validation_accuracy"], abs=0.002
    )


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_when_a_worker_dies_the_other_stops(tmp_path, start_workers, victim):
    workers = start_workers(*[short_run(num_epochs=100_000)] * 2)
    folder = tmp_path / "run" / "checkpoints"
    deadlines.wait_until(
        lambda: checkpoints.list_checkpoints(folder) or workers[0].poll() is not None
    )
    assert workers[0].poll() is None, workers[0].stdout.read()
    workers[victim].kill()
    output, _ = workers[1 - victim].communicate(timeout=120)
    assert workers[1 - victim].returncode == 1
    assert "Lost contact with another worker" in output


def test_a_bad_tf_config(cli, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", "{worker")
    cli(*short_run()).refused("TF_CONFIG")
