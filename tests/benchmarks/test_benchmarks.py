"""The benchmark's arithmetic and its peer's networks. Nothing here is timed."""

import math

import pytest

from benchmarks import speed, speed_report
from ipu_train.compat import keras
from ipu_train.model.architecture import build_model
from ipu_train.normalization.carriers import carrier_of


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


@pytest.mark.parametrize("case", [*speed.CASES, speed.SPEEDRUN], ids=lambda case: case.name)
def test_pytorchs_networks_have_our_weights(case):
    pytest.importorskip("torch")
    from benchmarks import pytorch_networks

    size, classes = (32, 10) if case.image_size == 32 else (224, 1000)
    if case.model_name.startswith("keras:"):
        build = getattr(keras.applications, case.model_name[len("keras:") :])
        model = build(input_shape=(size, size, 3), weights=None, classes=classes)
    else:
        model = build_model(case.model_name, (size, size, 3), classes)
    # The scale of a ViT's position embedding has no counterpart.
    ours = [
        x for x in model.trainable_weights if not carrier_of(x) and x.path != "positions/kernel"
    ]
    theirs = [x for x in getattr(pytorch_networks, case.network)().parameters() if x.requires_grad]
    assert sum(math.prod(x.shape) for x in ours) == sum(math.prod(x.shape) for x in theirs)
    if case.network != "dinov2_small":  # Its three projections are one there.
        assert sorted(map(long_axes, ours)) == sorted(map(long_axes, theirs))


def long_axes(weight):
    return sorted(length for length in weight.shape if length > 1)
