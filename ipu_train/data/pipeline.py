"""The input pipeline. What a position in an epoch holds depends only on the seed and the epoch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Sequence

import numpy as np
import tensorflow as tf

from ipu_train.compat import keras_api
from ipu_train.cpu import usable_cores
from ipu_train.data.examples import Examples
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.data.transforms.base import BatchTransform, Crop, Stream, Transform
from ipu_train.data.transforms.mixing import Mix, mix_pairs

_NEVER_ENDING = 2**31 - 1
# Nothing here branches on a tensor, and AutoGraph's rewriting would delay each run's start.
_as_written = tf.autograph.experimental.do_not_convert


@dataclass(frozen=True)
class TrainingStream:
    """The endless sequence of global batches, from which each lane takes its own micro-batches."""

    examples: Examples
    num_classes: int
    preprocessing: Preprocessing
    transforms: Sequence[Transform]
    seed: int
    shuffle: bool
    updates_per_epoch: int
    global_batch_size: int

    def micro_batches(
        self, size: int, slots: Sequence[int], first_update: int = 0
    ) -> tf.data.Dataset:
        """Cuts each global batch into micro-batches of `size`, and yields those in `slots`."""
        return self._unbuffered(size, slots, first_update).prefetch(2)

    def numbered(self, size: int, slots: Sequence[int], updates: range) -> tf.data.Dataset:
        """Yields the micro-batches of `updates`, each led by its number in the whole run."""
        per_update = self.global_batch_size // size

        @_as_written
        def number(taken: tf.Tensor, batch: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
            slot = tf.gather(tf.constant(list(slots), tf.int64), taken % len(slots))
            return ((updates.start + taken // len(slots)) * per_update + slot, *batch)

        # Without an end, prefetching would shuffle an epoch that never comes.
        batches = self._unbuffered(size, slots, updates.start).take(len(updates) * len(slots))
        return batches.enumerate().map(number).prefetch(2)

    def without(self, indices: np.ndarray) -> TrainingStream:
        """Leaves these images out. An epoch keeps its length, and so repeats some others."""
        others = np.setdiff1d(np.arange(len(self.examples)), indices)
        return replace(self, examples=self.examples.subset(others))

    def undistorted(self) -> TrainingStream:
        """Keeps only the crops and flips, so that images look like those that inference sees."""
        examples = self.examples.subset(~self.examples.images.are_distorted(self.examples.rows))
        transforms = [x for x in self.transforms if not x.distorts]
        return replace(self, examples=examples, transforms=transforms)

    def _unbuffered(self, size: int, slots: Sequence[int], first_update: int) -> tf.data.Dataset:
        length = self.updates_per_epoch * self.global_batch_size
        # Positions 2k and 2k + 1 mix. A micro-batch of odd size loads the partner that it lacks.
        lacks_partner = size % 2 == 1 and any(isinstance(x, Mix) for x in self.transforms)

        @_as_written
        def epoch_requests(epoch: tf.Tensor) -> tf.data.Dataset:
            by_slot = tf.reshape(tf.range(length), [self.updates_per_epoch, -1, size])
            positions = tf.reshape(tf.gather(by_slot, list(slots), axis=1), [-1, size])
            if lacks_partner:
                positions = positions[:, :1] // 2 * 2 + tf.range(size + 1)
            indices = positions % len(self.examples)
            if self.shuffle:
                keys = tf.random.stateless_uniform(
                    [len(self.examples)], self._seed(2 * epoch), 0, 2**62, tf.int64
                )
                indices = tf.gather(tf.argsort(keys, stable=True), indices)

            def draws(stream: Stream) -> tf.Tensor:
                if stream.alternates:
                    seed = self._seed(tf.constant(1, tf.int64), stream.number)
                    own = tf.random.stateless_uniform([len(self.examples), stream.width], seed)
                    return (tf.gather(own, indices) + tf.cast(epoch % 2, tf.float32) / 2) % 1
                seed = self._seed(2 * epoch + 1, stream.number)
                shape = [length + 1 if lacks_partner else length, stream.width]
                return tf.gather(tf.random.stateless_uniform(shape, seed), positions)

            drawn = tuple(draws(transform.stream) for transform in self.transforms)
            return tf.data.Dataset.from_tensor_slices((indices, *drawn))

        first_epoch, updates_done = divmod(first_update, self.updates_per_epoch)
        requests = tf.data.Dataset.range(first_epoch, _NEVER_ENDING).flat_map(epoch_requests)
        requests = requests.skip(updates_done * len(slots))
        batches = _load(
            self.examples, requests, self.preprocessing, self.transforms, self.num_classes
        )
        if not lacks_partner:
            return batches

        @_as_written
        def without_partner(
            taken: tf.Tensor, batch: tuple[tf.Tensor, ...]
        ) -> tuple[tf.Tensor, ...]:
            update = (first_update + taken // len(slots)) % self.updates_per_epoch
            slot = tf.gather(tf.constant(list(slots), tf.int64), taken % len(slots))
            first = (update * self.global_batch_size + slot * size) % 2
            return tuple(tf.gather(x, tf.cast(first, tf.int32) + tf.range(size)) for x in batch)

        return batches.enumerate().map(without_partner)

    def _seed(self, purpose: tf.Tensor, stream: int = 0) -> tf.Tensor:
        # A run's seed has 32 bits.
        return tf.stack([tf.constant(self.seed + (stream << 32), tf.int64), purpose])


def plain_batches(
    examples: Examples,
    preprocessing: Preprocessing,
    indices: np.ndarray,
    size: int,
    multiple: int = 1,
) -> tf.data.Dataset:
    """Batches the given examples in order, unaugmented, into a `multiple` of full batches.

    Repeats fill the last batches; the caller keeps only the first `len(indices)` results.
    """
    step = size * multiple
    padded = np.resize(indices.astype(np.int32), -(-len(indices) // step) * step).reshape(-1, size)
    batches = _load(examples, tf.data.Dataset.from_tensor_slices((padded,)), preprocessing)
    return batches.apply(tf.data.experimental.assert_cardinality(len(padded))).prefetch(2)


def _load(
    examples: Examples,
    requests: tf.data.Dataset,
    preprocessing: Preprocessing,
    transforms: Sequence[Transform] = (),
    num_classes: int = 0,
) -> tf.data.Dataset:
    """Turns batches of indices and each transform's draws into batches of (images, targets)."""
    is_prepared = examples.images.is_synthetic

    @_as_written
    def fetch(index: tf.Tensor, *draws: tf.Tensor) -> tuple[tf.Tensor, ...]:
        image, label = examples.decode(index, preprocessing)
        for transform, own in zip(transforms, draws):
            if isinstance(transform, Crop):
                return (transform.crop(image, own, preprocessing), label, *draws)
        return (image if is_prepared else preprocessing(image), label, *draws)

    @_as_written
    def transformed(
        images: tf.Tensor, targets: tf.Tensor, *draws: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        for transform, own in zip(transforms, draws):
            if isinstance(transform, BatchTransform):
                images, targets = transform.apply(images, targets, own, num_classes)
        mixes = [(x, own) for x, own in zip(transforms, draws) if isinstance(x, Mix)]
        return mix_pairs(images, targets, mixes, num_classes) if mixes else (images, targets)

    requests = _untuned(requests)
    threads = examples.images.threads or usable_cores()
    size = requests.element_spec[0].shape[0]
    # Shifts and flips are too cheap to be worth threads.
    at_once = threads if any(x.distorts for x in transforms) else None
    if examples.images.decodes_batches and not any(isinstance(x, Crop) for x in transforms):
        return requests.map(_as_written(lambda *request: transformed(*fetch(*request))), at_once)
    fetched = requests.unbatch().map(fetch, threads, deterministic=True)
    return fetched.batch(size, drop_remainder=True).map(transformed, at_once)


def _untuned(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Turns off the autotuner, whose thread can miss its signal to stop and hang for a minute."""
    options = tf.data.Options()
    keras_api.disable_autotuning(options)
    return dataset.with_options(options)
