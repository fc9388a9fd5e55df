"""How often each run flags its own held-out images as unfamiliar, and those of the other runs."""

from __future__ import annotations

import argparse
import csv
from pathlib import Path
from typing import Sequence

import numpy as np

import ipu_train


def held_out(run: Path) -> list[str]:
    with (run / "predictions.csv").open(encoding="utf-8", newline="") as file:
        return [row["path"] for row in csv.DictReader(file) if row["split"] != "train"]


def flagged(run: ipu_train.Run, paths: Sequence[str], precision: str) -> float:
    return float(np.mean([x["unfamiliar"] for x in run.predict_rows(paths, precision=precision)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN_DIR", help="On different sets.")
    parser.add_argument("--others", type=int, default=20, help="Images of each other run.")
    parser.add_argument("--precision", default="32.32")
    arguments = parser.parse_args()
    paths = {run: held_out(run) for run in arguments.runs}
    print("| Run | Its own images | Other sets' images |\n|---|---|---|")
    for path, own in paths.items():
        others = [x[:: max(len(x) // arguments.others, 1)] for x in paths.values() if x is not own]
        run = ipu_train.load_run(path)
        shares = (
            flagged(run, x, arguments.precision) for x in (own, [y for x in others for y in x])
        )
        print(f"| {path.name} | {' | '.join(f'{x:.1%}' for x in shares)} |", flush=True)


if __name__ == "__main__":
    main()
