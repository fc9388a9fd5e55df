"""What the traced IPU programs hold, which decides whether they compile and fit on a chip.

The double refuses any op or dtype that is not in its list of the backend's, `backend.OPS`.
"""

import numpy as np
import pytest
import tensorflow as tf

from ipu_train.runs.checkpoints import Checkpoint
from tests.commands import final_state, flags, summary
from tests.ipu_double.backend import CONDITIONALS, dtypes_of
from tests.support import needs_keras_2

pytestmark = needs_keras_2


def nodes(machine, *kinds):
    return [node for program in machine.programs for node in program if node.op in kinds]


def assert_fit_for_a_chip(machine, precision):
    assert nodes(machine, "AssignVariableOp")
    assert not nodes(machine, *CONDITIONALS)
    if precision == "16.16":
        # XLA converts a batch norm's input to the dtype of its scale.
        widened = [x for x in nodes(machine, "FusedBatchNormV3") if tf.float16 in dtypes_of(x)]
        assert not widened


@pytest.mark.parametrize(
    "name",
    [
        "ipu_cifar10_resnet20",
        pytest.param("ipu_imagenet_resnet50_pod16", marks=pytest.mark.slow),
        pytest.param("ipu_imagenet_resnet50_pod16_lars", marks=pytest.mark.slow),
    ],
)
def test_our_recipes_hold_no_conditional(cli, machine, name):
    short = {"num_epochs": 1, "weight_updates_per_epoch": 1, "recalibrate_batches": 0}
    shrunk = {"image_size": 8, "micro_batch_size": 8, "num_replicas": 2}
    cli.ok(
        *flags(config=name, device="ipu", synthetic_data="host", run_dir="run", **short, **shrunk),
        *flags(gradient_accumulation_count=1 + 7 * name.endswith("16")),
        *flags(validation=False, mlperf_logging=False, loss_scaling=8),
    )
    assert summary()["weight_updates"] == 1
    assert_fit_for_a_chip(machine, summary()["precision"])


@pytest.mark.parametrize("frozen", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_float16_training_and_validation_widen_no_activation(cli, machine, frozen):
    options = {"precision": "16.16", "loss_scaling": 128, "validation": True, "num_epochs": 1}
    if frozen:
        cli.train(num_epochs=1, run_dir="first")
        options.update(init_from="first", freeze_batch_norm=True)
    cli.train(device="ipu", **options)
    assert_fit_for_a_chip(machine, "16.16")
    widening = [
        node.name
        for node in nodes(machine, "Cast")
        if node.attr["SrcT"].type == tf.float16
        and node.attr["DstT"].type == tf.float32
        and any(len(shape.dim) == 4 for shape in node.attr["_output_shapes"].list.shape)
        and "/bn_" in node.name
    ]
    assert not widening
    assert final_state()["weights/bn_0/moving_variance"].dtype == np.float32


def test_float16_validation_uses_the_statistics_in_float32(cli, device, tmp_path):
    cli.train(num_epochs=8, recalibrate_batches=8, validation=True, run_dir="trained")
    checkpoint = Checkpoint.read(max((tmp_path / "trained" / "checkpoints").iterdir()))
    # The same function, with variances beyond float16's largest value.
    for name, factor in (("conv2d_0/kernel", 2e3), ("bn_0/moving_mean", 2e3)):
        checkpoint.state[f"weights/{name}"] *= factor
    checkpoint.state["weights/bn_0/moving_variance"] *= 4e6
    assert checkpoint.state["weights/bn_0/moving_variance"].max() > 65504
    checkpoint.write([tmp_path / "scaled"])
    scoring = {"training": False, "validation": True, "checkpoint_input_dir": "scaled"}
    cli.train(**scoring, device=device, precision="16.16")
    expected = summary("trained")["validation_accuracy"]
    assert expected > 0.3
    assert summary()["validation_accuracy"] == pytest.approx(expected, abs=0.01)


def test_distributed_batch_norm_reaches_only_the_batch_norms(cli, machine):
    options = {"num_replicas": 2, "dbn_replica_group_size": 2, "pixel_norm": "per_image"}
    cli.train(device="ipu", num_epochs=1, **options)
    pooled = {node.name.split("/")[-2] for node in nodes(machine, "FusedBatchNormV3")}
    assert pooled == {"bn_0", "bn_1"}
