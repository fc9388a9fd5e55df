"""Compares the training speed of `train.py` with stock Keras, PyTorch and the machine's ceiling."""

from __future__ import annotations

import argparse
import importlib.util
import os
import platform
import re
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks import speed_report
from benchmarks.measuring import ROOT, run_python, train
from ipu_train.cpu import has_bfloat16, usable_cores

_TITLES = {"cifar_resnet20": "ResNet-20", "resnet50": "ResNet-50"}
_PRECISIONS = {"32.32": "float32", "bf16.32": "bfloat16"}
# By default glibc returns large blocks to the system, and PyTorch faults them in on every step.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**33)}


@dataclass(frozen=True)
class Case:
    model_name: str
    precision: str
    micro_batch_size: int
    global_batch_size: int
    updates: int

    @property
    def title(self) -> str:
        model, precision = _TITLES[self.model_name], _PRECISIONS[self.precision]
        return f"{model}, {precision}, micro-batch {self.micro_batch_size}"

    def options(self, dataset_path: str | None) -> dict[str, Any]:
        """Those that change `cifar10_resnet20` into this case."""
        options = asdict(self)
        options["weight_updates_per_epoch"] = options.pop("updates")
        if self.model_name == "resnet50":
            return {**options, "dataset": "imagenet", "synthetic_data": "host"}
        if dataset_path:
            return {**options, "dataset_path": os.path.abspath(dataset_path)}
        return {**options, "synthetic_data": "host"}


def images_per_second(contender: str, case: Case, dataset_path: str | None) -> float:
    options = case.options(dataset_path)
    if contender == "ours":
        with tempfile.TemporaryDirectory() as folder:
            _, summary = train(Path(folder), config="cifar10_resnet20", **options)
        return float(summary["images_per_second"])
    if contender in ("stock", "wrapped"):
        pairs = [f"{name}={value}" for name, value in options.items()]
        command = ["-m", "benchmarks.keras_fit", contender, *pairs]
        # TensorFlow's default leaves oneDNN off with AVX2, which would flatter us.
        return float(run_python(command, TF_ENABLE_ONEDNN_OPTS="1").output)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in asdict(case).items()]
    command = ["-m", "benchmarks.pytorch_fit", contender, *flags]
    return float(run_python(command, **_KEEP_MEMORY).output)


def chosen_cases(arguments: argparse.Namespace) -> list[Case]:
    fastest = "bf16.32" if has_bfloat16() else "32.32"
    size = arguments.micro_batch_size
    resnet20 = [("32.32", size or 32), (fastest, size or 32), (fastest, size or 8)]
    cases = [Case("cifar_resnet20", *each, 128, arguments.updates) for each in resnet20]
    if not size:
        batch = 4 * max(4, usable_cores())
        cases += [Case("resnet50", each, 4, batch, 3) for each in ("32.32", fastest)]
    return [case for case in dict.fromkeys(cases) if arguments.only in (None, case.model_name)]


def hardware() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{usable_cores()} cores of {found[1] if found else platform.machine()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset-path", help="CIFAR-10; synthetic images if not given.")
    parser.add_argument("--only", choices=_TITLES, help="One of the networks.")
    parser.add_argument("--micro-batch-size", type=int, help="ResNet-20 at this size alone.")
    parser.add_argument("--updates", type=int, default=25, help="Of ResNet-20, in each run.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--chart", type=Path, default=ROOT / "docs" / "speed.svg")
    arguments = parser.parse_args()
    cases = chosen_cases(arguments)
    if not cases or min(arguments.updates - 1, arguments.repeats) < 1:
        parser.error("that leaves nothing to time")
    if 128 % (arguments.micro_batch_size or 1):
        parser.error("--micro-batch-size must divide the global batch, 128")
    if importlib.util.find_spec("torch") is None:
        parser.error("the comparison needs PyTorch: pip install torch==2.13.0")
    print(f"{hardware()}.")
    if not has_bfloat16():
        print("This CPU has no bfloat16 instructions, so only float32 is measured.")
    results = {}
    for case in cases:
        # The library's `fit` runs on Keras's kernels, so one case shows all there is to it.
        rounds: speed_report.Rounds = {
            name: [] for name in speed_report.LABELS if name != "wrapped" or case is cases[0]
        }
        # In turns, so that a slow spell of the machine hits all alike.
        for number in range(1, arguments.repeats + 1):
            print(f"{case.title}: round {number}", file=sys.stderr)
            for name, speeds in rounds.items():
                speeds.append(images_per_second(name, case, arguments.dataset_path))
        results[case.title] = rounds
        print(f"\n{speed_report.table(case.title, rounds)}", flush=True)
    speed_report.draw(results, hardware(), arguments.chart)
    print(f"\nThe chart is {arguments.chart}.")


if __name__ == "__main__":
    main()
