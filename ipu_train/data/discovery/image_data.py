"""An inventory as the training and validation examples that the input pipeline takes."""

from __future__ import annotations

import numpy as np

from ipu_train.data.discovery.inventory import Inventory
from ipu_train.data.discovery.names import TEST, TRAIN, VALIDATION
from ipu_train.data.splits import ImageData, Split
from ipu_train.lazy import tf
from ipu_train.runs.data_record import LIKENESS, Contents, digest


def as_image_data(inventory: Inventory) -> ImageData:
    """Gives the splits as the data has them. Without validation images, the test images serve."""
    sources = inventory.sources
    scored = TEST if TEST in sources and VALIDATION not in sources else VALIDATION
    return ImageData(
        FolderSplit(inventory, inventory.rows_in(TRAIN)),
        FolderSplit(inventory, inventory.rows_in(scored)),
        inventory.classes,
        (sources.get(TRAIN, ""), sources.get(scored, "")),
        inventory.left_aside,
        is_split=scored in sources,
        validates_on_test=scored == TEST,
        inventory=inventory,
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
        found["hash"] = inventory.facts["hash"][self.rows]
        found["label"] = names[self.contents.labels]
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
