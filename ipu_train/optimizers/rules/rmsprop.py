"""RMSprop with momentum."""

from __future__ import annotations

from typing import Any, ClassVar, Mapping

import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.optimizers.rules.base import Parameter, Slots, UpdateRule


@keras.utils.register_keras_serializable("ipu_train")
class RMSprop(UpdateRule):
    """`v = momentum * v - learning_rate * g / sqrt(mean_square + epsilon)`, then `w += v`."""

    defaults: ClassVar = {"rho": 0.9, "momentum": 0.0, "epsilon": 1e-7}
    slot_names = ("velocity", "mean_square")

    @classmethod
    def arguments_from(cls, parameters: Mapping[str, Any], global_batch: int) -> dict[str, Any]:
        arguments = dict(parameters)
        if "base_decay_exponent" in arguments:
            arguments["rho"] = 1 - 2 ** arguments.pop("base_decay_exponent") * global_batch
        return arguments

    def step(self, parameter: Parameter, learning_rate: tf.Tensor) -> tuple[tf.Tensor, Slots]:
        rho, momentum, epsilon = (self._settings[x] for x in ("rho", "momentum", "epsilon"))
        gradient, slots = parameter.gradient, parameter.slots
        mean_square = rho * slots[1] + (1 - rho) * tf.square(gradient)
        descent = -learning_rate * tf.math.divide_no_nan(gradient, tf.sqrt(mean_square + epsilon))
        velocity = momentum * slots[0] + descent
        return velocity, [velocity, mean_square]
