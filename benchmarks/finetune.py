"""`finetune` beside a class-weighted logistic regression on the same network's frozen features.

The sets are cut from CIFAR-10, enlarged to 128 pixels and saved as JPEG. Each is scored on the
first 100 test images of each of its classes.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path
from typing import Mapping

import numpy as np
from PIL import Image

from benchmarks.measuring import run_python
from ipu_train.data.sources.cifar import CIFAR10

SETS = {
    "animals": {"cat": 200, "dog": 80, "deer": 24, "horse": 16},
    "vehicles": {"automobile": 60, "truck": 25, "ship": 10, "airplane": 5},
    "mixed": {"bird": 120, "frog": 60, "airplane": 30, "cat": 15, "deer": 10, "ship": 5},
    "even": dict.fromkeys(CIFAR10.classes, 200),
}
_TEST_IMAGES = 100
_SIDE = 128
_STRENGTHS = (0.001, 0.01, 0.1, 1.0)


def write_set(cifar: Path, sizes: Mapping[str, int], folder: Path) -> None:
    files = next(cifar.rglob(CIFAR10.files[0])).parent
    splits = CIFAR10.read([files / name for name in CIFAR10.files])
    for split, (images, labels) in zip(("train", "test"), splits):
        for name, size in sizes.items():
            own = images[labels == CIFAR10.classes.index(name)]
            (folder / split / name).mkdir(parents=True)
            for number, pixels in enumerate(own[: size if split == "train" else _TEST_IMAGES]):
                enlarged = Image.fromarray(pixels).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
                enlarged.save(folder / split / name / f"{number}.jpg", quality=90)


def print_regression_scores(folder: str) -> None:
    """scikit-learn's, on standardized features, at each of a few strengths of its penalty."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    from ipu_train.compat import keras
    from ipu_train.model.architecture import Architecture
    from ipu_train.rewrites.classifier import stock_classifier

    shape, norm = (_SIDE, _SIDE, 3), {"name": "batch_norm"}
    network = Architecture("resnet18", shape, ["class"] * 1000, norm, "imagenet", True, 7 / 8)
    assert network.spec.pretrained
    model = stock_classifier(network, network.spec.pretrained(network).weights)
    backbone = keras.Model(model.input, model.get_layer("avg_pool").output)
    examples = []
    for split in ("train", "test"):
        paths = sorted(Path(folder, split).glob("*/*"))
        images = np.stack([network.preprocessing(np.asarray(Image.open(x))) for x in paths])
        features = backbone.predict(images.astype(np.float32), verbose=0)
        examples.append((features, [path.parent.name for path in paths]))
    regressions = (
        LogisticRegression(C=x, class_weight="balanced", max_iter=2000) for x in _STRENGTHS
    )
    fits = (make_pipeline(StandardScaler(), x).fit(*examples[0]) for x in regressions)
    print(json.dumps([fit.score(*examples[1]) for fit in fits]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset-path", type=Path, required=True, help="CIFAR-10.")
    parser.add_argument("--only", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--seed", default="1")
    arguments = parser.parse_args()
    print("| Set | Training images | Regression | At its best penalty | `finetune` |")
    print("|---" * 5 + "|")
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as scratch:
            data, run = Path(scratch, "data"), Path(scratch, "run")
            write_set(arguments.dataset_path, SETS[name], data)
            code = f"from benchmarks.finetune import *; print_regression_scores({str(data)!r})"
            regression = json.loads(run_python(["-c", code]).output)
            flags = [f"--dataset-path={data}", f"--run-dir={run}", f"--seed={arguments.seed}"]
            # The test images are scored once, at the end.
            run_python(["train.py", "--config=finetune", "--ckpts-per-epoch=0", *flags])
            accuracy = json.loads((run / "summary.json").read_text())["validation_accuracy"]
        scores = " | ".join(f"{x:.1%}" for x in (regression[-1], max(regression), accuracy))
        sizes = ", ".join(map(str, SETS[name].values()))
        print(f"| {name} | {sizes} | {scores} |", flush=True)


if __name__ == "__main__":
    main()
