"""The learning rate of each layer."""

import numpy as np
import pytest

import ipu_train
from ipu_train.model.layer_decay import rate_factors
from ipu_train.model.weights import named_variables
from tests.commands import final_state
from tests.hub_models import Network


def factors_of(model):
    return dict(zip(named_variables(model), (factor for _, factor in rate_factors(model, 0.5))))


def test_a_resnet_decays_by_block():
    factors = factors_of(ipu_train.build_model("resnet18", (32, 32, 3), 2))
    assert factors["predictions/kernel"] == 1
    assert factors["conv5_block2_1_conv/kernel"] == factors["conv5_block2_2_bn/beta"] == 0.5
    assert factors["conv5_block1_0_conv/kernel"] == 0.25
    assert factors["conv1_conv/kernel"] == factors["conv1_bn/gamma"] == 0.5**9


def test_a_model_without_blocks_decays_by_layer():
    factors = factors_of(ipu_train.build_model("toy_model_bn", (12, 12, 3), 2))
    assert factors["conv2d_0/kernel"] == factors["bn_0/gamma"] == factors["conv2d_1/kernel"] / 2
    assert list(factors.values())[-1] == 1


@pytest.mark.slow
def test_an_update_moves_each_block_of_a_transformer_by_its_share(cli):
    options = {"model_name": Network("vit").save("tiny"), "weight_updates_per_epoch": 1}
    options.update(num_epochs=1, lr_schedule="const", lr_warmup_params="null", learning_rate=0.5)
    cli.train(**{**options, "learning_rate": 0}, run_dir="start")
    cli.train(**options, run_dir="even")
    cli.train(**options, layer_decay=0.5)
    start, even, decayed = (final_state(x) for x in ("start", "even", "run"))
    depths = {"predictions/bias": 0, "final_norm/beta": 0, "block1_reduce/bias": 1}
    depths.update({"block0_value/kernel": 2, "positions/bias": 3, "patches/kernel": 3})
    for name, depth in depths.items():
        steps = [
            np.linalg.norm(x[f"weights/{name}"] - start[f"weights/{name}"]) for x in (decayed, even)
        ]
        assert steps[0] / steps[1] == pytest.approx(0.5**depth, 1e-2)
