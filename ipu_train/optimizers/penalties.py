"""Penalties on weights and on predictions."""

from __future__ import annotations

import math

import tensorflow as tf

from ipu_train import arguments
from ipu_train.compat import backend, keras


@keras.utils.register_keras_serializable("ipu_train")
class L1L2Avg(keras.regularizers.Regularizer):
    """The regularizer `l1 * mean(|w|) + l2 * mean(w**2)`, which does not grow with a layer's size.

    Args:
        l1: The coefficient of the mean absolute value.
        l2: The coefficient of the mean square.

    Example:
        layer = keras.layers.Dense(10, kernel_regularizer=ipu_train.L1L2Avg(l1=0.01))
    """

    def __init__(self, l1: float = 0.0, l2: float = 0.0) -> None:
        self.l1 = arguments.number("l1", l1)
        self.l2 = arguments.number("l2", l2)

    def __call__(self, weight: tf.Tensor) -> tf.Tensor:
        weight = backend.widened(weight)
        # In this order, no square overflows unless the penalty itself does.
        share = weight / tf.cast(tf.size(weight), weight.dtype)
        return tf.reduce_sum(self.l1 * tf.abs(share) + self.l2 * share * weight)

    def gradient(self, weight: tf.Tensor) -> tf.Tensor:
        return (self.l1 * tf.sign(weight) + 2 * self.l2 * weight) / math.prod(weight.shape)

    def get_config(self) -> dict[str, float]:
        return {"l1": self.l1, "l2": self.l2}


@keras.utils.register_keras_serializable("ipu_train")
class Confidence(keras.losses.Loss):
    """`weight * (max(p) - 1/C) / (1 - 1/C)`: 0 for an even guess among C classes, 1 for certainty.

    It ignores the labels. List it in `metrics` to log it, or add it to a loss as a penalty.

    Args:
        weight: The factor on the result.
        from_logits: Whether the predictions are logits instead of the probabilities `p`.
        name: Its name in Keras's logs.
        **kwargs: Those of any Keras loss, such as `reduction`.

    Example:
        >>> float(ipu_train.Confidence()(None, tf.constant([[0.75, 0.25]])))
        0.5
    """

    def __init__(
        self,
        weight: float = 1.0,
        from_logits: bool = False,
        name: str = "confidence",
        **kwargs: object,
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.weight = arguments.number("weight", weight)
        self.from_logits = from_logits

    def __call__(
        self, y_true: tf.Tensor | None, y_pred: tf.Tensor, sample_weight: tf.Tensor | None = None
    ) -> tf.Tensor:
        return super().__call__(y_pred if y_true is None else y_true, y_pred, sample_weight)

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        values = backend.widened(y_pred)
        return self.weight * confidence(tf.nn.softmax(values) if self.from_logits else values)

    def get_config(self) -> dict[str, object]:
        return {**super().get_config(), "weight": self.weight, "from_logits": self.from_logits}


def confidence(probabilities: tf.Tensor) -> tf.Tensor:
    """Returns each example's confidence, from 0 for an even guess to 1 for certainty."""
    classes = probabilities.shape[-1]
    if classes is None or classes < 2:
        raise ValueError(f"Confidence needs 2 or more classes on the last axis, not {classes}.")
    return (classes * tf.reduce_max(probabilities, -1) - 1) / (classes - 1)
