"""What a data source is asked to load."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

from ipu_train.data.discovery.settings import FolderSettings
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.errors import UserError
from ipu_train.tasks import Task


@dataclass(frozen=True)
class DataRequest:
    """A data set to load, by its `name`, from the folder `root`.

    Without a `task`, it is the one that the labels suit.
    `known_classes` and `split` (`validation` or `test`) are for scoring a trained model. Without
    `keeps_pixels`, images are only checked, and TensorFlow is not loaded for a folder. If training
    `crops` them, images are kept larger than the model's input.
    """

    name: str
    root: Path
    preprocessing: Preprocessing
    validation_share: float
    skip_unreadable: bool
    folders: FolderSettings
    task: Task | None = None
    crops: bool = False
    threads: int | None = None
    known_classes: Sequence[str] | None = None
    split: str = "validation"
    keeps_pixels: bool = True
    downloads: bool = True

    def no_test_split(self) -> UserError:
        return UserError(
            f"There is no labelled test split in {self.root}. Put its class folders in "
            f"{self.root / 'test'}, or score the validation split."
        )
