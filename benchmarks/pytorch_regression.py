"""The peer of `finetune`: a regression on the frozen features of DINOv2-small.

The features are the class token and the mean patch of the whole image at 224 pixels, and the
penalty is cross-validated. It takes a folder, and prints the score of its validation images:

- With `train/` and `val/`, the accuracy of a logistic regression.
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
from PIL import Image, ImageOps
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import average_precision_score, make_scorer
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from transformers import Dinov2Model

_MEAN, _STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_BATCH = 8
_INVERSE_PENALTIES = [0.001, 0.01, 0.1, 1]


def features_of(model: Dinov2Model, paths: Sequence[Path]) -> np.ndarray:
    features = []
    for start in range(0, len(paths), _BATCH):
        photos = (ImageOps.exif_transpose(Image.open(x)) for x in paths[start : start + _BATCH])
        pixels = np.stack([np.asarray(x.convert("RGB").resize((224, 224))) for x in photos])
        batch = torch.from_numpy((pixels / 255 - _MEAN) / _STD).float().permute(0, 3, 1, 2)
        with torch.inference_mode():
            tokens = model(batch).last_hidden_state
        features.append(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1).numpy())
    return np.concatenate(features)


def folder_examples(folder: Path) -> tuple[list[Path], np.ndarray]:
    paths = sorted(folder.glob("*/*"))
    return paths, np.array([path.parent.name for path in paths])


def table_examples(folder: Path, split: str) -> tuple[list[Path], np.ndarray]:
    _, *rows = csv.reader((folder / "labels.csv").read_text("utf-8").splitlines())
    own = [row for row in rows if row[1] == split]
    return [folder / row[0] for row in own], np.array([row[2:] for row in own], float)


def search_for(targets: np.ndarray) -> GridSearchCV:
    if targets.ndim == 1:
        regression = LogisticRegression(class_weight="balanced", max_iter=1000)
        grid = {"logisticregression__C": _INVERSE_PENALTIES}
        return GridSearchCV(make_pipeline(StandardScaler(), regression), grid)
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
    model = Dinov2Model.from_pretrained("facebook/dinov2-small", use_kernels=False).eval()
    folder = Path(sys.argv[1])
    if (folder / "labels.csv").is_file():
        parts = [table_examples(folder, split) for split in ("train", "validation")]
    else:
        parts = [folder_examples(folder / split) for split in ("train", "val")]
    train, validation = ((features_of(model, paths), targets) for paths, targets in parts)
    print(abs(search_for(train[1]).fit(*train).score(*validation)))


if __name__ == "__main__":
    main()
