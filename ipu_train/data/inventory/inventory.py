"""The inventory: a row for each image. Whatever comes after it never looks at the folder again."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Mapping, Sequence

import numpy as np

from ipu_train.data.images.store import PictureStore
from ipu_train.data.inventory.names import TEST, TRAIN, VALIDATION
from ipu_train.data.splits import ImageData, Split
from ipu_train.lazy import tf
from ipu_train.runs.data_record import LIKENESS, Contents, digest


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

    def as_data(self) -> ImageData:
        """Its splits as they were given. Without validation images, the test images serve."""
        scored = TEST if TEST in self.sources and VALIDATION not in self.sources else VALIDATION
        return ImageData(
            FolderSplit(self, self.rows_in(TRAIN)),
            FolderSplit(self, self.rows_in(scored)),
            self.classes,
            (self.sources.get(TRAIN, ""), self.sources.get(scored, "")),
            self.left_aside,
            is_split=scored in self.sources,
            validates_on_test=scored == TEST,
            inventory=self,
        )


class FolderSplit(Split):
    """Some `rows` of an inventory."""

    contents: Contents
    groups: np.ndarray

    def __init__(self, inventory: Inventory, rows: np.ndarray) -> None:
        self.size, self.rows, self._inventory = len(rows), rows, inventory
        digests = (inventory.facts[name][rows] for name in ("digest", "pixel_digest"))
        self.contents = Contents._make([*digests, inventory.labels[rows]])
        self.groups = inventory.groups[rows]

    @property
    def levels(self) -> np.ndarray:
        return self._inventory.facts["levels"][self.rows]

    @property
    def likenesses(self) -> np.ndarray:
        inventory, found = self._inventory, np.zeros(self.size, LIKENESS)
        names = np.array([digest([ascii(x).encode()]) for x in inventory.classes], "u8")
        found["hash"], found["label"] = (
            inventory.facts["hash"][self.rows],
            names[self.contents.labels],
        )
        shown = inventory.are_recognizable[self.rows]
        found["thumbnail"][shown] = inventory.facts["thumbnail"][self.rows[shown]]
        return found

    def name(self, index: int) -> str:
        return self._inventory.pictures.paths[self.rows[index]]

    def subset(self, indices: np.ndarray) -> FolderSplit:
        return FolderSplit(self._inventory, self.rows[indices])

    def decode(self, index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        picture, label = tf.numpy_function(self._read, [index], [tf.uint8, tf.int32])
        return tf.ensure_shape(picture, [None, None, 3]), tf.ensure_shape(label, [])

    def _read(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        row, own = int(self.rows[index]), int(self.contents.digests[index])
        pixels = self._inventory.pictures.read(row, own, self.pixel_range)
        return pixels, self.contents.labels[index]
