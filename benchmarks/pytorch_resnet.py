"""A peer of `finetune`: all of timm's ResNet-18, trained for eight epochs with AdamW.

It takes a folder with `train/` and `val/`, and prints the balanced accuracy on the second. The
images are whole, at 224 pixels, and shifted by up to 8.
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import timm
import torch
from sklearn.metrics import balanced_accuracy_score
from torch.nn import functional

from benchmarks.pytorch_images import SIDE, folder_examples, normalized, pixels_of, precision

_EPOCHS = 8
_BATCH = 16
_RATE = 0.001
_SHIFT = 8


def shifted(images: torch.Tensor) -> torch.Tensor:
    padded = functional.pad(images, [_SHIFT] * 4, "reflect")
    corners = torch.randint(2 * _SHIFT + 1, (len(images), 2))
    crops = [x[:, top : top + SIDE, left : left + SIDE] for x, (top, left) in zip(padded, corners)]
    return torch.stack(crops).contiguous(memory_format=torch.channels_last)


def train(model: torch.nn.Module, pixels: np.ndarray, labels: torch.Tensor) -> None:
    steps = len(labels) // _BATCH
    optimizer = torch.optim.AdamW(model.parameters(), _RATE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _RATE, _EPOCHS * steps)
    class_weights = 1 / labels.bincount().float()
    for _ in range(_EPOCHS):
        for batch in torch.randperm(len(labels)).split(_BATCH)[:steps]:
            with precision():
                logits = model(shifted(normalized(pixels[batch]))).float()
            optimizer.zero_grad()
            functional.cross_entropy(logits, labels[batch], class_weights).backward()
            optimizer.step()
            schedule.step()


def main() -> None:
    torch.manual_seed(0)
    folder = Path(sys.argv[1])
    paths, names = folder_examples(folder / "train")
    classes, labels = np.unique(names, return_inverse=True)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(classes))
    model.to(memory_format=torch.channels_last)
    train(model, pixels_of(paths), torch.from_numpy(labels))
    paths, names = folder_examples(folder / "val")
    model.eval()
    with torch.inference_mode(), precision():
        logits = torch.cat([model(x) for x in normalized(pixels_of(paths)).split(_BATCH)])
    print(balanced_accuracy_score(names, classes[logits.argmax(1)]))


if __name__ == "__main__":
    main()
