"""Stochastic gradient descent with momentum."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ipu_train.config.values import boolean
from ipu_train.lazy import tf
from ipu_train.optimizers.rules.base import DECAY, Change, Parameter, UpdateRule


@dataclass(frozen=True)
class SGD(UpdateRule):
    """Steps by the velocity `v = momentum * v - learning_rate * g`, or Nesterov's look ahead."""

    momentum: float = 0.0
    nesterov: bool = False

    parsers: ClassVar = {"momentum": DECAY, "nesterov": boolean}

    @property
    def slot_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("velocity",) if self.momentum else ()

    def step(self, parameter: Parameter, learning_rate: tf.Tensor) -> Change:
        descent = -learning_rate * parameter.gradient
        if not self.momentum:
            return descent, ()
        velocity = self.momentum * parameter.slots[0] + descent
        if not self.nesterov:
            return velocity, [velocity]
        # TensorFlow would merge a sum with the one that adds it to the weight, and then add the
        # three terms in an order that depends on its threads' timing.
        return descent - -self.momentum * velocity, [velocity]
