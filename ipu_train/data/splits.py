"""What every source provides: examples that can be fetched by index."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Sequence

from ipu_train.lazy import np, tf


class Split(abc.ABC):
    """The training or the validation examples of a data set."""

    size: int
    #: How many threads decode it. None means one per core.
    threads: int | None = None
    #: Whether its images have one shape, so that `decode` takes a vector of indices too.
    decodes_batches = False
    #: Whether its images are the model's inputs as they stand.
    preprocessed = False

    @abc.abstractmethod
    def decode(self, index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """One uint8 picture of any size, and its int32 label."""


@dataclass(frozen=True)
class ImageData:
    train: Split
    validation: Split
    classes: Sequence[str]


class ArraySplit(Split):
    """Images of one shape, in memory. A larger `size` goes through them again."""

    decodes_batches = True

    def __init__(
        self,
        images: np.ndarray,
        labels: np.ndarray,
        size: int | None = None,
        preprocessed: bool = False,
    ) -> None:
        self.size = len(labels) if size is None else size
        self.preprocessed = preprocessed
        with tf.device("CPU:0"):
            self._images = tf.constant(images, tf.uint8)
            self._labels = tf.constant(labels.astype(np.int32))

    def decode(self, index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        index %= len(self._labels)
        return tf.gather(self._images, index), tf.gather(self._labels, index)
