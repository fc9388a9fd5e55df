"""Test-time augmentation: scoring each image by its logits over several flips and shifts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterable, Iterator

import numpy as np
import tensorflow as tf

from ipu_train.data.loading import chosen_transforms
from ipu_train.data.settings import DataSettings
from ipu_train.data.transforms.flip import Flip

# Pixels down and to the right, and the weight of that view. The image as it is comes first.
_SHIFTS = ((0, 0.5), (1, 0.25), (-1, 0.25))


@dataclass(frozen=True)
class Views:
    """The image and two diagonal shifts, as Jordan (2024) has them, and their mirror images."""

    mirrors: bool

    @classmethod
    def of_settings(cls, settings: DataSettings) -> Views:
        """Chooses a run's views, with mirror images only if it trains on them."""
        return cls(any(isinstance(x, Flip) for x in chosen_transforms(settings)))

    @property
    def weights(self) -> np.ndarray:
        copies = 2 if self.mirrors else 1
        return np.tile([weight / copies for _, weight in _SHIFTS], copies)

    def of(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        """Expands batches into more of the same size, with each image's views in a row."""
        count = len(self.weights)

        def expand(images: tf.Tensor, targets: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            _, height, width, _ = images.shape
            padded = tf.pad(images, [[0, 0], [1, 1], [1, 1], [0, 0]], "REFLECT")
            views = [padded[:, 1 - x : 1 - x + height, 1 - x : 1 - x + width] for x, _ in _SHIFTS]
            views += [tf.reverse(view, [2]) for view in views if self.mirrors]
            stacked = tf.reshape(tf.stack(views, 1), [count, *images.shape])
            return stacked, tf.reshape(tf.repeat(targets, count, axis=0), [count, *targets.shape])

        total = tf.data.experimental.assert_cardinality(count * len(batches))
        return batches.map(expand).unbatch().apply(total)

    def gathered(
        self, results: Iterable[tuple[np.ndarray, np.ndarray]]
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Gives each image's plain logits, target and mean logits, from those of its views."""
        count = len(self.weights)
        waiting = None
        for batch in results:
            logits, targets = map(np.concatenate, zip(waiting, batch)) if waiting else batch
            whole = len(targets) // count * count
            waiting = logits[whole:], targets[whole:]
            by_image = logits[:whole].reshape(-1, count, logits.shape[1])
            mean = np.einsum("ivc,v->ic", by_image, self.weights)
            yield by_image[:, 0], targets[:whole:count], mean
