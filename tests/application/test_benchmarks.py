"""The benchmark's arithmetic and its peer's networks. Nothing here is timed."""

import argparse

import pytest

from benchmarks import speed, speed_report
from ipu_train.model.architecture import build_model
from ipu_train.normalization.carriers import carrier_of

ROUNDS = {
    "stock": [100, 200, 400],
    "threads": [500, 300, 300],
    "processes": [250, 400, 450],
    "ours": [500, 600, 800],
    "ceiling": [1000, 1000, 2000],
}


def test_ratios_are_taken_within_rounds_against_the_faster_pytorch(tmp_path):
    row = speed_report.table("Case", ROUNDS).splitlines()[-2]
    assert row.strip("| ").split(" | ") == [
        "`train.py`",
        "600 (500 to 800)",
        "3.00 (2.00 to 5.00)",
        "1.78 (1.50 to 2.00)",
        "0.50 (0.40 to 0.60)",
    ]
    speed_report.draw({"Case": ROUNDS}, "A CPU", tmp_path / "chart.svg")
    assert " 600<" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize(
    ("bfloat16", "expected"),
    [
        (False, [("32.32", 32), ("32.32", 8), ("32.32", 4)]),
        (True, [("32.32", 32), ("bf16.32", 32), ("bf16.32", 8), ("32.32", 4), ("bf16.32", 4)]),
    ],
)
def test_bfloat16_is_measured_where_the_cpu_has_it(monkeypatch, bfloat16, expected):
    monkeypatch.setattr(speed, "has_bfloat16", lambda: bfloat16)
    cases = speed.chosen_cases(argparse.Namespace(micro_batch_size=None, updates=2, only=None))
    assert [(case.precision, case.micro_batch_size) for case in cases] == expected


@pytest.mark.parametrize(
    ("name", "side", "classes"), [("cifar_resnet20", 32, 10), ("resnet50", 224, 1000)]
)
def test_pytorchs_networks_have_our_weights(name, side, classes):
    pytest.importorskip("torch")
    from benchmarks import pytorch_networks

    ours = build_model(name, (side, side, 3), classes).trainable_weights
    theirs = getattr(pytorch_networks, name)().parameters()
    shapes = sorted(sorted(x.shape) for x in ours if not carrier_of(x))
    assert shapes == sorted(sorted(x.shape) for x in theirs)
