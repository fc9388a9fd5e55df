"""The IPU runtime, on the SDK's double or, with `--device`, on the real SDK."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.commands import events, final_state, short_run, summary, write_mnist
from tests.data.test_transforms import assert_soft_targets_train_as_smoothing
from tests.recipes.test_experimental_recipes import KIT, NOISE, SPIKING
from tests.support import (
    ROOT,
    assert_all_close,
    needs_keras_2,
)

pytestmark = needs_keras_2

STAGES = {"pipeline_splits": ["conv2d_1"], "recomputation": True}


def assert_equals_emulation(cli, device, **changes):
    options = {
        "global_batch_size": 32,
        "num_epochs": 1,
        "validation": True,
        "clip_norm": 2,
        **changes,
    }
    cli.train(**options, run_dir="emulated")
    cli.train(**options, device=device)
    assert_all_close(final_state(), final_state("emulated"), 1e-4)
    result, emulated = summary(), summary("emulated")
    assert (result["device"], result["validation_examples"]) == (device, 1000)
    for name in ("validation_accuracy", "validation_tta_accuracy")[: 1 + ("tta" in changes)]:
        assert result[name] == pytest.approx(emulated[name], abs=0.002)
    for name in ("loss", "accuracy", "confidence"):
        assert events()[0][name] == pytest.approx(events("emulated")[0][name], 1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"global_batch_size": 4},
        {"loss_scaling": 128, "optimizer": "lars"},
        {"num_replicas": 4, "auto_loss_scaling": True},
        {**STAGES, "pipeline_validation_model": True, "validation_micro_batch_size": 300},
        {
            "pipeline_stages": 2,
            "num_replicas": 2,
            "pipeline_schedule": "Interleaved",
            "accelerator_side_reduction": True,
        },
        {"norm_layer": {"name": "group_norm", "num_groups": 4}},
        {"optimizer": "muon", "learning_rate": 0.01, "tta": True, "flip": True},
    ],
    ids=["plain", "accumulated", "replicated", "pipelined", "both", "group norm", "Muon and TTA"],
)
def test_ends_where_emulation_does(cli, device, changes):
    if device == "ipu-model" and "num_replicas" in changes:
        pytest.skip("the IPU Model has one replica")
    assert_equals_emulation(cli, device, **changes)


@pytest.mark.parametrize(("changes", "ipus"), [({}, 1), (STAGES, 2)])
def test_under_poprun(cli, machine, changes, ipus):
    machine.poprun = 2, ipus
    assert_equals_emulation(cli, "ipu", num_replicas=2, **changes)
    cli(*short_run(device="ipu", num_replicas=4, run_dir="other")).refused(
        "poprun --num-replicas 4"
    )


@pytest.mark.parametrize("precision", ["16.32", "16.16"])
def test_float16_follows_float32(cli, device, precision):
    cli.train(run_dir="exact")
    cli.train(device=device, precision=precision, loss_scaling=128, validation=True)
    state, exact = final_state(), final_state("exact")
    assert state["weights/conv2d_0/kernel"].dtype == (
        np.float16 if precision == "16.16" else np.float32
    )
    assert state["weights/bn_0/moving_variance"].dtype == np.float32
    for name in ("weights/conv2d_1/kernel", "weights/bn_1/moving_variance"):
        np.testing.assert_allclose(state[name], exact[name], atol=5e-3)


def test_a_spiking_network_and_the_kit(cli, device):
    assert_equals_emulation(cli, device, **SPIKING, **KIT, weight_updates_per_epoch=1)


def test_noise_in_a_pipeline_neither_writes_nor_captures_a_variable(cli, device):
    staged = {**STAGES, "num_epochs": 1, "device": device}
    cli.train(**staged, run_dir="quiet")
    cli.train(**staged, **NOISE, auto_loss_scaling=True)
    assert summary()["weight_updates"] == 3
    assert events()[0]["loss"] != events("quiet")[0]["loss"]


PENALIZED = """
from ipu_train.compat import keras

layers = keras.layers


class Penalty(layers.Layer):
    def call(self, x):
        self.add_loss(keras.backend.mean(x**2))
        return x


def around(first, shape, classes):
    head = layers.Dense(classes, kernel_regularizer="l2", name="head")
    images = keras.Input(shape)
    return keras.Model(images, head(layers.Flatten()(first(images))))


def weights(shape, classes):
    return around(layers.Conv2D(2, 3, bias_regularizer="l1", name="first"), shape, classes)


def activations(shape, classes):
    return around(Penalty(name="first"), shape, classes)
"""


def test_a_pipeline_takes_only_the_losses_that_its_last_stage_can_compute(cli, device):
    Path("penalized.py").write_text(PENALIZED)
    weights = {"model_name": "penalized.py:weights", "pipeline_splits": ["head"]}
    cli(*short_run(**weights, device=device)).refused("first", "weight regularizer")
    activations = {**weights, "model_name": "penalized.py:activations", "device_mapping": [0, 0]}
    cli(*short_run(**activations, device=device)).refused("first", "add_loss")
    assert_equals_emulation(cli, device, **weights, device_mapping=[0, 0])


def test_soft_targets_reach_the_loss(cli, device, monkeypatch):
    assert_soft_targets_train_as_smoothing(cli, monkeypatch, device=device)


def test_a_run_goes_on_from_an_ipu_to_a_cpu_and_back(cli, device):
    options = {"lr_schedule": "const", "ckpts_per_epoch": 1.5}
    cli.train(**options, num_epochs=3, run_dir="unbroken")
    for epochs, place in enumerate((device, "cpu", device), 1):
        cli.train(**options, num_epochs=epochs, device=place)
    assert_all_close(final_state(), final_state("unbroken"), 1e-4)


def test_the_options_reach_the_sdk(cli, machine):
    cli.train(
        **STAGES,
        device="ipu",
        num_replicas=2,
        global_batch_size=32,
        weight_updates_per_epoch=4,
        logs_per_epoch=2,
        device_mapping=[0, 0],
        dbn_replica_group_size=2,
        available_memory_proportion=[10, 20, 30, 13.5],
        internal_exchange_optimization_target="memory",
        scheduling_algorithm="SHORTEST_PATH",
        stochastic_rounding="REPLICA_IDENTICAL_ONLY",
        max_cross_replica_buffer_size=11,
        max_reduce_many_buffer_size=12,
        min_remote_tensor_size=13,
        prefetch_depth=3,
        optimizer_state_offloading=False,
        validation=True,
        validation_num_replicas=8,
        mlperf_logging=True,
        target_accuracy=0,
        **dict.fromkeys(("half_partials", "stable_norm", "conv_dithering", "fp_exceptions"), True),
        accelerator_side_reduction=True,
    )
    (_, training, validation), (model,) = machine.configs, machine.fitted
    expected = {
        "auto_select_ipus": [2],
        "allow_recompute": True,
        "device_connection.type": "ON_DEMAND",
        "scheduling.algorithm": "SHORTEST_PATH",
        "floating_point_behaviour.esr": "REPLICA_IDENTICAL_ONLY",
        "floating_point_behaviour.oflo": True,
        "norms.use_stable_statistics": True,
        "norms.experimental.distributed_batch_norm_replica_group_size": 2,
        "optimizations.maximum_cross_replica_sum_buffer_size": 11,
        "optimizations.maximum_reduce_many_buffer_size": 12,
        "optimizations.minimum_remote_tensor_size": 13,
        "compilation_poplar_options": {"opt.internalExchangeOptimisationTarget": "memory"},
        "convolutions.poplar_options": {"partialsType": "half", "enableConvDithering": "true"},
    }
    assert {name: getattr(training[name], "name", training[name]) for name in expected} == expected
    assert validation["auto_select_ipus"] == [8]
    pipelining = model.sdk.pipelining
    assert (model.sdk.stages["pool_0"], model.sdk.stages["conv2d_1"]) == (0, 1)
    assert (pipelining["offload_weight_update_variables"], pipelining["accumulate_outfeed"]) == (
        False,
        True,
    )
    stage = pipelining["backward_propagation_stages_poplar_options"][1]
    assert stage.matmul_options["availableMemoryProportion"] == "0.135"
    assert (model.input.dtype, model.sdk.infeed) == (tf.uint8, {"prefetch_depth": 3})
    assert int(model._steps_per_execution) == 2 * 4
    assert [event["update"] for event in events()] == [2, 4, 6, 8]
    assert summary()["epochs_to_target"] == 1


def test_compile_only_needs_no_ipu_and_writes_no_run(cli, machine):
    machine.attached_ipus = 0
    cli(*short_run(device="ipu", compile_only=True)).refused("executable-cache-path")
    outcome = cli.train(
        device="ipu", compile_only=True, executable_cache_path="cache", validation=True
    )
    assert "Compiled" in outcome.out
    assert "--executable_cache_path=cache" in os.environ["TF_POPLAR_FLAGS"]
    assert os.listdir() == ["cache"]


def test_without_hardware(cli, machine):
    machine.attached_ipus = 0
    cli(*short_run(device="ipu")).refused("No IPU is attached")
    assert "Device: cpu" in cli.train(device="auto").err
    assert "Device: ipu-model" in cli.train(device="ipu-model", run_dir="model").err


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"num_replicas": 4}, "Cannot get 4 IPUs"),
        ({"num_replicas": 3}, "powers of two"),
        ({"prefetch_depth": 256}, "at most 255"),
        ({"precision": "bf16.32"}, "no bfloat16"),
        ({"num_replicas": 2, "device": "ipu-model"}, "one replica"),
    ],
)
def test_what_the_ipus_cannot_do(cli, machine, changes, phrase):
    machine.attached_ipus = 2
    cli(*short_run(**{"device": "ipu", **changes})).refused(phrase)
    assert not Path("run").exists()


def test_two_instances_end_where_one_cpu_does(cli, machine, tmp_path):
    options = {"global_batch_size": 32, "num_epochs": 1, "validation": True, "num_replicas": 4}
    cli.train(**options, run_dir="emulated")
    # Only the chief knows a drawn seed, a checkpoint to resume from, or the run directory.
    for epochs, seed in ((1, 7), (2, None)):
        flags = short_run(**{**options, "num_epochs": epochs}, device="ipu", seed=seed)
        outcomes = poprun(tmp_path, [flags, flags], replicas=4)
        assert [status for status, _ in outcomes] == [0, 0], outcomes
        assert_all_close(final_state("0/run"), final_state("emulated"), 1e-4)
        assert events("0/run")[-1]["loss"] == pytest.approx(events("emulated")[-1]["loss"], 1e-4)
        assert summary("0/run")["validation_accuracy"] == pytest.approx(
            summary("emulated")["validation_accuracy"], abs=0.002
        )
        cli.train(**{**options, "num_epochs": 2}, run_dir="emulated")
    assert not os.listdir("1")


def test_a_mistake_on_one_instance_stops_both(machine, tmp_path):
    write_mnist(tmp_path / "data")
    flags = short_run(device="ipu", num_replicas=2, dataset="mnist")
    (tmp_path / "partial").mkdir()
    (tmp_path / "partial" / "train-images-idx3-ubyte").touch()
    both = [[*flags, f"--dataset-path={tmp_path / name}"] for name in ("data", "partial")]
    for status, output in poprun(tmp_path, both, replicas=2):
        assert (status, "On worker 1" in output, "Traceback" in output) == (2, True, False), output


def poprun(folder, flags_by_instance, replicas):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    processes = []
    for index, flags in enumerate(flags_by_instance):
        (folder / str(index)).mkdir(exist_ok=True)
        layout = map(str, (port, index, len(flags_by_instance), replicas, 1))
        processes.append(
            subprocess.Popen(
                [sys.executable, "-m", "tests.ipu_double.instances", *layout, *flags],
                cwd=folder / str(index),
                env={**os.environ, "PYTHONPATH": str(ROOT)},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
        return [(process.returncode, output) for process, output in zip(processes, outputs)]
    finally:
        for process in processes:
            process.kill()


def test_synthetic_data_on_the_ipu_reports_speed_and_no_score(cli, machine):
    cli.train(device="ipu", synthetic_data="ipu", num_replicas=2, validation=True)
    assert summary()["validation_accuracy"] is None
    assert summary()["images_per_second"] > 0
    assert [event["loss"] for event in events()] == [None, None]


@pytest.mark.parametrize("stages", [1, 2])
def test_export_for_ipu_serving_agrees_with_the_plain_export(cli, machine, stages):
    cli.train()
    machine.attached_ipus = 0
    cli.ok("export", "run", "--output", "plain")
    serving = ["--micro-batch-size", 3, "--precision", "32.32", "--pipeline-stages", stages]
    cli("export", "run", "--output", "ipu", *serving).refused("add --device ipu")
    cli.ok("export", "run", "--output", "ipu", "--device", "ipu", *serving)
    assert (machine.ipus, machine.exported[0]._stages()) == (stages, stages)
    images = tf.constant(np.random.default_rng(0).integers(0, 256, (3, 20, 17, 1)), tf.float32)
    loaded = [tf.saved_model.load(name) for name in ("plain", "ipu")]
    plain, served = (
        x.signatures["serving_default"](images=images)["probabilities"] for x in loaded
    )
    assert_all_close([served], [plain])
    assert len(json.loads(Path("ipu/assets.extra/classes.json").read_text())) == 10


def test_export_for_ipus_takes_the_precision_that_the_run_had(cli, machine):
    cli.train(precision="auto", num_epochs=1)
    assert summary()["precision"] == "32.32"
    for precision, dtype in (("32.32", "float32"), ("16.32", "float16")):
        Path("run/summary.json").write_text(json.dumps({**summary(), "precision": precision}))
        log = cli.ok("export", "run", "--output", f"in_{dtype}", "--device", "ipu").err
        assert f"in precision {precision}." in log
        assert machine.exported[-1].get_layer("conv2d_0").compute_dtype == dtype
    cli("export", "run", "--output", "other", "--device", "gpu").refused("takes --device ipu")
    assert not Path("other").exists()


def test_export_for_ipus_says_when_a_model_stays_in_float32(cli, machine):
    Path("penalized.py").write_text(PENALIZED)
    code = "--model-name", "penalized.py:weights"
    cli.train(model_name=code[1], num_epochs=1)
    export = "export", "run", "--device", "ipu", "--precision", "16.16", "--output"
    log = cli.ok(*export, "without_code").err
    assert machine.exported[-1].output.dtype == tf.float32
    assert ("in precision 32.32." in log, "--model-name" in log) == (True, True)
    assert "in precision 16.16." in cli.ok(*export, "with_code", *code).err
    assert machine.exported[-1].get_layer("first").compute_dtype == "float16"


def with_a_layer_norm(shape, classes):
    from ipu_train.compat import keras

    parts = [keras.layers.LayerNormalization([1, 2, 3]), keras.layers.Flatten()]
    return keras.Sequential([keras.Input(shape), *parts, keras.layers.Dense(classes)])


def test_a_model_of_ones_own_trains_with_a_layer_norm_in_mixed_precision(cli, device):
    name = f"{__name__}:with_a_layer_norm"
    cli.train(device=device, model_name=name, precision="16.32", loss_scaling=8, num_epochs=1)
    assert final_state()["optimizer/iterations"] == 3
