"""The loss and the metrics, in float32 whatever the model computes in.

Targets are labels, or soft: a probability for each class.
"""

from __future__ import annotations

from typing import Sequence

import numpy as np
import tensorflow as tf

from ipu_train.optimizers import penalties
from ipu_train.runtime.settings import LossSettings


def example_losses(
    settings: LossSettings, targets: tf.Tensor, logits: tf.Tensor, class_sizes: Sequence[int] = ()
) -> tf.Tensor:
    logits = tf.cast(logits, tf.float32)
    classes, smoothing = logits.shape[-1], settings.label_smoothing
    soft = (
        tf.cast(targets, tf.float32)
        if _are_soft(targets)
        else tf.one_hot(_labels(targets), classes)
    )
    # Each class's size over the mean size. An empty class counts as one image.
    sizes = np.maximum(class_sizes, 1, dtype=np.float32)
    sizes /= sizes.mean() if len(sizes) else 1
    spread: float | np.ndarray = smoothing / classes
    adjusted = logits
    if settings.class_balance == "logits":
        # Spread evenly, it would teach a class that is rarer than `spread` to win on every image.
        adjusted, spread = logits + np.log(sizes), spread * sizes
    losses = tf.nn.softmax_cross_entropy_with_logits(soft * (1 - smoothing) + spread, adjusted)
    if settings.class_balance == "weights":
        losses *= tf.reduce_sum(soft / sizes, -1)
    if settings.confidence_penalty:
        losses += settings.confidence_penalty * confidence(targets, logits)
    return losses


def total(model_losses: Sequence[tf.Tensor]) -> tf.Tensor:
    """The sum of a model's own losses, such as its regularizers'. There must be one or more."""
    return tf.add_n([tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in model_losses])


def accuracy(targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """1 for each example whose likeliest class is predicted, else 0."""
    predicted = tf.argmax(tf.cast(logits, tf.float32), -1, tf.int32)
    return tf.cast(tf.equal(predicted, _labels(targets)), tf.float32)


def confidence(targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return penalties.confidence(tf.nn.softmax(tf.cast(logits, tf.float32)))


# Logged after the loss, in the order of `Progress`.
METRICS = (accuracy, confidence)


def _are_soft(targets: tf.Tensor) -> bool:
    # Keras hands labels over as a column.
    return targets.shape.rank == 2 and targets.shape[1] > 1


def _labels(targets: tf.Tensor) -> tf.Tensor:
    if _are_soft(targets):
        return tf.argmax(targets, -1, tf.int32)
    return tf.cast(tf.reshape(targets, [-1]), tf.int32)
