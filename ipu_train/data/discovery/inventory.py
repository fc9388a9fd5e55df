"""The inventory: a row for each image. Whatever comes after it never looks at the folder again."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Mapping, Sequence

import numpy as np

from ipu_train.data.images.store import PictureStore


@dataclass(frozen=True)
class Inventory:
    """The images of a data set, in the order of their splits, classes and names.

    Attributes:
        classes: The names that `labels` count.
        pictures: The images' paths and pixels.
        facts: Rows of `scanning.FACTS`, with the digests of each image's content.
        splits: As the data gives them. Without a split, all images are for training.
        groups: Images that have one number must not be on both sides of a split.
        are_recognizable: False in a class whose images are too alike to tell copies.
        sources: Where each split comes from.
        left_aside: How many other files there are, by the reason.
        notes: What was grouped, for the log.
    """

    classes: Sequence[str]
    pictures: PictureStore
    facts: np.ndarray
    labels: np.ndarray
    splits: np.ndarray
    groups: np.ndarray
    are_recognizable: np.ndarray
    sources: Mapping[str, str]
    left_aside: Mapping[str, int] = field(default_factory=dict)
    notes: Sequence[str] = ()

    def rows_in(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.splits == split)
