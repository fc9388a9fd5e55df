"""Adam (Kingma and Ba, 2014), with decoupled weight decay."""

from __future__ import annotations

from typing import ClassVar

import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.optimizers.rules.base import Parameter, Slots, UpdateRule


@keras.utils.register_keras_serializable("ipu_train")
class AdamW(UpdateRule):
    """Adam as Keras computes it; `decoupled_decay` makes it AdamW."""

    defaults: ClassVar = {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7}
    slot_names = ("mean", "mean_square")

    def step(self, parameter: Parameter, learning_rate: tf.Tensor) -> tuple[tf.Tensor, Slots]:
        beta_1, beta_2, epsilon = (self._settings[x] for x in ("beta_1", "beta_2", "epsilon"))
        gradient, slots = parameter.gradient, parameter.slots
        count = tf.cast(self.step_count() + 1, tf.float32)
        mean = beta_1 * slots[0] + (1 - beta_1) * gradient
        mean_square = beta_2 * slots[1] + (1 - beta_2) * tf.square(gradient)
        learning_rate *= tf.sqrt(1 - beta_2**count) / (1 - beta_1**count)
        change = -learning_rate * tf.math.divide_no_nan(mean, tf.sqrt(mean_square) + epsilon)
        return change, [mean, mean_square]
