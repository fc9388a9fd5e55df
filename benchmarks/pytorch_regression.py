"""The peer of `finetune`: a logistic regression on the frozen features of DINOv2-small.

It takes a folder with `train/` and `val/`, and prints the accuracy on `val/`. The features are the
class token and the mean patch of the whole image at 224 pixels, and the penalty is cross-validated.
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import Dinov2Model

_MEAN, _STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_BATCH = 8


def examples(model: Dinov2Model, folder: Path) -> tuple[np.ndarray, list[str]]:
    paths, features = sorted(folder.glob("*/*")), []
    for start in range(0, len(paths), _BATCH):
        photos = (ImageOps.exif_transpose(Image.open(x)) for x in paths[start : start + _BATCH])
        pixels = np.stack([np.asarray(x.convert("RGB").resize((224, 224))) for x in photos])
        batch = torch.from_numpy((pixels / 255 - _MEAN) / _STD).float().permute(0, 3, 1, 2)
        with torch.inference_mode():
            tokens = model(batch).last_hidden_state
        features.append(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1).numpy())
    return np.concatenate(features), [path.parent.name for path in paths]


def main() -> None:
    model = Dinov2Model.from_pretrained("facebook/dinov2-small", use_kernels=False).eval()
    folder = Path(sys.argv[1])
    regression = LogisticRegression(class_weight="balanced", max_iter=1000)
    search = GridSearchCV(
        make_pipeline(StandardScaler(), regression),
        {"logisticregression__C": [0.001, 0.01, 0.1, 1]},
    )
    search.fit(*examples(model, folder / "train"))
    print(search.score(*examples(model, folder / "val")))


if __name__ == "__main__":
    main()
