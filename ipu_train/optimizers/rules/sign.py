"""AddSign and PowerSign (Bello et al., 2017), with a soft limit on the length of a step."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Sequence

import tensorflow as tf

from ipu_train import arguments
from ipu_train.compat import keras
from ipu_train.optimizers.rules.base import Parameter, Slots, UpdateRule


class SignRule(UpdateRule):
    """Scales each entry of the gradient by whether its sign agrees with its history.

    With `m = mu * m + g`, the direction is `d = g * gain(sign(g) * sign(m))`, and the step is
    `-learning_rate * d / (1 + softplus(|d| / clip - 1))`. The norm is over all weights together.
    """

    defaults: ClassVar = {"mu": 0.9, "alpha": 1.0, "clip": 1.0}
    slot_names = ("history",)

    def __init__(
        self, learning_rate: Any, mu: float, alpha: float, clip: float, **kwargs: Any
    ) -> None:
        mu, clip = arguments.number("mu", mu, most=1), arguments.positive("clip", clip)
        super().__init__(learning_rate, mu=mu, alpha=alpha, clip=clip, **kwargs)

    def before_update(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        directions = [self._direction(self._parameter(v, g))[0] for g, v in pairs]
        excess = _global_norm(directions) / self._settings["clip"] - 1
        self._untracked.divisor = 1 + tf.nn.softplus(excess)

    def step(self, parameter: Parameter, learning_rate: tf.Tensor) -> tuple[tf.Tensor, Slots]:
        direction, history = self._direction(parameter)
        return -learning_rate * (direction / self._untracked.divisor), [history]

    def _direction(self, parameter: Parameter) -> tuple[tf.Tensor, tf.Tensor]:
        gradient = parameter.gradient
        history = self._settings["mu"] * parameter.slots[0] + gradient
        return gradient * self._gain(tf.sign(gradient) * tf.sign(history)), history

    def _gain(self, agreement: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError


@keras.utils.register_keras_serializable("ipu_train")
class AddSignClip(SignRule):
    """AddSign (Bello et al., 2017), with a soft limit on the length of a step.

    With `m = mu * m + g`, the direction is `d = g * (alpha + sign(g) * sign(m))`, and the step is
    `-learning_rate * d / (1 + softplus(|d| / clip - 1))`. The norm is over all weights together.

    Args:
        learning_rate: A number or a Keras schedule.
        mu: The decay of the gradients' history `m`.
        alpha: The gain before the signs' agreement, 1 or -1, is added.
        clip: No step is longer than this times the learning rate.
        **kwargs: Those of any Keras optimizer, such as `global_clipnorm`.

    Example:
        optimizer = ipu_train.AddSignClip(learning_rate=0.1, clip=2.0)
    """

    def __init__(
        self,
        learning_rate: Any = 0.01,
        mu: float = 0.9,
        alpha: float = 1.0,
        clip: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, mu, arguments.number("alpha", alpha), clip, **kwargs)

    def _gain(self, agreement: tf.Tensor) -> tf.Tensor:
        return self._settings["alpha"] + agreement


@keras.utils.register_keras_serializable("ipu_train")
class PowerSignClip(SignRule):
    """PowerSign (Bello et al., 2017), with a soft limit on the length of a step.

    With `m = mu * m + g`, the direction is `d = g * alpha ** (sign(g) * sign(m))`, and the step is
    `-learning_rate * d / (1 + softplus(|d| / clip - 1))`. The norm is over all weights together.

    Args:
        learning_rate: A number or a Keras schedule.
        mu: The decay of the gradients' history `m`.
        alpha: The gain where the signs agree. Where they differ, it is `1 / alpha`.
        clip: No step is longer than this times the learning rate.
        **kwargs: Those of any Keras optimizer, such as `global_clipnorm`.

    Example:
        optimizer = ipu_train.PowerSignClip(learning_rate=0.1, clip=2.0)
    """

    def __init__(
        self,
        learning_rate: Any = 0.01,
        mu: float = 0.9,
        alpha: float = math.e,
        clip: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, mu, arguments.positive("alpha", alpha), clip, **kwargs)

    def _gain(self, agreement: tf.Tensor) -> tf.Tensor:
        return tf.exp(math.log(self._settings["alpha"]) * agreement)


def _global_norm(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    # Squares overflow from 2e19 on, so large entries are brought down to 1 first.
    unit = tf.reduce_max([1.0, *(tf.reduce_max(tf.abs(x)) for x in tensors)])
    return unit * tf.linalg.global_norm([x / unit for x in tensors])
