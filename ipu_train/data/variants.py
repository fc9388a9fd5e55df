"""Fixed random crops, flips and mixtures of some examples, for a teacher to label."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from ipu_train.data.discovery.names import TRAIN
from ipu_train.data.examples import Examples
from ipu_train.data.images.base import Images
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.digests import digest

_WHOLE = (0, 0, 1, 1)
_LEAST_SIDE = 0.6
_FLIPPED_SHARE = 0.5
_MIXED_SHARE = 0.5
_MOST_OF_PARTNER = 0.5


def with_variants(examples: Examples, count: int, odds: np.ndarray, seed: int) -> Examples:
    """Adds `count` variants of examples that are drawn by their `odds`.

    A variant has the target of its main source, which may no longer be true of it.
    """
    if count <= 0 or examples.images.is_synthetic:
        return examples
    generator = np.random.RandomState(seed)  # NumPy never changes this generator's numbers.
    own = np.arange(len(examples))
    drawn = generator.choice(own, (count, 2), p=odds / odds.sum())
    is_mixed = generator.rand(count) < _MIXED_SHARE
    images = _Variants(
        examples,
        sources=np.r_[np.c_[own, own], drawn],
        boxes=np.r_[np.tile(_WHOLE, (len(own), 2, 1)), _boxes(generator, (count, 2))],
        shares=np.r_[0 * own, is_mixed * generator.uniform(0, _MOST_OF_PARTNER, count)],
    )
    targets = examples.targets[np.r_[own, drawn[:, 0]]]
    splits = [TRAIN] * len(targets)
    return Examples.of(examples.classes, images, targets, splits, task=examples.task)


def _boxes(generator: np.random.RandomState, shape: tuple[int, ...]) -> np.ndarray:
    """Draws the top, left, bottom and right of crops. One that is flipped has its sides swapped."""
    sides = generator.uniform(_LEAST_SIDE, 1, (*shape, 2))
    corners = generator.rand(*shape, 2) * (1 - sides)
    boxes = np.concatenate([corners, corners + sides], axis=-1)
    is_flipped = generator.rand(*shape, 1) < _FLIPPED_SHARE
    return np.where(is_flipped, boxes[..., [0, 3, 2, 1]], boxes)


class _Variants(Images):
    """Each is a box of one source, mixed with a share of a box of another.

    The first are the examples themselves. They keep their digests, and so their cached features.
    """

    def __init__(
        self, examples: Examples, sources: np.ndarray, boxes: np.ndarray, shares: np.ndarray
    ) -> None:
        self._examples = examples
        self._sources = sources.astype(np.int32)
        self._boxes = boxes.astype(np.float32)
        self._shares = shares.astype(np.float32)
        self.resizes = examples.images.resizes
        recipes = zip(examples.digests[sources], self._boxes, self._shares)
        digests = np.array([digest(x.tobytes() for x in recipe) for recipe in recipes], "u8")
        digests[: len(examples)] = examples.digests
        super().__init__(digests)

    def name(self, row: int) -> str:
        return self._examples.name(self._sources[row, 0])

    def are_distorted(self, rows: np.ndarray) -> np.ndarray:
        return rows >= len(self._examples)

    def decode(
        self, row: tf.Tensor, target: tf.Tensor, preprocessing: Preprocessing
    ) -> tuple[tf.Tensor, tf.Tensor]:
        sources = tf.unstack(tf.gather(self._sources, row))
        pair = [preprocessing(self._examples.decode(x, preprocessing)[0]) for x in sources]
        size = (preprocessing.height, preprocessing.width)
        crops = tf.image.crop_and_resize(pair, tf.gather(self._boxes, row), [0, 1], size)
        main, partner = tf.unstack(crops)
        mixed = main + tf.gather(self._shares, row) * (partner - main)
        return tf.cast(tf.round(mixed), tf.uint8), target
