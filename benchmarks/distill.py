"""A distilled MobileNetV3, beside its teacher and the same network trained on the labels alone.

Each folder needs `train/` and `val/`. The figures are balanced accuracies.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path
from typing import Sequence

from benchmarks.measuring import run_python

_STUDENT = "mobilenetv3_large"
# As the student is trained.
_LABELS_ALONE = (
    f"--model-name={_STUDENT} --tune-below=null --fit-head=false --freeze-batch-norm=false "
    "--learning-rate=5e-4 --layer-decay=1 --crop-padding=9 --crop-fill=reflect"
).split()


def score(folder: Path, flags: Sequence[str]) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        places = [f"--dataset-path={folder}", f"--run-dir={scratch}", "--seed=1"]
        run_python(["train.py", "--config=finetune", *places, *flags])
        summary = json.loads(Path(scratch, "summary.json").read_text())
    return f"{100 * summary['validation_balanced_accuracy']:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", metavar="FOLDER")
    parser.add_argument("--model-name", help="The teacher's network, if it is to try only one.")
    arguments = parser.parse_args()
    teacher = [f"--model-name={arguments.model_name}"] if arguments.model_name else []
    print("| Set | Teacher | Labels alone | Distilled |\n|---|---|---|---|")
    for folder in arguments.folders:
        runs = teacher, _LABELS_ALONE, [*teacher, f"--distill={_STUDENT}"]
        scores = [score(folder.resolve(), flags) for flags in runs]
        print(f"| {folder.name} | {' | '.join(scores)} |", flush=True)


if __name__ == "__main__":
    main()
