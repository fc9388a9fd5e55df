"""The recipes' learning-rate schedules. A step is an applied weight update."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any, Sequence

import tensorflow as tf

from ipu_train.compat import keras


@keras.utils.register_keras_serializable("ipu_train")
@dataclass(eq=False)
class RecipeSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """`kind` is const, cosine, polynomial or stepped; only stepped has more than one rate.

    During warm-up the rate is scaled by `(step + 1) / (warmup_steps + 1)`. A warm-up that `shifts`
    starts the schedule afterwards. The rate changes only every `hold_steps`.
    """

    kind: str
    rates: Sequence[float]
    boundaries: Sequence[int] = ()
    decay_steps: int = 1
    end_ratio: float = 0.0
    power: float = 1.0
    warmup_steps: int = 0
    shifts: bool = True
    hold_steps: int = 1

    def __call__(self, step: Any) -> tf.Tensor:
        step = tf.cast(tf.cast(step, tf.int32) // self.hold_steps * self.hold_steps, tf.float32)
        warmth = tf.minimum((step + 1) / (self.warmup_steps + 1), 1.0)
        if self.shifts:
            step = tf.maximum(step - self.warmup_steps, 0.0)
        return warmth * self._rate(step)

    def _rate(self, step: tf.Tensor) -> tf.Tensor:
        rate = tf.constant(self.rates[0], tf.float32)
        for boundary, later_rate in zip(self.boundaries, self.rates[1:]):
            rate = tf.where(step >= boundary, tf.constant(later_rate, tf.float32), rate)
        done = tf.minimum(step / max(self.decay_steps, 1), 1.0)
        if self.kind == "cosine":
            return rate * (1 + tf.cos(math.pi * done)) / 2
        if self.kind == "polynomial":
            return rate * (self.end_ratio + (1 - self.end_ratio) * (1 - done) ** self.power)
        return rate

    def get_config(self) -> dict[str, Any]:
        return asdict(self)
