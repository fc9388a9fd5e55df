"""The benchmark's arithmetic and its peer's networks. Nothing here is timed."""

import argparse

import pytest

from benchmarks import speed, speed_report
from ipu_train.compat import keras
from ipu_train.model.architecture import build_model
from ipu_train.normalization.carriers import carrier_of


def test_ratios_are_taken_within_rounds_against_the_faster_pytorch(tmp_path):
    result = speed_report.Result(
        "Case", [500, 600, 800], [500, 300, 300], [250, 400, 450], [10, 20, 40], 1234.4
    )
    assert result.row() == "| Case | 600 | 300 | 400 | 1.78 (1.50 to 2.00) | 1,234 |"
    assert result.against_keras().endswith("20.0 images/s, a ratio of 30.00 (20.00 to 50.00).")
    speed_report.draw([result], "A CPU", tmp_path / "chart.svg")
    assert " 1.78<" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize("bfloat16", [False, True])
def test_bfloat16_is_measured_where_the_cpu_has_it(monkeypatch, bfloat16):
    monkeypatch.setattr(speed, "has_bfloat16", lambda: bfloat16)
    cases = speed.chosen_cases(argparse.Namespace(micro_batch_size=None, updates=2, only=None))
    assert [case.precision for case in cases] == 4 * ["32.32", "bf16.32"][: 1 + bfloat16]


@pytest.mark.parametrize("case", [*speed.CASES, speed.SPEEDRUN], ids=lambda case: case.network)
def test_pytorchs_networks_have_our_weights(case):
    pytest.importorskip("torch")
    from benchmarks import pytorch_networks

    shape, classes = (case.image_size, case.image_size, 3), 10 if case.image_size == 32 else 1000
    if case.network == "mobilenet_v2":
        model = keras.applications.MobileNetV2(shape, weights=None, classes=classes)
    else:
        model = build_model(case.model_name, shape, classes)
    ours = [x for x in model.trainable_weights if not carrier_of(x)]
    theirs = [x for x in getattr(pytorch_networks, case.network)().parameters() if x.requires_grad]
    assert sorted(sorted(x.shape) for x in ours) == sorted(sorted(x.shape) for x in theirs)
