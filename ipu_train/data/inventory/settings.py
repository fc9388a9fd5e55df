"""The options for reading a folder of images."""

from __future__ import annotations

import os
from dataclasses import dataclass

from ipu_train.config.option import option
from ipu_train.config.values import Choice, text
from ipu_train.errors import UserError


@dataclass(frozen=True)
class FolderSettings:
    """They may change on resuming, since the run compares the images and classes that they give."""

    labels: str | None = option(
        None,
        text,
        "A CSV or TSV table of the images and their classes, with paths relative to dataset-path. "
        "An obvious one is found without this option.",
        may_change=True,
    )
    label_column: str | None = option(
        None,
        text,
        "The header, or the number from 1, of the table's column that holds the class.",
        may_change=True,
    )
    folder_layout: str = option(
        "auto",
        Choice("auto", "classes", "splits"),
        "Settles what the folders in dataset-path are. classes makes each one a class, whatever "
        "its name. splits makes those with names such as train and test splits.",
        may_change=True,
    )
    validation_path: str | None = option(
        None,
        text,
        "A folder of validation images, in place of any that dataset-path holds.",
        may_change=True,
    )

    def table_path(self, root: str) -> str:
        """`labels` may be relative to the working directory or to the data."""
        given = os.path.expanduser(self.labels or "")
        for path in (given, os.path.join(root, given)):
            if os.path.exists(path):
                inside = os.path.relpath(os.path.realpath(path), os.path.realpath(root))
                return path if inside.startswith("..") else os.path.join(root, inside)
        raise UserError(f"labels: there is no file {given}, here or in {root}.")
