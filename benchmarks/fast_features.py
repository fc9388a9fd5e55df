"""What features in bfloat16 and int8 cost a head in balanced accuracy.

It takes a run of `finetune` whose model is one frozen network, and folders with `train/` and
`val/`. A head is fitted to the training images' features in each precision, and as in a run, it is
scored on features in float32.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Sequence

import numpy as np

import ipu_train
from ipu_train.heads.discriminant import class_weights, cross_validate
from ipu_train.rewrites.backbone import part_widths

_FOLDS = 5


def examples(folder: Path) -> tuple[list[str], np.ndarray]:
    paths = sorted(folder.glob("*/*"))
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    return list(map(str, paths)), labels


def scores(run: ipu_train.Run, widths: Sequence[int], folder: Path) -> list[float]:
    paths, labels = examples(folder / "train")
    scored_paths, scored_labels = examples(folder / "val")
    scored = run.embed(scored_paths)
    folds = np.arange(len(labels)) % _FOLDS
    weights = class_weights(scored_labels, is_balanced=True)
    results = []
    for precision in ("32.32", "auto"):
        features = run.embed(paths, precision=precision)
        solver = cross_validate(features, widths, labels, folds, labels.max() + 1, True).solver
        kernel, bias = solver.fit(features, labels)
        is_right = (scored @ kernel + bias).argmax(axis=1) == scored_labels
        results.append(100 * float(np.average(is_right, weights=weights)))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("folders", type=Path, nargs="+", metavar="FOLDER")
    arguments = parser.parse_args()
    run = ipu_train.load_run(arguments.run_dir)
    model = run.keras_model()
    widths = part_widths(model, model.get_layer("features").output)
    print("| Set | Float32 | Fastest |\n|---|---|---|")
    for folder in arguments.folders:
        exact, fast = scores(run, widths, folder)
        print(f"| {folder.name} | {exact:.1f} | {fast:.1f} |", flush=True)


if __name__ == "__main__":
    main()
