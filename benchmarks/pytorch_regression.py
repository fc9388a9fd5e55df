"""A peer of `finetune`: a regression on the frozen features of DINOv2-small or SigLIP 2.

The features are the pooled output and the mean patch of the whole image at 224 pixels, and the
penalty is cross-validated. It takes a folder and `dinov2` or `siglip2`, and prints the score of the
folder's validation images:

- With `train/` and `val/`, the balanced accuracy of a logistic regression.
- With a `labels.csv` of `path`, `split` and columns of 0 and 1, the mean average precision of a
  logistic regression for each column.
- With other numbers in those columns, the mean absolute error of a ridge regression. For positive
  ones, the cross-validation also tries their logarithms.
"""

from __future__ import annotations

import csv
import sys
from pathlib import Path
from typing import Sequence

import numpy as np
import torch
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import average_precision_score, make_scorer
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from transformers import Dinov2Model, SiglipVisionModel

from benchmarks.pytorch_images import (
    HALVES,
    IMAGENET,
    folder_examples,
    normalized,
    pixels_of,
    precision,
)

_BACKBONES = {
    "dinov2": (Dinov2Model, "facebook/dinov2-small", IMAGENET),
    "siglip2": (SiglipVisionModel, "google/siglip2-base-patch16-224", HALVES),
}
_BATCH = 8
_FOLDS = 5
_PATCHES = {"dinov2": slice(1, None), "siglip2": slice(None)}
_INVERSE_PENALTIES = [0.001, 0.01, 0.1, 1]


def features_of(backbone: str, paths: Sequence[Path]) -> np.ndarray:
    kind, repository, moments = _BACKBONES[backbone]
    model = kind.from_pretrained(repository, use_kernels=False).eval()
    features = []
    for start in range(0, len(paths), _BATCH):
        with torch.inference_mode(), precision():
            outputs = model(normalized(pixels_of(paths[start : start + _BATCH]), moments))
        mean_patch = outputs.last_hidden_state[:, _PATCHES[backbone]].mean(1)
        features.append(torch.cat([outputs.pooler_output, mean_patch], 1).float().numpy())
    return np.concatenate(features)


def table_examples(folder: Path, split: str) -> tuple[list[Path], np.ndarray]:
    _, *rows = csv.reader((folder / "labels.csv").read_text("utf-8").splitlines())
    own = [row for row in rows if row[1] == split]
    return [folder / row[0] for row in own], np.array([row[2:] for row in own], float)


def search_for(targets: np.ndarray) -> GridSearchCV:
    if targets.ndim == 1:
        regression = LogisticRegression(class_weight="balanced", max_iter=1000)
        grid = {"logisticregression__C": _INVERSE_PENALTIES}
        folds = min(_FOLDS, np.unique(targets, return_counts=True)[1].min())
        pipeline = make_pipeline(StandardScaler(), regression)
        return GridSearchCV(pipeline, grid, scoring="balanced_accuracy", cv=folds)
    if np.isin(targets, (0, 1)).all():
        regression = OneVsRestClassifier(LogisticRegression(max_iter=1000))
        grid = {"onevsrestclassifier__estimator__C": [0.0001, *_INVERSE_PENALTIES]}
        scoring = make_scorer(average_precision_score, response_method="decision_function")
        return GridSearchCV(make_pipeline(StandardScaler(), regression), grid, scoring=scoring)
    logarithms = [FunctionTransformer(np.log, np.exp)] if targets.min() > 0 else []
    return GridSearchCV(
        TransformedTargetRegressor(make_pipeline(StandardScaler(), Ridge())),
        {"regressor__ridge__alpha": np.logspace(0, 5, 11), "transformer": [None, *logarithms]},
        scoring="neg_mean_absolute_error",
    )


def main() -> None:
    folder = Path(sys.argv[1])
    if (folder / "labels.csv").is_file():
        parts = [table_examples(folder, split) for split in ("train", "validation")]
    else:
        parts = [folder_examples(folder / split) for split in ("train", "val")]
    (train_paths, train_targets), (paths, targets) = parts
    features = features_of(sys.argv[2], train_paths + paths)
    search = search_for(train_targets).fit(features[: len(train_paths)], train_targets)
    print(abs(search.score(features[len(train_paths) :], targets)))


if __name__ == "__main__":
    main()
