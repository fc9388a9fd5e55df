"""What a transform is: a dataclass of its options, with the method that applies it."""

from __future__ import annotations

import abc
from dataclasses import astuple, dataclass
from typing import ClassVar, NamedTuple

from ipu_train.data.preprocessing import Preprocessing
from ipu_train.lazy import tf


class Stream(NamedTuple):
    """`width` uniform numbers for each example, fixed by the seed and its place in the run.

    A new transform takes a new `number`, so that the others keep their draws. In a stream that
    `alternates`, the numbers belong to the image, and move by a half from one epoch to the next.
    """

    number: int
    width: int
    alternates: bool = False


# The crops and the flip share this stream, by these columns.
GEOMETRY = Stream(0, 5)
FLIP, TOP, LEFT, AREA, ASPECT = range(GEOMETRY.width)


@dataclass(frozen=True)
class Transform(abc.ABC):
    title = "Augmentation"
    stream: ClassVar[Stream]
    #: Whether it makes images unlike any that inference sees.
    distorts: ClassVar[bool] = False

    def is_on(self) -> bool:
        """Tells whether it applies: by default, unless its first option is unset, false or 0."""
        return bool(astuple(self)[0])


class Crop(Transform):
    """Takes the place of the plain preprocessing, and so sees each image at its own size."""

    @abc.abstractmethod
    def crop(
        self, image: tf.Tensor, draws: tf.Tensor, preprocessing: Preprocessing
    ) -> tf.Tensor: ...


class BatchTransform(Transform):
    """Sees a micro-batch of uint8 images of the input size, with a row of draws for each."""

    @abc.abstractmethod
    def apply(
        self, images: tf.Tensor, targets: tf.Tensor, draws: tf.Tensor, num_classes: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Gives new images and targets: int32 labels, or float32 [images, classes] shares."""


def is_long(height: int, width: int) -> bool:
    """Whether an image is too far from a square for the ranges that were published for photos."""
    return max(height, width) > 2 * min(height, width)


def pick(draws: tf.Tensor, choices: tf.Tensor | int) -> tf.Tensor:
    """Turns each uniform draw into a whole number below `choices`."""
    return tf.minimum(tf.cast(draws * tf.cast(choices, tf.float32), tf.int32), choices - 1)
