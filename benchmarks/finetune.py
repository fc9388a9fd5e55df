"""`finetune` with no flags, beside a PyTorch script that fits a regression to DINOv2's features.

Each folder needs `train/` and `val/`, with a folder for each class, or a `labels.csv` as
`pytorch_regression` describes it. The times are those of the two whole commands, so run it once
beforehand, to download the weights and compile the kernels.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.measuring import run_python
from ipu_train.tasks import TASKS

_COLUMNS = ("Set", "Regression", "`finetune`", "Calibration", "Seconds", "Peak MiB")


def row(folder: Path) -> tuple[str, ...]:
    peer = run_python(["-m", "benchmarks.pytorch_regression", str(folder)])
    with tempfile.TemporaryDirectory() as scratch:
        places = [f"--dataset-path={folder}", f"--run-dir={scratch}"]
        ours = run_python(["train.py", "--config=finetune", *places])
        summary = json.loads(Path(scratch, "summary.json").read_text())
    task = TASKS[summary["task"]]
    metric = task.metrics[task.main_metric]
    calibration = "calibration_error" if "calibration_error" in task.metrics else "coverage"
    return (
        folder.name,
        metric.format(float(peer.output)),
        metric.format(summary[f"validation_{task.main_metric}"]),
        task.metrics[calibration].format(summary[f"validation_{calibration}"]),
        f"{ours.seconds:.0f} against {peer.seconds:.0f} ({ours.seconds / peer.seconds:.2f} times)",
        f"{ours.peak_mib:,.0f} against {peer.peak_mib:,.0f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", metavar="FOLDER")
    folders = parser.parse_args().folders
    print(f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|")
    for folder in folders:
        print(f"| {' | '.join(row(folder.resolve()))} |", flush=True)


if __name__ == "__main__":
    main()
