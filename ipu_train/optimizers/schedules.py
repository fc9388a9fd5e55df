"""Learning-rate schedules. A step is an applied weight update."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Sequence

import tensorflow as tf

from ipu_train import arguments
from ipu_train.compat import keras


@keras.utils.register_keras_serializable("ipu_train")
class LookupSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """A learning-rate schedule from a table with one entry for each epoch.

    Args:
        rates: The learning rate at the start of each epoch. The last one holds from then on.
        updates_per_epoch: The weight updates in an epoch.
        lerp: Whether the learning rate moves in a straight line to the next entry during an epoch,
            instead of staying the same.

    Example:
        schedule = ipu_train.LookupSchedule([0.1, 0.6, 0.3, 0], updates_per_epoch=400, lerp=True)
        optimizer = keras.optimizers.SGD(schedule)
    """

    def __init__(self, rates: Sequence[float], updates_per_epoch: int, lerp: bool = False) -> None:
        self.rates = [arguments.number("Each of rates", rate) for rate in rates]
        if not self.rates:
            raise ValueError("rates needs at least one learning rate, but is empty.")
        self.updates_per_epoch = arguments.count("updates_per_epoch", updates_per_epoch)
        self.lerp = bool(lerp)

    def __call__(self, step: tf.Tensor | int) -> tf.Tensor:
        length, rates = self.updates_per_epoch, tf.constant([*self.rates, self.rates[-1]])
        # In whole numbers, since float32 cannot tell late steps apart.
        step = tf.clip_by_value(tf.cast(step, tf.int64), 0, (len(self.rates) - 1) * length)
        rate = tf.gather(rates, step // length)
        if not self.lerp:
            return rate
        done = tf.cast(step % length, tf.float32) / length
        return (1 - done) * rate + done * tf.gather(rates, step // length + 1)

    def get_config(self) -> dict[str, object]:
        return {"rates": self.rates, "updates_per_epoch": self.updates_per_epoch, "lerp": self.lerp}


@keras.utils.register_keras_serializable("ipu_train")
@dataclass(eq=False)
class RecipeSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """A recipe's schedule: const, cosine, polynomial, or with several rates stepped or lookup.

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
    epoch_steps: int = 1
    lerp: bool = False

    def __call__(self, step: tf.Tensor | int) -> tf.Tensor:
        step = tf.cast(tf.cast(step, tf.int32) // self.hold_steps * self.hold_steps, tf.float32)
        warmth = tf.minimum((step + 1) / (self.warmup_steps + 1), 1.0)
        if self.shifts:
            step = tf.maximum(step - self.warmup_steps, 0.0)
        return warmth * self._rate(step)

    def _rate(self, step: tf.Tensor) -> tf.Tensor:
        if self.kind == "lookup":
            return LookupSchedule(self.rates, self.epoch_steps, self.lerp)(step)
        rate = tf.constant(self.rates[0], tf.float32)
        for boundary, later_rate in zip(self.boundaries, self.rates[1:]):
            rate = tf.where(step >= boundary, tf.constant(later_rate, tf.float32), rate)
        done = tf.minimum(step / max(self.decay_steps, 1), 1.0)
        if self.kind == "cosine":
            return rate * (1 + tf.cos(math.pi * done)) / 2
        if self.kind == "polynomial":
            return rate * (self.end_ratio + (1 - self.end_ratio) * (1 - done) ** self.power)
        return rate

    def get_config(self) -> dict[str, object]:
        return asdict(self)
