"""How soon `--help` and `--dry-run` answer, and `cifar10_resnet20` takes its first update."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time

from benchmarks.measuring import ROOT, run_python, spread

_RECIPE = ["train.py", "--config=cifar10_resnet20"]


def seconds_to_first_update(data: str, cache: str) -> float:
    with tempfile.TemporaryDirectory() as run:
        # More logs than updates make a line for every update.
        flags = [data, "--device=cpu", "--logs-per-epoch=1000", f"--run-dir={run}"]
        start, lines = time.perf_counter(), []
        with subprocess.Popen(
            [sys.executable, *_RECIPE, *flags],
            cwd=ROOT,
            env={**os.environ, "XDG_CACHE_HOME": cache},
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            assert process.stderr is not None
            for line in process.stderr:
                if ", accuracy: " in line:
                    process.kill()
                    return time.perf_counter() - start
                lines.append(line)
    sys.exit("".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset-path", help="CIFAR-10; synthetic images if not given.")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    path = arguments.dataset_path
    data = f"--dataset-path={os.path.abspath(path)}" if path else "--synthetic-data=host"
    rounds = []
    for _ in range(arguments.repeats):
        with tempfile.TemporaryDirectory() as cache:
            rounds.append(
                {
                    "`--help`": run_python(["train.py", "--help"]).seconds,
                    "`--dry-run`": run_python([*_RECIPE, "--dry-run"]).seconds,
                    "First update, compiling the kernels": seconds_to_first_update(data, cache),
                    "First update, from then on": seconds_to_first_update(data, cache),
                    "`import tensorflow` alone": run_python(["-c", "import tensorflow"]).seconds,
                }
            )
    print("| From the command to | Seconds |\n|---|---|")
    for name in rounds[0]:
        print(f"| {name} | {spread([each[name] for each in rounds])} |")


if __name__ == "__main__":
    main()
