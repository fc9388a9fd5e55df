"""Compares `train.py`, and `fit` with our wrappers, with stock Keras on `cifar10_resnet20`."""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.measuring import run_python, train
from ipu_train.runtime.onednn import cpu_has_bfloat16

_CONTENDERS = {
    "default": "stock `fit`, with TensorFlow's choice of kernels",
    "stock": "stock `fit`, with oneDNN",
    "wrapped": "`fit` with `wrap_optimizer` and oneDNN",
    "ours": "`train.py`",
}


def images_per_second(contender: str, options: dict[str, Any]) -> float:
    if contender != "ours":
        pairs = [f"{name}={value}" for name, value in options.items()]
        kind = "wrapped" if contender == "wrapped" else "stock"
        kernels = {} if contender == "default" else {"TF_ENABLE_ONEDNN_OPTS": "1"}
        return float(run_python(["-m", "benchmarks.keras_fit", kind, *pairs], **kernels).output)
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
    if not cpu_has_bfloat16():
        print("This CPU has no bfloat16 instructions, so only float32 is measured.\n")
    print("| Precision | Trainer | Images/s: median (range) | Over the faster stock |")
    print("|---|---|---|---|")
    for precision in ("32.32", "bf16.32")[: 1 + cpu_has_bfloat16()]:
        # In turns, so that a slow spell of the machine hits all alike.
        rounds = [
            {
                name: images_per_second(name, {**options, "precision": precision})
                for name in _CONTENDERS
            }
            for _ in range(arguments.repeats)
        ]
        stock = max(statistics.median(each[x] for each in rounds) for x in ("default", "stock"))
        for name, label in _CONTENDERS.items():
            speeds = [each[name] for each in rounds]
            median = statistics.median(speeds)
            spread = f"{median:.0f} ({min(speeds):.0f} to {max(speeds):.0f})"
            print(f"| {precision} | {label} | {spread} | {median / stock:.2f} |", flush=True)


if __name__ == "__main__":
    main()
