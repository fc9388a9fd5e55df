"""Muon (Jordan et al., 2024): momentum whose step for a kernel is nearly orthogonal."""

from __future__ import annotations

from typing import ClassVar

import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.optimizers.rules.base import Parameter, Slots, UpdateRule

# The odd polynomial that Muon's authors tuned to bring small singular values near 1 quickly.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_LEAST_NORM = 1e-12


@keras.utils.register_keras_serializable("ipu_train")
class Muon(UpdateRule):
    """`v = momentum * v + g`, and the direction is `v`, or with Nesterov `g + momentum * v`.

    A hidden kernel is a matrix with a column for each output, and steps along its direction after
    `steps` Newton-Schulz iterations. With `renormalize`, it is first scaled to a norm of the root
    of its outputs. Any other weight steps along its direction itself, with `sgd_momentum`, at
    `sgd_rate_ratio` times the learning rate.
    """

    defaults: ClassVar = {
        "momentum": 0.95,
        "nesterov": True,
        "steps": 5,
        "renormalize": False,
        "sgd_momentum": 0.9,
        "sgd_rate_ratio": 1.0,
    }
    slot_names = ("velocity",)
    needs_roles = True

    def step(self, parameter: Parameter, learning_rate: tf.Tensor) -> tuple[tf.Tensor, Slots]:
        settings, weight = self._settings, parameter.weight
        momentum = settings["momentum" if parameter.is_hidden_kernel else "sgd_momentum"]
        # Differences, since TensorFlow would merge sums and add their terms in any order.
        velocity = parameter.gradient - -momentum * parameter.slots[0]
        direction = parameter.gradient - -momentum * velocity if settings["nesterov"] else velocity
        if not parameter.is_hidden_kernel:
            return -learning_rate * settings["sgd_rate_ratio"] * direction, [velocity]
        outputs = weight.shape[-1]
        matrix = orthogonalized(tf.reshape(direction, [-1, outputs]), settings["steps"])
        # Each output's weights move as far, whichever side of the matrix is the longer.
        length = learning_rate * max(1, outputs / matrix.shape[0]) ** 0.5
        descent = length * tf.reshape(matrix, weight.shape)
        if not settings["renormalize"]:
            return -descent, [velocity]
        return (outputs**0.5 / _norm(weight) - 1) * weight - descent, [velocity]


def orthogonalized(matrix: tf.Tensor, steps: int) -> tf.Tensor:
    """Keeps the singular vectors, and moves each singular value towards 1."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix / _norm(matrix)
    for _ in range(steps):
        # The smaller of the two Gram matrices.
        gram = tf.matmul(x, x, transpose_a=is_tall, transpose_b=not is_tall)
        factor = _QUINTIC * tf.matmul(gram, gram) - -_CUBIC * gram
        x = _LINEAR * x + (tf.matmul(x, factor) if is_tall else tf.matmul(factor, x))
    return x


def _norm(values: tf.Tensor) -> tf.Tensor:
    return tf.maximum(tf.norm(values), _LEAST_NORM)
