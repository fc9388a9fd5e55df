"""The training images whose labels are unlikely to a model that has not seen them."""

from __future__ import annotations

import csv
import logging
from pathlib import Path

from ipu_train.data.examples import Examples
from ipu_train.errors import counted
from ipu_train.files import as_cell, replacing
from ipu_train.model.architecture import Architecture
from ipu_train.tasks.evaluation import Mistakes

log = logging.getLogger(__name__)


def write_suspects(
    path: Path, suspects: Mistakes, examples: Examples, architecture: Architecture
) -> None:
    task = architecture.task
    classes = architecture.classes
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["path", "label", "suggested", "probability"])
        for image, label, suggested, probability in zip(*suspects):
            names = examples.name(image), *(task.describe(x, classes) for x in (label, suggested))
            writer.writerow([*map(as_cell, names), task.format_number(probability)])
    if len(suspects.images):
        log.info("%s may be wrong: see %s.", counted(len(suspects.images), "training label"), path)
