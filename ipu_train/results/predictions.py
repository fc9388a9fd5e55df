"""`Predictions`: what a run's model answered for each image that it had not seen."""

from __future__ import annotations

import csv
from dataclasses import dataclass
from typing import Sequence

import numpy as np

from ipu_train.data.discovery.names import TRAIN
from ipu_train.data.examples import Examples
from ipu_train.errors import UserError
from ipu_train.files import as_cell, replacing, write_bytes
from ipu_train.runs.directory import RunDirectory
from ipu_train.runs.formats import ARCHIVE_ERRORS, as_archive
from ipu_train.tasks.base import Task
from ipu_train.tasks.evaluation import PerImage

_COLUMNS = ("digests", "groups", "is_held_out", "is_own")


@dataclass(frozen=True)
class Predictions:
    """A row for each held-out image, and for each training image with an output out of fold.

    `is_own` marks the rows from the model that the run delivers, or from one made in the same way
    without that image. The others come from a part of a blend, or from a student's teacher.
    """

    results: PerImage
    digests: np.ndarray
    groups: np.ndarray
    is_held_out: np.ndarray
    is_own: np.ndarray

    @classmethod
    def of(cls, results: PerImage, examples: Examples, is_own: np.ndarray | bool) -> Predictions:
        is_held_out = examples.splits != TRAIN
        own = np.broadcast_to(is_own, len(examples))
        return cls(results, examples.digests, examples.groups, is_held_out, own)

    @classmethod
    def joined(cls, parts: Sequence[Predictions]) -> Predictions:
        results = PerImage(*map(np.concatenate, zip(*(part.results for part in parts))))
        return cls(results, *(np.concatenate([getattr(x, y) for x in parts]) for y in _COLUMNS))

    @classmethod
    def read(cls, directory: RunDirectory) -> Predictions:
        path = directory.prediction_arrays
        if not path.is_file():
            raise UserError(
                f"{directory.path} has no stored predictions. A run has them once it is finished, "
                "if it held images out and was trained with version 0.3 or later."
            )
        try:
            with np.load(path) as file:
                results = PerImage(*(file[name] for name in PerImage._fields))
                return cls(results, *(file[name] for name in _COLUMNS))
        except ARCHIVE_ERRORS:
            raise UserError(f"{path} is damaged. Restore it, or use another run.") from None

    def __len__(self) -> int:
        return len(self.digests)

    def take(self, chosen: np.ndarray) -> Predictions:
        return Predictions(self.results.take(chosen), *(getattr(self, x)[chosen] for x in _COLUMNS))

    def write(self, directory: RunDirectory, examples: Sequence[Examples], task: Task) -> None:
        """Writes the table for the user, and the arrays for us. `examples` are the rows' images."""
        arrays = {**self.results._asdict(), **{name: getattr(self, name) for name in _COLUMNS}}
        write_bytes(directory.prediction_arrays, as_archive(arrays))
        classes = examples[0].classes
        images = ((x.name(i), _split_name(x.splits[i])) for x in examples for i in range(len(x)))
        table = directory.predictions
        with replacing(table) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["path", "split", "label", "predicted", "probability"])
            for image, label, predicted, probability, _ in zip(images, *self.results):
                texts = (*image, *(task.describe(x, classes) for x in (label, predicted)))
                writer.writerow([*map(as_cell, texts), task.format_number(probability)])


def _split_name(split: str) -> str:
    return "train" if split == TRAIN else split
