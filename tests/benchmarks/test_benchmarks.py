"""The benchmark's arithmetic and its peer's networks. Nothing here is timed."""

import importlib.util
import json
import math
import os
import subprocess

import pytest

from benchmarks import speed, speed_report
from benchmarks.measuring import PEER_PYTHON
from ipu_train.compat import keras
from ipu_train.model.architecture import build_model
from ipu_train.normalization.carriers import carrier_of
from tests import deadlines
from tests.support import ROOT, needs_keras_3

CASES = {case.model_name: case for case in (*speed.CASES, speed.SPEEDRUN)}
SHAPES = """
import json, sys, torch
from benchmarks import pytorch_networks

def shapes(name):
    with torch.device("meta"):
        network = getattr(pytorch_networks, name)()
    return [list(x.shape) for x in network.parameters() if x.requires_grad]

print(json.dumps({name: shapes(name) for name in sys.argv[1:]}))
"""


def test_ratios_are_taken_within_rounds_against_the_faster_pytorch(tmp_path):
    ways = ("float32, eager", "bfloat16, eager", "float32, compiled", "bfloat16, compiled")
    rounds = [(500, 100, 250, 900), (300, 200, 400, 100), (300, 900, 450, 100)]
    pytorch = [dict(zip(ways, speeds)) for speeds in rounds]
    result = speed_report.Result("Case", [500, 600, 800], pytorch, [10, 20, 40], 1234.4)
    assert result.row() == "| Case | 600 | 300 | 400 | 1.78 (1.50 to 2.00) | 1,234 |"
    assert result.against_keras().endswith("20.0 images/s, a ratio of 30.00 (20.00 to 50.00).")
    speed_report.draw([result], "A CPU", tmp_path / "chart.svg")
    assert " 1.78<" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize(("cores", "batch"), [(1, 64), (2, 64), (3, 96), (16, 256)])
def test_every_core_gets_as_many_micro_batches(monkeypatch, cores, batch):
    monkeypatch.setattr(speed, "usable_cores", lambda: cores)
    assert speed.CASES[1].global_batch_size == batch


@pytest.fixture(scope="module")
def pytorch_shapes():
    """For each network, the shapes of its trained weights. `PEER_PYTHON` may have the PyTorch."""
    if "PEER_PYTHON" not in os.environ and not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch, here or in the interpreter that PEER_PYTHON names")
    command = [PEER_PYTHON, "-c", SHAPES, *{case.network for case in CASES.values()}]
    printed = subprocess.check_output(command, cwd=ROOT, timeout=deadlines.SECONDS)
    return json.loads(printed)


@pytest.mark.slow
@needs_keras_3
@pytest.mark.parametrize("model_name", CASES)
def test_pytorchs_networks_have_our_weights(pytorch_shapes, model_name):
    case = CASES[model_name]
    size, classes = (32, 10) if case.image_size == 32 else (224, 1000)
    if model_name.startswith("keras:"):
        build = getattr(keras.applications, model_name[len("keras:") :])
        model = build(input_shape=(size, size, 3), weights=None, classes=classes)
    else:
        model = build_model(model_name, (size, size, 3), classes)
    weights = [x for x in model.trainable_weights if not carrier_of(x)]
    # The scale of a ViT's position embedding has no counterpart.
    ours = [x.shape for x in weights if x.path != "positions/kernel"]
    theirs = pytorch_shapes[case.network]
    assert sum(map(math.prod, ours)) == sum(map(math.prod, theirs))
    if case.network != "dinov2_small":  # Its three projections are one there.
        assert sorted(map(long_axes, ours)) == sorted(map(long_axes, theirs))


def long_axes(shape):
    return sorted(length for length in shape if length > 1)
