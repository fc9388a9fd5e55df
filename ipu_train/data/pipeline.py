"""The input pipeline. What a position in an epoch holds depends only on the seed and the epoch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import numpy as np
import tensorflow as tf

from ipu_train.compat import generation
from ipu_train.data.augmentation import NUM_DRAWS, Framing
from ipu_train.data.splits import Split

_NEVER_ENDING = 2**31 - 1


@dataclass(frozen=True)
class TrainingStream:
    """The endless sequence of global batches, from which each lane takes its own micro-batches."""

    split: Split
    framing: Framing
    seed: int
    shuffle: bool
    updates_per_epoch: int
    global_batch_size: int

    def micro_batches(
        self, size: int, slots: Sequence[int], first_update: int = 0
    ) -> tf.data.Dataset:
        """Cuts each global batch into micro-batches of `size`, and yields those in `slots`."""
        return self._unbuffered(size, slots, first_update).prefetch(2)

    def numbered(self, size: int, slots: Sequence[int], first_update: int) -> tf.data.Dataset:
        """As `micro_batches`, each led by its number in the run, which no layout changes."""
        per_update = self.global_batch_size // size

        def number(taken: tf.Tensor, batch: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
            slot = tf.gather(tf.constant(list(slots), tf.int64), taken % len(slots))
            return ((first_update + taken // len(slots)) * per_update + slot, *batch)

        return self._unbuffered(size, slots, first_update).enumerate().map(number).prefetch(2)

    def _unbuffered(self, size: int, slots: Sequence[int], first_update: int) -> tf.data.Dataset:
        length = self.updates_per_epoch * self.global_batch_size

        def epoch_requests(epoch: tf.Tensor) -> tf.data.Dataset:
            by_slot = tf.reshape(tf.range(length), [self.updates_per_epoch, -1, size])
            positions = tf.reshape(tf.gather(by_slot, list(slots), axis=1), [-1, size])
            indices = positions % self.split.size
            if self.shuffle:
                keys = tf.random.stateless_uniform(
                    [self.split.size], self._seed(2 * epoch), 0, 2**62, tf.int64
                )
                indices = tf.gather(tf.argsort(keys, stable=True), indices)
            draws = tf.random.stateless_uniform([length, NUM_DRAWS], self._seed(2 * epoch + 1))
            return tf.data.Dataset.from_tensor_slices((indices, tf.gather(draws, positions)))

        first_epoch, updates_done = divmod(first_update, self.updates_per_epoch)
        requests = tf.data.Dataset.range(first_epoch, _NEVER_ENDING).flat_map(epoch_requests)
        requests = requests.skip(updates_done * len(slots))
        return self.split.load(_untuned(requests), self.framing, augment=True)

    def _seed(self, stream: tf.Tensor) -> tf.Tensor:
        return tf.stack([tf.constant(self.seed, tf.int64), stream])


def plain_batches(
    split: Split, framing: Framing, indices: np.ndarray, size: int, multiple: int = 1
) -> tf.data.Dataset:
    """The given examples in order, unaugmented, in a `multiple` of full batches.

    Repeats fill the last batches; the caller keeps only the first `len(indices)` results.
    """
    step = size * multiple
    padded = np.resize(indices.astype(np.int32), -(-len(indices) // step) * step).reshape(-1, size)
    requests = tf.data.Dataset.from_tensor_slices(padded)
    requests = requests.map(lambda batch: (batch, tf.zeros([size, NUM_DRAWS])))
    batches = split.load(_untuned(requests), framing, augment=False)
    return batches.apply(tf.data.experimental.assert_cardinality(len(padded))).prefetch(2)


def _untuned(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """The autotuner's thread can miss its signal to stop, and hold us up for a minute."""
    options = tf.data.Options()
    generation.disable_autotuning(options)
    return dataset.with_options(options)
