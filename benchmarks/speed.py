"""Compares the training speed of `train.py` with that of PyTorch and of stock Keras."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import platform
import re
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks import speed_report
from benchmarks.measuring import ROOT, run_python, train
from benchmarks.speed_report import Result
from ipu_train.cpu import has_bfloat16, usable_cores

_PRECISIONS = {"32.32": "float32", "bf16.32": "bfloat16"}
_PYTORCH_AT_ITS_BEST = {
    # By default glibc returns large blocks to the system, and PyTorch faults them in on every step.
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**33),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
# Eight epochs of CIFAR-10.
_IMAGES_OF_THE_RECORD = 400_000


@dataclass(frozen=True)
class Case:
    """`network` is a function in `pytorch_networks`."""

    network: str
    label: str
    model_name: str
    image_size: int
    micro_batch_size: int
    global_batch_size: int
    updates: int
    precision: str = "32.32"

    @property
    def title(self) -> str:
        size = f"{self.image_size} pixels, micro-batch {self.micro_batch_size}"
        return f"{self.label}, {size}, {_PRECISIONS[self.precision]}"

    def options(self, dataset_path: str | None) -> dict[str, Any]:
        """Those that change `cifar10_resnet20` into this case."""
        names = ("model_name", "precision", "micro_batch_size", "global_batch_size")
        options = {name: getattr(self, name) for name in names}
        options["weight_updates_per_epoch"] = self.updates
        if self.network == "cifar_resnet20":
            return {**options, **_cifar10(dataset_path)}
        if self.model_name.startswith("keras:"):
            options["pixel_norm"] = "null"  # It brings its own.
        data = {"dataset": "imagenet", "synthetic_data": "host", "image_size": self.image_size}
        return {**options, **data}


CASES = (
    Case("cifar_resnet20", "ResNet-20", "cifar_resnet20", 32, 32, 128, 40),
    Case("resnet18", "ResNet-18", "resnet18", 128, 16, 64, 12),
    Case("resnet50", "ResNet-50", "resnet50", 224, 4, 16, 8),
    Case("mobilenet_v2", "MobileNetV2", "keras:MobileNetV2", 128, 16, 64, 30),
)
SPEEDRUN = Case("speedrun", "`cifar10_speedrun`", "speedrun", 32, 125, 1000, 10)


def compare(case: Case, dataset_path: str | None, repeats: int) -> Result:
    result = Result(case.title)
    # In turns, so that a slow spell of the machine hits all alike.
    for number in range(1, repeats + 1):
        print(f"{case.title}: round {number}", file=sys.stderr)
        options = case.options(dataset_path)
        result.threads.append(_pytorch("threads", case))
        result.processes.append(_pytorch("processes", case))
        with tempfile.TemporaryDirectory() as folder:
            measured, summary = train(Path(folder), config="cifar10_resnet20", **options)
        result.ours.append(summary["images_per_second"])
        result.peak_mib = max(result.peak_mib, measured.peak_mib)
        if (case.network, case.precision) == ("cifar_resnet20", "32.32"):
            result.keras.append(_stock_keras(options))
    return result


def compare_speedrun(dataset_path: str | None, seed: int) -> tuple[Result, str]:
    """The recipe's whole command, between two measurements of PyTorch, and a line about it."""
    result = Result("`cifar10_speedrun`, the whole command, float32")

    def measure_pytorch() -> None:
        result.threads.append(_pytorch("threads", SPEEDRUN))
        result.processes.append(_pytorch("processes", SPEEDRUN))

    print(result.title, file=sys.stderr)
    measure_pytorch()
    with tempfile.TemporaryDirectory() as folder:
        options = {"config": "cifar10_speedrun", "device": "cpu", "seed": seed, "run_dir": folder}
        flags = [f"--{name}={x}" for name, x in {**options, **_cifar10(dataset_path)}.items()]
        measured = run_python(["train.py", *flags])
        summary = json.loads(Path(folder, "summary.json").read_text())
    measure_pytorch()
    # As a speed, the same work as the record's over the time that the command took.
    result.ours += 2 * [_IMAGES_OF_THE_RECORD / measured.seconds]
    result.peak_mib = measured.peak_mib
    before, after = (_IMAGES_OF_THE_RECORD / x / 60 for x in result.pytorch)
    line = (
        f"`cifar10_speedrun` took {measured.seconds / 60:.1f} minutes. At its speed before and "
        f"after, PyTorch needs {before:.1f} and {after:.1f}."
    )
    if dataset_path:
        line += (
            f" Seed {seed} scores {summary['validation_tta_accuracy']:.2%} with flips and shifts, "
            f"and {summary['validation_accuracy']:.2%} without."
        )
    return result, line


def chosen_cases(arguments: argparse.Namespace) -> list[Case]:
    cases = [case for case in CASES if arguments.only in (None, case.network)]
    if arguments.micro_batch_size:
        cases = [replace(x, micro_batch_size=arguments.micro_batch_size) for x in cases[:1]]
    chosen = []
    for case in cases:
        # Every core gets a micro-batch.
        batch = max(case.global_batch_size, case.micro_batch_size * usable_cores())
        case = replace(case, global_batch_size=batch, updates=arguments.updates or case.updates)
        chosen += [case, *[replace(case, precision="bf16.32")] * has_bfloat16()]
    return chosen


def hardware() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{usable_cores()} cores of {found[1] if found else platform.machine()}"


def main() -> None:
    arguments = _parse_arguments()
    print(f"{hardware()}.")
    if not has_bfloat16():
        print("This CPU has no bfloat16 instructions, so only float32 is measured.")
    print(f"\n{speed_report.HEADER}")
    results = []
    for case in chosen_cases(arguments):
        results.append(compare(case, arguments.dataset_path, arguments.repeats))
        print(results[-1].row(), flush=True)
    notes = [result.against_keras() for result in results if result.keras]
    if arguments.only == SPEEDRUN.network or not (arguments.only or arguments.micro_batch_size):
        result, note = compare_speedrun(arguments.dataset_path, arguments.seed)
        results, notes = [*results, result], [*notes, note]
        print(result.row())
    speed_report.draw(results, hardware(), arguments.chart)
    print("", *notes, f"The chart is {arguments.chart}.", sep="\n")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset-path", help="CIFAR-10; synthetic images if not given.")
    parser.add_argument("--only", choices=[case.network for case in (*CASES, SPEEDRUN)])
    parser.add_argument(
        "--micro-batch-size", type=int, help="One network at this size: ResNet-20, or --only's."
    )
    parser.add_argument("--updates", type=int, help="To time in each round.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=1, help="Of cifar10_speedrun.")
    parser.add_argument(
        "--chart", type=Path, default=ROOT / "docs" / "speed.svg", help="By default, the docs'."
    )
    arguments = parser.parse_args()
    if arguments.repeats < 1 or (arguments.updates is not None and arguments.updates < 2):
        parser.error("that leaves nothing to time")
    for case in chosen_cases(arguments):
        if case.micro_batch_size < 1 or case.global_batch_size % case.micro_batch_size:
            parser.error(f"the micro-batch must divide the global batch, {case.global_batch_size}")
    if importlib.util.find_spec("torch") is None:
        parser.error("the comparison needs PyTorch: pip install torch==2.13.0")
    return arguments


def _cifar10(dataset_path: str | None) -> dict[str, str]:
    if dataset_path:
        return {"dataset_path": os.path.abspath(dataset_path)}
    return {"synthetic_data": "host"}


def _pytorch(kind: str, case: Case) -> float:
    names = "network precision image_size micro_batch_size global_batch_size updates".split()
    flags = [f"--{name.replace('_', '-')}={getattr(case, name)}" for name in names]
    command = ["-m", "benchmarks.pytorch_fit", kind, *flags]
    return float(run_python(command, **_PYTORCH_AT_ITS_BEST).output)


def _stock_keras(options: dict[str, Any]) -> float:
    command = ["-m", "benchmarks.keras_fit", *(f"{name}={x}" for name, x in options.items())]
    # TensorFlow's default leaves oneDNN off with AVX2, which would flatter us.
    return float(run_python(command, TF_ENABLE_ONEDNN_OPTS="1").output)


if __name__ == "__main__":
    main()
