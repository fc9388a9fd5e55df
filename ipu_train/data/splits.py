"""What every source provides: examples that can be fetched by index."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Sequence

import numpy as np
import tensorflow as tf

from ipu_train.cpu import usable_cores
from ipu_train.data.augmentation import Framing


class Split(abc.ABC):
    """The training or the validation examples of a data set."""

    size: int

    @abc.abstractmethod
    def load(self, requests: tf.data.Dataset, framing: Framing, augment: bool) -> tf.data.Dataset:
        """Turns batches of (indices, random draws) into batches of (uint8 images, int32 labels)."""


@dataclass(frozen=True)
class ImageData:
    train: Split
    validation: Split
    classes: Sequence[str]


class ArraySplit(Split):
    """Images of one shape, in memory. A larger `size` goes through them again."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, size: int | None = None) -> None:
        self.size = len(labels) if size is None else size
        with tf.device("CPU:0"):
            self._images = tf.constant(images, tf.uint8)
            self._labels = tf.constant(labels.astype(np.int32))

    def load(self, requests: tf.data.Dataset, framing: Framing, augment: bool) -> tf.data.Dataset:
        def fetch(indices: tf.Tensor, draws: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            indices %= len(self._labels)
            images = framing.resized(tf.gather(self._images, indices))
            if augment:
                images = framing.shifted_and_flipped(images, draws)
            return images, tf.gather(self._labels, indices)

        return requests.map(fetch)


class StreamedSplit(Split):
    """Pictures of any size, decoded one by one as they are needed."""

    def __init__(self, size: int, threads: int | None) -> None:
        self.size = size
        self._threads = threads or usable_cores()

    @abc.abstractmethod
    def decode(self, index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """One uint8 RGB picture and its int32 label."""

    def load(self, requests: tf.data.Dataset, framing: Framing, augment: bool) -> tf.data.Dataset:
        def fetch(index: tf.Tensor, draws: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            picture, label = self.decode(index)
            image = framing.random_crop(picture, draws) if augment else framing.framed(picture)
            return image, label

        batch_size = requests.element_spec[0].shape[0]
        examples = requests.unbatch().map(fetch, self._threads, deterministic=True)
        return examples.batch(batch_size, drop_remainder=True)
