"""Compares the training speed of `train.py` with that of PyTorch and of stock Keras."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import math
import os
import platform
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Callable, Iterator

from benchmarks import speed_report
from benchmarks.measuring import PEER_PYTHON, PYTORCH_AT_ITS_BEST, ROOT, Measured, run_python, train
from benchmarks.speed_report import Result
from ipu_train.cpu import has_bfloat16, usable_cores

# Eight epochs of CIFAR-10.
_IMAGES_OF_THE_RECORD = 400_000


@dataclass(frozen=True)
class Case:
    """`network` is a function in `pytorch_networks`. With `features`, nothing is trained."""

    name: str
    label: str
    network: str
    model_name: str
    image_size: int
    micro_batch_size: int
    updates: int
    features: bool = False
    micro_batches: int = 4

    @property
    def title(self) -> str:
        work = "features only" if self.features else f"micro-batch {self.micro_batch_size}"
        return f"{self.label}, {self.image_size} pixels, {work}"

    @property
    def global_batch_size(self) -> int:
        """Every core gets as many micro-batches."""
        cores = usable_cores()
        return self.micro_batch_size * math.ceil(self.micro_batches / cores) * cores

    def options(self, dataset_path: str | None) -> dict[str, object]:
        """Those that change `cifar10_resnet20` into this case."""
        names = ("model_name", "micro_batch_size", "global_batch_size")
        options = {name: getattr(self, name) for name in names}
        options["weight_updates_per_epoch"] = 1 if self.features else self.updates
        if self.network == "cifar_resnet20":
            return {**options, **_cifar10(dataset_path)}
        if self.model_name.startswith("keras:"):
            options["pixel_norm"] = "null"  # It brings its own.
        data = {"dataset": "imagenet", "synthetic_data": "host", "image_size": self.image_size}
        return {**options, **data}


CASES = (
    Case("resnet20", "ResNet-20", "cifar_resnet20", "cifar_resnet20", 32, 32, 80),
    Case("resnet18", "ResNet-18", "resnet18", "resnet18", 128, 16, 14),
    Case("resnet50", "ResNet-50", "resnet50", "resnet50", 224, 4, 7),
    Case("mobilenet", "MobileNetV2", "mobilenet_v2", "keras:MobileNetV2", 128, 16, 30),
    Case("convnext", "`convnext_tiny`", "convnext_tiny", "convnext_tiny", 128, 8, 7),
    Case(
        "keras-convnext", "`keras:ConvNeXtTiny`", "convnext_tiny", "keras:ConvNeXtTiny", 128, 8, 7
    ),
    Case("dinov2", "`dinov2_small`", "dinov2_small", "dinov2_small", 168, 8, 5),
    Case("features", "`dinov2_small`", "dinov2_small", "dinov2_small", 224, 4, 8, features=True),
)
SPEEDRUN = Case("speedrun", "`cifar10_speedrun`", "speedrun", "speedrun", 32, 125, 0, False, 8)


def compare(case: Case, arguments: argparse.Namespace) -> Result:
    result = Result(case.title)
    options = case.options(arguments.dataset_path)
    with _pytorch(case, arguments.seconds) as measure_pytorch:
        # In turns, so that a slow spell of the machine hits all alike.
        for number in range(1, arguments.repeats + 1):
            print(f"{case.title}: round {number}", file=sys.stderr)
            result.pytorch.append(measure_pytorch())
            speed, measured = _ours(case, {**options, "precision": arguments.precision})
            result.ours.append(speed)
            result.peak_mib = max(result.peak_mib, measured.peak_mib)
            if case.network == "cifar_resnet20":
                result.keras.append(_stock_keras({**options, "weight_updates_per_epoch": 25}))
    return result


def compare_speedrun(arguments: argparse.Namespace) -> tuple[Result, str]:
    """The recipe's whole command, between two measurements of PyTorch, and a line about it."""
    result = Result("`cifar10_speedrun`, the whole command")
    print(result.title, file=sys.stderr)
    with _pytorch(SPEEDRUN, 3 * arguments.seconds) as measure_pytorch:
        result.pytorch.append(measure_pytorch())
        with tempfile.TemporaryDirectory() as folder:
            options = {"config": "cifar10_speedrun", "device": "cpu", "seed": arguments.seed}
            options.update(_cifar10(arguments.dataset_path), run_dir=folder)
            measured = run_python(["train.py", *(f"--{name}={x}" for name, x in options.items())])
            summary = json.loads(Path(folder, "summary.json").read_text())
        result.pytorch.append(measure_pytorch())
    # As a speed, the same work as the record's over the time that the command took.
    result.ours += 2 * [_IMAGES_OF_THE_RECORD / measured.seconds]
    result.peak_mib = measured.peak_mib
    before, after = (_IMAGES_OF_THE_RECORD / x / 60 for x in result.best_pytorch())
    line = (
        f"`cifar10_speedrun` took {measured.seconds / 60:.1f} minutes. At its speed before and "
        f"after, PyTorch needs {before:.1f} and {after:.1f}."
    )
    if arguments.dataset_path:
        line += (
            f" Seed {arguments.seed} scores {summary['validation_tta_accuracy']:.2%} with flips "
            f"and shifts, and {summary['validation_accuracy']:.2%} without."
        )
    return result, line


def chosen_cases(arguments: argparse.Namespace) -> list[Case]:
    cases = [case for case in CASES if not arguments.only or case.name in arguments.only]
    changes = {name: getattr(arguments, name) for name in ("micro_batch_size", "updates")}
    return [replace(case, **{name: x for name, x in changes.items() if x}) for case in cases]


def hardware() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{usable_cores()} cores of {found[1] if found else platform.machine()}"


def main() -> None:
    arguments = _parse_arguments()
    print(f"{hardware()}, {'with' if has_bfloat16() else 'without'} bfloat16 instructions.")
    print(f"\n{speed_report.HEADER}")
    results = []
    for case in chosen_cases(arguments):
        results.append(compare(case, arguments))
        print(results[-1].row(), flush=True)
    notes = [result.against_keras() for result in results if result.keras]
    if not arguments.only or SPEEDRUN.name in arguments.only:
        result, note = compare_speedrun(arguments)
        results = [*results, result]
        notes = [*notes, note]
        print(result.row())
    speed_report.draw(results, hardware(), arguments.chart)
    print("", *notes, f"The chart is {arguments.chart}.", sep="\n")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset-path", help="CIFAR-10; synthetic images if not given.")
    parser.add_argument("--only", nargs="+", choices=[case.name for case in (*CASES, SPEEDRUN)])
    parser.add_argument("--precision", choices=("auto", "32.32", "bf16.32"), default="auto")
    parser.add_argument("--micro-batch-size", type=int, help="In place of each case's.")
    parser.add_argument("--updates", type=int, help="Ours, in each round.")
    parser.add_argument("--seconds", type=float, default=8, help="PyTorch's, in each round.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=1, help="Of cifar10_speedrun.")
    parser.add_argument(
        "--chart", type=Path, default=ROOT / "docs" / "speed.svg", help="By default, the docs'."
    )
    arguments = parser.parse_args()
    sizes = [min(x.micro_batch_size, x.updates - 1) for x in chosen_cases(arguments)]
    if min(arguments.repeats, arguments.seconds, *sizes) <= 0:
        parser.error("that leaves nothing to time")
    if sys.executable == PEER_PYTHON and importlib.util.find_spec("torch") is None:
        parser.error("the comparison needs PyTorch: pip install torch==2.13.0")
    return arguments


def _cifar10(dataset_path: str | None) -> dict[str, str]:
    if dataset_path:
        return {"dataset_path": os.path.abspath(dataset_path)}
    return {"synthetic_data": "host"}


def _ours(case: Case, options: dict[str, object]) -> tuple[float, Measured]:
    """Images a second, and the process that took them."""
    with tempfile.TemporaryDirectory() as folder:
        measured, summary = train(Path(folder), config="cifar10_resnet20", **options)
        if not case.features:
            return summary["images_per_second"], measured
        sizes = (case.image_size, case.updates * case.global_batch_size)
        measured = run_python(["-m", "benchmarks.embedding", folder, *map(str, sizes)])
        return float(measured.output), measured


@contextlib.contextmanager
def _pytorch(case: Case, seconds: float) -> Iterator[Callable[[], dict[str, float]]]:
    """Gives a function that measures each of PyTorch's ways. In between, its process sleeps."""
    names = ("network", "image_size", "micro_batch_size", "global_batch_size")
    flags = [f"--{name.replace('_', '-')}={getattr(case, name)}" for name in names]
    flags += [f"--seconds={seconds}", *(["--features"] if case.features else [])]
    with subprocess.Popen(
        [PEER_PYTHON, "-m", "benchmarks.pytorch_fit", *flags],
        cwd=ROOT,
        env={**os.environ, **PYTORCH_AT_ITS_BEST},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def measure() -> dict[str, float]:
            assert process.stdout is not None
            print(file=process.stdin, flush=True)
            return json.loads(process.stdout.readline() or sys.exit("PyTorch failed."))

        yield measure


def _stock_keras(options: dict[str, object]) -> float:
    command = ["-m", "benchmarks.keras_fit", *(f"{name}={x}" for name, x in options.items())]
    # TensorFlow's default leaves oneDNN off with AVX2, which would flatter us.
    return float(run_python(command, TF_ENABLE_ONEDNN_OPTS="1").output)


if __name__ == "__main__":
    main()
