"""Stochastic gradient descent with momentum."""

from __future__ import annotations

from typing import ClassVar

import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.optimizers.rules.base import Parameter, Slots, UpdateRule


@keras.utils.register_keras_serializable("ipu_train")
class SGD(UpdateRule):
    """`v = momentum * v - learning_rate * g`, then `w += v`. Nesterov's looks a step ahead."""

    defaults: ClassVar = {"momentum": 0.0, "nesterov": False}

    @property
    def slot_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("velocity",) if self._settings["momentum"] else ()

    def step(self, parameter: Parameter, learning_rate: tf.Tensor) -> tuple[tf.Tensor, Slots]:
        descent = -learning_rate * parameter.gradient
        if not parameter.slots:
            return descent, ()
        momentum = self._settings["momentum"]
        velocity = momentum * parameter.slots[0] + descent
        if not self._settings["nesterov"]:
            return velocity, [velocity]
        # TensorFlow would merge a sum with the one that adds it to the weight, and then add the
        # three terms in an order that depends on its threads' timing.
        return descent - -momentum * velocity, [velocity]
