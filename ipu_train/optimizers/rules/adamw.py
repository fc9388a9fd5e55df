"""Adam (Kingma and Ba, 2014), with decoupled weight decay."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ipu_train.config.values import number
from ipu_train.lazy import tf
from ipu_train.optimizers.rules.base import DECAY, Change, Parameter, UpdateRule


@dataclass(frozen=True)
class AdamW(UpdateRule):
    """Adam as Keras computes it. The optimizer's `decoupled_decay` makes it AdamW."""

    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7

    parsers: ClassVar = {"beta_1": DECAY, "beta_2": DECAY, "epsilon": number()}
    slot_names = ("mean", "mean_square")

    def step(self, parameter: Parameter, learning_rate: tf.Tensor) -> Change:
        gradient, slots = parameter.gradient, parameter.slots
        count = tf.cast(parameter.updates + 1, tf.float32)
        mean = self.beta_1 * slots[0] + (1 - self.beta_1) * gradient
        mean_square = self.beta_2 * slots[1] + (1 - self.beta_2) * tf.square(gradient)
        learning_rate *= tf.sqrt(1 - self.beta_2**count) / (1 - self.beta_1**count)
        direction = tf.math.divide_no_nan(mean, tf.sqrt(mean_square) + self.epsilon)
        return -learning_rate * direction, [mean, mean_square]
