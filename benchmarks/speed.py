"""Compares `train.py`, and `fit` with our wrappers, with stock Keras on `cifar10_resnet20`."""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.measuring import run_python, train
from ipu_train.runtime.onednn import choose_kernels, cpu_has_bfloat16

_CONTENDERS = {
    "stock": "stock `fit`",
    "wrapped": "`fit` with `wrap_optimizer`",
    "ours": "`train.py`",
}


def images_per_second(contender: str, options: dict[str, Any]) -> float:
    if contender != "ours":
        pairs = [f"{name}={value}" for name, value in options.items()]
        return float(run_python(["-m", "benchmarks.keras_fit", contender, *pairs]).output)
    with tempfile.TemporaryDirectory() as folder:
        _, summary = train(Path(folder), config="cifar10_resnet20", **options)
    return float(summary["images_per_second"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset-path", help="CIFAR-10; synthetic images if not given.")
    parser.add_argument("--micro-batch-size", type=int, default=32)
    parser.add_argument("--updates", type=int, default=40)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    options = {
        "micro_batch_size": arguments.micro_batch_size,
        "weight_updates_per_epoch": arguments.updates,
    }
    if arguments.dataset_path:
        options["dataset_path"] = os.path.abspath(arguments.dataset_path)
    else:
        options["synthetic_data"] = "host"
    choose_kernels()  # For all, so that stock Keras has the same convolution kernels.
    if not cpu_has_bfloat16():
        print("This CPU has no bfloat16 instructions, so only float32 is measured.\n")
    print("| Precision | Trainer | Images/s: median (range) | Over stock |\n|---|---|---|---|")
    for precision in ("32.32", "bf16.32")[: 1 + cpu_has_bfloat16()]:
        # In turns, so that a slow spell of the machine hits all alike.
        rounds = [
            {
                name: images_per_second(name, {**options, "precision": precision})
                for name in _CONTENDERS
            }
            for _ in range(arguments.repeats)
        ]
        stock = statistics.median(each["stock"] for each in rounds)
        for name, label in _CONTENDERS.items():
            speeds = [each[name] for each in rounds]
            median = statistics.median(speeds)
            spread = f"{median:.0f} ({min(speeds):.0f} to {max(speeds):.0f})"
            print(f"| {precision} | {label} | {spread} | {median / stock:.2f} |", flush=True)


if __name__ == "__main__":
    main()
