"""AddSign and PowerSign (Bello et al., 2017), with a soft limit on the length of a step."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, Iterable

from ipu_train.config.values import number, positive
from ipu_train.lazy import tf
from ipu_train.optimizers.rules.base import Change, Parameter, UpdateRule, pickled_here

__getattr__ = pickled_here("AddSignClip", "PowerSignClip")


@dataclass(frozen=True)
class AddSign(UpdateRule):
    """Scales each entry of the gradient by whether its sign agrees with its history.

    With `m = mu * m + g`, the direction is `d = g * gain(sign(g) * sign(m))`, and the step is
    `-learning_rate * d / (1 + softplus(|d| / clip - 1))`. The norm is over all weights together.
    """

    mu: float = 0.9
    alpha: float = 1.0
    clip: float = 1.0

    parsers: ClassVar = {"mu": number(most=1), "alpha": positive, "clip": positive}
    slot_names = ("history",)

    def overall(self, parameters: Iterable[Parameter]) -> tf.Tensor:
        directions = [self._direction(parameter)[0] for parameter in parameters]
        # Squares overflow from 2e19 on, so large entries are brought down to 1 first.
        unit = tf.reduce_max([1.0, *(tf.reduce_max(tf.abs(x)) for x in directions)])
        norm = unit * tf.linalg.global_norm([x / unit for x in directions])
        return 1 + tf.nn.softplus(norm / self.clip - 1)

    def step(self, parameter: Parameter, learning_rate: tf.Tensor) -> Change:
        direction, history = self._direction(parameter)
        return -learning_rate * (direction / parameter.overall), [history]

    def _direction(self, parameter: Parameter) -> tuple[tf.Tensor, tf.Tensor]:
        gradient = parameter.gradient
        history = self.mu * parameter.slots[0] + gradient
        return gradient * self._gain(tf.sign(gradient) * tf.sign(history)), history

    def _gain(self, agreement: tf.Tensor) -> tf.Tensor:
        return self.alpha + agreement


@dataclass(frozen=True)
class PowerSign(AddSign):
    """`AddSign`, but with a gain of `alpha` to the power of the signs' agreement."""

    alpha: float = math.e

    def _gain(self, agreement: tf.Tensor) -> tf.Tensor:
        return tf.exp(math.log(self.alpha) * agreement)
