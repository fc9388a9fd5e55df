"""Muon (Jordan et al., 2024): momentum whose step for a kernel is nearly orthogonal."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ipu_train.config.values import boolean, integer, number
from ipu_train.lazy import tf
from ipu_train.optimizers.rules.base import DECAY, Change, Parameter, UpdateRule

# The odd polynomial that Muon's authors tuned to bring small singular values near 1 quickly.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_LEAST_NORM = 1e-12


@dataclass(frozen=True)
class Muon(UpdateRule):
    """Steps each hidden kernel along its orthogonalized momentum.

    With `v = momentum * v + g`, the direction is `v`, or with Nesterov `g + momentum * v`.
    A hidden kernel is a matrix with a column for each output, and steps along its direction after
    `steps` Newton-Schulz iterations. With `renormalize`, it is first scaled to a norm of the root
    of its outputs. Any other weight steps along its direction itself, with `sgd_momentum`, at
    `sgd_rate_ratio` times the learning rate.
    """

    momentum: float = 0.95
    nesterov: bool = True
    steps: int = 5
    renormalize: bool = False
    sgd_momentum: float = 0.9
    sgd_rate_ratio: float = 1.0

    parsers: ClassVar = {
        "momentum": DECAY,
        "nesterov": boolean,
        "steps": integer(1, 100),
        "renormalize": boolean,
        "sgd_momentum": DECAY,
        "sgd_rate_ratio": number(),
    }
    slot_names = ("velocity",)
    needs_roles = True

    def step(self, parameter: Parameter, learning_rate: tf.Tensor) -> Change:
        weight = parameter.weight
        momentum = self.momentum if parameter.is_hidden_kernel else self.sgd_momentum
        # Differences, since TensorFlow would merge sums and add their terms in any order.
        velocity = parameter.gradient - -momentum * parameter.slots[0]
        direction = parameter.gradient - -momentum * velocity if self.nesterov else velocity
        if not parameter.is_hidden_kernel:
            return -learning_rate * self.sgd_rate_ratio * direction, [velocity]
        outputs = weight.shape[-1]
        matrix = orthogonalized(tf.reshape(direction, [-1, outputs]), self.steps)
        # Each output's weights move as far, whichever side of the matrix is the longer.
        length = learning_rate * max(1, outputs / matrix.shape[0]) ** 0.5
        descent = length * tf.reshape(matrix, weight.shape)
        if not self.renormalize:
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
