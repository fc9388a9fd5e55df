"""RMSprop with momentum."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Mapping

from ipu_train.config.values import number
from ipu_train.errors import UserError
from ipu_train.lazy import tf
from ipu_train.optimizers.rules.base import DECAY, Change, Parameter, UpdateRule


@dataclass(frozen=True)
class RMSprop(UpdateRule):
    """Steps by `v = momentum * v - learning_rate * g / sqrt(mean_square + epsilon)`."""

    rho: float = 0.9
    momentum: float = 0.0
    epsilon: float = 1e-7

    parsers: ClassVar = {
        "momentum": DECAY,
        "epsilon": number(),
        "rho": DECAY,
        "base_decay_exponent": number(-126, 0),
    }
    slot_names = ("velocity", "mean_square")

    @classmethod
    def from_recipe(cls, parameters: Mapping[str, float], global_batch_size: int) -> RMSprop:
        given = dict(parameters)
        if "base_decay_exponent" in given:
            if "rho" in given:
                raise UserError("optimizer-params: give rho or base_decay_exponent, not both.")
            given["rho"] = 1 - 2 ** given.pop("base_decay_exponent") * global_batch_size
            if given["rho"] < 0:
                raise UserError(
                    "optimizer-params: rho = 1 - 2^base_decay_exponent x global batch is negative. "
                    "Lower base_decay_exponent."
                )
        return cls(**given)

    def step(self, parameter: Parameter, learning_rate: tf.Tensor) -> Change:
        gradient, slots = parameter.gradient, parameter.slots
        mean_square = self.rho * slots[1] + (1 - self.rho) * tf.square(gradient)
        direction = tf.math.divide_no_nan(gradient, tf.sqrt(mean_square + self.epsilon))
        velocity = self.momentum * slots[0] + -learning_rate * direction
        return velocity, [velocity, mean_square]
