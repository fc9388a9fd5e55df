"""The training images whose labels a model that has not seen them disagrees with."""

from __future__ import annotations

import csv
import logging
from pathlib import Path
from typing import NamedTuple, Sequence

import numpy as np

from ipu_train.data.splits import Split
from ipu_train.files import as_cell, replacing
from ipu_train.results.evaluation import softmax

log = logging.getLogger(__name__)


class Suspects(NamedTuple):
    """Each image's index, its label, and the likeliest class with its probability, surest first."""

    images: np.ndarray
    labels: np.ndarray
    suggested: np.ndarray
    probabilities: np.ndarray

    @classmethod
    def among(cls, images: np.ndarray, labels: np.ndarray, logits: np.ndarray) -> Suspects:
        suggested, probabilities = logits.argmax(axis=1), softmax(logits).max(axis=1)
        order = np.argsort(-probabilities, kind="stable")
        order = order[suggested[order] != labels[order]]
        return cls(images[order], labels[order], suggested[order], probabilities[order])

    def write(self, path: Path, split: Split, classes: Sequence[str]) -> None:
        with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["path", "label", "suggested", "probability"])
            for image, label, suggested, probability in zip(*self):
                names = split.name(image), classes[label], classes[suggested]
                writer.writerow([*map(as_cell, names), f"{probability:.6f}"])
        if len(self.images):
            log.info("The head disagrees with %d training labels: see %s.", len(self.images), path)
