"""What training minimizes and reports, in float32 whatever the model computes in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import tensorflow as tf

from ipu_train.tasks import Task
from ipu_train.tasks.settings import LossSettings


@dataclass(frozen=True)
class Objective:
    """A task's loss with a run's options. Its methods take targets that the task has `encoded`."""

    task: Task
    settings: LossSettings
    class_sizes: Sequence[int] = ()

    @property
    def reported(self) -> int:
        """The length of what `means` gives."""
        return 1 + len(self.task.training_metric_names)

    def losses(self, encoded: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        logits = tf.cast(logits, tf.float32)
        return self.task.losses(encoded, logits, self.settings, self.class_sizes)

    def means(self, loss: tf.Tensor, encoded: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """A vector of the mean loss and the mean of each training metric."""
        metrics = self.task.training_metrics(encoded, tf.cast(logits, tf.float32))
        return tf.stack([tf.reduce_mean(x) for x in (loss, *metrics)])


def total(model_losses: Sequence[tf.Tensor]) -> tf.Tensor:
    """The sum of a model's own losses, such as its regularizers'. There must be one or more."""
    return tf.add_n([tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in model_losses])
