"""The loss and the metrics, in float32 whatever the model computes in."""

from __future__ import annotations

import tensorflow as tf

from ipu_train.config.settings import Settings
from ipu_train.optimizers import penalties


def example_losses(settings: Settings, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    logits = tf.cast(logits, tf.float32)
    classes, smoothing = logits.shape[-1], settings.label_smoothing
    targets = tf.one_hot(_flat(labels), classes) * (1 - smoothing) + smoothing / classes
    losses = tf.nn.softmax_cross_entropy_with_logits(targets, logits)
    if settings.confidence_penalty:
        losses += settings.confidence_penalty * confidence(labels, logits)
    return losses


def accuracy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """1 for each example that is classified rightly, else 0."""
    predicted = tf.argmax(tf.cast(logits, tf.float32), -1, tf.int32)
    return tf.cast(tf.equal(predicted, _flat(labels)), tf.float32)


def confidence(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return penalties.confidence(tf.nn.softmax(tf.cast(logits, tf.float32)))


# Logged after the loss, in the order of `Progress`.
METRICS = (accuracy, confidence)


def _flat(labels: tf.Tensor) -> tf.Tensor:
    # Keras hands labels over as a column, and to a metric as floats.
    return tf.cast(tf.reshape(labels, [-1]), tf.int32)
