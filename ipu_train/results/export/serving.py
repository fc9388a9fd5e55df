"""The model that every export serves, and its named outputs."""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.results.familiarity import UNFAMILIAR
from ipu_train.results.trained_model import TrainedModel
from ipu_train.rewrites.folded import folded
from ipu_train.tasks import Task


def served_model(trained: TrainedModel, classifier: keras.Model) -> keras.Model:
    """Gives a model with its batch norms folded away, and one or two outputs.

    The first needs only the task's activation. Any second is the margin of familiarity.
    """
    outputs = [trained.architecture.task.final_layers(classifier.output)]
    if trained.familiarity:
        outputs.append(trained.margin_of(classifier))
    return folded(keras.Model(classifier.input, outputs, name=classifier.name))


def named_outputs(task: Task, outputs: tf.Tensor | Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
    """Turns the outputs of a `served_model` into those of an export."""
    scores, *margins = (tf.cast(x, tf.float32) for x in tf.nest.flatten(outputs))
    flags = {UNFAMILIAR: ~(margins[0][:, 0] > 0)} if margins else {}
    return {task.answer_name: keras.activations.get(task.answer_activation)(scores), **flags}
